"""The sweep command: train a grid of settings on one reading of the data, and keep the best."""

import json
import logging
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..learner.metrics import HIGHER_IS_BETTER
from .config import Config
from .errors import SnowglmError
from .files import Entry, Files
from .grid import Setting, data_key, settings_of
from .job import Job
from .manifests import described, fingerprint, new_manifest, stage_run
from .outputs import earlier_run, output_of
from .recipes import is_one_vs_all, lane_groups, rule_of
from .results import leading_metric, overall_metrics
from .run_folder import BEST, LEADERBOARD, Run
from .runners import Runner, start_runner
from .shards import Shard
from .storage import Location, json_bytes
from .train import LEARN, PREPARE, input_shards, training_job
from .workspace import MANIFEST, Workspace, digest, read_manifest, workspace


@dataclass(frozen=True)
class Sweep:
    """A finished sweep."""

    location: Location
    manifest: dict[str, Any]

    @staticmethod
    def at(location: Location) -> "Sweep | None":
        manifest = read_manifest(location)
        return Sweep(location, manifest) if manifest and "ranking" in manifest else None

    @property
    def leaderboard(self) -> pa.Table:
        entries = {entry["path"]: entry for entry in self.manifest["files"]}
        return Files(self.location, entries).read_table(LEADERBOARD)

    @property
    def best(self) -> Run:
        return Run.at(self.location)


def sweep(config: Config, overwrite: bool = False) -> Sweep:
    settings, output = settings_of(config), output_of(config)
    split = _ranking_split(config, settings)
    columns = [name for s in settings if s.config for name in s.config.data.columns]
    shards = input_shards(config, columns=columns)
    identity = fingerprint(
        config, shards, json.dumps(config.sweep, default=str), config.search.model_dump()
    )
    with workspace(output, identity, config.run.scratch) as space:
        earlier, is_done = earlier_run(output, "sweep", identity, overwrite)
        if not is_done:
            with start_runner(config.run) as runner:
                search = _Search(config, settings, shards, space, runner, split, identity)
                paths = search.stage()
            space.publish(paths, earlier)
        finished = Sweep.at(output)
    assert finished
    if finished.manifest["ranking"]["selected_on_test"]:
        logging.getLogger("snowglm").warning(
            "The winner was selected on data.test, so its test figure is optimistic. "
            "With data.validation it would be honest"
        )
    return finished


def _ranking_split(config: Config, settings: list[Setting]) -> str:
    split = next(
        (s for s in ("validation", "test") if getattr(config.data, s) is not None), "train"
    )
    learners = [setting.config.learner for setting in settings if setting.config]
    if split == "train" or config.search.per_target:
        remedy = "drop search.per_target" if config.search.per_target else "give data.validation"
        if any((one.epochs or 1) > 1 or one.rule == "batch-gd" for one in learners):
            raise SnowglmError(f"progressive loss can't judge several epochs or batch-gd: {remedy}")
    if config.search.per_target:
        one_pass = (
            len(lane_groups(config, learners))
            == len({data_key(s) for s in settings if s.config})
            == 1
        )
        if is_one_vs_all(config) or not one_pass or not rule_of(learners[0]).uses_family:
            raise SnowglmError(
                "search.per_target needs a gradient rule with a label, and at most 16 settings "
                "that differ only in numbers such as the rate"
            )
    return split


