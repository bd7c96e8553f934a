"""Evaluate a formula's functions of columns.

Nothing here calls ``eval``: a formula reaches only the operators and functions listed below.
"""

import inspect
import operator
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
from formulaic import transforms
from scipy import special

from . import splines
from .columns import Values, drop_unused, factor, recode, spell
from .parser import Call, Literal, Name, Node
from .syntax import Syntax

CONTRASTS = ("treatment", "sum", "helmert", "poly", "SAS")
MAX_SEQUENCE = 10_000  # numbers in from:to
MAX_DEGREE = 30


class _NotNumber(TypeError):
    """Labels were given where numbers belong."""


def _number(x: Any) -> Any:
    if isinstance(x, pd.Categorical) or np.asarray(x).dtype.kind not in "biuf":
        raise _NotNumber
    return np.asarray(x, float)


def _numeric(function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator whose operands are numbers, with TRUE as 1."""
    return lambda *operands: function(*map(_number, operands))


def _of_one(function: Callable[[Any], Any]) -> Callable[..., Any]:
    # NumPy would take a second argument as the place to write its result.
    return lambda x: function(_number(x))


def _compare(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """Labels are compared as text, so that ``dose == 10`` finds the label "10"."""
    is_label = [isinstance(x, pd.Categorical) or np.asarray(x).dtype.kind in "OU" for x in (a, b)]
    if not any(is_label):
        return function(a, b)
    if function in (operator.eq, operator.ne):
        return function(_text(a), _text(b))
    if not any(isinstance(x, pd.Categorical) and x.ordered for x in (a, b)):
        raise _NotNumber
    return function(*(x if np.ndim(x) else np.asarray(x).item() for x in (a, b)))


def _text(x: Any) -> np.ndarray:
    if isinstance(x, pd.Categorical):
        return _text(x.categories.to_numpy())[x.codes]
    if np.asarray(x).dtype == bool:  # as R spells them, so that ok == "TRUE" holds
        return np.where(x, "TRUE", "FALSE").astype(object)
    return np.array([spell(each) for each in np.ravel(x).tolist()], object).reshape(np.shape(x))


def _sequence(first: Any, last: Any) -> np.ndarray:
    if np.ndim(first) or np.ndim(last) or not abs(last - first) < MAX_SEQUENCE:
        raise ValueError("':' inside a function joins two numbers, as in 1:3")
    return first + np.sign(last - first) * np.arange(np.floor(abs(last - first)) + 1)


def _log(x: Any, base: Any = None) -> Any:
    return np.log(_number(x)) if base is None else np.log(_number(x)) / np.log(_number(base))


def _ifelse(test: Any, yes: Any, no: Any) -> np.ndarray:
    try:
        return np.where(_number(test), _number(yes), _number(no))
    except _NotNumber:
        return np.where(_number(test), _text(yes), _text(no))


def _factor(x: Any, levels: Any = None, labels: Any = None, ordered: bool = False) -> Any:
    values = factor(x)
    if levels is not None:
        levels = pd.Index(np.atleast_1d(levels))
        if not levels.is_unique:
            raise ValueError("its levels must differ")
        codes = recode(values, levels)
        if (stray := (codes < 0) & (values.codes >= 0)).any():
            raise ValueError(f"{spell(values[stray.argmax()])!r} is not among its levels")
        values = pd.Categorical.from_codes(codes, levels)
    if labels is not None:
        values = values.rename_categories(list(np.atleast_1d(labels)))
    return values.as_ordered() if ordered else values


def _stateful_factor(
    state: dict, x: Any, levels: Any = None, labels: Any = None, ordered: bool = False
) -> pd.Categorical:
    if levels is None and labels is not None:  # new rows need not have every level
        levels = state.setdefault("levels", drop_unused(factor(x)).categories)
    return _factor(x, levels, labels, ordered)


def _with_contrast(state: dict, object: Any, contr: str = "treatment", base: Any = None) -> Any:
    state["contrast"] = str(contr).removeprefix("contr.")
    if state["contrast"] not in CONTRASTS:
        raise ValueError(f"the contrasts are {', '.join(f'contr.{x}' for x in CONTRASTS)}")
    return factor(object) if base is None else _relevel(state, object, base)


def _relevel(state: dict, x: Any, ref: Any) -> pd.Categorical:
    values = factor(x)
    if "base" not in state:  # new rows need not have the base level
        names = list(map(spell, values.categories.tolist()))
        is_position = isinstance(ref, float) and values.categories.dtype.kind not in "iuf"
        if is_position and ref in range(1, len(names) + 1):
            state["base"] = names[int(ref) - 1]
        elif np.ndim(ref) == 0 and spell(ref) in names:
            state["base"] = spell(ref)
        else:
            raise ValueError(f"{ref!r} is not one of the levels {values.categories.tolist()}")
    order = sorted(values.categories.tolist(), key=lambda level: spell(level) != state["base"])
    return values.reorder_categories(order)


def _fitted_codes(state: dict, x: Any) -> tuple[np.ndarray, pd.Index]:
    values = factor(x)
    levels = state.setdefault("levels", values.categories)
    codes = recode(values, levels)
    if (codes < 0).any():
        raise ValueError(f"{spell(values[codes.argmin()])!r} is not one of the fitted levels")
    return codes, levels


def _as_numeric(state: dict, x: Any) -> np.ndarray:
    """A factor's level numbers, as in R; or the numbers that ``as.character`` spelt."""
    if not isinstance(x, pd.Categorical):
        return np.asarray(x, float)
    codes, levels = _fitted_codes(state, x)
    spelt = pd.to_numeric(levels, errors="coerce")
    if (
        levels.dtype.kind not in "iuf"
        and not spelt.hasnans
        and any(spelt != 1 + np.arange(len(spelt)))
    ):
        raise ValueError(
            "its labels are numbers, but not 1, 2, 3 and so on. Write as.numeric(as.character(x)) "
            "for those numbers"
        )
    return codes + 1.0


def _dummy(state: dict, f: Any, levelsToKeep: Any = None) -> np.ndarray:
    codes, levels = _fitted_codes(state, f)
    kept = np.arange(1, len(levels))
    if levelsToKeep is not None:
        wanted = np.atleast_1d(levelsToKeep)
        if ((kept := recode(factor(wanted), levels)) < 0).any():
            raise ValueError(f"{spell(wanted[kept.argmin()])!r} is not one of its levels")
    if not 0 < len(kept) <= MAX_DEGREE:
        raise ValueError(f"it must keep from 1 to {MAX_DEGREE} levels")
    return (codes == kept[0] if len(kept) == 1 else codes[:, None] == kept).astype(float)


def _interaction(*factors: Any, sep: str = ".", drop: bool = False) -> pd.Categorical:
    """The combinations that occur, with the first factor varying fastest."""
    parts = list(map(factor, factors))
    cells, codes = np.unique([part.codes for part in parts[::-1]], axis=1, return_inverse=True)
    names = [
        _text(part.categories.to_numpy())[at] for part, at in zip(parts, cells[::-1], strict=True)
    ]
    labels = pd.Index(map(str(sep).join, zip(*names, strict=True)))
    if not labels.is_unique:
        twice = labels[labels.duplicated()][0]
        raise ValueError(f"two combinations are both called {twice!r}. Give another sep")
    return pd.Categorical.from_codes(np.where(cells.min(axis=0)[codes] < 0, -1, codes), labels)


def _cut(
    x: Any, breaks: Any, labels: Any = None, right: bool = True, include_lowest: bool = False
) -> Any:
    if np.size(breaks) < 3:
        raise ValueError("it needs at least three breaks, as in c(0, 18, 65)")
    found = pd.cut(
        _number(x), np.sort(breaks), right=bool(right), include_lowest=bool(include_lowest)
    )
    if (found.codes < 0).any():
        raise ValueError(f"{x[found.codes.argmin()]:g} is outside its breaks")
    form = "({:g},{:g}]" if right else "[{:g},{:g})"
    names = map(form.format, np.sort(breaks)[:-1], np.sort(breaks)[1:])
    return pd.Categorical.from_codes(found.codes, list(names if labels is None else labels))


def _statistic(
    function: Callable[[np.ndarray], Any], state: dict, x: Any, na_rm: bool = False
) -> Any:
    """A summary of the fitted rows, which new rows reuse."""
    if np.size(x) < 2 and "value" not in state:
        raise ValueError("a summary such as mean() needs a column")
    if "value" not in state:
        state["value"] = function(_number(x))
    return state["value"]


def _ave(state: dict, x: Any, *groups: Any) -> np.ndarray:
    """Each group's mean: as fitted, or for a new group that of its new rows."""
    if not groups:
        return np.full(len(x), _statistic(np.mean, state, x))
    cells = drop_unused(_interaction(*groups, sep="\0"))
    own = np.bincount(cells.codes, _number(x)) / np.bincount(cells.codes)
    fitted = state.setdefault("means", pd.Series(own, cells.categories))
    means = fitted.reindex(cells.categories).to_numpy()
    return np.where(np.isnan(means), own, means)[cells.codes]


def _scale(state: dict, x: Any, center: Any = True, scale: Any = True) -> np.ndarray:
    return np.asarray(transforms.scale(_number(x), center, scale, _state=state))


def _poly(state: dict, x: Any, degree: float = 1, raw: bool = False) -> np.ndarray:
    if np.ndim(degree) or np.ndim(x) != 1 or degree not in range(1, MAX_DEGREE + 1):
        raise ValueError(f"it takes one column, and a whole degree from 1 to {MAX_DEGREE}")
    if not (raw or state) and degree >= len(np.unique(_number(x))):
        raise ValueError("its degree must be less than the number of distinct values")
    return np.asarray(transforms.poly(_number(x), int(degree), bool(raw), _state=state))


def _spline(basis: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    def checked(state: dict, x: Any, *arguments: Any, **options: Any) -> np.ndarray:
        if np.ndim(x) != 1:
            raise ValueError("it takes one column")
        return basis(state, _number(x), *arguments, **options)

    checked.__signature__ = inspect.signature(basis)  # type: ignore[attr-defined]
    return checked


def _bind(*columns: Any) -> np.ndarray:
    return np.column_stack(np.broadcast_arrays(*map(_number, columns)))


_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
OPERATORS: dict[str, Callable[..., Any]] = {
    "(": lambda x: x,
    "+": _numeric(lambda *operands: reduce(np.add, operands)),
    "-": _numeric(lambda a, b=None: -a if b is None else a - b),
    "*": _numeric(np.multiply),
    "/": _numeric(np.divide),
    "^": _numeric(np.float_power),
    "%%": _numeric(np.mod),
    "%/%": _numeric(np.floor_divide),
    "!": _numeric(np.logical_not),
    "&": _numeric(np.logical_and),
    "|": _numeric(np.logical_or),
    ":": _numeric(_sequence),
    "%in%": lambda x, choices: pd.Index(np.ravel(_text(x))).isin(np.ravel(_text(choices))),
    **{sign: partial(_compare, getattr(operator, name)) for sign, name in _COMPARISONS.items()},
}
_ELEMENTARY = "log2 log10 log1p exp expm1 sqrt abs sign floor sin cos tan tanh asin acos atan asinh"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _of_one(getattr(np, name)) for name in _ELEMENTARY.split()},
    "log": _log,
    "ceiling": _of_one(np.ceil),
    "round": lambda x, digits=0: np.round(_number(x), int(digits)),
    "plogis": _of_one(special.expit),
    "qlogis": _of_one(special.logit),
    "pmax": _numeric(lambda *columns: reduce(np.maximum, columns)),
    "pmin": _numeric(lambda *columns: reduce(np.minimum, columns)),
    "ifelse": _ifelse,
    "I": lambda x: x,
    "offset": lambda x: x,
    "c": lambda *values: np.concatenate([np.atleast_1d(value) for value in values]),
    "as.character": lambda x: _text(x),
    "as.factor": lambda x: factor(x),
    "interaction": _interaction,
    "cut": _cut,
    "cbind": _bind,
    "Surv": lambda time, event=1.0: _bind(time, event),
}
# These learn something from the fitted rows, which they keep in their first argument.
STATEFUL: dict[str, Callable[..., Any]] = {
    **{name: partial(_statistic, getattr(np, name)) for name in ("mean", "median", "min", "max")},
    "sd": partial(_statistic, partial(np.std, ddof=1)),
    "ave": _ave,
    "scale": _scale,
    "poly": _poly,
    "ns": _spline(splines.ns),
    "bs": _spline(splines.bs),
    "factor": _stateful_factor,
    "ordered": partial(_stateful_factor, ordered=True),
    "C": _with_contrast,
    "relevel": _relevel,
    "dummy": _dummy,
    "as.numeric": _as_numeric,
    "as.integer": lambda state, x: np.trunc(_as_numeric(state, x)),
}


