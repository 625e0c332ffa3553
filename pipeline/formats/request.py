"""What a caller wants from a text file."""

from dataclasses import dataclass

LINE = "(line)"
"""The int64 column of every batch that holds the line, from 1, on which each row starts."""


@dataclass(frozen=True)
class Request:
    """The columns to read, and what they are for, which decides how their text is read."""

    columns: tuple[str, ...] | None = None
    """The columns wanted, or None for all. Those that the file lacks are left out."""
    required: frozenset[str] = frozenset()
    """Columns whose absence is an error."""
    numbers: frozenset[str] = frozenset()
    """Columns to read as float64."""
    names: frozenset[str] = frozenset()
    """Columns whose values are names: ``007`` is not ``7``, and ``NA`` is not missing."""
    target_ids: tuple[int, int] | None = None
    """The first and last id that SNoW example files use for targets."""
