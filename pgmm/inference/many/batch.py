"""Search for the maxima of many responses together, and settle those that are plain to see."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pgmm.inference.errors.errors import Errors
from pgmm.inference.errors.options import Options
from pgmm.inference.estimation import uses_reml
from pgmm.inference.many import errors, peaks
from pgmm.inference.many.free import read_free
from pgmm.inference.many.natural import Natural
from pgmm.inference.many.newton import Objective, Points, climb, opening_step
from pgmm.inference.many.outcomes import Outcomes
from pgmm.inference.many.restricted import Restricted
from pgmm.inference.many.swap import Swap
from pgmm.inference.maximum.locate import UNIT_SD
from pgmm.inference.maximum.newton import CONVERGED
from pgmm.inference.maximum.space import SearchSpace
from pgmm.inference.maximum.verdict import SEVERITY
from pgmm.inference.restricted.coefficients import Coefficients, absorbed
from pgmm.integrators.aghq import AGHQ
from pgmm.integrators.base import Method
from pgmm.integrators.batched.free_response import Free
from pgmm.integrators.batched.likelihoods import Likelihoods, PackedDesign
from pgmm.integrators.clusters.control import allowance, ladder
from pgmm.integrators.design import has_small_clusters
from pgmm.integrators.gaussian.normal_form import is_linear_gaussian
from pgmm.integrators.laplace import Laplace
from pgmm.integrators.linked.pattern import MAX_INNER
from pgmm.kernel.rows.rules import hermite_rule
from pgmm.results.wald import Wald
from pgmm.structure.concavity import is_concave, is_quadratic
from pgmm.structure.redundancy import redundant_directions

# Past these sizes a fit's own arithmetic outweighs Python's, or another engine is quicker.
_MAX_PARAMETERS, _MAX_EFFECTS_BY_RULE, _MAX_GAUSSIAN_ROWS = 40, 2, 4000
_NEAR = 0.05  # a gain in the log likelihood over which the rules' errors stay as they were
_ROUNDS = 4
_ROUGH = 1e-2  # a Newton decrement at which to look up and check the rules
_FEW_ROWS = 5000  # up to which a finer rule costs little
_GOOD_RULE = 3e-4  # the error of a fixed rule, up to which its frames may be taken to stand still
_LARGE_SD = 10.0  # on a link's scale, from which an sd may be running away


@dataclass
class _Found:
    """The responses that are still in the batch, at their maxima."""

    likelihoods: Any  # `Likelihoods`, or their `Restricted` form
    points: Points
    error: np.ndarray

    def take(self, is_kept: np.ndarray) -> _Found:
        if not is_kept.any():
            raise _NoneLeft
        return _Found(
            self.likelihoods.take(is_kept), self.points.take(is_kept), self.error[is_kept]
        )

    @property
    def members(self) -> np.ndarray:
        return np.arange(len(self.error))


class Settled(NamedTuple):
    """Some responses' ``places`` and `Outcomes`, their estimates, and the parts of `Errors`."""

    places: np.ndarray
    records: np.ndarray
    theta: np.ndarray
    centre: np.ndarray
    axes: np.ndarray
    wald: Wald

    def errors(self, i: int) -> Errors:
        return Errors("", self.centre[i], self.theta[:0], self.axes[i], self.wald.member(i))


class _NoneLeft(Exception):
    """Every response needs the whole search."""


