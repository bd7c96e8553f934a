"""A ladder of rules, and the climb up it until finer ones no longer change the value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Protocol

import numpy as np

from pgmm.kernel.rows.rules import Scheme, hermite_rule, shifted_sinh_rule, sinh_rule

MAX_NODES = 200_000  # for one cluster
STEEP_NODES = 100  # along one axis; more are needed only for a cliff or a heavy tail
_HERMITE = {1: (5, 8, 11, 15, 20, 27), 2: (3, 5, 7, 9, 12, 15, 19, 24, 30)}
_MANY = (3, 4, 5, 6, 7, 9, 11, 13, 16, 19, 23, 28)
# The step and the reach of the rules for skewed and heavy-tailed integrands.
_SINH = (
    (0.36, 25), (0.26, 40), (0.18, 60), (0.12, 100), (0.075, 200),
    (0.045, 500), (0.025, 2e3), (0.012, 1e4), (0.005, 1e5),
)  # fmt: skip


class Ladder(Sequence[np.ndarray]):
    """Rules of rising fineness, each made when it is first needed."""

    def __init__(self, makers: Sequence[Callable[[], np.ndarray]]) -> None:
        self._makers = makers

    def __len__(self) -> int:
        return len(self._makers)

    def __getitem__(self, level):  # type: ignore[no-untyped-def]
        return self._makers[level]()


def _rungs(dimension: int) -> tuple[list[int], list[tuple[float, float]]]:
    """The Hermite rules and the sinh rules that are within the budget."""
    counts = [k for k in _HERMITE.get(dimension, _MANY) if k**dimension <= 2 * MAX_NODES]
    sizes = {(step, reach): 4 * np.arcsinh(reach / 2) / step for step, reach in _SINH}
    return counts, [pair for pair, size in sizes.items() if size**dimension <= MAX_NODES]


@cache
def ladder(dimension: int) -> Ladder:
    """Gauss-Hermite rules, then the finer sinh rules."""
    counts, pairs = _rungs(dimension)
    return Ladder(
        [partial(hermite_rule, k, dimension, prune=True) for k in counts]
        + [partial(sinh_rule, *pair, dimension) for pair in pairs]
    )


def jittered(scheme: Scheme, dimension: int, rng: np.random.Generator) -> Scheme:
    """Sinh rules at least as fine as the scheme's, on a grid that is shifted at random.

    The integral does not depend on the shift, so a node that is picked by its share is a draw from
    the integrand itself, whatever its shape. Without sinh rules, the scheme stays as it is.
    """
    (counts, pairs), shift = _rungs(dimension), rng.random(dimension) - 0.5
    if not pairs:
        return scheme
    rules = Ladder([cache(partial(shifted_sinh_rule, *pair, shift)) for pair in pairs])
    return Scheme(rules, np.maximum(scheme.levels - len(counts), min(1, len(pairs) - 1)))


def allowance(tol: float, clusters: int) -> float:
    """The error allowed in the total."""
    return tol * max(1, clusters / 1000)


@dataclass(frozen=True)
class Climb:
    """Each pack's lowest good level; each cluster's value there and by the finest rule tried.

    ``error`` is how far the finest values still moved, in the packs for which no level was good.
    """

    levels: np.ndarray
    values: np.ndarray
    finest: np.ndarray
    error: np.ndarray

    @property
    def gap(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(self.finest - self.values)


class Packed(Protocol):
    """Clusters in packs that share a rule, as `Packs` has them."""

    count: int
    pack_of: np.ndarray
    constants: np.ndarray


def climb(
    evaluate: Callable[[Scheme], np.ndarray],
    rules: Sequence[np.ndarray],
    packs: Packed,
    budget: float,
    lowest: np.ndarray,
) -> Climb:
    """Find, from the level ``lowest`` up, a rule for each pack so that all errors fit ``budget``.

    A rule is good when the next two both agree with it. One alone could agree by chance, since the
    error of a rule need not fall steadily as it grows. ``evaluate`` gives each cluster's value.
    """
    top, owner = len(rules) - 1, packs.pack_of
    levels = np.minimum(lowest, top - 2)
    values, middle, finest = (evaluate(Scheme(rules, levels + k)) for k in range(3))
    # Each cluster's share of the budget, and no less than the rounding error of its terms.
    size = np.abs(packs.constants) + np.abs(np.nan_to_num(finest - packs.constants, neginf=0))
    allowed = np.bincount(owner, budget / packs.count + 2e-15 * size)
    error = np.zeros(packs.count)
    forced = lowest > levels  # a rule is needed that is too near the top to be checked
    while True:
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.maximum(abs(values - middle), abs(values - finest)), posinf=1e9)
            last_gaps = np.nan_to_num(abs(middle - finest), posinf=1e9)
        # A change of rules costs the search a pass, so those chosen before get some room.
        slack = 2 if lowest.any() and gaps.sum() <= budget else 1
        poor = ((np.bincount(owner, gaps) > slack * allowed) | forced) & (levels < top - 1)
        at_top = poor & (levels == top - 2)
        if at_top.any():
            error = np.where(at_top[owner], last_gaps, error)
            values = np.where(at_top[owner], finest, values)
            levels = np.where(at_top, top, levels)
        rising = poor & ~at_top
        if not rising.any():
            return Climb(levels, values, finest, error)
        levels = levels + rising
        following = evaluate(Scheme(rules, np.where(rising, levels + 2, -1)))
        values, middle, finest = np.where(
            rising[owner], [middle, finest, following], [values, middle, finest]
        )
