"""Rules as the sweep reads them, and the choice of one for each pack."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.quadrature import hermite

_KEPT = 64  # rules of each kind, which is more than the ladders of all dimensions hold
_WIDENING = 0.018  # for each node along an axis; about the best for binary and count responses


def tensor_rule(
    points: np.ndarray, log_weights: np.ndarray, signs: Any, dimension: int
) -> np.ndarray:
    """The product rule, a node to a row: its point, its log weight and its sign."""
    at = np.indices([len(points)] * dimension).reshape(dimension, -1).T
    signs = np.broadcast_to(signs, points.shape)
    return np.column_stack([points[at], log_weights[at].sum(axis=1), signs[at].prod(axis=1)])


@lru_cache(_KEPT)
def hermite_rule(nodes: int, dimension: int, prune: bool = False) -> np.ndarray:
    """Gauss-Hermite for a plain integral. Pruning drops the corners, where the weights vanish.

    From three dimensions on, the corners hold a little of a wide tail, which every finer rule would
    miss alike. So a fine rule is widened, by too little to spoil it for a normal.
    """
    rule = hermite(nodes)
    # The weights contain the N(0, 1) density, so it is divided out again.
    table = tensor_rule(
        rule.points, rule.log_weights + rule.points**2 / 2 + HALF_LOG_2PI, 1, dimension
    )
    if prune:
        table = table[(table[:, :dimension] ** 2).sum(axis=1) <= max(rule.points[-1] ** 2 + 1, 48)]
    if prune and dimension > 2:
        width = np.clip(1 + _WIDENING * (nodes - 7), 1, 1.25)
        table[:, :dimension] *= width
        table[:, dimension] += dimension * np.log(width)
    return table


@lru_cache(_KEPT)
def sinh_rule(step: float, reach: float, dimension: int) -> np.ndarray:
    """The trapezoid rule in ``t`` for ``z = 2 sinh(t / 2)``, out to ``reach``.

    It converges geometrically for any smooth integrand, however skewed or heavy-tailed, and more
    nodes refine its centre, where Hermite's would mostly go to the tails.
    """
    return shifted_sinh_rule(step, reach, np.zeros(dimension))


def shifted_sinh_rule(step: float, reach: float, shift: np.ndarray) -> np.ndarray:
    """`sinh_rule` with each axis moved by a part of a step, which leaves it just as good."""
    half, dimension = int(np.ceil(2 * np.arcsinh(reach / 2) / step)), len(shift)
    t = step * (np.indices([2 * half + 1] * dimension).reshape(dimension, -1).T - half + shift)
    points, log_weights = 2 * np.sinh(t / 2), np.log(step * np.cosh(t / 2)).sum(axis=1)
    inside = np.linalg.norm(points, axis=1) <= 2.001 * np.sinh(step * half / 2)
    return np.column_stack([points, log_weights, np.ones(len(t))])[inside]


@lru_cache(_KEPT)
def expectation_rule(nodes: int, used: int, dimension: int) -> np.ndarray:
    """Gauss-Hermite for a normal expectation over the first ``used`` coordinates."""
    rule = hermite(nodes)
    table = tensor_rule(rule.points, rule.log_weights, 1, used)
    table = table[table[:, used] > -45]
    rest = np.zeros((len(table), dimension - used + 1))
    return np.column_stack([table[:, :used], rest, np.exp(table[:, used])])


class Scheme:
    """A rule for each pack: ``rules[levels[pack]]``. A level of -1 leaves the pack out."""

    def __init__(self, rules: Sequence[np.ndarray], levels: np.ndarray) -> None:
        self.rules, self.levels = rules, levels
        used = np.flatnonzero(np.bincount(levels + 1)[1:]).tolist()
        spans = np.zeros((len(rules) + 1, 2), np.int64)
        spans[used, 1] = [len(rules[level]) for level in used]
        spans[:, 0] = np.cumsum(spans[:, 1]) - spans[:, 1]
        table = np.ascontiguousarray(np.vstack([rules[level] for level in used]))
        self.counts = spans[levels, 1]
        self.most, self.mean = int(self.counts.max()), float(self.counts.mean())
        self.arguments: dict[str, Any] = {
            "rules": table,
            "spans": spans[levels],
            "most nodes": self.most,
        }

    @classmethod
    def uniform(cls, rule: np.ndarray, packs: int) -> Scheme:
        return cls([rule], np.zeros(packs, int))
