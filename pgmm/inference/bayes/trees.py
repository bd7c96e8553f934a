"""From draws of the parameters to an ArviZ tree: effects, Deterministics and log priors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pgmm.arguments import Effects
from pgmm.inference.bayes.draws import Draws
from pgmm.inference.bayes.pointwise import Pointwise, given_effects, log_prior
from pgmm.integrators.joint.tree import LEAD, build_tree
from pgmm.integrators.unbiased.parts import NoMachineCode, Parts
from pgmm.structure.pymc.roles import find_roles
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import Traced, has_effects

MAX_BYTES = 4e9  # for the draws that are kept
_CHUNK = 1 << 18  # numbers computed at once, which stay in the cache


def variables(structure: Structure, keep_effects: bool) -> dict[str, Traced]:
    return {n: x for n, x in structure.named.items() if keep_effects or not has_effects(x)}


def check_size(
    structure: Structure, size: int, keep_effects: bool, likelihoods: int, optional: bool = True
) -> None:
    """Refuse more than `MAX_BYTES` of draws. The effects may not be ``optional``."""
    width = sum(x.size for x in variables(structure, keep_effects).values())
    if (needed := 8 * size * (width + likelihoods)) > MAX_BYTES:
        ways = ["keep_effects=False"] * (keep_effects and optional)
        ways += ["log_likelihood=False"] * bool(likelihoods)
        raise ValueError(
            f"{size:,} draws would take {needed / 1e9:.1f} GB, and the limit is "
            f"{MAX_BYTES / 1e9:g} GB. Pass {' or '.join([*ways, 'fewer draws'])}."
        )


def with_effects(model: pm.Model, effects: Effects) -> list[str]:
    """The names of the effects, and of all that depends on them."""
    chosen = set(find_roles(model, effects).effects)
    named = [*model.free_RVs, *model.deterministics]
    return [x.name for x in named if chosen.intersection(ancestors([x]))]


def build(
    structure: Structure,
    draws: Draws,
    shape: tuple[int, int],
    keep_effects: bool,
    rng: np.random.Generator,
) -> xr.DataTree:
    """All groups but ``log_likelihood``."""
    size, wanted = len(draws.thetas), variables(structure, keep_effects)
    arrays = {name: np.empty((size, *x.shape)) for name, x in wanted.items()}
    step = max(1, _CHUNK // max([1, *(x.size for x in wanted.values())]))
    for at in (slice(start, start + step) for start in range(0, size, step)):
        effects = draws.effects[at] if keep_effects else None
        for name, values in structure.values(draws.thetas[at], effects, wanted).items():
            arrays[name][at] = values

    def by_chain(flat: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: x.reshape(shape + x.shape[1:]) for name, x in flat.items()}

    tree = build_tree(
        structure.model, by_chain(arrays), by_chain(draws.stats), labels=structure.labels
    )
    tree["posterior"] = _completed(structure, tree["posterior"].to_dataset(), rng)
    tree["log_prior"] = log_prior(structure, draws.thetas.reshape(*shape, draws.thetas.shape[1]))
    return tree


def add_likelihood(
    tree: xr.DataTree,
    pointwise: Pointwise,
    draws: Draws,
    rng: np.random.Generator,
    parts: Parts | None = None,
) -> None:
    """From the clusters' values that came with the draws, or else from random points.

    Rows that those cannot reach are left to PyMC, given all the effects.
    """
    if pointwise.unit is None:
        return
    drawn, values = tree["posterior"].to_dataset(), draws.values
    if not values.size:
        with suppress(NoMachineCode):
            parts = parts or Parts(pointwise.structure, np.median(draws.thetas, axis=0))
            units = pointwise.units(parts)
            if draws.effects.size or units.is_free.all():
                values = pointwise.estimate(parts, units, draws.thetas, draws.effects, rng)
    if values.size:
        sizes = [drawn.sizes[dim] for dim in LEAD]
        tree["log_likelihood"] = pointwise.dataset(values.reshape(*sizes, -1))
    elif (found := given_effects(pointwise.structure.model, drawn, pointwise.wanted)) is not None:
        tree["log_likelihood"] = found


def _completed(structure: Structure, drawn: xr.Dataset, rng: np.random.Generator) -> xr.Dataset:
    """With what only PyMC can give: the bystanders, and Deterministics that were not traced."""
    model = structure.model
    absent = [name for name in structure.effects.shapes if name not in drawn]
    dropped = with_effects(model, absent) if absent else []

    def wanted(named: Sequence[Variable]) -> list[str]:
        return [str(x.name) for x in named if x.name not in drawn and x.name not in dropped]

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
