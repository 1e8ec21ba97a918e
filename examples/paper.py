"""The experiments and pictures of Zaidi and Al Luhayb (2023): `python examples/paper.py [FOLDER]`.

The design is the paper's. The hyperplane, the sizes and the number of epochs are our own choices.
"""

from __future__ import annotations

import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import fastlogit
from fastlogit import plot, theory

SLOPES, INTERCEPT = np.array([9.0, -7, 6, -5, 4, -3, 2, 1]), -3.5
TIMED_ROWS, EPOCHS = np.array([1, 2, 4, 6, 8, 10]) * 200_000, 10
SCORED_ROWS, REPEATS = [40, 80, 160, 400, 1_000, 4_000, 20_000], 10


def simulate(n: int, seed: int = 1) -> tuple[Any, Any]:
    random = np.random.default_rng(seed)
    X = random.uniform(0, 1, (n, SLOPES.size))
    return X, random.binomial(1, theory.sigmoid(X @ SLOPES + INTERCEPT))


def time_against_rows(figure: Figure) -> None:
    """Section 7.1."""
    is_simulated = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0"
    backends = [name for name in fastlogit.backends.available() if not (name == "cuda" and is_simulated)]
    X, y = simulate(TIMED_ROWS[-1])
    for backend, ax in zip(backends, np.ravel(figure.subplots(1, len(backends))), strict=True):
        _seconds(X, y, backend)  # compiles
        laps = np.array([[_seconds(X[:n], y[:n], backend) for n in TIMED_ROWS] for _ in tqdm(range(5), desc=backend)])
        line, fit = np.polyfit(TIMED_ROWS / 1e6, laps.mean(0), 1), np.corrcoef(TIMED_ROWS, laps.mean(0))[0, 1] ** 2
        ax.errorbar(TIMED_ROWS / 1e6, laps.mean(0), laps.std(0), fmt="o", capsize=3)
        ax.axline((0, line[1]), slope=line[0], color="0.6", linestyle="--", label=f"straight line, R² = {fit:.3f}")
        ax.set(title=backend, xlabel="Millions of rows", ylabel=f"Mean seconds for {EPOCHS} epochs")
        ax.legend()
        print(f"{backend}: {line[0]:.3f} s a million rows, R² = {fit:.4f}")


def _seconds(X: Any, y: Any, backend: str) -> float:
    started = time.perf_counter()
    fastlogit.fit(X, y, backend=backend, solver="gd", learning_rate=1.0, max_epochs=EPOCHS, tol=0)
    return time.perf_counter() - started


def scores_against_rows(figure: Figure) -> None:
    """Section 7.2, averaged over several data sets of each size, since one small one says little."""
    # At the smallest sizes the classes are often separated, which is the overfitting that this shows.
    with warnings.catch_warnings(action="ignore", category=fastlogit.SeparationWarning):
        scores = np.array(
            [[_scores(*simulate(n, 1 + seed)) for seed in range(REPEATS)] for n in tqdm(SCORED_ROWS, "7.2")]
        )
    for name, ax, (training, mean, spread) in zip(
        ("Accuracy", "F1"), figure.subplots(1, 2), scores.mean(1).transpose(1, 2, 0), strict=True
    ):
        ax.fill_between(SCORED_ROWS, mean - spread, mean + spread, alpha=0.2, label="± 1 s.d. over folds")
        ax.semilogx(SCORED_ROWS, mean, "o-", label="10-fold cross-validation")
        ax.semilogx(SCORED_ROWS, training, "s--", label="training rows")
        ax.set(xlabel="Rows", ylabel=name)
        ax.legend(loc="lower right")
        for row in zip(SCORED_ROWS, mean, spread, training, strict=True):
            print(name, "at {:6,} rows: {:.3f} ± {:.3f}, on the training rows {:.3f}".format(*row))


def _scores(X: Any, y: Any) -> list[list[float]]:
    training, folds = fastlogit.evaluate(fastlogit.fit(X, y), X, y), fastlogit.cross_validate(X, y, folds=10, seed=1)
    return [[training[name], np.nanmean(folds[name]), np.nanstd(folds[name])] for name in ("accuracy", "f1")]


def curves(figure: Figure) -> None:
    """The sigmoid, the two branches of the loss, and the log-odds."""
    sigmoid, loss, log_odds = figure.subplots(1, 3)
    margins, chances = np.linspace(-8, 8, 200), np.linspace(0.005, 0.995, 200)
    sigmoid.plot(margins, theory.sigmoid(margins))
    sigmoid.set(title="The sigmoid", xlabel="Log-odds", ylabel="Probability p")
    loss.plot(chances, -np.log(chances), label="event: -log p")
    loss.plot(chances, -np.log1p(-chances), label="non-event: -log(1 - p)")
    loss.set(title="The loss of one row", xlabel="Probability p", ylabel="Log-loss")
    loss.legend()
    log_odds.plot(chances, theory.logit(chances))
    log_odds.set(title="Its inverse, the log-odds", xlabel="Probability p", ylabel="Log-odds")


def two_gaussians(figure: Figure) -> None:
    """Section 6: classes that share a covariance have a logistic posterior, which a fit recovers."""
    means, covariance = np.array([[-1.0, 0], [1, 1]]), np.array([[1, -0.4], [-0.4, 1]])
    random, exact = np.random.default_rng(1), theory.gaussian_model(*means, covariance)
    y = random.integers(2, size=600)
    X = random.multivariate_normal([0, 0], covariance, y.size) + means[y]
    plane, profile = figure.subplots(1, 2)
    plot.boundary(exact, X, y, plane).set_title("The exact posterior")
    distance = exact.signed_distance(X)
    profile.plot(distance, fastlogit.fit(X, y).predict_proba(X)[:, 1], ".", markersize=3, label="fitted to 600 rows")
    profile.plot(np.sort(distance), np.sort(exact.predict_proba(X)[:, 1]), "k", linewidth=1, label="Bayes' rule")
    profile.set(xlabel="Signed distance to the hyperplane", ylabel="Probability of class 1")
    profile.legend()


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "figures")
    folder.mkdir(parents=True, exist_ok=True)
    for draw in (curves, two_gaussians, time_against_rows, scores_against_rows):
        figure = Figure(figsize=(10, 3.6), layout="constrained")
        draw(figure)
        figure.savefig(folder / f"{draw.__name__}.png", dpi=90)
    print(f"The figures are in {folder}.")