def evaluate(variable: Node, columns: Mapping[str, Values], state: dict[Node, dict]) -> Values:
    """The variable's value in each row. Text becomes a factor, and a comparison is of type bool."""
    if isinstance(variable, Name):
        return columns[variable.name]
    names = Syntax.columns([variable])
    if not names:
        raise ValueError(f"{variable.label!r} in the formula names no column.")
    try:
        with np.errstate(all="ignore"):
            found = value_of(variable, columns, state)
        if np.shape(found)[:1] != (len(columns[names[0]]),) or np.ndim(found) > 2:
            raise ValueError("it must have a value for each row")
        is_text = isinstance(found, np.ndarray) and found.dtype.kind in "OU"
        return factor(found) if is_text else found
    except _NotNumber:
        labels = [repr(name) for name in names if isinstance(columns[name], pd.Categorical)]
        cause: object = f"{labels[0] if labels else 'a text or a factor'} is not a number"
    except (TypeError, ValueError, AttributeError, LookupError, OverflowError) as error:
        cause = error
    raise ValueError(f"Cannot evaluate {variable.label!r}: {str(cause).rstrip('.')}.")


def constant(node: Node, within: str) -> Any:
    """The value of a setting such as ``k=c(5, 8)``, which is part of the term ``within``."""
    if names := Syntax.columns([node]):
        raise ValueError(
            f"In {within!r}, {names[0]} must be a number, or a text within quotes: a formula "
            "cannot see the variables of a program."
        )
    try:
        return value_of(node, {}, {})
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot evaluate {node.label!r} in {within!r}: {error}.") from None


