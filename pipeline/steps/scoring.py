"""The score step: a partition's examples under finished weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...learner.arrays import Examples
from ...learner.scoring import Weights, add_scores
from ..blocks.parcels import Parcel
from ..blocks.vocabulary import Aligner, Vocabulary
from ..folder.model_files import Part, read_weights
from ..folder.weight_tables import Layout, shared_layout
from ..job import Job, Step
from ..partition.outcomes import Outcome, folder_of
from ..partition.scorecards import scorecard
from ..partition.streams import Stream


class Scorer:
    """Weights, kept in the codes of whichever examples they score."""

    def __init__(self, job: Job, weights: Weights, vocabulary: Vocabulary) -> None:
        self._numeric = len(job.config.data.numeric)
        self._intercept = (job.settings or [job.config.learner])[0].intercept
        self._weights, self._aligner = weights.for_scoring(self._numeric), Aligner(vocabulary)

    def add_to(self, scores: np.ndarray, examples: Examples, vocabulary: Vocabulary) -> None:
        if (new_codes := self._aligner.follow(vocabulary)) is not None:
            self._weights = self._weights._replace(features=new_codes[self._weights.features])
        if len(self._weights.bounds) == 2:  # One model, which may be shared by many targets.
            examples = examples._replace(bounds=examples.bounds[[0, -1]])
        features = len(self._aligner.vocabulary)
        add_scores(scores, examples, self._weights, features, self._numeric, self._intercept)


def layout_of(job: Job, index: int) -> Layout:
    survey, targets, data = job.survey, job.partitions[index], job.config.data
    known = survey.targets[targets.start : targets.stop].cast(survey.target_type)
    nullable = data.target is None or bool(job.tuning and job.tuning.shared)
    return Layout(data, known, survey.outputs, survey.key_type, nullable=nullable)


def layout_of_shared(job: Job) -> Layout:
    survey = job.survey
    return shared_layout(job.config.data, survey.outputs, survey.target_type, survey.key_type)


def part_of(job: Job, index: int) -> Part | None:
    """The model's file for a partition. Partitions are cut so that there is at most one."""
    if job.model is None:
        return None
    targets = job.partitions[index]
    for part, known in zip(job.model.parts, job.survey.part_ranges, strict=True):
        if known.start < targets.stop and targets.start < known.stop:
            return part
    return None


def score_split(
    job: Job, split: str, index: int, scorers: Sequence[Scorer], settings: int
) -> Parcel:
    lanes = len(job.partitions[index]) if job.one_vs_all else settings * job.survey.output_count
    with scorecard(job, split, index, folder_of(job, index) / split, settings) as card:
        for portion in Stream(job, split, index, lanes):
            scores = np.zeros((len(portion.examples.rows), lanes))
            for scorer in scorers:
                scorer.add_to(scores, portion.examples, portion.vocabulary)
            add_offsets(job, scores, portion.examples)
            card.add(portion, scores)
            del portion
        return card.finish()


def add_offsets(job: Job, scores: np.ndarray, examples: Examples) -> None:
    if job.config.data.offset or job.config.data.exposure:
        family = job.roles("train").family
        scores[:, :: len(family.outputs) or 1] += examples.offsets


def has_examples(job: Job, split: str, index: int) -> bool:
    if job.one_vs_all:
        return bool(job.survey.counts[split]["examples"])
    targets = job.partitions[index]
    return bool(job.survey.examples[split][targets.start : targets.stop].any())


def largest_first(job: Job) -> list[int]:
    """So that no worker is left alone with a large partition at the end."""
    if job.one_vs_all:
        return list(range(len(job.partitions)))
    sizes = sum(
        (r.sizes for some in job.routes.values() for r in some), np.zeros(len(job.partitions))
    )
    return np.argsort(-sizes, kind="stable").tolist()


def collect_outcomes(job: Job, outcomes: list[Outcome]) -> Job:
    return replace(job, outcomes=sorted(outcomes, key=lambda outcome: outcome.index))


def _score(job: Job, index: int) -> Outcome:
    assert job.model
    outcome, scorers = Outcome(index), []
    splits = [split for split in job.shards if has_examples(job, split, index)]
    if splits and job.model.shared:
        layout = layout_of_shared(job)
        scorers.append(Scorer(job, *read_weights(job.model.files, job.model.shared, layout)))
    if splits and (part := part_of(job, index)):
        scorers.append(Scorer(job, *read_weights(job.model.files, part, layout_of(job, index))))
    if scorers or job.purpose == "predict":
        outcome.cards = {split: score_split(job, split, index, scorers, 1) for split in splits}
    return outcome


SCORE = Step("score", largest_first, _score, collect_outcomes)
