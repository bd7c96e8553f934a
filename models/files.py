"""Read a table as people save it."""

import csv
import io
import re
import unicodedata
from collections import Counter
from os import PathLike
from pathlib import Path

import pandas as pd

from .columns import factor, plain_columns, require, stray_cell
from .families import ANSWERS
from .syntax import parse

# A few accents are too little evidence to tell one code page from the others.
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
SAMPLE = 20_000  # characters from which the separator is found
HEADER_WITHIN = 50  # rows
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL"]
MISSING_NUMBER = [".", "na", "null", "None"]
WIDE_DIGITS = {0xFF10 + digit: str(digit) for digit in range(10)}  # of East Asian keyboards
THOUSANDS = {".": ",' \u00a0\u202f\u2019", ",": ".' \u00a0\u202f\u2019"}


def read(path: str | PathLike[str], formula: str | None = None) -> pd.DataFrame:
    """Read a text file with commas, semicolons, tabs or bars between its cells.

    Parameters
    ----------
    path : path
        It may have a title above its header, empty rows, and decimal commas.
    formula : str, optional
        Its names find their columns whatever the case, accents and spaces. Its grouping columns
        stay text, and columns that it does not use cause no error.

    Returns
    -------
    DataFrame
        Indexed by the line in the file, so that later errors name that line.
    """
    syntax = None if formula is None else parse(formula)
    rows, separator = _rows(Path(path))
    table = _table(rows, syntax.names if syntax else [])
    plain = plain_columns(syntax) if syntax else set(table.columns)
    groups = set(syntax.columns(syntax.groups)) - plain if syntax else set()
    totals = table.apply(lambda cells: cells.str.fullmatch("(grand )?totals?:?|sum:?", case=False))
    if (totals.iloc[-1] & (totals.sum() == 1)).any():
        raise ValueError(f"Line {table.index[-1]} looks like a row of totals. Remove it.")
    table = table.mask(table.isin(MISSING))
    cells = {name: table[name].dropna() for name in table if name not in groups}
    readings = {name: _readings(column) for name, column in cells.items()}
    marks = {mark for found in readings.values() if len(found) == 1 for mark in found}
    for name, column in cells.items():
        coded = column.str.match(r"0\d").any()  # such as "01", which may differ from "1"
        if name in plain and (syntax or not coded):
            table[name] = _convert(column, readings[name], marks, separator)
        elif readings[name] and not coded:
            # Its role is open, so it becomes a number only if that is certain and merges no labels.
            first, *others = readings[name].values()
            if all(map(first.equals, others)) and first.nunique() == column.nunique():
                table[name] = first
    return table


def _rows(path: Path) -> tuple[dict[int, list[str]], str]:
    """The rows that are not empty, by the line on which they end; and the separator."""
    import chardet
    from clevercsv import Detector

    raw = path.read_bytes()
    encoding = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError(f"{path.name} is not a text file. Save the table as CSV.")
    try:
        content = unicodedata.normalize("NFC", raw.decode(encoding)).translate(WIDE_DIGITS)
        text = io.StringIO(content, newline=None)
        sample = "".join(text.readlines(SAMPLE)).replace("\0", "")
        dialect = Detector().detect(sample, delimiters=list(",;\t|")) if sample.strip() else None
        separator = dialect.delimiter if dialect and dialect.delimiter else ","
        text.seek(0)
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
        rows = {reader.line_num: row for row in reader if "".join(row).strip()}  # noqa: B035
    except UnicodeError:
        raise ValueError(f"Cannot decode {path.name}. Save it as CSV in UTF-8.") from None
    except csv.Error as error:
        raise ValueError(f"Line {reader.line_num} has a stray quotation mark: {error}.") from None
    if len(rows) < 2:
        raise ValueError(f"{path.name} has no rows of data.")
    return rows, separator


def _key(name: str) -> str:
    """A column name without its case, accents and spacing."""
    return re.sub(r"[\s_.\u0300-\u036f\ufeff]", "", unicodedata.normalize("NFKD", name).casefold())


