"""The interval of what is predicted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmm.algebra.expression import Expr
from pgmm.algebra.functions import log, log1p
from pgmm.inference.errors.errors import STEP, Errors
from pgmm.inference.errors.reach import Reach
from pgmm.inference.fitted.effects import undetermined
from pgmm.inference.fitted.expectation import Expectation, Moments, shared_effects
from pgmm.inference.fitted.means.delta import axes_of_effects
from pgmm.results.facts import Support
from pgmm.results.wald import t_quantile
from pgmm.structure.responses.predictors import is_linear
from pgmm.structure.tracing.arrays import Traced, has_effects


@dataclass(frozen=True)
class Prediction:
    """The expected response of some ``rows``, with intervals of the probability ``prob``."""

    rows: Expectation
    errors: Errors
    prob: float

    def columns(self, of_predictor: bool) -> dict[str, np.ndarray]:
        """The ``mean``, and the ``lower`` and ``upper`` ends of its interval."""
        if not (of_predictor or self.rows.link.has_inverse):
            return self.without_predictor(self.rows.x)
        is_plain = of_predictor or not self.rows.needs_inverse
        return self.linear(self.rows.x) if is_plain else self.response(self.rows.x)

    def smooth_variance(self, x: Traced, theta: np.ndarray) -> np.ndarray | float:
        """The part of the conditional variance that no average over clusters removes."""
        if not shared_effects(self.rows.solution.structure).any():
            return 0.0
        return np.maximum(self.rows.moments(x, theta)[1] - self.rows.moments(x, theta, False)[1], 0)

    def half_width(
        self,
        function: Callable[[np.ndarray], np.ndarray],
        own: Callable[[np.ndarray], Any] = lambda theta: 0.0,
    ) -> np.ndarray:
        """Of the interval for a function of the parameters, with any variance of its ``own``."""
        variance, df = self.errors.spread(lambda theta: (function(theta), own(theta)))
        return t_quantile(self.prob, df) * np.sqrt(variance)

    def linear(self, x: Traced) -> dict[str, np.ndarray]:
        def moments(theta: np.ndarray, is_rough: bool) -> np.ndarray:
            effects = replace(self.rows.effects(theta), is_rough=is_rough)
            mean, variance = effects.moments(self.rows.solution.structure, x, theta)
            if self.rows.cluster == "population":
                variance = 0 * variance + self.smooth_variance(x, theta)
            return np.array([mean, variance])

        def nearby(theta: np.ndarray) -> Moments:
            """The moments' change is that of a rule with few nodes."""
            is_centre = np.array_equal(theta, self.errors.theta)
            mean, variance = at_centre if is_centre else moments(theta, True) + gap
            return mean, variance

        solution, at_centre = self.rows.solution, moments(self.errors.theta, False)
        gap = 0 if is_linear(x) else at_centre - moments(self.errors.theta, True)
        variance, df = self.errors.spread(nearby, Reach.of(solution.structure, [x]))
        sd = np.sqrt(variance)
        lost = undetermined(solution, lambda theta: moments(theta, False)[0], sd)
        is_centre = np.array_equal(solution.theta, self.errors.theta)
        mean = (at_centre if is_centre else moments(solution.theta, False))[0]
        mean, sd = np.where(lost, np.nan, [mean, sd])
        half = t_quantile(self.prob, df) * sd
        return {"mean": mean, "sd": sd, "lower": mean - half, "upper": mean + half}

    def support(self, mean: np.ndarray) -> Support:
        if self.rows.link.is_probability:
            return Support(0, 1)
        return (
            Support(0)
            if self.rows.link.family not in ("normal", "t") and not (mean < 0).any()
            else Support()
        )

    def response(self, x: Traced) -> dict[str, np.ndarray]:
        theta, eta = self.rows.solution.theta, self.linear(x)
        mean = self.rows.mean(theta) + 0 * self.rows.inverse(
            theta, eta["mean"]
        )  # NaN where that is
        support = self.support(mean)
        if self.rows.cluster == "population":
            return self.around(mean, support)
        # The image of the predictor's interval, which for a monotone link is that of its ends.
        ends = self.rows.inverse(theta, eta["lower"]), self.rows.inverse(theta, eta["upper"])
        if self.rows.link.family == "gamma":  # past the pole of the inverse link, there is no end
            ends = np.where(ends[0] < 0, np.inf, ends[0]), ends[1]
        moved = theta + self.errors.axes.sum(axis=0)
        is_fixed = np.allclose(
            self.rows.inverse(moved, eta["lower"]), ends[0], 1e-6, 0, equal_nan=True
        )
        if is_fixed and self.rows.link.family != "categorical":
            return {"mean": mean, "lower": np.minimum(*ends), "upper": np.maximum(*ends)}
        # Otherwise the effects' part and the parameters' part of each side add in quadrature.
        low = high = centre = support.free(self.rows.inverse(theta, eta["mean"]))
        quantile = (eta["upper"] - eta["mean"]) / np.maximum(eta["sd"], 1e-300)
        half = quantile * np.sqrt(self.rows.moments(x, self.errors.theta)[1])
        for share in np.linspace(-1, 1, 9):
            image = support.free(self.rows.inverse(theta, eta["mean"] + share * half))
            low, high = np.minimum(low, image), np.maximum(high, image)
        shared = self.half_width(
            lambda theta: support.free(self.rows.inverse(theta, self.rows.moments(x, theta)[0]))
        )
        with np.errstate(invalid="ignore"):
            lower = support.back(centre - np.sqrt((centre - low) ** 2 + shared**2))
            upper = support.back(centre + np.sqrt((high - centre) ** 2 + shared**2))
        return {"mean": mean, "lower": lower, "upper": upper}

    def around(self, mean: np.ndarray, support: Support) -> dict[str, np.ndarray]:
        """The delta method's interval for a population's mean, on a scale without bounds."""
        solution, theta, centre, own = self.rows.solution, self.errors.theta, support.free(mean), 0
        if (is_shared := self.rows.is_fitted).any():
            smooths = solution.integral.conditional(theta).mean[is_shared]
            here = support.free(self.rows.mean(theta, smooths))
            for axis in axes_of_effects(solution, theta, np.flatnonzero(is_shared)):
                there = support.free(self.rows.mean(theta, smooths + STEP * axis))
                own += ((there - here) / STEP) ** 2
        half = self.half_width(lambda theta: support.free(self.rows.mean(theta)), lambda _: own)
        half = np.where(np.isinf(centre), 0, half)
        return {
            "mean": mean,
            "lower": support.back(centre - half),
            "upper": support.back(centre + half),
        }

    def without_predictor(self, x: Traced) -> dict[str, np.ndarray]:
        """Where the effects take several ways to the mean, its log or logit is taken as normal."""
        if is_linear(x) and (has_effects(x) or not self.rows.link.is_probability):
            return self.linear(x)

        mean = self.rows.mean(self.rows.solution.theta)
        support = self.support(mean)

        def freed(m: Expr) -> Expr:
            return log(m) - log1p(-m) if self.rows.link.is_probability else log(m)

        unbounded = x if support.is_line else self.rows.tracer.arrays.map(freed, x)
        free = self.linear(unbounded)
        mean = mean + 0 * free["mean"]
        if self.rows.cluster == "population":
            return self.around(mean, support)
        return {"mean": mean} | {key: support.back(free[key]) for key in ("lower", "upper")}
