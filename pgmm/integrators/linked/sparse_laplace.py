"""Laplace's method for all effects at once: crossed, nested, or linked in any other sparse way."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import numpy as np

from pgmm.integrators.conditional import ConditionalDistribution, Covariance, Deferred
from pgmm.integrators.graph import inputs_graph
from pgmm.integrators.linked.factors.elimination import Elimination, Factorise, JointGaussian
from pgmm.integrators.linked.factors.selection import Algebra, choose_algebra, sparse_order
from pgmm.integrators.linked.factors.sparse import Ordered
from pgmm.integrators.linked.offsets.fields import make_offsets
from pgmm.integrators.linked.outer.density import OuterDensity
from pgmm.integrators.linked.outer.modes import Modes
from pgmm.integrators.linked.outer.outer_laplace import OuterLaplace, repeats, unknown_distribution
from pgmm.integrators.linked.pattern import Pattern, find_inner, no_clusters, split_pattern
from pgmm.integrators.linked.routine_graph import TOLERANCE, compiled_graph
from pgmm.structure.structure import Structure


class Joint:
    """The ``density`` in which all effects are outer ones. Its factors eliminate the inner ones."""

    def __init__(self, structure: Structure) -> None:
        self.whole = Pattern(structure, no_clusters(structure.effects.size))
        self.split = structure.derived(split_pattern)
        inner = find_inner(structure, structure.width)
        if inner.dimension > self.split.inner.dimension:  # too many for quadrature, not for algebra
            self.split = Pattern(structure, inner)
        self.density = OuterDensity(make_offsets(structure, self.whole))
        outer = self.split.derived(choose_algebra)
        best: Factorise
        quick: Factorise
        if isinstance(outer.quick, Ordered):
            best = quick = self.after_inner(outer.quick.triangle.order)
        else:
            best = partial(self.eliminate, factorise=outer.best)
            quick = partial(self.eliminate, factorise=outer.quick)
        self.algebra = Algebra(best, best if outer.quick is outer.best else quick)

    @cached_property
    def eliminate(self) -> Elimination:
        return Elimination(self.whole, self.split)

    def after_inner(self, order: np.ndarray) -> Ordered:
        """A sparse factor that takes the inner effects first, then the outer in this ``order``."""
        inner = np.flatnonzero(self.split.place < 0)
        return Ordered(self.whole, np.append(inner, self.split.outer[order]))


class SparseLaplace(OuterLaplace):
    """``h(u) - log det(-h''(u) / 2 pi) / 2`` at the mode ``u`` of the joint log density ``h``."""

    engine = "sparse Laplace"

    def __init__(self, structure: Structure) -> None:
        self.joint = structure.derived(Joint)
        modes = Modes(structure, self.joint.density, self.joint.algebra.quick, TOLERANCE)
        super().__init__(structure, modes, self.joint.algebra.best)

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        if (solved := self.modes.solve(theta)) is None:
            return unknown_distribution(self.pattern.size)

        def covariance() -> Covariance:
            if isinstance(factor := self.best(solved).factor, JointGaussian):
                return factor.covariance
            outer = self.joint.split.derived(choose_algebra).best
            return self.joint.eliminate(solved.mode.point.curvature, outer).covariance

        return ConditionalDistribution(solved.mode.point.effects, Deferred(covariance))

    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        size = self.pattern.size
        values = np.full((len(thetas), self.pattern.blocks), -np.inf)
        effects = np.full((len(thetas), size), np.nan)
        for theta, at in repeats(thetas):
            if solved := self.modes.solve(theta, keep=False):
                steps = self.best(solved).factor.correlate(rng.standard_normal((size, len(at))))
                values[at], effects[at] = (
                    self.values_at(solved),
                    solved.mode.point.effects + steps.T,
                )
        return values, effects

    def graph(self, raw: Any) -> Any:
        outer, solved = sparse_order(self.joint.split), self.modes.last_solved()
        if outer is None or solved is None:
            return super().graph(raw)
        ordered = self.joint.after_inner(outer.triangle.order)
        inputs = inputs_graph(self.structure.inputs, raw)
        return compiled_graph(self.density, ordered, solved.mode.point, inputs)
