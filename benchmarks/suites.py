"""What asv tracks commit by commit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

import fastlogit

from . import analysis, common, datasets, jobs, many, scaling
from .fetching import Unavailable


class _Suite:
    params: ClassVar[list[Any]] = [common.BACKENDS]
    param_names: ClassVar[list[str]] = ["backend"]
    timeout, rounds, repeat, number, warmup_time = 600, 1, 3, 1, 0


class Epoch(_Suite):
    def setup(self, backend: str) -> None:
        common.require(backend)
        self.X, self.y = common.dense(common.rows(1_000_000), 32)
        common.descend(self.X, self.y, backend, 1)

    def time_ten_epochs(self, backend: str) -> None:
        common.descend(self.X, self.y, backend, 10)

    def track_epoch_over_plain_read(self, backend: str) -> float:
        return common.epoch_over_read(self.X, self.y, backend, 10 if backend == "numba" else 2)

    track_epoch_over_plain_read.unit = "times a read"


class SoftmaxEpoch(_Suite):
    """One pass of the multinomial model, on the backend alone."""

    # A smoke pays to compile a kernel for each kind of data.
    params: ClassVar[list[Any]] = [common.BACKENDS, ["narrow"] if common.IS_SMOKE else ["narrow", "wide", "sparse"]]
    param_names: ClassVar[list[str]] = ["backend", "data"]

    def setup(self, backend: str, data: str) -> None:
        common.require(backend)
        if not common.HAS_MANY_CLASSES:
            raise NotImplementedError("this commit has only two classes")
        X, n_classes = {
            "narrow": lambda: (common.dense(common.rows(1_000_000), 8)[0], 3),
            "wide": lambda: (common.dense(common.rows(60_000), 784, np.float32)[0], 10),
            "sparse": lambda: (common.sparse(common.rows(50_000), 50_000)[0], 22),
        }[data]()
        self.epoch = common.softmax_epoch(X, n_classes, backend)
        self.epoch()

    def time_ten_epochs(self, backend: str, data: str) -> None:
        for _ in range(10):
            self.epoch()


class Fit(_Suite):
    params: ClassVar[list[Any]] = [common.BACKENDS, ["dense", "table", "sparse", "lasso"]]
    param_names: ClassVar[list[str]] = ["backend", "data"]

    def setup(self, backend: str, data: str) -> None:
        common.require(backend)
        (X, y), options = {
            "dense": lambda: (common.dense(common.rows(1_000_000), 32), {}),
            "table": lambda: (common.table(common.rows(200_000)), {}),
            "sparse": lambda: (common.sparse(common.rows(50_000), 50_000), {"alpha": 1e-5}),
            "lasso": lambda: (common.dense(common.rows(10_000), 1_000), {"alpha": 4e-3, "l1_ratio": 1.0}),
        }[data]()
        self.fit = lambda: fastlogit.fit(X, y, backend=backend, **options)
        self.model = self.fit()

    def time_default_fit(self, backend: str, data: str) -> None:
        self.fit()

    def peakmem_default_fit(self, backend: str, data: str) -> None:
        self.fit()

    def track_passes(self, backend: str, data: str) -> int:
        return self.model.epochs

    track_passes.unit = "passes"


class OnCard(_Suite):
    """Fits to half a gigabyte that is on a GPU already."""

    params: ClassVar[list[Any]] = [["narrow", "wide", "three classes"]]
    param_names: ClassVar[list[str]] = ["data"]

    def setup(self, data: str) -> None:
        common.require("cuda")
        from numba import cuda

        X, y = common.dense(2**18, 512, np.float32) if data == "wide" else common.dense(2**22, 16)
        options = {"family": "multinomial"} if data == "three classes" else {}
        placed = cuda.to_device(X), cuda.to_device(y.astype(np.int64) + (bool(options) & common.labels_for(X[:, 0])))
        self.fit = lambda: fastlogit.fit(*placed, **options)
        self.fit()

    def time_default_fit(self, data: str) -> None:
        self.fit()


def _real(load: Callable[[], Any]) -> Any:
    if common.IS_SMOKE:
        raise NotImplementedError("a smoke fetches nothing")
    try:
        return load()
    except Unavailable as reason:
        raise NotImplementedError(str(reason)) from None


class RealData(_Suite):
    """The estimator as people call it, with nothing set but the penalty."""

    tasks = ("reviews", "reviews, lasso", "ratings", "ratings, table", "flights", "shirts", "grants", "genes")
    params: ClassVar[list[Any]] = [list(tasks)]
    param_names: ClassVar[list[str]] = ["data"]

    def setup_cache(self) -> None:
        """asv runs this in a process of its own, so that making the data sets no benchmark's peak of memory."""
        for name in () if common.IS_SMOKE else self.tasks:
            datasets.fetch(name)

    def setup(self, data: str) -> None:
        load, C, l1_ratio = datasets.TASKS[data]
        X, y = _real(load)
        self.fit = lambda: fastlogit.LogisticRegression(C=C, l1_ratio=l1_ratio).fit(X, y)
        self.estimator = self.fit()

    def time_default_fit(self, data: str) -> None:
        self.fit()

    def peakmem_default_fit(self, data: str) -> None:
        self.fit()

    def track_passes(self, data: str) -> int:
        return self.estimator.model_.epochs

    track_passes.unit = "passes"


