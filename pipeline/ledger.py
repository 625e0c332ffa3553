"""Which shards a retraining has consumed. Shards are known by their content."""

import itertools
import logging
import os
import posixpath
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypedDict

import xxhash

from .errors import SnowglmError
from .formats import FORMATS
from .pieces import DamagedShard, check_whole, shard_format
from .shards import Shard
from .storage import Location

REBUILD = "`snowglm retrain --rebuild` trains afresh on the shards that are there now"
_ABANDONED_SECONDS = 3600
"""A shard that stays unfinished for this long is not being written: it is damaged."""


class Sighting(TypedDict):
    path: str
    size: int
    modified: int
    content: str


class Consumed(TypedDict):
    path: str
    content: str
    rows: int


@dataclass(frozen=True)
class Arrivals:
    """The shards that are there now, compared with a ledger."""

    new: list[tuple[Shard, str]]
    """With their contents' hashes. Of identical ones, just the first."""
    vanished: list[Consumed]
    """Consumed shards that were there at the last look, and lay beside the new ones."""
    sightings: list[Sighting]


def find_arrivals(
    shards: list[Shard],
    ledger: list[Consumed],
    last_look: list[Sighting],
    is_ready: Callable[[Shard], bool],
) -> Arrivals:
    hashes = {(seen["path"], seen["size"], seen["modified"]): seen["content"] for seen in last_look}
    consumed = {entry["content"]: entry for entry in ledger}
    consumed_paths = {entry["path"] for entry in ledger}
    new: dict[str, Shard] = {}
    sightings, waiting = [], set()
    for shard in shards:
        content = hashes.get(shard.identity())
        if content not in consumed and shard.name not in consumed_paths and not is_ready(shard):
            waiting.add(shard.name)
            continue
        content = content or _hash(shard)
        sightings.append(
            Sighting(path=shard.name, size=shard.size, modified=shard.modified, content=content)
        )
        if content not in consumed:
            if shard.name in consumed_paths:
                raise SnowglmError(f"{shard.name} has changed since it was learned from. {REBUILD}")
            new.setdefault(content, shard)
    gone = {seen["content"] for seen in last_look} - {seen["content"] for seen in sightings}
    if waiting:  # A compaction may be under way, so what has gone must not be forgotten yet.
        sightings += [seen for seen in last_look if seen["content"] in gone]
    folders = {posixpath.dirname(shard.name) for shard in new.values()}
    places = {seen["content"]: posixpath.dirname(seen["path"]) for seen in last_look}
    vanished = [
        e for e in ledger if e["content"] in gone and _is_near(places[e["content"]], folders)
    ]
    return Arrivals([(shard, content) for content, shard in new.items()], vanished, sightings)


def _is_near(folder: str, folders: Iterable[str]) -> bool:
    """Compaction writes into the same folder, or gathers folders into one above or below."""
    return any(f"{folder}/".startswith(f"{at}/") or at.startswith(f"{folder}/") for at in folders)


def _hash(shard: Shard) -> str:
    assert isinstance(shard.source, Location)
    digest = xxhash.xxh3_128()
    with shard.source.open() as file:
        while block := file.read_buffer(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def compacted_among(rows: list[int], vanished: list[Consumed]) -> range:
    """Which of the unknown shards, with these numbers of rows, hold the vanished ones' rows."""
    wanted, ends = sum(entry["rows"] for entry in vanished), [0, *itertools.accumulate(rows)]
    if ends[-1] <= wanted:
        return range(len(rows))
    stops = {end: index for index, end in enumerate(ends)}
    runs = [
        range(start, stops[end + wanted]) for start, end in enumerate(ends) if end + wanted in stops
    ]
    if len(runs) != 1:
        raise SnowglmError(
            f"the unknown shards have {ends[-1]:,} rows and the vanished ones had {wanted:,}, so "
            f"it is not clear which are new. Move the new ones away for one call, or {REBUILD}"
        )
    return runs[0]


def is_finished(shard: Shard, declared_format: str | None, settle_seconds: float) -> bool:
    """Whether whoever writes a shard is done with it. If not, say so."""
    assert isinstance(shard.source, Location)
    kind, age = shard_format(shard.name, declared_format), time.time() - shard.modified / 1e9
    if age > _ABANDONED_SECONDS:
        return True
    try:
        has_footer = check_whole(shard, kind)
        finished = has_footer or _has_settled(shard, min(settle_seconds - age, settle_seconds))
        if finished and kind in FORMATS and not shard.name.endswith(".gz"):
            with shard.source.open() as file:
                finished = shard.size > 0 and file.read_at(1, shard.size - 1) in b"\r\n"
    except DamagedShard:
        finished = False
    if not finished:
        logging.getLogger("snowglm").warning(
            "%s looks unfinished, and is left for later", shard.name
        )
    return finished


def _has_settled(shard: Shard, wait: float) -> bool:
    """Text has no end mark. It must not be growing, nor open for writing on this machine."""
    import psutil

    assert isinstance(shard.source, Location)
    time.sleep(max(wait, 0))
    if has_changed(shard):
        return False
    processes = psutil.process_iter(["open_files"]) if shard.source.is_local else ()
    files = (file for process in processes for file in process.info["open_files"] or ())
    return not any(
        f.path == os.path.realpath(shard.name) and getattr(f, "mode", "") != "r" for f in files
    )


def has_changed(shard: Shard) -> bool:
    assert isinstance(shard.source, Location)
    info = shard.source.info()
    tick = 1 if shard.source.is_local else 10**9  # Object stores list finer times than they tell.
    return info.size != shard.size or abs((info.mtime_ns or 0) - shard.modified) >= tick
