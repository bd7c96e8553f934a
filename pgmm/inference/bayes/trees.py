"""From draws of the parameters to an ArviZ tree: effects, Deterministics and log likelihoods."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pgmm.arguments import Effects
from pgmm.inference.bayes.importance import Target
from pgmm.inference.bayes.parameters import Draws
from pgmm.integrators.joint.tree import LEAD, build_tree
from pgmm.structure.pymc.roles import find_roles
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import Traced, has_effects

MAX_BYTES = 4e9  # for the draws that are kept
_CHUNK = 1 << 18  # numbers computed at once, which stay in the cache


@dataclass(frozen=True)
class Keep:
    """The optional parts of a tree: the effects' draws, and each cluster's log likelihood."""

    effects: bool = True
    likelihood: bool = True

    def variables(self, structure: Structure) -> dict[str, Traced]:
        return {n: x for n, x in structure.named.items() if self.effects or not has_effects(x)}

    def check(self, structure: Structure, size: int, optional: bool = True) -> None:
        """Refuse more than `MAX_BYTES` of draws. The effects may not be ``optional``."""
        width = sum(x.size for x in self.variables(structure).values())
        needed = 8 * size * (width + self.likelihood * structure.cluster_count)
        if needed > MAX_BYTES:
            ways = ["keep_effects=False"] * (self.effects and optional)
            ways += ["log_likelihood=False"] * self.likelihood
            raise ValueError(
                f"{size:,} draws would take {needed / 1e9:.1f} GB, and the limit is "
                f"{MAX_BYTES / 1e9:g} GB. Pass {' or '.join([*ways, 'fewer draws'])}."
            )


def with_effects(model: pm.Model, effects: Effects) -> list[str]:
    """The names of the effects, and of all that depends on them."""
    chosen = set(find_roles(model, effects).effects)
    variables = [*model.free_RVs, *model.deterministics]
    return [x.name for x in variables if chosen.intersection(ancestors([x]))]


class Store:
    """A target that keeps each cluster's value and a draw of the effects from its last call."""

    def __init__(self, target: Target, keep: Keep, rng: np.random.Generator) -> None:
        self.target, self.keep, self.rng = target, keep, rng
        self.structure = target.integral.structure
        self.values = self.effects = np.empty((0, 0))

    def __call__(self, thetas: np.ndarray) -> np.ndarray:
        structure, integral = self.structure, self.target.integral
        self.values = np.zeros((len(thetas), self.keep.likelihood * structure.cluster_count))
        self.effects = np.zeros((len(thetas), self.keep.effects * structure.effects.size))
        with np.errstate(all="ignore"):
            total, live = self.target.prior(thetas)
            self.values[np.isinf(total)] = -np.inf
            for at in (live[part] for part in self.target.chunks(len(live), "Sampling")):
                if self.keep.effects:
                    values, self.effects[at] = integral.sample(thetas[at], self.rng)
                else:
                    values = integral.weigh(thetas[at])
                total[at] += values.sum(axis=1)
                if self.keep.likelihood:
                    self.values[at] = values
        return total


def build(store: Store, draws: Draws, shape: tuple[int, int]) -> xr.DataTree:
    structure, size = store.structure, len(draws.thetas)
    if draws.effects is not None:  # A sampler drew them, and it gives no cluster's likelihood.
        store.effects, store.keep = draws.effects, Keep(store.keep.effects, likelihood=False)
    elif draws.rows is None and (store.keep.effects or store.keep.likelihood):
        store(draws.thetas)
    rows = np.arange(size) if draws.rows is None else draws.rows
    variables = store.keep.variables(structure)
    arrays = {name: np.empty((size, *x.shape)) for name, x in variables.items()}
    step = max(1, _CHUNK // max([1, *(x.size for x in variables.values())]))
    for at in (slice(start, start + step) for start in range(0, size, step)):
        effects = store.effects[rows[at]] if store.keep.effects else None
        for name, values in structure.values(draws.thetas[at], effects, variables).items():
            arrays[name][at] = values
    store.effects = np.empty((0, 0))

    def by_chain(flat: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: x.reshape(shape + x.shape[1:]) for name, x in flat.items()}

    tree = build_tree(
        structure.model, by_chain(arrays), by_chain(draws.stats), labels=structure.labels
    )
    tree["posterior"] = _completed(structure, tree["posterior"].to_dataset(), store.rng)
    if store.keep.likelihood:
        tree["log_likelihood"] = by_cluster(structure, store.values[rows].reshape(*shape, -1))
    return tree


def by_cluster(structure: Structure, values: np.ndarray) -> xr.Dataset:
    """The ``log_likelihood`` group: one variable, named for the first observed one."""
    return structure.by_cluster(values, LEAD).to_dataset(name=structure.roles.likelihood[0].name)


def _completed(structure: Structure, drawn: xr.Dataset, rng: np.random.Generator) -> xr.Dataset:
    """With what only PyMC can give: the bystanders, and Deterministics that were not traced."""
    model = structure.model
    absent = [name for name in structure.effects.shapes if name not in drawn]
    dropped = with_effects(model, absent) if absent else []

    def wanted(variables: Sequence[Variable]) -> list[str]:
        return [str(x.name) for x in variables if x.name not in drawn and x.name not in dropped]

    if names := wanted(structure.roles.unobserved):
        forward = pm.sample_posterior_predictive(
            drawn, model, var_names=names, sample_vars=names, random_seed=rng, progressbar=False
        )
        drawn = drawn.assign(forward["posterior_predictive"].to_dataset())
    if names := wanted(model.deterministics):
        # PyMC asks for every free variable, whether or not these depend on it.
        shapes = model.eval_rv_shapes() if dropped else {}
        sizes = tuple(drawn.sizes[dim] for dim in LEAD)
        blank = {k: np.broadcast_to(0.0, sizes + shapes[k]) for k in dropped if k in shapes}
        given = drawn.assign(structure.labels.dataset(blank, LEAD))
        found = pm.compute_deterministics(given, var_names=names, model=model, progressbar=False)
        drawn = drawn.assign(found)
    return drawn