class RealPath(_Suite):
    """A hundred lasso penalties on the shirts."""

    params: ClassVar[list[Any]] = []
    param_names: ClassVar[list[str]] = []

    def setup(self) -> None:
        X, y = _real(datasets.shirts)
        alphas = jobs.lasso_penalties(X, y)
        self.fit = lambda: fastlogit.fit_path(X, y, alphas=alphas)
        self.path = self.fit()

    def time_lasso_path(self) -> None:
        self.fit()

    def track_passes(self) -> int:
        return sum(model.epochs for model in self.path.models)

    track_passes.unit = "passes"


class Analysis(_Suite):
    """A formula's fit, with its tests and effects, on a million real rows."""

    params: ClassVar[list[Any]] = [list(analysis.STUDIES)]
    param_names: ClassVar[list[str]] = ["study"]

    def setup(self, study: str) -> None:
        if not hasattr(fastlogit, "effects"):
            raise NotImplementedError("this commit has no formulas")
        self.table = _real(lambda: analysis.STUDIES[study].table(analysis.ROWS))
        self.time_analysis(study)

    def time_analysis(self, study: str) -> None:
        analysis.ours(self.table, analysis.STUDIES[study].formula)


class Many(_Suite):
    """Fixed effects, and jobs of many small fits."""

    params: ClassVar[list[Any]] = [list(many.JOBS)]
    param_names: ClassVar[list[str]] = ["job"]

    def setup(self, job: str) -> None:
        if not hasattr(fastlogit, "fit_groups"):
            raise NotImplementedError("this commit has no such jobs")
        self.data = _real(many.JOBS[job].load)
        self.time_job(job)

    def time_job(self, job: str) -> None:
        many.JOBS[job].ours(self.data)


class Predict(_Suite):
    params: ClassVar[list[Any]] = [[1, 1_000_000]]
    param_names: ClassVar[list[str]] = ["rows"]
    number = 0  # asv chooses

    def setup(self, rows: int) -> None:
        X, y = common.dense(max(common.rows(rows), 1_000), 32)
        self.model, self.X = fastlogit.fit(X[:1_000], y[:1_000]), X[:rows]

    def time_predict_proba(self, rows: int) -> None:
        self.model.predict_proba(self.X)


class Start(_Suite):
    def setup(self, backend: str) -> None:
        common.require(backend)

    def timeraw_import_and_first_fit(self, backend: str) -> str:
        return f"""
        import numpy as np, fastlogit
        fastlogit.fit(np.random.default_rng(0).random((1000, 10)), np.arange(1000) % 2, backend={backend!r})
        """


class Scaling(_Suite):
    """Each exponent should be 1. Its margin is the half-width of its 95% interval."""

    params: ClassVar[list[Any]] = [common.BACKENDS, list(scaling.SWEEPS)]
    param_names: ClassVar[list[str]] = ["backend", "sweep"]

    def setup_cache(self) -> dict[tuple[str, str], tuple[float, float]]:
        """One measurement serves both benchmarks."""
        return {case: scaling.measure(*case)[2:] for case in scaling.cases()}

    setup_cache.timeout = 1800

    def setup(self, laws: dict[tuple[str, str], Any], backend: str, sweep: str) -> None:
        if (sweep, backend) not in laws:
            raise NotImplementedError("no GPU, or this commit has only two classes")

    def track_exponent(self, laws: dict[tuple[str, str], Any], backend: str, sweep: str) -> float:
        return laws[sweep, backend][0]

    def track_margin(self, laws: dict[tuple[str, str], Any], backend: str, sweep: str) -> float:
        return laws[sweep, backend][1]

    track_exponent.unit = track_margin.unit = "exponent"
