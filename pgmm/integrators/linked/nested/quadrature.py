"""Adaptive quadrature for two nested levels (Rabe-Hesketh, Skrondal and Pickles, 2005).

At each node of an outer cluster's rule, its inner clusters are independent and are integrated
in frames of their own. So the cost is the rows times the nodes of both rules.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.integrators.base import Expansion, Integral
from pgmm.integrators.clusters.framed import NEGLIGIBLE_FRAME_RATE, frame_rates
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.graph import inputs_graph
from pgmm.integrators.linked.factors.sparse import Ordered
from pgmm.integrators.linked.nested.levels import Levels, Outer
from pgmm.integrators.linked.outer.outer_laplace import repeats, unknown_distribution
from pgmm.integrators.linked.pattern import MAX_INNER, Selected
from pgmm.integrators.linked.routine_graph import Points, compiled_graph
from pgmm.integrators.linked.sparse_laplace import SparseLaplace
from pgmm.integrators.metropolis import chain_ends
from pgmm.kernel.rows.kernel import TIGHT
from pgmm.kernel.rows.rules import hermite_rule
from pgmm.structure.structure import Structure

_DEAD = 1e-30  # a node's share below which its derivatives, which may overflow, are not asked for
_PROPOSALS = 1 << 21  # proposals times inner clusters that are weighed at once
_KEPT = 1 << 21  # numbers in the inner frames that are kept for the next pass


def is_nested(structure: Structure) -> bool:
    """Whether nested quadrature applies."""
    nesting = structure.nesting
    return nesting is not None and nesting.outer.dimension + nesting.inner.dimension <= MAX_INNER


@dataclass(frozen=True)
class Sum:
    """An outer rule's points (node, cluster, slot), their shares and the clusters' values."""

    z: np.ndarray
    shares: np.ndarray
    values: np.ndarray


class Nested(Integral):
    """One ``rule`` for the outer clusters, and a ``scheme`` for the inner ones.

    A node ``x`` lies at ``z = shift + stretch * x`` in the outer frame.
    """

    engine = "nested quadrature"
    tolerance = TIGHT

    def __init__(self, structure: Structure, nodes: int) -> None:
        super().__init__(structure)
        self.levels, self.laplace = structure.derived(Levels), SparseLaplace(structure)
        self.kernel, self.packs = self.levels.kernel, self.levels.kernel.packs
        shape = self.levels.outer.shape
        self.shift, self.stretch = np.zeros(shape), np.ones(shape)
        self.rule = hermite_rule(nodes, shape[1])
        self.scheme = self.kernel.hermite(nodes)
        self._outer: Outer | None = None
        self._kept: tuple[Outer, np.ndarray, list] | None = None

    def outer(self, theta: np.ndarray, keep: bool = True) -> Outer | None:
        if (solved := self.laplace.modes.solve(theta, keep)) is None:
            return None
        outer, mode = self._outer, solved.mode
        if not (outer and outer.mode is mode.point):
            outer = self._outer = self.levels.frame(mode.point, mode.factor)
        return outer

    def runs(self, outer: Outer, z: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """`Levels.runs`. A few are kept, since the next pass is often at the same points."""
        if (kept := self._kept) and kept[0] is outer and np.array_equal(kept[1], z):
            return iter(kept[2])
        runs = self.levels.runs(outer, z, self.tolerance)
        if len(z) * self.packs.count * self.kernel.form.frame > _KEPT:
            return runs
        kept = self._kept = outer, z, list(runs)
        return iter(kept[2])

    def log_densities(self, outer: Outer, z: np.ndarray) -> np.ndarray:
        """log p(y, z), with the inner effects integrated out: (point, cluster)."""
        parts = []
        for at, given, frames in self.runs(outer, z):
            (values,) = self.kernel.integrate(outer.inputs, frames, self.scheme, given=given)
            parts.append(self.levels.log_densities(outer, z[at], values))
        return np.concatenate(parts)

    def outer_sum(self, outer: Outer, rule: np.ndarray) -> Sum:
        """The search, the check of the rules and the report all ask for the same sums."""
        inner = self.scheme.arguments["rules"], self.scheme.arguments["spans"]
        key = tuple(x.tobytes() for x in (rule, self.shift, self.stretch, *inner))
        if key not in outer.sums:
            outer.sums[key] = self._summed(outer, rule)
        return outer.sums[key]

    def _summed(self, outer: Outer, rule: np.ndarray) -> Sum:
        z = self.shift + self.stretch * rule[:, None, :-2]
        terms = self.log_densities(outer, z) + rule[:, -2:-1] + np.log(self.stretch).sum(axis=1)
        top = np.nan_to_num(terms.max(axis=0), neginf=0)
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = np.exp(terms - top)
            total = shares.sum(axis=0)
            values, shares = top + np.log(total), shares / total
        live = shares > _DEAD
        heaviest = z[shares.argmax(axis=0), np.arange(len(top))]
        used = live.any(axis=1) | ~live.any()
        return Sum(np.where(live[..., None], z, heaviest)[used], (shares * live)[used], values)

    def values(self, thetas: np.ndarray) -> np.ndarray:
        values = np.full((len(thetas), self.levels.count), -np.inf)
        for i, theta in enumerate(thetas):
            if outer := self.outer(theta, len(thetas) == 1):
                values[i] = self.outer_sum(outer, self.rule).values
        return values

    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        if (found := self._derive(theta, hessian)) is None:
            return Expansion(-np.inf, np.full(len(theta), np.nan))
        value, scores, matrix, still = found
        with np.errstate(invalid="ignore", over="ignore"):
            pulled = self.structure.inputs.pull_back(theta, scores.sum(axis=0), matrix)
        return Expansion(value, *pulled, exact=still and hessian)

    def scores(self, theta: np.ndarray) -> np.ndarray:
        if (found := self._derive(theta, hessian=False)) is None:
            return np.full((self.levels.count, len(theta)), np.nan)
        return found[1] @ self.structure.inputs.jacobian(theta)

    @np.errstate(invalid="ignore", over="ignore")
    def _derive(
        self, theta: np.ndarray, hessian: bool
    ) -> tuple[float, np.ndarray, np.ndarray | None, bool] | None:
        """The value, the scores and Louis's Hessian in the inputs, and whether that is exact."""
        outer = self.outer(theta)
        if not outer or not np.isfinite((nodes := self.outer_sum(outer, self.rule)).values.sum()):
            return None
        kernel, levels, p = self.kernel, self.levels, self.structure.inputs.size
        scores, matrix = np.zeros((levels.count, p)), np.zeros((p, p))
        of_centre, of_scale, motion = np.zeros(self.shift.shape), np.zeros(outer.scale.shape), 0.0
        for at, given, frames in self.runs(outer, nodes.z):
            shares = nodes.shares[at]
            weight = shares[:, levels.parent[self.packs.cluster]][:, :, None]
            found = kernel.differentiate(
                outer.inputs, frames, self.scheme, hessian, given=given, weight=weight
            )
            assert found.cotangents is not None
            through = kernel.frames_vjp(outer.inputs, frames, found.cotangents, given=given)
            slopes = levels.total_scores(found.scores, through)
            weighted = shares[..., None] * slopes
            scores += weighted[..., :p].sum(axis=0)
            of_centre += weighted[..., p:].sum(axis=0)
            of_scale += np.einsum("kci,kcj->cij", weighted[..., p:], nodes.z[at])
            matrix += found.hessian[:p, :p]
            matrix += weighted[..., :p].reshape(-1, p).T @ slopes[..., :p].reshape(-1, p)
            rates = frame_rates(kernel.form.dimension, frames, found.cotangents)
            motion += np.einsum("kpl,kpnl->", weight[:, :, 0], rates) / rates[0].size
        matrix -= scores.T @ scores
        through, outer_motion = self._frames_vjp(outer, of_centre, of_scale)
        still = bool(max(motion, outer_motion) < NEGLIGIBLE_FRAME_RATE)
        return float(nodes.values.sum()), scores + through, matrix if hessian else None, still

    def _frames_vjp(
        self, outer: Outer, of_centre: np.ndarray, of_scale: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """The scores through the outer frames, and the mean rate at which those move the value."""
        levels, density, d = self.levels, self.laplace.density, of_centre.shape[1]
        # With Q the loadings, dS = S tril(Q' dh'' Q), with the diagonal halved.
        volume = np.eye(d) * (levels.outer < levels.size)[..., None]
        rates = (outer.scale.mT @ of_scale + volume) * (np.tri(d) - np.eye(d) / 2)
        a, b, q = self.laplace.pattern.row, self.laplace.pattern.column, outer.loadings
        matrix = np.einsum("ei,eij,ej->e", q[a], (rates + rates.mT)[levels.of[a]], q[b])
        of_mode = np.zeros(levels.size + 1)
        of_mode[levels.outer] = of_centre
        selected = Selected(matrix, outer.mode.curvature.links)
        through, _ = density.through_mode(outer.mode, outer.factor, selected, of_mode[:-1])
        motion = np.abs(of_centre[:, None] @ outer.scale).mean() / 2 + np.abs(rates).mean()
        return density.scores(outer.mode, through), motion

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        levels, kernel, n = self.levels, self.kernel, self.levels.size
        if not (outer := self.outer(theta)):
            return unknown_distribution(n)
        nodes, d = self.outer_sum(outer, self.rule), kernel.form.dimension
        means, within = levels.means(outer, nodes.z), np.zeros((len(levels.inner), d, d))
        for at, given, frames in self.runs(outer, nodes.z):
            _, moments = kernel.integrate(outer.inputs, frames, self.scheme, "moments", given=given)
            means[at, levels.inner], scales = kernel.unpack(moments)
            shares = nodes.shares[at, levels.parent]
            within += np.einsum("kc,kcij,kclj->cil", shares, scales, scales)
        mean = (nodes.shares[:, levels.of] * means[:, :-1]).sum(axis=0)
        gaps = np.sqrt(nodes.shares[:, levels.of]) * (means[:, :-1] - mean)
        assert self.structure.nesting is not None
        of, slot = self.structure.nesting.inner.of, self.structure.nesting.inner.slot

        def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            between = sum(gap[a] * gap[b] for gap in gaps) * (levels.of[a] == levels.of[b])
            return between + within[of[a], slot[a], slot[b]] * (of[a] == of[b]) * (of[a] >= 0)

        return ConditionalDistribution(
            mean, covariance, lambda: self._nodes(outer, nodes), levels.is_inner
        )

    def _nodes(self, outer: Outer, nodes: Sum) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Every pair of an outer and an inner node, as `ConditionalDistribution` wants them."""
        levels, kernel, scheme = self.levels, self.kernel, self.scheme
        first, count = scheme.arguments["spans"][self.packs.pack_of].T
        for z, above in zip(nodes.z[:, None], nodes.shares, strict=True):
            ((_, given, frames),) = self.runs(outer, z)
            _, shares = kernel.integrate(outer.inputs, frames, scheme, "shares", given=given)
            (centres,), (scales,) = kernel.unpack(frames)
            for k, below in enumerate(self.packs.collect(shares)[0].T):
                points = scheme.arguments["rules"][first + np.minimum(k, count - 1), :-2]
                effects, weights = (
                    levels.means(outer, z)[0],
                    np.full(levels.size + 1, 1.0 * (k == 0)),
                )
                effects[levels.inner] = centres + np.einsum("cij,cj->ci", scales, points)
                weights[levels.inner] = below[:, None]
                yield effects[:-1], weights[:-1] * above[levels.of]

    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        levels, kernel = self.levels, self.kernel
        values = np.full((len(thetas), levels.count), -np.inf)
        effects = np.full((len(thetas), levels.size + 1), np.nan)
        for theta, rows in repeats(thetas):
            if not (outer := self.outer(theta, keep=False)):
                continue
            values[rows] = (nodes := self.outer_sum(outer, self.rule)).values
            z = self._draw_outer(outer, nodes, len(rows), rng)
            for at, given, frames in self.runs(outer, z):
                _, moments = kernel.integrate(
                    outer.inputs, frames, self.scheme, "moments", given=given
                )
                drawn = levels.means(outer, z[at])
                drawn[:, levels.inner] = kernel.draw(outer.inputs, moments, rng, given=given)
                effects[rows[at]] = drawn
        return values, effects[:, :-1]

    def _draw_outer(
        self, outer: Outer, nodes: Sum, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """The ends of independence Metropolis chains with t proposals: (draw, cluster, slot)."""
        mean = np.einsum("kc,kci->ci", nodes.shares, nodes.z)
        sd = np.sqrt(np.einsum("kc,kci->ci", nodes.shares, (nodes.z - mean) ** 2))
        scale = (0.9 * np.maximum(sd, self.stretch / 2))[..., None] * np.eye(mean.shape[1])
        density = partial(self.log_densities, outer)
        return chain_ends(density, mean, scale, count, _PROPOSALS // self.packs.count, rng)

    def graph(self, raw: Any) -> Any:
        """With the outer slots last and reversed, a joint factor gives the outer frames."""
        levels, laplace = self.levels, self.laplace
        if (solved := laplace.modes.last_solved()) is None:
            return super().graph(raw)
        order = np.concatenate([levels.inner, levels.outer[:, ::-1]], axis=None)
        ordered = Ordered(laplace.pattern, order[order < levels.size])
        z = self.shift + self.stretch * self.rule[:, None, :-2]
        noise = np.zeros((len(z), levels.size + 1))
        noise[:, levels.outer] = z
        by_slot = np.log(self.stretch) - HALF_LOG_2PI - (levels.outer == levels.size) * z**2 / 2
        typical = self.values(solved.theta[None])[0] - laplace.values_at(solved)
        logs = self.rule[:, -2:-1] + by_slot.sum(axis=2)
        points = Points(noise[:, :-1], logs, typical=typical, levels=levels, scheme=self.scheme)
        inputs = inputs_graph(self.structure.inputs, raw)
        return compiled_graph(laplace.density, ordered, solved.mode.point, inputs, points)
