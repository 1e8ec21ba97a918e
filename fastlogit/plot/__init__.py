"""Pictures of a fit. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from ._boundary import boundary
from ._estimates import loss_curve, odds_ratios, path
from ._predictions import calibration, roc

__all__ = ["boundary", "calibration", "loss_curve", "odds_ratios", "path", "roc"]
