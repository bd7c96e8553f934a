"""Follow a PyTensor graph element by element.

Operations on data alone are simply run. An operation that only moves elements is run on their
indices. So it is the data, and not the spelling, that say which effect reaches which row.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import (
    Alloc,
    AllocEmpty,
    ExtractDiag,
    Join,
    MakeVector,
    ScalarFromTensor,
    Split,
    TensorFromScalar,
)
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import All, Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)
from scipy import sparse

from pgmm import threads
from pgmm.algebra.expression import Expr, add
from pgmm.algebra.functions import apply, exp, log, log1p, switch
from pgmm.algebra.translate import foreign, from_scalar, numpy_function
from pgmm.algebra.vectors import Element
from pgmm.structure.tracing import linalg, softmax
from pgmm.structure.tracing.arrays import (
    Arrays,
    Rows,
    Traced,
    Untraceable,
    columns,
    evaluate,
    has_effects,
    indices,
    is_data,
    objects,
)
from pgmm.structure.tracing.operations import as_function, perform, plain, unroll

# Operations that return their first input, as far as its values go.
UNCHANGED = TypeCastingOp | DeepCopyOp | ScalarFromTensor | TensorFromScalar | SpecifyShape
_MOVES = AdvancedSubtensor | ExtractDiag | Repeat | Split | Subtensor
_SCALARS = (np.generic, int, float)
_FEW = 64  # elements of an array whose operations are remembered
_MAX_RESULTS = 10_000
_results: dict[Hashable, tuple[Any, list[Any]]] = {}


@dataclass(frozen=True)
class Guard:
    """A check inside a density: where ``holds`` is false, the density is zero."""

    holds: Any  # a traced array
    message: str


class Tracer:
    """Gives the traced value of any variable, from those of the graph's inputs.

    Parameters
    ----------
    known
        Values by variable. A value may be another variable, to be traced in its place.
    theta
        Parameter values at which an unknown operation can be run to find its shape.
    """

    def __init__(
        self,
        known: Mapping[Variable, Any],
        arrays: Arrays | None = None,
        theta: np.ndarray | None = None,
    ) -> None:
        self.known = dict(known)
        self.arrays = arrays or Arrays()
        self.theta = np.zeros(0) if theta is None else theta
        self.guards: list[Guard] = []

    def __call__(self, root: Variable) -> Any:
        known, stack = self.known, [root]
        while stack:
            x = stack.pop()
            if x in known:
                if _is_variable(known[x].__class__):
                    known[x] = self(known[x])
                continue
            if (node := x.owner) is None:
                known[x] = _array(_held(x))
                continue
            kind: type = type(node.op)
            needs = node.inputs[:1] if _is_check(kind) else node.inputs
            args = [known.get(i, i) for i in needs]
            if any(map(_is_variable, map(type, args))):
                stack += [x, *(i for i in needs if not self.knows(i))]
            else:
                known.update(zip(node.outputs, self._recalled(node, args), strict=True))
        return known[root]

    def _recalled(self, node: Apply, args: list[Any]) -> list[Any]:
        """`_apply`, done once for an operation on a few numbers or parameters.

        The transform of a correlation matrix has hundreds, and is a part of several graphs.
        """
        contents = tuple(map(_content, args))
        if None in contents:
            return list(map(_array, self._apply(node, args)))
        key, guards = (id(node.op), node.outputs[0].type, contents), len(self.guards)
        if (known := _results.get(key)) is not None:
            return known[1]
        values = list(map(_array, self._apply(node, args)))
        is_small = all(type(x) is np.ndarray and x.size <= _FEW for x in values)
        if is_small and len(self.guards) == guards:
            if len(_results) > _MAX_RESULTS:
                _results.clear()
            # Copies, since a result may be a view of the user's data. The op keeps its id in use.
            _results[key] = node.op, [x.copy() for x in values]
        return values

    def knows(self, x: Variable) -> bool:
        return x in self.known and not _is_variable(self.known[x].__class__)

    def guard(self, node: Apply) -> None:
        """Record the conditions of a check, element by element."""
        pending = list(node.inputs[1:])
        while pending:
            x = pending.pop()
            if x.owner and isinstance(x.owner.op, All | MakeVector | ScalarFromTensor | DimShuffle):
                pending += x.owner.inputs
            else:
                self.guards.append(Guard(self(x), node.op.msg))

    def _apply(self, node: Apply, args: list[Any]) -> list[Any]:
        op = node.op
        is_traced = bool(args) and isinstance(args[0], Rows)
        if is_traced and (result := softmax.known_result(node, args[0].shape)) is not None:
            return [result]
        if isinstance(op, Elemwise) and len(node.outputs) == 1:
            return [self.elemwise(op.scalar_op, args, node.outputs[0].dtype)]
        if isinstance(op, CheckAndRaise):
            self.guard(node)
            return args
        if isinstance(op, UNCHANGED):
            return args[:1]
        if isinstance(op, CAReduce) and not args[0].ndim and isinstance(op.scalar_op, ps.Add):
            return args  # CAR's density sums a scalar along an axis, which NumPy refuses
        if isinstance(op, Shape):
            return [np.array(args[0].shape, np.int64)]
        if isinstance(op, Shape_i):
            return [np.array(args[0].shape[op.i], np.int64)]
        if isinstance(op, ps.ScalarOp) and len(node.outputs) == 1:
            return [self.elemwise(op, args, node.outputs[0].dtype)]
        if isinstance(op, AllocEmpty):
            return [np.zeros([int(n) for n in args], op.dtype)]
        if isinstance(op, AdvancedSubtensor):
            _check_indices(node, args)
        if isinstance(op, OpFromGraph):
            return self._inner(node, args)
        if isinstance(op, Scan):
            with suppress(Untraceable) if all(map(is_data, args)) else nullcontext():
                return unroll(self.arrays, op, args, lambda inner: self._through(op, inner))
        if all(map(is_data, args)):
            return perform(node, args)
        try:
            return self._symbolic(node, args)
        except Untraceable:
            if any(map(has_effects, args)):
                raise
            return self._opaque(node, args)

    def elemwise(self, op: Any, args: list[Any], dtype: str) -> Traced:
        if all(map(is_data, args)):
            dtype = "float64" if dtype.startswith("float") else dtype  # whatever floatX is
            if type(op) in (ps.Cast, ps.Identity, ps.Second):
                last = np.broadcast_arrays(*args)[-1] if len(args) > 1 else args[0]
                return last.astype(dtype, copy=False)
            function, is_real = numpy_function(op), dtype[0] == "f" and type(op) is not ps.Switch

            def run(*parts: np.ndarray) -> Any:
                return function(*(x.astype(float, copy=False) if is_real else x for x in parts))

            with np.errstate(all="ignore"):
                return threads.elementwise(run, args, dtype)
        if type(op) is ps.Switch and is_data(args[0]) and _reach_differs(*args[1:]):
            shape = np.broadcast_shapes(*(a.shape for a in args))
            both = self.arrays.join([self.arrays.broadcast(a, shape) for a in args[1:]])
            return self.arrays.take(both, indices(shape) + np.where(args[0], 0, math.prod(shape)))
        return self.arrays.map(lambda *each: from_scalar(op, each), *args)

    def _inner(self, node: Apply, args: list[Any]) -> list[Any]:
        """An op that wraps a graph. Those with a stable form of their own are not opened."""
        op, arrays = node.op, self.arrays
        if not all(map(is_data, args)):
            if isinstance(op, LogAddExp):
                return [arrays.map(_logsumexp, *args)]
            if isinstance(op, XLogY | XLog1PY):
                f = log if isinstance(op, XLogY) else log1p
                return [arrays.map(lambda x, y: switch(apply("eq", x, 0), 0, x * f(y)), *args)]
            if isinstance(op, LogSumExp | Softmax | LogSoftmax):
                (x,) = args
                axes = range(x.ndim) if op.axis is None else [a % x.ndim for a in np.ravel(op.axis)]
                norm = linalg.reduce(arrays, _logsumexp, x, axes)
                if isinstance(op, LogSumExp):
                    return [norm]
                norm = norm.reshape([1 if a in axes else n for a, n in enumerate(x.shape)])
                return [
                    arrays.map(
                        lambda a, b: exp(a - b) if isinstance(op, Softmax) else a - b, x, norm
                    )
                ]
        return self._through(op, args)

    def _through(self, op: Any, args: list[Any]) -> list[Any]:
        inner = Tracer(dict(zip(op.inner_inputs, args, strict=True)), self.arrays, self.theta)
        inner.guards = self.guards
        return [inner(output) for output in op.inner_outputs]

    def _symbolic(self, node: Apply, args: list[Any]) -> list[Any]:
        arrays, x = self.arrays, args[0]
        op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
        if isinstance(op, Dot | BatchedDot) or _is_sparse_dot(op, args):
            return [_dot(arrays, *args)]
        if isinstance(op, Cholesky) and op.lower:
            return [linalg.cholesky(arrays, x)]
        if isinstance(op, MatrixInverse) and linalg.is_diagonal(x):
            return [arrays.map(lambda on, a: switch(on, 1 / a, 0), np.eye(x.shape[-1]), x)]
        if isinstance(op, SolveTriangular) and op.b_ndim == 1 and not op.unit_diagonal:
            return [linalg.solve_triangular(arrays, x, args[1], op.lower)]
        if op is not node.op:
            raise Untraceable(f"passes them through {op}, which pgmm cannot follow")
        if isinstance(op, DimShuffle):
            shape = [1 if axis == "x" else x.shape[axis] for axis in op.new_order]
            long = [axis for axis in op.new_order if axis != "x" and x.shape[axis] > 1]
            if long != sorted(long):
                x = arrays.take(x, indices(x.shape).transpose([*op.shuffle, *op.drop]))
            return [x.reshape(shape)]
        if isinstance(op, CAReduce):
            if isinstance(op.scalar_op, ps.Add):
                return [linalg.total(arrays, x, op.axis)]
            pair = lambda a, b: from_scalar(op.scalar_op, [a, b])  # noqa: E731
            return [linalg.reduce(arrays, lambda *each: functools.reduce(pair, each), x, op.axis)]
        if isinstance(op, Reshape):
            return [x.reshape([int(n) for n in args[1]])]
        if isinstance(op, Alloc):
            return [arrays.broadcast(x, tuple(int(n) for n in args[1:]))]
        if isinstance(op, MakeVector):
            return [arrays.join(args)]
        if isinstance(op, Join):
            starts = np.cumsum([0, *(a.size for a in args)])
            ids = [indices(a.shape, start) for a, start in zip(args, starts, strict=False)]
            return [arrays.take(arrays.join(args), np.concatenate(ids, op.axis))]
        if isinstance(op, _MOVES) and all(map(is_data, args[1:])):
            moved = perform(node, [indices(x.shape), *args[1:]])
            return [arrays.take(x, np.asarray(ids, np.intp)) for ids in moved]
        if isinstance(op, IncSubtensor | AdvancedIncSubtensor) and all(map(is_data, args[2:])):
            return [self._scatter(op, *args)]
        if isinstance(op, CumOp) and op.mode == "add" and not has_effects(x):
            with np.errstate(over="ignore"):  # the bounds of expressions saturate by design
                return [np.cumsum(arrays.small(x), axis=op.axis)]
        if isinstance(op, CumOp) and op.mode == "add":
            return [linalg.accumulate(arrays, x, op.axis)]
        raise Untraceable(f"passes them through {op}, which pgmm cannot follow")

    def _scatter(self, op: Any, x: Traced, y: Traced, *index: Any) -> Traced:
        key = tuple(unflatten_index_variables([plain(i) for i in index], op.idx_list))
        ids = indices(x.shape)
        targets = np.asarray(ids[key])
        y = self.arrays.broadcast(y, targets.shape)
        if op.set_instead_of_inc:
            ids[key] = indices(targets.shape, x.size)
            return self.arrays.take(self.arrays.join([x, y]), ids)
        if is_data(y):
            sums = np.bincount(targets.ravel(), np.ravel(y), x.size)  # type: ignore[arg-type]
            return self.arrays.map(add, x, sums.reshape(x.shape))
        return self.arrays.map(add, x, self.arrays.segment_sum(y, targets.ravel(), x.shape))

    def _opaque(self, node: Apply, args: list[Any]) -> list[Any]:
        """Any other operation on the parameters alone stays a PyTensor graph."""
        args = [a if is_data(a) else self.arrays.small(a) for a in args]
        outputs = perform(node, [a if is_data(a) else evaluate(a, self.theta) for a in args])
        function = as_function(node, args, sum(map(np.size, outputs)))
        whole = foreign(function, [e for a in args if not is_data(a) for e in a.flat])
        places = count()
        return [
            objects([foreign(Element(next(places)), [whole]) for _ in range(y.size)], y.shape)
            for y in map(np.asarray, outputs)
        ]


def _content(x: Any) -> Hashable | None:
    """All that there is to a small array, or ``None``."""
    if type(x) is not np.ndarray or x.size > _FEW:
        return None
    return x.shape, x.dtype.char, tuple(x.flat) if x.dtype.hasobject else x.tobytes()


def _held(x: Variable) -> Any:
    if isinstance(x, Constant):
        return x.data
    if isinstance(x, SharedVariable):
        return x.get_value(borrow=True)
    raise Untraceable(f"needs {x}, which has no value")


def _array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, _SCALARS) else value


@functools.cache
def _is_variable(kind: type) -> bool:
    """PyTensor's classes are abstract ones, for which ``isinstance`` is slow."""
    return issubclass(kind, Variable)


