"""How many random points the effects get, and where they lie."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Points:
    """``draws`` of the outer effects, and for each a ``lattice`` for every inner cluster.

    Without a lattice the inner effects are drawn with the outer ones.
    """

    draws: int = 1
    lattice: int = 0

    def arguments(self, dimension: int) -> dict[str, Any]:
        offsets, signs, shape = _lattice(self.lattice, dimension)
        found = {"lattice": offsets, "signs": signs, "shape": shape}
        return found | {"draws": self.draws, "points": self.lattice}


@cache
def _lattice(count: int, dimension: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The offsets (slot, point), the points' signs, and the shape of the quantile function."""
    is_paired = dimension > 1
    size = max(count // (1 + is_paired), 1)
    offsets = np.outer(_generator(size, dimension), np.arange(size)) % size / size
    signs = np.ones(size)
    if is_paired:
        offsets, signs = np.hstack([offsets, offsets]), np.append(signs, -signs)
    tail = 0.45 if is_paired else 0.4 * np.sqrt(size)
    return np.ascontiguousarray(offsets), signs, np.array([tail, 0.85 if is_paired else 0.0])


def _generator(size: int, dimension: int) -> list[int]:
    """The multipliers of a rank-1 lattice, one at a time for the least error (Sloan and Joe)."""
    candidates = np.flatnonzero(np.gcd(np.arange(size // 2 + 1), size) == 1)
    x = np.outer(candidates, np.arange(size)) % size / size
    factors, product, chosen = 1 + 2 * (x * x - x + 1 / 6), np.ones(size), []
    for _ in range(dimension):
        chosen.append(int(np.round(factors @ product, 9).argmin()))
        product = product * factors[chosen[-1]]
    return candidates[chosen].tolist()
