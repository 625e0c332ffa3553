"""The retrain command: learn the new shards, from the version in service, and gate the result."""

import logging
from dataclasses import replace
from typing import Literal, NamedTuple

from ..learner.rules.batch import MAXIMUM_LIKELIHOOD
from .config import Config
from .errors import SnowglmError
from .gate import judge, passes, score_in_service
from .job import Job
from .ledger import (
    REBUILD,
    Arrivals,
    Consumed,
    compacted_among,
    find_arrivals,
    has_changed,
    is_finished,
)
from .manifests import fingerprint, model_settings, stage_run
from .opening import OPEN
from .outputs import output_of
from .recipes import resolve, rule_of
from .run_folder import Run
from .runners import Runner, start_runner
from .shards import Shard, as_list, in_file_order, is_path, list_files, source_exists
from .storage import Location
from .train import LEARN, PREPARE, input_shards, training_job
from .versions import Versions
from .workspace import owning, refuse_other_files, workspace

Accept = Literal["compacted", "new"] | None

_MAY_CHANGE = {
    *(f"learner.{key}" for key in ("rate", "decay", "l1", "l2", "epochs", "shuffle", "seed")),
    *("learner.calibration", "data.order_by", "data.format"),
}


class Retraining(NamedTuple):
    status: Literal["promoted", "rejected", "nothing new"]
    version: str
    """The candidate, or if there is none the version in service."""
    run: Run


def retrain(config: Config, rebuild: bool = False, accept: Accept = None) -> Retraining:
    config = resolve(config)
    _check(config)
    versions = Versions(output_of(config))
    with owning(versions.location) as confirm_lock:
        versions.refuse_other_content()
        serving = versions.run(name) if (name := versions.in_service) else None
        start = None if rebuild else serving
        if start:
            _refuse_changed_settings(config, start)
        arrivals = _look(config, versions, start)
        if arrivals.new:
            name = _candidate(config, versions, serving, start, arrivals, accept)
        elif name is None or start is None:
            raise SnowglmError("data.train has no finished shard to train a first version on")
        run = versions.run(name)
        is_rejected = bool(arrivals.new) and not passes(run.manifest["version"]["gate"], config)
        confirm_lock()
        if not is_rejected:
            if arrivals.new:
                versions.serve(name)
            versions.remember(arrivals.sightings)
        if config.retrain.keep:
            versions.keep_only(config.retrain.keep, name)
    return Retraining(
        "rejected" if is_rejected else "promoted" if arrivals.new else "nothing new", name, run
    )


def _check(config: Config) -> None:
    learner, rule = config.learner, rule_of(config.learner)
    if not all(map(is_path, as_list(config.data.train))):
        raise SnowglmError("retrain keeps a ledger of files, so data.train must be paths")
    if rule is MAXIMUM_LIKELIHOOD:
        raise SnowglmError(
            "batch-gd without a rate fits just the rows that it is given, so retraining would "
            "forget all earlier ones: use `snowglm train`, or an on-line rule"
        )
    accumulates = learner.decay or learner.average or "decay" not in rule.keys
    if config.retrain.half_life and not accumulates:
        raise SnowglmError(
            f"retrain.half_life has nothing to fade: at a constant rate, {learner.rule} already "
            "forgets, and faster the higher learner.rate is"
        )


def _refuse_changed_settings(config: Config, start: Run) -> None:
    now, before = model_settings(config), model_settings(start.config)
    for key in sorted(now.keys() | before.keys()):
        if now.get(key) != before.get(key) and key not in _MAY_CHANGE:
            raise SnowglmError(
                f"{key} has changed from {before.get(key)!r} to {now.get(key)!r}, and the state "
                f"of the version in service doesn't fit that. {REBUILD}"
            )


def _look(config: Config, versions: Versions, start: Run | None) -> Arrivals:
    sources = as_list(config.data.train)
    for source in sources:
        if not source_exists(source):
            raise SnowglmError(f"data.train: {Location.of(source)} does not exist")
    shards = in_file_order([shard for source in sources for shard in list_files(source)])
    ledger = start.manifest["version"]["ledger"] if start else []

    def is_ready(shard: Shard) -> bool:
        return is_finished(shard, config.data.format, config.retrain.settle_seconds)

    return find_arrivals(shards, ledger, versions.last_look, is_ready)


def _candidate(
    config: Config,
    versions: Versions,
    serving: Run | None,
    start: Run | None,
    arrivals: Arrivals,
    accept: Accept,
) -> str:
    """Build the next version, unless the very same one is there. Return its name."""
    if arrivals.vanished and accept is None:
        raise SnowglmError(
            f"{arrivals.vanished[0]['path']} was learned from and has vanished, while "
            f"{arrivals.new[0][0].name} has appeared, which looks like compaction. If it is, "
            "--accept-compaction records the same rows without learning them twice. If the new "
            "shards have new rows, --accept-new learns them"
        )
    held_out, compacts = (
        input_shards(config, ("validation", "test")),
        accept == "compacted" and bool(arrivals.vanished),
    )
    basis = [run and run.manifest["fingerprint"] for run in (serving, start)]
    contents = [content for _, content in arrivals.new]
    identity = fingerprint(config, held_out, basis, contents, compacts, config.retrain.half_life)
    manifests = versions.manifests()
    for name, manifest in manifests.items():
        if manifest["fingerprint"] == identity:
            logging.getLogger("snowglm").info(
                "Version %s was built from the same data already", name
            )
            return name

    name = f"{max(map(int, manifests), default=0) + 1:06}"
    folder = versions.location / name
    with (
        workspace(folder, identity, config.run.scratch) as space,
        start_runner(config.run) as runner,
    ):
        refuse_other_files(folder, [])
        job = training_job(
            config, {"train": [shard for shard, _ in arrivals.new], **held_out}, space, model=start
        )
        job, added = _without_compacted(job, runner, arrivals) if compacts else (job, [])
        before = score_in_service(job, runner, serving) if serving else None
        job = runner.run([*PREPARE, *LEARN], job)
        for shard in filter(has_changed, job.shards["train"]):
            raise SnowglmError(
                f"{shard.name} changed while it was being learned: nothing was published"
            )
        hashes = {shard.name: content for shard, content in arrivals.new}
        learned = zip(job.shards["train"], job.reading.shard_rows["train"], strict=True)
        added += [Consumed(path=s.name, content=hashes[s.name], rows=rows) for s, rows in learned]
        version = {
            "parent": versions.in_service,
            "rebuilt": start is None,
            "gate": judge(job, before, serving),
            "ledger": (start.manifest["version"]["ledger"] if start else []) + added,
        }
        space.publish(stage_run(job, "retrain", identity, version=version).entries, None)
    return name


def _without_compacted(job: Job, runner: Runner, arrivals: Arrivals) -> tuple[Job, list[Consumed]]:
    rows = runner.run([OPEN], job).reading.shard_rows["train"]
    compacted = compacted_among(rows, arrivals.vanished)
    entries = [
        Consumed(path=arrivals.new[at][0].name, content=arrivals.new[at][1], rows=rows[at])
        for at in compacted
    ]
    new = [shard for at, (shard, _) in enumerate(arrivals.new) if at not in compacted]
    return replace(job, shards=job.shards | {"train": new}), entries
