"""Maximum likelihood on a structure, before any labels are attached."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pgmm.inference.maximum.estimands import Estimands
from pgmm.inference.maximum.locate import Located, Wrap, in_own_coordinates, locate, relocate
from pgmm.inference.maximum.maximum import polished
from pgmm.inference.maximum.quasi import fixed_point
from pgmm.inference.maximum.records import Maximum
from pgmm.inference.maximum.step import positive_inverse
from pgmm.inference.maximum.verdict import SEVERITY, SOUND, Status, Verdict, judge
from pgmm.integrators.abilities import ClosedIntegral, OuterModeIntegral, own_starts
from pgmm.integrators.base import Integral
from pgmm.integrators.choice import default_method, exact_integral
from pgmm.integrators.quasi import Quasi
from pgmm.structure.checks.data import explain_infinite
from pgmm.structure.structure import Structure

_QUADRATIC = 0.05  # a step in theta over which one Newton step is all but exact
# Steps toward the exact maximum must each halve the last. The first is short in standard errors or
# in theta. The last is short in standard errors, or a small share of the first.
_CHORDS, _MOST_SES, _NEARLY_QUADRATIC, _LAST_STEP, _LAST_SHARE = 4, 2.0, 0.25, 0.15, 0.05
_STEEPEST = 100.0  # the slope of a rule's error in theta, relative to that error
MATTERS = 0.1  # standard errors by which the exact likelihood must move an estimate to be mentioned


@dataclass(frozen=True)
class Solution(Located):
    """A method's maximum on one structure, with a verdict on it."""

    method: Any
    estimands: Estimands
    verdict: Verdict

    @cached_property
    def integral(self) -> Integral:
        """In the model's own coordinates. That of ``maximum``, in the search's, costs nothing."""
        if self.space.structure is self.structure:
            return self.maximum.integral
        return self.method.at(self.structure, self.theta)

    def influence(self) -> np.ndarray:
        """How far each cluster's score moves ``theta``: (cluster, parameter)."""
        found = self.maximum.optimum
        scores = self.maximum.integral.scores(found.theta) @ found.directions
        return scores @ positive_inverse(-found.hessian) @ self.optimum.directions.T

    def moved_to(self, found: Maximum) -> Solution | None:
        """The solution at another maximum in the same space, if the model can get there."""
        located = in_own_coordinates(self.space, found)
        return None if located is None else judged(self.method, located)

    def resolved(self, wrap: Wrap) -> Solution:
        """The maximum of what ``wrap`` makes of the likelihood, from the peaks already seen."""
        found = self.maximum
        start = own_starts(wrap(found.integral)).scoring_step(found.theta)
        start = found.theta if start is None else start
        rivals = list(found.rivals)
        if any(limit.is_boundary for limit in found.limits):
            guess = own_starts(found.integral).first_guess()
            rivals.append(self.space.structure.start if guess is None else guess)
        other = relocate(self.space, found.integral, start, rivals, wrap)
        return judged(self.method, other or locate(self.structure, self.method, wrap=wrap))

    @property
    def is_sound(self) -> bool:
        """Whether every estimate stands, as it does on the boundary too."""
        return self.verdict.status in SOUND

    @property
    def is_usable(self) -> bool:
        """Whether the search ended at parameters that describe the data, if only some of them."""
        status, kinds = self.verdict.status, {limit.kind for limit in self.limits}
        spread_diverged = status == "diverged" and ("separated" not in kinds or "runaway" in kinds)
        return status != "failed" and not spread_diverged

    @cached_property
    def covariance(self) -> np.ndarray:
        """Of ``theta``. It is zero along the limits, which are held."""
        return self.optimum.covariance()

    @cached_property
    def se(self) -> np.ndarray:
        """Along `Estimands`, by the delta method. NaN where there is none."""
        jacobian = self.verdict.jacobian
        return np.sqrt(((jacobian @ self.covariance) * jacobian).sum(axis=1))


def solve(structure: Structure, method: Any, start: np.ndarray | None = None) -> Solution:
    """Maximise the method's likelihood, and say what kind of maximum it is."""
    find = fixed_point if isinstance(method, Quasi) else locate
    return judged(method, find(structure, method, start))


def judged(method: Any, found: Located) -> Solution:
    if not np.isfinite(found.optimum.value):
        explain_infinite(found.structure)
    estimands = Estimands(found.structure)
    verdict = judge(estimands, found.optimum, found.limits)
    parts = found.space, found.maximum, found.optimum, found.limits
    return Solution(*parts, method, estimands, verdict)


