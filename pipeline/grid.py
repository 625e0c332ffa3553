"""The settings of a sweep."""

import json
import math
import random
from dataclasses import dataclass, field
from typing import Any

from .config import Config, with_values
from .errors import SnowglmError
from .recipes import family_of, is_one_vs_all, resolve
from .results import Metrics

MOST_SETTINGS = 10_000
_CHANGE_THE_LOSS = ("learner.family", "data.label", "data.weight")
_CHANGE_THE_ROWS = ("data.train", "data.validation", "data.test", "data.target", "data.target_ids")


@dataclass
class Setting:
    number: int
    values: dict[str, Any]
    config: Config | None = None
    status: str = "ok"
    reason: str | None = None
    metrics: dict[str, Metrics] = field(default_factory=dict)
    loss: float | None = None

    def fail(self, status: str, reason: object) -> None:
        self.status, self.reason = status, str(reason)


def settings_of(config: Config) -> list[Setting]:
    """The grid, or a sample of it. Settings that can't work are marked, with the reason."""
    _check_keys(config)
    size, wanted = math.prod(map(len, config.sweep.values())), config.search.samples
    if min(size, wanted or size) > MOST_SETTINGS or size >= 2**63:
        raise SnowglmError(
            f"the grid has {size:,} settings, and the limit is {MOST_SETTINGS:,}: "
            "search.samples tries a sample"
        )
    points = random.Random(config.search.seed).sample(range(size), min(size, wanted or size))
    settings = [Setting(n, _point(config.sweep, at)) for n, at in enumerate(sorted(points))]
    for setting in settings:
        try:
            setting.config = resolve(with_values(config, setting.values))
        except SnowglmError as error:
            setting.fail("invalid", error)
    configs = [setting.config for setting in settings if setting.config]
    if not configs:
        raise SnowglmError(f"no setting of the sweep is valid. The first: {settings[0].reason}")
    if len({family_of(c.learner).metrics[0] for c in configs if not is_one_vs_all(c)}) > 1:
        raise SnowglmError("learner.rule can't be swept over rules that have different losses")
    return settings


def _check_keys(config: Config) -> None:
    if not config.sweep:
        raise SnowglmError(
            'the config has no [sweep] section, such as "learner.rate" = [0.01, 0.1]'
        )
    for key in config.sweep:
        if not key.startswith(("learner.", "data.")):
            raise SnowglmError(f"{key} can't be swept: only learner and data keys change the model")
        if key in _CHANGE_THE_LOSS + _CHANGE_THE_ROWS:
            what = "loss" if key in _CHANGE_THE_LOSS else "scored rows"
            raise SnowglmError(
                f"{key} can't be swept: it changes the {what}, so results don't compare"
            )


def _point(grid: dict[str, list[Any]], index: int) -> dict[str, Any]:
    """The last key varies fastest."""
    values = {}
    for key, choices in reversed(grid.items()):
        index, choice = divmod(index, len(choices))
        values[key] = choices[choice]
    return {key: values[key] for key in grid}


def data_key(setting: Setting) -> str:
    """Settings with the same key share one reading and routing of the data."""
    assert setting.config
    swept = {key: value for key, value in setting.values.items() if key.startswith("data.")}
    return json.dumps([swept, family_of(setting.config.learner).domain.description], default=str)
