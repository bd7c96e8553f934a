"""From the maximum of the likelihood to the estimates and the errors that a fit reports."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.inference.maximum.solution import Solution
from pgmm.inference.restricted.errors import Errors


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

    @property
    def reml(self) -> bool:
        return self.solution is not self.unrestricted

    @property
    def has_restricted_errors(self) -> bool:
        return not np.isnan(self.log_restricted)
