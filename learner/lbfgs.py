"""Many independent L-BFGS searches in step, each taking one trial point per pass over the data.

A *problem* is one group of lanes of one model. It minimises the summed loss plus
l2 w²/2 + l1 |w|, in coordinates where every feature is centred and has unit spread, so raw
columns are as easy as standardised ones. With l1 this is OWL-QN (Andrew and Gao, 2007).
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from .arrays import INTERCEPT, WEIGHT
from .compiling import inlined, kernel

if TYPE_CHECKING:
    from .training import Training

RUNNING, DONE, UNBOUNDED = 0.0, 1.0, 2.0

TOLERANCE = 1e-11
"""A search ends after `_PATIENCE` steps in a row that gain less than this share of the loss."""
_PATIENCE, _HISTORY, _ARMIJO, _MOST_RETREATS = 3, 16, 1e-4, 60
_NEGLIGIBLE_LOSS = 1e-6
"""Gains are measured against at least this share of the first loss, or 0 would never be reached."""
_STILL_MOVING = 0.02
"""Scores that move this much for no gain are on their way to infinity."""

# A problem's vectors, and its numbers.
_CENTRE, _SCALE, _L1, _L2, _POINT, _GRADIENT, _TRIAL, _TRIAL_GRADIENT, _DESCENT = range(9)
_DIRECTION, _MOVES = 9, 10
_CHANGES = _MOVES + _HISTORY
_VALUE, _FIRST_VALUE, _LENGTH, _PAIRS, _QUIET, _RETREATS, _STARTED, _DRIFT, _ALPHAS = range(9)
_CURVATURES = _ALPHAS + _HISTORY
CELLS_PER_LANE = _CHANGES + _HISTORY


class Search:
    def __init__(
        self,
        training: "Training",
        mass: np.ndarray,
        mean: np.ndarray,
        spread: np.ndarray,
        total: np.ndarray,
    ) -> None:
        """Take each cell's moments over the examples that hold it, and its model's total mass."""
        self._links, recipe = training.links, training.recipe
        self._outputs = outputs = recipe.outputs
        free = (training.features == INTERCEPT)[:, None]
        has_intercept = np.zeros(training.tallies.shape[:2], bool)
        has_intercept[training.slot_models[free[:, 0]]] = mass[free[:, 0]] > 0
        centred = has_intercept[training.slot_models] & ~free
        share = np.divide(mass, total, out=np.zeros_like(mass), where=total > 0)
        l1, l2 = recipe.settings["l1"] * ~free, recipe.settings["l2"] * ~free
        squares = spread + mass * mean**2 * (1 - share * centred)
        # A constant column says nothing that the intercept doesn't, and is left where it is.
        varies = squares > 1e-24 * mass * mean**2
        scale = np.sqrt(np.divide(total, squares + l2, out=np.zeros_like(mass), where=varies))

        def by_group(cells: np.ndarray) -> np.ndarray:
            return cells.reshape(len(cells), -1, outputs).swapaxes(0, 1).reshape(groups, -1)

        groups = recipe.lanes // outputs
        self._vectors = np.zeros((groups, CELLS_PER_LANE, len(mass) * outputs))
        for row, cells in enumerate([mean * share * centred, scale, l1, l2]):
            self._vectors[:, row] = by_group(cells)
        self._numbers = np.zeros((len(training.tallies), groups, _CURVATURES + _HISTORY))
        self._features = training.features

    def advance(
        self, gradient: np.ndarray, loss: np.ndarray, runaway: np.ndarray, status: np.ndarray
    ) -> None:
        """Take the loss and gradient at the current weights, and set the next ones to try."""
        weights = self._links.cells[:, WEIGHT]
        arrays = self._vectors, self._numbers, weights, gradient, loss, runaway, status
        _advance_all(self._links.bounds, self._features, self._outputs, *arrays)


@kernel
def _advance_all(
    bounds: np.ndarray,
    features: np.ndarray,
    outputs: int,
    vectors: np.ndarray,
    numbers: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    loss: np.ndarray,
    runaway: np.ndarray,
    status: np.ndarray,
) -> None:
    for model in range(len(bounds) - 1):
        first, end = bounds[model], bounds[model + 1]
        intercept = -1
        for slot in range(first, end):
            if features[slot] == INTERCEPT:
                intercept = slot - first
        for group in range(len(vectors)):
            lane = group * outputs
            if status[model, lane] != RUNNING:
                continue
            v, n = vectors[group, :, first * outputs : end * outputs], numbers[model, group]
            w = weights[first:end, lane : lane + outputs]
            penalty = _read_trial(v, w, gradient[first:end, lane : lane + outputs], intercept)
            verdict = _judge_trial(v, n, loss[model, lane] + penalty, runaway[model, lane])
            _move(v, n, w, intercept, verdict == RUNNING)
            for output in range(outputs):
                status[model, lane + output] = verdict


@inlined
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@inlined
def _read_trial(v: np.ndarray, weights: np.ndarray, gradient: np.ndarray, intercept: int) -> float:
    """Store the trial's weights, and its gradient in scaled coordinates. Return the penalty."""
    penalty, outputs = 0.0, weights.shape[1]
    for slot in range(len(weights)):
        for k in range(outputs):
            i, weight = slot * outputs + k, weights[slot, k]
            slope = gradient[slot, k] - v[_CENTRE, i] * gradient[intercept, k]
            v[_TRIAL, i] = weight
            v[_TRIAL_GRADIENT, i] = (slope + v[_L2, i] * weight) * v[_SCALE, i]
            penalty += 0.5 * v[_L2, i] * weight**2 + v[_L1, i] * abs(weight)
    return penalty


