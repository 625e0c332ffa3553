"""Looking at many bytes in one step, which spares the branches that a processor guesses wrong.

These read up to ``WIDTH`` bytes from a position, so the text must have that much memory after it.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from snowglm.learner.compiling import inlined, kernel

from .blocks import WIDTH

_BYTE, _INT, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_BYTES = ir.VectorType(_BYTE, WIDTH)
_EACH_BYTE = 0x0101010101010101
_ZERO = ord("0")
_ZEROS = _ZERO * _EACH_BYTE


def _load(type: Any, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    text = context.make_array(signature.args[0])(context, builder, arguments[0])
    address = builder.bitcast(builder.gep(text.data, [arguments[1]]), type.as_pointer())
    return builder.load(address, align=1)


@intrinsic
def _eight_bytes(_typing: Any, text: Any, position: Any) -> Any:
    """The first of them is the lowest."""
    return types.int64(text, types.intp), partial(_load, _LONG)


@intrinsic
def matches(_typing: Any, text: Any, position: Any, byte: Any) -> Any:
    """A mask whose bit ``i`` tells if ``text[position + i]`` is ``byte``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_BYTES(None), arguments[2], _INT(0))
        wanted = builder.shuffle_vector(first, first, ir.VectorType(_INT, WIDTH)(None))
        found = _load(_BYTES, context, builder, signature, arguments)
        return builder.bitcast(builder.icmp_unsigned("==", found, wanted), _LONG)

    return types.int64(text, types.intp, types.uint8), emit


@intrinsic
def lowest_bit(_typing: Any, mask: Any) -> Any:
    """The index of the lowest bit that is set, or 64 if none is."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


@intrinsic
def _bit_count(_typing: Any, mask: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, arguments: builder.ctpop(*arguments)


@inlined
def short_decimal(text: np.ndarray, start: int, length: int, mark: int) -> tuple[int, int]:
    """Read 1 to 8 bytes: digits, with at most one ``mark`` among them, and one after it.

    Return the digits' value and how many follow the mark, or -1 of them for any other text.
    """
    word = (_eight_bytes(text, start) ^ _ZEROS) << (64 - 8 * length)
    others = (word | (word + 6 * _EACH_BYTE)) & ~(15 * _EACH_BYTE)
    places = 0
    if others:
        shift = lowest_bit(others) & 56
        if shift == 56 or others >> shift >> 8 or (word >> shift) & 255 != mark ^ _ZERO:
            return 0, -1
        word = (word & ~(-1 << shift)) << 8 | word & (-256 << shift)
        places = 7 - (shift >> 3)
    pairs = (word * (10 << 8 | 1) >> 8) & 0x00FF00FF00FF00FF
    fours = (pairs * (100 << 16 | 1) >> 16) & 0x0000FFFF0000FFFF
    return fours * (10_000 << 32 | 1) >> 32, places


def positions_of(byte: int, text: np.ndarray) -> np.ndarray:
    positions = np.empty(_count(byte, text), np.int64)
    _find(byte, text, positions)
    return positions


@kernel
def _count(byte: int, text: np.ndarray) -> int:
    count, whole = 0, len(text) - len(text) % WIDTH
    for start in range(0, whole, WIDTH):
        count += _bit_count(matches(text, start, byte))
    return count + _bit_count(matches(text, whole, byte) & ~(-1 << (len(text) - whole)))


@kernel
def _find(byte: int, text: np.ndarray, positions: np.ndarray) -> None:
    start, mask = -WIDTH, 0
    for index in range(len(positions)):
        while not mask:
            start += WIDTH
            mask = matches(text, start, byte)
        positions[index] = start + lowest_bit(mask)
        mask &= mask - 1
