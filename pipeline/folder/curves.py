"""A run's learning curve and its predicted-against-observed, from a sample of its examples.

Which examples are sampled follows from their places in the order of targets, and not from how the
work was split. Only the means of bins reach the run folder, so it holds nobody's row.
"""

import math
from typing import Any

import numpy as np

from ...learner import metrics
from ...learner.arrays import Examples
from ...learner.scoring import means
from ..blocks.parcels import Parcel
from ..job import Job
from ..recipes import family_of
from ..storage import json_bytes
from .files import Files
from .results import leading_metric
from .run import CURVES

SAMPLE_SIZE, BINS, FEWEST_IN_A_BIN = 1 << 15, 20, 10
_GOLDEN = (math.sqrt(5) - 1) / 2
_FIELDS = ("place", "earlier", "weight", "predicted", "observed", "metric")


class Sample:
    """A partition's share of a split's sample. Examples that are not in it cost nothing."""

    def __init__(self, job: Job, split: str, targets: range, threshold: float) -> None:
        self._job, self._thresholds = job, np.array([threshold])
        self._family = family_of(job.config.learner)
        counts = job.survey.examples[split]
        if job.one_vs_all:  # Every partition sees every row.
            counts, targets = np.array([job.survey.counts[split]["examples"]]), range(1)
        before = counts[: targets.start].sum()
        starts = np.cumsum(np.append(before, counts[targets.start : targets.stop]))
        self._places = _sampled_places(starts[0], starts[-1], counts.sum())
        self._models = np.searchsorted(starts, self._places, "right") - 1
        self._earlier = self._places - starts[self._models]
        self._next = starts[:-1]
        """The place of each model's next example."""
        self._found = [np.zeros((0, len(_FIELDS)))]

    def add(self, examples: Examples, scores: np.ndarray) -> None:
        now, self._next = self._next, self._next + np.diff(examples.bounds)
        first, end = np.searchsorted(self._places, [now, self._next])
        here = np.arange(np.sum(end - first)) + np.repeat(end - np.cumsum(end - first), end - first)
        at = self._places[here] + (examples.bounds[:-1] - now)[self._models[here]]
        some = examples._replace(
            bounds=np.arange(len(at) + 1), labels=examples.labels[at], weights=np.ones(len(at))
        )
        places, earlier, weights = self._places[here], self._earlier[here], examples.weights[at]
        predicted, observed, metric = self._outcomes(some, scores[at], places)
        self._found.append(np.column_stack([places, earlier, weights, predicted, observed, metric]))

    def finish(self) -> Parcel:
        return {"sample": np.concatenate(self._found)}

    def _outcomes(
        self, some: Examples, scores: np.ndarray, places: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What was predicted and observed, and the leading metric, for each example."""
        family, each = self._family, np.arange(len(scores))
        if self._job.one_vs_all:  # The score for now: means can tie where scores don't.
            best = each, scores.argmax(axis=1)
            return scores[best], some.labels[best], some.labels[best]
        sums = np.zeros((len(scores), 1, metrics.FIELDS))
        metrics.add_examples(sums, family, some, scores, self._thresholds, one_vs_all=False)
        metric = metrics.metrics_of(family, sums[:, 0])[leading_metric(self._job)]
        predicted = means(family, scores)
        if family.label == "class":
            return predicted.max(axis=1), sums[:, 0, metrics.CORRECT], metric
        share = each, places % some.labels.shape[1]
        return predicted[share], some.labels[share], metric


def _sampled_places(start: int, stop: int, total: int) -> np.ndarray:
    """One of every few places. The offset varies, so as not to follow a period in the data."""
    stride = max(math.ceil(total / SAMPLE_SIZE), 1)
    blocks = np.arange(start // stride, stop // stride + 1)
    places = blocks * stride + (blocks * _GOLDEN % 1 * stride).astype(np.int64)
    return places[(places >= start) & (places < stop)]


def write_curves(files: Files, job: Job) -> None:
    samples = {split: _whole_sample(job, split) for split in job.shards}
    with np.errstate(all="ignore"):
        curves = {
            "metric": leading_metric(job),
            "learning": _learning_curve(samples["train"], leading_metric(job)),
            "calibration": {split: _calibration(sample) for split, sample in samples.items()},
        }
    files.write(CURVES, json_bytes(curves))


def _whole_sample(job: Job, split: str) -> Parcel:
    parts = [outcome.cards.get(split, {}).get("sample", np.zeros(0)) for outcome in job.outcomes]
    rows = np.concatenate([np.zeros(0), *map(np.ravel, parts)]).reshape(-1, len(_FIELDS))
    sample = dict(zip(_FIELDS, rows.T, strict=True))
    if not job.one_vs_all:
        return _rows(sample, np.argsort(sample["place"], kind="stable"))
    sample = _rows(sample, np.argsort(-sample["predicted"], kind="stable"))
    best = _rows(sample, np.unique(sample["place"], return_index=True)[1])
    scores = best["predicted"].reshape(-1, 1)
    return best | {"predicted": means(family_of(job.config.learner), scores)[:, 0]}


def _learning_curve(sample: Parcel, metric: str) -> list[dict[str, Any]]:
    """The metric by how many examples the target had learned from. Early bins are narrow."""
    power = 2 if metric == "rmse" else 1
    columns = {"learned": sample["earlier"], "value": sample["metric"] ** power}
    bins = _binned(sample["weight"], columns, (np.arange(1, BINS) / BINS) ** 2)
    return [row | {"value": row["value"] ** (1 / power)} for row in bins]


def _calibration(sample: Parcel) -> list[dict[str, Any]]:
    columns = {name: sample[name] for name in ("predicted", "observed")}
    return _binned(sample["weight"], columns, np.arange(1, BINS) / BINS)


def _binned(weights: np.ndarray, columns: Parcel, quantiles: np.ndarray) -> list[dict[str, Any]]:
    """The columns' means between quantiles of the first one, whose equal values share a bin."""
    keys = next(iter(columns.values()))
    if len(keys) < FEWEST_IN_A_BIN:
        return []
    ordered, edges, start = np.sort(keys), [], 0
    for edge in ordered[(quantiles * len(keys)).astype(int)]:
        end = np.searchsorted(ordered, edge, "right")
        if min(end - start, len(keys) - end) >= FEWEST_IN_A_BIN:
            edges.append(edge)
            start = end
    bins = np.searchsorted(edges, keys)
    sizes, masses = np.bincount(bins), np.bincount(bins, weights)
    averages = {name: np.bincount(bins, weights * v) / masses for name, v in columns.items()}
    return [
        {"examples": int(sizes[at]), **{name: float(v[at]) for name, v in averages.items()}}
        for at in np.flatnonzero(np.isfinite(list(averages.values())).all(axis=0))
    ]


def _rows(sample: Parcel, order: np.ndarray) -> Parcel:
    return {name: values[order] for name, values in sample.items()}
