"""Read a table as people save it."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pgmm.compat import stata_labels

from ..formula.columns import plain_columns
from ..formula.syntax import parse
from .cells import Uses, interpret
from .delimited import TOP, Delimited, count_names, respell

# A few accents are too little evidence to tell one code page from the others.
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


class Format(NamedTuple):
    """What reads a file as a table, a workbook or text, and the optional package that it needs."""

    reader: Callable[[Path], Any]
    package: str | None = None


def _sheet(book: pd.ExcelFile, wanted: list[str]) -> bytes:
    """The first sheet with most of the wanted names, as text, since people lay out both alike."""
    cells = partial(pd.read_excel, book, header=None, dtype=object, na_filter=False)

    def count(sheet: str | int) -> int:
        return count_names(map(str, cells(sheet, nrows=TOP).to_numpy().flat), wanted)

    with book:
        return cells(max(book.sheet_names, key=count)).to_csv(header=False, index=False).encode()


def _stata(path: Path) -> pd.DataFrame:
    # pandas's own conversion refuses a label that two codes share.
    with pd.read_stata(path, convert_categoricals=False, iterator=True) as reader:
        table = reader.read()
        for name, labels in zip(table, stata_labels(reader), strict=True):
            codes = np.sort(table[name].dropna().unique()) if labels else []
            if not any(code in labels for code in codes):
                continue
            table[name] = table[name].map({code: labels.get(code, code) for code in codes})
            # Numbers of which only a few have labels, as 99 has "refused", are no factor.
            if all(code in labels for code in codes):
                levels = list(dict.fromkeys(labels[code] for code in codes))
                table[name] = pd.Categorical(table[name], levels, ordered=True)
    return table.mask(table.isin([""]))  # Stata's missing text


FORMATS = {
    ".gz": Format(lambda path: gzip.decompress(path.read_bytes())),
    ".bz2": Format(lambda path: bz2.decompress(path.read_bytes())),
    ".xz": Format(lambda path: lzma.decompress(path.read_bytes())),
    ".parquet": Format(pd.read_parquet),
    ".pq": Format(pd.read_parquet),
    ".feather": Format(pd.read_feather),
    ".arrow": Format(pd.read_feather),
    ".xlsx": Format(pd.ExcelFile, "openpyxl"),
    ".xlsm": Format(pd.ExcelFile, "openpyxl"),
    ".xls": Format(pd.ExcelFile, "xlrd"),
    ".ods": Format(pd.ExcelFile, "odfpy"),
    ".dta": Format(_stata),
}


def read(
    path: str | PathLike[str],
    formula: str | None = None,
    *,
    zero: str | None = None,
    dispersion: str | None = None,
    weights: str | None = None,
) -> pd.DataFrame:
    """Read a text, Parquet, Excel or Stata file. Its extension says which.

    Parameters
    ----------
    path : path
        Text has commas, semicolons, tabs, bars or blanks between its cells, and may be compressed.
        It may have a title above its header, empty rows, row names and decimal commas.
    formula : str, optional
        Its names find their columns whatever the case, accents and spaces. Its grouping columns
        stay text, and columns that it does not use cause no error.
    zero, dispersion, weights : str, optional
        As in `glmm`. Their columns are treated as the formula's are.

    Returns
    -------
    DataFrame
        Indexed by the line in the file, or else by the row from 1, which later errors name.

    Examples
    --------
    >>> import pathlib
    >>> import tempfile
    >>> import pgmm
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder) / "doses.csv"
    ...     _ = path.write_text("Ward;Dose\\n01;0,5\\n02;1,25\\n")
    ...     data = pgmm.models.read(path, "dose ~ (1 | ward)")
    >>> data.to_dict("list")
    {'ward': ['01', '02'], 'dose': [0.5, 1.25]}
    """
    path = Path(path).expanduser()
    extra = [weights] if weights else []
    wanted = [] if formula is None else [*parse(formula, (), zero, dispersion).names, *extra]
    content = _load(path, wanted)
    if isinstance(content, pd.DataFrame):
        table = content.reset_index([name for name in content.index.names if name is not None])
        table.index = pd.RangeIndex(1, len(table) + 1, name="row")
        return table.set_axis(respell(list(map(str, table.columns)), wanted), axis="columns")
    text = Delimited.read(_utf8(content, path.name), wanted, path.name)
    if formula is None:
        return interpret(text, Uses(set(text.cells.columns), set(), is_known=False))
    syntax = parse(formula, tuple(text.cells.columns), zero, dispersion)
    covariates = plain_columns(syntax) | set(extra)
    groups = set(syntax.columns(syntax.groups)) - covariates
    return interpret(text, Uses(covariates, groups, is_known=True))


def read_labels(path: Path, count: int) -> pd.DataFrame:
    """The first columns of a table, read as a formula's groups are."""
    if isinstance(content := _load(path, []), pd.DataFrame):
        return content.iloc[:, :count].rename(columns=str)
    text = Delimited.read(_utf8(content, path.name), [], path.name)
    names = list(text.cells.columns)[:count]
    return interpret(text, Uses(set(), set(names), is_known=True))[names]


def read_text(path: Path) -> str:
    return _utf8(path.read_bytes(), path.name).decode()


def _load(path: Path, wanted: list[str]) -> pd.DataFrame | bytes:
    if (kind := FORMATS.get(path.suffix.lower())) is None:
        return path.read_bytes()
    path.open("rb").close()  # A file that is absent or forbidden is not a damaged one.
    try:
        content = kind.reader(path)
        return _sheet(content, wanted) if isinstance(content, pd.ExcelFile) else content
    except ImportError as error:
        raise ImportError(
            f"Reading {path.name} needs the package {kind.package}: pip install {kind.package}"
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # each library has errors of its own
        raise ValueError(
            f"Cannot read {path.name} as a {path.suffix} file: it is damaged, or is of another "
            f"kind ({error})."
        ) from error


def _utf8(content: bytes, name: str) -> bytes:
    import chardet

    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)
    if found["encoding"] is None:
        raise ValueError(
            f"{name} is not a text file. Save the table as CSV, or as one of {', '.join(FORMATS)}."
        )
    try:
        return content.decode(found["encoding"]).encode()
    except UnicodeError:
        raise ValueError(f"Cannot decode {name}. Save it as CSV in UTF-8.") from None
