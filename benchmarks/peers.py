"""The jobs that snowglm's are compared with."""

import sys
from dataclasses import replace
from typing import Any

from benchmarks.datasets import LATER, PLAIN, ROUTED, Dataset
from benchmarks.jobs import RATE, Job, Section, call
from benchmarks.workloads import TARGETS

VW = "Vowpal Wabbit"
# Its squared loss lacks the factor 1/2, so half the rate makes the same step.
_SQUARED = f"--sgd --power_t 0 -l {RATE / 2}"


def _vw(options: str, data: Dataset, needs: Job | None = None) -> Job:
    command = [sys.executable, "-m", "vowpalwabbit", "--quiet", "-d", "data/rows.vw"]
    return Job(VW, command + options.split(), data(data.rows, "vw"), needs=needs)


def vw_train(data: Dataset, shape: str, learning: str = _SQUARED) -> Job:
    """Train from a warm cache, and write the model. ``shape`` is what the cache depends on."""
    cache = replace(_vw(f"{shape} --sgd --testonly --cache_file cache", data), lasting=True)
    return _vw(f"{shape} {learning} --cache_file before/cache -f model", data, cache)


def vw_routed(rows: int, bits: int = 29) -> Job:
    """With 29 bits each link has a weight of its own; with fewer, weights collide."""
    return vw_train(ROUTED(rows), f"--csoaa {TARGETS} -b {bits}").called(f"{VW} `-b {bits}`")


def vw_plain(rows: int) -> Job:
    return vw_train(PLAIN(rows), "-b 18")


def vw_one_vs_all(data: Dataset, reduction: str, learner: Section) -> Job:
    # It has no perceptron: the hinge loss makes the same updates, with a margin.
    loss = "hinge" if learner["rule"] == "perceptron" else "logistic"
    steps = f"--sgd --power_t 0 -l {learner['rate']} --passes {learner['epochs']} --holdout_off"
    return vw_train(data, f"{reduction} -b 22", f"--loss_function {loss} {steps}")


def vw_evaluate(rows: int, output: str = "") -> Job:
    options = f"--testonly -i before/model --cache_file before/before/cache {output}"
    return _vw(options, ROUTED(rows), vw_routed(rows))


def vw_predict(rows: int) -> Job:
    # Only the raw predictions hold a score for each active target.
    return vw_evaluate(rows, "--raw_predictions predictions")


def vw_retrain(rows: int) -> Job:
    return _vw(f"{_SQUARED} -i before/model -f model", LATER(rows // 100), vw_routed(rows))


def program(name: str, function: str, data: Dataset, *arguments: Any) -> Job:
    """Return a job that calls a function of this package."""
    return Job(name, call(function, *arguments), data, compiles=name == "snowglm")


def floor(name: str, function: str, model: Job) -> Job:
    """Return a job of ``floors``, which takes the size of its output from a finished run."""
    return Job(name, call(f"floors.{function}"), model.data, needs=model)
