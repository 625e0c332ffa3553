"""Writing an output folder: all or nothing, by one job at a time, and without renaming a folder.

A job works in ``OUTPUT/.snowglm``. Once everything is staged there it writes a swap record, which
is its commit. Then the old manifest goes, the files move, and the new manifest comes last. Every
one of those steps can be repeated, so whoever comes next can finish the swap.
"""

import contextlib
import os
import posixpath
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import xxhash

from .errors import SnowglmError
from .locks import LOCK, Busy, locked
from .storage import DRAFT, Location, json_bytes

FORMAT_VERSION = 1
MANIFEST, CURRENT, WORK = "manifest.json", "CURRENT", ".snowglm"
_SWAP = "swap.json"
_SWAP_WAIT_SECONDS = 10


@dataclass(frozen=True)
class Workspace:
    output: Location
    staging: Location
    scratch: Location
    confirm_lock: Callable[[], None]

    def publish(self, paths: Iterable[str], earlier: dict[str, Any] | None) -> None:
        """Put these staged files, the manifest among them, in place of the ``earlier`` run."""
        refuse_other_files(self.output, files_of(earlier))
        self._commit(list(paths), files_of(earlier))

    def withdraw(self, run: dict[str, Any]) -> None:
        """Delete a run's own files."""
        self._commit([], files_of(run))

    def _commit(self, new: list[str], old: list[str]) -> None:
        self.confirm_lock()
        if lost := set(new) - set(self.staging.files()):
            raise OSError(f"{self.staging / min(lost)} has been deleted: run the command again")
        swap = {"staging": self.staging.name, "new": new, "old": old}
        (self.output / WORK / _SWAP).write(json_bytes(swap))
        _swap(self.output)


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json_bytes(value))


@contextlib.contextmanager
def workspace(output: Location, fingerprint: str, scratch_root: str | None) -> Iterator[Workspace]:
    """Lock the output. What a stopped job with the same fingerprint had staged is still there."""
    work = output / WORK
    spill = work if scratch_root is None else Location.of(scratch_root)
    spill /= f"snowglm-scratch-{digest(str(output))}"
    with owning(output) as confirm:
        _swap(output)
        _clear(work, keep=fingerprint)
        spill.delete()
        try:
            # A name of its own, because the workers of a killed job may still be writing.
            yield Workspace(output, work / fingerprint, spill / uuid.uuid4().hex, confirm)
        except SnowglmError:  # Running it again would fail again.
            if not (work / _SWAP).exists():
                _clear(work)
            raise
        else:
            _clear(work)
        finally:
            spill.delete()


@contextlib.contextmanager
def temporary_folder(root: str | None) -> Iterator[Location]:
    """A private folder within ``root``, or within the system's temporary folder."""
    folder = Location.of(root or tempfile.gettempdir()) / f"snowglm-{uuid.uuid4().hex}"
    if root is None:
        os.mkdir(folder.path, 0o700)
    try:
        yield folder
    finally:
        folder.delete()


@contextlib.contextmanager
def owning(output: Location) -> Iterator[Callable[[], None]]:
    """Hold a folder's lock. If nothing was written, leave no trace."""
    if output.info().is_file:
        raise SnowglmError(f"the output {output} is a file, and must be a folder")
    existed = output.exists()
    try:
        with locked(output / WORK, output) as confirm:
            yield confirm
    finally:
        (output / WORK).delete_if_empty()
        if not existed:
            output.delete_if_empty()


def _clear(work: Location, keep: str = "") -> None:
    for info in work.children():
        if info.base_name != keep and not info.base_name.startswith(LOCK):
            work.at(info.path).delete()


def _swap(output: Location) -> None:
    record = output / WORK / _SWAP
    if not record.exists():
        return
    swap = record.read_json()
    new, old = _inside(swap["new"], record), _inside(swap["old"], record)
    staging = output / WORK / _inside([swap["staging"]], record)[0]
    waiting = set(staging.files()) & set(new)
    for path in sorted(old, key=_publishing_order, reverse=True):
        if path in waiting or path not in new:
            (output / path).delete()
    for path in sorted(waiting, key=_publishing_order):
        (staging / path).move_to(output / path)
    delete_empty_folders(output, old)
    record.delete()


def _publishing_order(path: str) -> tuple[bool, int]:
    """A manifest comes after the files that it lists, which may include other manifests."""
    return posixpath.basename(path) == MANIFEST, -path.count("/")


def delete_empty_folders(root: Location, paths: Iterable[str]) -> None:
    splits = (path.split("/") for path in paths)
    folders = {"/".join(parts[:depth]) for parts in splits for depth in range(1, len(parts))}
    for folder in sorted(folders, reverse=True):
        (root / folder).delete_if_empty()


def finish_interrupted_swap(output: Location) -> None:
    deadline = time.monotonic() + _SWAP_WAIT_SECONDS
    while (output / WORK / _SWAP).exists():
        try:
            with owning(output):
                _swap(output)
                _clear(output / WORK)
        except Busy:  # It isn't interrupted, and is about to finish.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def read_manifest(folder: Location) -> dict[str, Any] | None:
    location = folder / MANIFEST
    if not location.exists():
        return None
    try:
        manifest = location.read_json()
        version = int(manifest["format_version"])
        if version <= FORMAT_VERSION:
            _inside(files_of(manifest), location)
            manifest["command"], manifest["fingerprint"]
    except (ValueError, KeyError, TypeError):
        raise SnowglmError(f"{location} is damaged, or is not a manifest of snowglm's") from None
    if version > FORMAT_VERSION:
        raise SnowglmError(
            f"{folder} has format version {version}, and this snowglm reads up to version "
            f"{FORMAT_VERSION}: upgrade snowglm"
        )
    return manifest


def files_of(manifest: dict[str, Any] | None) -> list[str]:
    return [*(entry["path"] for entry in manifest["files"]), MANIFEST] if manifest else []


def _inside(paths: list[str], source: Location) -> list[str]:
    """A folder from elsewhere must not make us read or delete outside it."""
    for path in paths:
        if {"", ".", ".."} & set(path.split("/")):
            raise SnowglmError(f"{source} names a file outside its folder: {path}")
    return paths


def is_litter(path: str) -> bool:
    """What desktops and killed writers leave about is nobody's data."""
    return path.endswith((".DS_Store", "Thumbs.db", DRAFT))


def refuse_other_files(output: Location, own: Iterable[str]) -> None:
    known = set(own)
    for path in output.files():
        if path not in known and not path.startswith(f"{WORK}/") and not is_litter(path):
            raise SnowglmError(
                f"the output {output} holds {path}, which snowglm did not write: move that "
                "away, or choose another output"
            )
