"""The mean of what is predicted, and its interval."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pgmm.algebra.expression import Expr
from pgmm.algebra.functions import log, log1p
from pgmm.inference.errors.errors import Errors
from pgmm.inference.fitted.effects import undetermined
from pgmm.inference.fitted.link import Link
from pgmm.inference.fitted.new_data import Data
from pgmm.inference.maximum.solution import Solution
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.results.facts import Support
from pgmm.results.wald import t_quantile
from pgmm.structure.responses.predictors import is_linear
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import Traced, has_effects
from pgmm.structure.tracing.tracer import Tracer

Scale = Literal["response", "link"]
Cluster = Literal["known", "new", "either", "population", "zero"]
_MAX_NODES = 400
_RARE = 4.0  # sds, beyond which effects are too rare to move an average

type Moments = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Prediction:
    """``x`` is the linear predictor of the rows in ``data``, or their mean if that takes more."""

    solution: Solution
    errors: Errors
    link: Link
    tracer: Tracer
    x: Traced
    data: Data
    cluster: Cluster
    prob: float

    def columns(self, scale: Scale) -> dict[str, np.ndarray]:
        """The ``mean``, and the ``lower`` and ``upper`` ends of its interval."""
        if scale == "response" and not self.link.has_inverse:
            return self.without_predictor(self.tracer, self.x)
        return self.response(self.x) if self.needs_inverse(scale) else self.linear(self.x)

    def expectation(self, scale: Scale) -> Callable[[np.ndarray], np.ndarray]:
        """That ``mean`` as a function of ``theta``."""
        if self.needs_inverse(scale):
            return self.averager(self.x)
        return lambda theta: self.moments(self.x, theta, False)[0]

    def needs_inverse(self, scale: Scale) -> bool:
        link = self.link
        return scale == "response" and link.has_inverse and link.predictor is not link.mean

    def conditional(
        self, theta: np.ndarray, with_uncertainty: bool = True
    ) -> ConditionalDistribution:
        """The fitted effects, which vary only ``with_uncertainty``, then as many new ones.

        A smooth belongs to no cluster, so it stays as fitted whichever clusters are asked for.
        """
        structure, spread = self.solution.structure, float(self.cluster != "zero")
        is_fitted, mean = (
            np.zeros(2 * structure.effects.size, bool),
            np.zeros(2 * structure.effects.size),
        )
        is_known = self.cluster in ("known", "either")
        is_fitted[slice(structure.effects.size) if is_known else _smooths(structure)] = True
        if not is_fitted.any():
            return ConditionalDistribution(mean, lambda a, b: (a == b) * spread)
        fitted = self.solution.integral.conditional(theta)
        mean[is_fitted] = fitted.mean[is_fitted[: len(fitted.mean)]]

        def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            known, result = is_fitted[a] & is_fitted[b], (a == b) * spread
            result[known] = fitted.covariance(a[known], b[known]) if with_uncertainty else 0
            return result

        return ConditionalDistribution(mean, covariance)

    def smooth_variance(self, x: Traced, theta: np.ndarray) -> np.ndarray | float:
        """The part of the conditional variance that no average over clusters removes."""
        if not len(_smooths(self.solution.structure)):
            return 0.0
        return np.maximum(self.moments(x, theta)[1] - self.moments(x, theta, False)[1], 0)

    def moments(self, x: Traced, theta: np.ndarray, with_uncertainty: bool = True) -> Moments:
        return self.conditional(theta, with_uncertainty).moments(self.solution.structure, x, theta)

    def half_width(
        self,
        function: Callable[[np.ndarray], np.ndarray],
        own: Callable[[np.ndarray], Any] = lambda theta: 0.0,
    ) -> np.ndarray:
        """Of the interval for a function of the parameters, with any variance of its ``own``."""
        variance, df = self.errors.spread(lambda theta: (function(theta), own(theta)))
        return t_quantile(self.prob, df) * np.sqrt(variance)

    def linear(self, x: Traced) -> dict[str, np.ndarray]:
        def moments(theta: np.ndarray) -> Moments:
            mean, variance = self.moments(x, theta)
            if self.cluster == "population":
                variance = 0 * variance + self.smooth_variance(x, theta)
            return mean, variance

        variance, df = self.errors.spread(moments)
        sd = np.sqrt(variance)
        lost = undetermined(self.solution, lambda theta: moments(theta)[0], sd)
        mean, sd = np.where(lost, np.nan, [moments(self.solution.theta)[0], sd])
        half = t_quantile(self.prob, df) * sd
        return {"mean": mean, "sd": sd, "lower": mean - half, "upper": mean + half}

    def inverse(self, theta: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return self.link.inverse(self.solution.structure, self.data, theta, eta)

    def support(self, mean: np.ndarray) -> Support:
        if self.link.is_probability:
            return Support(0, 1)
        return (
            Support(0)
            if self.link.family not in ("normal", "t") and not (mean < 0).any()
            else Support()
        )

    def response(self, x: Traced) -> dict[str, np.ndarray]:
        theta, eta = self.solution.theta, self.linear(x)
        average = self.averager(x)
        mean = average(theta) + 0 * self.inverse(theta, eta["mean"])  # NaN where that is
        support = self.support(mean)
        if self.cluster == "population":
            return self.around(average, mean, support, x)
        # The image of the predictor's interval, which for a monotone link is that of its ends.
        ends = self.inverse(theta, eta["lower"]), self.inverse(theta, eta["upper"])
        if self.link.family == "gamma":  # past the pole of the inverse link, there is no end
            ends = np.where(ends[0] < 0, np.inf, ends[0]), ends[1]
        moved = theta + self.errors.axes.sum(axis=0)
        is_fixed = np.allclose(self.inverse(moved, eta["lower"]), ends[0], 1e-6, 0, equal_nan=True)
        if is_fixed and self.link.family != "categorical":
            return {"mean": mean, "lower": np.minimum(*ends), "upper": np.maximum(*ends)}
        # Otherwise the effects' part and the parameters' part of each side add in quadrature.
        low = high = centre = support.free(self.inverse(theta, eta["mean"]))
        quantile = (eta["upper"] - eta["mean"]) / np.maximum(eta["sd"], 1e-300)
        half = quantile * np.sqrt(self.moments(x, self.errors.theta)[1])
        for share in np.linspace(-1, 1, 9):
            image = support.free(self.inverse(theta, eta["mean"] + share * half))
            low, high = np.minimum(low, image), np.maximum(high, image)
        shared = self.half_width(
            lambda theta: support.free(self.inverse(theta, self.moments(x, theta)[0]))
        )
        with np.errstate(invalid="ignore"):
            lower = support.back(centre - np.sqrt((centre - low) ** 2 + shared**2))
            upper = support.back(centre + np.sqrt((high - centre) ** 2 + shared**2))
        return {"mean": mean, "lower": lower, "upper": upper}

    def averager(self, x: Traced) -> Callable[[np.ndarray], np.ndarray]:
        """The mean over new effects, by the trapezoid rule, which suits any width of the link."""
        thetas = self.solution.theta, self.errors.theta
        widest = max(float(np.sqrt(self.moments(x, at, False)[1].max())) for at in thetas)
        if widest and self.link.family == "gamma":
            self._check_average(x)
        reach = 6.5 + min(widest, 6) * (not self.link.is_probability)  # exp(eta) leans upward
        count = int(min(2 * reach * max(widest, 1) / 0.8, _MAX_NODES))
        nodes = np.linspace(-reach, reach, count) if widest else np.zeros(1)
        weights = np.exp(-(nodes**2) / 2) / np.exp(-(nodes**2) / 2).sum()

        def average(theta: np.ndarray) -> np.ndarray:
            mean, variance = self.moments(x, theta, False)
            sd, pairs = np.sqrt(variance), zip(nodes, weights, strict=True)
            return np.asarray(sum(w * self.inverse(theta, mean + node * sd) for node, w in pairs))

        return average

    def _check_average(self, x: Traced) -> None:
        """The inverse link has a pole, across which there is no average."""
        theta = self.solution.theta
        mean, variance = self.moments(x, theta, False)
        if (self.inverse(theta, mean - _RARE * np.sqrt(variance)) < 0).any():
            raise ValueError(
                f"The mean of {self.link.name!r} over new clusters does not exist: under its link, "
                "some of their effects give an infinite or a negative one. Use cluster='zero', "
                "scale='link', or the log link."
            )

    def around(
        self,
        function: Callable[[np.ndarray], np.ndarray],
        mean: np.ndarray,
        support: Support,
        x: Traced,
    ) -> dict[str, np.ndarray]:
        """The delta method's interval, on a scale like that of ``x``, which keeps it in range."""
        centre = support.free(mean)
        half = self.half_width(
            lambda theta: support.free(function(theta)),
            lambda theta: self.smooth_variance(x, theta),
        )
        half = np.where(np.isinf(centre), 0, half)
        return {
            "mean": mean,
            "lower": support.back(centre - half),
            "upper": support.back(centre + half),
        }

    def without_predictor(self, tracer: Tracer, x: Traced) -> dict[str, np.ndarray]:
        """Where the effects take several ways to the mean, its log or logit is taken as normal."""
        if is_linear(x) and (has_effects(x) or not self.link.is_probability):
            return self.linear(x)

        def average(theta: np.ndarray) -> np.ndarray:
            return self.moments(x, theta, False)[0]

        mean = average(self.solution.theta)
        support = self.support(mean)

        def freed(m: Expr) -> Expr:
            return log(m) - log1p(-m) if self.link.is_probability else log(m)

        unbounded = x if support.is_line else tracer.arrays.map(freed, x)
        free = self.linear(unbounded)
        mean = mean + 0 * free["mean"]
        if self.cluster == "population":
            return self.around(average, mean, support, unbounded)
        return {"mean": mean} | {key: support.back(free[key]) for key in ("lower", "upper")}


def _smooths(structure: Structure) -> np.ndarray:
    """The coefficients of basis functions: effects behind a field of more values than they."""
    fields = structure.fields.members if structure.fields else ()
    smooths = (field.sources for field in fields if field.size > len(field.sources))
    return np.concatenate([np.zeros(0, int), *smooths])
