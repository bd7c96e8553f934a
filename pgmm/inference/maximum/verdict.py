"""Estimates on the natural scale, with a status and messages in the user's own names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from pgmm.inference.maximum.estimands import Estimands
from pgmm.inference.maximum.newton import Optimum
from pgmm.inference.maximum.records import Limit
from pgmm.structure.concavity import is_quadratic
from pgmm.structure.pymc.roles import quote
from pgmm.structure.responses.response import is_mean_parameter
from pgmm.structure.terms.blocks import Block
from pgmm.structure.terms.dense_products import chain, exceeds

type Status = Literal["converged", "boundary", "diverged", "unidentified", "failed"]

SOUND = ("converged", "boundary")  # the statuses with which every estimate stands
SEVERITY: tuple[Status, ...] = ("converged", "boundary", "unidentified", "diverged", "failed")
_ROUNDING = 1e-10  # relative to an estimate
_GROWTH = 0.02  # a relative change, over half the way back, of what has no finite limit
_LOG_STEP = 0.1  # the least change of a log over that way
_OF_MEAN = 1e-3  # the share of a direction from which it moves a response's mean
_SIMPLER = "The other estimates are those of the simpler model that this leaves."


@dataclass(frozen=True)
class Verdict:
    """``values`` lie along `Estimands`, and ``jacobian`` is NaN for one with no standard error."""

    values: np.ndarray
    jacobian: np.ndarray
    status: Status
    messages: tuple[str, ...]


@dataclass(frozen=True)
class _Cause:
    status: Status
    message: str


def judge(estimands: Estimands, optimum: Optimum, limits: Sequence[Limit]) -> Verdict:
    estimates = _Estimates(estimands, optimum, limits)
    explain = {
        "aliased": estimates.aliased,
        "separated": estimates.separated,
        "singular": estimates.singular,
        "edge": estimates.edge,
        "exact": estimates.exact,
        "runaway": estimates.runaway,
        "ridge": estimates.ridge,
        "idle": estimates.idle,
    }
    causes = [explain[limit.kind](limit) for limit in estimates.limits]
    is_peak = np.isfinite(optimum.value) and exceeds(-optimum.hessian)
    if not (optimum.converged and is_peak) and all(x.status != "diverged" for x in causes):
        text = (
            "The search did not reach a maximum. Try a simpler model, or use posterior(), whose "
            "priors steady it."
        )
        causes.append(_Cause("failed", text))
        estimates.has_no_se[:] = True
    status = SEVERITY[max((SEVERITY.index(cause.status) for cause in causes), default=0)]
    jacobian = np.where(estimates.has_no_se[:, None], np.nan, estimates.jacobian)
    messages = tuple(dict.fromkeys(cause.message for cause in causes if cause.message))
    return Verdict(estimates.values, jacobian, status, messages)


def ends_reached(
    reached: np.ndarray, halfway: np.ndarray, supports: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which elements are on their way from ``halfway`` to an end of their range, and those ends."""
    floor, ceiling = supports
    with np.errstate(invalid="ignore"):
        change = reached - halfway
        size, distance = np.abs(change), np.abs(reached)
        end = np.where(change > 0, ceiling, floor)
        # What has no end of its range to go to grows for ever, or else shrinks to zero.
        is_growing = np.isinf(end) & (size > np.maximum(_GROWTH * distance, _LOG_STEP))
        end = np.where(np.isinf(end) & ~is_growing, 0, end)
        is_near = np.abs(end - reached) <= 2.1 * size
    is_moving = size > 4 * np.spacing(distance)
    return is_moving & (is_near | is_growing) & (floor < ceiling), end


def is_tied(moves: np.ndarray, se: np.ndarray, supports: np.ndarray) -> np.ndarray:
    """Which elements depend on what stands in for a zero, by their ``moves`` (element, zero)."""
    return (np.abs(moves).max(axis=-1) > 0.05 * se + 1e-13) & np.less(*supports)


