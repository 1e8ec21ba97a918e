"""The forms in which a problem can be handed to `fit`."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import scipy.sparse as sp

import fastlogit

MATRICES = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "float32 rows": lambda X: np.ascontiguousarray(X, np.float32),
    "float32 columns": lambda X: np.asfortranarray(X, np.float32),
    "rows reversed": lambda X: X[::-1].copy()[::-1],
    "columns reversed": lambda X: np.asfortranarray(X[:, ::-1])[:, ::-1],
    "strided": lambda X: np.repeat(np.repeat(X, 2, 0), 3, 1)[::2, ::3],
    "csr": sp.csr_array,
    "csc": sp.csc_matrix,
    "dask array": lambda X: da.from_array(X, chunks=(len(X) // 2 + 1, -1)),
}
TABLES = {
    "pandas": lambda frame, folder: frame,
    "polars": lambda frame, folder: pl.from_pandas(frame),
    "arrow": lambda frame, folder: pa.Table.from_pandas(frame),
    "parquet": lambda frame, folder: _files(frame, folder, pd.DataFrame.to_parquet, "parquet"),
    "csv": lambda frame, folder: _files(frame, folder, pd.DataFrame.to_csv, "csv"),
    "dask frame": lambda frame, folder: dd.from_pandas(frame, npartitions=2),
}


def choose(problem, random):
    if problem.empty_columns:
        return "csr"
    names = [*TABLES] if problem.formula else [*MATRICES, *TABLES]
    # Dask spends milliseconds on every pass, so it gets fewer of the problems.
    chances = np.array([0.15 if name.startswith("dask") else 1.0 for name in names])
    return str(random.choice(names, p=chances / chances.sum()))


def fit(problem, container, backend, folder):
    """The model, and the log-odds that it gives its own rows."""
    rows = {name: values for name, values in problem.rows.items() if name != "trials" or values.max() > 1}
    if container in MATRICES:
        X = MATRICES[container](problem.X)
        if problem.empty_columns:
            X.resize((X.shape[0], X.shape[1] + problem.empty_columns))
        model = fastlogit.fit(X, problem.events, backend=backend, **rows, **problem.options_for(is_table=False))
        return model, model.decision_function(X, offset=rows.get("offset"))
    columns = {f"x{place}": column for place, column in enumerate(problem.numeric.T)}
    for place, codes in enumerate(problem.factors):
        columns[f"f{place}"] = np.array([f"level {code:02}" for code in range(codes.max() + 1)])[codes]
    table = TABLES[container](pd.DataFrame({**columns, **rows, "y": problem.events}), folder)
    options = problem.options_for(is_table=True)
    model = fastlogit.fit(table, problem.formula or "y", backend=backend, **{name: name for name in rows}, **options)
    return model, model.decision_function(table)


def _files(frame, folder, write, suffix):
    paths = [folder / f"{part}.{suffix}" for part in range(3)]
    for path, rows in zip(paths, np.array_split(np.arange(len(frame)), 3), strict=True):
        write(frame.iloc[rows], path, index=False)
    return fastlogit.scan(paths)