@dataclass
class _Search:
    config: Config
    settings: list[Setting]
    shards: dict[str, list[Shard]]
    space: Workspace
    runner: Runner
    split: str
    identity: str

    def __post_init__(self) -> None:
        self._files, self._metric = Files(self.space.staging), ""
        self._prepared: tuple[str, Job] | None = None
        self._groups: dict[str, list[Setting]] = defaultdict(list)
        for setting in self.settings:
            if setting.config:
                self._groups[data_key(setting)].append(setting)

    def stage(self) -> list[str]:
        """Stage all the results, and return their paths."""
        for group in self._groups.values():
            self._try_all(group)
        sign = -1 if self._metric in HIGHER_IS_BETTER else 1
        ranked = sorted(self.settings, key=lambda s: math.inf if s.loss is None else sign * s.loss)
        per_target = self.config.search.per_target
        if ranked[0].loss is None and not per_target:
            reason = ranked[0].reason or f"data.{self.split} has no example that can be scored"
            raise SnowglmError(f"no setting of the sweep succeeded. The first: {reason}")
        winners = next(iter(self._groups.values())) if per_target else ranked[:1]
        self._write_run(winners, BEST)
        self._files.write_table(LEADERBOARD, _leaderboard(ranked), exact_types=True)
        ranking = {"split": self.split, "metric": self._metric, "per_target": per_target}
        ranking["selected_on_test"] = self.split == "test" and not per_target
        manifest = new_manifest(
            *("sweep", self.identity, self._files.entries.values()),
            config=described(self.config),
            swept=list(self.config.sweep),
            ranking=ranking,
        )
        self._files.write(MANIFEST, json_bytes(manifest))
        return list(self._files.entries)

    def _try_all(self, group: list[Setting]) -> None:
        try:
            job = self._prepare(group[0])
        except SnowglmError as error:
            if len(self._groups) == 1:
                raise
            for setting in group:
                setting.fail("invalid", error)
            return
        self._metric = leading_metric(job)
        # A pooled model can score unseen targets and others can't, so compare on what all can.
        common = np.arange(len(job.survey.targets)) < job.survey.known
        for numbers in lane_groups(job.config, job.candidates):
            lanes = [group[number] for number in numbers]
            done = self._train(lanes, None)
            for lane, setting in enumerate(lanes):
                if failure := next(
                    filter(None, (o.failures.get(str(lane)) for o in done.outcomes)), None
                ):
                    setting.fail("diverged", failure)
                    continue
                setting.metrics = {
                    split: overall_metrics(done, split, lane) for split in self.shards
                }
                setting.loss = setting.metrics[self.split][self._metric]
                if self._pooling_differs():
                    setting.loss = overall_metrics(done, self.split, lane, common)[self._metric]
                if self.config.search.keep_all:
                    self._write_run([setting], f"settings/{setting.number:04}")

    def _pooling_differs(self) -> bool:
        return len({bool(s.config.learner.pool) for s in self.settings if s.config}) > 1

    def _prepare(self, setting: Setting) -> Job:
        """The routed data for a setting. Only the latest is kept."""
        key = data_key(setting)
        if self._prepared is None or self._prepared[0] != key:
            self._prepared = None
            self.space.scratch.delete()
            configs = [member.config for member in self._groups[key] if member.config]
            job = training_job(configs[0], self.shards, self.space)
            job = replace(job, candidates=tuple(config.learner for config in configs))
            self._prepared = key, self.runner.run(PREPARE, job)
        return self._prepared[1]

    def _train(self, lanes: list[Setting], folder: str | None) -> Job:
        configs = [setting.config for setting in lanes if setting.config]
        job = replace(
            self._prepare(lanes[0]),
            config=configs[0],
            settings=tuple(config.learner for config in configs),
            model_folder=folder,
            picks_per_target=folder == BEST and self.config.search.per_target,
        )
        return self.runner.run(LEARN, job)

    def _write_run(self, lanes: list[Setting], folder: str) -> None:
        """Training a setting again costs less than keeping the weights of all."""
        swept = json.loads(json.dumps([setting.values for setting in lanes], default=str))
        files = stage_run(
            self._train(lanes, folder), "sweep", digest([self.identity, folder]), settings=swept
        )
        for entry in files.entries.values():
            path = f"{folder}/{entry['path']}"
            self._files.entries[path] = Entry(path=path, size=entry["size"], xxh3=entry["xxh3"])


def _leaderboard(ranked: list[Setting]) -> pa.Table:
    columns: dict[str, Any] = {
        "rank": [None if s.loss is None else rank for rank, s in enumerate(ranked, 1)],
        "setting": [s.number for s in ranked],
    }
    for key in ranked[0].values:
        columns[key] = _column([s.values[key] for s in ranked])
    columns["status"] = [s.status for s in ranked]
    columns["loss"] = pa.array([s.loss for s in ranked], pa.float64())
    for split, name in dict.fromkeys(
        (split, n) for s in ranked for split in s.metrics for n in s.metrics[split]
    ):
        columns[f"{split}_{name}"] = [s.metrics.get(split, {}).get(name) for s in ranked]
    columns["reason"] = pa.array([s.reason for s in ranked], pa.string())
    return pa.table(columns)


def _column(values: list[Any]) -> pa.Array:
    """In their own type, or as JSON if they have none in common."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        return pa.array([json.dumps(value, default=str) for value in values])
