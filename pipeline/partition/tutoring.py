"""How rule auto gives a partition's models their examples."""

import numpy as np

from ...learner.auto.fitting import believing, offsets_by_lane
from ...learner.auto.units import wild_columns
from ...learner.training import Training
from ..blocks.vocabulary import Vocabulary
from ..job import Job
from .streams import Portion


class Tutor:
    """Adds the shared scores, shares weights among epochs, and holds back wild examples."""

    def __init__(self, job: Job, index: int, training: Training) -> None:
        assert job.tuning
        self._job, self._tuning, self._training = job, job.tuning, training
        self._targets = job.partitions[index]
        self._scorer = job.tuning.shared and job.tuning.shared.scorer(job)
        self._vocabulary: Vocabulary | None = None
        self.wild = np.zeros(len(job.tuning.limits), np.int64)
        """How many examples were held back, by the numeric column at fault."""

    def follow(self, vocabulary: Vocabulary) -> None:
        if vocabulary is not self._vocabulary:
            self._vocabulary, factors = vocabulary, self._tuning.key_factors.aligned(vocabulary)
            self._training.recipe = believing(self._training.recipe, key_factors=factors)

    def teach(self, portion: Portion, feature_count: int, is_first_pass: bool) -> np.ndarray:
        """As ``Training.learn``."""
        self.follow(portion.vocabulary)
        tuning, examples = self._tuning, portion.examples
        wild = wild_columns(examples, tuning.limits)
        examples = examples._replace(weights=examples.weights * (wild < 0) / tuning.epochs)
        if self._scorer:
            offsets = offsets_by_lane(self._training.recipe, examples)
            self._scorer.add_to(offsets, examples, portion.vocabulary)
            examples = examples._replace(offsets=offsets)
        progress = self._training.learn(examples, feature_count, is_first_pass)
        if is_first_pass:
            self.wild += np.bincount(wild[wild >= 0], minlength=len(self.wild))
            if tuning.shared:
                tuning.shared.remove_hindsight(
                    self._job, tuning.rate, self._targets, examples, progress
                )
        return progress
