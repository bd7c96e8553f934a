"""Turn columns into numbers or factors."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from .parser import Call, Name, Node
from .syntax import TIME, Syntax

type Values = np.ndarray | pd.Categorical

NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"
RANGE = r"\d+ ?\+|[<>≤≥]=? ?\d+|\d+ ?- ?\d+"
GRADE = r"\d*[A-Za-z][A-Za-z -]*\d*"
NO_ANSWER = r"(?i)n[ -]?[ad]|nan|null|missing|unknown|unk|refused|dk"
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_TIME = r"\d\d?:\d\d(?::\d\d)?.*"
DATE = "|".join(
    [
        rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d){{1,2}})(?:[T, ]+{_TIME})?",
        r"(?:19|20)\d\d[-/](?:0[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])[-/](?:19|20)\d\d",  # a month
        rf"(?:\w{{3,9}}, )?(?:\d\d?(?:st|nd|rd|th|\.)?[-/ ]?)?{_MONTH}[-/ ]?\d[\d\W]*(?:[ap]m)?",
        rf"\d\d?[-/ ]{_MONTH}|\d{{4}}[-/ ]?{_MONTH}(?:[-/ ]?\d\d?)?",
        r"\d\d?:\d\d:\d\d.*",
    ]
)
# A few days of the year, such as the dates of harvest in a trial, are often the levels of a factor.
OCCASION = rf"{_MONTH}[-/ ]?\d\d?|\d\d?[-/ ]?{_MONTH}"
FEW_LEVELS = 10
MOST_GRADES = 25  # such as school years, or the chromosomes 1 to 22, X and Y
COMMON = 0.2  # a grade has at least this share of the rows of a typical one, and a slip has fewer
# The arguments that each of these functions takes for labels.
LABELS = {
    **dict.fromkeys(("factor", "as.factor", "ordered", "C", "relevel", "dummy"), slice(1)),
    TIME: slice(1),
    "interaction": slice(None),
    "ave": slice(1, None),
}


def factor(values: Any) -> pd.Categorical:
    """Labels as a factor: a Categorical keeps its order, and anything else is sorted."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return pd.Categorical(values)
    codes, labels = pd.factorize(values, sort=True)
    return pd.Categorical.from_codes(codes, labels, validate=False)


def drop_unused(values: pd.Categorical) -> pd.Categorical:
    """Drop the levels of a complete factor that no row has, without pandas's sort of the rows."""
    used = np.bincount(values.codes, minlength=len(values.categories)) > 0
    return values if used.all() else values.set_categories(values.categories[used])


def coded(values: Any) -> tuple[np.ndarray, pd.Index]:
    """Complete labels as codes and the levels in use. A factor of many levels is slower to make."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = drop_unused(factor(values))
        return values.codes, values.categories
    return pd.factorize(pd.Series(values, copy=False), sort=True)


def spell(level: Any) -> str:
    """A level as text. Whole numbers lose the ".0" that a missing value gives their column."""
    return str(level).removesuffix(".0") if isinstance(level, float) else str(level)


def recode(values: pd.Categorical, levels: pd.Index) -> np.ndarray:
    """Each value's position in `levels`, or -1."""
    if values.categories is levels or values.categories.empty:
        return values.codes
    found = values.categories
    if (found.dtype.kind in "iuf") != (levels.dtype.kind in "iuf"):
        # A label read from a file is text, and the same label typed by hand is a number.
        found, levels = found.map(spell), levels.map(spell)
    return np.append(levels.get_indexer(found), -1)[values.codes]


def require(names: Iterable[str], columns: pd.Index) -> None:
    """Raise unless each name is exactly one of the columns."""
    known = [str(column) for column in columns]
    for name in names:
        if name not in columns:
            close = get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The columns are {known}."
            raise ValueError(f"The data have no column {name!r}. {hint}")
        if known.count(name) > 1:
            raise ValueError(f"The data have more than one column {name!r}. Rename one of them.")


def label_uses(variables: Iterable[Node]) -> list[Name]:
    """The places where a function takes a column for labels, as ``factor(year)`` does."""
    calls = [node for variable in variables for node in variable.walk() if isinstance(node, Call)]
    arguments = [x for call in calls for x in call.arguments[LABELS.get(call.function, slice(0))]]
    return [x for x in arguments if isinstance(x, Name)]


