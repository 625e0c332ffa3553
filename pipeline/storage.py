"""Files and folders, on a local disk or in object storage."""

import contextlib
import errno
import json
import os
import posixpath
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
import xxhash
from pyarrow import fs

from .errors import SnowglmError

WORK = ".snowglm"
"""In the name of every file and folder that snowglm only works in."""
DRAFT = f"{WORK}-draft"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LARGEST_COPY_BYTES = 5e9
"""S3 copies no larger object in one request."""


@dataclass(frozen=True)
class Location:
    path: str
    filesystem: fs.FileSystem
    scheme: str = ""

    @staticmethod
    def of(url: "str | os.PathLike[str] | Location") -> "Location":
        if isinstance(url, Location):
            return url
        url = os.fspath(url)
        if "://" not in url:
            return Location(os.path.abspath(url), fs.LocalFileSystem())
        try:
            filesystem, path = fs.FileSystem.from_uri(url)
        except (pa.ArrowException, OSError) as error:
            reason = str(error).replace(url, "the URL")
            raise SnowglmError(f"can't open {without_secrets(url)}: {reason}") from None
        scheme = "" if filesystem.type_name == "local" else f"{urlsplit(url).scheme}://"
        return Location(path.rstrip("/"), filesystem, scheme)

    def __str__(self) -> str:
        return self.scheme + self.path

    def __truediv__(self, name: str) -> "Location":
        return self.at(posixpath.join(self.path, name))

    def at(self, path: str) -> "Location":
        return replace(self, path=path)

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return self.at(posixpath.dirname(self.path))

    @property
    def visible(self) -> "Location":
        """For messages: the nearest place that the user knows of."""
        return self.parent.visible if WORK in self.path else self

    def contains(self, other: "Location") -> bool:
        """Whether ``other`` is this location or lies below it, whatever links lead there."""
        mine, theirs = (
            os.path.realpath(at.path) if at.is_local else str(at) for at in (self, other)
        )
        return f"{theirs}/".startswith(f"{mine.rstrip('/')}/")

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def children(self, recursive: bool = False) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return self.filesystem.get_file_info(selector)

    def files(self) -> list[str]:
        """The relative paths of all files below."""
        found = self.children(recursive=True)
        return sorted(posixpath.relpath(info.path, self.path) for info in found if info.is_file)

    def open(self, mapped: bool = False) -> pa.NativeFile:
        """Reading a local file that is ``mapped`` copies nothing."""
        if mapped and self.is_local:
            return pa.memory_map(self.path)
        return self.filesystem.open_input_file(self.path)

    def read(self, mapped: bool = False) -> pa.Buffer:
        with self.open(mapped) as file:
            return file.read_buffer()

    def read_json(self) -> Any:
        return json.loads(self.read().to_pybytes())

    def stream(self) -> pa.NativeFile:
        self._make_parent()
        return self.filesystem.open_output_stream(self.path, compression=None)

    @contextlib.contextmanager
    def create(self) -> Iterator[pa.NativeFile]:
        """Write a file that appears whole or not at all."""
        draft = self.parent / f".{uuid.uuid4().hex}{DRAFT}"
        try:
            with draft.stream() as stream:
                yield stream
            draft.move_to(self)
        except BaseException as error:
            with contextlib.suppress(OSError):
                draft.delete()
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                raise OSError(
                    f"can't write to {self.visible}: {os.strerror(error.errno)}. Make room, or set "
                    "run.scratch to another disk, and run the command again"
                ) from None
            raise

    def write(self, content: bytes | pa.Buffer) -> None:
        # An object appears at once anyway, and moving one is a copy.
        with self.create() if self.is_local else self.stream() as stream:
            stream.write(content)

    def move_to(self, destination: "Location") -> None:
        destination._make_parent()
        if self.is_local or (self.info().size or 0) <= _LARGEST_COPY_BYTES:
            self.filesystem.move(self.path, destination.path)
            return
        fs.copy_files(
            self.path,
            destination.path,
            source_filesystem=self.filesystem,
            destination_filesystem=self.filesystem,
            chunk_size=1 << 25,
        )
        self.delete()

    def delete(self) -> None:
        """Delete this file, or this folder with all that it holds, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            kind = self.info().type
            if kind == fs.FileType.File or (self.is_local and os.path.islink(self.path)):
                self.filesystem.delete_file(self.path)
            elif kind == fs.FileType.Directory:
                self.filesystem.delete_dir(self.path)

    def delete_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            if self.is_local:
                os.rmdir(self.path)
            elif "/" in self.path and not self.children():
                self.delete()

    def _make_parent(self) -> None:
        if self.is_local:
            os.makedirs(self.parent.path, exist_ok=True)


def without_secrets(url: str) -> str:
    """A URL without the user, password and options that it may carry."""
    if "://" not in url:
        return url
    scheme, _, rest = url.partition("?")[0].partition("://")
    authority = rest.partition("/")[0]
    is_host_and_port = "@" not in url and authority.rpartition(":")[2].isdecimal()
    has_password = ":" in authority and not is_host_and_port
    return f"{scheme}://{rest.partition('@')[2] if has_password else rest}"


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False).encode() + b"\n"


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json_bytes(value))
