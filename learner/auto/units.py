"""The size of each feature's values, so that one prior suits features in any unit."""

import numpy as np

from ..arrays import Examples, Scaling, keyed_codes_start
from ..compiling import kernel
from ..machine import prefetch

_GAP = 30
"""A value is wild if it lies this many times as far from the median as all ordinary ones."""
_WILD_SHARE = 1e-3  # Values that recur more often than this will recur in prediction, too.
_FEWEST_ORDINARY = 20
_PREFETCH = 16
_DOUBTED_SIGHTINGS = 2  # A key's own strengths count as much as its column's after this many.


def fences(values: np.ndarray) -> np.ndarray:
    """[columns, 2]: the range outside which a value of ``values`` [columns, examples] is wild."""
    return np.array([_fence(column[column == column]) for column in values]).reshape(-1, 2)


def _fence(values: np.ndarray) -> tuple[float, float]:
    median = np.median(values) if len(values) else 0.0
    distances = np.sort(abs(values[values != median] - median))
    most_wild = int(np.ceil(len(values) * _WILD_SHARE))
    farthest = distances[max(len(distances) - most_wild, _FEWEST_ORDINARY) - 1 :]
    if not len(farthest):
        return -np.inf, np.inf
    is_last_ordinary = np.append(farthest[1:] / _GAP > farthest[:-1], True)
    reach = _GAP * float(farthest[is_last_ordinary.argmax()])
    return median - reach, median + reach


def scaling_within(
    values: np.ndarray, limits: np.ndarray, exact: Scaling, centred: bool
) -> Scaling:
    """Standardise by the values that aren't wild. Where those don't vary, keep ``exact``."""
    centres, factors = exact.centres.copy(), exact.factors.copy()
    for index, (column, (low, high)) in enumerate(zip(values, limits, strict=True)):
        tame = column[(column >= low) & (column <= high)]
        if len(tame) and tame.min() < tame.max():
            centres[index] = tame.mean() if centred else 0.0
            reach = abs(tame - centres[index]).max()  # Keeps the squares in range.
            factors[index] = 1 / (reach * np.sqrt(np.mean(((tame - centres[index]) / reach) ** 2)))
    return Scaling(centres, factors)


def wild_columns(examples: Examples, limits: np.ndarray) -> np.ndarray:
    """For each example, a numeric column whose value is outside its limits, or -1."""
    wild = np.full(len(examples.spans), -1, np.int32)
    if len(limits):
        _find_wild(examples.spans, examples.strengths, limits, wild)
    return wild


@kernel
def _find_wild(
    spans: np.ndarray, strengths: np.ndarray, limits: np.ndarray, wild: np.ndarray
) -> None:
    for example in range(len(spans)):
        prefetch(strengths, spans[min(example + _PREFETCH, len(spans) - 1), 0])
        for column in range(len(limits)):
            value = strengths[spans[example, 0] + column]
            if value < limits[column, 0] or value > limits[column, 1]:
                wild[example] = column


def key_factors(
    examples: Examples, numeric_columns: int, key_columns: np.ndarray, keyed_columns: int
) -> tuple[np.ndarray, np.ndarray]:
    """1 / the typical squared strength, of each feature code and of each keyed column.

    A key's is its own mean square in ``examples``, drawn towards its column's median if it is rare.
    """
    reserved = keyed_codes_start(numeric_columns)
    sums = np.zeros((reserved + len(key_columns), 2))
    _sum_squares(examples, numeric_columns, sums)
    seen = np.flatnonzero(sums[reserved:, 0])
    counts, squares = sums[reserved + seen].T
    logs, columns = np.log(np.clip(squares / counts, 1e-250, 1e250)), key_columns[seen]
    typical = np.zeros(keyed_columns)
    for column in np.unique(columns):
        typical[column] = np.median(logs[columns == column])
    factors = np.append(np.ones(reserved), np.exp(-typical)[key_columns])
    trust = counts / (counts + _DOUBTED_SIGHTINGS)
    factors[reserved + seen] *= np.exp(trust * (typical[columns] - logs))
    return factors, np.exp(-typical)


@kernel
def _sum_squares(examples: Examples, numeric_columns: int, sums: np.ndarray) -> None:
    for example in range(len(examples.spans)):
        for entry in range(
            examples.spans[example, 0] + numeric_columns, examples.spans[example, 1]
        ):
            strength = np.float64(examples.strengths[entry])
            sums[examples.features[entry], 0] += strength != 0
            sums[examples.features[entry], 1] += strength * strength
