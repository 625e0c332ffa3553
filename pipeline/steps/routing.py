"""The route step: sort each block's examples into the partitions of their targets.

In memory only the examples move, and rows stay where they are. Otherwise each block is spilled as
one file, with a section for each partition.
"""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...learner.arrays import keyed_codes_start
from ..blocks import names
from ..blocks.block import Block, concatenate, group_by
from ..blocks.parcels import read_parcel, write_parcels
from ..blocks.vocabulary import Vocabulary, unify
from ..job import Job, Step
from ..partition.cutting import cut_classes
from ..storage import Location
from .opening import EXAMPLE_BYTES, read_blocks

_SECTION_EXAMPLES = 2048


@dataclass(frozen=True)
class Routed:
    """A block in sections, one for each bucket."""

    place: Block | Location
    bounds: np.ndarray
    """Bucket ``b`` has the examples ``bounds[b]:bounds[b + 1]``."""
    sizes: np.ndarray
    """Each section's bytes."""
    needs_float64: bool
    entries: int
    """Of all its examples, where those of one row each count the row's."""

    @staticmethod
    def of(job: Job, block: Block, order: np.ndarray | None, bounds: np.ndarray) -> "Routed":
        """Keep or spill a block whose examples fall into buckets in this order, or as they are."""
        spans = block.examples["span"]
        entries = int(spans[:, 1].sum() - spans[:, 0].sum())
        facts = block.strengths.dtype == np.float64, entries
        if order is not None:
            block = block.select(order)
        if job.reading.arena:
            return Routed(block, bounds, np.diff(bounds) * EXAMPLE_BYTES, *facts)
        file = job.reading.spill / f"spill-{uuid.uuid4().hex}.arrow"
        sizes = np.zeros(len(bounds) - 1)
        with write_parcels(file) as parcels:
            for bucket in np.flatnonzero(np.diff(bounds)):
                arrays = block.select(slice(*bounds[bucket : bucket + 2])).pack()
                sizes[bucket] = sum(array.nbytes for array in arrays.values())
                parcels.add(arrays)
        return Routed(file, bounds, sizes, *facts)

    def sections(self, job: Job) -> Iterator[Block]:
        """All the examples, in as few blocks as need no copy."""
        if isinstance(self.place, Block):
            yield self.place
        else:
            yield from (self.section(job, bucket) for bucket in np.flatnonzero(self.sizes).tolist())

    def section(self, job: Job, bucket: int) -> Block:
        if isinstance(self.place, Block):
            return self.place.select(slice(*self.bounds[bucket : bucket + 2]))
        arrays = read_parcel(self.place, int(np.count_nonzero(self.sizes[:bucket])))
        return Block.unpack(arrays, keyed_codes_start(len(job.config.data.numeric)))


def _units(job: Job) -> range:
    return range(0 if job.reading.batches_ahead else len(job.reading.units))


def _route(job: Job, index: int) -> tuple[list[Routed], Vocabulary]:
    """Also return the features seen, for one-vs-all, where they decide the size of a model."""
    sizes = [len(partition) for partition in job.partitions]
    bucket_of = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    routed, seen = [], Vocabulary(keyed_codes_start(len(job.config.data.numeric)), range(0))
    for block in _resolved_blocks(job, index):
        if len(sizes) > 1:
            order, bounds = group_by(bucket_of.take(block.examples["target"]), len(sizes))
        else:  # In one-vs-all, too, where every partition reads every row.
            order, bounds = None, np.array([0, len(block)])
        routed.append(Routed.of(job, block, order, bounds))
        if job.one_vs_all:
            seen, _ = block.vocabulary.extended(seen)
        del block
    return routed, seen


def _resolved_blocks(job: Job, index: int) -> Iterator[Block]:
    """A unit's blocks, with the survey's codes in place of their own."""
    if not job.reading.arena:
        for block, _ in read_blocks(job, job.reading.units[index]):
            yield resolve_names(job, block)
            del block, _
        return
    # Joined until their sections are worth having, and no further, so that memory is reused.
    blocks = job.survey.blocks[index]
    waiting: list[Block] = []
    while blocks:
        block, new_codes = blocks.pop(0)
        assert job.survey.vocabulary is not None
        resolve_names(job, block).recode(job.survey.vocabulary, new_codes)
        if waiting and block.features is not waiting[0].features:
            yield concatenate(waiting)
            waiting = []
        waiting.append(block)
        if not blocks or sum(map(len, waiting)) > _SECTION_EXAMPLES * len(job.partitions):
            yield concatenate(waiting)
            waiting = []


def resolve_names(job: Job, block: Block) -> Block:
    survey, examples = job.survey, block.examples
    among = {"target": survey.targets, "label": survey.outputs, "order": survey.order_names}
    for name, known in block.names.items():
        # In prediction a row without a target goes to the null that ends the targets.
        null = len(survey.targets) - 1 if job.purpose == "predict" else -1
        codes = examples[name].astype(np.int64, copy=False)
        resolved = names.recode(codes, names.lookup(known, among[name]), null)
        examples[name] = resolved if name == "target" else resolved.astype(examples[name].dtype)
    block.names = {}
    return block


def _collect(job: Job, results: list[tuple[list[Routed], Vocabulary]]) -> Job:
    routes: dict[str, list[Routed]] = {split: [] for split in job.shards}
    for index, (routed, _) in enumerate(results):
        routes[job.reading.units[index].split] += routed
    job = replace(job, routes=routes)
    if not job.one_vs_all:
        return job
    features = len(unify([seen for _, seen in results])[0]) if results else 1
    return replace(job, partitions=cut_classes(job, features))


ROUTE = Step("route", _units, _route, _collect)