def _table(rows: dict[int, list[str]], wanted: list[str]) -> pd.DataFrame:
    """The cells below the header as text, in columns that are spelled as `wanted`."""
    top = list(rows)[:HEADER_WITHIN]
    names = {_key(name) for name in wanted}
    filled = {line: sum(bool(cell.strip()) for cell in rows[line]) for line in top}
    usual = Counter(filled.values()).most_common(1)[0][0]
    # The header has most of the formula's names, and is the first row about as full as the data.
    start = max(
        top,
        key=lambda line: (
            len(names & set(map(_key, rows[line]))),
            filled[line] >= max(usual - 1, min(usual, 2)),
        ),
    )
    header = [cell.strip() for cell in rows[start]]
    body = {line: row for line, row in rows.items() if line > start}
    width = max(position for position, name in enumerate(header) if name) + 1
    for line, row in body.items():
        if len(row) < width or "".join(row[width:]).strip():
            raise ValueError(
                f"Line {line} has {len(row)} cells, but the header on line {start} has {width}. "
                "Remove any notes, and put quotation marks round cells that hold the separator."
            )
    if not body:
        raise ValueError(f"There are no rows below the header on line {start}.")
    for name in wanted:
        close = [
            i for i, cell in enumerate(header) if _key(cell) == _key(name) and cell not in wanted
        ]
        if name not in header:
            for position in close:
                header[position] = name
    require([*wanted, *(() if wanted else filter(None, header))], pd.Index(header))
    columns = {
        name: pd.array([row[position].strip() for row in body.values()], dtype="str")
        for position, name in enumerate(header)
        if name
    }
    return pd.DataFrame(columns, index=pd.Index(list(body), name="line"))


def _is_number(cells: pd.Series, mark: str) -> pd.Series:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{THOUSANDS[mark]}]\d{{3}})+)"
    number = rf"(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    return cells.str.fullmatch(f"[-+\u2212]?(?:{number}|[Ii]nf)") | cells.isin(MISSING_NUMBER)


def _readings(cells: pd.Series) -> dict[str, pd.Series]:
    """The column as numbers, under each decimal mark that makes sense of all its cells."""
    cells = cells[~cells.isin(MISSING_NUMBER)]
    found = {}
    for mark, thousands in THOUSANDS.items():
        if _is_number(cells, mark).all():
            digits = cells.str.replace(f"[{thousands}]", "", regex=True)
            found[mark] = digits.str.replace(mark, ".").str.replace("\u2212", "-").astype(float)
    return found


def _convert(
    cells: pd.Series, readings: dict[str, pd.Series], marks: set[str], separator: str
) -> pd.Series:
    """A column as numbers or as text. `marks` are the decimal marks that other columns prove."""
    if len(readings) == 1:
        return next(iter(readings.values()))
    if readings:
        differs = readings["."] != readings[","]
        if len(marks) == 1:
            return readings[next(iter(marks))]
        if not differs.any() or (separator != ";" and not cells.str.contains(",").any()):
            return readings["."]
        line = differs.idxmax()
        raise ValueError(
            f"Line {line}, column {cells.name!r}: {cells[line]!r} could have a decimal mark or a "
            "thousands separator. Save the file without thousands separators, or with another "
            "number of decimals."
        )
    words = cells.str.lower()
    if words.isin(list(ANSWERS)).all():
        return words if words.nunique() < cells.nunique() else cells
    # Numbers that are dressed as "12%" or "$5" are no more a factor than bare ones.
    bare = cells.str.replace(r"^[$€£] ?| ?[%$€£]$", "", regex=True)
    numbers = _is_number(bare, ".") | _is_number(bare, ",")
    if numbers.all() or stray_cell(factor(bare)) is not None:
        line = max((_is_number(cells, mark) for mark in THOUSANDS), key=pd.Series.sum).idxmin()
        raise ValueError(
            f"Line {line}, column {cells.name!r}: {cells[line]!r} is not a plain number, "
            "or has another decimal mark than the rest. Correct it, write NA, or use factor()."
        )
    return cells
