"""The retrain command: learn the new shards, from the version in service, and gate the result."""

import logging
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from ...learner.rules.batch import MAXIMUM_LIKELIHOOD
from ..commands.train import LEARN, PREPARE, input_shards, refuse_leak, training_job
from ..config import Config
from ..errors import SnowglmError
from ..folder.manifests import fingerprint, model_settings, stage_run
from ..folder.outputs import output_of
from ..folder.run import Run
from ..folder.workspace import owning, refuse_other_files, workspace
from ..inputs.shards import (
    Shard,
    as_list,
    in_file_order,
    is_path,
    list_files,
    source_exists,
    would_be_read,
)
from ..job import Job
from ..recipes import resolve, rule_of
from ..runners import Runner, start_runner
from ..steps.opening import OPEN
from ..storage import Location
from .gate import judge, passes, score_in_service, warn_if_ungated
from .ledger import REBUILD, Arrivals, Consumed, find_arrivals, with_compaction
from .settling import has_changed
from .versions import Versions, is_intact

Accept = Literal["compacted", "new"]

MAY_CHANGE = {
    *(f"learner.{key}" for key in ("rate", "decay", "demotion", "l1", "l2", "epochs")),
    *(f"learner.{key}" for key in ("margin_positive", "margin_negative", "shuffle", "seed")),
    *("learner.calibration", "data.order_by", "data.format"),
}
"""These say how to take the next steps, and not what the state means."""


class Retraining(NamedTuple):
    status: Literal["promoted", "rejected", "nothing new"]
    version: str
    """The candidate, or if there is none the version in service."""
    run: Run


def retrain(config: Config, rebuild: bool = False, accept: Accept | None = None) -> Retraining:
    config = resolve(config)
    _check(config, accept)
    versions = Versions(output_of(config))
    with owning(versions.location) as confirm_lock:
        versions.refuse_other_content()
        parent = versions.in_service
        serving = versions.run(parent) if parent else None
        start = None if rebuild else serving
        if start:
            _refuse_changed_settings(config, start)
        ledger = start.manifest["version"]["ledger"] if start else []
        shards = _list_inputs(config, ledger)
        refuse_leak({"train": shards, **input_shards(config, ("validation", "test"))})
        arrivals = find_arrivals(shards, ledger, versions.last_look, config)
        compacted = _compacted(arrivals, accept)
        if arrivals.new:
            lesson = _Lesson(config, start, ledger, arrivals.new, compacted)
            name = lesson.version(versions, parent, serving)
        elif parent and start:
            name = parent
        else:
            raise SnowglmError("data.train has no finished shard to train on")

        result = Retraining("nothing new", name, versions.run(name))
        confirm_lock()
        if name != parent:
            if passed := passes(result.run.manifest["version"]["gate"], config):
                versions.serve(name)
            result = result._replace(status="promoted" if passed else "rejected")
        versions.remember(arrivals.look_after(compacted))
        if config.retrain.keep:
            versions.keep_only(config.retrain.keep, name)
    return result


def _check(config: Config, accept: Accept | None) -> None:
    learner, rule = config.learner, rule_of(config.learner)
    if accept not in (None, *get_args(Accept)):
        raise SnowglmError(f'accept is "compacted" or "new", not {accept!r}')
    if not all(map(is_path, as_list(config.data.train))):
        raise SnowglmError("retrain keeps a ledger of files, so data.train must be paths")
    if rule is MAXIMUM_LIKELIHOOD:
        raise SnowglmError(
            "batch-gd without a rate fits just the rows that it is given, so retraining would "
            "forget all earlier ones: use `snowglm train`, or an on-line rule"
        )
    accumulates = learner.decay or learner.average or (rule.fade and "rate" not in rule.keys)
    if config.retrain.half_life and not accumulates:
        raise SnowglmError(
            f"retrain.half_life has nothing to fade: at a constant rate, {learner.rule} already "
            "forgets, and faster the higher learner.rate is"
        )


def _refuse_changed_settings(config: Config, start: Run) -> None:
    now, before = model_settings(config), model_settings(start.config)
    for key in sorted((now.keys() | before.keys()) - MAY_CHANGE, key=_causes_first):
        if now.get(key) != before.get(key):
            raise SnowglmError(
                f"{key} has changed from {before.get(key)!r} to {now.get(key)!r}, and the state "
                f"of the version in service doesn't fit that. {REBUILD}"
            )


def _causes_first(key: str) -> tuple[bool, str]:
    """Another rule brings other defaults, which the user has never heard of."""
    return key != "learner.rule", key


