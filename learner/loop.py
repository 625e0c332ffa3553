"""The one training loop, specialised at compile time for a family, a rule and a form.

It goes model by model, and through each model's examples in order:

    find the example's slots -> link new features -> score -> assess -> update

While one model trains, its links and the map from features to slots stay in the cache.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .alarms import watchman
from .arrays import (
    INTERCEPT,
    LINKED,
    NUMERIC,
    SEEN,
    WEIGHT,
    Beliefs,
    Examples,
    Form,
    Lesson,
    Links,
    Model,
    Scaling,
    is_positive,
    offset_of,
    prefetch_ahead,
)
from .compiling import inlined, kernel
from .compiling.machine import add_scaled
from .families import Family
from .rules import Rule


class Pass(NamedTuple):
    """The particulars of one call of the loop."""

    is_first: bool  # Only the first pass links features and keeps scores.
    in_place: bool  # Whether the cells stay in their array.
    intercept: int
    starts_at_zero: bool
    learns_missing: bool  # Whether a missing number is a feature.
    standing: np.ndarray  # The features that every model has a slot for, first of all.
    scaling: Scaling
    settings: np.ndarray
    outputs: int
    resting: np.ndarray  # [models]: those to pass over
    progress: np.ndarray  # [examples, lanes]: receives the scores before each update
    beliefs: Beliefs
    hides_last: bool  # Whether those scores leave out the last entry, of strength 1.


class Scratch(NamedTuple):
    slot_after: np.ndarray  # [features]: 1 + a feature's latest slot, so 0 is none
    slots: np.ndarray
    strengths: np.ndarray
    lanes: np.ndarray  # [3, lanes]: scores, losses, steps
    fit: np.ndarray
    work: np.ndarray


@inlined
def _find_slot(feature: int, first: int, end: int, links: Links, s: Scratch) -> tuple:
    return _claim_slot(feature, s.slot_after[feature], first, end, links, s)


@inlined
def _claim_slot(feature: int, latest: int, first: int, end: int, links: Links, s: Scratch) -> tuple:
    """Return the feature's slot in the model at first:end, and the model's new end.

    Slots only ascend, so those of earlier models never need clearing. There is no branch,
    because whether a feature is new is too hard to predict.
    """
    known = np.int64(latest)
    is_new = known <= first
    slot = end if is_new else known - 1
    s.slot_after[feature] = slot + 1
    links.features[np.uint64(end)] = feature
    return slot, end + is_new


@inlined
def _restore(index: int, first: int, before: Links, after: Links, call: Pass, s: Scratch) -> int:
    """Bring a model's links over from the last call. Return their end."""
    features = before.features[before.bounds[index] : before.bounds[index + 1]]
    for at in range(len(features)):
        s.slot_after[features[at]] = first + at + 1
        after.features[first + at] = features[at]
    if not call.in_place:
        width = after.cells.shape[1] * after.cells.shape[2]
        old, new = before.cells[before.bounds[index] :].flat, after.cells[first:].flat
        for at in range(len(features) * width):
            new[at] = old[at]
    return first + len(features)


@inlined
def _gather(
    examples: Examples, example: int, first: int, end: int, links: Links, call: Pass, s: Scratch
) -> tuple:
    """Put an example's slots and strengths in the scratch. Return their count and the new end."""
    start, stop = examples.spans[example, 0], examples.spans[example, 1]
    count, numeric = call.intercept, len(call.scaling.centres)
    if call.intercept:
        s.slots[0], end = _find_slot(INTERCEPT, first, end, links, s)
        s.strengths[0] = 1.0
    numbers, (centres, factors) = examples.strengths[start : start + numeric], call.scaling
    for column in range(len(numbers)):
        feature, value = NUMERIC + column, (numbers[column] - centres[column]) * factors[column]
        if value != value:
            if not call.learns_missing:
                continue
            feature, value = feature + numeric, 1.0
        slot = np.int64(s.slot_after[np.uint64(feature)]) - 1
        if slot < first:  # Unlike a keyed feature, a numeric column is hardly ever new.
            slot, end = _find_slot(feature, first, end, links, s)
        s.slots[np.uint64(count)], s.strengths[np.uint64(count)] = slot, value
        count += 1
    features = examples.features[start + numeric : stop]
    given = examples.strengths[start + numeric : stop]
    slots, strengths = s.slots[count:], s.strengths[count:]
    # All the look-ups first, so that their cache misses overlap.
    for entry in range(len(features)):
        slots[entry], strengths[entry] = s.slot_after[features[entry]], given[entry]
    for entry in range(len(features)):
        slots[entry], end = _claim_slot(features[entry], slots[entry], first, end, links, s)
    return count + len(features), end


