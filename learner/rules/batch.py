"""Batch gradient descent: a pass only gathers, and the weights move between passes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..arrays import INTERCEPT, RULE_TALLY, SEEN, WEIGHT, Lesson, Model, is_linked
from ..compiling import inlined, kernel
from ..families import SLOPE
from ..lbfgs import CELLS_PER_LANE, DONE, RUNNING, UNBOUNDED, Search
from .additive import ADDITIVE, add_steps, set_gradient_steps, shrink
from .rule import ON_LINE, Rule, register

if TYPE_CHECKING:
    from ..training import Training

_GATHERED, _MASS, _MEAN, _SPREAD = 1, 2, 3, 4
STATUS, _LOSS, _TOTAL_MASS, _PEAK_SCORE, _MEASURED = range(RULE_TALLY, RULE_TALLY + 5)

_PRECISION_LIMIT = 18.0
"""A log precision beyond this is a likelihood that grows without bound."""


@inlined
def gather_steps(model: Model, lesson: Lesson) -> None:
    set_gradient_steps(model, lesson)
    add_steps(model, lesson, _GATHERED)


@kernel
def _apply_steps(features: np.ndarray, cells: np.ndarray, l1: np.ndarray, l2: np.ndarray) -> None:
    for slot in range(len(features)):
        for lane in range(cells.shape[2]):
            weight = cells[slot, WEIGHT, lane]
            if features[slot] != INTERCEPT:
                weight *= 1 - l2[lane]
                weight = shrink(weight + cells[slot, _GATHERED, lane], l1[lane], 0.0)
            else:
                weight += cells[slot, _GATHERED, lane]
            cells[slot, WEIGHT, lane], cells[slot, _GATHERED, lane] = weight, 0.0


def _step_after_each_epoch(training: "Training") -> Iterator[None]:
    settings = training.recipe.settings
    l1, l2 = settings["rate"] * settings["l1"], settings["rate"] * settings["l2"]
    for _ in range(training.recipe.epochs):
        yield
        _apply_steps(training.features, training.cells, l1, l2)


@inlined
def gather_gradient(model: Model, lesson: Lesson) -> None:
    """Sum the loss and its gradient and, once, each feature's moments (Welford's method)."""
    for lane in range(model.lanes):
        lesson.steps[lane] = -lesson.fit[lane, SLOPE] * lesson.weight
        model.tally[lane, _LOSS] += lesson.losses[lane] * lesson.weight
        model.tally[lane, _PEAK_SCORE] = max(model.tally[lane, _PEAK_SCORE], lesson.scores[lane])
    add_steps(model, lesson, _GATHERED)
    if model.tally[0, _MEASURED]:
        return
    for lane in range(model.lanes):
        model.tally[lane, _TOTAL_MASS] += lesson.weight
        for entry in range(len(lesson.slots)):
            if is_linked(model, lesson.slots[entry], lane):
                cell, strength = model.cells[lesson.slots[entry], :, lane], lesson.strengths[entry]
                cell[_MASS] += lesson.weight
                gap = strength - cell[_MEAN]
                cell[_MEAN] += gap * (lesson.weight / cell[_MASS])
                cell[_SPREAD] += lesson.weight * gap * (strength - cell[_MEAN])


def _search_until_converged(training: "Training") -> Iterator[None]:
    recipe, tallies = training.recipe, training.tallies
    yield
    if recipe.form.gated:  # The first pass missed what came before each link was made.
        training.cells[:, _GATHERED : _SPREAD + 1], tallies[..., RULE_TALLY:] = 0, 0
        yield
    tallies[..., _MEASURED] = 1
    cells = training.cells
    mass, mean, spread = (cells[:, plane] for plane in (_MASS, _MEAN, _SPREAD))
    search = Search(training, mass, mean, spread, training.per_slot(_TOTAL_MASS))
    status = tallies[..., STATUS]
    status[:] = np.where(tallies[..., SEEN] > 0, RUNNING, DONE)
    for epoch in range(1, recipe.epochs + 1):
        if "log_likelihood" in recipe.family.metrics:
            peaks = tallies[:, recipe.outputs - 1 :: recipe.outputs, _PEAK_SCORE]
            runaway = np.repeat(peaks > _PRECISION_LIMIT, recipe.outputs, axis=1)
        else:
            runaway = np.zeros(status.shape, bool)
        search.advance(cells[:, _GATHERED], tallies[..., _LOSS], runaway, status)
        training.resting[:] = (status != RUNNING).all(axis=1)
        if training.resting.all() or epoch == recipe.epochs:
            break
        cells[:, _GATHERED], tallies[..., [_LOSS, _PEAK_SCORE]] = 0, 0
        yield
    if recipe.family.limit_is_relative:  # Least squares always has a minimum.
        status[status == UNBOUNDED] = DONE
    cells[:, _GATHERED : _SPREAD + 1] = 0


_KEYS = {**ON_LINE, **ADDITIVE, "rate": None}
register(
    Rule("batch-gd", gather_steps, _KEYS, passes=_step_after_each_epoch, planes=1, additive=True)
)
MAXIMUM_LIKELIHOOD = register(
    Rule(
        "batch-gd/search",
        gather_gradient,
        {**ADDITIVE, "epochs": 1000, "min_count": 1, "link_on": "all"},
        passes=_search_until_converged,
        planes=4,
        tally=5,
        working_cells=CELLS_PER_LANE,
        can_explode=False,  # The search steps back from a trial that does.
        additive=True,
    )
)