def against_exact(solution: Solution) -> tuple[Solution, Integral]:
    """The solution with a word on how far the exact likelihood would move it, if that matters.

    An approximation can also have a sound-looking maximum where the true likelihood has none. Also
    returns the exact integral, in the search's coordinates.
    """
    method, found = solution.method, solution.maximum
    if isinstance(found.integral, ClosedIntegral) or not np.isfinite(found.value):
        return solution, found.integral
    if method.is_exact or method == default_method(solution.structure):
        return _with_remaining_error(solution, found.integral), found.integral
    exact = exact_integral(found.integral, found.theta).refined(found.theta)
    own, other, se = solution.verdict, *_exact_verdict(solution, exact)
    if other.status in ("diverged", "unidentified") and _is_worse(other.status, own.status):
        lost = ~np.isfinite(other.values)
        values = np.where(lost, other.values, own.values)
        jacobian = np.where(lost[:, None], np.nan, own.jacobian)
        messages = (f"The maximum of {method!r} is an artefact of its error.", *other.messages)
        return replace(solution, verdict=Verdict(values, jacobian, other.status, messages)), exact
    with np.errstate(invalid="ignore", divide="ignore"):
        shifts = np.nan_to_num(np.abs(other.values - own.values) / se, nan=0, posinf=0)
    # Some values are the same in every fit, such as the diagonal of a correlation matrix.
    shifts[np.isclose(other.values, own.values, rtol=1e-9, atol=0)] = 0
    if shifts.max(initial=0) < MATTERS:
        return _with_remaining_error(solution, exact), exact
    i = int(shifts.argmax())
    text = (
        f"Under the exact likelihood the estimates would move by up to {shifts[i]:.2g} standard "
        f"errors ({solution.estimands.name(i)!r}, from {own.values[i]:.4g} to "
        f"{other.values[i]:.4g}). Use {default_method(solution.structure)!r}."
    )
    return replace(solution, verdict=replace(own, messages=(*own.messages, text))), exact


def _with_remaining_error(solution: Solution, exact: Integral) -> Solution:
    """With a word on the error that even the default method cannot control, if that matters."""
    found, verdict = solution.maximum, solution.verdict
    if not (solution.is_sound and isinstance(exact, OuterModeIntegral)):
        return solution
    if (slope := exact.error_slope(found.theta)) is None:
        return solution
    covariance = found.optimum.covariance()
    shifts = np.abs(covariance @ slope) / np.sqrt(covariance.diagonal() + 1e-300)
    if shifts.max(initial=0) < MATTERS:
        return solution
    name, _ = solution.structure.parameters.owner(int(shifts.argmax()))
    text = (
        "The outer effects are too many or too far from normal to be sampled, so their integral is "
        f"an expansion. What it leaves out may move {name!r} by about {shifts.max():.1g} standard "
        "errors."
    )
    return replace(solution, verdict=replace(verdict, messages=(*verdict.messages, text)))


def _is_worse(status: Status, than: Status) -> bool:
    return SEVERITY.index(status) > SEVERITY.index(than)


def _exact_verdict(solution: Solution, exact: Integral) -> tuple[Verdict, np.ndarray]:
    """The exact likelihood's verdict and standard errors, by the least work that settles them."""
    theta, verdict, covariance = solution.theta, solution.verdict, solution.covariance
    is_vague = (covariance.diagonal()[~solution.structure.is_untransformed] > 1).any()
    if verdict.status == "converged" and not is_vague:
        found = solution.maximum.optimum
        gaps = exact.values(found.theta[None]) - solution.maximum.integral.values(found.theta[None])
        most = _STEEPEST * np.abs(gaps).sum() * covariance.max(initial=0) ** 0.5
        if solution.method.has_likelihood and most < MATTERS / 2:
            return verdict, solution.se
        if (step := _step_to_exact(solution, exact)) is not None:
            return replace(verdict, values=solution.estimands(theta + step)), solution.se
    is_interior = not is_vague and all(limit.kind == "aliased" for limit in solution.limits)
    best = None
    if type(exact.coarse()) is type(solution.maximum.integral):  # its search would repeat this one
        best = solution.moved_to(polished(solution.maximum, exact))
    structure = solution.structure
    best = best or solve(structure, default_method(structure), theta if is_interior else None)
    return best.verdict, np.where(np.isnan(best.se), solution.se, best.se)


def _step_to_exact(solution: Solution, exact: Integral) -> np.ndarray | None:
    """The way to the exact maximum by the method's own Hessian, if that soon gets there."""
    found, space = solution.maximum.optimum, solution.space
    inverse, theta, last = positive_inverse(-found.hessian), found.theta, np.inf
    enough = _LAST_STEP**2
    for count in range(_CHORDS):
        gradient = exact.expand(theta, False).gradient @ found.directions
        along = inverse @ gradient
        step = solution.optimum.directions @ along
        largest = max(np.abs(step).max(initial=0), solution.covariance.max(initial=0) ** 0.5)
        decrement, theta = along @ gradient, theta + found.directions @ along
        if count == 0:
            if largest < _QUADRATIC or decrement < (MATTERS / 2) ** 2:
                return step
            if not (decrement < _MOST_SES**2 or largest < _NEARLY_QUADRATIC):
                return None
            enough = max(enough, _LAST_SHARE**2 * decrement)
        if not decrement < last / 4:
            return None
        if decrement < enough:
            own = space.to_own(theta, solution.maximum.least_se) if space.factors else theta
            return None if own is None else own - solution.theta
        last = decrement
    return None
