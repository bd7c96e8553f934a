"""The Gaussian variational approximation (Ormerod and Wand, 2012)."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from pgmm.integrators.base import Integral, Integrator
from pgmm.integrators.clusters.control import MAX_NODES, Ladder, allowance, climb
from pgmm.integrators.clusters.framed import Framed
from pgmm.integrators.design import check_independent
from pgmm.kernel.rows.kernel import Derivatives, Kernel
from pgmm.kernel.rows.rules import Scheme, expectation_rule
from pgmm.kernel.rows.variational import is_single_index
from pgmm.structure.structure import Structure

MAX_DIMENSION = 6
_NODES = (4, 6, 9, 13, 19, 28, 42, 64, 100, 160, 260, 420, 700)
_TOL = 1e-5  # for the normal expectations, in the sense of AGHQ's


@dataclass(frozen=True, repr=False)
class GVA(Integrator):
    """The best lower bound that one Gaussian for each cluster gives, found without sampling.

    The gap to the exact log marginal likelihood is the sum of the clusters' Kullback-Leibler
    divergences, which an `Estimate` holds as ``error_by_cluster``.

    Examples
    --------
    >>> import pgmm
    >>> at = {"beta": [-1.4, -1.0, -1.1, -1.6], "sd_herd": 0.65}
    >>> found = pgmm.log_marginal(pgmm.models.cbpp(), pgmm.GVA(), at=at)
    >>> round(found.value, 2), round(found.error, 2)
    (-92.02, 0.03)
    """

    kind = "lower_bound"

    def check(self, structure: Structure) -> None:
        check_independent(self, structure, MAX_DIMENSION, "Laplace() or ADVI()")

    def bind(self, structure: Structure) -> Integral:
        self.check(structure)
        return Variational(structure)


class Variational(Framed):
    engine = "a variational bound in each cluster"
    tolerance = 1e-13

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        d = self.kernel.form.dimension
        used = 1 if is_single_index(self.kernel.form) else d
        counts = [k for k in (2, 3, *_NODES)[2 * (used < 4) :] if k**used <= MAX_NODES]
        rules = Ladder([partial(expectation_rule, k, used, d) for k in counts])
        self.scheme = Scheme(rules, np.zeros(len(self.packs.cluster), int))
        self._cold = True

    def search(self, inputs: np.ndarray) -> np.ndarray:
        """Laplace's Gaussians are the first start, and the second where a warm one has failed."""
        start = super().search(inputs) if self._cold else self.warm
        frames = self.kernel.maximise_bound(inputs, start, self.scheme, self.tolerance)
        if not self._cold and not np.isfinite(frames.sum()):
            frames = self.kernel.maximise_bound(
                inputs, super().search(inputs), self.scheme, self.tolerance
            )
        self._cold = False
        return frames

    def _bounds(self, inputs: np.ndarray, frames: np.ndarray, scheme: Scheme) -> np.ndarray:
        return self.kernel.bound_values(inputs, frames, scheme)[0]

    def refined(self, theta: np.ndarray) -> Self:
        inputs, integral = self.structure.inputs(theta[None]), self
        budget = allowance(_TOL, self.structure.clusters.count)
        while True:
            scheme, evaluate = (
                integral.scheme,
                partial(self._bounds, inputs, integral.frames(inputs)),
            )
            found = climb(evaluate, scheme.rules, self.packs, budget, scheme.levels)
            if (found.levels <= scheme.levels).all():
                return integral
            integral = copy(integral)
            integral.scheme = Scheme(scheme.rules, np.maximum(scheme.levels, found.levels))
            integral.known = integral._last = None

    def record(self, kernel: Kernel, inputs: np.ndarray, modes: np.ndarray) -> Derivatives:
        """At the best Gaussians, moving them does not change the bound."""
        best = kernel.maximise_bound(inputs, modes, self.scheme, self.tolerance)
        return kernel.bound(inputs, best, self.scheme)

    def integrate(self, inputs: np.ndarray, frames: np.ndarray) -> np.ndarray:
        return self.kernel.bound_values(inputs, frames, self.scheme)

    def derive(self, inputs: np.ndarray, hessian: bool) -> tuple[Derivatives, bool]:
        return self.kernel.bound(inputs, self.frames(inputs), self.scheme), True
