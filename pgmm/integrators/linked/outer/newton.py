"""Newton's method for the mode of the outer effects."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.integrators.linked.factors.dense import Factor
from pgmm.integrators.linked.factors.elimination import Factorise
from pgmm.integrators.linked.offsets.linear_map import LinearMap
from pgmm.integrators.linked.outer.density import OuterDensity, Point
from pgmm.kernel.rows.mode import MAX_ITERATIONS, NEAR
from pgmm.kernel.sparse.block_search import CUTS, FIRST_RADIUS, NOISE, STALLED, aside


@dataclass(frozen=True, eq=False)
class Mode:
    point: Point
    factor: Factor

    def laplace_scores(self, density: OuterDensity) -> np.ndarray:
        """The gradient of Laplace's value: (cluster, input)."""
        point, factor = self.point, self.factor
        through, _ = density.through_mode(point, factor, factor.inverse(point.curvature.links))
        return density.scores(point, density.first_order(point) + through)


@np.errstate(all="ignore")
def find_mode(
    density: OuterDensity,
    factorise: Factorise,
    map: LinearMap,
    start: np.ndarray,
    frames: np.ndarray | None,
    tolerance: float,
) -> Mode | None:
    """The mode to within the Newton decrement ``tolerance``, if there is one.

    The search is from the outer effects ``start``, and from the inner clusters' ``frames``.
    """
    pattern = density.layout.pattern
    here, near = density.at(map, start, frames), 0
    radius = np.full(pattern.blocks, FIRST_RADIUS)
    for _ in range(MAX_ITERATIONS):
        if not here.is_finite or (found := _newton_step(here, factorise)) is None:
            return None
        step, factor = found
        decrements = pattern.by_block(step * here.slope)
        near = near + 1 if decrements.max() < NEAR else 0
        if factor is not None and (decrements.max() < tolerance or near > STALLED):
            return Mode(here, factor)
        if near > 3 * STALLED:
            return None
        is_saddle = near > 0 and factor is None
        if is_saddle:
            step = step + aside(len(step))
        # The blocks are independent, so each has its own length of step.
        longest = np.zeros(pattern.blocks)
        np.maximum.at(longest, pattern.block, np.abs(step))
        lengths = np.minimum(1, radius / longest)
        floor = here.values - 1e-14 * np.abs(here.values) - NEAR * (decrements < NEAR) - is_saddle
        for _ in range(CUTS):
            effects = here.effects + lengths[pattern.block] * step
            there = density.at(map, effects, here.placed.frames)
            is_flatter = np.abs(pattern.by_block(step * there.slope)) < decrements / 2
            fell = ~(there.values >= floor - NOISE * is_flatter)
            if not fell.any():
                break
            lengths[fell] /= 4
        else:
            return None
        here, radius = there, np.maximum(radius, 2 * lengths * longest)
    return None


def _newton_step(here: Point, factorise: Factorise) -> tuple[np.ndarray, Factor | None] | None:
    """The step and the factor. Without one, the diagonal is raised until there is a step."""
    for damping in (0, *1e-3 * 4.0 ** np.arange(40)):
        try:
            factor = factorise(here.curvature.damped(damping) if damping else here.curvature)
            return factor.solve(here.slope[:, None])[:, 0], None if damping else factor
        except LinAlgError:
            continue
    return None
