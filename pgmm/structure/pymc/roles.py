"""Which free variables are effects, and which are parameters."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
from pgmm.structure.errors import StructureError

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


class Scaling(NamedTuple):
    """The product that gives a non-centred effect its spread, and that product's other factor."""

    product: Variable
    factor: Variable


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
        Of the non-centred effects.
    """

    effects: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    likelihood: tuple[Variable, ...]
    unobserved: tuple[Variable, ...]
    scalings: dict[Variable, Scaling]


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
    scalings = {rv: found for rv in free if (found := graph.scaling(rv))}
    chosen = _guess(graph, free, scalings) if effects is None else _named(free, effects)
    parameters = [rv for rv in free if rv not in chosen]
    for rv in parameters:
        if parents := [e for e in chosen if e in graph.parents(rv)]:
            raise StructureError(
                f"The prior of {rv.name!r} depends on the effect {quote(parents)}, so it must be "
                f"integrated out too. Pass effects={[x.name for x in [*chosen, rv]]}."
            )
    potentials = [p for p in model.potentials if graph.sources[p] & set(chosen)]
    return Roles(
        tuple(chosen),
        tuple(parameters),
        (*model.observed_RVs, *potentials),
        tuple(rv for rv in model.free_RVs if rv not in graph.needed),
        {rv: scalings[rv] for rv in chosen if rv in scalings},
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


def _guess(
    graph: _Graph, free: list[Variable], scalings: dict[Variable, Scaling]
) -> list[Variable]:
    """The arrays whose spread another variable sets, and the scalars of the same populations."""
    transforms = graph.model.rvs_to_transforms
    arrays = [rv for rv in free if rv.ndim and not isinstance(transforms[rv], Ordered)]
    scales = {rv: graph.sources[scaling.factor] for rv, scaling in scalings.items()}
    scaled = [rv for rv in scalings if graph.is_positive(scalings[rv].factor)]
    # An array that feeds the spread of another, as log-sds do, is a parameter.
    in_scales = {source for rv in scaled if rv.ndim for source in scales[rv]}
    non_centred = set(scaled) - in_scales
    clear = [rv for rv in arrays if graph.spread(rv) or rv in non_centred]
    unclear = [
        rv
        for rv in arrays
        if rv in scalings and rv not in {*clear, *in_scales} and scales[rv].isdisjoint(clear)
    ]
    if unclear and len(clear + unclear) > 1:
        # Of two arrays that multiply each other, as loadings and scores do, the effects are larger.
        likeliest = clear or [max(unclear, key=lambda rv: rv.size.eval(mode="FAST_COMPILE"))]
        raise StructureError(
            f"It is not clear which of {quote(clear + unclear)} are random effects. Name "
            f"them, as in effects={[rv.name for rv in likeliest]}."
        )

    def population(rv: Variable) -> _Population:
        scale = scales[rv] if rv in non_centred else frozenset()
        return _Population(distribution(rv)[0], graph.spread(rv) | scale)

    chosen = clear or unclear
    above = in_scales.union(*map(graph.parents, free))
    scalars = [rv for rv in free if not rv.ndim and rv not in above and population(rv).spread]
    # With no such array, the effects may have been declared one by one, in a loop.
    repeated = {each for each, count in Counter(map(population, scalars)).items() if count > 1}
    populations = set(map(population, chosen)) or repeated
    chosen += [rv for rv in scalars if population(rv) in populations]
    is_by_hand = getattr(graph.model, "formula", None) is None
    if not chosen and is_by_hand and (indexed := [rv for rv in arrays if graph.is_indexed(rv)]):
        raise StructureError(
            "The model has no random effect: no array's spread is set by another free variable. "
            f"If {quote(indexed)} should be integrated out, name it in effects=. To fit the model "
            "without effects, pass effects=[]."
        )
    return [rv for rv in free if rv in chosen]


class _Graph:
    """Which free variables reach each variable of a model's graph.

    Attributes
    ----------
    sources
        By variable, the free variables whose values reach it, not looking behind them.
    needed
        The free variables on which the likelihood depends, however indirectly.
    """

    def __init__(self, model: pm.Model, targets: list[Variable]) -> None:
        self.model = model
        self.clients: dict[Variable, list[Apply]] = defaultdict(list)
        self.sources: dict[Variable, frozenset[Variable]] = defaultdict(frozenset)
        free = set(model.free_RVs)
        for node in toposort(targets):
            for x in node.inputs:
                self.clients[x].append(node)
            inputs = [] if isinstance(node.op, Shape | Shape_i) else node.inputs
            reached = frozenset().union(*(self.sources[x] for x in inputs))
            for output in node.outputs:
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

    def scaling(self, rv: Variable) -> Scaling | None:
        """The first product of ``rv``, or of elements of it, with another free variable.

        On the way it may be joined to other standard variables, by stacking or concatenation.
        A product with something like an sd comes before any other, such as one with a correlation.
        """
        if not self.is_real(rv):
            return None
        reached, products = [rv], []
        for x in reached:
            for node in self.clients[x]:
                op, output = getattr(node.op, "core_op", node.op), node.outputs[-1]
                scalar_op = getattr(op, "scalar_op", None)
                is_product = isinstance(scalar_op, ps.Mul | ps.TrueDiv) or isinstance(op, _PRODUCTS)
                is_divisor = isinstance(scalar_op, ps.TrueDiv) and node.inputs[0] is not x
                is_linear = is_product or scalar_op is None or isinstance(scalar_op, _LINEAR)
                if is_divisor or not is_linear or output in reached:
                    continue
                factors = [i for i in node.inputs if self.sources[i] and rv not in self.sources[i]]
                if is_product and factors:
                    products.append(Scaling(output, factors[0]))
                elif self.sources[output] == self.sources[x] or self._joins_standard(node):
                    reached.append(output)
        return max(products, key=lambda scaling: self.is_positive(scaling.factor), default=None)

    def _joins_standard(self, node: Apply) -> bool:
        """Whether a node lays side by side variables whose distributions are fixed."""
        joined = self.sources[node.outputs[0]]
        return isinstance(node.op, _JOINS) and all(
            self.is_real(rv) and not self.parents(rv) for rv in joined
        )

    def is_positive(self, x: Variable) -> bool:
        """Whether ``x`` looks like a standard deviation or a Cholesky factor."""
        if any(self.model.rvs_to_transforms[rv] is not None for rv in self.sources[x]):
            return True
        inner = (v.owner.op for v in ancestors([x], self.sources[x]) if v.owner and self.sources[v])
        return any(isinstance(getattr(op, "scalar_op", None), _POSITIVE) for op in inner)
