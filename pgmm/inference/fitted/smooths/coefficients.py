"""The coefficients of a fitted smooth, and their uncertainty."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pgmm.inference.maximum.solution import Solution
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.models import formula_of
from pgmm.models.declare.contents import PlacedTerm
from pgmm.models.terms.smooths import Smooth


@dataclass(frozen=True)
class FittedSmooth:
    """Its coefficients are the unpenalised ones, then its effects."""

    solution: Solution
    placed: PlacedTerm
    term: Smooth

    @property
    def free(self) -> int:
        """How many are unpenalised."""
        return int(self.placed.is_own.sum())

    @cached_property
    def effects(self) -> np.ndarray:
        """Their positions among the model's."""
        at = self.solution.structure.effects.slices[self.placed.effects]
        return np.arange(at.start, at.stop)

    @property
    def size(self) -> int:
        return self.free + len(self.effects)

    def columns(self, points: np.ndarray) -> np.ndarray:
        """(point, coefficient), before ``by`` multiplies them."""
        free, others = self.term.columns_at(points)
        return np.hstack([free[:, self.placed.is_own], others])

    def fitted_columns(self) -> np.ndarray:
        """(row, coefficient) in the model's own rows."""
        parts = (rows_of(self.solution, f"{role}_{self.placed.suffix}") for role in ("X", "Z"))
        return np.hstack([part for part in parts if part is not None])

    @property
    def frequencies(self) -> np.ndarray | None:
        return rows_of(self.solution, "weights")

    def mean(self, theta: np.ndarray, given: ConditionalDistribution) -> np.ndarray:
        structure, name = self.solution.structure, self.placed.coefficients
        free = (structure.inputs.basis @ theta)[structure.parameters.slices[name]] if name else []
        return np.append(free, self._on_own_scale(theta, given.mean))

    def covariance(self, theta: np.ndarray, given: ConditionalDistribution) -> np.ndarray:
        """That of the effects, given all the parameters."""
        count, scales = len(self.effects), self._scales(theta)
        entries = given.covariance(np.repeat(self.effects, count), np.tile(self.effects, count))
        return entries.reshape(count, count) * np.outer(scales, scales)

    def variances(self, theta: np.ndarray, given: ConditionalDistribution) -> np.ndarray:
        """Its diagonal."""
        return given.covariance(self.effects, self.effects) * self._scales(theta) ** 2

    @cached_property
    def prior_sds(self) -> np.ndarray:
        """Of the effects, at the estimates. One that is zero holds its effect at zero."""
        solution, penalties = self.solution, self.term.penalties
        sds = solution.verdict.values[solution.estimands.vector.slices[f"sd_{self.placed.name}"]]
        with np.errstate(divide="ignore", invalid="ignore"):
            precisions = np.where(penalties > 0, penalties / sds[:, None] ** 2, 0).sum(axis=0)
            return np.resize(precisions**-0.5, len(self.effects))

    def edf(self, variances: np.ndarray) -> float:
        """An effect counts by the share of its prior variance that the data remove."""
        sds = self.prior_sds
        left = np.divide(variances, sds**2, out=np.ones(len(sds)), where=sds > 0)
        return self.free + float((1 - left).clip(0).sum())

    def _on_own_scale(self, theta: np.ndarray, effects: np.ndarray) -> np.ndarray:
        structure = self.solution.structure
        traced = structure.user_effects[self.placed.effects]
        return structure.evaluate(traced, theta, effects).ravel()

    def _scales(self, theta: np.ndarray) -> np.ndarray:
        """Each effect is a multiple of the standardised one that the engines integrate."""
        return self._on_own_scale(theta, np.ones(self.solution.structure.effects.size))


def rows_of(solution: Solution, role: str) -> Any:
    """The data of a formula that have this role, or None."""
    structure = solution.structure
    name = structure.model.formula.containers.get(role)
    return None if name is None else structure.data[structure.model[name]]


def fitted_smooths(solution: Solution) -> list[FittedSmooth]:
    """In the formula's order."""
    formula = formula_of(solution.structure.model)
    placed = formula.terms if formula else ()
    return [FittedSmooth(solution, x, x.term) for x in placed if isinstance(x.term, Smooth)]
