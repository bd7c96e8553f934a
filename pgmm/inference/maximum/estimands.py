"""What a fit estimates: the parameters, and their Deterministics, on the natural scale."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from pymc.distributions.transforms import CholeskyCorrTransform, CholeskyCovPacked

from pgmm.differences import RELATIVE_STEP, jacobian
from pgmm.structure.structure import Structure
from pgmm.structure.supports import supports
from pgmm.structure.tracing.arrays import evaluate
from pgmm.structure.variables import Vector


class Estimands:
    """All their elements, as one flat vector."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.vector = Vector({name: x.shape for name, x in structure.estimands.items()})

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        """(..., element) from (..., parameter)."""
        return self._of_raw(theta @ self.structure.inputs.basis.T)

    def _of_raw(self, raw: np.ndarray) -> np.ndarray:
        batch = raw.shape[:-1]
        parts = [evaluate(x, raw).reshape(*batch, -1) for x in self.structure.estimands.values()]
        return np.concatenate([np.zeros((*batch, 0)), *parts], axis=-1)

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """(element, parameter)."""
        if not theta.size:
            return np.zeros((self.vector.size, 0))
        basis = self.structure.inputs.basis
        steps = basis.T * (RELATIVE_STEP * np.maximum(1, np.abs(theta)))[:, None]
        return jacobian(self._of_raw, basis @ theta, steps) * np.linalg.norm(basis, axis=0)

    @cached_property
    def names(self) -> np.ndarray:
        return np.array(list(map(self.name, range(self.vector.size))), object)

    def name(self, index: int) -> str:
        name, at = self.vector.owner(index)
        return self.structure.labels.element(name, self.vector.shapes[name], at)

    @cached_property
    def supports(self) -> np.ndarray:
        """Each element's floor and ceiling: (2, element)."""
        size = len(self.structure.start)
        return np.hstack([supports(x, size) for x in self.structure.estimands.values()])

    @cached_property
    def is_shown(self) -> np.ndarray:
        """Not the entries of a Cholesky factor, nor the mirror images in a symmetric matrix."""
        structure, shown = self.structure, np.ones(self.vector.size, bool)
        transforms = {rv.name: t for rv, t in structure.model.rvs_to_transforms.items()}
        for name, x in structure.values(structure.generic_theta).items():
            if isinstance(transforms.get(name), CholeskyCorrTransform | CholeskyCovPacked):
                shown[self.vector.slices[name]] = False
            elif x.ndim == 2 and x.shape[0] == x.shape[1] and np.allclose(x, x.T):
                shown[self.vector.slices[name]] = ~np.tri(len(x), k=-1, dtype=bool).ravel()
        return shown
