"""Inference: from an estimate to a model, its standard errors, tests, intervals and diagnostics."""
