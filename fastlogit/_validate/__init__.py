"""Judging a model by its predictions: metrics, folds, and the choice of a penalty along a path."""
