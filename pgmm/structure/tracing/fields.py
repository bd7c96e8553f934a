"""Arrays that are affine in many effects at once, such as a smooth or a Gaussian process.

The tracer gives each row its own few effects. Where an array joins more, as ``chol(K) @ v`` or
``u.mean()`` does, the graph is cut. The array is then a `Field`, ``mean(theta) + matrix(theta) @
v``, which PyTensor evaluates, and rows index its elements as if they were effects.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan

from pgmm.algebra.expression import symbol
from pgmm.structure.tracing.arrays import (
    Rows,
    Traced,
    Untraceable,
    columns,
    evaluate,
    is_data,
    objects,
)
from pgmm.structure.tracing.tracer import Tracer
from pgmm.threads import PerThread

if TYPE_CHECKING:
    from pgmm.structure.tracing.bases import Basis

# The work is in LAPACK, so compiling would cost seconds and gain nothing, unless there is a loop.
_INTERPRETED = pytensor.Mode("py", "fast_run").excluding("fusion", "inplace", "cxx_only", "BlasOpt")
_WORK_SPACE = 1 << 24  # numbers in one array of the graph, when it runs for many effects at once


@dataclass(frozen=True)
class Affine:
    """The map from ``v`` to ``mean + matrix @ v``."""

    mean: np.ndarray
    matrix: np.ndarray


class NotAffine(Exception):
    """An array is not affine in the effects."""


class _Transparent(Tracer):
    """A tracer that leaves no operation to PyTensor."""

    def _opaque(self, node: Any, args: list[Any]) -> list[Any]:
        raise Untraceable(f"passes through {node.op}")


class FlatGraph:
    """A graph of the model, with its data as constants, and two vectors for its other inputs.

    Parameters
    ----------
    given
        The graph's inputs: data, traced parameters and effects, or graphs to be put in their place.

    Attributes
    ----------
    raw, v
        The vectors, of PyMC's unconstrained parameters and of effects.
    parameters, sources
        Which of all the parameters, and of all the effects, they hold.
    """

    def __init__(self, root: Variable, given: Mapping[Variable, Any]) -> None:
        graph, leaves = _closed(root, given)
        places = {x: _indices(traced) for x, traced in leaves.items()}
        effects = {x: at for x, at in places.items() if isinstance(leaves[x], Rows)}
        parameters = {x: at for x, at in places.items() if x not in effects}
        self.raw, self.parameters, parts = _as_one_vector(parameters)
        self.v, self.sources, others = _as_one_vector(effects)
        self.graph = clone_replace(graph, parts | others).astype("float64")

    def of(self, raw: Any, effects: Any) -> Any:
        """The graph over vectors of all the parameters and all the effects."""
        inputs = {self.raw: raw[self.parameters], self.v: effects[self.sources]}
        return clone_replace(self.graph, inputs)


class Field(FlatGraph):
    """An array of the model's graph, as a function of the parameters and the effects.

    Parameters
    ----------
    raw
        Possible values of the parameters, on PyMC's unconstrained scale.
    run
        Evaluates a graph from the values of its inputs.
    widest
        The size of the largest array on the way from the effects.
    """

    def __init__(
        self,
        root: Variable,
        given: Mapping[Variable, Any],
        raw: np.ndarray,
        run: Callable[[dict[Variable, Any], Variable], Any],
        widest: int,
    ) -> None:
        super().__init__(root, given)
        rng = np.random.default_rng(0)
        self._generic = raw[self.parameters] + 0.1 * rng.normal(size=len(self.parameters))
        # One point is far out, so that a bend in the tails shows too.
        near, far = rng.normal(size=(2, len(self.sources))) * [[1], [100]]
        with np.errstate(all="ignore"):
            a, b, between = (
                np.asarray(run({self.raw: self._generic, self.v: v}, self.graph))
                for v in (near, far, 0.7 * near + 0.3 * far)
            )
            gap = np.abs(0.7 * a + 0.3 * b - between).max(initial=0)
        if not (np.isfinite(b).all() and gap <= 1e-9 * np.abs(b).max(initial=0)):
            raise NotAffine
        self.shape, self.size = a.shape, a.size
        self._last: tuple[np.ndarray, Affine] | None = None
        self._step = max(1, _WORK_SPACE // max(widest, self.size, len(self.sources)))

    def at(self, values: np.ndarray) -> Affine:
        """The map to the flat elements at these values of the `parameters`; NaN if it has none."""
        if (last := self._last) is None or not np.array_equal(last[0], values):
            last = self._last = values.copy(), self._map(values)
        return last[1]

    def _map(self, values: np.ndarray) -> Affine:
        count = min(self.size, len(self.sources))
        try:
            with np.errstate(all="ignore"):
                parts = [
                    self._affine.value(values, np.eye(min(self._step, count - first), count, first))
                    for first in range(0, max(count, 1), self._step)
                ]
        except np.linalg.LinAlgError:
            return Affine(np.full(self.size, np.nan), np.zeros((self.size, len(self.sources))))
        matrix = np.vstack([rows for _, rows in parts])
        return Affine(parts[0][0], matrix if self._is_short else matrix.T)

    def value(self, values: np.ndarray, v: np.ndarray) -> np.ndarray:
        """The flat elements, from those of the `parameters` and the `sources`."""
        with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
            return self._value.value(values, v)
        return np.full(self.size, np.nan)

    def __call__(self, values: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """`value` for batches (..., parameter) and all the effects (..., effect)."""
        batch, v = (
            np.broadcast_shapes(values.shape[:-1], effects.shape[:-1]),
            effects[..., self.sources],
        )
        if values.ndim == 1 and math.prod(batch) > 1:
            found = self.at(values)
            return found.mean + v @ found.matrix.T
        values, v = (np.broadcast_to(x, (*batch, x.shape[-1])) for x in (values, v))
        if math.prod(batch) > len(self.sources) and self._traced is not None:
            return evaluate(self._traced, np.concatenate([values, v], -1)).reshape(*batch, -1)
        rows = [self.value(values[i], v[i]) for i in np.ndindex(batch)]
        return np.reshape(rows, (*batch, self.size))

    @cached_property
    def _traced(self) -> Traced | None:
        """As expressions in the parameters and then the sources, which NumPy takes in batches."""
        count, total = len(self.parameters), len(self.parameters) + len(self.sources)
        symbols = objects([symbol("theta", i) for i in range(total)], [-1])
        try:
            return _Transparent({self.raw: symbols[:count], self.v: symbols[count:]})(self.graph)
        except Untraceable:
            return None

    def scaling(self) -> np.ndarray:
        """Those of the `parameters` that change the matrix, and not only the mean."""
        v = np.random.default_rng(0).normal(size=len(self.sources))
        points = self._generic + 0.1 * np.eye(len(self._generic) + 1, len(self._generic), -1)
        here, *moved = (self.value(x, v) - self.value(x, 0 * v) for x in points)
        changes = np.reshape([np.abs(x - here).max() for x in moved], -1)
        return self.parameters[changes > 1e-9 * np.abs(here).max()]

    @property
    def _is_short(self) -> bool:
        return self.size < len(self.sources)

    @cached_property
    def _value(self) -> PerThread[Any]:
        return _compiled([self.raw, self.v], self.graph.ravel())

    @cached_property
    def _affine(self) -> PerThread[Any]:
        """The mean, and unit vectors times the matrix if that is short, or else its transpose."""
        flat, zero = self.graph.ravel(), {self.v: pt.zeros(len(self.sources))}
        mean, units = clone_replace(flat, zero), pt.dmatrix()
        if not len(self.sources):
            rows = pt.zeros((0, self.size))
        elif self._is_short:
            unit = pt.dvector()
            slope = pytensor.grad((flat * unit).sum(), self.v, disconnected_inputs="ignore")
            rows = vectorize_graph(clone_replace(slope, zero), {unit: units})
        else:
            batch = pt.specify_shape(units, (None, len(self.sources)))
            rows = vectorize_graph(flat, {self.v: batch}) - mean
        return _compiled([self.raw, units], [mean, rows])


@dataclass(frozen=True)
class Fields:
    """The fields that the rows read. Their elements are numbered on from the last effect.

    ``inputs`` are, for each field, the inputs that hold its parameters.
    """

    members: tuple[Field | Basis, ...]
    inputs: tuple[np.ndarray, ...]

    @property
    def size(self) -> int:
        return sum(field.size for field in self.members)

    @cached_property
    def sources(self) -> np.ndarray:
        return np.unique(np.concatenate([field.sources for field in self.members]))

    @property
    def are_constant(self) -> bool:
        return not any(isinstance(field, Field) for field in self.members)

    def locate(self, elements: np.ndarray) -> tuple[Any, np.ndarray]:
        """The member that holds some ``elements``, and their indices in it."""
        starts = np.cumsum([0, *(field.size for field in self.members)])
        number = np.searchsorted(starts, elements[0], "right") - 1
        return self.members[number], elements - starts[number]

    def at(self, inputs: np.ndarray) -> Affine:
        """The map from the `sources` to all the elements."""
        maps = [field.at(inputs[at]) for field, at in zip(self.members, self.inputs, strict=True)]
        matrix, end = np.zeros((self.size, len(self.sources))), 0
        for field, found in zip(self.members, maps, strict=True):
            rows = slice(end, end := end + field.size)
            matrix[rows, np.searchsorted(self.sources, field.sources)] = found.matrix
        return Affine(np.concatenate([found.mean for found in maps]), matrix)

    def extend(self, inputs: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """The effects (..., effect), followed by the fields' elements."""
        pairs = zip(self.members, self.inputs, strict=True)
        parts = [field(inputs[..., at], effects) for field, at in pairs]
        own = np.broadcast_to(effects, (*parts[0].shape[:-1], effects.shape[-1]))
        return np.concatenate([own, *parts], axis=-1)


