"""From draws of the parameters to an ArviZ tree: effects, Deterministics and log likelihoods."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from pymc.backends.arviz import find_observations
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pgmm.inference.importance import Target
from pgmm.inference.parameters import Draws
from pgmm.structure.arrays import Traced, has_effects
from pgmm.structure.structure import Structure

MAX_BYTES = 4e9  # for the draws that are kept
LEAD = ("chain", "draw")
_CHUNK = 1 << 18  # numbers computed at once, which stay in the cache


def kept(structure: Structure, effects: bool) -> dict[str, Traced]:
    return {name: x for name, x in structure.named.items() if effects or not has_effects(x)}


def check_memory(structure: Structure, size: int, effects: bool, likelihood: bool) -> None:
    """Refuse, before any work, to keep more than `MAX_BYTES` of draws."""
    variables = kept(structure, effects)
    width = sum(x.size for x in variables.values()) + likelihood * structure.cluster_count
    if 8 * size * width > MAX_BYTES:
        largest = max(variables, key=lambda name: variables[name].size)
        ways = [*["keep_effects=False"] * effects, *["log_likelihood=False"] * likelihood]
        raise ValueError(
            f"{size:,} draws would take {8e-9 * size * width:.1f} GB, and the limit is "
            f"{MAX_BYTES / 1e9:g} GB; the largest variable is {largest!r}. Pass "
            f"{', '.join([*ways, 'fewer draws'])}."
        )


class Store:
    """A target that keeps each cluster's value and a draw of the effects from its last call."""

    def __init__(
        self, target: Target, effects: bool, likelihood: bool, rng: np.random.Generator
    ) -> None:
        self.target, self.rng = target, rng
        self.structure = target.integral.structure
        self.with_effects, self.with_values = effects, likelihood
        self.values = self.effects = np.empty((0, 0))

    def __call__(self, thetas: np.ndarray) -> np.ndarray:
        structure, integral = self.structure, self.target.integral
        self.values = np.empty((len(thetas), self.with_values * structure.cluster_count))
        self.effects = np.empty((len(thetas), self.with_effects * structure.effects.size))
        with np.errstate(all="ignore"):
            total = structure.log_prior(thetas)
            for at in self.target.chunks(len(thetas), "Sampling"):
                if self.with_effects:
                    values, self.effects[at] = integral.sample(thetas[at], self.rng)
                else:
                    values = integral.values(thetas[at])
                total[at] += values.sum(axis=1)
                if self.with_values:
                    self.values[at] = values
        return total


def build(store: Store, draws: Draws, shape: tuple[int, int]) -> xr.DataTree:
    structure, size = store.structure, len(draws.thetas)
    if draws.rows is None and (store.with_effects or store.with_values):
        store(draws.thetas)
    rows = np.arange(size) if draws.rows is None else draws.rows
    variables = kept(structure, store.with_effects)
    arrays = {name: np.empty((size, *x.shape)) for name, x in variables.items()}
    step = max(1, _CHUNK // max(x.size for x in variables.values()))
    for at in (slice(start, start + step) for start in range(0, size, step)):
        effects = store.effects[rows[at]] if store.with_effects else None
        for name, values in structure.values(draws.thetas[at], effects, variables).items():
            arrays[name][at] = values
    store.effects = np.empty((0, 0))

    def labelled(flat: dict[str, np.ndarray]) -> xr.Dataset:
        split = {name: x.reshape(shape + x.shape[1:]) for name, x in flat.items()}
        return structure.labels.dataset(split, LEAD)

    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        observed = {name: np.array(x) for name, x in find_observations(structure.model).items()}
    groups = {
        "posterior": _completed(structure, labelled(arrays), store.rng),
        "sample_stats": labelled(draws.stats),
        "observed_data": structure.labels.dataset(observed),
    }
    if store.with_values:
        groups["log_likelihood"] = by_cluster(structure, store.values[rows].reshape(*shape, -1))
    return xr.DataTree.from_dict(groups)


def by_cluster(structure: Structure, values: np.ndarray) -> xr.Dataset:
    """The ``log_likelihood`` group: one variable, named for the first observed one."""
    return structure.by_cluster(values, LEAD).to_dataset(name=structure.roles.likelihood[0].name)


def _completed(structure: Structure, drawn: xr.Dataset, rng: np.random.Generator) -> xr.Dataset:
    """With what only PyMC can give: the bystanders, and Deterministics that were not traced."""
    model = structure.model
    absent = {rv for rv in structure.roles.effects if rv.name not in drawn}

    def wanted(variables: Sequence[Variable]) -> list[str]:
        missing = [x for x in variables if x.name not in drawn]
        return [x.name for x in missing if not absent.intersection(ancestors([x]))]

    if names := wanted(structure.roles.bystanders):
        with model:
            forward = pm.sample_posterior_predictive(
                drawn, var_names=names, random_seed=rng, progressbar=False
            )
        drawn = drawn.assign(forward["posterior_predictive"].to_dataset())
    if names := wanted(model.deterministics):
        found = pm.compute_deterministics(drawn, var_names=names, model=model, progressbar=False)
        drawn = drawn.assign(found)
    return drawn