@inlined
def _dot(model: Model, lesson: Lesson) -> None:
    """Score each lane, adding from left to right as SNoW does."""
    if model.form.lanes == 1:
        total = 0.0
        for entry in range(len(lesson.slots)):
            total += model.cells[lesson.slots[entry], WEIGHT, 0] * lesson.strengths[entry]
        lesson.scores[0] = total
        return
    for lane in range(model.lanes):
        lesson.scores[lane] = 0.0
    for entry in range(len(lesson.slots)):
        weights = model.cells[lesson.slots[entry], WEIGHT]
        add_scaled(lesson.scores, weights, lesson.strengths[entry], model.lanes, None)


@functools.cache
def training_loop(family: Family, rule: Rule, form: Form) -> Callable[..., None]:
    assess, start, rescore = family.assess, rule.start, rule.rescore
    watch = watchman(family, rule.can_explode)
    update = rule.update_under(family) if rule.update_under else rule.update
    sets_intercept, first_intercept = family.initial_intercept is not None, family.initial_intercept
    has_plain_outputs, gated, on_positive = bool(family.outputs), form.gated, form.links_on_positive

    @inlined
    def begin(model: Model, slot: int, lane: int) -> None:
        start(model, slot, lane)
        if sets_intercept and model.features[slot] == INTERCEPT:
            model.cells[slot, WEIGHT, lane] = first_intercept

    @inlined
    def count_sightings(model: Model, lesson: Lesson) -> bool:
        """Link the features that reach min_count. Tell whether any did."""
        linked = False
        for lane in range(model.lanes):
            if on_positive and not is_positive(model, lesson, lane):
                continue
            intercept_only = has_plain_outputs and lane % model.outputs > 0
            for slot in lesson.slots[: lesson.intercept if intercept_only else len(lesson.slots)]:
                if model.cells[slot, -1, lane] != LINKED:
                    model.cells[slot, -1, lane] -= 1
                    if -model.cells[slot, -1, lane] >= model.settings[lane].min_count:
                        model.cells[slot, -1, lane], linked = LINKED, True
                        begin(model, slot, lane)
        return linked

    @inlined
    def judge(model: Model, lesson: Lesson) -> None:
        _dot(model, lesson)
        rescore(model, lesson)
        for lane in range(model.lanes):
            is_plain = has_plain_outputs and lane % model.outputs > 0
            if not is_plain or len(lesson.offsets) > 1:
                lesson.scores[lane] += offset_of(lesson.offsets, lane)
        for lane in range(0, model.lanes, model.outputs):
            stop = lane + model.outputs
            label = lesson.label[lane:] if form.one_vs_all else lesson.label[0:]
            loss = assess(lesson.scores[lane:stop], label, lesson.fit[lane:stop])
            for output in range(lane, stop):
                lesson.losses[output] = loss

    def learn(
        examples: Examples, before: Links, after: Links, tallies: np.ndarray, call: Pass, s: Scratch
    ) -> None:
        lanes, outputs = form.lanes or after.cells.shape[2], form.outputs or call.outputs
        end = 0
        for index in range(len(tallies)):
            first, tally = end, tallies[index]
            end = started = _restore(index, first, before, after, call, s)
            earliest, stop = examples.bounds[index], examples.bounds[index + 1]
            if earliest == stop or call.resting[index]:
                after.bounds[index + 1] = end
                continue
            for feature in call.standing:
                _, end = _find_slot(feature, first, end, after, s)

            # The last example comes twice, the second time only to see what its update did.
            for turn in range(earliest, stop + 1):
                example = min(turn, stop - 1)
                prefetch_ahead(examples, example)
                count, end = _gather(examples, example, first, end, after, call, s)
                model = Model(
                    *(form, lanes, outputs, first, end, after.cells, tally),
                    *(call.settings, after.features, call.beliefs),
                )
                lesson = Lesson(
                    *(s.slots[:count], s.strengths[:count], call.intercept),
                    *(examples.labels[example], examples.weights[example]),
                    *(examples.offsets[example], s.lanes[0], s.fit, s.lanes[1], s.lanes[2]),
                    s.work,
                )
                is_new = call.is_first and turn < stop
                if gated:
                    if is_new and not on_positive:
                        count_sightings(model, lesson)
                elif not call.starts_at_zero:
                    for slot in range(started, end):
                        for lane in range(lanes):
                            begin(model, slot, lane)
                    started = end

                # Links that depend on the label come after the score that the metrics see.
                while True:
                    judge(model, lesson)
                    if not is_new:
                        break
                    for lane in range(lanes):
                        call.progress[example, lane] = lesson.scores[lane]
                        if call.hides_last:
                            last = after.cells[s.slots[count - 1], WEIGHT, lane]
                            call.progress[example, lane] -= last
                    is_new = False
                    linked = on_positive and count_sightings(model, lesson)
                    if call.starts_at_zero or not linked:
                        break

                if turn < stop:
                    update(model, lesson)
                for lane in range(lanes):
                    watch(model, lesson, lane, examples.rows[example], turn == stop)
                    tally[lane, SEEN] += turn < stop
            after.bounds[index + 1] = end

    return kernel(learn, family.name, rule.name, form)
