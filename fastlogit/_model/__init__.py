"""The result of a fit: its numbers, its predictions, its report and its file."""

from .file import load
from .model import Model, normal_quantile, require_model
from .record import Limit, Record

__all__ = ["Limit", "Model", "Record", "load", "normal_quantile", "require_model"]
