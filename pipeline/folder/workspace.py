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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from ..errors import SnowglmError, WorkerError
from ..storage import DRAFT, WORK, Location, json_bytes
from .locks import LOCK, Busy, locked

FORMAT_VERSION = 1
MANIFEST, CURRENT = "manifest.json", "CURRENT"
_SWAP, _FILES = "swap.json", "files"
_SWAP_WAIT_SECONDS, _REQUESTS_AT_ONCE = 10, 16


class Refused(SnowglmError):
    """The output is in the way, and the job itself is sound. What it has staged is kept."""


@dataclass(frozen=True)
class Workspace:
    """Its methods are for whoever holds the output's lock."""

    output: Location
    staging: Location
    scratch: Location
    confirm_lock: Callable[[], None] = lambda: None

    @staticmethod
    def of(output: Location, fingerprint: str, scratch_root: str | None, name: str) -> "Workspace":
        """Each job has its own ``name``, because a killed one's workers may still be writing."""
        work = output / WORK
        root = work if scratch_root is None else Location.of(scratch_root)
        root = work if output.contains(root) else root
        # Hidden, so that it isn't taken for data where the scratch folder lies within an input.
        scratch = root / f"{WORK}-scratch-{digest(str(output))}" / name
        return Workspace(output, work / fingerprint, scratch)

    def take_over(self) -> None:
        """Finish or delete what stopped jobs have left, except what this one can use."""
        _swap(self.output)
        clear(self.output / WORK, self.staging.name, self.scratch.parent.name)
        clear(self.scratch.parent, self.scratch.name)

    def tidy(self, keep_staged: bool = False) -> None:
        """What can't be deleted now is no failure of this job's, and the next one will do it."""
        with contextlib.suppress(OSError):
            self.scratch.parent.delete()
            if not keep_staged and not (self.output / WORK / _SWAP).exists():
                clear(self.output / WORK)

    def publish(self, paths: Iterable[str], earlier: dict[str, Any] | None) -> None:
        """Put these staged files, the manifest among them, in place of the ``earlier`` run."""
        refuse_other_files(self.output, files_of(earlier))
        self.confirm_lock()
        sizes = {info.path: info.size for info in self.staging.children(recursive=True)}
        for entry in (self.staging / MANIFEST).read_json()["files"]:
            if sizes.get((file := self.staging / entry["path"]).path) != entry["size"]:
                raise WorkerError(f"{file} was deleted or changed: run the command again")
        self._commit(list(paths), files_of(earlier))

    def withdraw(self, run: dict[str, Any]) -> None:
        """Delete a run's own files."""
        self.confirm_lock()
        self._commit([], files_of(run))

    def _commit(self, new: list[str], old: list[str]) -> None:
        swap = {"staging": self.staging.name, "new": new, "old": old}
        (self.output / WORK / _SWAP).write(json_bytes(swap))
        _swap(self.output)


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json_bytes(value))


@contextlib.contextmanager
def workspace(output: Location, fingerprint: str, scratch_root: str | None) -> Iterator[Workspace]:
    """Lock the output. What a stopped job with the same fingerprint had staged is still there."""
    space = Workspace.of(output, fingerprint, scratch_root, uuid.uuid4().hex)
    with owning(output) as confirm:
        space.take_over()
        try:
            yield replace(space, confirm_lock=confirm)
        except BaseException as error:
            with contextlib.suppress(Busy, OSError):
                confirm()  # If the lock was lost, all that is here belongs to another job.
                space.tidy(keep_staged=is_worth_resuming(error))
            raise
        space.tidy()


def is_worth_resuming(error: BaseException) -> bool:
    """Bad input would only fail again."""
    return isinstance(error, Refused) or not isinstance(error, SnowglmError)


def temporary_place(root: str | None, name: str) -> Location:
    """Make a private folder within ``root``, or within the system's temporary folder."""
    folder = Location.of(root or tempfile.gettempdir()) / f"{WORK}-{name}"
    if root is None:
        os.makedirs(folder.path, 0o700, exist_ok=True)
    return folder


@contextlib.contextmanager
def temporary_folder(root: str | None) -> Iterator[Location]:
    """On a local disk it is locked, so that a later job can tell if it has been abandoned."""
    folder = temporary_place(root, uuid.uuid4().hex)
    with contextlib.ExitStack() as stack:
        stack.callback(folder.delete)
        if folder.is_local:
            _delete_abandoned(folder.parent)
            stack.enter_context(locked(folder, folder))
            stack.callback(clear, folder)
            os.mkdir((folder / _FILES).path)
        yield folder / _FILES


def _delete_abandoned(root: Location) -> None:
    for lock in Path(root.path).glob(f"{WORK}-{'[0-9a-f]' * 32}/{LOCK}"):
        with contextlib.suppress(Busy, OSError):
            folder = root.at(str(lock.parent))
            # Files come only once the owner has the lock.
            if lock.parent.lstat().st_uid == os.getuid() and (folder / _FILES).exists():
                with locked(folder, folder):
                    (folder / _FILES).delete()
                folder.delete_if_empty()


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


def clear(work: Location, *keep: str) -> None:
    """Empty a folder of snowglm's own, but for its lock."""
    for info in work.children():
        if info.base_name not in keep and not info.base_name.startswith(LOCK):
            work.at(info.path).delete()


def _swap(output: Location) -> None:
    record = output / WORK / _SWAP
    if not record.exists():
        return
    swap = record.read_json()
    new, old = _inside(swap["new"], record), _inside(swap["old"], record)
    staging = output / WORK / _inside([swap["staging"]], record)[0]
    waiting = set(staging.files()) & set(new)
    outdated = set(old) - (set(new) - waiting)
    # A request to an object store takes long, and for all that time there is no manifest.
    with ThreadPoolExecutor(1 if output.is_local else _REQUESTS_AT_ONCE) as pool:
        for paths in reversed(_in_waves(outdated)):
            list(pool.map(lambda path: (output / path).delete(), paths))
        for paths in _in_waves(waiting):
            list(pool.map(lambda path: (staging / path).move_to(output / path), paths))
    delete_empty_folders(output, old)
    record.delete()


def _in_waves(paths: set[str]) -> list[list[str]]:
    """A manifest comes after the files that it lists, which may include other manifests."""
    manifests = {path for path in paths if posixpath.basename(path) == MANIFEST}
    return [sorted(paths - manifests), sorted(manifests - {MANIFEST}), list(paths & {MANIFEST})]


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
                clear(output / WORK)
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
            raise Refused(
                f"the output {output} holds {path}, which snowglm did not write: move that "
                "away, or choose another output"
            )
