"""The default rule: a Kalman filter, in which each weight is a Gaussian belief.

An example's score has the variance q = xᵀPx + Σ v s², from the dense weights (covariance P, values
x) and the keyed ones (a variance v each, strengths s). Given the implicit step's pull a, and the
family's curvature c at the mode,

    dense weights += a P x,    keyed weight += a v s,    v -= (v s)² c / (1 + c q).

Each keyed link also sums c s x over the first few dense columns. When its weight moves, the dense
weights give back what they had been explaining in its place. Without that, columns that are active
in every row chase the intercept together, and the latest rows count for far more than the rest.

A key that is in every row may have a centre m. Then s is its strength less m, and the intercept
takes up m times each of its moves, so that the weights still apply to the strengths as they are.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import INTERCEPT, RULE_TALLY, WEIGHT, Beliefs, Lesson, Links, Model
from ..compiling import inlined, kernel
from ..families import CURVATURE, Family
from .covariance import decorrelate, narrowed, observe, subtract_product, upper_size
from .implicit import PULL, STEP_ROWS, VARIANCE, implicit_step
from .rule import Rule, do_nothing, register

if TYPE_CHECKING:
    from ..training import Training

UNCERTAINTY, OVERLAP = 1, 2
"""A keyed link's planes: its variance, then its sums of c s x."""
OF_INTERCEPT, OF_NUMERIC, OF_KEYED, OF_TARGET = range(4)
PRIOR_NAMES = ("intercept", "numeric", "keyed", "target")
"""The entries of ``Beliefs.variances``."""
HUBS = 16

_MOST_OVERLAPS = 8
_KEYED_PART, _DENSE_PART, _X, _GAIN, _HUB_GAIN, _SHIFT, _RESIDUALS = range(STEP_ROWS, STEP_ROWS + 7)


@inlined
def overlaps(beliefs: Beliefs) -> int:
    return min(len(beliefs.origins), beliefs.hubs, _MOST_OVERLAPS)


def covariance_size(beliefs: Beliefs) -> int:
    """The tally holds D, and then U."""
    return len(beliefs.origins) + upper_size(len(beliefs.origins), beliefs.hubs)


def work_shape(beliefs: Beliefs) -> tuple[int, int]:
    return _RESIDUALS + beliefs.origins.shape[1], max(beliefs.origins.shape)


