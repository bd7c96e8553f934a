"""How the variables of a model depend on each other: through distributions, sums and products."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.distributions.transforms import ZeroSumTransform
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor
from pytensor.xtensor.indexing import Index
from pytensor.xtensor.math import Dot as DimsDot
from pytensor.xtensor.shape import Concat, Transpose

# By distribution, the position of the argument that moves it without spreading it.
LOCATION: dict[str | None, int] = {
    "cauchy": 0,
    "gumbel": 0,
    "laplace": 0,
    "logistic": 0,
    "lognormal": 0,
    "multivariate_normal": 0,
    "normal": 0,
    "t": 1,
}
_PRODUCTS = Dot | BatchedDot | Einsum | DimsDot
_JOINS = Join | MakeVector | IncSubtensor | AdvancedIncSubtensor | Concat
_LINEAR = ps.Add | ps.Sub | ps.Neg | ps.Identity | ps.Cast | ps.Switch | ps.Second
_POSITIVE = ps.Exp | ps.Abs | ps.Sqrt | ps.Softplus | ps.Sqr
_OUTNUMBERS = 2  # the ratio of two arrays' sizes from which the larger is clearly the effects


class Scaling(NamedTuple):
    """A product that may give a non-centred effect its spread, and that product's other factor.

    ``added`` holds the free variables that are added to the effect before it is multiplied.
    """

    product: Variable
    factor: Variable
    added: frozenset[Variable] = frozenset()


class _Path(NamedTuple):
    """What has happened to an array on its way through linear operations."""

    added: frozenset[Variable] = frozenset()
    has_offset: bool = False  # data were added, as in a residual
    has_design: bool = False  # a matrix of data multiplied it, as it does coefficients


def untransposed(rv: Variable) -> Variable:
    """The draw itself, which ``pymc.dims`` transposes into the order of ``dims``."""
    return rv.owner.inputs[0] if isinstance(rv.owner.op, Transpose) else rv


def distribution(rv: Variable) -> tuple[str | None, list[Variable]]:
    """The name and the arguments of a random variable's distribution."""
    rv = untransposed(rv)
    op = rv.owner.op
    if hasattr(op, "core_op") and hasattr(op, "extra_dims"):  # from pymc.dims
        return getattr(op.core_op, "name", None), rv.owner.inputs[1 + len(op.extra_dims) :]
    is_described = hasattr(op, "dist_params") and op.signature  # pm.Truncated's op is not
    arguments = op.dist_params(rv.owner) if is_described else rv.owner.inputs
    return getattr(op, "name", None), list(arguments)


def is_one_number(x: Variable) -> bool:
    return all(length == 1 for length in x.type.shape)


def _scalar_op(node: Apply) -> ps.ScalarOp | None:
    return getattr(getattr(node.op, "core_op", node.op), "scalar_op", None)


def _is_product(node: Apply) -> bool:
    op = getattr(node.op, "core_op", node.op)
    return isinstance(_scalar_op(node), ps.Mul | ps.TrueDiv) or isinstance(op, _PRODUCTS)


def _linear_inputs(node: Apply) -> list[Variable]:
    """The inputs in each of which an operation is linear, when the others are held."""
    scalar_op = _scalar_op(node)
    if isinstance(scalar_op, ps.TrueDiv):
        return node.inputs[:1]
    is_linear = scalar_op is None or isinstance(scalar_op, _LINEAR | ps.Mul)
    return node.inputs if is_linear and not isinstance(node.op, Shape | Shape_i) else []


