"""A table in a text file: its separator, its header and its cells, which stay text here."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from statistics import mode
from typing import Self

import numpy as np
import pandas as pd

from ..formula.columns import require

SEPARATORS = ",;\t| "
TOP = 60  # lines from which the separator and the header are found
_ROWS_AT_ONCE = 10_000  # whose cells are held as Python's strings, which take much more memory

type Row = tuple[int, list[str]]  # the line on which it ends, and its cells


@dataclass(frozen=True)
class Delimited:
    """The ``cells`` of the columns that have a name, indexed by their lines."""

    cells: pd.DataFrame
    separator: str

    @classmethod
    def read(cls, text: bytes, wanted: list[str], name: str) -> Self:
        """Find the table in UTF-8 ``text``, with its columns spelled as ``wanted``."""
        separator = _separator("".join(islice(_lines(text), TOP)))
        rows = _rows(text, separator)
        if len(top := dict(islice((row for row in rows if _width(row[1])), TOP))) < 2:
            raise ValueError(f"{name} has no rows of data.")
        line = _header_line(top, wanted)
        if not (below := {at: row for at, row in top.items() if at > line}):
            raise ValueError(f"There are no rows below the header on line {line}.")
        header = [unicodedata.normalize("NFC", cell.strip()) for cell in top[line]]
        has_row_names = _has_row_names(header, list(below.values()))
        header = respell(["", *header] if has_row_names else header, wanted)
        header, rows = header[: _width(header)], chain(below.items(), rows)
        parts = []
        while (part := _next_cells(rows, header, line)) is not None:
            parts.append(part)
        return cls(pd.concat(parts), separator)


def _next_cells(rows: Iterator[Row], header: list[str], header_line: int) -> pd.DataFrame | None:
    """Of some more rows, if there are any. One with too few or too many cells is an error."""
    lines, cells, width = [], list[str](), len(header)
    for line, row in islice(rows, _ROWS_AT_ONCE):
        if len(row) != width:
            if _width(row) and not _width(row) <= width < len(row):
                raise ValueError(
                    f"Line {line} has {len(row)} cells, but the header on line {header_line} "
                    f"has {width}. Remove any notes, and put quotation marks round cells that hold "
                    "the separator."
                )
            row = (row + [""] * width)[:width]
        lines.append(line)
        cells += row
    columns = {name: cells[at::width] for at, name in enumerate(header) if name}
    return (
        pd.DataFrame(columns, pd.Index(np.array(lines), name="line"), dtype="str")
        if lines
        else None
    )


def respell(header: list[str], wanted: list[str]) -> list[str]:
    """The header with the ``wanted`` names in place of other spellings. Each must be there once."""
    spellings = {_key(name): name for name in wanted if name not in header}
    header = [cell if cell in wanted else spellings.get(_key(cell), cell) for cell in header]
    require(wanted or filter(None, header), pd.Index(header))
    return header


def count_names(cells: Iterable[str], wanted: list[str]) -> int:
    """How many of the wanted names are among the cells, however they are spelled."""
    return len(set(map(_key, cells)) & set(map(_key, wanted)))


def _key(name: str) -> str:
    """A column name without its case, accents and spacing."""
    return re.sub(r"[\s_.\u0300-\u036f\ufeff]", "", unicodedata.normalize("NFKD", name).casefold())


def _separator(sample: str) -> str:
    from clevercsv import Detector

    sample = re.sub(" +", " ", sample.replace("\0", ""))  # blanks may align the columns
    dialect = Detector().detect(sample, delimiters=list(SEPARATORS)) if sample.strip() else None
    return dialect.delimiter if dialect and dialect.delimiter else ","


def _lines(text: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(text), encoding="utf-8", newline="")


def _rows(text: bytes, separator: str) -> Iterator[Row]:
    reader = csv.reader(_lines(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 0
    try:
        for row in reader:
            line = reader.line_num
            yield line, row
    except csv.Error as error:
        raise ValueError(f"Line {line + 1} has a stray quotation mark: {error}.") from None


def _width(row: list[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return max((at + 1 for at, cell in enumerate(row) if cell.strip()), default=0)


def _header_line(top: dict[int, list[str]], wanted: list[str]) -> int:
    """The row with most of the wanted names, or else the first about as full as the data."""
    filled = {line: sum(bool(cell.strip()) for cell in row) for line, row in top.items()}
    usual = mode(filled.values())
    enough = max(usual - 1, min(usual, 2))  # row names have no heading, but a title has one cell
    return max(top, key=lambda at: (count_names(top[at], wanted), filled[at] >= enough))


def _has_row_names(header: list[str], rows: list[list[str]]) -> bool:
    """Whether each row starts with a name of its own that has no heading, as R writes them."""
    width = _width(header) + 1
    is_longer = min(map(len, rows)) >= width and max(map(_width, rows)) == width
    is_named = len({row[0] for row in rows}) == len(rows)
    return is_longer and is_named and bool(header[0]) and len(header) < min(map(len, rows))
