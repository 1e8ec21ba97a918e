"""Pictures of a fit. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from ._boundary import boundary
from ._effect import effect
from ._estimates import loss_curve, path
from ._forest import odds_ratios
from ._predictions import calibration, roc

__all__ = ["boundary", "calibration", "effect", "loss_curve", "odds_ratios", "path", "roc"]
