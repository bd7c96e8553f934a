"""The range of each parameter, and of each Deterministic of the parameters."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from pgmm.algebra.expression import Expr
from pgmm.structure.tracing.arrays import Rows, Traced, evaluate, objects

# Unconstrained values that are zero, moderate, or so far out that a transform has reached its end.
_MAGNITUDES = (0, 0, 1, -1, 40, -40, 1e9, -1e9)
_POINTS = 500


def supports(x: Traced, parameters: int) -> tuple[np.ndarray, np.ndarray]:
    """The floor and the ceiling of each flat element of a traced array of the parameters.

    Interval arithmetic is too coarse for a correlation, so the array is evaluated at extreme
    points. No two of those are alike, so a value at which several arrive is an end of the range.
    """
    if isinstance(x, Rows):  # which holds data, and so is not remembered
        return _ends(x, parameters)
    floors, ceilings = _ends_of_expressions(tuple(x.flat), parameters)
    return floors.copy(), ceilings.copy()


@lru_cache(256)
def _ends_of_expressions(x: tuple[Expr, ...], parameters: int) -> tuple[np.ndarray, np.ndarray]:
    return _ends(objects(x, [-1]), parameters)


def _ends(x: Traced, parameters: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    points = rng.choice(_MAGNITUDES, (_POINTS, parameters))
    values = evaluate(x, points * rng.uniform(1, 2, points.shape)).reshape(_POINTS, -1)
    return -_ceiling(-values) + 0.0, _ceiling(values) + 0.0


@np.errstate(invalid="ignore")
def _ceiling(values: np.ndarray) -> np.ndarray:
    second, first = np.sort(np.where(np.isnan(values), -np.inf, values), axis=0)[-2:]
    is_end = first - second <= 1e-8
    rounded = np.round(first, 7)  # an algebraic transform approaches its end slowly
    return np.where(is_end, np.where(np.abs(first - rounded) < 1e-8, rounded, first), np.inf)
