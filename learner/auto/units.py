"""The size of each feature's values, so that one prior suits features in any unit."""

import numpy as np

from ..arrays import Examples, Scaling, keyed_codes_start
from ..compiling import kernel

_DOUBTED_SIGHTINGS = 2  # A key's own strengths count as much as its column's after this many.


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
        if examples.weights[example] == 0:
            continue
        for entry in range(
            examples.spans[example, 0] + numeric_columns, examples.spans[example, 1]
        ):
            strength = np.float64(examples.strengths[entry])
            sums[examples.features[entry], 0] += strength != 0
            sums[examples.features[entry], 1] += strength * strength
