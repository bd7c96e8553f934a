"""Fit one design to any number of responses."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from pgmm.inference.fitted.fit import Fit, fitted
from pgmm.inference.many.batch import Batch
from pgmm.inference.many.outcomes import Outcomes
from pgmm.inference.many.swap import Swap
from pgmm.integrators.base import Method
from pgmm.integrators.gaussian.proof import is_linear_gaussian
from pgmm.structure.structure import Structure

OVERHEAD = 5_000  # what a fit costs however small it is, in rows
ROWS_IN_TASK = 500_000  # about a second of work, and the most that a kill loses
_OVERHEAD_IN_BATCH = 500
_TASKS = 8  # at least, so that workers can share them
_LEAST_BLOCK, _MAX_BLOCK = 16, 512  # responses that step together
_MAX_CELLS = 8_000_000  # numbers that they hold


class Refitter:
    """Each response gets what `pgmm.fit` would give it. Threads may share one."""

    def __init__(self, structure: Structure, method: Method, reml: bool | None) -> None:
        if reml and not (method.has_likelihood or structure.derived(is_linear_gaussian)):
            raise ValueError(f"{method!r} has no likelihood to restrict. Leave reml= out.")
        self.structure, self.method, self.reml = structure, method, reml
        self.swap, self.outcomes = Swap(structure), Outcomes(structure)

    def __getstate__(self) -> dict[str, Any]:
        """A batch holds addresses in this process's memory, so a worker makes its own."""
        return {name: x for name, x in vars(self).items() if name != "batch"}

    @cached_property
    def batch(self) -> Batch | None:
        return Batch.of(self.swap, self.outcomes, self.method, self.reml)

    @property
    def cost(self) -> int:
        """Of one response, in rows."""
        return self.structure.rows + (_OVERHEAD_IN_BATCH if self.batch else OVERHEAD)

    def block_size(self, count: int) -> int:
        """How many of ``count`` responses to fit at a time."""
        if self.batch is None:
            return max(1, min(count // _TASKS, ROWS_IN_TASK // self.cost))
        most = min(_MAX_BLOCK, _MAX_CELLS // self.batch.cells)
        return max(1, min(max(count // _TASKS, _LEAST_BLOCK), most))

    def fit(self, response: np.ndarray) -> Fit:
        return fitted(self.swap.bind(response), self.method, self.reml)

    def __call__(self, responses: np.ndarray) -> np.ndarray:
        """The `Outcomes` of (response, row). One that cannot be fitted at all has failed."""
        found = self.outcomes.failed(len(responses))
        settled = self.batch(responses, found) if self.batch else []
        for i in np.setdiff1d(np.arange(len(responses)), settled):
            with suppress(ValueError, ArithmeticError):
                found[i] = self.outcomes.of_fit(self.fit(responses[i]))
        return found
