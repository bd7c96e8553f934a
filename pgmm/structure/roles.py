"""Which free variables are effects, and which are parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.distributions.transforms import Ordered
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import Elemwise

from pgmm.arguments import Effects
from pgmm.structure.errors import StructureError

# Distributions whose first argument moves them without spreading them. Student's t has it second.
_LOCATION = dict.fromkeys(
    ("normal", "multivariate_normal", "laplace", "logistic", "cauchy", "gumbel", "lognormal"), 0
) | {"t": 1}
_SIZES = {"Shape", "Shape_i"}
_PRODUCTS = {"Dot", "StructuredDot", "BatchedDot", "Einsum"}
_LINEAR = ps.Add | ps.Sub | ps.Neg | ps.Identity | ps.Cast | ps.Switch | ps.Second
_SPREADING = ps.Exp | ps.Abs | ps.Sqrt | ps.Softplus | ps.Sqr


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
        For a non-centred effect, the product that gives it its spread, and the other factor.
    """

    effects: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    likelihood: tuple[Variable, ...]
    unobserved: tuple[Variable, ...]
    scalings: dict[Variable, tuple[Variable, Variable]]


def quote(variables: Iterable[Variable | str]) -> str:
    """Names as a message shows them: 'a', 'b' and 'c'."""
    names = [repr(getattr(x, "name", x)) for x in variables]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def untransposed(rv: Variable) -> Variable:
    """The draw itself, which ``pymc.dims`` transposes into the order of ``dims``."""
    return rv.owner.inputs[0] if type(rv.owner.op).__name__ == "Transpose" else rv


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
    if not isinstance(model, pm.Model):
        raise TypeError(
            f"Expected a pm.Model, not {type(model).__name__}. For a Bambi model, call "
            "spec.build() and pass spec.backend.model."
        )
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
    scalings = {rv: found for rv in free if rv.ndim and (found := graph.scaling(rv))}
    chosen = graph.guess(free, scalings) if effects is None else _named(model, free, effects)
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


def _named(model: pm.Model, free: list[Variable], names: str | Sequence[str]) -> list[Variable]:
    names = [getattr(n, "name", n) for n in ([names] if isinstance(names, str) else names)]
    unknown = [name for name in names if name not in [rv.name for rv in free]]
    if unknown or not names:
        raise StructureError(
            f"effects={names} must name free variables of the likelihood, and "
            f"{quote(unknown) or 'nothing'} is not one. The model has {quote(free)}."
        )
    return [rv for rv in free if rv.name in names]


class _Graph:
    def __init__(self, model: pm.Model, targets: list[Variable]) -> None:
        self.model = model
        self.clients: dict[Variable, list[Apply]] = defaultdict(list)
        # The free variables whose values reach each variable, not looking behind them.
        self.sources: dict[Variable, frozenset[Variable]] = defaultdict(frozenset)
        free = set(model.free_RVs)
        for node in toposort(targets):
            for x in node.inputs:
                self.clients[x].append(node)
            inputs = [] if type(node.op).__name__ in _SIZES else node.inputs
            reached = frozenset().union(*(self.sources[x] for x in inputs))
            for output in node.outputs:
                self.sources[output] = frozenset([output]) if output in free else reached
        self.needed: set[Variable] = set()
        pending = [rv for target in targets for rv in self.sources[target]]
        while pending:
            if (rv := pending.pop()) not in self.needed:
                self.needed.add(rv)
                pending += self.parents(rv)

    def parents(self, rv: Variable) -> set[Variable]:
        return {p for x in distribution(rv)[1] for p in self.sources[x]}

    def has_spread(self, rv: Variable) -> bool:
        """Whether a free variable sets the spread of ``rv`` in its own distribution."""
        name, arguments = distribution(rv)
        return any(self.sources[x] for i, x in enumerate(arguments) if i != _LOCATION.get(name))  # type: ignore[arg-type]

    def scaling(self, rv: Variable) -> tuple[Variable, Variable] | None:
        """The first product of ``rv``, or of elements of it, with another free variable.

        One with something like an sd comes before any other, such as one with a correlation.
        """
        if self.model.rvs_to_transforms[rv] is not None and "ZeroSum" not in str(rv.owner.op):
            return None
        pending, seen, products = [rv], {rv}, []
        for x in pending:
            for node in self.clients[x]:
                op = getattr(node.op, "core_op", node.op)
                scalar = (
                    op.scalar_op if isinstance(op, Elemwise) else getattr(op, "scalar_op", None)
                )
                output = node.outputs[-1]
                if isinstance(scalar, ps.TrueDiv) and node.inputs[0] is not x:
                    continue
                if isinstance(scalar, ps.Mul | ps.TrueDiv) or type(op).__name__ in _PRODUCTS:
                    others = [
                        i for i in node.inputs if self.sources[i] and rv not in self.sources[i]
                    ]
                    if others:
                        products.append((output, others[0]))
                        continue
                elif scalar is not None and not isinstance(scalar, _LINEAR):
                    continue
                if self.sources[output] == {rv} and output not in seen:
                    seen.add(output)
                    pending.append(output)
        return max(products, key=lambda product: self.is_positive(product[1]), default=None)

    def is_positive(self, x: Variable) -> bool:
        """Whether ``x`` looks like a standard deviation or a Cholesky factor."""
        if any(self.model.rvs_to_transforms[rv] is not None for rv in self.sources[x]):
            return True
        inner = (v.owner.op for v in ancestors([x], self.sources[x]) if v.owner and self.sources[v])
        return any(isinstance(getattr(op, "scalar_op", None), _SPREADING) for op in inner)

    def guess(
        self, free: list[Variable], scalings: dict[Variable, tuple[Variable, Variable]]
    ) -> list[Variable]:
        transforms = self.model.rvs_to_transforms
        arrays = [rv for rv in free if rv.ndim and not isinstance(transforms[rv], Ordered)]
        spread = [rv for rv in arrays if self.has_spread(rv)]
        scaled = [rv for rv in scalings if self.is_positive(scalings[rv][1])]
        # An array that feeds the spread of another, as log-sds do, is a parameter.
        factors = {p for rv in scaled for p in self.sources[scalings[rv][1]]}
        sure = [rv for rv in arrays if rv in spread or (rv in scaled and rv not in factors)]
        doubtful = [
            rv
            for rv in scalings
            if rv not in sure and rv not in factors and not self.sources[scalings[rv][1]] & {*sure}
        ]
        if sure and not doubtful:
            return sure
        if not sure and len(doubtful) == 1:
            return doubtful
        if doubtful:
            raise StructureError(
                f"It is not clear which of {quote(sure + doubtful)} are random effects. Name "
                f"them, as in effects={[rv.name for rv in sure or doubtful[:1]]}."
            )
        hint = f" If {quote(arrays)} should be integrated out, name it in effects=." * bool(arrays)
        raise StructureError(
            "The model has no random effect: no array's spread is set by another free variable."
            + hint
        )
