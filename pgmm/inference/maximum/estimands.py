"""What a fit estimates: the parameters, and their Deterministics, on the natural scale."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from pymc.distributions.transforms import CholeskyCorrTransform, CholeskyCovPacked

from pgmm.differences import jacobian
from pgmm.structure.structure import Structure
from pgmm.structure.supports import supports
from pgmm.structure.variables import Vector


class Estimands:
    """All their elements, as one flat vector."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.vector = Vector({name: x.shape for name, x in structure.estimands.items()})

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        """(..., element) from (..., parameter)."""
        parts = [x.reshape(*theta.shape[:-1], -1) for x in self.structure.values(theta).values()]
        return np.concatenate([np.zeros((*theta.shape[:-1], 0)), *parts], axis=-1)

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """(element, parameter)."""
        return jacobian(self, theta) if theta.size else np.zeros((self.vector.size, 0))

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
