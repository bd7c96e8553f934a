"""Which free variables are effects, and which are parameters.

Effects are arrays whose spread is estimated. A centred one says so in its own distribution. A
non-centred one is multiplied by another free variable, alone or in a sum. Of two arrays that
multiply each other, as scores and loadings do, the effects are the more numerous.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.distributions.transforms import Ordered, ZeroSumTransform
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

from pgmm.arguments import Effects
from pgmm.structure.errors import StructureError, UnclearEffects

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
_MANY = 10  # elements from which an array in a scaled predictor may well be effects

type _Role = Literal["effect", "parameter", "unclear"]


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


class _Population(NamedTuple):
    """A family of distributions, and the free variables that set its spread."""

    family: str | None
    spread: frozenset[Variable]


@dataclass(frozen=True)
class Roles:
    """The part that each variable of a model plays.

    Attributes
    ----------
    likelihood
        The observed variables, and the Potentials that depend on an effect.
    unobserved
        Free variables on which nothing observed depends, such as missing responses.
    scalings
        Of the non-centred effects that are multiplied on their own.
    scaled_together
        Pairs of effects that are added and then multiplied by one scale.
    """

    effects: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    likelihood: tuple[Variable, ...]
    unobserved: tuple[Variable, ...]
    scalings: dict[Variable, Scaling]
    scaled_together: tuple[tuple[Variable, Variable], ...] = ()


def quote(variables: Iterable[Variable | str]) -> str:
    """Names as a message shows them: 'a', 'b' and 'c'."""
    names = [repr(getattr(x, "name", x)) for x in variables]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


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


def find_roles(model: pm.Model, effects: Effects = None) -> Roles:
    targets = [*model.observed_RVs, *model.potentials]
    if not targets:
        raise StructureError("The model has no observed variable, so it has no likelihood.")
    graph = _Graph(model, targets)
    free = [rv for rv in model.free_RVs if rv in graph.needed]
    if discrete := [rv for rv in free if np.dtype(rv.dtype).kind != "f"]:
        raise StructureError(
            f"{quote(discrete)} is discrete. pgmm needs continuous effects and parameters: "
            "sum it out, for instance with pm.Mixture."
        )
    chosen = _guess(graph, free) if effects is None else _named(free, effects)
    parameters = [rv for rv in free if rv not in chosen]
    for rv in parameters:
        if parents := [e for e in chosen if e in graph.parents(rv)]:
            raise StructureError(
                f"The prior of {rv.name!r} depends on the effect {quote(parents)}, so it must be "
                f"integrated out too. Pass effects={[x.name for x in [*chosen, rv]]}."
            )
    potentials = [p for p in model.potentials if graph.sources[p] & set(chosen)]
    scalings = {rv: found for rv in chosen if (found := graph.scaling(rv))}
    return Roles(
        tuple(chosen),
        tuple(parameters),
        (*model.observed_RVs, *potentials),
        tuple(rv for rv in model.free_RVs if rv not in graph.needed),
        {rv: scaling for rv, scaling in scalings.items() if not scaling.added},
        tuple(
            (a, b)
            for a, b in combinations(scalings, 2)
            if scalings[a].added and scalings[a].product is scalings[b].product
        ),
    )


def _named(free: list[Variable], names: str | Sequence[str]) -> list[Variable]:
    names = [getattr(n, "name", n) for n in ([names] if isinstance(names, str) else names)]
    unknown = [name for name in names if name not in [rv.name for rv in free]]
    if unknown:
        raise StructureError(
            f"effects={names} must name free variables of the likelihood, and "
            f"{quote(unknown)} is not one. The model has {quote(free)}."
        )
    return [rv for rv in free if rv.name in names]


def _guess(graph: _Graph, free: list[Variable]) -> list[Variable]:
    """The arrays whose spread another variable sets, and the scalars of the same populations."""
    transforms = graph.model.rvs_to_transforms
    arrays = [rv for rv in free if rv.ndim and not isinstance(transforms[rv], Ordered)]
    roles = {rv: _role(graph, rv) for rv in arrays}
    candidates = [rv for rv in arrays if roles[rv] != "parameter"]
    in_scales = {x for rv in candidates for x in graph.scale(rv)}
    # A part of the scale of other effects, such as the entries of a Cholesky factor, is a
    # parameter unless it has one sd of its own.
    chosen = [
        rv
        for rv in candidates
        if rv not in in_scales or roles[rv] == "unclear" or graph.has_own_sd(rv)
    ]
    if (unclear := [rv for rv in chosen if roles[rv] == "unclear"]) and len(chosen) > 1:
        clear = [rv for rv in chosen if rv not in unclear] or [max(unclear, key=graph.size)]
        raise UnclearEffects(
            f"It is not clear which of {quote(chosen)} are random effects. Name them, as in "
            f"effects={[rv.name for rv in clear]} or effects={[rv.name for rv in chosen]}.",
            [rv.name for rv in clear],
        )

    def population(rv: Variable) -> _Population:
        scaling = graph.scaling(rv)
        has_sd = scaling and graph.is_positive(scaling.factor) and rv not in in_scales
        scale = graph.scale(rv) if has_sd else frozenset()
        return _Population(distribution(rv)[0], graph.spread(rv) | scale)

    above = in_scales.union(*map(graph.parents, free))
    scalars = [rv for rv in free if not rv.ndim and rv not in above and population(rv).spread]
    # With no such array, the effects may have been declared one by one, in a loop.
    repeated = {each for each, count in Counter(map(population, scalars)).items() if count > 1}
    populations = set(map(population, chosen)) or repeated
    chosen += [rv for rv in scalars if population(rv) in populations]
    is_by_hand = getattr(graph.model, "formula", None) is None
    if not chosen and is_by_hand and (indexed := [rv for rv in arrays if graph.is_indexed(rv)]):
        raise UnclearEffects(
            "The model has no random effect: no array's spread is set by another free variable. "
            f"If {quote(indexed)} should be integrated out, name it in effects=. To fit the model "
            "without effects, pass effects=[]."
        )
    return [rv for rv in free if rv in chosen]


def _role(graph: _Graph, rv: Variable) -> _Role:
    """An array's role, from its distribution and from what multiplies it."""
    if graph.spread(rv):
        return "effect"
    if (scaling := graph.scaling(rv)) is None:
        return "parameter"
    if scaling.added:
        return _role_in_a_sum(graph, rv, scaling)
    rivals = [x for x in graph.scale(rv) if x.ndim and (graph.is_real(x) or graph.spread(x))]
    if any(graph.outnumbers(x, rv) for x in rivals):
        return "parameter"
    multiplied = [x for x in rivals if x in graph.linear[scaling.factor]]
    if alike := [x for x in multiplied if not graph.outnumbers(rv, x)]:
        return "parameter" if any(map(graph.has_own_sd, alike)) else "unclear"
    has_sd = not multiplied and graph.is_positive(scaling.factor)
    return "effect" if has_sd or graph.is_standard(rv) else "unclear"


