"""Quadrature in independent clusters, with the smallest rules that are good enough."""

from __future__ import annotations

from copy import copy
from typing import Self

import numpy as np

from pgmm.integrators.base import Integral
from pgmm.integrators.clusters import sobol
from pgmm.integrators.clusters.control import allowance, jittered, ladder
from pgmm.integrators.clusters.framed import RuleIntegral
from pgmm.integrators.clusters.refinement import (
    ErrorControl,
    RuleErrors,
    is_steep,
    refine,
)
from pgmm.kernel.rows.kernel import LOOSE, TIGHT
from pgmm.kernel.rows.rules import Scheme
from pgmm.structure.concavity import is_concave
from pgmm.structure.structure import Structure

_COARSE = 0.1  # the tolerance of an integral that only explores


class Controlled(ErrorControl, RuleIntegral):
    """Each pack of clusters has its own rule."""

    engine = "adaptive quadrature"

    def __init__(self, structure: Structure, tol: float) -> None:
        RuleIntegral.__init__(self, structure)
        # A good rule does not care where exactly its frame lies.
        self.tolerance = LOOSE if tol < _COARSE else TIGHT
        self.tol, self.budget = tol, allowance(tol, structure.clusters.count)
        self.scheme = Scheme(
            ladder(self.kernel.form.dimension), np.zeros(len(self.packs.cluster), int)
        )
        self._is_multimodal = False

    def coarse(self) -> Integral | None:
        # With three or four effects, the last digits take most of the nodes.
        is_dear = self.kernel.form.dimension > 2 and self.tol < _COARSE / 10
        if not is_dear:
            return None
        # For two digits, Sobol points are fewer than a product rule's nodes from four effects on.
        is_four = self.kernel.form.dimension > 3
        return sobol.explorer(self.structure) if is_four else Controlled(self.structure, _COARSE)

    def draw(self, inputs: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        if not self._is_multimodal:
            return super().draw(inputs, rng)
        # A short Metropolis chain would miss narrow modes.
        schemes = (jittered(self.scheme, self.kernel.form.dimension, rng) for _ in inputs)
        pairs = [
            self.draw_nodes(x[None], scheme, rng) for x, scheme in zip(inputs, schemes, strict=True)
        ]
        values, effects = map(np.concatenate, zip(*pairs, strict=True))
        return values, effects

    def with_good_rules(self, theta: np.ndarray) -> tuple[Self, RuleErrors]:
        inputs, has_one_mode = self.structure.inputs(theta[None]), is_concave(self.structure, theta)
        frames = self.frames(inputs)
        found = refine(self.kernel, inputs, frames, self.scheme, self.budget, has_one_mode)
        if found.frames is not frames:
            self.warm = np.where(np.isfinite(found.frames), found.frames, self.warm)
        result, is_multimodal = self, self._is_multimodal or found.is_multimodal
        if found.scheme is not self.scheme or is_multimodal != self._is_multimodal:
            result = copy(self)
            result.scheme, result._is_multimodal = found.scheme, is_multimodal
            result.is_steep = is_steep(found.scheme.most, self.kernel.form.dimension)
        result.known = theta[None].copy(), found.values[None]
        return result, found.errors
