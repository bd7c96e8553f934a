"""The layout of a table in a text file: its separator, its header and its rows.

pandas reads the cells. It would pad a short row without a word, so the rows are checked here.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from statistics import mode
from typing import Any, Self

import numpy as np
import pandas as pd

from ..formula.columns import require

SEPARATORS = ",;\t| "
TOP = 60  # lines from which the separator and the header are found
_CHUNK = 1 << 17  # bytes, which stay in the cache

type Rows = dict[int, list[str]]  # by the line on which each ends


@dataclass(frozen=True)
class Delimited:
    """The rows below a header.

    Attributes
    ----------
    text
        The whole file, in UTF-8.
    start
        The position in ``text`` of the line below the header.
    columns
        The position in a row of each column that has a name.
    """

    text: bytes
    start: int
    separator: str
    header_line: int
    columns: dict[str, int]

    @classmethod
    def find(cls, text: bytes, wanted: list[str], name: str) -> Self:
        """Find the table in ``text``, with its columns spelled as ``wanted``."""
        separator = _separator("".join(islice(_lines(text), TOP)))
        filled = ((line, row) for line, row in _rows(_lines(text), separator) if _width(row))
        if len(top := dict(islice(filled, TOP))) < 2:
            raise ValueError(f"{name} has no rows of data.")
        line = _header_line(top, wanted)
        if not (below := [row for at, row in top.items() if at > line]):
            raise ValueError(f"There are no rows below the header on line {line}.")
        header = [unicodedata.normalize("NFC", cell.strip()) for cell in top[line]]
        header = respell(["", *header] if _has_row_names(header, below) else header, wanted)
        start = len("".join(islice(_lines(text), line)).encode())
        columns = {cell: at for at, cell in enumerate(header) if cell}
        return cls(text, start, separator, line, columns)

    @property
    def width(self) -> int:
        return max(self.columns.values()) + 1

    @cached_property
    def has_leading_zeros(self) -> bool:
        """Whether any cell may start as "01" does."""
        characters = np.frombuffer(self.text, np.uint8)
        for start in range(0, len(characters), _CHUNK):
            part = characters[start : start + _CHUNK + 2]
            before, first, second = part[:-2], part[1:-1], part[2:]
            # Blanks, tabs and line ends have codes below that of the quotation mark.
            is_start = (before == ord(self.separator)) | (before <= ord('"'))
            if (is_start & (first == ord("0")) & (second >= ord("0")) & (second <= ord("9"))).any():
                return True
        return False

    def read(self, names: list[str], **options: Any) -> pd.DataFrame:
        """These columns by ``pandas.read_csv``, indexed by their lines."""
        lines, by_position = self._index, {at: name for name, at in self.columns.items()}
        table = pd.read_csv(
            _bytes(self.text, self.start),
            sep=self.separator,
            names=[by_position.get(at, f" {at}") for at in range(self.width)],
            usecols=names,
            index_col=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            **options,
        )
        return table.set_axis(lines[: len(table)])

    @cached_property
    def _index(self) -> pd.Index:
        """The line on which each row ends. A row with too few or too many cells is an error."""
        if count := self._count_if_regular():
            return pd.RangeIndex(self.header_line + 1, self.header_line + 1 + count, name="line")
        lines, width = [], self.width
        for line, row in _rows(_lines(self.text, self.start), self.separator, self.header_line):
            if len(row) != width and _width(row) and (len(row) < width or _width(row) > width):
                raise ValueError(
                    f"Line {line} has {len(row)} cells, but the header on line {self.header_line} "
                    f"has {width}. Remove any notes, and put quotation marks round cells that hold "
                    "the separator."
                )
            lines.append(line)
        return pd.Index(lines, name="line")

    def _count_if_regular(self) -> int:
        """The number of lines if each has the header's separators, else 0. It parses no cell."""
        separator = self.separator.encode()
        others = bytes(set(range(256)) - {*separator, *b'"\r\n'})
        above = self.text[: self.start].translate(None, others)
        skeleton = self.text.translate(None, others)[len(above) :].replace(b"\r\n", b"\n")
        skeleton = re.sub(rb'"[^"\n]*"', b"", skeleton.replace(b'""', b""))
        skeleton += b"" if self.text.endswith(b"\n") else b"\n"
        count = skeleton.count(b"\n")
        return count if skeleton == (separator * (self.width - 1) + b"\n") * count else 0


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


def _bytes(text: bytes, start: int) -> io.BytesIO:
    """The text from ``start`` on, without a copy."""
    stream = io.BytesIO(text)
    stream.seek(start)
    return stream


def _lines(text: bytes, start: int = 0) -> Iterator[str]:
    return io.TextIOWrapper(_bytes(text, start), encoding="utf-8", newline="")


def _rows(lines: Iterator[str], separator: str, above: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it ends, if there are ``above`` lines before these."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = above
    try:
        for row in reader:
            line = above + reader.line_num
            yield line, row
    except csv.Error as error:
        raise ValueError(f"Line {line + 1} has a stray quotation mark: {error}.") from None


def _width(row: list[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return max((at + 1 for at, cell in enumerate(row) if cell.strip()), default=0)


def _header_line(top: Rows, wanted: list[str]) -> int:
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
