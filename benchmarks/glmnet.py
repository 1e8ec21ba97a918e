"""A lasso path by R's glmnet. R does the timing, so starting it and handing it the data are free."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from .fetching import Unavailable

_SCRIPT = Path(__file__).resolve().with_suffix(".R")


def require() -> None:
    probe = ["Rscript", "-e", "library(glmnet)"]
    if not shutil.which("Rscript") or subprocess.run(probe, capture_output=True).returncode:
        raise Unavailable("it needs Rscript with glmnet (on Debian, r-cran-glmnet)")


def lasso_path(X: Any, y: Any, alphas: Any) -> tuple[float, Any]:
    """The seconds, and a row of coefficients for each penalty that glmnet reached, with the intercept first."""
    with tempfile.TemporaryDirectory() as folder:
        for name, values in {"y": y, "alphas": alphas, "shape": X.shape, **_cells(X)}.items():
            np.asarray(values, np.float64).tofile(Path(folder, f"{name}.bin"))
        subprocess.run(["Rscript", _SCRIPT], cwd=folder, check=True)
        seconds, coefficients = (np.fromfile(Path(folder, f"{name}.bin")) for name in ("seconds", "coefficients"))
    return seconds.item(), coefficients.reshape(-1, 1 + X.shape[1])


def _cells(X: Any) -> dict[str, Any]:
    if isinstance(X, np.ndarray):
        return {"cells": X}
    stored = X.tocoo()
    return {"cells": stored.data, "rows": stored.row, "columns": stored.col}
