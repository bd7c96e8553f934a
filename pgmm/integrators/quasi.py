"""Penalised and marginal quasi-likelihood (Breslow and Clayton, 1993)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import ClassVar

import numpy as np

from pgmm.algebra.calculus import derivative, is_affine, substitute
from pgmm.algebra.expression import BIG, Expr, symbol, variable
from pgmm.algebra.functions import log
from pgmm.integrators.base import Integral, Method
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.laplace import Laplace
from pgmm.structure.errors import StructureError
from pgmm.structure.responses.exponential_family import ETA, ExponentialRows, exponential_rows
from pgmm.structure.structure import Structure
from pgmm.structure.terms.builder import TermBuilder
from pgmm.structure.terms.term import Term
from pgmm.structure.tracing.arrays import Column, Rows, evaluate

MAX_ROUNDS = 200
_SETTLED = 1e-11  # the weighted sum of the squared changes in the linear predictor
_STEP = 1.0  # the longest change in a row's predictor in one round, unless the link is linear
_STANDARD_NORMAL = -0.5 * symbol("effect", 0) ** 2


@dataclass(frozen=True, repr=False)
class Quasi(Method, ABC):
    """A weighted linear mixed model on the working response ``eta + (y - mean) / mean'``."""

    has_likelihood = False
    refuses: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("log_marginal", "posterior", "log_evidence", "marginalize"),
        "AGHQ() or Laplace(), which have a likelihood",
    )

    @abstractmethod
    def expansion_point(self, guide: Integral, theta: np.ndarray) -> np.ndarray:
        """The effects at which to linearise, given a model that ``guide`` solves."""

    def check(self, structure: Structure) -> None:
        try:
            for term in structure.terms:
                if term.role == "prior" and term.density is not _STANDARD_NORMAL:
                    raise StructureError(f"{term.source!r} is not normal")
            structure.derived(exponential_rows)
            Laplace().check(structure)
        except StructureError as error:
            raise StructureError(
                f"{self!r} needs an exponential-family response and normal effects, but {error}. "
                "Use AGHQ() or Laplace()."
            ) from None

    def linearised(self, structure: Structure, theta: np.ndarray) -> Linearised:
        """A first working model: for PQL, at the effects that Laplace's method finds."""
        return Linearised(
            structure, self, self.predictors(structure, Laplace().bind(structure), theta)
        )

    def predictors(
        self, structure: Structure, guide: Integral, theta: np.ndarray
    ) -> list[np.ndarray]:
        """Each response's linear predictor at the `expansion_point`."""
        effects = self.expansion_point(guide, theta)
        return [
            structure.evaluate(Rows((r.size,), (r.predictor,)), theta, effects)
            for r in structure.derived(exponential_rows)
        ]

    def at(self, structure: Structure, theta: np.ndarray) -> Linearised:
        """The working model that is linearised at its own effects, for these parameters."""
        self.check(structure)
        model = self.linearised(structure, theta)
        for _ in range(MAX_ROUNDS):
            before, model = model, model.advanced(theta)
            if model is before:
                return model
        raise ValueError(f"{self!r} does not settle at these parameters. Use Laplace().")


@dataclass(frozen=True, repr=False)
class PQL(Quasi):
    """Penalised quasi-likelihood: the model is linearised at the current effects.

    It has no likelihood, so a fit is scored by the exact one at its estimates. The dispersion
    stays at 1 where the family fixes it. On small binary clusters the sds come out too small.

    Examples
    --------
    >>> import pgmm
    >>> fit = pgmm.fit(pgmm.models.cbpp(), pgmm.PQL())
    >>> round(float(fit.estimates["sd_herd"]), 2)
    0.62
    """

    def expansion_point(self, guide: Integral, theta: np.ndarray) -> np.ndarray:
        return guide.conditional(theta).mean


@dataclass(frozen=True, repr=False)
class MQL(Quasi):
    """Marginal quasi-likelihood: like `PQL`, but linearised where the effects are at their mean.

    Its coefficients are close to the population-averaged ones, and not to the model's own.

    Examples
    --------
    >>> import pgmm
    >>> fit = pgmm.fit(pgmm.models.cbpp(), pgmm.MQL())
    >>> round(float(fit.estimates["sd_herd"]), 2)
    0.62
    """

    def expansion_point(self, guide: Integral, theta: np.ndarray) -> np.ndarray:
        return guide.structure.effects_start


