"""Handing a job to other processes by reference, so that it isn't sent again with every unit."""

import functools
import hashlib
import io
import pickle
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from pyarrow import fs

from ..config import SPLITS, Config
from ..job import Job
from ..shards import TABLE, Shard
from ..storage import Location


@dataclass(frozen=True)
class Ticket:
    """Names a job in the scratch folder. Credentials travel with the ticket, and not in the file."""

    checksum: str
    file: Location = field(compare=False)
    private: list[Any] = field(compare=False)

    @staticmethod
    def issue(job: Job) -> "Ticket":
        private: dict[int, Any] = {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if not isinstance(value, fs.FileSystem | Config):
                    return None
                private[id(value)] = value
                return list(private).index(id(value))

        content = io.BytesIO()
        Pickler(content, pickle.HIGHEST_PROTOCOL).dump(job)
        file = job.scratch / f"job-{uuid.uuid4().hex}"
        file.write(content.getvalue())
        return Ticket(hashlib.sha256(content.getvalue()).hexdigest(), file, list(private.values()))

    @functools.lru_cache(maxsize=1)  # noqa: B019 - The one job in hand is meant to be kept.
    def redeem(self) -> Job:
        content = self.file.read()
        if hashlib.sha256(content).hexdigest() != self.checksum:  # Unpickle only what we wrote.
            raise OSError(f"{self.file} has changed since it was written")
        private = self.private

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return private[index]

        return Unpickler(io.BytesIO(content)).load()


def shareable(job: Job) -> Job:
    """The job with its tables in scratch files, where workers can read their parts of them."""

    def on_disk(shard: Shard) -> Shard:
        if isinstance(shard.source, Location):
            return shard
        file = job.scratch / f"table-{uuid.uuid4().hex}.arrow"
        table = shard.source.unify_dictionaries()
        with file.create() as stream, pa.ipc.new_file(stream, table.schema) as writer:
            writer.write_table(table, max_chunksize=1 << 17)
        return replace(shard, source=file)

    data = job.config.data.model_copy(update=dict.fromkeys(SPLITS, TABLE))
    shards = {split: [on_disk(shard) for shard in some] for split, some in job.shards.items()}
    return replace(job, config=job.config.model_copy(update={"data": data}), shards=shards)
