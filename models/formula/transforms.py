"""The function that a formula applies to its response, and how to undo it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from .functions import value_of
from .parser import Call, Literal, Node
from .syntax import Syntax

type Step = Callable[[np.ndarray], np.ndarray]

# Past the end of a function's range, its inverse stays at that end.
_INVERSES: dict[str, Step] = {
    "log": np.exp,
    "log2": np.exp2,
    "log10": lambda z: 10.0**z,
    "log1p": np.expm1,
    "exp": lambda z: np.log(z.clip(0)),
    "expm1": lambda z: np.log1p(z.clip(-1)),
    "sqrt": lambda z: z.clip(0) ** 2,
    "qlogis": special.expit,
    "plogis": lambda z: special.logit(z.clip(0, 1)),
    "asin": lambda z: np.sin(z.clip(-np.pi / 2, np.pi / 2)),
    "atan": lambda z: np.tan(z.clip(-np.pi / 2, np.pi / 2)),
    "tanh": lambda z: np.arctanh(z.clip(-1, 1)),
    "asinh": np.sinh,
}
_SUMMARIES = ("mean", "median", "min", "max", "sd")


@dataclass(frozen=True)
class Transform:
    """``written`` is a monotone function of ``original``, as ``log(y + 1)`` is of ``y``."""

    written: str
    original: str
    _steps: tuple[Step, ...]

    @np.errstate(all="ignore")
    def undo(self, values: Any) -> np.ndarray:
        """From the scale of the written response to that of the original."""
        values = np.asarray(values, float)
        for step in self._steps:
            values = step(values)
        return values


def find_transform(response: Node, state: dict[Node, dict]) -> Transform | None:
    """``None`` for a plain column, and for a mere change of units such as ``I(y / 1000)``.

    It undoes as much as it can: of ``log(after / before)``, only the logarithm.
    """
    node, steps, is_linear = response, [], True
    while isinstance(node, Call) and (found := _outermost(node, state)):
        is_linear &= _is_change_of_units(node, found[0])
        node, step = found
        steps.append(step)
    return None if is_linear else Transform(response.label, node.label, tuple(steps))


def _is_change_of_units(node: Call, inner: Node) -> bool:
    if node.function == "/":
        return inner is node.arguments[0] and _is_constant(node.arguments[1])
    return node.function in ("(", "I", "+", "-", "*")


def _is_constant(node: Node) -> bool:
    if isinstance(node, Call):
        return node.function in _SUMMARIES or all(map(_is_constant, node.arguments))
    return not Syntax.columns([node])


def _outermost(node: Call, state: dict[Node, dict]) -> tuple[Node, Step] | None:
    """The argument of a call, and the function that gives it back from the call's value."""
    if _is_odds(node):
        return node.arguments[0], lambda z: 1 - 1 / (1 + z.clip(0))
    varying = [x for x in node.arguments if not _is_constant(x)]
    if len(varying) != 1:
        return None
    (inner,) = varying
    if node.function == "scale":
        centre, unit = (state[node][key] for key in ("center", "scale"))
        return inner, lambda z: z * (1 if unit is None else unit) + (centre or 0)
    others = [x for x in (*node.arguments, *dict(node.options).values()) if x is not inner]
    if not others:
        plain = {"(": np.positive, "I": np.positive, "+": np.positive, "-": np.negative}
        step = (_INVERSES | plain).get(node.function)
    else:
        # A summary such as mean(y) was learnt from the fitted rows, and needs none now.
        blank = dict.fromkeys(Syntax.columns(others), np.zeros(0))
        is_first = inner is node.arguments[0]
        step = _with_constant(node.function, value_of(others[0], blank, state), is_first)
    return None if step is None else (inner, step)


def _with_constant(function: str, c: Any, is_first: bool) -> Step | None:
    """The inverse of ``y ∘ c`` if y ``is_first``, and otherwise of ``c ∘ y``."""
    match function, is_first:
        case "+", _:
            return lambda z: z - c
        case "*", _:
            return lambda z: z / c
        case "-", _:
            return lambda z: z + c if is_first else c - z
        case "/", _:
            return lambda z: z * c if is_first else c / z
        case "^", True:
            return lambda z: z.clip(0) ** (1 / c)
        case "^", False:
            return lambda z: np.log(z.clip(0)) / np.log(c)
        case "log", True:
            return lambda z: c**z
    return None


def _is_odds(node: Call) -> bool:
    """Whether it is ``p / (1 - p)``."""
    match node:
        case Call(function="/", arguments=(p, Call(function="(", arguments=(rest,)))):
            return rest == Call("", "-", (Literal("", 1.0), p))
    return False
