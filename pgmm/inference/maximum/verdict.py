"""Estimates on the natural scale, with a status and messages in the user's own names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pgmm.inference.maximum.limits import Limit
from pgmm.inference.maximum.newton import Optimum, spectrum
from pgmm.structure.roles import quote
from pgmm.structure.structure import Structure
from pgmm.structure.variables import Vector

type Status = Literal["converged", "boundary", "diverged", "unidentified", "failed"]
type Finding = tuple[Status, str]

SOUND = ("converged", "boundary")  # the statuses with which every estimate stands
SEVERITY: tuple[Status, ...] = ("converged", "boundary", "unidentified", "diverged", "failed")
_FAR = 1e9  # an unconstrained value at which every transform has reached its limit


class Estimands:
    """The parameters and their Deterministics as one flat vector."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.vector = Vector({name: x.shape for name, x in structure.estimands.items()})

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        """(..., element) from (..., parameter)."""
        parts = [x.reshape(*theta.shape[:-1], -1) for x in self.structure.values(theta).values()]
        return np.concatenate([np.zeros((*theta.shape[:-1], 0)), *parts], axis=-1)

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """(element, parameter), by central differences."""
        steps = 1e-5 * np.maximum(1, np.abs(theta))
        up, down = self(theta + np.array([1, -1])[:, None, None] * np.diag(steps))
        return ((up - down) / (2 * steps[:, None])).T

    def name(self, index: int) -> str:
        name, at = self.vector.owner(index)
        return self.structure.labels.element(name, self.vector.shapes[name], at)


@dataclass(frozen=True)
class Verdict:
    """``values`` lie along `Estimands`, and ``jacobian`` is NaN for one with no standard error."""

    values: np.ndarray
    jacobian: np.ndarray
    status: Status
    messages: tuple[str, ...]


def judge(natural: Estimands, optimum: Optimum, limits: list[Limit]) -> Verdict:
    case = _Case(natural, optimum, limits)
    readers = {
        "aliased": case.aliased,
        "separated": case.separated,
        "ridge": case.flat,
        "idle": case.flat,
        "edge": case.at_end,
        "runaway": case.at_end,
    }
    findings = [readers[limit.kind](limit) for limit in case.limits]
    is_peak = np.isfinite(optimum.value) and (spectrum(-optimum.hessian)[0] > 0).all()
    if not (optimum.converged and is_peak) and all(status != "diverged" for status, _ in findings):
        text = "The search did not reach a maximum. Give the parameters an initval nearer the data."
        findings.append(("failed", text))
        case.gone[:] = True
    status = SEVERITY[max((SEVERITY.index(status) for status, _ in findings), default=0)]
    jacobian = np.where(case.gone[:, None], np.nan, case.jacobian)
    return Verdict(case.values, jacobian, status, tuple(dict.fromkeys(t for _, t in findings)))


