"""Laplace's method for all effects at once: crossed, nested, or linked in any other sparse way."""

from __future__ import annotations

from functools import partial

import numpy as np

from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.linked.algebra import Algebra, choose_algebra
from pgmm.integrators.linked.density import OuterDensity
from pgmm.integrators.linked.fields import make_offsets
from pgmm.integrators.linked.joint import Elimination, JointGaussian
from pgmm.integrators.linked.outer import OuterLaplace, repeats, unknown_distribution
from pgmm.integrators.linked.pattern import Pattern, find_inner, no_clusters, split_pattern
from pgmm.structure.structure import Structure


def joint_density(structure: Structure) -> tuple[OuterDensity, Algebra]:
    """The density in which all effects are outer ones. Its factors eliminate the inner ones."""
    whole = Pattern(structure, no_clusters(structure.effects.size))
    pattern = structure.derived(split_pattern)
    if (inner := find_inner(structure, structure.width)).dimension > pattern.inner.dimension:
        pattern = Pattern(structure, inner)  # too many effects for quadrature, but not for algebra
    eliminate, outer = Elimination(whole, pattern), pattern.derived(choose_algebra)
    best = partial(eliminate, factorise=outer.best)
    quick = best if outer.quick is outer.best else partial(eliminate, factorise=outer.quick)
    return OuterDensity(make_offsets(structure, whole)), Algebra(best, quick)


class SparseLaplace(OuterLaplace):
    """``h(u) - log det(-h''(u) / 2 pi) / 2`` at the mode ``u`` of the joint log density ``h``."""

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure, *structure.derived(joint_density))

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        if (solved := self.solve(theta)) is None:
            return unknown_distribution(self.pattern.size)
        factor = self.best(solved).factor
        assert isinstance(factor, JointGaussian)
        return ConditionalDistribution(solved.mode.point.effects, factor.covariance)

    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        size = self.pattern.size
        values = np.full((len(thetas), self.pattern.blocks), -np.inf)
        effects = np.full((len(thetas), size), np.nan)
        for theta, at in repeats(thetas):
            if solved := self.solve(theta, keep=False):
                steps = self.best(solved).factor.correlate(rng.standard_normal((size, len(at))))
                values[at], effects[at] = (
                    self.values_at(solved),
                    solved.mode.point.effects + steps.T,
                )
        return values, effects