def key_table(factors: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """For ``Beliefs.key_factors``: each code's factor, then its centre."""
    table = np.column_stack([factors, centres[: len(factors)]])
    table[:1, 1] = centres.any()  # The intercept's place tells whether there are any.
    return table.ravel()


@inlined
def _has_centres(beliefs: Beliefs) -> bool:
    return len(beliefs.key_factors) > 0 and beliefs.key_factors[1] != 0


@inlined
def _of_key(beliefs: Beliefs, feature: int, field: int, otherwise: float) -> float:
    at = 2 * np.int64(feature) + field
    return beliefs.key_factors[at] if at < len(beliefs.key_factors) else otherwise


@inlined
def _prior_variance(beliefs: Beliefs, feature: int, is_dense: bool) -> float:
    if is_dense:
        return beliefs.variances[OF_INTERCEPT if feature == INTERCEPT else OF_NUMERIC]
    if feature >= beliefs.first_target:
        return beliefs.variances[OF_TARGET]
    return beliefs.variances[OF_KEYED] * _of_key(beliefs, feature, 0, 1.0)


@inlined
def start(model: Model, slot: int, lane: int) -> None:
    beliefs, place = model.beliefs, slot - model.first
    variance = _prior_variance(beliefs, model.features[slot], place < len(beliefs.origins))
    if place < len(beliefs.origins):
        model.cells[slot, WEIGHT, lane] = beliefs.origins[place, lane % model.outputs]
        model.tally[lane, RULE_TALLY + place] = variance
    else:
        model.cells[slot, UNCERTAINTY, lane] = variance


@inlined
def _dense_state(model: Model, lane: int) -> tuple:
    diagonal = model.tally[lane, RULE_TALLY:]
    return diagonal[len(model.beliefs.origins) :], diagonal


@inlined
def _measure(model: Model, lesson: Lesson, lane: int, output: int, keyed: int) -> None:
    """Find the variance of a lane's score. The keyed entries are those from ``keyed`` on."""
    work, total = lesson.work, 0.0
    slots, strengths = lesson.slots[keyed:], lesson.strengths[keyed:]
    for entry in range(len(slots)):
        total += model.cells[slots[entry], UNCERTAINTY, lane] * strengths[entry] ** 2
    upper, diagonal = _dense_state(model, lane)
    x, residuals = work[_X, : len(model.beliefs.origins)], work[_RESIDUALS + output]
    dense = decorrelate(upper, diagonal, model.beliefs.hubs, x, residuals)
    work[_KEYED_PART, output], work[_DENSE_PART, output] = total, dense
    work[VARIANCE, output] = total + dense


@inlined
def _move(model: Model, lesson: Lesson, lane: int, output: int, keyed: int) -> None:
    cells, work, dense = model.cells, lesson.work, len(model.beliefs.origins)
    pull, curvature = work[PULL, output], lesson.weight * max(lesson.fit[lane, CURVATURE], 0.0)
    if not curvature * work[VARIANCE, output] < np.inf:
        return
    # To the dense weights, what is unknown about the keyed ones is just more noise.
    precision = curvature / (1 + curvature * work[_KEYED_PART, output])
    upper, diagonal = _dense_state(model, lane)
    residuals, gain = work[_RESIDUALS + output, :dense], work[_GAIN]
    hubs, variance = model.beliefs.hubs, work[_DENSE_PART, output]
    observe(upper, diagonal, hubs, residuals, precision, variance, gain, work[_HUB_GAIN])
    for j in range(dense):
        gain[j] *= pull

    slots, strengths = lesson.slots[keyed:], lesson.strengths[keyed:]
    overall = curvature / (1 + curvature * work[VARIANCE, output])
    shift = work[_SHIFT, : overlaps(model.beliefs)]
    for j in range(len(shift)):
        total, added = 0.0, precision * work[_X, j]
        for entry in range(len(slots)):
            slot, strength = slots[entry], strengths[entry]
            total += cells[slot, OVERLAP + j, lane] * (cells[slot, UNCERTAINTY, lane] * strength)
            cells[slot, OVERLAP + j, lane] += added * strength
        shift[j] = total * pull
    subtract_product(upper, diagonal, shift, gain)
    for j in range(dense):
        cells[model.first + j, WEIGHT, lane] += gain[j]
    for entry in range(len(slots) if _has_centres(model.beliefs) else 0):
        move = cells[slots[entry], UNCERTAINTY, lane] * strengths[entry] * pull
        centre = _of_key(model.beliefs, model.features[slots[entry]], 1, 0.0)
        cells[model.first, WEIGHT, lane] -= move * centre
    for entry in range(len(slots)):
        slot, strength = slots[entry], strengths[entry]
        uncertainty = cells[slot, UNCERTAINTY, lane]
        cells[slot, WEIGHT, lane] += uncertainty * strength * pull
        cells[slot, UNCERTAINTY, lane] = narrowed(uncertainty, strength, overall)


@inlined
def _split(model: Model, lesson: Lesson) -> int:
    """Lay the dense values out in full, and move the keyed entries last. Return their start."""
    dense, keyed = len(model.beliefs.origins), 0
    for j in range(dense):
        lesson.work[_X, j] = 0.0
    # Each dense column has one entry: its value, or a keyed one that says it is missing.
    for entry in range(dense):
        place = lesson.slots[entry] - model.first
        if place < dense:
            lesson.work[_X, place] = lesson.strengths[entry]
            lesson.slots[entry] = lesson.slots[keyed]
            lesson.strengths[entry] = lesson.strengths[keyed]
            keyed += 1
    for entry in range(keyed, len(lesson.slots) if _has_centres(model.beliefs) else 0):
        feature = model.features[lesson.slots[entry]]
        lesson.strengths[entry] -= _of_key(model.beliefs, feature, 1, 0.0)
    return keyed


def _update_under(family: Family) -> Callable[[Model, Lesson], None]:
    solve = implicit_step(family.assess)

    @inlined
    def update(model: Model, lesson: Lesson) -> None:
        if lesson.weight == 0:
            return
        keyed, outputs = _split(model, lesson), model.outputs
        for first in range(0, model.lanes, outputs):
            for output in range(outputs):
                _measure(model, lesson, first + output, output, keyed)
            label = lesson.label[first:] if model.form.one_vs_all else lesson.label[0:]
            scores, fit = lesson.scores[first:], lesson.fit[first : first + outputs]
            solve(scores, label, lesson.weight, lesson.losses[first], fit, outputs, lesson.work)
            for output in range(outputs):
                _move(model, lesson, first + output, output, keyed)

    return update


def _fade(training: "Training", share: float) -> None:
    beliefs = training.recipe.beliefs
    training.cells[:, OVERLAP : OVERLAP + overlaps(beliefs)] *= share
    _widen(training.links, training.tallies, beliefs, share)


@kernel
def _widen(links: Links, tallies: np.ndarray, beliefs: Beliefs, share: float) -> None:
    """Keep a share of the precision that each weight has gained over its prior."""
    for model in range(len(tallies)):
        for place, slot in enumerate(range(links.bounds[model], links.bounds[model + 1])):
            is_dense = place < len(beliefs.origins)
            prior = _prior_variance(beliefs, links.features[slot], is_dense)
            for lane in range(tallies.shape[1]):
                variance = (
                    tallies[model, lane, RULE_TALLY + place :]
                    if is_dense
                    else links.cells[slot, UNCERTAINTY, lane:]
                )
                variance[0] /= share + (1 - share) * min(variance[0] / prior, 1.0)


def _objection(learner: Any) -> str | None:
    return "calibration has no use, as the rule measures the data" if learner.calibration else None


AUTO = register(
    Rule(
        "auto",
        do_nothing,
        {"pool": True, "min_count": 1},
        update_under=_update_under,
        start=start,
        fade=_fade,
        planes=1,
        shares_passes=False,
        can_explode=False,
        additive=True,
        objection=_objection,
    )
)