def _role_in_a_sum(graph: _Graph, rv: Variable, scaling: Scaling) -> _Role:
    """The role of a standard array in ``factor * (rv + others)``."""
    if loadings := [x for x in graph.scale(rv) if x.ndim and not _is_one_number(scaling.factor)]:
        # Loadings multiply a whole predictor, whose scores are its most numerous part.
        is_largest = not any(graph.outnumbers(x, rv) for x in scaling.added)
        is_scores = is_largest and all(graph.outnumbers(rv, x) for x in loadings)
        return "effect" if is_scores else "parameter"
    if all(map(graph.is_standard, scaling.added)):
        return "effect"
    return "unclear" if graph.size(rv) >= _MANY else "parameter"


def _is_one_number(x: Variable) -> bool:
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


class _Graph:
    """Which free variables reach each variable of a model's graph.

    Attributes
    ----------
    sources
        By variable, the free variables whose values reach it, not looking behind them.
    linear
        Those of them that reach it through linear operations.
    needed
        The free variables on which the likelihood depends, however indirectly.
    """

    def __init__(self, model: pm.Model, targets: list[Variable]) -> None:
        self.model = model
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
        location, scale = (x.eval(mode="FAST_COMPILE") for x in arguments[-2:])
        return bool(np.all(location == 0) and np.all(scale == 1))

    def size(self, rv: Variable) -> int:
        is_known = None not in rv.type.shape
        return int(np.prod(rv.type.shape if is_known else rv.shape.eval(mode="FAST_COMPILE")))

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
        return bool(scaling and _is_one_number(scaling.factor) and self.is_positive(scaling.factor))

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
            if others and _is_one_number(x):  # a coefficient
                return None
            has_offset = path.has_offset or not all(self.sources[i] for i in node.inputs)
            return _Path(path.added | others, has_offset, path.has_design)
        if others:
            is_joined = isinstance(node.op, _JOINS) and all(
                self.is_real(each) and not self.parents(each) for each in others | {rv}
            )
            return path if is_joined else None
        if _is_one_number(x) and not _is_one_number(node.outputs[-1]):  # times a covariate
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


def is_ordered(model: pm.Model, rv: Variable) -> bool:
    """Whether its first coordinate is its least element, and the others are the logs of gaps."""
    return isinstance(model.rvs_to_transforms[rv], pm.distributions.transforms.Ordered)
