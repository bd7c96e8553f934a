"""Maximum likelihood on a structure, before any labels are attached."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pgmm.inference.maximum.limits import Limit, find_maximum
from pgmm.inference.maximum.newton import Optimum, maximise
from pgmm.inference.maximum.quasi import fixed_point
from pgmm.inference.maximum.runaway import hidden_runaway
from pgmm.inference.maximum.search import free_directions
from pgmm.inference.maximum.slopes import Orthogonal
from pgmm.inference.maximum.verdict import SEVERITY, SOUND, Estimands, Status, Verdict, judge
from pgmm.integrators.aghq import AGHQ
from pgmm.integrators.base import Integral, Method
from pgmm.integrators.choice import applies, exact_integral
from pgmm.integrators.quasi import Quasi
from pgmm.structure.checks import explain_infinite
from pgmm.structure.structure import Structure

_PILOT_ROWS = 20_000
_QUADRATIC = 0.05  # a step in theta over which one Newton step is all but exact
MATTERS = 0.1  # standard errors by which the exact likelihood must move an estimate to be mentioned


@dataclass(frozen=True)
class Solution:
    """A method's maximum on one structure."""

    method: Method
    integral: Integral
    optimum: Optimum
    limits: list[Limit]
    natural: Estimands
    verdict: Verdict

    @property
    def structure(self) -> Structure:
        return self.integral.structure

    @property
    def theta(self) -> np.ndarray:
        return self.optimum.theta

    @property
    def is_sound(self) -> bool:
        """Whether every estimate stands, as it does on the boundary too."""
        return self.verdict.status in SOUND

    @cached_property
    def covariance(self) -> np.ndarray:
        """Of ``theta``. It is zero along the limits, which are held."""
        return self.optimum.covariance()

    @cached_property
    def se(self) -> np.ndarray:
        """Along `Estimands`, by the delta method. NaN where there is none."""
        jacobian = self.verdict.jacobian
        return np.sqrt(((jacobian @ self.covariance) * jacobian).sum(axis=1))


def solve(structure: Structure, method: Method, start: np.ndarray | None = None) -> Solution:
    """Maximise the method's likelihood, and say what kind of maximum it is."""
    if isinstance(method, Quasi):
        return _judged(method, *fixed_point(structure, method, start))
    integral = method.bind(structure)
    if (other := Orthogonal.of(structure)) and (guide := solve(other.structure, method)).is_sound:
        optimum, limits = other.back(guide.optimum, guide.limits)
        start = optimum.theta
        integral.refine(start)
        # The likelihoods agree unless the user has added to the formula's model.
        is_same = np.isclose(integral.values(start[None]).sum(), optimum.value, 1e-6, 1e-3)
        if limits is not None and is_same:
            return _judged(method, integral, optimum, limits)
    start = _pilot(structure, method) if start is None else start
    return _judged(method, integral, *find_maximum(integral, start))


def _pilot(structure: Structure, method: Method) -> np.ndarray:
    """A start from a sample of the clusters, which saves most passes over a large data set."""
    rows = sum(term.size for term in structure.terms)
    step = min(rows // _PILOT_ROWS, structure.clusters.count // 100, 31)
    if step < 4 or (sample := structure.thinned(step)) is None:
        return structure.start
    unit = np.eye(len(structure.start))
    directions = free_directions(len(unit), list(unit[list(structure.aliased)]))
    integral = method.bind(sample)
    optimum = maximise(
        integral.expand, structure.start, ~structure.is_untransformed, directions, 0.1, 12
    )
    # The sample may lack what pins a parameter down, such as a rare level.
    known = optimum.converged and (optimum.covariance().diagonal() < 1)
    return np.where(known, optimum.theta, structure.start)


def _judged(method: Method, integral: Integral, optimum: Optimum, limits: list[Limit]) -> Solution:
    structure = integral.structure
    if not np.isfinite(optimum.value):
        explain_infinite(structure)
    natural = Estimands(structure)
    return Solution(method, integral, optimum, limits, natural, judge(natural, optimum, limits))


def against_exact(solution: Solution) -> tuple[Solution, Integral]:
    """The solution with a word on how far the exact likelihood would move it, if that matters.

    An approximation can also have a sound-looking maximum where the true likelihood has none. Also
    returns the exact integral.
    """
    method, structure, theta = solution.method, solution.structure, solution.theta
    if method.is_exact or not np.isfinite(solution.optimum.value):
        return solution, solution.integral
    if not applies(AGHQ(), structure):
        if solution.is_sound and (way := hidden_runaway(solution.integral, theta)) is not None:
            limits = [*solution.limits, Limit("runaway", way, np.eye(len(theta)))]
            solution = _judged(method, solution.integral, solution.optimum, limits)
        return solution, solution.integral
    exact = exact_integral(solution.integral, theta)
    own, other, se = solution.verdict, *_exact_verdict(solution, exact)
    if other.status in ("diverged", "unidentified") and _is_worse(other.status, own.status):
        lost = ~np.isfinite(other.values)
        values = np.where(lost, other.values, own.values)
        jacobian = np.where(lost[:, None], np.nan, own.jacobian)
        messages = (f"The maximum of {method!r} is an artefact of its error.", *other.messages)
        return replace(solution, verdict=Verdict(values, jacobian, other.status, messages)), exact
    with np.errstate(invalid="ignore", divide="ignore"):
        shifts = np.nan_to_num(np.abs(other.values - own.values) / se, nan=0, posinf=0)
    if shifts.max(initial=0) < MATTERS:
        return solution, exact
    i = int(shifts.argmax())
    text = (
        f"Under the exact likelihood the estimates would move by up to {shifts[i]:.2g} standard "
        f"errors ({solution.natural.name(i)!r}, from {own.values[i]:.4g} to "
        f"{other.values[i]:.4g}). Use AGHQ()."
    )
    return replace(solution, verdict=replace(own, messages=(*own.messages, text))), exact


def _is_worse(status: Status, than: Status) -> bool:
    return SEVERITY.index(status) > SEVERITY.index(than)


def _exact_verdict(solution: Solution, exact: Integral) -> tuple[Verdict, np.ndarray]:
    """The exact likelihood's verdict and standard errors, by the least work that settles them."""
    theta, verdict, covariance = solution.theta, solution.verdict, solution.covariance
    exact.refine(theta)
    is_vague = (covariance.diagonal()[~solution.structure.is_untransformed] > 1).any()
    if verdict.status == "converged" and not is_vague:
        gradient = exact.expand(theta, False).gradient
        step = covariance @ gradient
        is_sharp = max(np.abs(step).max(initial=0), covariance.max(initial=0) ** 0.5) < _QUADRATIC
        if is_sharp or step @ gradient < (MATTERS / 2) ** 2:
            return replace(verdict, values=solution.natural(theta + step)), solution.se
    is_interior = not is_vague and all(limit.kind == "aliased" for limit in solution.limits)
    best = solve(solution.structure, AGHQ(), theta if is_interior else None)
    return best.verdict, np.where(np.isnan(best.se), solution.se, best.se)
