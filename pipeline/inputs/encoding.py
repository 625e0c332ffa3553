"""From a batch's feature columns to rows of (feature code, strength) entries."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...learner.arrays import NUMERIC, keyed_codes_start, read_only
from ...learner.compiling import kernel
from ..blocks.block import Arena, Block
from ..blocks.names import Names
from ..blocks.vocabulary import Vocabulary
from ..config import Data, Sparse
from . import columns
from .columns import BadValue
from .examples import Found, blaming, require_equal_lengths

_FINE, _INEXACT = -1, -2
_NO_VALUES = read_only(np.zeros(0, np.float32))
_COLUMNS_AT_ONCE = 16


class _Keyed(NamedTuple):
    column: Sparse
    lengths: np.ndarray
    codes: np.ndarray
    keys: Names
    values: np.ndarray


def encode(
    batch: pa.RecordBatch, found: Found, data: Data, room: Arena | bool, start: int = 0
) -> tuple[Block, int]:
    """Encode into an arena from ``start`` on, or given whether it needs float64, into a new one.

    Return the block and where its entries end. A feature that a row lists twice becomes one,
    with the strengths added. Null and NaN features are absent.
    """
    active = np.zeros(len(batch), bool)
    active[found.examples["row"]] = True
    keyed = [_read_keyed(batch, column, active) for column in data.keyed]
    sizes = np.full(len(batch), len(data.numeric))
    for read in keyed:
        sizes += read.lengths
    sizes *= active
    ends = np.cumsum(sizes)
    size = int(ends[-1]) if len(ends) else 0
    arena, first = (Arena.of(size, room), 0) if isinstance(room, bool) else (room, start)
    if first + size > len(arena.features):
        raise BadValue(0, "the file holds more values than it declares", data.keyed[0].keys)
    spans = np.repeat((ends - sizes + first)[:, None], 2, axis=1)

    _place_numeric(batch, data.numeric, active, spans, arena)
    base = reserved = keyed_codes_start(len(data.numeric))
    for column, lengths, codes, keys, values in keyed:
        latest = np.zeros(len(keys), np.uint32)
        status = _place_keyed(lengths, codes, values, base, active, latest, spans, *arena)
        if status == _INEXACT:
            return encode(batch, found, data, True)[0], start + size
        if status != _FINE:
            raise BadValue(status, "an infinite value can't be learned from", column.values or "")
        base += len(keys)

    examples = {**found.examples, "span": spans.take(found.examples["row"], axis=0)}
    vocabulary = Vocabulary.of_columns(reserved, [read.keys for read in keyed])
    return Block(examples, *arena, vocabulary, found.names), start + size


def _read_keyed(batch: pa.RecordBatch, column: Sparse, active: np.ndarray) -> _Keyed:
    lengths, keys = _as_lists(batch[column.keys])
    with blaming(column.keys, lengths=lengths):
        codes, names = columns.coded_names(keys)
    values = _NO_VALUES
    if column.values:
        value_lengths, listed = _as_lists(batch[column.values])
        if batch[column.values].null_count == len(batch):  # An absent column, of whatever type.
            return _Keyed(column, read_only(lengths * 0), read_only(codes), names, values)
        values = columns.numbers(listed)
        if not np.array_equal(value_lengths, lengths):
            require_equal_lengths(value_lengths, lengths, active, column.values, column.keys)
            equal = value_lengths == lengths
            codes, values = (
                codes[np.repeat(equal, lengths)],
                values[np.repeat(equal, value_lengths)],
            )
            lengths = lengths * equal
    return _Keyed(column, read_only(lengths), read_only(codes), names, read_only(values))


def _as_lists(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    if column.type == pa.null():
        return np.zeros(len(column), np.int32), column[:0]
    lengths, values = columns.flatten(column)
    return np.ones(len(column), np.int32) if lengths is None else lengths.astype(np.int32), values


def _place_numeric(
    batch: pa.RecordBatch, names: list[str], active: np.ndarray, spans: np.ndarray, arena: Arena
) -> None:
    # Several columns at a time, so that each visit to a row fills whole cache lines.
    values = np.empty((min(len(names), _COLUMNS_AT_ONCE), len(batch)), arena.strengths.dtype)
    for first in range(0, len(names), _COLUMNS_AT_ONCE):
        some = names[first : first + _COLUMNS_AT_ONCE]
        for index, name in enumerate(some):
            with np.errstate(invalid="ignore"):  # Widening a signalling NaN.
                values[index] = columns.numbers(batch[name])
        row = _place_columns(values[: len(some)], NUMERIC + first, active, spans, *arena)
        if row != _FINE:
            name = some[np.isinf(values[: len(some), row]).argmax()]
            raise BadValue(row, "an infinite value can't be learned from", name)


@kernel
def _place_columns(
    values: np.ndarray,
    first_code: int,
    active: np.ndarray,
    spans: np.ndarray,
    features: np.ndarray,
    strengths: np.ndarray,
) -> int:
    """Append numeric columns to each active row. Return the first row with an infinite value."""
    for row in range(len(active)):
        if active[row]:
            row_features, row_strengths = features[spans[row, 1] :], strengths[spans[row, 1] :]
            for column in range(len(values)):
                if abs(values[column, row]) == np.inf:
                    return row
                row_features[column], row_strengths[column] = (
                    first_code + column,
                    values[column, row],
                )
            spans[row, 1] += len(values)
    return _FINE


@kernel
def _place_keyed(
    lengths: np.ndarray,
    codes: np.ndarray,
    values: np.ndarray,
    first_code: int,
    active: np.ndarray,
    latest: np.ndarray,
    spans: np.ndarray,
    features: np.ndarray,
    strengths: np.ndarray,
) -> int:
    """Likewise for a keyed column, or _INEXACT if a sum of repeats needs more than float32.

    ``latest`` holds 1 + the place in the block where each key last went, which shows repeats.
    """
    end = 0
    for row in range(len(lengths)):
        start, end = end, end + lengths[row]
        if not active[row]:
            continue
        row_codes, row_values = codes[start:end], values[start:end]
        row_features, row_strengths = features[spans[row, 1] :], strengths[spans[row, 1] :]
        first, count = spans[row, 1] - spans[0, 0], np.uint64(0)
        for entry in range(len(row_codes)):
            value = np.float64(row_values[entry]) if len(values) else 1.0
            if row_codes[entry] < 0 or not abs(value) < np.inf:
                if row_codes[entry] >= 0 and value == value:
                    return row
                continue
            code = np.uint64(row_codes[entry])
            if latest[code] <= first:
                row_features[count], row_strengths[count] = first_code + row_codes[entry], value
                count += np.uint64(1)
                latest[code] = first + np.int64(count)
                continue
            earlier = latest[code] - first - 1
            total = row_strengths[earlier] + value
            row_strengths[earlier] = total
            if abs(total) == np.inf:
                return row
            if row_strengths[earlier] != total:
                return _INEXACT
        spans[row, 1] += np.int64(count)
    return _FINE
