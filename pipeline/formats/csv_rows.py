"""The rows and fields of a CSV block.

Arrow splits and converts the fields, but it reports no line numbers, and lets a stray quote
swallow the rows that follow. So a first pass looks at the quotes and the starts of lines.
"""

import codecs

import numpy as np
import pyarrow as pa
from pyarrow import csv

from snowglm.learner.compiling import inlined, kernel
from snowglm.pipeline.formats.blocks import NEWLINE, Block, error_at, quoted
from snowglm.pipeline.formats.cells import MISSING
from snowglm.pipeline.formats.csv_layout import Layout
from snowglm.pipeline.formats.tape import Malformed, at, is_space

QUOTE = ord('"')


def find_rows(block: Block, first: int, separator: str) -> np.ndarray:
    """Return the indices of the lines, from ``first`` on, that start a row that is not empty.

    The block is tidied in place for Arrow, and a last row whose quote is still open is put back.
    """
    is_quote = block.bytes == QUOTE
    quotes = np.flatnonzero(is_quote) if is_quote.any() else np.empty(0, np.int64)
    quotes = quotes[np.searchsorted(quotes, block.start_of(first)) :]
    rows, cursor = np.empty(len(block.line_ends), np.int64), np.zeros(1, np.int64)
    try:
        count, end = _scan(
            block.bytes, ord(separator), block.line_ends, quotes, first, rows, cursor
        )
    except Malformed as error:
        raise block.error(int(cursor[0]), str(error)) from None
    block.used = block.start_of(end)
    if block.is_last and end < len(block.line_ends):
        raise block.error(int(cursor[0]), "a quote opens here and is never closed")
    return rows[:count]


def split_fields(
    block: Block, rows: np.ndarray, layout: Layout, types: dict[int, pa.DataType]
) -> list[pa.Array]:
    """Return the fields at some positions, in the types given. Unusual numbers stay text."""
    text = pa.py_buffer(block.text[block.start_of(rows[0]) : block.used])
    if text[:3].to_pybytes() == codecs.BOM_UTF8:  # Arrow would drop it here, but in no other row
        text = pa.py_buffer(b"\n" + text.to_pybytes())
    width, uneven = len(layout.header), []

    def note_uneven(row: csv.InvalidRow) -> str:
        uneven.append(row)
        return "error"

    try:
        table = csv.read_csv(
            pa.BufferReader(text),
            csv.ReadOptions(
                column_names=list(map(str, range(width))),
                use_threads=False,
                block_size=text.size + 1,
            ),
            csv.ParseOptions(delimiter=layout.separator, invalid_row_handler=note_uneven),
            csv.ConvertOptions(
                check_utf8=False,
                column_types={str(position): type for position, type in types.items()},
                include_columns=list(map(str, types)),
                null_values=MISSING,
                decimal_point=layout.decimal_mark or ".",
            ),
        ).combine_chunks()
    except pa.ArrowInvalid as error:
        if uneven:
            cause = (
                f"the header on line {layout.header_line} has {width} fields, but this row has "
                f"{uneven[0].actual_columns} ({quoted(uneven[0].text)})"
            )
            line = block.first_line + rows[uneven[0].number - 1]
            raise error_at(block.file, line, cause) from None
        as_text = {position: pa.string() for position in types if types[position] == pa.float64()}
        if not as_text:
            raise block.error(0, f"the rows from here on can't be read: {error}") from None
        return split_fields(block, rows, layout, types | as_text)
    return [table[str(position)].chunk(0) for position in types]


@kernel
def _scan(
    text: np.ndarray,
    separator: int,
    line_ends: np.ndarray,
    quotes: np.ndarray,
    line: int,
    rows: np.ndarray,
    cursor: np.ndarray,
) -> tuple[int, int]:
    """Fill ``rows``. Return their number, and the first line that is no part of a whole row."""
    count = quote = 0
    while line < len(line_ends):
        first_line, start = line, line_ends[line - 1] + 1 if line else 0
        while quote < len(quotes) and quotes[quote] < line_ends[line]:
            cursor[0] = quotes[quote]
            quote += 1
            if _opens_field(text, separator, start, cursor[0]):
                quote = _closing_quote(text, separator, quotes, quote)
                if quote == len(quotes):
                    return count, first_line
                while line_ends[line] < quotes[quote]:
                    line += 1
                quote += 1
        if _is_empty(text, separator, start):
            for position in range(start, line_ends[line]):
                text[position] = NEWLINE  # Arrow skips empty lines
        else:
            rows[count] = first_line
            count += 1
        line += 1
    return count, line


@inlined
def _is_padding(byte: int, separator: int) -> bool:
    return is_space(byte) and byte != separator


@inlined
def _opens_field(text: np.ndarray, separator: int, row_start: int, quote: int) -> bool:
    start = quote
    while start > row_start and _is_padding(at(text, start - 1), separator):
        start -= 1
    if start > row_start and at(text, start - 1) != separator:
        return False
    text[quote], text[start] = text[start], QUOTE  # Arrow sees quotes only before any padding
    return True


@inlined
def _closing_quote(text: np.ndarray, separator: int, quotes: np.ndarray, quote: int) -> int:
    while quote < len(quotes) and at(text, quotes[quote] + 1) == QUOTE:
        quote += 2
    if quote < len(quotes):
        after = quotes[quote] + 1
        while _is_padding(at(text, after), separator):
            after += 1
        if at(text, after) != separator and at(text, after) != NEWLINE:
            raise Malformed(
                'text follows the end of a quoted field. Write a quote inside one as ""'
            )
    return quote


@inlined
def _is_empty(text: np.ndarray, separator: int, position: int) -> bool:
    """Tell whether a row has only empty fields. A lone ``""`` is a missing value, though."""
    start = position
    while True:
        if is_space(at(text, position)) or at(text, position) == separator:
            position += 1
        elif at(text, position) == QUOTE and _is_empty_quote(text, position):
            position += 2
        else:
            is_lone_value = position == start + 2 and at(text, start) == QUOTE
            return at(text, position) == NEWLINE and not is_lone_value


@inlined
def _is_empty_quote(text: np.ndarray, position: int) -> bool:
    return at(text, position + 1) == QUOTE and at(text, position + 2) != QUOTE