@inlined
def _judge_trial(v: np.ndarray, n: np.ndarray, value: float, runaway: bool) -> float:
    """Accept the trial and find a new direction, or shorten the step. Return the status."""
    move = v[_MOVES + int(n[_PAIRS]) % _HISTORY]
    if not n[_STARTED]:
        n[_STARTED], n[_FIRST_VALUE] = 1, abs(value)
    elif value <= n[_VALUE] - _ARMIJO * _dot(v[_DESCENT], move):
        small = TOLERANCE * max(abs(value), _NEGLIGIBLE_LOSS * n[_FIRST_VALUE])
        n[_QUIET] = n[_QUIET] + 1 if n[_VALUE] - value <= small else 0
        n[_DRIFT] = max(0.5 * n[_DRIFT], math.sqrt(_dot(move, move)))
        _remember_step(v, n)
    else:
        n[_RETREATS] += 1
        n[_LENGTH] *= 0.25
        hopeless = _dot(v[_DESCENT], move) <= 1e-3 * TOLERANCE * abs(n[_VALUE])
        return _ending(n) if hopeless or n[_RETREATS] > _MOST_RETREATS else RUNNING
    n[_VALUE], n[_RETREATS], n[_LENGTH] = value, 0, 1.0
    for i in range(v.shape[1]):
        v[_POINT, i], v[_GRADIENT, i] = v[_TRIAL, i], v[_TRIAL_GRADIENT, i]
    if runaway:
        return UNBOUNDED
    return RUNNING if n[_QUIET] < _PATIENCE and _find_direction(v, n) else _ending(n)


@inlined
def _ending(n: np.ndarray) -> float:
    return UNBOUNDED if n[_QUIET] and n[_DRIFT] > _STILL_MOVING else DONE


@inlined
def _remember_step(v: np.ndarray, n: np.ndarray) -> None:
    newest = int(n[_PAIRS]) % _HISTORY
    for i in range(v.shape[1]):
        v[_CHANGES + newest, i] = v[_TRIAL_GRADIENT, i] - v[_GRADIENT, i]
    n[_CURVATURES + newest] = _dot(v[_MOVES + newest], v[_CHANGES + newest])
    if n[_CURVATURES + newest] > 0:
        n[_PAIRS] += 1


@inlined
def _find_direction(v: np.ndarray, n: np.ndarray) -> bool:
    """The two-loop recursion (Nocedal and Wright, algorithm 7.4). False at a minimum."""
    descent, direction, pairs = v[_DESCENT], v[_DIRECTION], int(n[_PAIRS])
    for i in range(len(descent)):
        slope, l1, weight = v[_GRADIENT, i], v[_L1, i] * v[_SCALE, i], v[_POINT, i]
        pull = math.copysign(l1, weight) if weight else -math.copysign(min(l1, abs(slope)), slope)
        descent[i] = direction[i] = -(slope + pull)
    size = math.sqrt(_dot(descent, descent))
    if not size > 0:
        return False
    oldest = max(pairs - _HISTORY + 1, 0)  # One place is kept free for the step being tried.
    for pair in range(pairs - 1, oldest - 1, -1):
        at = pair % _HISTORY
        n[_ALPHAS + at] = _dot(v[_MOVES + at], direction) / n[_CURVATURES + at]
        for i in range(len(direction)):
            direction[i] -= n[_ALPHAS + at] * v[_CHANGES + at, i]
    at = (pairs - 1) % _HISTORY
    scale = n[_CURVATURES + at] / _dot(v[_CHANGES + at], v[_CHANGES + at]) if pairs else 1 / size
    for i in range(len(direction)):
        direction[i] *= scale
    for pair in range(oldest, pairs):
        at = pair % _HISTORY
        gap = n[_ALPHAS + at] - _dot(v[_CHANGES + at], direction) / n[_CURVATURES + at]
        for i in range(len(direction)):
            direction[i] += gap * v[_MOVES + at, i]
    for i in range(len(direction)):
        if v[_L1, i] and v[_POINT, i] == 0 and direction[i] * descent[i] <= 0:
            direction[i] = 0.0
    return True


@inlined
def _move(v: np.ndarray, n: np.ndarray, weights: np.ndarray, intercept: int, onward: bool) -> None:
    """Set the weights to the next trial, or back to the best point."""
    move, outputs = v[_MOVES + int(n[_PAIRS]) % _HISTORY], weights.shape[1]
    for k in range(outputs):
        shift = 0.0
        for slot in range(len(weights)):
            i = slot * outputs + k
            move[i] = n[_LENGTH] * v[_DIRECTION, i] if onward else 0.0
            old = v[_POINT, i]
            new = old + move[i] * v[_SCALE, i]
            if v[_L1, i] and new * old < 0:  # Under l1 a weight stops at 0.
                new, move[i] = 0.0, -old / v[_SCALE, i]
            weights[slot, k] = new
            shift += v[_CENTRE, i] * (new - old)
        if intercept >= 0:
            weights[intercept, k] -= shift