class Linearised:
    """The working model at some ``predictors``, which Laplace's method solves exactly.

    It has a distribution of the effects, and no likelihood of the model itself.
    """

    def __init__(self, structure: Structure, method: Quasi, predictors: list[np.ndarray]) -> None:
        self.structure, self.method, self.predictors = structure, method, predictors
        self.working = Laplace().bind(_working_structure(structure, predictors))

    def advanced(self, theta: np.ndarray) -> Linearised:
        """The model linearised where this one points: this same one, if that has not moved."""
        structure, change, moved = self.structure, 0.0, []
        responses = structure.derived(exponential_rows)
        targets = self.method.predictors(structure, self.working, theta)
        for response, old, new in zip(responses, self.predictors, targets, strict=True):
            weight = _frozen(response.weight * _precision(response), _column(old, 0))
            weights = structure.evaluate(Rows((response.size,), (weight,)), theta)
            if (weights < 0).any():
                raise StructureError(
                    f"{self.method!r} has led the mean of {response.name!r} out of its range. Use "
                    "a link that keeps it in, such as the log or the logit."
                )
            change += np.sum(weights * (new - old) ** 2)
            limit = np.inf if is_affine(response.mean, "eta") else _STEP
            moved.append(old + np.clip(new - old, -limit, limit))
        return Linearised(structure, self.method, moved) if change > _SETTLED else self

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        return self.working.conditional(theta)

    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """As an integral's, with NaN for the likelihood."""
        values, effects = self.working.sample(thetas, rng)
        return np.full_like(values, np.nan), effects


def _working_structure(structure: Structure, predictors: list[np.ndarray]) -> Structure:
    builder = TermBuilder(structure.is_untransformed, structure.effects, structure.is_standard)
    for response, eta in zip(structure.derived(exponential_rows), predictors, strict=True):
        density = _working_density(response, eta)
        builder.add(response.name, "likelihood", density, response.size, None)
    for prior in structure.priors:
        parameters = [structure.inputs.expressions[j] for j in prior.inputs]
        builder.add_prior(prior.name, prior.precision, prior.effects, parameters)
    found = builder.finish(structure.inputs.basis)
    priors: list[Term] = [term for term in structure.terms if term.role == "prior"]
    terms = (*found.terms, *priors)
    parts = {name: getattr(found, name) for name in ("inputs", "blocks", "fields", "priors")}
    return replace(structure, terms=terms, **parts)


def _precision(response: ExponentialRows) -> Expr:
    """One over the variance of the working response."""
    return derivative(response.mean, ETA) ** 2 / response.variance


def _working_density(response: ExponentialRows, eta: np.ndarray) -> Expr:
    """The normal log density of the working response, expanded about ``eta``.

    Its constant is left out where no parameter is in it: for a surprising row it is huge.
    """
    here, serial = _column(eta, 0), count(1)

    def frozen(x: Expr) -> Expr:
        return _frozen(x, here, next(serial))

    precision, weight = _precision(response), response.weight
    residual = (response.y - response.mean) / derivative(response.mean, ETA)
    shift = response.predictor - here
    if precision.kinds <= {"data", "eta"}:
        slope, curvature = frozen(weight * precision * residual), frozen(weight * precision)
        return slope * shift - 0.5 * curvature * shift**2
    precision = frozen(precision)
    return 0.5 * weight * (log(precision) - precision * (frozen(residual) - shift) ** 2)


def _frozen(x: Expr, eta: Expr, serial: int = 1) -> Expr:
    """``x`` at the column ``eta``: itself a column, unless it holds parameters."""
    x = substitute(x, {ETA: eta})
    if x.kinds != {"data"}:
        return x
    values = evaluate(Rows(eta.value.array.shape, (x,)), np.zeros(0))
    # Far in a link's tail these are 0 / 0, and such a row has no weight.
    return _column(np.nan_to_num(values, nan=0, posinf=0, neginf=0), serial)


def _column(values: np.ndarray, serial: int) -> Expr:
    """A column that shows nothing of its values, so that every round runs the same program."""
    return variable(Column("data", -1 - serial, (-BIG, BIG), values))