class _Case:
    """The estimates, as each limit strikes some out. Those ``gone`` have no standard error."""

    def __init__(self, natural: Estimands, optimum: Optimum, limits: list[Limit]) -> None:
        self.natural, self.structure, self.theta = natural, natural.structure, optimum.theta
        self.limits, self.kinds = limits, {limit.kind for limit in limits}
        near, far = natural(self.theta), natural(self._beyond(limits))
        self.values = np.where(np.isnan(far) | (np.abs(far) < 2 / _FAR) & (far != near), 0, far)
        self.jacobian, self.gone = natural.jacobian(self.theta), np.zeros(len(far), bool)
        self.se = np.sqrt(((self.jacobian @ optimum.covariance()) * self.jacobian).sum(axis=1))
        # Once every response is predicted for certain, nothing else has any influence.
        if "separated" in self.kinds and abs(optimum.value) < 1e-4:
            self.limits = [limit for limit in limits if limit.kind in ("aliased", "separated")]
            self._strike(~self.gone)

    def _beyond(self, limits: list[Limit]) -> np.ndarray:
        theta = self.theta.copy()
        for limit in (limit for limit in limits if limit.kind in ("edge", "runaway")):
            way = (
                limit.null_space[0]
                if limit.kind == "edge" and limit.null_space.size
                else limit.direction
            )
            theta = np.where(way == 0, theta, _FAR * way)
        return theta

    def _strike(self, which: np.ndarray) -> None:
        self.values[which] = np.nan
        self.gone |= which

    def _moved(self, directions: np.ndarray) -> np.ndarray:
        """The elements that these directions move, as against their size in any direction."""
        units = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        along, any_way = (
            np.linalg.norm(x, axis=1) for x in (self.jacobian @ units.T, self.jacobian)
        )
        return along > 1e-3 * any_way

    def _names(self, which: np.ndarray) -> str:
        return quote([self.natural.name(int(i)) for i in np.flatnonzero(which)[:8]])

    def aliased(self, limit: Limit) -> Finding:
        j, basis, called = (
            limit.coordinate,
            self.structure.inputs.basis,
            self.structure.coordinate_name,
        )
        self._strike(np.array([self.natural.name(i) == called(j) for i in range(len(self.values))]))
        shares = np.abs(basis[:j, j]) * np.linalg.norm(np.linalg.inv(basis), axis=0)[:j]
        others = [called(int(i)) for i in np.flatnonzero(shares > 1e-6)]
        what = f"a combination of those of {quote(others)}" if others else "all zeros"
        return "unidentified", (
            f"The column of {called(j)!r} is aliased: it is {what}. "
            "The estimates are those without it."
        )

    def separated(self, limit: Limit) -> Finding:
        running = self._moved(limit.direction[None])
        self._strike(self._moved(limit.null_space))
        self.values[running] = np.copysign(np.inf, self.jacobian @ limit.direction)[running]
        return "diverged", (
            f"Separation: there is no finite estimate of {self._names(running)}, because some "
            "responses are predicted perfectly, as those of a level with only zeros are. Remove or "
            "merge the term, or use posterior(), whose priors keep it finite."
        )

    def flat(self, limit: Limit) -> Finding:
        name, own = (
            self.structure.coordinate_name(limit.coordinate),
            self._moved(limit.direction[None]),
        )
        if limit.kind == "idle" and self.kinds & {"edge", "separated"}:
            self.gone |= own
            self._strike(own & ("separated" in self.kinds))
            return "boundary", f"At that limit, {name!r} has no influence on the likelihood."
        others = self._moved(limit.null_space) & ~own if limit.kind == "ridge" else own & False
        if limit.kind == "ridge" and self._is_rotation(limit):
            before, after = self.natural(
                self.theta + np.vstack([0 * limit.null_space, limit.null_space])
            )
            self.gone |= np.abs(after - before) > 0.05 * self.se
            return "boundary", (
                f"The effects' covariance is singular, so other values of {name!r} give the same."
            )
        self._strike(own | others)
        rest = f", as {self._names(others)} can make up for it" if others.any() else ""
        return "unidentified", (
            f"{name!r} is not identified by these data: all its values fit equally well{rest}."
        )

    def _is_rotation(self, ridge: Limit) -> bool:
        """Whether the ridge only turns a factor of the covariance, as a singular one allows."""
        theta = self._beyond([limit for limit in self.limits if limit.kind == "edge"])
        roots = self.structure.loadings(theta + np.vstack([0 * ridge.null_space, ridge.null_space]))
        sds = np.linalg.norm(roots, axis=2, keepdims=True).max(axis=0)
        here, there = roots / np.maximum(sds, 1e-8 * sds.max(initial=0))
        change, turn = (np.linalg.norm(x) for x in (here @ here.T - there @ there.T, here - there))
        return bool(change < 0.1 * turn and not self.structure.is_untransformed[ridge.coordinate])

    def at_end(self, limit: Limit) -> Finding:
        structure, natural, j = self.structure, self.natural, limit.coordinate
        name, beyond, back = structure.coordinate_name(j), self._beyond([limit]), self.theta.copy()
        back[j], ends = structure.start[j], natural(beyond)
        with np.errstate(invalid="ignore"):
            # The elements that this coordinate has carried to where no parameter can move them.
            pinned = np.nan_to_num(np.abs(natural.jacobian(beyond))).max(axis=1) < 100 / _FAR
            ended = ~np.isclose(natural(back), ends, rtol=1e-9) & (np.isinf(ends) | pinned)
        if (
            limit.kind == "edge" and limit.null_space.size
        ):  # the ratios along a ray are still estimates
            ended &= np.abs(ends) < 2 / _FAR
        self.gone |= ended
        before, after = structure.spread(self.theta + np.outer([0, 3], limit.direction))
        if limit.kind == "runaway":
            self._strike(self._moved(limit.null_space) & ~ended)
        if limit.kind == "runaway" or (after > 2 * before).any():
            return "diverged", (
                f"{name!r} diverges: the likelihood keeps rising as the effects' spread grows, as "
                "it does when each cluster's responses are all alike. Use posterior(), whose "
                "priors keep it finite."
            )
        known = ended & ~np.isnan(self.values)
        shown = [f"{natural.name(int(i))} = {self.values[i]:g}" for i in np.flatnonzero(known)[:3]]
        return "boundary", (
            f"The maximum is on the boundary: {', '.join(shown) or repr(name)}. The other "
            "estimates are those of the simpler model that this leaves."
        )
