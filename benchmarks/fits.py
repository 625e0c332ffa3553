"""Timed programs that fit a model to matrices: scikit-learn, SciPy and snowglm's estimators."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from benchmarks.stopwatch import timed_part


def _matrix(lists: pa.ChunkedArray, values: pa.ChunkedArray | None = None) -> sparse.csr_matrix:
    """Return a matrix with a column for each key that the lists hold."""
    keys = lists.combine_chunks()
    columns = keys.values if pa.types.is_integer(keys.values.type) else _codes(keys.values)
    entries = np.ones(len(columns)) if values is None else values.combine_chunks().values
    return sparse.csr_matrix(
        (np.asarray(entries, float), np.array(columns), np.array(keys.offsets))
    )


def _codes(names: pa.Array) -> np.ndarray:
    return names.dictionary_encode().indices.to_numpy()


def _save(model: Any) -> None:
    Path("model").write_bytes(pickle.dumps(model))


def _sgd(classify: bool, rule: str, rate: float, epochs: int = 1, **_: Any) -> Any:
    """Return scikit-learn's estimator for the same rule, rate, order and passes."""
    from sklearn.linear_model import SGDClassifier, SGDRegressor

    same = {"learning_rate": "constant", "eta0": rate, "max_iter": epochs, "shuffle": False}
    same |= {"penalty": None, "tol": None}
    loss = "perceptron" if rule == "perceptron" else "log_loss"
    return SGDClassifier(loss, n_jobs=-1, **same) if classify else SGDRegressor(**same)


def estimator(library: str, classify: bool, learner: dict[str, Any]) -> None:
    """Time ``fit`` alone, on a sparse matrix or a dense array that is already in memory."""
    table = pq.read_table("data")
    if "features" in table.column_names:
        X = _matrix(table["features"], table["values"])
    else:
        X = table.drop_columns(["target", "label"]).combine_chunks().to_batches()[0].to_tensor()
        X = np.asarray(X, float)
    y = table["label"].to_numpy().astype(float)
    y = y > 0 if classify else y
    if library == "snowglm":
        from snowglm.sklearn import SnowClassifier, SnowRegressor

        model = (SnowClassifier if classify else SnowRegressor)(**learner)
    else:
        model = _sgd(classify, **learner)
    model.fit(X[:200], y[:200])  # The first fit pays for imports that the library put off.
    with timed_part():
        model.fit(X, y)


def one_vs_all(target: str, learner: dict[str, Any]) -> None:
    """From Parquet to a saved model, on all cores."""
    from joblib import parallel_config
    from sklearn.multiclass import OneVsRestClassifier

    table, model = pq.read_table("data"), _sgd(True, **learner)
    if pa.types.is_list(table[target].type):
        model, y = OneVsRestClassifier(model, n_jobs=-1), _matrix(table[target])
    else:
        y = _codes(table[target].combine_chunks())
    with parallel_config("threading"):  # SGD releases the GIL, and threads share the matrix.
        _save(model.fit(_matrix(table["features"]), y))


def mixed_model(roles: dict[str, Any], direct: bool, penalty: float = 3) -> None:
    """From Parquet to shared weights plus a ridge deviation for each target, with no tuning."""
    numeric, categorical = roles["numeric"], roles["categorical"]
    names = [roles["target"], roles["label"], *numeric, *categorical]
    table = pq.read_table("data", columns=names).combine_chunks()
    y = table[roles["label"]].to_numpy()

    # Every row has the same number of entries: its shared ones, then a copy in its target's block.
    each = 1 + len(numeric) + len(categorical)
    entries, columns = np.ones((len(y), 2, each)), np.zeros((len(y), 2, each), np.int32)
    for slot, name in enumerate(numeric, 1):
        values = table[name].to_numpy()
        entries[:, :, slot] = ((values - values.mean()) / values.std())[:, None]
        columns[:, 0, slot] = slot
    width = 1 + len(numeric)
    for slot, name in enumerate(categorical, width):
        codes = _codes(table[name].chunk(0))
        columns[:, 0, slot] = width + codes
        width += codes.max() + 1
    columns[:, 1] = columns[:, 0] + width * (1 + _codes(table[roles["target"]].chunk(0)))[:, None]
    X = sparse.csr_matrix((entries.ravel(), columns.ravel(), np.arange(len(y) + 1) * 2 * each))

    if direct:
        from scipy.sparse.linalg import spsolve

        _save(spsolve(X.T @ X + penalty * sparse.identity(X.shape[1]), X.T @ (y - y.mean())))
    else:
        from sklearn.linear_model import Ridge

        _save(Ridge(penalty, fit_intercept=False, copy_X=False).fit(X, y - y.mean()))
