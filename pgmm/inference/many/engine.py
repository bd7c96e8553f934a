"""Fit one design to any number of responses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from pgmm.inference.errors.errors import Errors
from pgmm.inference.errors.options import Options
from pgmm.inference.estimation import Estimation, estimate
from pgmm.inference.many.batch import Batch, Settled
from pgmm.inference.many.outcomes import Outcomes
from pgmm.inference.many.swap import Swap
from pgmm.inference.maximum.locate import Located, locate
from pgmm.inference.maximum.newton import Optimum
from pgmm.integrators.base import Integral, Method
from pgmm.structure.bounded_coefficients import without_bounds
from pgmm.structure.errors import DataError, StructureError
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
    """One response's record of `Outcomes`, a way to its ``solution``, and its ``errors``.

    A response that could not be fitted has only the record.
    """

    record: Any
    solution: Callable[[], Any] | None = None
    errors: Errors | None = None


class Refitter:
    """Each response gets what `pgmm.fit` would give it. Threads may share one."""

    def __init__(self, structure: Structure, method: Method, options: Options) -> None:
        options.check(structure, method)
        self.structure, self.options = structure, options
        self.method: Any = method
        # Coefficients with bounded priors are first fitted without the bounds.
        unbounded = None if options.reml is False else without_bounds(structure)
        self.swap, self.unbounded = Swap(structure), unbounded and Swap(unbounded)
        self.outcomes = Outcomes(unbounded or structure)

    def __getstate__(self) -> dict[str, Any]:
        """A batch holds addresses in this process's memory, so a worker makes its own."""
        return {name: x for name, x in vars(self).items() if name != "batch"}

    @cached_property
    def batch(self) -> Batch | None:
        if self.unbounded:
            return None
        return Batch.of(self.swap, self.outcomes, self.method, self.options)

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

    def estimate(
        self, response: np.ndarray, start: np.ndarray | None = None, is_checked: bool = True
    ) -> Estimation:
        """One response by itself."""
        return estimate(
            self.swap.bind(response),
            self.method,
            self.options,
            start=start,
            is_checked=is_checked,
            without_bounds=lambda _: self.unbounded.bind(response) if self.unbounded else None,
        )

    def records(
        self, responses: np.ndarray, start: np.ndarray | None = None, is_checked: bool = True
    ) -> np.ndarray:
        """The `Outcomes` of (response, row)."""
        records, is_left = self.outcomes.failed(len(responses)), np.ones(len(responses), bool)
        if settled := self._settled(responses):
            records[settled.places], is_left[settled.places] = settled.records, False
        for i in np.flatnonzero(is_left):
            records[i] = self._refit(responses[i], start, is_checked).record
        return records

    def refits(self, responses: np.ndarray) -> Iterator[Refit]:
        """The same one by one and unchecked, each with what the intervals of its effects need."""
        settled = self._settled(responses)
        known = {place: i for i, place in enumerate(settled.places)} if settled else {}
        for place, response in enumerate(responses):
            if settled is None or (i := known.get(place)) is None:
                yield self._refit(response, None, is_checked=False)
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

    def _refit(self, response: np.ndarray, start: np.ndarray | None, is_checked: bool) -> Refit:
        """A response whose own values rule out a fit has failed. Any other error is raised."""
        try:
            found = self.estimate(response, start, is_checked)
            record = self.outcomes.record(found, is_checked)[()]
        except (DataError, StructureError, np.linalg.LinAlgError) as error:
            return Refit(self.outcomes.failed(1, str(error))[0])
        return Refit(record, lambda: found.solution, found.errors)


def highest(found: Located) -> Optimum:
    """The maximum, even if it is only approached. Its value is NaN if the search failed."""
    optimum, kinds = found.optimum, {limit.kind for limit in found.limits}
    reached = optimum.converged or kinds & {"runaway", "separated"}
    return optimum if reached and np.isfinite(optimum.value) else replace(optimum, value=np.nan)
