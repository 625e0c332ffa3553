"""Numbering distinct texts. Arrow's ``dictionary_encode`` is too slow for sparse keys."""

from typing import Any

import numpy as np
import pyarrow as pa

from ...learner.compiling import inlined, kernel
from ...learner.machine import load_word

_FIRST_TABLE_SIZE = 1 << 15
_HIGH, _LOW = np.uint64(32), np.uint64(0xFFFF_FFFF)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def number_texts(texts: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Each text's number by first sight, and the distinct texts. None may be null."""
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(texts) + 1, 4 * texts.offset)
    data = np.frombuffer(data_buffer or b"", np.uint8)
    offsets.flags.writeable = data.flags.writeable = False
    codes, ends = np.empty(len(texts), np.int32), np.zeros(len(texts) + 1, np.int32)
    kept = np.empty(offsets[-1] - offsets[0], np.uint8)
    # An entry is a text's hash, then 1 + its number.
    table = np.zeros(min(_FIRST_TABLE_SIZE, 4 << len(texts).bit_length()), np.uint64)
    done = count = 0
    while True:
        done, count = _number(offsets, data, table, ends, kept, codes, done, count)
        if done == len(texts):
            break
        table, crowded = np.zeros(4 * len(table), np.uint64), table
        _move(crowded, table)
    distinct = ends[: count + 1].copy(), kept[: ends[count]].copy()
    return codes, pa.Array.from_buffers(pa.string(), count, [None, *map(pa.py_buffer, distinct)])


@inlined
def _word(data: np.ndarray, at: int, end: int) -> np.uint64:
    """Up to eight bytes of ``data[at:end]``, which is not empty."""
    if at + 8 <= len(data):
        return load_word(data, at) & (~np.uint64(0) >> np.uint64(8 * max(at + 8 - end, 0)))
    word = np.uint64(0)
    for place in range(end - at):
        word |= np.uint64(data[at + place]) << np.uint64(8 * place)
    return word


@kernel
def _number(
    offsets: np.ndarray,
    data: np.ndarray,
    table: np.ndarray,
    ends: np.ndarray,
    kept: np.ndarray,
    codes: np.ndarray,
    done: int,
    count: int,
) -> tuple[int, int]:
    """Go on from text ``done`` until the table is half full. Return the new done and count."""
    mask = np.uint64(len(table) - 1)
    for index in range(done, len(codes)):
        start, length = offsets[index], offsets[index + 1] - offsets[index]
        digest = np.uint64(length)
        for at in range(start, start + length, 8):
            digest = (digest ^ _word(data, at, start + length)) * _MULTIPLIER
            digest ^= digest >> _HIGH
        place = digest = (digest * _MULTIPLIER) >> _HIGH
        while table[place & mask]:
            code: Any = np.int64(table[place & mask] & _LOW) - 1
            if table[place & mask] >> _HIGH == digest and ends[code + 1] - ends[code] == length:
                difference = np.uint64(0)
                for at in range(0, length, 8):
                    known = _word(kept, ends[code] + at, ends[code + 1])
                    difference |= known ^ _word(data, start + at, start + length)
                if not difference:
                    break
            place += np.uint64(1)
        else:
            if 2 * count >= len(table):
                return index, count
            code, count = count, count + 1
            table[place & mask] = digest << _HIGH | np.uint64(count)
            ends[count] = ends[code] + length
            for at in range(length):
                kept[ends[code] + at] = data[start + at]
        codes[index] = code
    return len(codes), count


@kernel
def _move(crowded: np.ndarray, table: np.ndarray) -> None:
    mask = np.uint64(len(table) - 1)
    for entry in crowded:
        if entry:
            place = entry >> _HIGH
            while table[place & mask]:
                place += np.uint64(1)
            table[place & mask] = entry
