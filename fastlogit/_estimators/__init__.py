"""scikit-learn estimators over `fit`."""

from .cross_validated import LogisticRegressionCV
from .plain import LogisticRegression

__all__ = ["LogisticRegression", "LogisticRegressionCV"]