def _list_inputs(config: Config, ledger: list[Consumed]) -> list[Shard]:
    sources, paths = as_list(config.data.train), [entry["path"] for entry in ledger]
    for source in (Location.of(source) for source in sources if not source_exists(source)):
        # A consumed file may go, and in an object store its folder goes with the last one.
        emptied = not source.is_local and any(
            would_be_read(source.at(path.removeprefix(source.scheme)), source) for path in paths
        )
        if not (emptied or str(source) in paths):
            raise SnowglmError(f"data.train: {source} does not exist")
    return in_file_order([shard for source in sources for shard in list_files(source)])


def _compacted(arrivals: Arrivals, accept: Accept | None) -> list[Consumed]:
    """The consumed shards whose rows are, on the user's word, among the new ones."""
    if arrivals.displaced and accept is None:
        raise SnowglmError(
            f"{arrivals.displaced[0]['path']} was learned from and has vanished, while "
            f"{next(iter(arrivals.new.values())).name} has appeared, which looks like compaction. "
            "If it is, --accept-compaction records the same rows without learning them twice. If "
            "the new shards have new rows, --accept-new learns them"
        )
    if accept != "compacted" or not arrivals.new:
        return []
    if not arrivals.gone:
        logging.getLogger("snowglm").warning(
            "No consumed shard has vanished since the last call, so the unknown ones count as new"
        )
    elif arrivals.waiting:
        raise SnowglmError(f"the compaction may not be over: {arrivals.waiting[0]} is unfinished")
    return arrivals.displaced or arrivals.gone


@dataclass(frozen=True)
class _Lesson:
    """What a candidate starts from, and what it is to learn."""

    config: Config
    start: Run | None
    ledger: list[Consumed]
    new: dict[str, Shard]
    compacted: list[Consumed]

    def version(self, versions: Versions, parent: str | None, serving: Run | None) -> str:
        """Build the next version, unless the very same one is there. Return its name."""
        config, held_out = self.config, input_shards(self.config, ("validation", "test"))
        basis = self.start and (self.start.manifest["fingerprint"], config.retrain.half_life)
        lesson = fingerprint(config, {}, basis, list(self.new), self.compacted)
        is_repeat = serving and serving.manifest["version"]["lesson"] == lesson
        if parent and serving and is_repeat and is_intact(serving):  # The same rebuild again.
            return parent
        rival = serving and serving.manifest["fingerprint"]
        identity = fingerprint(config, held_out, lesson, rival)
        if name := versions.built_as(identity, parent):
            logging.getLogger("snowglm").info("Version %s was built from this data already", name)
            return name

        name = versions.next_name()
        with (
            workspace(versions.location / name, identity, config.run.scratch) as space,
            start_runner(config.run) as runner,
        ):
            refuse_other_files(space.output, [])
            shards = {"train": list(self.new.values()), **held_out}
            job = training_job(config, shards, space, model=self.start)
            job, ledger = self._without_compacted(job, runner)
            scored = score_in_service(job, runner, serving) if serving else None
            job = runner.run([*PREPARE, *LEARN], job)
            for shard in filter(has_changed, self.new.values()):
                raise SnowglmError(f"{shard.name} changed while it was read: nothing was published")
            gate = judge(job, scored)
            if serving:
                warn_if_ungated(gate, config)
            origin = {"parent": parent, "rebuilt": self.start is None, "lesson": lesson}
            version = {**origin, "gate": gate, "ledger": ledger + self._entries(job)}
            space.publish(stage_run(job, "retrain", identity, version=version).entries, None)
        return name

    def _without_compacted(self, job: Job, runner: Runner) -> tuple[Job, list[Consumed]]:
        """Move the shards that only repeat consumed rows from the job to the ledger."""
        if not self.compacted:
            return job, self.ledger
        unknown = self._entries(runner.run([OPEN], job))
        ledger = with_compaction(self.ledger, self.compacted, unknown)
        consumed = {entry["content"] for entry in ledger}
        rest = [shard for content, shard in self.new.items() if content not in consumed]
        return replace(job, shards=job.shards | {"train": rest}), ledger

    def _entries(self, opened: Job) -> list[Consumed]:
        contents = {shard.name: content for content, shard in self.new.items()}
        shards = zip(opened.shards["train"], opened.reading.shard_rows["train"], strict=True)
        return [Consumed(path=s.name, content=contents[s.name], rows=rows) for s, rows in shards]
