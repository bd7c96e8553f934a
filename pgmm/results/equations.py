"""Linear hypotheses, from a matrix or from equations in the coefficients' names."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pgmm.results.names import some_of, spellings, with_placeholders

_LONGEST = 20_000  # characters in one text of equations


class Hypothesis(NamedTuple):
    """``matrix @ coefficients = values``."""

    matrix: np.ndarray
    values: np.ndarray


def read_hypothesis(given: Any, names: Sequence[str]) -> Hypothesis:
    """From equations, a DataFrame with names as its columns, or a matrix with a column for each."""
    is_text = isinstance(given, list | tuple) and given and all(isinstance(x, str) for x in given)
    if isinstance(given, str) or is_text:
        texts = [given] if isinstance(given, str) else given
        rows = np.array([row for text in texts for row in _equations(text, names)], ndmin=2)
        hypothesis = Hypothesis(rows[:, :-1], -rows[:, -1:].ravel())
    else:
        matrix = _matrix(given, names)
        hypothesis = Hypothesis(matrix, np.zeros(len(matrix)))
    matrix, values = hypothesis
    if not (np.isfinite(matrix).all() and np.isfinite(values).all()):
        raise ValueError("A hypothesis must hold finite numbers.")
    if not matrix.size or not matrix.any(axis=1).all():
        raise ValueError("Each equation of a hypothesis must involve a coefficient.")
    lengths = np.linalg.norm(matrix, axis=1)
    solved = matrix @ np.linalg.lstsq(matrix / lengths[:, None], values / lengths)[0]
    if not np.allclose(solved, values, atol=1e-8 * np.abs(values).max()):
        raise ValueError("The equations of the hypothesis contradict each other.")
    return hypothesis


def _matrix(given: Any, names: Sequence[str]) -> np.ndarray:
    if isinstance(given, dict | pd.Series):
        given = pd.DataFrame([given])
    if isinstance(given, pd.DataFrame):
        known, matrix = spellings(names), np.zeros((len(given), len(names)))
        for name, column in given.items():
            if name not in known:
                raise _unknown(str(name), names)
            matrix[:, known[str(name)]] += column.to_numpy(float)
        return matrix
    try:
        matrix = np.array(given, float, ndmin=2)
    except (TypeError, ValueError):
        raise ValueError(f"A hypothesis is a matrix or equations, not {given!r}.") from None
    if matrix.shape[1:] != (len(names),):
        raise ValueError(
            f"The hypothesis has the shape {matrix.shape}, and needs a column for each of the "
            f"{len(names)} coefficients: {some_of(names)}."
        )
    return matrix


def _equations(text: str, names: Sequence[str]) -> Iterator[np.ndarray]:
    """Each equation as the weights of the coefficients and then a constant, which sum to zero."""
    if len(text) > _LONGEST:
        raise ValueError(
            f"A hypothesis of over {_LONGEST:,} characters is better given as a matrix."
        )
    code = with_placeholders(text, names)
    for equation in filter(str.strip, re.split(r"[,;\n]", code)):
        sides = [_side(side, text, names) for side in re.split("==?", equation)]
        yield from sides if len(sides) == 1 else (left - right for left, right in pairwise(sides))


def _side(code: str, text: str, names: Sequence[str]) -> np.ndarray:
    unreadable = ValueError(
        f"{text!r} is not a linear equation in the coefficients, such as 'a - 2 * b = 1'. They are "
        f"{some_of(names)}."
    )

    def unit(place: int, weight: float = 1.0) -> np.ndarray:
        return np.where(np.arange(len(names) + 1) == place, weight, 0.0)

    def read(node: ast.expr) -> np.ndarray:
        match node:
            case ast.Constant(value=int() | float() as number):
                return unit(len(names), number)
            case ast.Subscript(ast.Name("_"), ast.Constant(int() as place)) if place < len(names):
                return unit(place)
            case ast.Name() | ast.Subscript(ast.Name(), ast.Name() | ast.Constant()):
                raise _unknown(ast.unparse(node), names)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return -read(operand) if isinstance(sign, ast.USub) else read(operand)
            case ast.BinOp(left, operator, right):
                return combine(operator, read(left), read(right))
        raise unreadable

    def combine(operator: ast.operator, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        match operator:
            case ast.Add():
                return left + right
            case ast.Sub():
                return left - right
            case ast.Mult() if not left[:-1].any():
                return left[-1] * right
            case ast.Mult() if not right[:-1].any():
                return left * right[-1]
            case ast.Div() if right[-1] and not right[:-1].any():
                return left / right[-1]
        raise unreadable

    try:
        return read(ast.parse(code.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, OverflowError):
        raise unreadable from None


def _unknown(name: str, names: Sequence[str]) -> ValueError:
    return ValueError(f"{name!r} is not a coefficient. The fit has {some_of(names)}.")