def value_of(node: Node, columns: Mapping[str, Values], state: dict[Node, dict]) -> Any:
    if isinstance(node, Name | Literal):
        return columns[node.name] if isinstance(node, Name) else node.value
    assert isinstance(node, Call)
    function = _function(node.function)
    arguments = [state.setdefault(node, {})] if node.function in STATEFUL else []
    arguments += (value_of(x, columns, state) for x in node.arguments)
    options = {key.replace(".", "_"): value_of(x, columns, state) for key, x in node.options}
    try:
        return function(*arguments, **options)
    except TypeError:
        _check_arguments(node, function, arguments, options)
        raise


def _function(name: str) -> Callable[..., Any]:
    if found := OPERATORS.get(name) or FUNCTIONS.get(name) or STATEFUL.get(name):
        return found
    known = sorted([*FUNCTIONS, *STATEFUL], key=str.lower)
    close = get_close_matches(name, known, n=1, cutoff=0.75)
    hint = f"did you mean {close[0]!r}? Otherwise" if close else "so"
    raise ValueError(
        f"{name!r} is not known, {hint} compute it as a column; "
        f"the functions are {', '.join(known)}"
    )


def _check_arguments(node: Call, function: Any, arguments: list, options: dict) -> None:
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        raise ValueError(f"{node.function}() does not take these arguments ({error})") from None
