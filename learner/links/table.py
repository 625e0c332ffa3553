"""One model's weights in a table with a place for every feature, so that a code is its own slot.

An example's keyed entries are then used where they lie. Its intercept and numbers are the *head*:
one strength for each of the first places, with NaN where the example has none.

A feature that is not linked has the weight -0.0. That adds nothing to a score, and no sum gives it
once 0.0 has been added.
"""

import numpy as np

from ..arrays import INTERCEPT, NUMERIC, WEIGHT, Examples, Lesson, Links, Model, Pass, Scratch
from ..compiling import inlined

NO_LINK = -0.0
_NO_LINK_BITS = np.float64(NO_LINK).view(np.int64)


@inlined
def is_unlinked(weight: float) -> bool:
    return bool(np.float64(weight).view(np.int64) == _NO_LINK_BITS)


@inlined
def take_up(index: int, first: int, before: Links, after: Links, call: Pass, s: Scratch) -> None:
    start = before.bounds[index]
    features, cells = before.features[start : before.bounds[index + 1]], before.cells[start:]
    for at in range(len(features)):
        s.table[features[at]] = cells[at, WEIGHT, 0] + 0.0
        after.features[first + at] = features[at]


@inlined
def put_down(first: int, end: int, links: Links, s: Scratch) -> None:
    """Move the weights into their cells, which leaves the table clear for the next model."""
    features, cells = links.features[first:end], links.cells[first:end]
    for at in range(len(features)):
        cells[at, WEIGHT, 0] = s.table[features[at]]
        s.table[features[at]] = NO_LINK


@inlined
def link(feature: int, first: int, end: int, links: Links, s: Scratch) -> int:
    weight = s.table[feature]
    links.features[np.uint64(end)] = feature
    s.table[feature] = weight + 0.0
    return end + is_unlinked(weight)


@inlined
def gather(
    examples: Examples, example: int, first: int, end: int, links: Links, call: Pass, s: Scratch
) -> tuple:
    """It scores the example as well, because one visit to each weight is much faster than two."""
    start, stop = examples.spans[example, 0], examples.spans[example, 1]
    head = s.strengths[: _fill_head(examples.strengths[start:stop], call, s)]
    total, news = 0.0, False
    for feature in range(len(head)):
        if head[feature] == head[feature]:
            total += s.table[feature] * head[feature]
            news |= is_unlinked(s.table[feature])
    for feature in range(len(head) if news else 0):
        if head[feature] == head[feature]:
            end = link(feature, first, end, links, s)

    start += len(call.scaling.centres)
    features, strengths = examples.features[start:stop], examples.strengths[start:stop]
    if call.is_first:
        for entry in range(len(features)):
            feature = features[entry]
            total += s.table[feature] * strengths[entry]
            end = link(feature, first, end, links, s)
    else:
        for entry in range(len(features)):
            total += s.table[features[entry]] * strengths[entry]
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
def dot(model: Model, lesson: Lesson) -> None:
    """Nothing to do: the score is there, and no link can have changed since."""


@inlined
def add_step(model: Model, lesson: Lesson, step: float) -> None:
    """Add step × strength to each of the example's weights."""
    table, head = model.table, lesson.head
    for feature in range(len(head)):
        table[feature] += step * head[feature] if head[feature] == head[feature] else NO_LINK
    for entry in range(len(lesson.slots)):
        table[lesson.slots[entry]] += step * lesson.strengths[entry]
