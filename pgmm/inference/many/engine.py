"""Fit one design to any number of responses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from pgmm.inference.many.batch import Batch, Settled
from pgmm.inference.many.outcomes import Outcomes
from pgmm.inference.many.swap import Swap
from pgmm.inference.maximum.locate import Located, locate
from pgmm.inference.maximum.newton import Optimum
from pgmm.inference.maximum.solution import solve
from pgmm.inference.restricted.errors import Errors
from pgmm.inference.restricted.restrict import restrict
from pgmm.integrators.base import Integral, Method
from pgmm.integrators.gaussian.normal_form import is_linear_gaussian
from pgmm.structure.bounded_coefficients import without_bounds
from pgmm.structure.structure import Structure

OVERHEAD = 5_000  # what a fit costs however small it is, in rows
ROWS_IN_TASK = 500_000  # about a second of work, and the most that a kill loses
_OVERHEAD_IN_BATCH = 500
_TASKS, _TASKS_IN_BATCH = 8, 4  # at least, so that workers can share them
_LEAST_BLOCK, _MAX_BLOCK = 16, 512  # responses that step together
_MAX_CELLS = 8_000_000  # numbers that they hold


class _At(NamedTuple):
    """The parts of a `Solution` that the intervals of effects need."""

    structure: Structure
    integral: Integral
    theta: np.ndarray


class Refit(NamedTuple):
    """One response's record of `Outcomes`, a way to its ``solution``, and its ``errors``."""

    record: Any
    solution: Callable[[], Any]
    errors: Errors


class Refitter:
    """Each response gets what `pgmm.fit` would give it. Threads may share one."""

    def __init__(self, structure: Structure, method: Method, reml: bool | None) -> None:
        if reml and not (method.has_likelihood or structure.derived(is_linear_gaussian)):
            raise ValueError(f"{method!r} has no likelihood to restrict. Leave reml= out.")
        self.structure, self.reml = structure, reml
        self.method: Any = method
        # Coefficients with bounded priors are first fitted without the bounds.
        unbounded = None if reml is False else without_bounds(structure)
        self.swap, self.unbounded = Swap(structure), unbounded and Swap(unbounded)
        self.outcomes = Outcomes(unbounded or structure)

    def __getstate__(self) -> dict[str, Any]:
        """A batch holds addresses in this process's memory, so a worker makes its own."""
        return {name: x for name, x in vars(self).items() if name != "batch"}

    @cached_property
    def batch(self) -> Batch | None:
        if self.unbounded:
            return None
        return Batch.of(self.swap, self.outcomes, self.method, self.reml)

    @property
    def cost(self) -> int:
        """Of one response, in rows."""
        is_batched = self.batch and self.batch.gives_estimates
        return self.structure.rows + (_OVERHEAD_IN_BATCH if is_batched else OVERHEAD)

    def block_size(self, count: int) -> int:
        """How many of ``count`` responses to fit at a time."""
        if self.batch is None:
            return max(1, min(count // _TASKS, ROWS_IN_TASK // self.cost))
        most = min(_MAX_BLOCK, _MAX_CELLS // self.batch.cells)
        return max(1, min(max(count // _TASKS_IN_BATCH, _LEAST_BLOCK), most))

    def outcomes_by(
        self, responses: np.ndarray, alone: Callable[[np.ndarray], tuple]
    ) -> np.ndarray:
        """The `Outcomes` of (response, row). ``alone`` gives that of one that the batch leaves.

        A response that cannot be fitted at all has failed.
        """
        records, is_left = self.outcomes.failed(len(responses)), np.ones(len(responses), bool)
        if settled := self._settled(responses):
            records[settled.places], is_left[settled.places] = settled.records, False
        for i in np.flatnonzero(is_left):
            with suppress(ValueError, ArithmeticError):
                records[i] = alone(responses[i])
        return records

    def estimates(self, responses: np.ndarray, start: np.ndarray | None = None) -> np.ndarray:
        """The same, without the dear check of an approximation against the exact likelihood."""
        return self.outcomes_by(responses, lambda response: self._refit(response, start).record)

    def refits(self, responses: np.ndarray) -> Iterator[Refit]:
        """The same one by one, each with what the intervals of its effects need."""
        settled = self._settled(responses)
        known = {place: i for i, place in enumerate(settled.places)} if settled else {}
        for place, response in enumerate(responses):
            if settled is None or (i := known.get(place)) is None:
                yield self._refit(response)
                continue
            solution = partial(self._at, response, settled.theta[i])
            yield Refit(settled.records[i], solution, settled.errors(i))

    def maxima(self, responses: np.ndarray) -> np.ndarray:
        """The highest log likelihoods alone. NaN where the search failed."""
        values = self.batch.maxima(responses) if self.batch else np.full(len(responses), np.nan)
        for i in np.flatnonzero(np.isnan(values)):
            values[i] = highest(locate(self.swap.bind(responses[i]), self.method)).value
        return values

    def _settled(self, responses: np.ndarray) -> Settled | None:
        return self.batch.settle(responses) if self.batch and self.batch.gives_estimates else None

    def _at(self, response: np.ndarray, theta: np.ndarray) -> _At:
        structure = self.swap.bind(response)
        return _At(structure, self.method.at(structure, theta), theta)

    def _refit(self, response: np.ndarray, start: np.ndarray | None = None) -> Refit:
        estimation = restrict(solve(self.swap.bind(response), self.method, start), self.reml)
        solution, value = estimation.solution, estimation.unrestricted.optimum.value
        record = np.array(self.outcomes.record(estimation, value), self.outcomes.dtype)[()]
        return Refit(record, lambda: solution, estimation.errors)


def highest(found: Located) -> Optimum:
    """The maximum, even if it is only approached. Its value is NaN if the search failed."""
    optimum, kinds = found.optimum, {limit.kind for limit in found.limits}
    reached = optimum.converged or kinds & {"runaway", "separated"}
    return optimum if reached and np.isfinite(optimum.value) else replace(optimum, value=np.nan)
