"""From the maximum of the likelihood to the estimates and the errors that a fit reports."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.inference.maximum.solution import Solution
from pgmm.inference.restricted.errors import Errors, axes_of
from pgmm.integrators.gaussian.kenward_roger import kenward_roger
from pgmm.integrators.gaussian.reading import is_linear_gaussian, mean_coefficients
from pgmm.results.wald import Wald


@dataclass(frozen=True)
class Estimation:
    """The ``solution`` gives the estimates. It is the ``unrestricted`` one unless they are REML."""

    solution: Solution
    unrestricted: Solution
    errors: Errors
    log_restricted: float = np.nan
    messages: tuple[str, ...] = ()

    @classmethod
    def asymptotic(cls, solution: Solution, *messages: str) -> Estimation:
        """Maximum likelihood, with z tests."""
        return cls(solution, solution, Errors.asymptotic(solution), messages=messages)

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
        return self.solution is not self.unrestricted

    @property
    def has_restricted_errors(self) -> bool:
        return not np.isnan(self.log_restricted)