@functools.cache
def _is_check(kind: type) -> bool:
    return issubclass(kind, CheckAndRaise)


def _logsumexp(*terms: Expr) -> Expr:
    return functools.reduce(lambda a, b: apply("logaddexp", a, b), terms)


def _is_sparse_dot(op: Any, args: list[Any]) -> bool:
    if not any(map(sparse.issparse, args)):
        return False
    from pytensor.sparse import math as products  # slow to import, unless the model has done so

    return isinstance(op, products.Dot | products.StructuredDot)


def _dot(arrays: Arrays, a: Any, b: Any) -> Traced:
    shape = (*a.shape[:-1], *b.shape[1:]) if max(a.ndim, b.ndim) <= 2 else None
    a = a.reshape((1, -1)) if a.ndim == 1 else a
    b = b.reshape((-1, 1)) if b.ndim == 1 else b
    result = linalg.matmul(arrays, a, b)
    return result if shape is None else result.reshape(shape)


def _reach_differs(a: Traced, b: Traced) -> bool:
    """Whether two branches hold different effects, so that a row sees only those of its own."""
    if not (isinstance(a, Rows) and isinstance(b, Rows)):
        return False
    first, second = (
        {c for piece in x.pieces for c in columns(piece) if c.kind == "effect"} for x in (a, b)
    )
    return bool(first and second) and first != second


def _check_indices(node: Apply, args: list[Any]) -> None:
    """Compiled PyTensor reads past the end of an array without a word."""
    if not all(map(is_data, args[1:])):
        return
    key = unflatten_index_variables(args[1:], node.op.idx_list)
    if any(isinstance(i, np.ndarray) and i.dtype == bool for i in key):
        return
    for size, index in zip(args[0].shape, key, strict=False):
        if isinstance(index, slice) or not index.size:
            continue
        low, high = index.min(), index.max()
        # pandas codes a missing label as -1, which NumPy reads as the last cluster.
        wraps = low == -1 and high == size - 1 and has_effects(args[0])
        if high >= size or low < -size or wraps:
            source = next(x for x, a in zip(node.inputs, args, strict=True) if a is index)
            raise BadIndex(node.inputs[0], source, high if high >= size else low, size)


class BadIndex(Exception):
    """The indexed variable, the index variable, the bad value and the length of the axis."""
