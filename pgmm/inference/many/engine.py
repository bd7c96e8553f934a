"""Fit one design to any number of responses."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from pgmm.inference.fitted.fit import Fit, fitted
from pgmm.inference.many.outcomes import Outcomes
from pgmm.inference.many.swap import Swap
from pgmm.integrators.base import Method
from pgmm.integrators.gaussian.proof import is_linear_gaussian
from pgmm.structure.structure import Structure

OVERHEAD = 5_000  # what a fit costs however small it is, in rows
ROWS_IN_TASK = 500_000  # about a second of work, and the most that a kill loses


class Refitter:
    """Each response gets what `pgmm.fit` would give it. Threads may share one."""

    def __init__(self, structure: Structure, method: Method, reml: bool | None) -> None:
        if reml and not (method.has_likelihood or structure.derived(is_linear_gaussian)):
            raise ValueError(f"{method!r} has no likelihood to restrict. Leave reml= out.")
        self.structure, self.method, self.reml = structure, method, reml
        self.swap, self.outcomes = Swap(structure), Outcomes(structure)

    def block_size(self, count: int) -> int:
        """How many of ``count`` responses to fit at a time."""
        return max(1, min(count // 8, ROWS_IN_TASK // self.cost))

    @property
    def cost(self) -> int:
        """Of one response, in rows."""
        return self.structure.rows + OVERHEAD

    def fit(self, response: np.ndarray) -> Fit:
        return fitted(self.swap.bind(response), self.method, self.reml)

    def __call__(self, responses: np.ndarray) -> np.ndarray:
        """The `Outcomes` of (response, row). One that cannot be fitted at all has failed."""
        found = self.outcomes.failed(len(responses))
        for i, response in enumerate(responses):
            with suppress(ValueError, ArithmeticError):
                found[i] = self.outcomes.of_fit(self.fit(response))
        return found
