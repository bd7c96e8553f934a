"""Turn columns into numbers or factors, and evaluate a formula's functions of them.

Nothing here calls ``eval``: a formula reaches only the operators and functions listed below.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import poly, scale

from .syntax import Syntax, Variable

type Values = np.ndarray | pd.Categorical

NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"
RANGE = r"\d+ ?\+|[<>≤≥]=? ?\d+|\d+ ?- ?\d+"
FEW_LEVELS = 10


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


def _relevel(values: Any, ref: Any, _state: dict) -> pd.Categorical:
    values = factor(values)
    if ref not in values.categories and not _state:
        raise ValueError(f"{ref!r} is not one of the levels {values.categories.tolist()}")
    _state["fitted"] = True  # new rows need not have the base level
    return values.reorder_categories(sorted(values.categories, key=lambda level: level != ref))


def _cbind(successes: np.ndarray, failures: np.ndarray) -> np.ndarray:
    return np.column_stack([successes, failures]).astype(float)


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: np.float_power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
}
FACTORS = ("factor", "as.factor", "C", "relevel")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos")
    },
    **dict.fromkeys(("factor", "as.factor", "C"), factor),
    **dict.fromkeys(("I", "offset"), lambda x: x),
    "cbind": _cbind,
}
STATEFUL: dict[str, Callable[..., Any]] = {"scale": scale, "poly": poly, "relevel": _relevel}


def evaluate(variable: Variable, columns: Mapping[str, Values], state: dict[str, dict]) -> Values:
    """The variable's value in each row. `scale` and `poly` learn `state` once, then reuse it."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return columns[name]
            case ast.Constant(constant):
                return constant
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return OPERATORS[type(op)](value(operand))
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return OPERATORS[type(op)](value(left), value(right))
            case ast.Compare(left, [op], [right]) if type(op) in OPERATORS:
                return OPERATORS[type(op)](value(left), value(right)).astype(float)
            case ast.BoolOp(op, operands):
                return reduce(OPERATORS[type(op)], map(value, operands)).astype(float)
            case ast.Call(ast.Name(name), arguments, keywords):
                values = [value(argument) for argument in arguments]
                options = {str(keyword.arg): value(keyword.value) for keyword in keywords}
                if name in STATEFUL:
                    learnt = state.setdefault(ast.dump(node), {})
                    found = STATEFUL[name](*values, **options, _state=learnt)
                    return found if name in FACTORS else np.asarray(found)
                if name not in FUNCTIONS:
                    raise ValueError(f"the functions are {', '.join([*FUNCTIONS, *STATEFUL])}")
                # NumPy would take a second argument as the place to write its result.
                if isinstance(FUNCTIONS[name], np.ufunc) and (len(values) != 1 or options):
                    raise ValueError(f"{name} takes one argument")
                return FUNCTIONS[name](*values, **options)
        raise ValueError("only arithmetic, comparisons and functions of columns are allowed")

    if not variable.columns:
        raise ValueError(f"{variable.label!r} in the formula names no column.")
    try:
        with np.errstate(all="ignore"):
            return value(variable.tree)
    except (TypeError, ValueError, AttributeError) as error:
        text = [name for name in variable.columns if isinstance(columns[name], pd.Categorical)]
        cause = f"{text[0]!r} is not a number" if text and type(error) is TypeError else error
        raise ValueError(f"Cannot evaluate {variable.label!r}: {cause}.") from None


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


def plain_columns(syntax: Syntax) -> set[str]:
    """The columns that may be numbers: all but those that are only groups or declared factors."""
    variables = [syntax.response, *(syntax.variables[key] for key in syntax.covariates)]
    return {name for v in variables if v.function not in FACTORS for name in v.columns}


def convert(column: pd.Series, labels: bool) -> Values:
    """A column as floats, or else as a factor. With `labels` it is always a factor."""
    kind = pd.api.types.infer_dtype(column) if not labels else "labels"
    if kind in ("floating", "integer", "mixed-integer-float", "boolean", "decimal", "empty"):
        return column.to_numpy(float, na_value=np.nan)
    if kind.startswith(("date", "time", "period", "complex")):
        raise ValueError(
            f"Column {column.name!r} holds {kind} values. Convert it to numbers, such as days "
            f"since the start, or write factor({column.name})."
        )
    values = factor(column)
    row = None if kind in ("labels", "categorical") else stray_cell(values)
    if row is None and kind.startswith("mixed"):
        row = next((i for i, cell in enumerate(column) if isinstance(cell, str)), None)
    if row is not None:
        raise ValueError(
            f"Column {column.name!r} looks like numbers, but row {column.index[row]} has the text "
            f"{values[row]!r}. Convert it with pandas.to_numeric, or write factor({column.name})."
        )
    return values


def stray_cell(values: pd.Categorical) -> int | None:
    """The position of a cell that keeps a column of numbers from being read as one.

    Words, a few codes such as "1" and "2", and counts that end in a class such as "3+" are factors.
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
        stray = ~number & ~(match(RANGE) & (rows > 1) & few)
    return int(np.isin(values.codes, np.flatnonzero(stray)).argmax()) if stray.any() else None


def lookalikes(label: str, levels: pd.Index) -> str | None:
    """A note on levels that differ only in letter case or surrounding blanks."""
    if levels.inferred_type != "string":
        return None
    keys = levels.str.strip().str.lower()
    if len(pd.unique(keys.array)) == len(keys):
        return None
    repeated = keys[keys.duplicated()].unique()
    alike = " and ".join(map(repr, levels[keys == repeated[0]]))
    more = f" It has {len(repeated)} such sets." * (len(repeated) > 1)
    return (
        f"In {label!r}, {alike} differ only in case or blanks, and count as different levels."
        f"{more} If they are the same, spell them alike."
    )


def check(valid: np.ndarray, values: Any, index: pd.Index, rule: str) -> None:
    """Raise, naming the first row that breaks the rule."""
    if not valid.all():
        row = int(valid.reshape(len(index), -1).all(axis=1).argmin())
        raise ValueError(f"{rule}, but row {index[row]} has {values[row]}.")
