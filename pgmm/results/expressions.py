"""Functions of the estimates, from text such as ``sd_g^2 / (sd_g^2 + sigma^2)``.

The text is parsed, and never run.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pgmm.results.facts import Estimates, Support
from pgmm.results.names import some_of, with_placeholders
from pgmm.results.wald import Wald, t_quantile

_LONGEST = 20_000  # characters
_PROBES = 2000  # points at which a function's range is sought
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_NUMPY = {"exp": np.exp, "log": np.log, "sqrt": np.sqrt, "pow": np.power}

type Apply = Callable[..., Any]  # takes the name of one of those four functions, and its arguments
type Function = Callable[[Mapping[int, Any], Apply], Any]

_FUNCTIONS: dict[str, Callable[[Any, Apply], Any]] = {
    "exp": lambda x, apply: apply("exp", x),
    "log": lambda x, apply: apply("log", x),
    "sqrt": lambda x, apply: apply("sqrt", x),
    "log2": lambda x, apply: apply("log", x) / np.log(2),
    "log10": lambda x, apply: apply("log", x) / np.log(10),
    "plogis": lambda x, apply: 1 / (1 + apply("exp", -x)),
    "qlogis": lambda x, apply: apply("log", x / (1 - x)),
}


@dataclass(frozen=True)
class Expression:
    """A function of some ``rows`` of the estimates' table, whose values lie in ``support``."""

    text: str
    rows: list[int]
    function: Function
    support: Support

    @classmethod
    def of_row(cls, estimates: Estimates, name: str) -> Expression:
        """One of the estimates itself."""
        row = estimates.table.index.get_loc(name)
        return cls(name, [row], lambda values, _: values[row], estimates.support(name))

    @np.errstate(all="ignore")
    def __call__(self, values: Any, apply: Apply = lambda name, *x: _NUMPY[name](*x)) -> Any:
        """From the values of its ``rows``: numbers, arrays, or whatever ``apply`` takes."""
        return self.function(dict(zip(self.rows, values, strict=True)), apply)

    def gradient(self, estimates: Estimates) -> np.ndarray:
        """In all the estimates, by a complex step, which loses no digits."""
        values, found = self._values(estimates), np.zeros(len(estimates.table))
        steps = 1e-20 * np.where(values == 0, 1, np.abs(values))
        with np.errstate(invalid="ignore"):
            found[self.rows] = self(values[:, None] + 1j * np.diag(steps)).imag / steps
        # At a variance of zero, a slope that vanishes says nothing of its error either way.
        return np.where(np.abs(found) < 1e-30, 0, found)

    def wald(self, estimates: Estimates, errors: Wald, prob: float) -> dict[str, float]:
        """By the delta method, on a scale that keeps both ends of the interval in range."""
        estimate = np.float64(self(self._values(estimates)))
        (variance,), (df,) = errors.each(self.gradient(estimates)[None])
        se = np.sqrt(variance) if variance > 0 else np.nan
        lower, upper = self.support.wald(estimate, t_quantile(prob, df) * se)
        return {"estimate": estimate, "se": se, "lower": lower, "upper": upper}

    def _values(self, estimates: Estimates) -> np.ndarray:
        return estimates.table["estimate"].to_numpy()[self.rows]


def read_expression(
    text: str, table: pd.DataFrame, aliases: Mapping[str, str], support: Support | None = None
) -> Expression:
    """``aliases`` are further names, each of which stands for an expression of its own."""
    if not isinstance(text, str) or len(text) > _LONGEST:
        raise ValueError(f"An expression is a text of up to {_LONGEST:,} characters.")
    names, rows = [*table.index, *aliases], set[int]()
    unreadable = ValueError(
        f"Cannot read {text!r}. Write it like 'sd_g^2 / (sd_g^2 + sigma^2)', with + - * / ^, pi "
        f"and the functions {', '.join(_FUNCTIONS)}. The names are {some_of(names)}."
    )

    def parse(text: str) -> Function:
        code = re.sub(r"\s", " ", with_placeholders(text, names)).replace("^", "**")
        return read(ast.parse(code.strip(), mode="eval").body)

    def read(node: ast.expr) -> Function:
        match node:
            case ast.Constant(value=int() | float() as number):
                return _constant(number)
            case ast.Name("pi"):
                return _constant(np.pi)
            case ast.Subscript(ast.Name("_"), ast.Constant(int() as row)) if row < len(names):
                if row >= len(table):
                    return parse(aliases[names[row]])
                rows.add(row)
                return lambda values, _: values[row]
            case ast.Name() | ast.Subscript(ast.Name()):
                name = ast.unparse(node.value if isinstance(node, ast.Subscript) else node)
                raise ValueError(f"{name!r} is not one estimate. The fit has {some_of(names)}.")
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return _joined(
                    ast.Sub() if isinstance(sign, ast.USub) else ast.Add(),
                    _constant(0),
                    read(operand),
                )
            case ast.BinOp(left, sign, right) if type(sign) in (*_OPERATORS, ast.Pow):
                return _joined(sign, read(left), read(right))
            case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
                inner = read(argument)
                return lambda values, apply: _FUNCTIONS[name](inner(values, apply), apply)
        raise unreadable

    try:
        function = parse(text)
    except (SyntaxError, RecursionError, MemoryError, OverflowError):
        raise unreadable from None
    if not rows:
        raise ValueError(f"{text!r} names none of the estimates, {some_of(names)}.")
    found = Expression(text, sorted(rows), function, support or Support())
    return found if support else replace(found, support=_range(found, table))


def _constant(number: float) -> Function:
    value = np.float64(number)
    return lambda *_: value


def _joined(sign: ast.operator, left: Function, right: Function) -> Function:
    if isinstance(sign, ast.Pow):
        return lambda values, apply: apply("pow", left(values, apply), right(values, apply))
    return lambda values, apply: _OPERATORS[type(sign)](left(values, apply), right(values, apply))


def _range(expression: Expression, table: pd.DataFrame) -> Support:
    """The ends that it approaches and never passes, as each estimate goes through its own range.

    An end counts if it is the same for far values of the estimates and for much further ones.
    """
    rng, ends = np.random.default_rng(0), []
    own: Sequence[Support] = [
        Support(*x) for x in table[["floor", "ceiling"]].to_numpy()[expression.rows]
    ]
    for reach in (30, 60):
        values = []
        for support in own:
            free = rng.uniform(-reach, reach, _PROBES)
            signs = rng.choice([-1, 1], _PROBES)
            values.append(signs * np.exp(free) if support.is_line else support.back(free))
        found = expression(values)
        found = found[~np.isnan(found)]
        ends.append([found.min(initial=np.inf), found.max(initial=-np.inf)])
    is_end = np.isclose(ends[0], ends[1], rtol=1e-9, atol=1e-9) & np.isfinite(ends[1])
    floor, ceiling = np.where(is_end, np.round(ends[1], 9) + 0.0, [-np.inf, np.inf])
    return Support(floor, ceiling) if floor < ceiling else Support()
