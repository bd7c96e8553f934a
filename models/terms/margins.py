"""From the settings of ``s``, ``te`` or ``ti`` to a basis for each margin, with mgcv's defaults."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..formula.syntax import TermCall
from . import splines
from .contract import settings_of
from .splines import Basis
from .thin_plate import monomials, thin_plate

BASES = ("tp", "cr", "cc", "ps", "re", "fs")
MOST_FUNCTIONS = 1000  # of one call, with all the levels of its by=
MOST_VARIABLES = 5
_BEYOND_POLYNOMIALS = {1: 8, 2: 27}  # a thin plate's default size; 100 in more variables


@dataclass(frozen=True)
class Margin:
    """A basis that is asked for, of the variables at these ``positions`` of a call."""

    positions: list[int]
    bs: str
    k: int
    order: int
    degree: int = 3  # of a P-spline
    knots: np.ndarray | None = None

    @property
    def least(self) -> int:
        """The smallest ``k`` that leaves a function to penalise."""
        if self.bs == "tp":
            return len(monomials(len(self.positions), self.order)) + 1
        return {"cr": 3, "cc": 4, "ps": max(self.degree, self.order) + 1}[self.bs]

    def basis(self, distinct: np.ndarray) -> Basis:
        """From the sorted distinct points, (point, variable)."""
        if self.bs == "tp":
            return thin_plate(distinct, self.k, self.order)
        x = distinct[:, 0] if self.knots is None else np.union1d(distinct, self.knots)
        if self.bs == "ps":
            return splines.p_spline(x[0], x[-1], self.k, self.degree, self.order)
        if self.knots is not None and len(self.knots) == self.k:
            knots = self.knots
        else:
            knots = np.interp(np.linspace(0, len(x) - 1, self.k), np.arange(len(x)), x)
        return splines.cyclic(knots) if self.bs == "cc" else splines.cubic(knots)


def margins_of(call: TermCall) -> list[Margin]:
    """One for ``s``, and one for each variable of a tensor product."""
    count = len(call.variables)
    if not 0 < count <= MOST_VARIABLES or len(set(call.variables)) < count:
        raise ValueError(f"{call.label!r} needs from 1 to {MOST_VARIABLES} different variables.")
    if call.function == "s":
        settings = settings_of(call, ("k", "bs", "m", "knots"))
        bs = _each(call, "bs", settings.pop("bs", "tp"), 1)[0]
        return [_margin(call, list(range(count)), "tp" if bs == "fs" else bs, **settings)]
    settings = {"bs": "cr", "k": 5} | settings_of(call, ("k", "bs", "m"))
    each = {key: _each(call, key, value, count) for key, value in settings.items()}
    return [_margin(call, [i], **{key: x[i] for key, x in each.items()}) for i in range(count)]


def distinct_points(call: TermCall, margin: Margin, points: np.ndarray) -> np.ndarray:
    """Those of a margin's variables, which must be enough for its basis."""
    own = points[:, margin.positions]
    distinct = np.unique(own)[:, None] if own.shape[1] == 1 else np.unique(own, axis=0)
    names = " and ".join(repr(call.variables[i].label) for i in margin.positions)
    if len(distinct) < margin.k:
        enough = len(distinct) >= margin.least
        advice = (
            f"Write k={len(distinct)} or less" if enough else "Use an ordinary term or a factor"
        )
        raise ValueError(
            f"{call.label!r} has k={margin.k} basis functions, but the data have only "
            f"{len(distinct)} distinct values of {names}. {advice}."
        )
    spread = (distinct - distinct.mean(axis=0)) / np.ptp(distinct, axis=0).clip(1e-300)
    if own.shape[1] > 1 and np.linalg.matrix_rank(spread, 1e-8) < own.shape[1]:
        raise ValueError(f"In {call.label!r}, {names} lie on a line or a plane. Leave one out.")
    if margin.knots is not None and margin.bs != "cr":
        low, high = margin.knots[[0, -1]]
        if distinct[0, 0] < low or distinct[-1, 0] > high:
            raise ValueError(
                f"The knots of {call.label!r} must span the values of {names}, which run from "
                f"{distinct[0, 0]:g} to {distinct[-1, 0]:g}."
            )
    return distinct


def _margin(
    call: TermCall, positions: list[int], bs: Any, k: Any = None, m: Any = None, knots: Any = None
) -> Margin:
    if bs not in BASES[:4]:
        choices = BASES if call.function == "s" else BASES[:4]
        raise ValueError(f"In {call.label!r}, bs must be one of {', '.join(map(repr, choices))}.")
    count, degree = len(positions), 3
    if count > 1 and bs != "tp":
        raise ValueError(f"In {call.label!r}, bs={bs!r} is for one variable. Use te() or bs='tp'.")
    if bs == "tp":
        order = (count + 1) // 2 + 1 if m is None else _whole(call, "m", m, count // 2 + 1, 4)
        default = len(monomials(count, order)) + _BEYOND_POLYNOMIALS.get(count, 100)
    elif bs == "ps":
        first, second = _each(call, "m", 2 if m is None else m, 2)
        degree, order = _whole(call, "m", first, 0, 4) + 1, _whole(call, "m", second, 1, 4)
        default = 10
    elif m is None or np.all(m == 2):
        order, default = {"cr": 2, "cc": 1}[bs], 10
    else:
        raise ValueError(f"In {call.label!r}, m= is for bs='tp' or 'ps'.")
    if knots is not None:
        knots = _knots(call, bs, knots)
        default = default if len(knots) == 2 else len(knots)
    least = Margin(positions, bs, default, order, degree).least
    size = default if k is None else _whole(call, "k", k, least, MOST_FUNCTIONS)
    if knots is not None and (len(knots) not in (2, size) or size < least):
        raise ValueError(
            f"{call.label!r} needs its two ends as knots, or k of them, {least} or more."
        )
    return Margin(positions, bs, size, order, degree, knots)


def _knots(call: TermCall, bs: str, given: Any) -> np.ndarray:
    knots = np.unique(given)
    if knots.dtype.kind != "f" or len(knots) < max(2, np.size(given)) or np.isinf(knots).any():
        raise ValueError(f"The knots of {call.label!r} must be different numbers, as in c(0, 12).")
    if bs == "tp" or (bs == "ps" and len(knots) > 2):
        raise ValueError(
            f"In {call.label!r}, knots= is for bs='cr' or 'cc', or for the two ends of bs='ps'."
        )
    return knots


def _each(call: TermCall, key: str, value: Any, count: int) -> list:
    """A setting for each of ``count`` margins, from one value or from as many."""
    if np.size(value) not in (1, count):
        many = f" or {count}" if count > 1 else ""
        raise ValueError(f"In {call.label!r}, {key}= needs one value{many}.")
    return np.resize(value, count).tolist()


def _whole(call: TermCall, key: str, value: Any, least: int, most: int) -> int:
    if np.size(value) != 1 or np.ravel(value)[0] not in range(least, most + 1):
        raise ValueError(f"In {call.label!r}, {key} must be a whole number from {least} to {most}.")
    return int(np.ravel(value)[0])
