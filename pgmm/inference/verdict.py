"""Estimates on the natural scale, with a status and messages in the user's own names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pgmm.inference.limits import Limit
from pgmm.inference.newton import Summit, spectrum
from pgmm.structure.roles import quote
from pgmm.structure.structure import Structure
from pgmm.structure.variables import Vector

type Status = Literal["converged", "boundary", "diverged", "unidentified", "failed"]

SEVERITY: tuple[Status, ...] = ("converged", "boundary", "unidentified", "diverged", "failed")
_FAR = 1e9  # an unconstrained value at which every transform has reached its limit


class Natural:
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
    """``values`` lie along `Natural`, and ``jacobian`` is NaN for one with no standard error."""

    values: np.ndarray
    jacobian: np.ndarray
    status: Status
    messages: tuple[str, ...]


def judge(natural: Natural, summit: Summit, limits: list[Limit]) -> Verdict:
    structure, theta = natural.structure, summit.theta
    far = theta.copy()
    for limit in (limit for limit in limits if limit.kind in ("edge", "runaway")):
        far[limit.coordinate] = _FAR * limit.direction[limit.coordinate]
    near, values, jacobian = natural(theta), natural(far), natural.jacobian(theta)
    values = np.where(np.isnan(values) | (np.abs(values) < 1 / _FAR) & (values != near), 0, values)
    gone = np.zeros(len(values), bool)
    findings: list[tuple[Status, str]] = []

    def moved(directions: np.ndarray) -> np.ndarray:
        """The elements that these directions move, as against their size in any direction."""
        units = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        return np.linalg.norm(jacobian @ units.T, axis=1) > 1e-3 * np.linalg.norm(jacobian, axis=1)

    def names(which: np.ndarray) -> str:
        return quote([natural.name(i) for i in np.flatnonzero(which)[:8]])

    # Once every response is predicted for certain, nothing else has any influence.
    is_perfect = any(limit.kind == "separated" for limit in limits) and abs(summit.value) < 1e-4
    if is_perfect:
        limits = [limit for limit in limits if limit.kind in ("aliased", "separated")]
        values[:], gone[:] = np.nan, True
    for limit in limits:
        name = structure.coordinate_name(limit.coordinate)
        if limit.kind == "aliased":
            own = np.array([natural.name(i) == name for i in range(len(values))])
            column = np.linalg.norm(np.linalg.inv(structure.inputs.basis), axis=0)
            share = (
                np.abs(structure.inputs.basis[: limit.coordinate, limit.coordinate])
                * column[: limit.coordinate]
            )
            others = [structure.coordinate_name(j) for j in np.flatnonzero(share > 1e-6)]
            what = f"a combination of those of {quote(others)}" if others else "all zeros"
            text = f"The column of {name!r} is aliased: it is {what}. The estimates are those without it."
            values[own], gone = np.nan, gone | own
            findings.append(("unidentified", text))
        elif limit.kind == "separated":
            loose, running = moved(limit.loose), moved(limit.direction[None])
            values[loose], gone = np.nan, gone | loose
            values[running] = np.copysign(np.inf, jacobian @ limit.direction)[running]
            text = (
                f"Separation: the likelihood keeps rising as {names(running)} grow(s) without limit, "
                "because some responses are predicted perfectly, as those of a level with only zeros "
                "are. Remove or merge the term, or use posterior(), whose priors keep it finite."
            )
            findings.append(("diverged", text))
        elif limit.kind in ("ridge", "idle"):
            own = moved(limit.direction[None])
            loose = own | moved(limit.loose) if limit.kind == "ridge" else own
            gone |= loose
            if limit.kind == "idle" and any(
                other.kind in ("edge", "separated") for other in limits
            ):
                values[own & any(other.kind == "separated" for other in limits)] = np.nan
                findings.append(
                    ("boundary", f"At that limit, {name!r} has no influence on the likelihood.")
                )
                continue
            values[loose] = np.nan
            rest = f", as {names(loose & ~own)} can make up for it" * bool((loose & ~own).any())
            text = (
                f"{name!r} is not identified by these data: all its values fit equally well{rest}."
            )
            findings.append(("unidentified", text))
        else:
            alone = theta.copy()
            alone[limit.coordinate] = far[limit.coordinate]
            back = theta.copy()
            back[limit.coordinate] = structure.start[limit.coordinate]
            ends = natural(alone)
            with np.errstate(invalid="ignore"):
                at_end = ~np.isclose(natural(back), ends, rtol=1e-9) & (
                    np.isinf(ends) | _is_pinned(natural, alone)
                )
            gone |= at_end
            if limit.kind == "runaway" or _spreads_effects(structure, theta, limit):
                loose = (moved(limit.loose) if limit.loose.size else at_end) & ~at_end
                values[loose], gone = np.nan, gone | loose
                text = (
                    f"{name!r} diverges: the likelihood keeps rising as it grows, as it does when each "
                    "cluster's responses are all alike. Use posterior(), whose priors keep it finite."
                )
                findings.append(("diverged", text))
            else:
                shown = {natural.name(i): values[i] for i in np.flatnonzero(at_end)[:3]}
                where = ", ".join(f"{key} = {value:g}" for key, value in shown.items()) or repr(
                    name
                )
                text = (
                    f"The maximum is on the boundary: {where}. The other estimates are those of the "
                    "simpler model that this leaves."
                )
                findings.append(("boundary", text))
    is_peak = np.isfinite(summit.value) and (spectrum(-summit.hessian)[0] > 0).all()
    if not (summit.converged and is_peak) and not any(s == "diverged" for s, _ in findings):
        text = "The search did not reach a maximum. Give the parameters an initval nearer the data."
        findings.append(("failed", text))
        gone[:] = True
    jacobian[gone] = np.nan
    status = max((s for s, _ in findings), key=SEVERITY.index, default="converged")
    return Verdict(values, jacobian, status, tuple(dict.fromkeys(text for _, text in findings)))


def _is_pinned(natural: Natural, theta: np.ndarray) -> np.ndarray:
    """The elements that no parameter can move, once one of them is at its limit."""
    return np.nan_to_num(np.abs(natural.jacobian(theta))).max(axis=1) < 100 / _FAR


def _spreads_effects(structure: Structure, theta: np.ndarray, limit: Limit) -> bool:
    """Whether going further makes the effects larger without bound."""
    before, after = structure.spread(theta + np.outer([0, 3], limit.direction))
    return bool((after > 2 * before).any())
