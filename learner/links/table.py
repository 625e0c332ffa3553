"""One model's weights in a table with a place for every feature, so that a code is its own slot.

An example's keyed entries are then used where they lie. Its intercept and numbers are the *head*:
one strength for each of the first places, with NaN where the example has none.

A feature that is not linked has a NaN of its own for a weight. So the score of an example tells,
at no cost, whether it has such a feature.
"""

import numpy as np

from ..arrays import (
    INTERCEPT,
    NUMERIC,
    WEIGHT,
    Examples,
    Extent,
    Lesson,
    Links,
    Model,
    Pass,
    Scratch,
)
from ..compiling import inlined

_NO_LINK_BITS = 0x7FFF_FFFF_FFFF_FFFF
NO_LINK = np.int64(_NO_LINK_BITS).view(np.float64)


@inlined
def take_up(index: int, first: int, before: Links, after: Links, call: Pass, s: Scratch) -> None:
    start = before.bounds[index]
    features, cells = before.features[start : before.bounds[index + 1]], before.cells[start:]
    for at in range(len(features)):
        s.table[features[at]] = cells[at, WEIGHT, 0]
        after.features[first + at] = features[at]


@inlined
def put_down(first: int, end: int, links: Links, s: Scratch) -> None:
    """Move the weights into their cells, which leaves the table clear for the next model."""
    features, cells = links.features[first:end], links.cells[first:end]
    for at in range(len(features)):
        cells[at, WEIGHT, 0] = s.table[features[at]]
        s.table[features[at]] = NO_LINK


@inlined
def link(feature: int, first: int, end: int, links: Links, s: Scratch) -> tuple:
    """Return the feature's weight, and the model's new end."""
    bits = np.float64(s.table[feature]).view(np.int64)
    is_new = bits == _NO_LINK_BITS
    weight = np.int64(0 if is_new else bits).view(np.float64)
    s.table[feature], links.features[np.uint64(end)] = weight, feature
    return weight, end + is_new


@inlined
def gather(
    examples: Examples, example: int, extent: Extent, links: Links, call: Pass, s: Scratch
) -> tuple:
    """It scores the example as well, because one visit to each weight is much faster than two."""
    start, stop = examples.spans[example, 0], examples.spans[example, 1]
    head = s.strengths[: _fill_head(examples.strengths[start:stop], call, s)]
    start += len(call.scaling.centres)
    features, strengths = examples.features[start:stop], examples.strengths[start:stop]
    first, end, is_growing = extent
    total = np.nan if is_growing else _score(head, features, strengths, s.table)
    if total != total:
        total = 0.0
        for feature in range(len(head)):
            if head[feature] == head[feature]:
                weight, end = link(feature, first, end, links, s)
                total += weight * head[feature]
        for entry in range(len(features)):
            weight, end = link(features[entry], first, end, links, s)
            total += weight * strengths[entry]
    s.lanes[0, 0] = total
    return head, features, strengths, end


@inlined
def _fill_head(given: np.ndarray, call: Pass, s: Scratch) -> int:
    """Return its length. The places between the intercept and the numbers are always NaN."""
    (centres, factors), numbers = call.scaling, s.strengths[NUMERIC:]
    s.strengths[INTERCEPT] = 1.0 if call.intercept else np.nan
    for column in range(len(centres)):
        numbers[column] = (given[column] - centres[column]) * factors[column]
    return NUMERIC + len(centres) if len(centres) else call.intercept


@inlined
def _score(
    head: np.ndarray, features: np.ndarray, strengths: np.ndarray, table: np.ndarray
) -> float:
    total = 0.0
    for feature in range(len(head)):
        if head[feature] == head[feature]:
            total += table[feature] * head[feature]
    for entry in range(len(features)):
        total += table[features[entry]] * strengths[entry]
    return total


@inlined
def dot(model: Model, lesson: Lesson) -> None:
    """Nothing to do: the score is there, and no link can have changed since."""


@inlined
def add_step(model: Model, lesson: Lesson, step: float) -> None:
    """Add step × strength to each of the example's weights."""
    table, head = model.table, lesson.head
    for feature in range(len(head)):
        old = table[feature]
        table[feature] = old + step * head[feature] if head[feature] == head[feature] else old
    for entry in range(len(lesson.slots)):
        table[lesson.slots[entry]] += step * lesson.strengths[entry]
