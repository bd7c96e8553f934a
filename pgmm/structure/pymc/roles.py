"""Which free variables are effects, and which are parameters.

Effects are arrays whose spread is estimated. A centred one says so in its own distribution. A
non-centred one is multiplied by another free variable, alone or in a sum. Of two arrays that
multiply each other, as scores and loadings do, the effects are the more numerous.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np
import pymc as pm
from pymc.distributions.transforms import Ordered
from pytensor.graph.basic import Variable

from pgmm.arguments import Effects
from pgmm.structure.errors import StructureError, UnclearEffects
from pgmm.structure.pymc.dependence import Dependence, Scaling, distribution, is_one_number

_MANY = 10  # elements from which an array in a scaled predictor may well be effects

type _Role = Literal["effect", "parameter", "unclear"]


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


def find_roles(
    model: pm.Model, effects: Effects = None, shelf: dict[Hashable, Any] | None = None
) -> Roles:
    """A guess that rests on the graph alone is kept on the ``shelf`` of all such models."""
    targets = [*model.observed_RVs, *model.potentials]
    if not targets:
        raise StructureError("The model has no observed variable, so it has no likelihood.")
    shelf = {} if shelf is None or effects is not None else shelf
    key = "roles", getattr(model, "formula", None) is None
    variables = [*model.free_RVs, *targets]
    if key in shelf:
        chosen, parameters, likelihood, unobserved = (
            tuple(variables[i] for i in group) for group in shelf[key]
        )
        return Roles(chosen, parameters, likelihood, unobserved, {})
    roles = _roles(graph := Dependence(model, targets), effects)
    if not (graph.has_read_data or roles.scalings or roles.scaled_together):
        groups = roles.effects, roles.parameters, roles.likelihood, roles.unobserved
        shelf[key] = [list(map(variables.index, group)) for group in groups]
    return roles


def _roles(graph: Dependence, effects: Effects) -> Roles:
    model = graph.model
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


def _guess(graph: Dependence, free: list[Variable]) -> list[Variable]:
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


def _role(graph: Dependence, rv: Variable) -> _Role:
    """An array's role, from its distribution and from what multiplies it."""
    if graph.spread(rv) or distribution(rv)[0] == "structured_normal":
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


def _role_in_a_sum(graph: Dependence, rv: Variable, scaling: Scaling) -> _Role:
    """The role of a standard array in ``factor * (rv + others)``."""
    if loadings := [x for x in graph.scale(rv) if x.ndim and not is_one_number(scaling.factor)]:
        # Loadings multiply a whole predictor, whose scores are its most numerous part.
        is_largest = not any(graph.outnumbers(x, rv) for x in scaling.added)
        is_scores = is_largest and all(graph.outnumbers(rv, x) for x in loadings)
        return "effect" if is_scores else "parameter"
    if all(map(graph.is_standard, scaling.added)):
        return "effect"
    return "unclear" if graph.size(rv) >= _MANY else "parameter"


def is_ordered(model: pm.Model, rv: Variable) -> bool:
    """Whether its first coordinate is its least element, and the others are the logs of gaps."""
    return isinstance(model.rvs_to_transforms[rv], Ordered)
