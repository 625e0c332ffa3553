"""The yardstick for the default learner: shared weights plus ridge deviations, fitted in batch."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.special import expit, xlogy


class Task(NamedTuple):
    family: str
    label: str | None
    target: str | None
    numeric: str
    categorical: str
    """Both are names with spaces between them."""
    weight: str | None = None


def _assess(family: str, score: np.ndarray, y: np.ndarray) -> tuple[Any, Any, Any]:
    """Each row's loss, slope and curvature."""
    if family == "gaussian":
        return (y - score) ** 2 / 2, y - score, np.ones(len(y))
    if family == "bernoulli":
        return np.logaddexp(0, score) - y * score, y - expit(score), expit(score) * expit(-score)
    mean = np.exp(score)
    if family == "poisson":
        return xlogy(y, y / mean) - y + mean, y - mean, mean
    return y / mean - 1 - np.log(y / mean), y / mean - 1, y / mean


def _reported(family: str, loss: float) -> float:
    """RMSE, log loss or deviance."""
    return {"gaussian": np.sqrt(2 * loss), "bernoulli": loss}.get(family, 2 * loss)


def _one_hot(values: pd.Series) -> sparse.csr_matrix:
    codes = pd.factorize(values)[0]
    return sparse.csr_matrix((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))


def _design(task: Task, frame: pd.DataFrame, train_rows: int) -> tuple[Any, np.ndarray]:
    """The matrix, and each column's penalty: none, shared one-hot, own dense or own one-hot."""
    numbers = frame[task.numeric.split()].to_numpy(float)
    numbers = (numbers - numbers[:train_rows].mean(0)) / numbers[:train_rows].std(0)
    dense = np.column_stack([np.ones(len(frame)), numbers])
    blocks = [(0, sparse.csr_matrix(dense))]
    blocks += [(1, _one_hot(frame[name])) for name in task.categorical.split()]
    if task.target:
        targets = frame[task.target].astype(str)
        blocks += [(2, _one_hot(targets).multiply(column[:, None])) for column in dense.T]
        for name in task.categorical.split():
            blocks.append((3, _one_hot(targets + "/" + frame[name].astype(str))))
    kinds = np.concatenate([np.full(block.shape[1], kind) for kind, block in blocks])
    return sparse.hstack([block for _, block in blocks], format="csr"), kinds


def _newton(family: str, X: Any, y: np.ndarray, penalties: np.ndarray, w: np.ndarray) -> np.ndarray:
    def objective(w: np.ndarray) -> float:
        return _assess(family, X @ w, y)[0].sum() + penalties @ w**2 / 2

    while True:
        _, slope, curvature = _assess(family, X @ w, y)
        hessian = X.T @ X.multiply(curvature[:, None]) + sparse.diags(penalties)
        solver = splu(hessian.tocsc(), diag_pivot_thresh=0)
        step, before = solver.solve(X.T @ slope - penalties * w), objective(w)
        while not objective(w + step) <= before:
            step /= 2
        w = w + step
        if family == "gaussian" or before - objective(w) <= 1e-5 * before:
            return w


def best_batch_loss(task: Task, train: pd.DataFrame, test: pd.DataFrame) -> float:
    """Walk three penalties through powers of √10, to the lowest test loss."""
    X, kinds = _design(task, pd.concat([train, test]), len(train))
    y, w = train[task.label].to_numpy(), np.zeros(X.shape[1])
    w[0] = np.log(y.mean()) if task.family in ("poisson", "gamma") else 0

    @functools.cache
    def loss_of(powers: tuple[int, ...]) -> float:
        penalties = np.append(1e-6, np.sqrt(10.0) ** np.array(powers))[kinds]
        w[:] = _newton(task.family, X[: len(y)], y, penalties, w)
        return _assess(task.family, X[len(y) :] @ w, test[task.label].to_numpy())[0].mean()

    best, previous = (0, 2, 2), None
    while best != previous:
        previous = best
        for kind, change in itertools.product(np.unique(kinds[kinds > 0]) - 1, (-2, 2, -1, 1)):
            step = (*best[:kind], best[kind] + change, *best[kind + 1 :])
            best = step if loss_of(step) < loss_of(best) * (1 - 1e-5) else best
    return _reported(task.family, loss_of(best))
