"""Choosing the prior variances, by how well each choice predicts examples not yet learned."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .. import metrics
from ..arrays import RULE_TALLY, WEIGHT, Examples, Scaling
from ..recipe import Recipe
from .fitting import as_one_model, believing, cost_of, fit
from .samples import places_in_model, reshuffled

SEARCH_EXAMPLES = 1 << 15
_FEWEST_EXAMPLES = 1 << 10
_TRIAL_BUDGET = 1 << 24
_MOST_COPIES = 8
_STRIDES, _LONGEST_WALK = (8.0, 8.0, 2.0), 6
_EVIDENCE = 0.25
"""A change must save this share of one example's loss, so that nothing drifts on noise alone."""
_NULL_PASSES, _VAGUE = 6, 1e4


def search_size(recipe: Recipe, examples: Examples) -> int:
    """How many such examples one trial of the search can afford."""
    return int(
        np.clip(_TRIAL_BUDGET / cost_of(recipe, examples), _FEWEST_EXAMPLES, SEARCH_EXAMPLES)
    )


def null_model(recipe: Recipe, examples: Examples) -> tuple[np.ndarray, float]:
    """Fit an intercept alone. Return it [outputs], and the variance that one example leaves."""
    examples = as_one_model(examples)._replace(spans=np.zeros_like(examples.spans))
    recipe = replace(
        recipe, intercept=True, centred=True, scaling=Scaling(np.zeros(0), np.zeros(0))
    )
    origins, unit = np.zeros((1, recipe.outputs)), 1 / examples.weights.mean()
    labels_vary = (examples.labels != examples.labels[0]).any()
    means = slice(1 if recipe.family.outputs else None)
    for attempt in range(_NULL_PASSES):
        # Vague at first, to get near from any distance, and then steady, to get it right.
        variances = np.full(4, unit * (_VAGUE if attempt < _NULL_PASSES // 2 else 1))
        training, _ = fit(believing(recipe, variances=variances, origins=origins), examples)
        origins = training.cells[0, WEIGHT].reshape(-1, recipe.outputs).mean(0, keepdims=True)
        if labels_vary:
            unit = (len(examples.rows) + 1) / np.mean(1 / training.tallies[0, means, RULE_TALLY])
    return origins[0], float(unit)


def tuned(recipe: Recipe, examples: Examples, kinds: Sequence[int]) -> Recipe:
    """Walk each of these kinds of variance up or down, for as long as the loss clearly falls."""
    count = len(examples.rows)
    # Few examples are tried in several orders, since one order judges only its last ones.
    copies = int(np.clip(search_size(recipe, examples) // count, 1, _MOST_COPIES))
    examples = reshuffled(examples, copies)
    # The trained model is what matters, and its late predictions say most about it.
    earlier, size = places_in_model(examples)
    judged = as_one_model(examples)._replace(weights=examples.weights * ((earlier + 1) / size) ** 2)

    @functools.cache
    def loss_of(variances: tuple[float, ...]) -> float:
        _, scores = fit(believing(recipe, variances=np.array(variances)), examples)
        sums, thresholds = np.zeros((1, recipe.groups, metrics.FIELDS)), np.zeros(recipe.groups)
        metrics.add_examples(sums, recipe.family, judged, scores, thresholds, recipe.one_vs_all)
        return float(np.nan_to_num(sums[0, :, metrics.LOSS].sum(), nan=np.inf))

    def walk(start: tuple[float, ...], kind: int, stride: float) -> tuple[float, ...]:
        for _ in range(_LONGEST_WALK):
            step = (*start[:kind], start[kind] * stride, *start[kind + 1 :])
            if not loss_of(step) < loss_of(start) - _EVIDENCE * abs(loss_of(start)) / count:
                break
            start = step
        return start

    best = tuple(recipe.beliefs.variances.tolist())
    for stride in _STRIDES:
        for kind in kinds:
            higher = walk(best, kind, stride)
            best = higher if higher != best else walk(best, kind, 1 / stride)
    return believing(recipe, variances=np.array(best))
