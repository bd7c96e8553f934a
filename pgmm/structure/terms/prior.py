"""The prior of normal effects that a sparse precision joins."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.precision.base import Evaluated, Precision


@dataclass(frozen=True, eq=False)
class Prior:
    """Each column of the ``effects`` is ``N(0, Q^-1)``. They have no term for their prior.

    Their scale is not here. Like that of any effects, it is in the factor of their block.

    Attributes
    ----------
    name
        The model's variable that holds them.
    effects : (coordinate, copy)
        Their places in the flat vector.
    inputs
        Those that hold the precision's parameters.
    constant
        What the model adds to the normalised log density, as ``pm.CAR`` does.
    """

    name: str
    precision: Precision
    effects: np.ndarray
    inputs: np.ndarray
    constant: float = 0.0

    def at(self, inputs: np.ndarray) -> Evaluated:
        """The precision at (input,). Raises `LinAlgError` where it is not positive definite."""
        return self.precision.at(inputs[self.inputs])

    def links(self) -> tuple[np.ndarray, np.ndarray]:
        """The pairs of effects (entry, copy) at the entries of the precision."""
        pattern = self.precision.pattern
        return self.effects[pattern.rows], self.effects[pattern.columns]

    def normalisers(self, here: Evaluated) -> np.ndarray:
        """Each coordinate's share of the log density at zero: (coordinate, 1)."""
        return here.log_pivots[:, None] / 2 - HALF_LOG_2PI + self.constant / self.effects.size

    def coordinates(self, effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coordinate and the copy of some of its effects."""
        places = np.argsort(self.effects, axis=None)[effects - self.effects.min()]
        return np.divmod(places, self.effects.shape[1])

    def draw(self, inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(coordinate, copy)."""
        return self.at(inputs).correlate(rng.standard_normal(self.effects.shape))

    def covariance(self, inputs: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """For pairs of its effects, by their places in the flat vector."""
        coordinates, copies = self.coordinates(np.array([a, b]))
        factor = self.precision.analysis.factor(self.at(inputs).entries)
        return factor.inverse_at(*coordinates) * np.equal(*copies)

    def log_density(self, inputs: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """(...) from (..., input) and (..., effect)."""
        if inputs.ndim == 1 or not len(self.inputs):
            total = self.shares(inputs.reshape(-1, inputs.shape[-1])[0], effects).sum(axis=-1)
            return total + np.zeros(inputs.shape[:-1])
        batch = np.broadcast_shapes(inputs.shape[:-1], effects.shape[:-1])
        inputs, effects = (np.broadcast_to(x, (*batch, x.shape[-1])) for x in (inputs, effects))
        totals = [self.shares(inputs[at], effects[at]).sum() for at in np.ndindex(batch)]
        return np.reshape(totals, batch)

    def shares(self, inputs: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Each effect's share of that, (..., effect), from (input,) and (..., effect)."""
        try:
            here = self.at(inputs)
        except LinAlgError:
            return np.full(effects.shape, -np.inf)
        z = np.moveaxis(effects[..., self.effects], -2, 0)
        lines, result = z.reshape(len(z), -1), np.zeros(effects.shape)
        shares = self.normalisers(here) - lines * here.times(lines) / 2
        result[..., self.effects] = np.moveaxis(shares.reshape(z.shape), 0, -2)
        return result
