"""What the cells of a text file mean: numbers, logical values, labels or nothing.

Each distinct cell of a column is judged once.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ..families.observations import ANSWERS
from ..formula.columns import factor, stray_cell
from ..formula.spelling import LOOKALIKES, WIDE
from .delimited import Delimited

MISSING = ["", ".", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL"]
MISSING_NUMBER = ["na", "null", "None"]  # among words, these may be words too
LOGICAL = ["true", "false"]
WIDE_NUMBERS = {wide: plain for wide, plain in WIDE.items() if plain in "0123456789.+-"}
# By decimal mark, the characters that may separate thousands.
THOUSANDS = {".": ",' \u00a0\u202f\u2019", ",": ".' \u00a0\u202f\u2019"}


class Uses(NamedTuple):
    """The columns that may be numbers and those that are groups; and whether a formula said so."""

    covariates: set[str]
    groups: set[str]
    is_known: bool


@dataclass(frozen=True)
class Column:
    """Text as its distinct cells, indexed by the line of the first of each, and each row's code.

    The code of a missing cell is -1.
    """

    cells: pd.Series
    codes: np.ndarray

    @classmethod
    def of(cls, text: pd.Series) -> Self:
        codes, distinct = pd.factorize(text)
        first = np.searchsorted(np.maximum.accumulate(codes), np.arange(len(distinct)))
        cells = pd.Series(distinct, text.index[first], "str", text.name)
        cells = cells.str.strip("\0").str.strip()
        if cells.str.contains(r"[^\x00-\x7f]").any():
            cells = cells.str.normalize("NFC").str.translate(WIDE_NUMBERS)
            cells = cells.groupby(cells.str.translate(LOOKALIKES).to_numpy()).transform("first")
        column = cls(cells, codes).without(MISSING)
        numbers = column.without(MISSING_NUMBER)
        return numbers if numbers is not column and numbers.readings else column

    def without(self, missing: list[str]) -> Self:
        if (kept := ~self.cells.isin(missing).to_numpy()).all():
            return self
        codes = np.append(np.where(kept, kept.cumsum() - 1, -1), -1)
        return type(self)(self.cells[kept], codes[self.codes])

    @cached_property
    def readings(self) -> dict[str, pd.Series]:
        """The cells as numbers, under each decimal mark that makes sense of them all."""
        found = {}
        for mark, thousands in THOUSANDS.items():
            if _is_number(self.cells[:1], mark).all() and _is_number(self.cells, mark).all():
                digits = self.cells.str.replace(f"[{thousands}]", "", regex=True)
                digits = digits.str.replace(mark, ".").str.replace("\u2212", "-")
                found[mark] = digits.astype("float64[pyarrow]").astype(float)  # which is quickest
        return found

    @property
    def is_coded(self) -> bool:
        """Whether it has labels that numbers could merge: "01" beside "1", or very long ones."""
        return bool(self.cells.str.fullmatch(r"0\d.*|\d{16,}").any())


def interpret(text: Delimited, uses: Uses) -> pd.DataFrame:
    """The table, with each column as numbers, logical values or text."""
    table = text.cells.copy(deep=False)
    columns = {name: Column.of(table[name]) for name in table}
    marks = _marks(columns, uses)
    is_filled = np.any([column.codes >= 0 for column in columns.values()], axis=0)
    last = len(table) - 1 - int(is_filled[::-1].argmax())
    for name, column in columns.items():
        if _is_total(column, last):
            raise ValueError(f"Line {table.index[last]} looks like a row of totals. Remove it.")
        values = _values(column, uses, marks, text.separator)
        table[name] = values.array.take(column.codes, allow_fill=True)
    return table if is_filled.all() else table[is_filled]


def _marks(columns: dict[str, Column], uses: Uses) -> set[str]:
    """The decimal marks that some column proves, since it can be read with no other."""
    readings = [column.readings for name, column in columns.items() if name not in uses.groups]
    return {mark for found in readings if len(found) == 1 for mark in found}


def _is_total(column: Column, row: int) -> bool:
    if (code := column.codes[row]) < 0:
        return False
    is_named = re.fullmatch("(grand )?totals?:?|sum:?", column.cells.iloc[code], re.IGNORECASE)
    return bool(is_named) and (column.codes == code).sum() == 1


def _is_number(cells: pd.Series, mark: str) -> pd.Series:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{THOUSANDS[mark]}]\d{{3}})+)"
    number = rf"(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    return cells.str.fullmatch(f"[-+\u2212]?(?:{number}|[Ii]nf)")


def _values(column: Column, uses: Uses, marks: set[str], separator: str) -> pd.Series:
    """What each distinct cell stands for."""
    cells, is_covariate = column.cells, column.cells.name in uses.covariates
    if cells.name in uses.groups:
        return cells
    if not column.readings:
        return _words(column) if is_covariate else cells
    if column.is_coded and not (is_covariate and uses.is_known):
        return cells
    if is_covariate:
        return _numbers(column, marks, separator)
    # Its role is open, so it becomes a number only if that is certain and merges no labels.
    first, *others = column.readings.values()
    return first if all(map(first.equals, others)) and first.is_unique else cells


def _numbers(column: Column, marks: set[str], separator: str) -> pd.Series:
    cells, readings = column.cells, column.readings
    if len(readings) == 1:
        return next(iter(readings.values()))
    if len(marks) == 1:
        return readings[next(iter(marks))]
    differs = readings["."] != readings[","]
    # Whoever writes decimal commas puts something other than commas between the cells.
    if not differs.any() or (separator == "," and not cells.str.contains(",").any()):
        return readings["."]
    line = differs.idxmax()
    raise ValueError(
        f"Line {line}, column {cells.name!r}: {cells[line]!r} could have a decimal mark or a "
        "thousands separator. Save the file without thousands separators, or with another "
        "number of decimals."
    )


def _words(column: Column) -> pd.Series:
    """Logical values or labels. Numbers with a stray cell among them are an error."""
    cells, words = column.cells, column.cells.str.lower()
    if words.isin(LOGICAL).all() or set(cells) == {"T", "F"}:
        return words.str.startswith("t").astype("boolean")
    if words.isin(list(ANSWERS)).all():
        return cells if words.is_unique else words
    # Numbers that are dressed as "12%" or "$5" are no more a factor than bare ones.
    bare = cells.str.replace(r"^[$€£] ?| ?[%$€£]$", "", regex=True)
    if not (is_number := _is_number(bare, ".") | _is_number(bare, ",")).any():
        return cells
    if is_number.all() or stray_cell(factor(bare).take(column.codes, allow_fill=True)) is not None:
        rows = np.bincount(column.codes + 1)[1:]
        line = max((_is_number(cells, mark) for mark in THOUSANDS), key=rows.dot).idxmin()
        raise ValueError(
            f"Line {line}, column {cells.name!r}: {cells[line]!r} is not a plain number, "
            "or has another decimal mark than the rest. Correct it, write NA, or use factor()."
        )
    return cells
