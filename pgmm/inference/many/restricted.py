"""The restricted likelihoods of many responses."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from pgmm.inference.many.newton import solve
from pgmm.inference.restricted.adjustment import Adjustments, differenced
from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.integrators.batched.likelihoods import Expansions, Likelihoods, Refinement
from pgmm.stacks import whiten
from pgmm.structure.structure import Structure


@dataclass(frozen=True)
class Restricted:
    """Each member's likelihood plus its adjustment, with the methods of `Likelihoods`."""

    inner: Likelihoods
    coefficients: Coefficients

    @property
    def structure(self) -> Structure:
        return self.inner.structure

    @property
    def responses(self) -> np.ndarray:
        return self.inner.responses

    @property
    def is_precise(self) -> np.ndarray:
        return self.inner.is_precise

    def take(self, members: np.ndarray) -> Self:
        return type(self)(self.inner.take(members), self.coefficients)

    def refine(self, members: np.ndarray, thetas: np.ndarray, tol: float) -> Refinement:
        return self.inner.refine(members, thetas, tol)

    def effects(self, thetas: np.ndarray) -> np.ndarray:
        return self.inner.effects(thetas)

    def expand(self, members: np.ndarray, thetas: np.ndarray) -> Expansions:
        own = self.inner.expand(members, thetas)
        added = self.adjustments(members, thetas, own)
        return Expansions(*(ours + theirs for ours, theirs in zip(own, added, strict=False)))

    def adjustments(self, members: np.ndarray, thetas: np.ndarray, own: Expansions) -> Adjustments:
        """From the inner likelihood's ``own`` expansions at ``thetas``."""
        (which,), best = np.nonzero(self.coefficients.which), thetas.copy()
        axes = whiten(-own.hessian[:, which[:, None], which])
        best[:, which] += solve(axes, own.gradient[:, which])
        informations = partial(self._informations, members)
        return differenced(informations, best, own.hessian, self.coefficients)

    def _informations(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        (which,), owners = np.nonzero(self.coefficients.which), members.repeat(points.shape[1])
        found = self.inner.expand(owners, points.reshape(len(owners), -1), is_aside=True).hessian
        return -found[:, which[:, None], which].reshape(*points.shape[:2], len(which), len(which))