def plain_columns(syntax: Syntax) -> set[str]:
    """The columns that may be numbers: all but those that are only groups or declared factors."""
    variables = [syntax.response, *syntax.covariates]
    variables += [group for group in syntax.groups if not isinstance(group, Name)]
    uses = Counter(x.name for variable in variables for x in variable.walk() if isinstance(x, Name))
    return set(uses - Counter(x.name for x in label_uses(variables)))


def is_logical(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) == "boolean"


def convert(column: pd.Series, labels: bool) -> Values:
    """A column as floats, or else as a factor. With `labels` it is always a factor."""
    kind = pd.api.types.infer_dtype(column) if not labels else "labels"
    if kind in ("floating", "integer", "mixed-integer-float", "boolean", "decimal", "empty"):
        return column.to_numpy(float, na_value=np.nan)
    if kind.startswith(("date", "time", "period", "complex")):
        raise _not_a_covariate(column, f"{kind} values")
    values = factor(column)
    if kind == "string" and (date := _date_among(values.categories)):
        if len(values.categories) > FEW_LEVELS or not re.fullmatch(OCCASION, date, re.IGNORECASE):
            raise _not_a_covariate(column, f"dates or times, such as {date!r}")
        warnings.warn(
            f"Column {column.name!r} holds dates such as {date!r}, and is taken for a factor. "
            f"Write factor({column.name}) to say so, or convert it to numbers.",
            stacklevel=2,
        )
    row = None if kind in ("labels", "categorical") else stray_cell(values)
    if row is None and kind.startswith("mixed"):
        row = next((i for i, cell in enumerate(column) if isinstance(cell, str)), None)
    if row is not None:
        raise ValueError(
            f"Column {column.name!r} looks like numbers, but row {column.index[row]} has the text "
            f"{values[row]!r}. Convert it with pandas.to_numeric, or write factor({column.name})."
        )
    return values


def _not_a_covariate(column: pd.Series, contents: str) -> ValueError:
    return ValueError(
        f"Column {column.name!r} holds {contents}. Convert it to numbers, such as days since the "
        f"start, or write factor({column.name})."
    )


def _date_among(levels: pd.Index) -> str | None:
    """One of the levels, if most of them are dates or times."""
    dates = [level for level in levels.tolist() if re.fullmatch(DATE, level.strip(), re.IGNORECASE)]
    return dates[0] if 2 * len(dates) > len(levels) else None


def stray_cell(values: pd.Categorical) -> int | None:
    """The position of a cell that keeps a column of numbers from being read as one.

    Words, a few codes such as "1" and "2", counts that end in a class such as "3+", and grades such
    as K, 1, 2, 3 are factors.
    """
    levels = [str(level).strip() for level in values.categories.tolist()]

    def match(pattern: str) -> np.ndarray:
        return np.array([bool(re.fullmatch(pattern, level, re.ASCII)) for level in levels], bool)

    rows = np.bincount(values.codes + 1, minlength=len(levels) + 1)[1:]
    number = match(NUMBER)
    few = len(levels) <= FEW_LEVELS
    if number.all():
        stray = match(".*[.,].*") & (not few)
    elif rows[number].sum() < rows[~number].sum() and number.sum() <= FEW_LEVELS:
        return None
    else:
        is_class = match(RANGE) & (rows > 1) & few
        is_common = rows >= max(2, COMMON * np.median(rows[number]))
        is_graded = len(levels) <= MOST_GRADES and match(r"\d+")[number].all()
        is_grade = match(GRADE) & ~match(NO_ANSWER) & is_common & is_graded
        stray = ~number & ~is_class & ~is_grade
    return int(np.isin(values.codes, np.flatnonzero(stray)).argmax()) if stray.any() else None


def lookalikes(label: str, levels: pd.Index) -> str | None:
    """A note on levels that differ only in letter case or surrounding blanks."""
    if levels.inferred_type != "string":
        return None
    keys = levels.str.strip().str.lower()
    if len(keys.unique()) == len(keys):
        return None
    repeated = keys[keys.duplicated()].unique()
    alike = " and ".join(map(repr, levels[keys == repeated[0]]))
    more = f" It has {len(repeated)} such sets." if len(repeated) > 1 else ""
    return (
        f"In {label!r}, {alike} differ only in case or blanks, and count as different levels."
        f"{more} If they are the same, spell them alike."
    )


def check(valid: np.ndarray, values: Any, index: pd.Index, rule: str) -> None:
    """Raise, naming the first row that breaks the rule."""
    if not valid.all():
        row = int(valid.reshape(len(index), -1).all(axis=1).argmin())
        raise ValueError(f"{rule}, but row {index[row]} has {values[row]}.")
