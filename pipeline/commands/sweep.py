"""The sweep command: train a grid of settings on one reading of the data, and keep the best."""

import contextlib
import json
import logging
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ...learner.metrics import HIGHER_IS_BETTER
from ..config import Config
from ..errors import DivergenceError, SnowglmError
from ..folder.files import Entry, Files
from ..folder.manifests import described, fingerprint, new_manifest, stage_run
from ..folder.outputs import earlier_run, output_of
from ..folder.results import leading_metric, overall_metrics
from ..folder.run import BEST, LEADERBOARD, Run
from ..folder.workspace import MANIFEST, Workspace, digest, read_manifest, workspace
from ..inputs.shards import Shard
from ..job import Job
from ..partition.outcomes import folder_of
from ..recipes import is_one_vs_all, lane_groups, rule_of
from ..runners import Runner, start_runner
from ..storage import Location, json_bytes
from .grid import Setting, Verdict, data_key, settings_of
from .train import LEARN, PREPARE, input_shards, training_job

_VERDICTS = "verdicts"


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
        return Files.of(self.location, self.manifest["files"]).read_table(LEADERBOARD)

    @property
    def best(self) -> Run:
        return Run.at(self.location)


def sweep(config: Config, overwrite: bool = False) -> Sweep:
    settings, output = settings_of(config), output_of(config)
    valid = [setting for setting in settings if not setting.verdict]
    split = _ranking_split(config, valid)
    shards = input_shards(config, columns=[name for s in valid for name in s.config.data.columns])
    grid = json.dumps(config.sweep, default=str)
    identity = fingerprint(config, shards, grid, config.search.model_dump())
    with workspace(output, identity, config.run.scratch) as space:
        earlier, is_done = earlier_run(output, "sweep", identity, overwrite)
        if not is_done:
            with start_runner(config.run) as runner:
                paths = _Search(config, settings, shards, space, runner, split, identity).stage()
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
    held_out = (name for name in ("validation", "test") if getattr(config.data, name) is not None)
    split, per_target = next(held_out, "train"), config.search.per_target
    learners = [setting.config.learner for setting in settings]
    repeats = any((one.epochs or 1) > 1 or one.rule == "batch-gd" for one in learners)
    if repeats and (split == "train" or per_target):
        remedy = "drop search.per_target" if per_target else "give data.validation"
        raise SnowglmError(f"progressive loss can't judge several epochs or batch-gd: {remedy}")
    if per_target:
        rule = rule_of(learners[0])
        if is_one_vs_all(config) or not (rule.uses_family and rule.shares_passes):
            raise SnowglmError("search.per_target needs a data.label, and gd, egd or egd-pm")
        if len(lane_groups(config, learners)) > 1 or len(set(map(data_key, settings))) > 1:
            raise SnowglmError(
                "search.per_target needs settings that train in one pass: they may differ only "
                "in numbers such as the rate and the penalties"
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
        valid = [setting for setting in self.settings if not setting.verdict]
        self._groups: dict[str, list[Setting]] = {}
        for setting in valid:
            self._groups.setdefault(data_key(setting), []).append(setting)
        self._metric = leading_metric(training_job(valid[0].config, self.shards, self.space))
        self._pooling_differs = len({bool(s.config.learner.pool) for s in valid}) > 1
        self._prepared: tuple[str, Job] | None = None

    def stage(self) -> list[str]:
        """Stage all the results, and return their paths."""
        self._recall()
        for group in self._groups.values():
            self._try_group([setting for setting in group if not setting.verdict])
        sign = -1 if self._metric in HIGHER_IS_BETTER else 1
        ranked = sorted(
            ((setting, setting.verdict) for setting in self.settings if setting.verdict),
            key=lambda pair: math.inf if pair[1].loss is None else sign * pair[1].loss,
        )
        (first, verdict), per_target = ranked[0], self.config.search.per_target
        if verdict.loss is None and not per_target:
            if any(verdict.status == "ok" for _, verdict in ranked):
                raise SnowglmError(f"data.{self.split} has no example to rank the settings by")
            raise SnowglmError(f"no setting of the sweep succeeded. The first: {verdict.reason}")

        best = self._write_run(self._groups[data_key(first)] if per_target else [first], BEST)
        entries = [*best, *(entry for _, verdict in ranked for entry in verdict.files)]
        files = Files.of(self.space.staging, entries)
        files.write_table(LEADERBOARD, _leaderboard(ranked), exact_types=True)
        ranking = {"split": self.split, "metric": self._metric, "per_target": per_target}
        manifest = new_manifest(
            *("sweep", self.identity, files.entries.values()),
            config=described(self.config),
            swept=list(self.config.sweep),
            ranking=ranking | {"selected_on_test": self.split == "test" and not per_target},
        )
        files.write(MANIFEST, json_bytes(manifest))
        return list(files.entries)

    def _recall(self) -> None:
        """Take over the verdicts of an interrupted call."""
        folder = self.space.staging / _VERDICTS
        numbers = [int(name) for name in folder.files() if name.isdecimal()]
        for number in numbers:
            self.settings[number].verdict = Verdict(**(folder / str(number)).read_json())
        if numbers:
            logging.getLogger("snowglm").info("Going on: %d settings are done", len(numbers))

    def _try_group(self, group: list[Setting]) -> None:
        """Try settings that share their data."""
        if not group:
            return
        try:
            self._prepare(group[0])
        except SnowglmError as error:
            if len(self._groups) == 1:
                raise
            for setting in group:
                setting.verdict = Verdict("invalid", str(error))
            return
        for numbers in lane_groups(self.config, [setting.config.learner for setting in group]):
            self._try_lanes([group[number] for number in numbers])

    def _try_lanes(self, lanes: list[Setting]) -> None:
        try:
            done = self._train(lanes, None)
        except SnowglmError as error:
            if len(lanes) == 1:
                status: Any = "diverged" if isinstance(error, DivergenceError) else "invalid"
                lanes[0].verdict = Verdict(status, str(error))
            else:  # Each on its own, so that none spoils another.
                for setting in lanes:
                    self._try_lanes([setting])
            return
        for lane, setting in enumerate(lanes):
            setting.verdict = self._judge(setting, done, lane)
            record = self.space.staging / _VERDICTS / str(setting.number)
            record.write(json_bytes(asdict(setting.verdict)))
        for index in range(len(done.partitions)):  # Or the receipts would pile up, pass by pass.
            folder_of(done, index).delete()

    def _judge(self, setting: Setting, done: Job, lane: int) -> Verdict:
        for outcome in done.outcomes:
            if failure := outcome.failures.get(str(lane)):
                return Verdict("diverged", failure)
        metrics = {split: overall_metrics(done, split, lane) for split in self.shards}
        compared = metrics[self.split]
        if self._pooling_differs:  # Only a pooled model scores unseen targets, so leave them out.
            known = np.arange(len(done.survey.targets)) < done.survey.known
            compared = overall_metrics(done, self.split, lane, known)
        folder = f"settings/{setting.number:04}"
        files = self._write_run([setting], folder) if self.config.search.keep_all else []
        return Verdict("ok", None, metrics, compared[self._metric], files)

    def _prepare(self, setting: Setting) -> Job:
        """The routed data for a setting. Only the latest is kept."""
        key = data_key(setting)
        if self._prepared is None or self._prepared[0] != key:
            self._prepared = None
            self.space.scratch.delete()
            configs = [member.config for member in self._groups[key]]
            candidates = tuple(config.learner for config in configs)
            job = training_job(configs[0], self.shards, self.space, candidates=candidates)
            self._prepared = key, self.runner.run(PREPARE, job)
        return self._prepared[1]

    def _train(self, lanes: list[Setting], folder: str | None) -> Job:
        job = replace(
            self._prepare(lanes[0]),
            config=lanes[0].config,
            settings=tuple(setting.config.learner for setting in lanes),
            model_folder=folder,
            picks_per_target=folder == BEST and self.config.search.per_target,
        )
        return self.runner.run(LEARN, job)

    def _write_run(self, lanes: list[Setting], folder: str) -> list[Entry]:
        """Training a setting again costs less than keeping the weights of all."""
        swept = json.loads(json.dumps([setting.values for setting in lanes], default=str))
        done = self._train(lanes, folder)
        files = stage_run(done, "sweep", digest([self.identity, folder]), settings=swept)
        return [entry | {"path": f"{folder}/{path}"} for path, entry in files.entries.items()]


def _leaderboard(ranked: list[tuple[Setting, Verdict]]) -> pa.Table:
    settings, verdicts = zip(*ranked, strict=True)
    ranks = [None if verdict.loss is None else rank for rank, verdict in enumerate(verdicts, 1)]
    columns = {"rank": pa.array(ranks, pa.int64()), "setting": [s.number for s in settings]}
    for key in settings[0].values:
        columns[key] = _column([setting.values[key] for setting in settings])
    columns["status"] = [verdict.status for verdict in verdicts]
    columns["loss"] = pa.array([verdict.loss for verdict in verdicts], pa.float64())
    figures = [(split, name) for v in verdicts for split in v.metrics for name in v.metrics[split]]
    for split, name in dict.fromkeys(figures):
        columns[f"{split}_{name}"] = [v.metrics.get(split, {}).get(name) for v in verdicts]
    columns["reason"] = pa.array([verdict.reason for verdict in verdicts], pa.string())
    return pa.table(columns)


def _column(values: list[Any]) -> pa.Array:
    """In their own type, or as JSON if they have none in common."""
    kinds = {type(value) for value in values if value is not None}
    if len(kinds) == 1 or kinds == {int, float}:
        with contextlib.suppress(pa.ArrowException, OverflowError):
            if "struct<>" not in str((column := pa.array(values)).type):  # Parquet has no such.
                return column
    return pa.array([json.dumps(value, default=str) for value in values])
