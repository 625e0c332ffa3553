"""Text files as streams of Arrow batches."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from snowglm.pipeline.formats.request import LINE, Request

__all__ = ["FORMATS", "LINE", "Request", "format_of", "read_text", "read_uniform"]

Opener = Callable[[], pa.NativeFile]

FORMATS = {
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "jsonl": (".jsonl", ".ndjson"),
    "snow": (".snow",),
    "libsvm": (".libsvm", ".svm", ".svmlight"),
    "vw": (".vw",),
}


def format_of(path: str) -> str | None:
    """Return the text format that a path's suffix names, with or without ``.gz``."""
    plain = path.lower().removesuffix(".gz")
    return next((name for name, suffixes in FORMATS.items() if plain.endswith(suffixes)), None)


def read_text(
    format: str, name: str, open_raw: Opener, request: Request
) -> Iterator[pa.RecordBatch]:
    raise NotImplementedError


def read_uniform(
    format: str, files: list[tuple[str, Opener]], request: Request
) -> Iterator[pa.RecordBatch]:
    raise NotImplementedError
