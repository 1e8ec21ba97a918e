"""The CUDA backend. Importing this package does not touch CUDA; calling its functions does."""

from __future__ import annotations

import os
import warnings
from functools import cache
from importlib.util import find_spec

import numpy as np

from ..numpy_cpu import NumpyBackend
from ..protocol import HESSIAN, Backend, BackendError
from ..rows import Design, Rows

_INSTALL = "install fastlogit with the extra that matches your driver, 'cuda12' or 'cuda13'"
_NO_CARD = "found no NVIDIA GPU or driver: check that nvidia-smi lists one and CUDA_VISIBLE_DEVICES allows it"


def working_backend() -> type[Backend]:
    """The backend's class, once it has given a known answer on this machine."""
    if (obstacle := _obstacle(os.getpid())) is not None:
        raise BackendError(f"backend 'cuda' {obstacle}; or use backend='numba', on the CPU")
    from .backend import CudaBackend

    return CudaBackend


@cache
def _obstacle(process: int) -> str | None:
    """Asked again in each process, since a forked child cannot use its parent's GPU context."""
    from numba import config

    if find_spec("numba_cuda") is None and not config.ENABLE_CUDASIM:
        return f"needs the numba-cuda package: {_INSTALL}"
    try:
        with warnings.catch_warnings(action="ignore"):  # a caller who turns them into errors would lose the backend
            from .runtime import cuda

            if not cuda.is_available():
                return _NO_CARD
            return None if _passes_trial() else f"gave a wrong answer to a trial problem: {_INSTALL}"
    except Exception as error:  # a driver, compiler or linker can fail in any way, and all mean the same
        return f"could not run a trial kernel ({type(error).__name__}: {error}): {_INSTALL}"


def _passes_trial() -> bool:
    from .backend import CudaBackend

    rows = Rows(Design(np.sin(np.arange(21.0)).reshape(7, 3)), np.arange(7) % 2 == 0)
    theta, centre = np.array([0.5, -1.0, 0.25, 2.0]), np.zeros(3)
    ours, known = (backend(rows).evaluate(theta, centre, HESSIAN) for backend in (CudaBackend, NumpyBackend))
    return all(
        np.allclose(np.asarray(one), np.asarray(other), 1e-12, 1e-12) for one, other in zip(ours, known, strict=True)
    )
