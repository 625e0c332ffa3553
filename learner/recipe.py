"""Everything that decides how examples become weights."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from .arrays import INTERCEPT, NUMERIC, PRIOR, RULE_TALLY, STRANDS, UNLINKED, Beliefs, Form, Scaling
from .families import Family
from .rules import Rule, auto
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
    beliefs: Beliefs = field(default_factory=Beliefs)
    gains_lanes: bool = False
    """Whether links that exist may get new lanes, whose cells have yet to be started."""

    @property
    def is_auto(self) -> bool:
        return self.rule is auto.AUTO

    @property
    def lanes(self) -> int:
        return len(self.settings)

    @property
    def groups(self) -> int:
        return self.lanes // self.outputs

    @property
    def planes(self) -> int:
        return 1 + self.rule_planes + self.averaged + self.form.gated

    @property
    def rule_planes(self) -> int:
        return self.rule.planes + auto.planes(self.beliefs)

    @property
    def covariance_size(self) -> int:
        """The fields that end the tally under rule auto."""
        return auto.covariance_size(self.beliefs)

    @property
    def tally_fields(self) -> int:
        return RULE_TALLY + self.rule.tally + self.covariance_size

    @cached_property
    def starts_at_zero(self) -> bool:
        """Whether a cell of zeros is a new link as it stands."""
        special = self.rule in (PLUS_MINUS, auto.AUTO) or self.family.initial_intercept is not None
        return not (special or self.settings["initial_weight"].any())

    @cached_property
    def standing(self) -> np.ndarray:
        """The features that take a model's first slots, because its weights will need them."""
        features: list[int] = []
        if self.centred:
            features += [INTERCEPT, *range(NUMERIC, NUMERIC + 2 * len(self.scaling.centres))]
        elif self.is_auto:
            features += [INTERCEPT] * self.intercept
            features += range(NUMERIC, NUMERIC + len(self.scaling.centres))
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
            or self.gains_lanes
            or (len(self.standing) and shows_slots and not self.is_auto)
        )
        outputs = len(self.family.outputs) or int(self.family.label == "number")
        lanes = outputs if self.groups == 1 and not self.one_vs_all else 0
        penalised = bool(self.settings["l1"].any() or self.settings["l2"].any())
        is_bare = lanes == 1 and self.starts_at_zero and not (gated or self.averaged or penalised)
        is_wide = len(self.scaling.centres) >= 2 * STRANDS
        return Form(
            lanes=lanes,
            outputs=outputs,
            one_vs_all=self.one_vs_all,
            gated=bool(gated),
            links_on_positive=self.links_on_positive,
            averaged=self.averaged,
            penalised=penalised,
            tabled=is_bare and self.rule.takes_table,
            # Not where a tie decides, for there the last bit of a score changes what is learned.
            stranded=is_wide and self.rule.takes_table and self.rule.uses_family,
        )

    def for_classes(self, count: int) -> "Recipe":
        """The one-vs-all recipe for a model of this many classes."""
        return replace(self, settings=np.repeat(self.settings[:1], count))
