"""Functions of many numbers at once, such as a matrix inverse, which stay PyTensor graphs.

In an expression, one node applies a `VectorFunction`, and an `Element` of it is a scalar again. So
the function runs once for all its elements, and PyTensor gives its derivatives.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError, pushforward
from pytensor.graph.replace import graph_replace, vectorize_graph

from pgmm.threads import PerThread

# NumPy runs the graphs unchanged, since rewriting them would take longer than a fit.
_AS_IT_IS = pytensor.Mode(linker="py", optimizer=None)
_STEP = 1e-5  # of a central difference, for an operation that has no derivative in PyTensor


@dataclass(frozen=True)
class Element:
    """One element of the value of a `VectorFunction`."""

    index: int

    def __call__(self, values: Any) -> Any:
        return values[..., self.index]


@dataclass(frozen=True, eq=False)
class VectorFunction:
    """The PyTensor graph from the vector ``argument`` to the vector ``result``."""

    argument: Any
    result: Any
    size: int  # of the result
    name: str

    def __repr__(self) -> str:
        return self.name

    def graph(self, argument: Any) -> Any:
        return graph_replace(self.result, {self.argument: argument}, strict=False)

    @cached_property
    def tangent(self) -> VectorFunction:
        """The derivative along a direction, whose elements follow those of the argument."""
        size = self.argument.type.shape[0]
        both = pt.tensor(dtype="float64", shape=(2 * size,))
        point, direction = both[:size], both[size:]
        try:
            rate = pushforward(self.graph(point), point, direction, disconnected_outputs="ignore")
        except (NotImplementedError, NullTypeGradError):
            up, down = (self.graph(point + step * direction) for step in (_STEP, -_STEP))
            rate = (up - down) / (2 * _STEP)
        return VectorFunction(both, rate, self.size, f"d{self.name}")

    @cached_property
    def _for_one(self) -> PerThread[Any]:
        return PerThread(partial(pytensor.function, [self.argument], self.result, mode=_AS_IT_IS))

    @cached_property
    def _for_many(self) -> PerThread[Any]:
        rows = pt.tensor(dtype="float64", shape=(None, *self.argument.type.shape))
        results = vectorize_graph(self.result, {self.argument: rows})
        return PerThread(partial(pytensor.function, [rows], results, mode=_AS_IT_IS))

    def __call__(self, *elements: Any) -> np.ndarray:
        """(..., element of the result), from the argument's elements, which broadcast."""
        points = np.stack(np.broadcast_arrays(*elements), axis=-1, dtype=float)
        values = self._evaluate(points.reshape(-1, len(elements)))
        return values.reshape(*points.shape[:-1], self.size)

    def _evaluate(self, rows: np.ndarray) -> np.ndarray:
        """NaN for a row at the edge of the parameters' range, where a matrix is singular."""
        try:
            if len(rows) == 1:
                return self._for_one.value(rows[0])[None]
            return self._for_many.value(rows) if len(rows) else np.empty((0, self.size))
        except np.linalg.LinAlgError:
            if len(rows) == 1:
                return np.full((1, self.size), np.nan)
            return np.vstack([self._evaluate(half) for half in np.array_split(rows, 2)])
