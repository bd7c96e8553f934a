"""Catch a maximum that only Laplace's error makes, where no quadrature can check the fit."""

from __future__ import annotations

import numpy as np

from pgmm.inference.maximum.limits import Limit
from pgmm.integrators.base import Integral

_LARGE = 10.0  # a spread of the effects from which a cluster's integrand can be a cliff
_FURTHER = 2.0  # in the log of that spread


def hidden_runaway(integral: Integral, theta: np.ndarray) -> Limit | None:
    """An sd that the exact likelihood, by the integral's own measure of it, wants without limit.

    When each cluster's responses are all alike, Laplace's error grows with the sd until it makes a
    maximum. The exact likelihood is then no lower with the sd and the coefficients much larger.
    """
    structure, unit = integral.structure, np.eye(len(theta))
    spread = structure.spread(theta).max()
    if not spread > _LARGE:
        return None
    steps = _FURTHER * np.vstack([unit, -unit]) * ~structure.plain
    step = steps[structure.spread(theta + steps).max(axis=1).argmax()]
    growth = structure.spread(theta + step).max() / spread
    if not growth > 2:
        return None
    far = np.where(structure.plain, growth * theta, theta + step)
    here, there = integral.truth(theta), integral.truth(far)
    if here and there and there.values.sum() - there.doubt > here.values.sum() + here.doubt:
        return Limit("runaway", np.sign(step), (far - theta)[None])
    return None
