"""Tell an sd that grows without end from one that is merely large.

When the whole predictor is magnified, a cluster with conflicting responses loses about the log of
the factor, and so stops the sd at last. If none does and the total still rises, nothing will.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pgmm.integrators.base import Integral
from pgmm.structure.structure import Structure

_CLIFF = 40.0  # a fall in a row's log density, within two sds of its effects
_LARGE = 10.0  # a spread of the effects at which Laplace's error can make a maximum
_RISE = 1e-4  # in the total, beyond the error of the rules
_LOSS = 0.25  # in a cluster's log likelihood, from magnifying by e


def runaway(integral: Integral, theta: np.ndarray) -> np.ndarray | None:
    """The direction of such an sd, once the rules meet cliffs. Following it would cost too much."""

    def rises(far: np.ndarray) -> bool:
        changes = np.diff(integral.values(np.array([theta, far])), axis=0)
        return changes.min() > -_LOSS and changes.sum() > _RISE

    structure = integral.structure
    is_cliff = integral.is_steep and _steepness(structure, theta) > _CLIFF
    return _direction(structure, theta, rises) if is_cliff else None


def hidden_runaway(integral: Integral, theta: np.ndarray) -> np.ndarray | None:
    """The same at a maximum that only Laplace's error makes, where no quadrature can check it."""

    def rises(far: np.ndarray) -> bool:
        here, there = integral.reference(theta), integral.reference(far)
        if here is None or there is None:  # only Laplace measures its own error
            return False
        return there.values.sum() - there.error > here.values.sum() + here.error

    structure = integral.structure
    return _direction(structure, theta, rises) if structure.spread(theta).max() > _LARGE else None


def _steepness(structure: Structure, theta: np.ndarray) -> float:
    inputs, effects = structure.inputs(theta), structure.effects_start + np.array([[-2], [2]])
    rows = (t.log_density(inputs, effects) for t in structure.terms if t.role == "likelihood")
    return max(np.ptp(each, axis=0).max() for each in rows)


def _direction(
    structure: Structure, theta: np.ndarray, rises: Callable[[np.ndarray], bool]
) -> np.ndarray | None:
    spread, unit = structure.spread(theta), np.eye(len(theta))[~structure.is_untransformed]
    steps = np.vstack([unit, -unit])
    sizes = np.linalg.norm(structure.loadings(theta + np.vstack([0 * theta, steps])), axis=2)
    growing = steps[(sizes[1:] > 1.5 * sizes[0]).any(axis=1)]
    if not growing.size:
        return None
    far = theta + growing.sum(axis=0)
    far[structure.is_untransformed] *= structure.spread(far).max() / spread.max()
    return growing[structure.spread(theta + growing).max(axis=1).argmax()] if rises(far) else None
