"""Search for the maxima of many responses together, and settle those that are plain to see."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pgmm.inference.many import peaks
from pgmm.inference.many.free import Free
from pgmm.inference.many.likelihood import Likelihoods, PackedDesign
from pgmm.inference.many.natural import Natural
from pgmm.inference.many.newton import Objective, Points, climb, opening_step
from pgmm.inference.many.outcomes import Outcomes
from pgmm.inference.many.restricted import Restricted, Tops, added
from pgmm.inference.many.swap import Swap
from pgmm.inference.maximum.locate import UNIT_SD
from pgmm.inference.maximum.newton import CONVERGED, Forecast
from pgmm.inference.maximum.space import SearchSpace
from pgmm.inference.maximum.verdict import SEVERITY
from pgmm.inference.restricted.chart import Chart
from pgmm.inference.restricted.coefficients import Coefficients, absorbed
from pgmm.inference.restricted.errors import Errors
from pgmm.inference.restricted.local import FAR, NEAR, NEAR_LINEAR, SAME_RULES
from pgmm.inference.restricted.restrict import CLOSE, FEW_ROWS, ROUGH, ROUNDS
from pgmm.inference.restricted.singular import singular_slopes
from pgmm.integrators.aghq import AGHQ
from pgmm.integrators.base import Method
from pgmm.integrators.clusters.control import allowance, ladder
from pgmm.integrators.design import has_small_clusters
from pgmm.integrators.gaussian.normal_form import is_linear_gaussian
from pgmm.integrators.laplace import Laplace
from pgmm.integrators.linked.pattern import MAX_INNER
from pgmm.kernel.rows.rules import hermite_rule
from pgmm.results.wald import satterthwaite
from pgmm.structure.concavity import is_concave, is_quadratic

# Past these sizes a fit's own arithmetic outweighs Python's, or another engine is quicker.
_MAX_PARAMETERS, _MAX_EFFECTS_BY_RULE, _MAX_GAUSSIAN_ROWS = 40, 2, 4000
_NEAR = 0.05  # a gain in the log likelihood over which the rules' errors stay as they were
_ROUNDS = 4
_ROUGH = 1e-2  # a Newton decrement at which to look up and check the rules
_SAME_TOP = 0.02  # a distance over which a local model gives restricted estimates too
_GOOD_RULE = 3e-4  # the error of a fixed rule, up to which its frames may be taken to stand still
_LARGE_SD = 10.0  # on a link's scale, from which an sd may be running away


@dataclass
class _Found:
    """The responses that are still in the batch, at their maxima."""

    likelihoods: Likelihoods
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
    """Some responses' ``places`` and `Outcomes`, their estimates, and the fields of `Errors`."""

    places: np.ndarray
    records: np.ndarray
    theta: np.ndarray
    centre: np.ndarray
    coefficient_axes: np.ndarray
    other_axes: np.ndarray
    slopes: np.ndarray

    def errors(self, i: int) -> Errors:
        axes, no_elements = (self.coefficient_axes[i], self.other_axes[i]), self.theta[:0]
        return Errors(self.centre[i], no_elements, *axes, self.slopes[i])


class _NoneLeft(Exception):
    """Every response needs the whole search."""


