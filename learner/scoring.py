"""From published weights to scores, and from scores to predictions."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arrays import INTERCEPT, NUMERIC, PRIOR, UNLINKED, Examples, keyed_codes_start, prefetch_ahead
from .compiling import inlined, kernel
from .compiling.machine import add_scaled
from .families import MEAN, Family


class Weights(NamedTuple):
    """The published weights of several models, laid out like their links."""

    bounds: np.ndarray  # int64 [models + 1]
    features: np.ndarray  # uint32 [slots]
    values: np.ndarray  # float64 [slots, lanes], 0 where not present
    present: np.ndarray | None  # bool [slots, lanes], or None if all are

    def for_scoring(self, numeric_columns: int) -> "Weights":
        """The same with each model's ``(unlinked)`` weight in the cells that it applies to."""
        if self.present is None or not (defaults := self.features == UNLINKED).any():
            return self
        models = np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))
        unlinked = np.zeros((len(self.bounds), self.values.shape[1]))
        unlinked[models[defaults]] = self.values[defaults]
        missing = range(NUMERIC + numeric_columns, keyed_codes_start(numeric_columns))
        as_is = self.present | np.isin(self.features, [PRIOR, *missing])[:, None]
        return self._replace(values=np.where(as_is, self.values, unlinked[models]), present=None)


def add_scores(
    scores: np.ndarray,
    examples: Examples,
    weights: Weights,
    feature_count: int,
    numeric_columns: int,
    intercept: bool,
) -> None:
    """Add each example's score under its model to ``scores`` [examples, lanes]."""
    lanes = scores.shape[1]
    scratch = np.zeros(feature_count, np.uint32), np.zeros(lanes)
    values = weights.values.view()
    values.flags.writeable = False  # As they are when read from a file, to compile just once.
    arrays = weights.bounds, weights.features, values
    _scoring_loop(lanes == 1)(examples, *arrays, numeric_columns, intercept, *scratch, scores)


@functools.cache
def _scoring_loop(one_lane: bool) -> Callable[..., None]:
    @inlined
    def add(total: float, sums: np.ndarray, values: np.ndarray, slot: int, by: float) -> float:
        """One lane sums in a register, and several in ``sums``. Slot -1 adds nothing."""
        if one_lane:
            weight = values[np.uint64(max(slot, 0)), 0]
            return total + (weight if slot >= 0 else 0.0) * by
        if slot >= 0:
            add_scaled(sums, values[slot], by, len(sums), None)
        return total

    def score(
        examples: Examples,
        bounds: np.ndarray,
        features: np.ndarray,
        values: np.ndarray,
        numeric: int,
        intercept: bool,
        slot_after: np.ndarray,
        sums: np.ndarray,
        scores: np.ndarray,
    ) -> None:
        for model in range(len(bounds) - 1):
            first = bounds[model]
            if first == bounds[model + 1] or examples.bounds[model] == examples.bounds[model + 1]:
                continue
            for slot in range(first, bounds[model + 1]):
                slot_after[features[slot]] = slot + 1
            unlinked = _slot_of(UNLINKED, slot_after, first, -1)
            for example in range(examples.bounds[model], examples.bounds[model + 1]):
                prefetch_ahead(examples, example)
                start, stop = examples.spans[example, 0], examples.spans[example, 1]
                total = 0.0
                if intercept:
                    slot = _slot_of(INTERCEPT, slot_after, first, unlinked)
                    total = add(total, sums, values, slot, 1.0)
                for column in range(numeric):
                    value: float = np.float64(examples.strengths[start + column])
                    slot = _slot_of(NUMERIC + column, slot_after, first, unlinked)
                    if value != value:
                        value, slot = (
                            1.0,
                            _slot_of(NUMERIC + numeric + column, slot_after, first, -1),
                        )
                    total = add(total, sums, values, slot, value)
                codes = examples.features[start + numeric : stop]
                strengths = examples.strengths[start + numeric : stop]
                for entry in range(len(codes)):
                    slot = _slot_of(codes[entry], slot_after, first, unlinked)
                    total = add(total, sums, values, slot, np.float64(strengths[entry]))
                total = add(total, sums, values, _slot_of(PRIOR, slot_after, first, -1), 1.0)
                for lane in range(len(sums)):
                    scores[example, lane] += total if one_lane else sums[lane]
                    sums[lane] = 0.0

    return kernel(score, one_lane)


@inlined
def _slot_of(feature: int, slot_after: np.ndarray, first: int, otherwise: int) -> int:
    known = np.int64(slot_after[feature])
    return int(known) - 1 if known > first else otherwise


def means(family: Family, scores: np.ndarray) -> np.ndarray:
    """E[y|x] for ``scores`` [examples, outputs], in the same shape."""
    outputs, result = scores.shape[1], np.empty_like(scores)
    _means_loop(family)(scores, np.full(outputs, 0.5), np.empty((outputs, 3)), result)
    return result


@functools.cache
def _means_loop(family: Family) -> Callable[..., None]:
    assess = family.assess

    def predict(
        scores: np.ndarray, any_label: np.ndarray, fit: np.ndarray, out: np.ndarray
    ) -> None:
        for example in range(len(scores)):
            assess(scores[example], any_label, fit)
            for output in range(len(fit)):
                out[example, output] = fit[output, MEAN]

    return kernel(predict, family.name)


def top_lanes(scores: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's ``count`` highest scores, best first. The earlier wins a tie."""
    best = np.empty((len(scores), min(count, scores.shape[1])), np.int64)
    _select_top(scores, best)
    return best


@kernel
def _select_top(scores: np.ndarray, best: np.ndarray) -> None:
    count = best.shape[1]
    for row in range(len(scores)):
        for lane in range(scores.shape[1]):
            place = min(lane, count)
            while place > 0 and scores[row, lane] > scores[row, best[row, place - 1]]:
                if place < count:
                    best[row, place] = best[row, place - 1]
                place -= 1
            if place < count:
                best[row, place] = lane
