"""The exact posterior, by whichever of two samplers is forecast to cost less.

Importance sampling weighs each proposal of the parameters by an unbiased estimate of its
likelihood. NUTS moves the parameters and the effects together, in the frame of their Laplace
approximation. Costs are counts of operations and never times, so a seed fixes the choice.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pgmm.inference.bayes import chains
from pgmm.inference.bayes.draws import Draws, Request, resampled
from pgmm.inference.bayes.importance import FEWEST, Importance, pilot_size
from pgmm.inference.bayes.mode import Approximation
from pgmm.inference.bayes.regions import MATTERS, Regions, find_regions
from pgmm.inference.bayes.spikes import is_rough, widened
from pgmm.inference.bayes.targets import RandomTarget
from pgmm.integrators.base import Integral
from pgmm.integrators.gaussian.integral import has_closed_form
from pgmm.integrators.laplace import Laplace
from pgmm.integrators.linked.sparse_laplace import SparseLaplace
from pgmm.integrators.unbiased.joint import Frame, FramedDensity, obstacle
from pgmm.integrators.unbiased.likelihood import Estimator
from pgmm.integrators.unbiased.parts import NoMachineCode, Parts
from pgmm.integrators.unbiased.tuning import RandomLikelihood
from pgmm.integrators.unbiased.units import Units
from pgmm.structure.structure import Structure

_GRADIENTS = 100  # that NUTS needs for an effective draw, with its warm-up and its diagnosis
_PYTENSOR = 30  # how much slower it is on PyTensor's density, if there is no program of pgmm's
_FITTING = 1.5e5  # the cost of fitting the proposal, for each parameter and pilot draw
_PREFERRED = 20  # what importance sampling may cost instead, where it alone gives the right answer
_SECOND_TRY = 5  # and what it may cost after an unsound run of NUTS
_NEAR_MODES = 3  # sds between two modes of the effects, up to which NUTS moves between them
_CLIMBS = 1000  # about the evaluations that dispersed starts take


def guide(structure: Structure) -> Integral:
    """Laplace's integral, whose mode and curvature only place the samplers."""
    # For several effects a cluster, the kernel's exact Hessian takes seconds to compile.
    if structure.clusters.dimension > 2 and not has_closed_form(structure):
        return SparseLaplace(structure)
    return Laplace().bind(structure)


class Exact:
    """The pilot, after which `draw` chooses."""

    def __init__(self, parts: Parts, mode: Approximation, request: Request) -> None:
        self.parts, self.request = parts, request
        estimator = Estimator(parts, Units.clusters(parts))
        self.size, self._obstacle = max(request.size, FEWEST), obstacle(parts)
        gradient = estimator.gradient_cost + 2 * len(mode.mean) ** 2 + 2e4
        self.nuts_cost = self.size * _GRADIENTS * gradient * (_PYTENSOR if self._obstacle else 1)
        self._place(estimator, mode)
        if not self.likelihood.is_concave and is_rough(self.target, mode):
            self._place(estimator, widened(self.target, mode))

    def _place(self, estimator: Estimator, mode: Approximation) -> None:
        """Centre the estimate of the likelihood on this Gaussian of the parameters."""
        self.mode, request = mode, self.request
        self.likelihood = RandomLikelihood(estimator, mode.mean, mode.triangular(), request.rng)
        self.target = RandomTarget(self.likelihood, request.progressbar)
        if self.likelihood.has_several_modes:
            self.likelihood.most_cost = self.nuts_cost * _PREFERRED / self.size
            self.likelihood.tune_near_mean()

    def draw(self) -> Draws:
        """Raises `NoMachineCode` if only NUTS on PyTensor's density is left."""
        likelihood, request = self.likelihood, self.request
        can_climb = _CLIMBS * likelihood.cost < self.nuts_cost
        regions = find_regions(self.target, self.mode, request.rng, can_climb)
        is_preferred = regions.elsewhere > MATTERS or likelihood.reach > _NEAR_MODES
        found = self._by_importance(regions, self.nuts_cost * (_PREFERRED if is_preferred else 1))
        if found is None:
            if self._obstacle:
                raise NoMachineCode(self._obstacle)
            found = self._by_nuts(regions)
            if found.messages and not is_preferred:
                found = self._by_importance(regions, self.nuts_cost * _SECOND_TRY) or found
        return replace(found, messages=found.messages + regions.messages)

    def _by_importance(self, regions: Regions, budget: float) -> Draws | None:
        """None if it would cost more than the ``budget``, or its weights stay uneven."""
        likelihood, request, count = self.likelihood, self.request, len(self.mode.mean)
        budget -= _FITTING * count * pilot_size(count) * (1 + count / 25)
        likelihood.most_cost = budget / self.size
        if not (regions.is_placed and likelihood.cost < likelihood.most_cost):
            return None
        likelihood.tune_near_mean()
        if np.isinf(likelihood.variance):
            return None
        sampler = Importance(self.target, regions.proposal(), request.rng)
        most = min(likelihood.most_cost / likelihood.cost, 50)
        if (run := sampler.sample(request.size, request.keep, most)) is None:
            return None
        found = resampled(self.target, run, request)
        plan = f"Importance sampling of the parameters{self._points()}{self._modes(regions)}."
        return replace(found, attrs=found.attrs | {"plan": plan})

    def _points(self) -> str:
        estimator, points = self.likelihood.estimator, self.likelihood.points
        pattern = estimator.pattern
        if not pattern.size:
            return ", as the model has no effects"
        if estimator.is_gaussian:
            return ", with the effects integrated out exactly, as they are normal given the data"
        inner = f"{points.lattice} random points for each of {pattern.inner.count:,} clusters"
        drawn = pattern.size - pattern.inner_size * bool(points.lattice)
        outer = f"{points.draws} random draws of {drawn:,} effects"
        used = [outer] * (points.draws > 1) + [inner] * bool(points.lattice)
        return f", each with an unbiased likelihood from {' and '.join(used)}"

    @staticmethod
    def _modes(regions: Regions) -> str:
        count = len(regions.log_masses)
        return f", across {count} modes" if count > 1 else ""

    def _by_nuts(self, regions: Regions) -> Draws:
        mode, likelihood = regions.peaks[0].mode, self.likelihood
        frame = Frame.at(likelihood.estimator, mode.mean, mode.triangular(), likelihood.start)
        found = chains.draw(FramedDensity(self.parts, frame), self.parts.structure, self.request)
        plan = (
            "NUTS on the parameters and the effects together, in the frame of their Laplace "
            "approximation, because importance sampling would cost more."
        )
        messages = found.messages + regions.beyond_a_chain()
        if not likelihood.choices:
            messages += (
                "Given the parameters, the effects have separate modes, between which NUTS does "
                "not move. Identify the model, as by positive priors.",
            )
        return replace(found, attrs=found.attrs | {"plan": plan}, messages=messages)
