"""Any classical rule for a finite range, laid over each cluster's integrand."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from pgmm.integrators.base import Integral, Integrator
from pgmm.integrators.clusters.framed import OnNodes
from pgmm.integrators.design import check_rule
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.rows.kernel import scale_order
from pgmm.kernel.rows.rules import tensor_rule
from pgmm.kernel.sparse.triplets import Triplets
from pgmm.quadrature import Rule
from pgmm.structure.structure import Structure

FALL = 23.0  # in the log integrand, at the ends of the range; it leaves out about 1e-11
_SETTLED = 1e-3  # a relative change in the ranges that is not worth a new search


@dataclass(frozen=True, repr=False)
class Quadrature(Integrator):
    """A rule of `pgmm.quadrature`, between the points where the integrand has died away.

    Examples
    --------
    >>> from pgmm.quadrature import simpson
    >>> Quadrature(simpson(16))
    Quadrature(rule=simpson(16))
    """

    rule: Rule

    def __post_init__(self) -> None:
        if not isinstance(self.rule, Rule) or not self.rule.is_plain:
            raise ValueError(
                f"Quadrature needs a rule for a finite range with no weight function, such as "
                f"simpson(16) or legendre(20), not {self.rule!r}. For Hermite's, use GHQ()."
            )

    def check(self, structure: Structure) -> None:
        check_rule(self, structure, self.rule.nodes)

    def bind(self, structure: Structure) -> Integral:
        self.check(structure)
        return Windowed(structure, self.rule)


class Windowed(OnNodes):
    """A rule laid over ranges that are held in units of each frame, and so move with it.

    ``reach`` is (side, cluster, axis): how far down and up each range goes. By default, as far as
    a Gaussian needs.
    """

    def __init__(self, structure: Structure, rule: Rule, reach: np.ndarray | None = None) -> None:
        d = structure.clusters.dimension
        super().__init__(structure, tensor_rule(rule.points, rule.log_weights, rule.signs, d))
        count, size = self.packs.count, self.kernel.form.frame
        reach = np.full((2, count, d), np.sqrt(2 * FALL)) if reach is None else reach
        self.rule, self.reach = rule, reach
        shift, stretch = (reach[1] - reach[0]) / 2, (reach[1] + reach[0]) / 2
        window = np.tile(np.eye(size), (count, 1, 1))
        for at, (i, j) in enumerate(zip(*scale_order(d), strict=True), start=d):
            window[:, i, at], window[:, at, at] = shift[:, j], stretch[:, j]
        lanes = self.packs.spread(window.reshape(count, -1))
        maps = lanes.reshape(len(lanes), size, size, LANES)
        pack, row, column, lane = entries = np.nonzero(maps)
        rows, columns = ((pack * size + k) * LANES + lane for k in (row, column))
        self.window = Triplets(maps[entries], rows, columns, len(maps) * size * LANES)

    def refined(self, theta: np.ndarray) -> Self:
        reach = self.needed_reach(theta)
        has_moved = np.abs(reach / self.reach - 1).max() > _SETTLED
        return type(self)(self.structure, self.rule, reach) if has_moved else self

    def needed_reach(self, theta: np.ndarray) -> np.ndarray:
        """Where each integrand has fallen by `FALL`, by bisection on the log scale."""
        inputs = self.structure.inputs(theta[None])
        centres, scales = self.kernel.unpack(self.frames(inputs))
        floor = self.kernel.density(inputs, centres) - FALL
        # (side and axis, cluster, d)
        steps = np.concatenate([-scales[0].transpose(2, 0, 1), scales[0].transpose(2, 0, 1)])
        low, high = np.full((2, *steps.shape[:2]), np.log([[[1e-2]], [[1e6]]]))
        for _ in range(36):
            middle = (low + high) / 2
            inside = (
                self.kernel.density(inputs, centres + np.exp(middle)[..., None] * steps) > floor
            )
            low, high = np.where(inside, middle, low), np.where(inside, high, middle)
        return np.exp(high).reshape(2, -1, self.packs.count).transpose(0, 2, 1)
