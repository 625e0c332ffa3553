"""Text files as streams of Arrow batches. A reader is imported when its format is first read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module

import pyarrow as pa

from ..errors import SnowglmError
from .blocks import Opener, TextFile
from .inference import Inference, wider_type
from .request import LINE, Request

__all__ = ["FORMATS", "LINE", "Request", "format_of", "read_text", "read_uniform"]


@dataclass(frozen=True)
class Format:
    suffixes: tuple[str, ...]
    module: str
    """The module of this package whose ``read(file, request, inference)`` yields the batches."""
    label_list: str | None = None
    """The column that replaces ``label`` in files where rows have several."""

    def read(
        self, file: TextFile, request: Request, inference: Inference
    ) -> Iterator[pa.RecordBatch]:
        reader = import_module(f"{__name__}.{self.module}")
        return (batch for batch in reader.read(file, request, inference) if batch.num_rows)


FORMATS = {
    "csv": Format((".csv",), "delimited"),
    "tsv": Format((".tsv", ".tab"), "delimited"),
    "jsonl": Format((".jsonl", ".ndjson"), "json_lines"),
    "snow": Format((".snow",), "snow"),
    "libsvm": Format((".libsvm", ".svm", ".svmlight"), "libsvm", label_list="labels"),
    "vw": Format((".vw",), "vowpal_wabbit", label_list="targets"),
}


def format_of(path: str) -> str | None:
    """Return the text format that a path's suffix names, with or without ``.gz``."""
    plain = path.lower().removesuffix(".gz")
    return next((name for name, entry in FORMATS.items() if plain.endswith(entry.suffixes)), None)


def read_text(
    format: str, name: str, open_raw: Opener, request: Request
) -> Iterator[pa.RecordBatch]:
    """Stream a file's rows, with the column ``LINE``, in one pass.

    No batch is empty. A later batch may have wider types, or columns that earlier ones lacked.
    """
    return FORMATS[format].read(TextFile(name, open_raw), request, Inference())


def read_uniform(
    format: str, files: list[tuple[str, Opener]], request: Request
) -> dict[str, Iterator[pa.RecordBatch]]:
    """For each file, a stream of all its columns, under one schema that a first pass finds."""
    texts, inference = [TextFile(*file) for file in files], Inference()
    schema = _common_schema(FORMATS[format], texts, replace(request, columns=None), inference)
    request = replace(request, columns=tuple(schema.names))

    def read(file: TextFile) -> Iterator[pa.RecordBatch]:
        for batch in FORMATS[format].read(file, request, inference):
            present = dict(zip(batch.schema.names, batch.columns, strict=True))
            absent = pa.nulls(batch.num_rows)
            try:
                columns = [present.get(field.name, absent).cast(field.type) for field in schema]
            except pa.ArrowException as error:
                raise SnowglmError(f"{file.name} does not fit the other files: {error}") from None
            yield pa.RecordBatch.from_arrays(columns, schema=schema)

    return {file.name: read(file) for file in texts}


def _common_schema(
    format: Format, files: list[TextFile], request: Request, inference: Inference
) -> pa.Schema:
    types: dict[str, pa.DataType] = {}
    for file in files:
        for batch in format.read(file, request, inference):
            for field in batch.drop_columns(LINE).schema:
                so_far = types.setdefault(field.name, pa.null())
                if field.name not in inference.only_missing:
                    types[field.name] = wider_type(so_far, field, file.name)
    types |= dict.fromkeys(inference.only_missing, pa.string())
    if format.label_list in types:
        types.pop("label", None)
    return pa.schema(types)
