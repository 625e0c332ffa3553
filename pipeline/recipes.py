"""From a config to the learner's recipe: defaults filled in, and impossible jobs refused."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from ..learner.arrays import SETTING, Beliefs, Scaling
from ..learner.families import FAMILIES, Family
from ..learner.recipe import Recipe
from ..learner.rules import RULES, Rule, auto
from .blocks.vocabulary import reserved_names
from .config import Config, Data, Learner, suggestion
from .errors import SnowglmError

_RULE_KEYS = {key for rule in RULES.values() for key in rule.keys}
_HARMLESS_KEYS = {"threshold", "demotion", "margin_positive", "margin_negative", "link_on"}
"""SNoW takes these for every rule, so they may stand where they have no effect."""
_NEUTRAL = {"epochs": 1, "min_count": 1}
_MOST_LANES = 16
_OWN_LINKS = {"gaussian": "identity", "bernoulli": "logit", "beta": "logit", "softmax": "softmax"}


def public_names(registry: Iterable[str]) -> list[str]:
    return [name for name in registry if "/" not in name]


def rule_of(learner: Learner) -> Rule:
    searches = learner.rate is None and f"{learner.rule}/search" in RULES
    return RULES[f"{learner.rule}/search" if searches else learner.rule]


def family_of(learner: Learner) -> Family:
    if not rule_of(learner).uses_family:
        return FAMILIES["bernoulli/activation"]
    return FAMILIES.get(f"{learner.family}/{learner.link}", FAMILIES[learner.family])


def is_auto(learner: Learner) -> bool:
    return learner.rule == auto.AUTO.name


def is_one_vs_all(config: Config) -> bool:
    return config.data.label is None


def is_centred(learner: Learner) -> bool:
    return learner.standardize and learner.intercept and rule_of(learner).additive


def resolve(config: Config) -> Config:
    """Fill in the rule's defaults, and refuse what can't work, before any data is read."""
    learner = config.learner
    for key, registry in ("family", FAMILIES), ("rule", RULES):
        name, known = getattr(learner, key), public_names(registry)
        if name not in known:
            hint = suggestion(name, known) or f" (choose from {', '.join(known)})"
            raise SnowglmError(f"learner.{key}: unknown {key} {name!r}{hint}")
    rule = rule_of(learner)
    if not rule.uses_family and "family" not in learner.model_fields_set:
        learner = learner.model_copy(update={"family": "bernoulli"})
    _check_labels(config.data, learner)
    _check_columns(config.data, learner)
    learner = _with_defaults(learner, rule)
    _check_family(learner)
    if objection := rule.objection(learner):
        raise SnowglmError(f"rule {learner.rule}: learner.{objection}")
    if is_auto(learner):
        can_pool = config.data.target is not None and not is_one_vs_all(config)
        shuffle, pool = not config.data.order_by, learner.pool and can_pool
        learner = learner.model_copy(update={"standardize": True, "shuffle": shuffle, "pool": pool})
    if learner.shuffle and config.data.order_by:
        raise SnowglmError("learner.shuffle and data.order_by each set the order: drop one")
    return config.model_copy(update={"learner": learner})


def _with_defaults(learner: Learner, rule: Rule) -> Learner:
    values = {}
    for key in sorted(_RULE_KEYS):
        given = getattr(learner, key)
        if key in rule.keys:
            values[key] = rule.keys[key] if given is None else given
            if values[key] is None:
                raise SnowglmError(f"rule {learner.rule} needs learner.{key}")
            continue
        values[key] = None
        if given and given != _NEUTRAL.get(key):
            if key not in _HARMLESS_KEYS:
                users = [name for name in public_names(RULES) if key in RULES[name].keys]
                raise SnowglmError(
                    f"rule {learner.rule} has no use for learner.{key}: remove it, or set "
                    f"learner.rule to one of {', '.join(users)}"
                )
            logging.getLogger("snowglm").warning("Rule %s ignores learner.%s", learner.rule, key)
    return learner.model_copy(update=values)


def _check_family(learner: Learner) -> None:
    family, rule = family_of(learner), rule_of(learner)
    if not rule.uses_family and learner.family != "bernoulli":
        raise SnowglmError(
            f"rule {learner.rule} says yes or no, and has no gradient rule for the family "
            f"{learner.family}: remove learner.family, or use a rule such as gd"
        )
    links = [_OWN_LINKS.get(learner.family, "log"), "canonical"]
    if learner.link not in (None, *links):
        raise SnowglmError(f"learner.link for {learner.family} is {' or '.join(links)}")
    if (family.outputs or family.initial_intercept) and not learner.intercept:
        raise SnowglmError(f"family {family.name} needs learner.intercept = true")
    if family.initial_intercept and not (rule.additive and "initial_weight" in rule.keys):
        raise SnowglmError(
            f"the canonical link needs a negative score, which rule {learner.rule} can't keep: "
            'use link = "log", or rule gd or batch-gd'
        )


def _check_labels(data: Data, learner: Learner) -> None:
    if data.label is None:
        if data.target is None or learner.family != "bernoulli":
            raise SnowglmError(
                "data.label is missing. Only one-vs-all has none: there data.target names the "
                "classes, and the family is bernoulli or the rule perceptron, winnow or naive-bayes"
            )
    elif learner.rule == "naive-bayes":
        raise SnowglmError(
            "naive-bayes counts classes, and has no gradient rule to learn a label with: "
            "remove data.label, and name the class column in data.target"
        )
    elif (family_of(learner).label == "shares") != (len(data.labels) > 1) or not data.labels:
        raise SnowglmError("data.label is one column, or for dirichlet a list of two or more")


def _check_columns(data: Data, learner: Learner) -> None:
    keyed = [column.keys for column in data.keyed]
    reserved = reserved_names(data.numeric)
    for names in reserved, keyed, data.labels:
        for name, count in Counter(names).items():
            if count > 1:
                raise SnowglmError(f"the name {name!r} is used twice among the data's columns")
    if taken := set(keyed) & set(reserved) - set(data.numeric):
        raise SnowglmError(
            f"the name {min(taken)!r} is reserved in the weight table: rename the column"
        )
    if predicted := {*data.numeric, *keyed} & set(data.labels or [str(data.target)]):
        raise SnowglmError(
            f"column {min(predicted)!r} is to be predicted, so it can't be a feature too"
        )
    if not (data.numeric or keyed or learner.intercept):
        raise SnowglmError("there is nothing to learn from: no features and no intercept")


def make_recipe(
    config: Config, learners: Sequence[Learner], outputs: int, scaling: Scaling
) -> Recipe:
    """One group of lanes for each of ``learners``, which are one of the ``lane_groups``."""
    first, rule = learners[0], rule_of(learners[0])
    settings = np.zeros(len(learners), SETTING)
    for key in SETTING.names or ():
        settings[key] = [getattr(one, key, None) or _NEUTRAL.get(key, 0) for one in learners]
    classifies = is_one_vs_all(config) or not rule.uses_family
    beliefs = auto.blank(family_of(first), first.intercept + len(config.data.numeric), outputs)
    return Recipe(
        family=family_of(first),
        rule=rule,
        settings=np.repeat(settings, outputs),
        outputs=outputs,
        epochs=first.epochs or 1,
        intercept=first.intercept,
        scaling=scaling,
        centred=is_centred(first) and bool(config.data.numeric),
        one_vs_all=is_one_vs_all(config),
        links_on_positive=classifies and first.link_on != "all" and not is_auto(first),
        averaged=bool(first.average),
        beliefs=beliefs if is_auto(first) else Beliefs(),
    )


def cells_per_link(config: Config, learners: Sequence[Learner], outputs: int) -> int:
    """The most floats that a link takes while any of these learners train, or when scoring."""
    widest = outputs
    for group in lane_groups(config, learners):
        some = [learners[index] for index in group]
        recipe = make_recipe(config, some, outputs, Scaling(np.zeros(0), np.zeros(0)))
        widest = max(widest, recipe.lanes * (recipe.planes + recipe.rule.working_cells))
    return widest


def lane_groups(config: Config, learners: Sequence[Learner]) -> list[list[int]]:
    """Which learners can share a pass as lanes, because they differ only in numbers."""
    groups: dict[str, list[int]] = {}
    for index, learner in enumerate(learners):
        rest = learner.model_dump_json(exclude=set(SETTING.names or ()))
        alone = is_one_vs_all(config) or not rule_of(learner).shares_passes
        groups.setdefault(str(index) if alone else rule_of(learner).name + rest, []).append(index)
    # Picking a setting for each target needs them all in one pass.
    most = len(learners) if config.search.per_target else _MOST_LANES
    return [group[at : at + most] for group in groups.values() for at in range(0, len(group), most)]
