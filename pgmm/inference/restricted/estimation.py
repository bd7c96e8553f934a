"""From the maximum of the likelihood to the estimates and the errors that a fit reports."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmm.inference.maximum.solution import Solution, solve
from pgmm.inference.restricted.errors import Errors, axes_of
from pgmm.integrators.gaussian.kenward_roger import kenward_roger
from pgmm.integrators.gaussian.linear_model import is_linear_gaussian, mean_coefficients
from pgmm.results.wald import Wald

_MANY_ROWS = 20_000  # from which the restricted maximum is the best start for the unrestricted one


@dataclass(frozen=True)
class Estimation:
    """The ``solution`` gives the estimates. It is the `unrestricted` one unless they are REML."""

    solution: Solution
    known_unrestricted: Solution | None
    errors: Errors
    log_restricted: float = np.nan
    messages: tuple[str, ...] = ()

    @classmethod
    def asymptotic(cls, solution: Solution, *messages: str) -> Estimation:
        """Maximum likelihood, with z tests."""
        return cls(solution, solution, Errors.asymptotic(solution), messages=messages)

    @cached_property
    def unrestricted(self) -> Solution:
        """A linear model's estimates do not need it, so it is found when it is first asked for."""
        own = self.solution
        is_near = own.structure.rows > _MANY_ROWS and own.verdict.status == "converged"
        start = own.theta if is_near else None
        return self.known_unrestricted or solve(own.structure, own.method, start)

    def unrestricted_covariance(self, positions: np.ndarray) -> np.ndarray:
        """Of some of the `Estimands`, by maximum likelihood."""
        jacobian = self.unrestricted.verdict.jacobian[positions]
        return jacobian @ self.unrestricted.covariance @ jacobian.T

    def kenward_roger(self, positions: np.ndarray) -> Wald:
        """Kenward and Roger's errors, for some of the `Estimands`."""
        structure, jacobian = self.solution.structure, self.errors.jacobian[positions]
        if is_linear_gaussian(structure) and not self.reml:
            raise ValueError("Kenward and Roger's adjustment needs a restricted fit: reml=True.")
        found = kenward_roger(structure, self.solution.theta)
        rows = np.nan_to_num(jacobian[:, mean_coefficients(structure)])
        slopes = np.tensordot(axes_of(found.weights), found.slopes, 1)
        covariance = self.errors.wald(jacobian).covariance
        adjusted = covariance + rows @ (found.adjusted - found.covariance) @ rows.T
        return Wald(covariance, rows @ slopes @ rows.T, adjusted=adjusted)

    @property
    def reml(self) -> bool:
        return self.solution is not self.known_unrestricted

    @property
    def has_restricted_errors(self) -> bool:
        return not np.isnan(self.log_restricted)