def _closed(root: Variable, given: Mapping[Variable, Any]) -> tuple[Any, dict[Variable, Any]]:
    """The graph with its data as constants, and its other inputs with their traced values."""
    leaves: dict[Variable, Any] = {}
    copies: dict[Variable, Variable] = {}

    def close(graph: Variable) -> Variable:
        reached = [
            x for x in ancestors([graph], given) if x in given and not isinstance(x, Constant)
        ]
        for x in (x for x in reached if x not in copies):
            value = given[x]
            if isinstance(value, Variable):
                copies[x] = close(value)
            elif is_data(value):
                copies[x] = x.type.make_constant(x.type.filter(value, allow_downcast=True))
            else:
                copies[x] = x.type()
                leaves[copies[x]] = value
        return clone_replace(graph, {x: copies[x] for x in reached})

    return close(root), leaves


def _indices(x: Any) -> np.ndarray:
    """The places in their flat vector of a free variable's traced elements."""
    if isinstance(x, Rows):
        return columns(x.pieces[0])[0].array.reshape(x.shape)
    return np.reshape([element.value.index for element in x.flat], x.shape)


def _as_one_vector(places: dict[Variable, np.ndarray]) -> tuple[Any, np.ndarray, dict[Any, Any]]:
    """A vector that holds the variables end to end, their places, and each as a part of it."""
    indices = np.concatenate([np.zeros(0, np.intp), *(at.ravel() for at in places.values())])
    vector, parts, end = pt.vector(shape=indices.shape, dtype="float64"), {}, 0
    for x, at in places.items():
        parts[x] = vector[end : (end := end + at.size)].reshape(at.shape).astype(x.type.dtype)
    return vector, indices, parts


def _compiled(inputs: Sequence[Variable], outputs: Any) -> PerThread[Any]:
    nodes = (x.owner for x in ancestors(outputs if isinstance(outputs, list) else [outputs]))
    has_loop = any(isinstance(getattr(n.op, "core_op", n.op), Scan) for n in nodes if n)
    mode = "NUMBA" if has_loop else _INTERPRETED
    return PerThread(partial(pytensor.function, inputs, outputs, mode, on_unused_input="ignore"))