class Batch:
    """For small independent clusters whose log density is concave, by quadrature or Laplace."""

    def __init__(self, free: Free, outcomes: Outcomes, method: Method, reml: bool | None) -> None:
        self.free, self.outcomes, self.reml = free, outcomes, reml
        self.space = SearchSpace.of(free.structure)
        self.structure = structure = self.space.structure
        self.design, self.coefficients = PackedDesign(free, structure), Coefficients.of(structure)
        self.chart = Chart(structure, np.flatnonzero(self.coefficients.others))
        self.is_linear = is_linear_gaussian(structure)
        self.is_closed = is_quadratic(structure)  # so that Laplace's method is exact
        self.is_controlled = method.is_exact and not self.is_closed
        self.tol = method.tol if isinstance(method, AGHQ) and method.is_exact else AGHQ().tol
        self.nodes = 1 if self.is_closed else getattr(method, "nodes", 1)
        self.budget = allowance(self.tol, structure.clusters.count) * self.is_controlled

    @classmethod
    def of(cls, swap: Swap, outcomes: Outcomes, method: Method, reml: bool | None) -> Batch | None:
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
        free = Free.of(swap)
        if free is None or not is_concave(free.structure, free.structure.generic_theta):
            return None
        if not np.array_equal(free.structure.is_coefficient, structure.is_coefficient):
            return None
        return cls(free, outcomes, method, reml)

    @cached_property
    def gives_estimates(self) -> bool:
        """False where every fit needs a remark, so that the batch gives only maxima."""
        has_both = self.coefficients.which.any() and self.coefficients.others.any()
        return bool(has_both and not self.structure.aliased and not absorbed(self.structure))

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
            return self._estimates(found, usable[found.likelihoods.responses])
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
        if self.is_controlled and self.structure.rows <= FEW_ROWS:
            likelihoods.levels += 1  # the first rule's Hessian can be off by a percent in an sd
        found = _at(likelihoods, self._starts(len(usable)))
        found = _at(likelihoods, opening_step(self.chart, found.points))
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

    def _estimates(self, found: _Found, places: np.ndarray) -> Settled:
        is_reml = self.reml or (self.is_linear and self.reml is None)
        if self.reml is False:
            points, is_sound = found.points, np.ones(len(found.error), bool)
            axes = points.axes
            tops = Tops(axes, axes[:, :0], np.zeros((len(axes), 0, *axes.shape[1:])), is_sound)
        else:
            points, tops, is_sound = self._restricted(found, is_reml)
        shown = at_top = Natural.of(self.space, self.outcomes, points)
        if not is_reml and points is not found.points:
            shown = Natural.of(self.space, self.outcomes, found.points)
        own, others = (x @ at_top.jacobian.mT for x in (tops.coefficient_axes, tops.other_axes))
        variance = (own**2).sum(axis=1) + (others**2).sum(axis=1)
        is_missing = shown.has_no_se | at_top.has_no_se
        is_sound &= (
            shown.is_reached & at_top.is_reached & (np.isfinite(variance) | is_missing).all(1)
        )
        variance[is_missing] = np.nan

        records = self.outcomes.failed(len(is_sound))
        is_singular = (points if is_reml else found.points).is_held.any(axis=1)
        records["status"] = np.where(is_singular, *map(SEVERITY.index, ("boundary", "converged")))
        records["log_marginal"], records["error"] = found.points.here.value, found.error
        records["estimate"], records["se"] = shown.values, np.sqrt(variance)
        rises = ((tops.slopes @ own[:, None]) * own[:, None]).sum(axis=2)
        records["df"] = satterthwaite((own**2).sum(axis=1), rises.swapaxes(0, 1))
        centre = np.where(self.coefficients.which, shown.theta, at_top.theta)
        own, others = (x @ at_top.back.mT for x in (tops.coefficient_axes, tops.other_axes))
        parts = places, records, shown.theta, centre, own, others, tops.slopes
        return Settled(*(x[is_sound] for x in parts))

    def _restricted(self, found: _Found, is_reml: bool) -> tuple[Points, Tops, np.ndarray]:
        """As `restrict`: the restricted peaks, or points that are within a short step of them."""
        structure, members, first, chart = self.structure, found.members, found.points, self.chart
        objective = Restricted(found.likelihoods.take(members), self.coefficients, chart)
        is_dear = structure.rows > FEW_ROWS and not is_reml
        objective.models = models = objective.local(
            members, first.theta, first.here, "linear"
        ).as_complete()
        here = added(first.here, models, first.theta)
        points = Points(first.theta.copy(), here, first.is_held.copy())
        is_sound = np.zeros(len(members), bool)
        if is_dear:
            is_sound = Tops.at(objective.which, models, points).is_within_a_step
        near = _SAME_TOP if is_reml else NEAR
        reach = NEAR_LINEAR * is_dear
        tolerance = CONVERGED if is_reml else ROUGH if is_dear else CLOSE
        points.is_held[pending := members[~is_sound]] = False
        for _ in range(ROUNDS if len(pending) else 0):

            def is_far(which: np.ndarray, now: Forecast) -> np.ndarray:
                return models.take(which).distance(now.theta) > FAR

            enough = tolerance if reach else ROUGH
            has_ended = climb(objective.expand, structure, points, pending, enough, is_far)
            distance = models.take(pending).distance(points.theta[pending])
            is_near = distance < reach
            is_sound[pending[has_ended & is_near]] = True
            if not len(pending := pending[is_left := has_ended & ~is_near]):
                break
            needs_rules = self.is_controlled & (is_reml | (distance[is_left] > SAME_RULES))
            pending, reach = self._measure_again(objective, points, pending, needs_rules), near
        is_sound &= self._hold_zeros(objective.expand, points, tolerance)
        is_sound &= peaks.is_ordinary(structure, points, self.is_linear)
        tops = self._tops(objective, points, is_sound)
        is_sound &= np.isfinite(tops.slopes).all(axis=(1, 2, 3))
        if is_reml and len(due := np.flatnonzero(is_sound & first.is_held.any(axis=1))):
            objective.models = None
            is_sound[due] = peaks.comes_back(objective, points, due, self._starts(len(due)))
        return points, tops, is_sound

    def _measure_again(
        self, objective: Restricted, points: Points, members: np.ndarray, needs_rules: np.ndarray
    ) -> np.ndarray:
        """Give them new models where they stand. Returns those that have good rules."""
        models, theta = objective.models, points.theta[members]
        assert models is not None
        own = added(points.here.take(members), models.take(members), theta, -1)
        is_good = np.ones(len(members), bool)
        if len(due := np.flatnonzero(needs_rules)):
            has_changed, gap = objective.inner.refine(members[due], theta[due], self.tol)
            is_good[due] = np.isfinite(gap)
            if len(again := due[has_changed & is_good[due]]):
                own.put(again, objective.inner.expand(members[again], theta[again]))
        models.put(
            members, objective.local(members, theta, own, self.chart.best_order).as_complete()
        )
        points.here.put(members, added(own, models.take(members), theta))
        return members[is_good]

    def _tops(self, objective: Restricted, points: Points, is_sound: np.ndarray) -> Tops:
        models, which = objective.models, objective.which
        assert models is not None
        tops = Tops.at(which, models, points)
        shortfall = tops.coefficient_axes[:, :0]
        if self.is_linear:  # whose expected cross-derivatives are zero
            tops.other_axes[..., which] = 0
        elif self.chart.is_correlated.any() and self.chart.best_order == "complete":
            shortfall = models.shortfall(points.theta, tops.other_axes) @ tops.coefficient_axes
        thetas = np.where(is_sound[:, None], points.theta, np.nan)
        parts = thetas, points.here.curvatures * ~points.is_held, len(which)
        return tops.extended(shortfall, singular_slopes(self.chart, objective.partial, *parts))


def _at(likelihoods: Likelihoods, theta: np.ndarray) -> _Found:
    here = likelihoods.expand(np.arange(len(theta)), theta)
    points = Points(theta.copy(), here, peaks.is_aliased(likelihoods.structure, len(theta)))
    return _Found(likelihoods, points, np.zeros(len(theta)))