class Dependence:
    """Which free variables reach each variable of a model's graph.

    Attributes
    ----------
    sources
        By variable, the free variables whose values reach it, not looking behind them.
    linear
        Those of them that reach it through linear operations.
    needed
        The free variables on which the likelihood depends, however indirectly.
    has_read_data
        Whether any answer so far may depend on what the model's containers hold.
    """

    def __init__(self, model: pm.Model, targets: list[Variable]) -> None:
        self.model, self.has_read_data = model, False
        self.clients: dict[Variable, list[Apply]] = defaultdict(list)
        self.sources: dict[Variable, frozenset[Variable]] = defaultdict(frozenset)
        self.linear: dict[Variable, frozenset[Variable]] = defaultdict(frozenset)
        self._scalings: dict[Variable, Scaling | None] = {}
        free = set(model.free_RVs)
        for node in toposort(targets):
            for x in node.inputs:
                self.clients[x].append(node)
            inputs = [] if isinstance(node.op, Shape | Shape_i) else node.inputs
            reached = frozenset().union(*(self.sources[x] for x in inputs))
            linear = reached and frozenset().union(*(self.linear[x] for x in _linear_inputs(node)))
            for output in node.outputs:
                self.linear[output] = frozenset([output]) if output in free else linear
                self.sources[output] = frozenset([output]) if output in free else reached
        self.needed: set[Variable] = set()
        pending = [rv for target in targets for rv in self.sources[target]]
        while pending:
            if (rv := pending.pop()) not in self.needed:
                self.needed.add(rv)
                pending += self.parents(rv)

    def is_indexed(self, rv: Variable) -> bool:
        """Whether rows pick elements of ``rv``, or of a function of it alone, as of an effect."""
        nodes = (
            node for x, nodes in self.clients.items() if self.sources[x] == {rv} for node in nodes
        )
        return any(isinstance(node.op, AdvancedSubtensor | Index) for node in nodes)

    def parents(self, rv: Variable) -> set[Variable]:
        return {p for x in distribution(rv)[1] for p in self.sources[x]}

    def spread(self, rv: Variable) -> frozenset[Variable]:
        """The free variables that set the spread of ``rv`` in its own distribution."""
        name, arguments = distribution(rv)
        others = [x for i, x in enumerate(arguments) if i != LOCATION.get(name)]
        return frozenset().union(*(self.sources[x] for x in others))

    def is_real(self, rv: Variable) -> bool:
        """Whether each element may have either sign, so that scaling it makes an effect."""
        transform = self.model.rvs_to_transforms[rv]
        return transform is None or transform.name == ZeroSumTransform.name

    def is_standard(self, rv: Variable) -> bool:
        """Whether it is an array of either sign with a location of 0 and a fixed scale of 1."""
        if not rv.ndim or not self.is_real(rv) or self.parents(rv):
            return False
        name, arguments = distribution(rv)
        if name in ("multivariate_normal", "icar", "car") or self.model.rvs_to_transforms[rv]:
            return True
        if name not in LOCATION:
            return False
        location, scale = map(self._value, arguments[-2:])
        return bool(np.all(location == 0) and np.all(scale == 1))

    def size(self, rv: Variable) -> int:
        is_known = None not in rv.type.shape
        return int(np.prod(rv.type.shape if is_known else self._value(rv.shape)))

    def _value(self, x: Variable) -> np.ndarray:
        self.has_read_data = True
        return x.eval(mode="FAST_COMPILE")

    def outnumbers(self, rv: Variable, other: Variable) -> bool:
        return self.size(rv) >= _OUTNUMBERS * self.size(other)

    def scale(self, rv: Variable) -> frozenset[Variable]:
        """The free variables in what multiplies ``rv``."""
        scaling = self.scaling(rv)
        return self.sources[scaling.factor] if scaling else frozenset()

    def has_own_sd(self, rv: Variable) -> bool:
        """Whether it is centred, or is multiplied by one positive number."""
        if self.spread(rv):
            return True
        scaling = self.scaling(rv)
        return bool(scaling and is_one_number(scaling.factor) and self.is_positive(scaling.factor))

    def scaling(self, rv: Variable) -> Scaling | None:
        """The first product of ``rv``, or of elements of it, with another free variable.

        A product of its own comes before that of a sum, and one with something like an sd before
        any other, such as one with a correlation or with a loading.
        """

        def preference(scaling: Scaling) -> tuple[bool, bool, bool]:
            holds_array = any(x.ndim and self.is_real(x) for x in self.linear[scaling.factor])
            return not scaling.added, not holds_array, self.is_positive(scaling.factor)

        if rv not in self._scalings:
            products = self._products(rv) if self.is_real(rv) else []
            self._scalings[rv] = max(products, key=preference, default=None)
        return self._scalings[rv]

    def _products(self, rv: Variable) -> list[Scaling]:
        """Follow ``rv`` through linear operations, on each way up to its first product."""
        paths, products = {rv: _Path()}, []
        for x in (reached := [rv]):
            for node in self.clients[x]:
                output = node.outputs[-1]
                if output in paths or x not in _linear_inputs(node):
                    continue
                factors = [i for i in node.inputs if self.sources[i] and rv not in self.sources[i]]
                if _is_product(node) and factors:
                    if self._may_scale(rv, paths[x], node):
                        products.append(Scaling(output, factors[0], paths[x].added))
                elif (path := self._followed(rv, x, paths[x], node)) is not None:
                    paths[output] = path
                    reached.append(output)
        return products

    def _followed(self, rv: Variable, x: Variable, path: _Path, node: Apply) -> _Path | None:
        """The path past a linear operation on ``x``, unless that mixes it with other things."""
        others = self.sources[node.outputs[-1]] - self.sources[x]
        if isinstance(_scalar_op(node), ps.Add | ps.Sub):
            if others and is_one_number(x):  # a coefficient
                return None
            has_offset = path.has_offset or not all(self.sources[i] for i in node.inputs)
            return _Path(path.added | others, has_offset, path.has_design)
        if others:
            is_joined = isinstance(node.op, _JOINS) and all(
                self.is_real(each) and not self.parents(each) for each in others | {rv}
            )
            return path if is_joined else None
        if is_one_number(x) and not is_one_number(node.outputs[-1]):  # times a covariate
            return path._replace(has_design=True)
        return (
            path._replace(has_design=True) if _is_product(node) and not _scalar_op(node) else path
        )

    def _may_scale(self, rv: Variable, path: _Path, product: Apply) -> bool:
        """Whether a product gives ``rv`` a spread, and does not just rescale a whole predictor."""
        if not path.added:
            return True
        if path.has_offset or not rv.ndim:
            return False
        is_predictor = path.has_design or isinstance(_scalar_op(product), ps.TrueDiv)
        return all(map(self.is_standard, [*path.added, rv] if is_predictor else [rv]))

    def is_positive(self, x: Variable) -> bool:
        """Whether ``x`` looks like a standard deviation or a Cholesky factor."""
        if any(self.model.rvs_to_transforms[rv] is not None for rv in self.sources[x]):
            return True
        inner = (v.owner.op for v in ancestors([x], self.sources[x]) if v.owner and self.sources[v])
        return any(isinstance(getattr(op, "scalar_op", None), _POSITIVE) for op in inner)
