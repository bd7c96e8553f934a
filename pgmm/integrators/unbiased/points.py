"""How many random points the effects get, and where they lie."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

_NORMAL_REACH = 3.0
_WIDEST_GAP = 1.5  # between the points of a lattice, in sds, at which a mode is still well measured


@dataclass(frozen=True)
class Points:
    """``draws`` of the outer effects, and for each a ``lattice`` for every inner cluster.

    Without a lattice the inner effects are drawn with the outer ones. One that ``is_wide`` has
    longer tails, for clusters whose density has a shoulder or a second mode.
    """

    draws: int = 1
    lattice: int = 0
    is_wide: bool = False

    def arguments(self, dimension: int) -> dict[str, Any]:
        offsets, signs, shape = _lattice(self.lattice, dimension, self.is_wide)
        found = {"lattice": offsets, "signs": signs, "shape": shape}
        return found | {"draws": self.draws, "points": self.lattice}

    def reach(self, dimension: int) -> float:
        """The sds from the centre within which the points would find a second mode."""
        if self.draws > 1 or dimension > 1:
            return _NORMAL_REACH
        tail = _lattice(self.lattice, dimension, self.is_wide)[2][0]
        return max(_NORMAL_REACH, tail * np.log(_WIDEST_GAP * self.lattice / tail))

    def forecast(self, tried: Mapping[Points, float]) -> float:
        """A hopeful variance, from those of fewer points.

        Draws lower it by their number, and a lattice for one effect by far more.
        """
        fewer = (p for p in tried if p.lattice == self.lattice and p.draws < self.draws)
        return max((tried[p] * p.draws / self.draws / 2 for p in fewer), default=0.0)


def choices(dimension: int, has_outer: bool, is_wide: bool = False) -> list[Points]:
    """For inner clusters of this ``dimension``, which is zero if there are none."""
    pairs = (2, 4, 8, 16, 32, 64)
    if not dimension:
        return [Points(draws) for draws in pairs]
    if is_wide and dimension > 1:
        outer = pairs[:3] if has_outer else (1,)
        return [Points(draws, 2**n, True) for draws in outer for n in range(5, 10)]
    if has_outer:
        sizes = (0, 8, 16) if dimension == 1 else (0, 8, 32)
        return [Points(draws, size) for draws in pairs[:5] for size in sizes]
    if dimension == 1:  # Normal points would cost as much, and their weights have no bound.
        return [Points(1, size) for size in (6, 7, 8, 10, 12, 16, 24, 32, 64, 128, 256, 512)]
    return [Points(4), Points(8), *(Points(1, 2**n) for n in range(3, 10))]


@cache
def _lattice(
    count: int, dimension: int, is_wide: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The offsets (slot, point), the points' signs, and the shape of the quantile function."""
    is_paired = dimension > 1
    size = max(count // (1 + is_paired), 1)
    offsets = np.outer(_generator(size, dimension), np.arange(size)) % size / size
    signs = np.ones(size)
    if is_paired:
        offsets, signs = np.hstack([offsets, offsets]), np.append(signs, -signs)
        wider = 2 * is_wide / dimension
        shape = 0.45 * (1 + wider), 0.85 * (1 - wider)
    else:
        shape = 0.4 * np.sqrt(size), 0.0
    return np.ascontiguousarray(offsets), signs, np.array(shape)


def _generator(size: int, dimension: int) -> list[int]:
    """The multipliers of a rank-1 lattice, one at a time for the least error (Sloan and Joe)."""
    candidates = np.flatnonzero(np.gcd(np.arange(size // 2 + 1), size) == 1)
    x = np.outer(candidates, np.arange(size)) % size / size
    factors, product, chosen = 1 + 2 * (x * x - x + 1 / 6), np.ones(size), []
    for _ in range(dimension):
        chosen.append(int(np.round(factors @ product, 9).argmin()))
        product = product * factors[chosen[-1]]
    return candidates[chosen].tolist()
