"""Correlated effects whose covariates are nearly collinear, as an intercept and an age are.

Their sds and correlations then lie along a thin, bent ridge, where a search crawls and cannot tell
what kind of maximum it has found. The same model with orthogonal covariates has no such ridge.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pgmm.inference.maximum.limits import Limit
from pgmm.inference.maximum.newton import Optimum
from pgmm.structure.point import encode
from pgmm.structure.reading import bind
from pgmm.structure.structure import Structure
from pgmm.structure.whitening import cross_root

_COLLINEAR = 0.1  # an eigenvalue of the covariates' cosines: a mean of about two sds


@dataclass(frozen=True)
class Orthogonal:
    """A formula's ``original`` with its slopes' covariates times ``maps``, by group."""

    original: Structure
    structure: Structure
    maps: dict[str, np.ndarray]

    @classmethod
    def of(cls, original: Structure) -> Orthogonal | None:
        """``None`` if there is nothing to gain."""
        model, maps, data = original.model, {}, dict(original.data)
        names = original.formula.containers if original.formula else {}
        for group in (role[2:] for role in names if role.startswith("Z_")):
            if not {f"sd_{group}", f"chol_{group}"} <= set(original.parameters.shapes):
                continue
            z = data[container := model[names[f"Z_{group}"]]]
            root = cross_root(z.__getitem__, len(z)) / np.sqrt(len(z))
            least = np.linalg.norm(root / (np.linalg.norm(root, axis=0) + 1e-300), -2) ** 2
            if len(z) > z.shape[1] and 1e-20 < least < _COLLINEAR:
                maps[group] = np.linalg.inv(root)
                data[container] = z @ maps[group]
                if (scale := model.named_vars.get(f"sd_{group}_scale")) in data:  # the start's
                    data[scale] = data[scale] / np.linalg.norm(maps[group], axis=1)
        return cls(original, bind(original.graphs, data), maps) if maps else None

    def back(self, optimum: Optimum, limits: list[Limit]) -> tuple[Optimum, list[Limit] | None]:
        """The same maximum in the original, and its limits if they can be told.

        The curvature stays as it was measured here, along directions that are carried over.
        """
        theta, slices = self._theta(optimum.theta), self.original.parameters.slices
        jacobian = np.eye(len(theta))
        known: list[Limit] | None = limits
        for group in self.maps:
            own = np.r_[slices[f"sd_{group}"], slices[f"chol_{group}"]]
            for j in own:
                step = 1e-6 * max(1, abs(optimum.theta[j])) * np.eye(len(theta))[j]
                rise = self._theta(optimum.theta + step) - self._theta(optimum.theta - step)
                jacobian[own, j] = rise[own] / (2 * step[j])
            known = known and _singular(known, own, theta)
        return replace(optimum, theta=theta, directions=jacobian @ optimum.directions), known

    def _theta(self, theta: np.ndarray) -> np.ndarray:
        original, values = self.original, self.structure.values(theta)
        start, slices = original.values(original.start), original.parameters.slices
        at, moved = {name: start[name] for name in slices}, np.zeros(len(theta), bool)
        for group, matrix in self.maps.items():
            sd, chol = f"sd_{group}", f"chol_{group}"
            root = np.linalg.qr((matrix @ (values[sd][:, None] * values[chol])).T, mode="r").T
            at[sd] = np.linalg.norm(root, axis=1)
            at[chol] = root * np.copysign(1, root.diagonal()) / at[sd][:, None]
            moved[slices[sd]] = moved[slices[chol]] = True
        return np.where(moved, encode(original, at), theta)


def _singular(limits: list[Limit], own: np.ndarray, theta: np.ndarray) -> list[Limit] | None:
    """The limits, with those in the coordinates ``own`` as the original has them."""
    inside = [limit for limit in limits if limit.coordinate in own]
    if not inside:
        return limits
    if len(own) > 3:
        return None
    # The last effect is the same in both. If it has a spread, the correlation is at an end.
    _, last, correlation = own
    if any(limit.kind == "edge" and limit.coordinate == last for limit in inside):
        return limits
    way = np.sign(theta[correlation]) * np.eye(len(theta))[correlation]
    return [*(limit for limit in limits if limit.coordinate not in own), Limit("edge", way)]