class _Estimates:
    """The estimates, as each limit moves some to the end of their range and strikes others out."""

    def __init__(self, estimands: Estimands, optimum: Optimum, limits: Sequence[Limit]) -> None:
        self.estimands, self.structure, self.theta = estimands, estimands.structure, optimum.theta
        self.limits, self.kinds = limits, {limit.kind for limit in limits}
        self.reached, self.jacobian = estimands(self.theta), estimands.jacobian(self.theta)
        self.values, self.has_no_se = self.reached.copy(), np.zeros(len(self.reached), bool)
        self.optimum = optimum
        # Once every response is predicted for certain, nothing else has any influence.
        if "separated" in self.kinds and abs(optimum.value) < 1e-4:
            self.limits = [limit for limit in limits if limit.kind in ("aliased", "separated")]
            self._strike(~self.has_no_se)

    @cached_property
    def se(self) -> np.ndarray:
        variances = (chain(self.jacobian, self.optimum.covariance()) * self.jacobian).sum(axis=1)
        return np.sqrt(np.abs(variances))

    @cached_property
    def _column_sizes(self) -> np.ndarray:
        return np.linalg.norm(np.linalg.inv(self.structure.inputs.basis), axis=0)

    def _strike(self, which: np.ndarray) -> None:
        self.values[which] = np.nan
        self.has_no_se |= which

    def _moved(self, directions: np.ndarray) -> np.ndarray:
        """The elements that these directions move, as against their size in any direction."""
        units = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        along = np.linalg.norm(self.jacobian @ units.T, axis=1)
        return along > 1e-3 * np.linalg.norm(self.jacobian, axis=1)

    def _changed(self, steps: np.ndarray) -> np.ndarray:
        """The elements that differ after any of these steps, by a part of their standard error."""
        changes = np.abs(self.estimands(self.theta + steps) - self.reached).max(axis=0)
        return changes > 1e-2 * self.se + _ROUNDING * np.abs(self.reached)

    def _carry_to_end(self, direction: np.ndarray) -> np.ndarray:
        """Put at the end of its range each element that is on its way there, and say which."""
        halfway = self.estimands(self.theta - direction / 2)
        ended, end = ends_reached(self.reached, halfway, self.estimands.supports)
        ended &= ~np.isnan(self.values)
        self.values[ended] = end[ended]
        self.has_no_se |= ended
        return ended

    def _shown(self, which: np.ndarray) -> list[int]:
        """Those of the elements that a message names."""
        shown = which & self.estimands.is_shown
        return np.flatnonzero(shown if shown.any() else which).tolist()

    def _names(self, which: np.ndarray) -> str:
        return quote([self.estimands.name(i) for i in self._shown(which)[:8]])

    def _equations(self, which: np.ndarray) -> str:
        shown = np.flatnonzero(which & self.estimands.is_shown)[:3]
        return ", ".join(f"{self.estimands.name(i)} = {self.values[i]:g}" for i in shown)

    def _subject(self, limit: Limit) -> str:
        """What a limit's direction chiefly moves."""
        if self.structure.is_covariance[limit.coordinate]:
            name, _ = self.structure.parameters.owner(limit.coordinate)
            if not self.estimands.is_shown[self.estimands.vector.slices[name]].any():
                return self.estimands.name(self._shown(self._moved(limit.direction[None]))[0])
        return self.structure.coordinate_name(limit.coordinate)

    def aliased(self, limit: Limit) -> _Cause:
        j, basis, name = limit.coordinate, self.structure.inputs.basis, self._subject(limit)
        self._strike(self.estimands.names == name)
        shares = np.abs(basis[:j, j]) * self._column_sizes[:j]
        others = [self.structure.coordinate_name(int(i)) for i in np.flatnonzero(shares > 1e-6)]
        what = f"a combination of those of {quote(others)}" if others else "all zeros"
        text = (
            f"The column of {name!r} is aliased: it is {what}. The estimates are those without it."
        )
        return _Cause("unidentified", text)

    def separated(self, limit: Limit) -> _Cause:
        running = self._moved(limit.direction[None])
        self._strike(self._moved(limit.null_space))
        self.values[running] = np.copysign(np.inf, self.jacobian @ limit.direction)[running]
        # A probability of a structural zero that vanishes, or a dispersion, leaves a simpler model.
        of_mean = limit.direction * is_mean_parameter(self.structure)
        if np.linalg.norm(of_mean) < _OF_MEAN * np.linalg.norm(limit.direction):
            what = self._equations(running)
            return _Cause("boundary", f"The maximum is on the boundary: {what}. {_SIMPLER}")
        text = (
            f"Separation: there is no finite estimate of {self._names(running)}, because some "
            "responses are predicted perfectly, as those of a level with only zeros are. Remove or "
            "merge the term, or use posterior(), whose priors keep it finite."
        )
        return _Cause("diverged", text)

    def singular(self, limit: Limit) -> _Cause:
        ended = self._carry_to_end(limit.direction)
        moves = self.jacobian @ limit.null_space.T
        self.has_no_se |= is_tied(moves, self.se, self.estimands.supports)
        # The others are even in what stands in for zero, so half their slope takes them to zero.
        self.values += np.where(self.has_no_se, 0, self.jacobian @ limit.direction / 2)
        block, equations = self.structure.blocks[limit.block], self._equations(ended)
        if block.effects.shape[1] == 1:
            text = f"The maximum is on the boundary: {equations or repr(block.name)}. {_SIMPLER}"
            return _Cause("boundary", text)
        terms = self._terms(block)
        text = (
            f"The maximum is on the boundary: the covariance of {quote(terms)} is singular, with "
            f"rank {limit.rank} of {len(terms)}{f' ({equations})' if equations else ''}. {_SIMPLER}"
        )
        return _Cause("boundary", text)

    def _terms(self, block: Block) -> list[str]:
        """A block's effects as the user knows them, such as ``u_subject[days]``."""
        structure, terms = self.structure, []
        shown = dict(zip(structure.effects.shapes, structure.user_effects, strict=True))
        for first, last in zip(block.effects[0], block.effects[-1], strict=True):
            name, at = structure.effects.owner(first)
            shape = structure.effects.shapes[name] or (1,)
            places = np.unravel_index([at, at + last - first], shape)
            if shown[name] in structure.named and structure.named[shown[name]].shape == shape:
                name = shown[name]
            dims = zip(structure.labels.dims(name, shape), shape, places, strict=True)
            labels = [str(structure.labels.coords(d, n)[i]) for d, n, (i, j) in dims if i == j]
            terms.append(f"{name}[{', '.join(labels)}]" if labels else name)
        return terms

    def edge(self, limit: Limit) -> _Cause:
        j = limit.coordinate
        outward = limit.direction * max(1, abs(self.theta[j] - self.structure.start[j]))
        before, after = self.structure.spread(self.theta + np.outer([0, 3], limit.direction))
        ended = self._carry_to_end(outward)
        if (after > 2 * before).any():
            return self._diverges(limit)
        if "ridge" in self.kinds and not ended.any():  # it has no estimate to put on the boundary
            return _Cause("boundary", "")
        what = self._equations(ended) or repr(self._subject(limit))
        return _Cause("boundary", f"The maximum is on the boundary: {what}. {_SIMPLER}")

    def exact(self, limit: Limit) -> _Cause:
        ended = self._carry_to_end(limit.direction)
        response, effects = (
            quote(self.structure.roles.likelihood),
            list(self.structure.user_effects),
        )
        text = (
            f"{response} does not vary within the groups of {quote(effects)}, beyond what the "
            f"fixed effects explain. So it has no residual variance ({self._equations(ended)}), "
            "and the likelihood has no maximum. Keep one row for each group, and drop its effect."
        )
        return _Cause("diverged", text)

    def runaway(self, limit: Limit) -> _Cause:
        ended = self._carry_to_end(limit.direction)
        self._strike(self._moved(limit.null_space) & ~ended)
        return self._diverges(limit)

    def _diverges(self, limit: Limit) -> _Cause:
        text = (
            f"{self._subject(limit)!r} diverges: the likelihood keeps rising as the effects' "
            "spread grows, as it does when each cluster's responses are all alike. Use "
            "posterior(), whose priors keep it finite."
        )
        return _Cause("diverged", text)

    def ridge(self, limit: Limit) -> _Cause:
        name, changed = self._subject(limit), self._changed(limit.null_space)
        is_subject = self.estimands.names == name
        others = changed & ~is_subject & self.estimands.is_shown
        self._strike(changed | is_subject)
        rest = f", as {self._names(others)} can make up for it" if others.any() else ""
        text = f"{name!r} is not identified by these data: all its values fit equally well{rest}."
        structure, j = self.structure, limit.coordinate
        is_residual = not (structure.is_covariance[j] or structure.is_coefficient[j])
        if is_residual and others.any() and structure.derived(is_quadratic):
            text += (
                " The effects already give each row a variance of its own: drop them or the "
                "residual, which in a formula is dispersion='~ 0'."
            )
        return _Cause("unidentified", text)

    def idle(self, limit: Limit) -> _Cause:
        name, own = self._subject(limit), self._moved(limit.direction[None])
        if not self.kinds & {"singular", "edge", "separated"}:
            self._strike(own)
            text = f"{name!r} is not identified by these data: all its values fit equally well."
            return _Cause("unidentified", text)
        self.has_no_se |= own
        if "separated" in self.kinds:
            self._strike(own)
        return _Cause("boundary", f"At that limit, {name!r} has no influence on the likelihood.")
