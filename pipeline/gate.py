"""The retraining gate: whether a candidate is fit to replace the version in service."""

from typing import Any

import numpy as np

from ..learner.metrics import HIGHER_IS_BETTER
from . import names
from .config import Config
from .errors import SnowglmError
from .job import Job
from .manifests import model_settings
from .predict import EVALUATE
from .results import leading_metric, overall_metrics
from .run_folder import Run
from .runners import Runner

_DECIDE_THE_LOSS = ("learner.family", "data.label", "data.weight", "data.target")
Before = dict[str, dict[str, Any]]


def score_in_service(job: Job, runner: Runner, serving: Run) -> Before | None:
    """How the version in service does on the new and the test data."""
    shards = {"new_data": job.shards["train"]} | {
        s: some for s, some in job.shards.items() if s == "test"
    }
    if job.model is None:  # A rebuild, which may have changed what there is to compare.
        now, before = model_settings(job.config), model_settings(serving.config)
        if any(now.get(key) != before.get(key) for key in _DECIDE_THE_LOSS) or "test" not in shards:
            return None
        del shards["new_data"]
    config = serving.config.model_copy(update={"run": job.config.run})
    scoring = Job(
        config, "evaluate", shards, job.scratch / "before", job.scratch / "before", serving
    )
    try:
        scored = runner.run(EVALUATE, scoring)
    except SnowglmError:
        if job.model:
            raise
        return None  # The rebuild is for data that the old version can't read.
    return {split: overall_metrics(scored, split) for split in shards}


def judge(job: Job, before: Before | None, serving: Run | None) -> dict[str, Any]:
    metric = leading_metric(job)
    gate = {"before": before, "metric": metric, "in_service": None, "candidate": None}
    if before and serving and metric in before.get("test", {}):
        # On the examples that both can score.
        both = np.arange(len(job.survey.targets)) < job.survey.known
        if serving.shared and job.config.learner.pool:
            both[:] = True
        elif job.config.data.target and not serving.shared:
            both = names.lookup(job.survey.targets, serving.targets) >= 0
        gate["in_service"] = before["test"][metric]
        gate["candidate"] = overall_metrics(job, "test", among=both)[metric]
    return gate | {"margin": job.config.retrain.margin, "passed": passes(gate, job.config)}


def passes(gate: dict[str, Any], config: Config) -> bool:
    old, new = gate["in_service"], gate["candidate"]
    if old is None or new is None:
        return old is None
    worsening = old - new if gate["metric"] in HIGHER_IS_BETTER else new - old
    return worsening <= config.retrain.margin * abs(old)
