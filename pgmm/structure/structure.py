"""What pgmm knows of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from operator import mul, truediv
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.scalar import TrueDiv

from pgmm.structure.clusters import Clusters, Nesting, components, find_nesting
from pgmm.structure.factors import FreeFactor
from pgmm.structure.pymc.graphs import Graphs
from pgmm.structure.pymc.roles import Roles
from pgmm.structure.terms.blocks import Block
from pgmm.structure.terms.inputs import Inputs
from pgmm.structure.terms.prior import Prior
from pgmm.structure.terms.term import Term
from pgmm.structure.tracing.arrays import Rows, Traced, Untraceable, evaluate, has_effects, is_data
from pgmm.structure.tracing.fields import Fields
from pgmm.structure.tracing.summands import split_sum
from pgmm.structure.tracing.tracer import Tracer
from pgmm.structure.variables import Labels, Vector

NO_EFFECT = "(no effect)"


@dataclass(frozen=True, eq=False)
class Structure:
    """A model with its data, as a sum of terms in two flat vectors.

    ``theta`` holds the parameters: unconstrained, with the regression coefficients whitened. The
    effects' vector is unconstrained too, and free of location and scale where its distribution
    allows. `values` turns both into the user's variables.

    Attributes
    ----------
    is_untransformed
        Whether each coordinate of ``theta`` belongs to an untransformed variable.
    is_coefficient, is_covariance
        Each coordinate's role: a predictor is linear in it, or it shapes the distribution of the
        effects. Any other, such as a residual sd, has neither.
    is_standard
        Whether each effect is free of location and scale.
    blocks
        The effects that reach the rows through a linear predictor, by covariance factor.
    fields
        The arrays through which rows see many effects at once, if there are any.
    priors
        Those of the effects that a sparse precision joins. Any other prior is among the terms.
    aliased
        Coordinates whose column is a combination of earlier ones.
    start, effects_start
        PyMC's initial point, for ``theta`` and for the effects.
    free_factors
        By block, the covariance factors whose entries are coordinates. Only a search has any.
    tracer
        Makes a tracer for graphs over the value variables.
    """

    graphs: Graphs
    data: dict[Variable, np.ndarray]
    labels: Labels
    parameters: Vector
    effects: Vector
    is_untransformed: np.ndarray
    is_coefficient: np.ndarray
    is_covariance: np.ndarray
    is_standard: np.ndarray
    blocks: tuple[Block, ...]
    fields: Fields | None
    priors: tuple[Prior, ...]
    aliased: tuple[int, ...]
    start: np.ndarray
    effects_start: np.ndarray
    inputs: Inputs
    terms: tuple[Term, ...]
    tracer: Callable[..., Tracer]
    free_factors: dict[int, FreeFactor] = field(default_factory=dict)
    _derived: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def derived[T](self, make: Callable[[Structure], T]) -> T:
        """``make(self)``, made once: all methods share the packed rows, for instance."""
        if make not in self._derived:
            self._derived[make] = make(self)
        return self._derived[make]

    @property
    def model(self) -> pm.Model:
        return self.graphs.model

    @property
    def roles(self) -> Roles:
        return self.graphs.roles

    def in_factors(
        self, inputs: Inputs, factors: dict[int, FreeFactor], start: np.ndarray
    ) -> Structure:
        """The same terms, with the entries of some ``factors`` in place of their parameters.

        It shares all that is `derived`. The model's variables cannot be evaluated in it.
        """
        other = replace(self, inputs=inputs, free_factors=factors, start=start)
        object.__setattr__(other, "_derived", self._derived)
        vars(other)["clusters"] = self.clusters
        return other

    @cached_property
    def is_factor(self) -> np.ndarray:
        """Whether each coordinate is itself an entry of a covariance factor."""
        is_factor = np.zeros(len(self.start), bool)
        for factor in self.free_factors.values():
            is_factor[factor.places] = True
        return is_factor

    @cached_property
    def is_bounded(self) -> np.ndarray:
        """Whether each coordinate is like a log: the likelihood levels off toward its ends."""
        is_log_like = ~self.is_untransformed | self.is_covariance
        return is_log_like & ~self.is_coefficient & ~self.is_factor

    @cached_property
    def rows(self) -> int:
        return sum(term.size for term in self.terms if term.role == "likelihood")

    @cached_property
    def generic_theta(self) -> np.ndarray:
        """Parameters at which nothing vanishes by chance."""
        return self.start + _generic_step(self.start.size)

    @cached_property
    def clusters(self) -> Clusters:
        """The smallest groups of effects that are independent of each other."""
        if not self.effects.size:  # all rows are in the rest, whose one slot stays empty
            return Clusters(np.zeros(0, int), np.zeros(0, int), 0, 1)
        if self.fields is not None:  # which join all that they reach, so they are taken as one
            size = self.effects.size
            return Clusters(np.zeros(size, int), np.arange(size), 1, size)
        return components(self.terms, np.ones(self.effects.size, bool), self.priors)

    @property
    def width(self) -> int:
        """The most effects that one row holds."""
        return max(len(term.effects) for term in self.terms)

    @property
    def is_row_wise(self) -> bool:
        """Whether each row sees a few effects, and the rows are all there is to the density."""
        return self.fields is None and not self.priors

    def has_independent_levels(self, block: Block) -> bool:
        """Whether rows see a block's levels directly, and no precision joins those."""
        is_joined = any(prior.name in block.names for prior in self.priors)
        return not is_joined and all(use.basis is None for use in block.uses)

    @property
    def is_independent(self) -> bool:
        """Whether no cluster holds more effects than a row does, as nested or crossed ones do."""
        return self.is_row_wise and self.clusters.dimension <= max(self.width, 1)

    @cached_property
    def nesting(self) -> Nesting | None:
        """Two levels, if the clusters hold more effects than any row sees and split that way."""
        if self.is_independent or not self.is_row_wise:
            return None
        return find_nesting(self.terms, self.effects, self.clusters)

    @cached_property
    def cluster_count(self) -> int:
        """The number of clusters, and one more if there are rows that no effect reaches."""
        has_rest = any(not term.effects and term.role != "check" for term in self.terms)
        return self.clusters.count + has_rest

    def cluster_of(self, term: Term) -> np.ndarray:
        """The cluster of each row of a term."""
        if term.fields is not None:
            return np.zeros(term.size, int)
        if term.effects:
            first = term.effects[0]
            return first if self.clusters.dimension == 1 else self.clusters.of[first]
        return np.full(term.size, 0 if term.role == "check" else self.clusters.count)

    def level_axis(self, name: str) -> int:
        """The axis of an effect that runs over the groups: the effects of a row agree on it."""
        shape, at = self.effects.shapes[name] or (1,), self.effects.slices[name]
        shared = np.ones(len(shape), bool)
        for term in self.terms:
            own = [e[0] - at.start for e in term.effects if at.start <= e[0] < at.stop]
            shared &= np.ptp(np.unravel_index(own or [0], shape), axis=1) == 0
        return int(np.argmax(shared * shape))

    def thinned(self, step: int) -> Structure | None:
        """Every ``step``-th cluster, unless that leaves a term with no rows.

        It has the same ``theta``, but its effects have no names.
        """
        kept = self.clusters.of % step == 0
        renumbered = np.cumsum(kept) - 1
        rows = [
            np.flatnonzero(kept[term.effects[0]]) if term.effects else np.arange(0, term.size, step)
            for term in self.terms
        ]
        if not (all(map(len, rows)) and self.is_row_wise):
            return None
        parts = map(Term.select, self.terms, rows)
        terms = (replace(t, effects=tuple(renumbered[e] for e in t.effects)) for t in parts)
        shapes: dict[str, tuple[int, ...]] = {
            name: (int(kept[at].sum()),) for name, at in self.effects.slices.items()
        }
        return replace(
            self,
            terms=tuple(terms),
            blocks=tuple(block.select(rows, kept) for block in self.blocks),
            effects=Vector(shapes),
            effects_start=self.effects_start[kept],
            is_standard=self.is_standard[kept],
        )

    @cached_property
    def cluster_labels(self) -> tuple[str, np.ndarray]:
        """The name of the clusters' dim, and their labels."""
        count = self.clusters.count
        dim, labels = "cluster", np.arange(count)
        for name, shape in reversed(self.effects.shapes.items()):
            owners = self.clusters.of[self.effects.slices[name]].reshape(shape)
            for axis, length in enumerate(shape):
                lines = np.moveaxis(owners, axis, 0).reshape(length, -1)
                if length == count and (lines.T == lines[:, 0]).all():
                    order = np.full(count, -1)
                    order[lines[:, 0]] = np.arange(count)
                    if order.min() == 0:
                        dim = self.labels.dims(name, shape)[axis]
                        labels = self.labels.coords(dim, count)[order]
        if self.cluster_count > count:
            labels = np.array([*map(str, labels), NO_EFFECT], object)
        return dim, labels

    def by_cluster(self, values: np.ndarray, lead: tuple[str, ...] = ()) -> xr.DataArray:
        """Values of shape (..., cluster), labelled."""
        if not lead:
            return self._per_cluster.copy(deep=False, data=values)
        coords = {name: np.arange(n) for name, n in zip(lead, values.shape, strict=False)}
        return self._per_cluster.expand_dims(coords).copy(deep=False, data=values)

    @cached_property
    def _per_cluster(self) -> xr.DataArray:
        """Its index is built once, as that takes a pass over the labels."""
        dim, labels = self.cluster_labels
        return xr.DataArray(np.zeros(len(labels)), {dim: labels}, dim)

    def log_joint(self, theta: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """log p(y, effects | theta) by NumPy, for checks: (...) from (..., parameter or effect)."""
        inputs = self.inputs(theta)
        rows = [term.log_density(inputs, effects).sum(axis=-1) for term in self.terms]
        return np.sum([*rows, *(x.log_density(inputs, effects) for x in self.priors)], axis=0)

    def prior_covariance(self, theta: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """That of pairs of standard normal effects, some of which a precision may join."""
        result = 1.0 * (a == b)
        for prior in self.priors:
            at = self.effects.slices[prior.name]
            if (own := (np.minimum(a, b) >= at.start) & (np.maximum(a, b) < at.stop)).any():
                result[own] = prior.covariance(self.inputs(theta), a[own], b[own])
        return result

    @cached_property
    def prior_parts(self) -> tuple[list[Traced], list[Traced]]:
        """The parts of the parameters' log prior, and the checks that must hold."""
        tracer = self.tracer()
        parts = [part for graph in self.graphs.prior for part in split_sum(tracer, graph)]
        return parts, [guard.holds for guard in tracer.guards]

    def log_prior(self, theta: np.ndarray) -> np.ndarray:
        """The prior density of ``theta``, Jacobians included: (...) from (..., parameter)."""
        batch, (parts, checks) = theta.shape[:-1], self.prior_parts
        total = np.full(batch, np.linalg.slogdet(self.inputs.basis)[1])
        for part in parts:
            total = total + self.evaluate(part, theta).reshape(*batch, -1).sum(axis=-1)
        for holds in checks:
            valid = self.evaluate(holds, theta).reshape(*batch, -1).all(axis=-1)
            total = np.where(valid, total, -np.inf)
        return np.where(np.isnan(total), -np.inf, total)

    def evaluate(
        self, x: Traced, theta: np.ndarray, effects: np.ndarray | None = None
    ) -> np.ndarray:
        """A traced array at ``theta`` (..., parameter) and ``effects`` (..., effect)."""
        return evaluate(x, theta @ self.inputs.basis.T, effects)

    def trace(self, variable: Variable) -> Traced:
        """Any variable of the model's graph, in terms of the two vectors."""
        return self.tracer()(self.graphs.over_values([variable])[0])

    @cached_property
    def unconstrained(self) -> dict[str, Traced]:
        """The effects on PyMC's unconstrained scale."""
        tracer = self.tracer()
        return {rv.name: tracer(self.graphs.value(rv)) for rv in self.roles.effects}

    @cached_property
    def named(self) -> dict[str, Traced]:
        """The parameters, the effects, and the Deterministics that can be followed."""
        found = self._without_effects | self._traced(self.effects.shapes)
        return {name: found[name] for name in self.graphs.named if name in found}

    @cached_property
    def _without_effects(self) -> dict[str, Traced]:
        """Those of `named` that are not themselves effects, which most fits never ask for."""
        return self._traced(name for name in self.graphs.named if name not in self.effects.shapes)

    def _traced(self, names: Iterable[str]) -> dict[str, Traced]:
        tracer, found = self.tracer(), {}
        for name in names:
            with suppress(Untraceable):
                found[name] = tracer(self.graphs.named[name])
        return found

    @cached_property
    def estimands(self) -> dict[str, Traced]:
        """The parameters, and the Deterministics that depend on them alone."""
        named = self._without_effects
        return {n: x for n, x in named.items() if not has_effects(x) and not is_data(x)}

    def values(
        self,
        theta: np.ndarray,
        effects: np.ndarray | None = None,
        variables: Mapping[str, Traced] | None = None,
    ) -> dict[str, np.ndarray]:
        """Variables on their natural scale: by default all that the arguments determine."""
        if variables is None:
            variables = self.estimands if effects is None else self.named
        return {name: self.evaluate(x, theta, effects) for name, x in variables.items()}

    def coordinate_name(self, index: int) -> str:
        """The element of a parameter that a coordinate of ``theta`` chiefly moves."""
        name, at = self.parameters.owner(index)
        shape = self.parameters.shapes[name]
        return self.labels.element(name, shape, at) if shape == self.named[name].shape else name

    @cached_property
    def user_effects(self) -> dict[str, Rows]:
        """The effects as their author thinks of them: a non-centred one with its spread."""
        chosen: dict[str, Any] = {}
        for rv in self.roles.effects:
            name, x = rv.name, self.named[rv.name]
            if rv in self.roles.scalings and not self._depends_on_parameters(x):
                name, x = self._scaled(rv, x)
                if x.shape == self.named[rv.name].shape:
                    self.labels.alias(name, rv.name)
            chosen[name] = x
        return chosen

    def spread(self, theta: np.ndarray) -> np.ndarray:
        """The sd that each block gives a typical row: (..., block) from (..., parameter)."""
        inputs = self.inputs(theta)
        sizes = [np.linalg.norm(block.factor(inputs), axis=(-2, -1)) for block in self.blocks]
        return np.stack(sizes, axis=-1) if sizes else np.zeros((*theta.shape[:-1], 0))

    def _scaled(self, rv: Variable, z: Traced) -> tuple[str, Traced]:
        at = self.effects.slices[rv.name]
        for name, x in self.named.items():
            seen = (
                c.array[:1] if c.matrix is None else c.matrix.sources for c in _effect_columns(x)
            )
            own = any(((at.start <= each) & (each < at.stop)).any() for each in seen)
            if x.size == z.size and own and self._depends_on_parameters(x):
                return name, x
        product, factor, _ = self.roles.scalings[rv]
        if (x := self.trace(product)).size == z.size:
            return f"scaled {rv.name}", x
        if (scale := self.trace(factor)).size == 1:
            join = truediv if isinstance(product.owner.op.scalar_op, TrueDiv) else mul
            return f"scaled {rv.name}", self.tracer().arrays.map(join, z, scale.reshape(()))
        return rv.name, z

    @staticmethod
    def _depends_on_parameters(x: Traced) -> bool:
        if any(c.matrix is not None and len(c.matrix.parameters) for c in _effect_columns(x)):
            return True
        return isinstance(x, Rows) and any(p.kinds - {"effect", "data"} for p in x.pieces)


@cache
def _generic_step(size: int) -> np.ndarray:
    return 0.1 * np.random.default_rng(0).normal(size=size)


def _effect_columns(x: Traced) -> list[Any]:
    pieces = x.pieces if isinstance(x, Rows) else ()
    return [leaf for piece in pieces for leaf in piece.symbols if leaf.kind == "effect"]