class Batch:
    """For small independent clusters whose log density is concave, by quadrature or Laplace."""

    def __init__(self, free: Free, outcomes: Outcomes, method: Method, options: Options) -> None:
        self.free, self.outcomes, self.options = free, outcomes, options
        self.space = SearchSpace.of(free.structure)
        self.structure = structure = self.space.structure
        self.design, self.coefficients = PackedDesign(free, structure), Coefficients.of(structure)
        self.is_linear = is_linear_gaussian(structure)
        self.is_closed = is_quadratic(structure)  # so that Laplace's method is exact
        self.is_controlled = method.is_exact and not self.is_closed
        self.tol = method.tol if isinstance(method, AGHQ) and method.is_exact else AGHQ().tol
        self.nodes = 1 if self.is_closed else getattr(method, "nodes", 1)
        self.budget = allowance(self.tol, structure.clusters.count) * self.is_controlled

    @classmethod
    def of(cls, swap: Swap, outcomes: Outcomes, method: Method, options: Options) -> Batch | None:
        """``None`` for a model or a method that is fitted one response at a time."""
        structure = swap.structure
        if type(method) not in (AGHQ, Laplace) or method.needs_own_parameters:
            return None
        most = MAX_INNER if is_quadratic(structure) else _MAX_EFFECTS_BY_RULE
        is_small = has_small_clusters(structure, most) and len(structure.start) <= _MAX_PARAMETERS
        if not (is_small and structure.is_independent):
            return None
        if is_linear_gaussian(structure) and structure.rows > _MAX_GAUSSIAN_ROWS:
            return None
        if len(redundant_directions(structure)):
            return None
        free = read_free(swap)
        if free is None or not is_concave(free.structure, free.structure.generic_theta):
            return None
        if not np.array_equal(free.structure.is_coefficient, structure.is_coefficient):
            return None
        return cls(free, outcomes, method, options)

    @cached_property
    def gives_estimates(self) -> bool:
        """False where every fit needs a remark or other errors, so that it gives only maxima."""
        has_both = self.coefficients.which.any() and self.coefficients.others.any()
        is_plain = not self.structure.aliased and not absorbed(self.structure)
        return bool(has_both and is_plain and errors.serves(self.outcomes.structure, self.options))

    @property
    def cells(self) -> int:
        """About how many numbers a response takes: its rows, and its scores at several points."""
        size, points = self.structure.inputs.size, (1 + self.coefficients.others.sum()) ** 2
        scores = (self.design.packs.cluster.size + 8 * size) * size
        return int(self.design.cells + 2 * len(self.free.floor) + points * scores)

    def settle(self, responses: np.ndarray) -> Settled | None:
        """The fits of those responses that it can settle, if there are any."""
        with np.errstate(all="ignore"), suppress(_NoneLeft, np.linalg.LinAlgError):
            usable, found = self._maxima(responses)
            if not (self.is_closed or self.is_controlled):
                found = self._against_exact(found)
            return self._estimates(found, responses, usable)
        return None

    def maxima(self, responses: np.ndarray) -> np.ndarray:
        """The highest log likelihoods, with NaN for those that it cannot settle."""
        values = np.full(len(responses), np.nan)
        with np.errstate(all="ignore"), suppress(_NoneLeft, np.linalg.LinAlgError):
            usable, found = self._maxima(responses)
            if self.nodes not in (None, 1):
                found = self._against_exact(found)
            values[usable[found.likelihoods.responses]] = found.points.here.value
        return values

    def _maxima(self, responses: np.ndarray) -> tuple[np.ndarray, _Found]:
        """The places of the responses that were tried, and the ordinary maxima with no rival."""
        (usable,) = np.nonzero((responses >= self.free.floor).all(axis=1))
        if not len(usable):
            raise _NoneLeft
        loaded = self.design.load(responses if len(usable) == len(responses) else responses[usable])
        likelihoods = Likelihoods(self.design, loaded, self._rules)
        if self.is_controlled and self.structure.rows <= _FEW_ROWS:
            likelihoods.levels += 1  # the first rule's Hessian can be off by a percent in an sd
        found = _at(likelihoods, self._starts(len(usable)))
        found = _at(likelihoods, opening_step(self.structure, found.points))
        if not self.is_closed:
            climb(likelihoods.expand, self.structure, found.points, found.members, _ROUGH)
        found = self._settled(found, self.is_controlled)
        return usable, found.take(peaks.is_alone(found.likelihoods, found.points))

    @property
    def _rules(self) -> Sequence[np.ndarray] | None:
        dimension = self.structure.clusters.dimension
        if self.nodes is None:
            return ladder(dimension)
        return None if self.nodes == 1 else [hermite_rule(int(self.nodes), dimension)]

    def _starts(self, count: int) -> np.ndarray:
        start = self.structure.start.copy()
        start[list(self.structure.aliased)] = 0
        for factor in self.space.factors:
            root = factor.read(start)
            shape = np.eye(len(root)) if factor.block.is_triangular else np.where(root < 0, -1, 1)
            factor.write(start, (np.abs(root).max() if self.is_linear else UNIT_SD) * shape)
        return np.tile(start, (count, 1))

    def _settled(self, found: _Found, is_controlled: bool) -> _Found:
        """From near the peaks to the ordinary ones themselves, with rules that are good there."""
        points, pending = found.points, found.members
        is_peak = np.zeros(len(pending), bool)
        for _ in range(_ROUNDS):
            if is_controlled:
                pending = self._refine(found, pending)
            before, is_peak[pending] = points.here.value[pending], False
            has_ended = climb(found.likelihoods.expand, self.structure, points, pending, CONVERGED)
            is_near = (points.here.value[pending] - before < _NEAR) | (not is_controlled)
            is_peak[pending[has_ended & is_near]] = True
            if not len(pending := pending[has_ended & ~is_near]):
                break
        is_peak &= self._hold_zeros(found.likelihoods.expand, points, CONVERGED)
        is_peak &= found.likelihoods.is_precise
        return found.take(is_peak & peaks.is_ordinary(self.structure, points, self.is_linear))

    def _refine(self, found: _Found, members: np.ndarray) -> np.ndarray:
        """Returns those of the ``members`` that have good rules."""
        points, likelihoods = found.points, found.likelihoods
        spread = self.structure.spread(points.theta[members]).max(axis=1, initial=0)
        if not len(members := members[(spread < _LARGE_SD) & points.here.is_finite[members]]):
            return members
        has_changed, gap = likelihoods.refine(members, points.theta[members], self.tol)
        found.error[members], is_good = np.abs(gap), np.isfinite(gap)
        if len(changed := members[has_changed & is_good]):
            points.here.put(changed, likelihoods.expand(changed, points.theta[changed]))
        return members[is_good]

    def _hold_zeros(self, objective: Objective, points: Points, tolerance: float) -> np.ndarray:
        """Hold the factors' columns that are zero. False where the rest then has no peak."""
        points.is_held = peaks.zero_columns(self.structure, points, self.budget)
        curvatures = points.here.curvatures
        (moved,) = np.nonzero(np.vecdot(points.theta**2 * points.is_held, curvatures) > CONVERGED)
        points.theta[points.is_held] = 0
        is_peak = np.ones(len(points.theta), bool)
        if len(moved):
            points.here.put(moved, objective(moved, points.theta[moved]))
            is_peak[moved] = climb(objective, self.structure, points, moved, tolerance)
        return is_peak

    def _against_exact(self, found: _Found) -> _Found:
        """With the error measured, and without those whose exact maximum is not ordinary."""
        rules = ladder(self.structure.clusters.dimension)
        exact = _at(found.likelihoods.by(rules), found.points.theta)
        is_kept = np.isin(found.members, self._refine(exact, exact.members))
        found.error = np.abs(exact.points.here.value - found.points.here.value) + exact.error
        if self.nodes != 1:
            return found.take(is_kept & (found.error < _GOOD_RULE))
        ordinary = self._settled(exact.take(is_kept), True).likelihoods.responses
        return found.take(np.isin(found.likelihoods.responses, ordinary))

    def _estimates(self, found: _Found, responses: np.ndarray, usable: np.ndarray) -> Settled:
        rule, is_reml = self.options.rule(self.is_linear), uses_reml(self.options, self.structure)
        top = found  # where the errors are measured
        if is_reml or rule == "satterthwaite":
            top = self._restricted(found)
            found = found.take(np.isin(found.likelihoods.responses, top.likelihoods.responses))
        places, points = usable[found.likelihoods.responses], (top if is_reml else found).points
        shown = at_top = Natural.of(self.space, self.outcomes, points)
        if points is not top.points:
            at_top = Natural.of(self.space, self.outcomes, top.points)
        axes, wald = errors.of(rule, top.likelihoods, top.points, self.free, responses[places])
        variance, df = wald.each(at_top.jacobian @ axes.mT)
        is_missing = shown.has_no_se | at_top.has_no_se
        is_sound = (
            shown.is_reached & at_top.is_reached & (np.isfinite(variance) | is_missing).all(1)
        )

        records, is_singular = self.outcomes.failed(len(places)), points.is_held.any(axis=1)
        records["status"] = np.where(is_singular, *map(SEVERITY.index, ("boundary", "converged")))
        records["log_marginal"], records["error"] = found.points.here.value, found.error
        records["estimate"] = shown.values
        records["se"], records["df"] = np.where(is_missing, np.nan, [np.sqrt(variance), df])
        centre = np.where(self.coefficients.which, shown.theta, at_top.theta)
        parts = places, records, shown.theta, centre, axes @ at_top.back.mT
        places, records, theta, centre, axes = (x[is_sound] for x in parts)
        return Settled(places, records, theta, centre, axes, wald.member(is_sound))

    def _restricted(self, found: _Found) -> _Found:
        """The ordinary peaks of the restricted likelihoods."""
        objective = Restricted(found.likelihoods.take(found.members), self.coefficients)
        top = self._settled(_at(objective, found.points.theta), self.is_controlled)
        # From a variance of zero, the climb may have missed a peak that lies further out.
        was_singular = found.likelihoods.responses[found.points.is_held.any(axis=1)]
        is_alone = ~np.isin(top.likelihoods.responses, was_singular)
        if len(due := np.flatnonzero(~is_alone)):
            is_alone[due] = peaks.comes_back(
                top.likelihoods, top.points.peaks(self.structure), due, self._starts(len(due))
            )
        return top.take(is_alone)


def _at(likelihoods: Likelihoods | Restricted, theta: np.ndarray) -> _Found:
    here = likelihoods.expand(np.arange(len(theta)), theta)
    points = Points(theta.copy(), here, peaks.is_aliased(likelihoods.structure, len(theta)))
    return _Found(likelihoods, points, np.zeros(len(theta)))
