"""Everything that decides how examples become weights."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .arrays import INTERCEPT, NUMERIC, PRIOR, RULE_TALLY, UNLINKED, Form, Scaling
from .families import Family
from .rules import Rule
from .rules.multiplicative import PLUS_MINUS
from .rules.naive_bayes import NAIVE_BAYES


@dataclass(frozen=True)
class Recipe:
    family: Family
    rule: Rule
    settings: np.ndarray
    """One SETTING for each lane."""
    outputs: int
    epochs: int
    intercept: bool
    scaling: Scaling
    centred: bool
    one_vs_all: bool
    links_on_positive: bool
    averaged: bool

    @property
    def lanes(self) -> int:
        return len(self.settings)

    @property
    def groups(self) -> int:
        return self.lanes // self.outputs

    @property
    def planes(self) -> int:
        return 1 + self.rule.planes + self.averaged + self.form.gated

    @property
    def tally_fields(self) -> int:
        return RULE_TALLY + self.rule.tally

    @cached_property
    def starts_at_zero(self) -> bool:
        """Whether a cell of zeros is a new link as it stands."""
        special = self.rule is PLUS_MINUS or self.family.initial_intercept is not None
        return not (special or self.settings["initial_weight"].any())

    @cached_property
    def standing(self) -> np.ndarray:
        """The features that take a model's first slots, because its weights will need them."""
        features: list[int] = []
        if self.centred:
            features += [INTERCEPT, *range(NUMERIC, NUMERIC + 2 * len(self.scaling.centres))]
        if self.rule is NAIVE_BAYES:
            features.append(PRIOR)
        if self.settings["smoothing"].any():
            features.append(UNLINKED)
        return np.array(features, np.uint32)

    @cached_property
    def form(self) -> Form:
        # A slot that stands ready must not pass for a link, where the two would differ.
        shows_slots = not self.starts_at_zero or self.settings["smoothing"].any()
        gated = (
            self.links_on_positive
            or (self.settings["min_count"] > 1).any()
            or self.family.outputs
            or (len(self.standing) and shows_slots)
        )
        outputs = len(self.family.outputs) or int(self.family.label == "number")
        return Form(
            lanes=outputs if self.groups == 1 and not self.one_vs_all else 0,
            outputs=outputs,
            one_vs_all=self.one_vs_all,
            gated=bool(gated),
            links_on_positive=self.links_on_positive,
            averaged=self.averaged,
            penalised=bool(self.settings["l1"].any() or self.settings["l2"].any()),
        )

    def for_classes(self, count: int) -> "Recipe":
        """The one-vs-all recipe for a model of this many classes."""
        return replace(self, settings=np.repeat(self.settings[:1], count))
