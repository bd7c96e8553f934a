"""The effects integrated out at fixed parameters."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import xarray as xr

from pgmm.arguments import Effects, Seed, check_count
from pgmm.integrators.base import Integral, Method
from pgmm.integrators.choice import find_reference, resolve
from pgmm.integrators.sampler import Sampler
from pgmm.results.estimate import Estimate
from pgmm.results.progress import progress
from pgmm.structure.checks.data import explain_infinite
from pgmm.structure.parameter_values import encode
from pgmm.structure.reading import read
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import Traced

if TYPE_CHECKING:
    from pgmm.inference.maximum.solution import Solution
    from pgmm.integrators.joint.runs import Run


def log_marginal(
    model: pm.Model,
    method: Method | None = None,
    *,
    at: Mapping[str, Any],
    effects: Effects = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Estimate:
    """log p(y | parameters), with every constant kept, and no prior or Jacobian.

    Parameters
    ----------
    at
        The parameters' values, on their natural scale.
    effects
        The free variables to integrate out. By default, the arrays whose spread is set by another.

    Examples
    --------
    >>> import pgmm
    >>> at = {"beta": [-1.4, -1.0, -1.1, -1.6], "sd_herd": 0.65}
    >>> round(pgmm.log_marginal(pgmm.models.cbpp(), at=at).value, 2)
    -91.99
    """
    structure = read(model, effects)
    chosen, theta = resolve(method, structure, "log_marginal"), encode(structure, at)
    if isinstance(chosen, Sampler):
        return _sample(structure, chosen, theta, random_seed, progressbar).estimate()
    with progress("Integrating", show=progressbar):
        found = estimate(chosen, chosen.at(structure, theta), theta)
    _warn(found.messages)
    return found


def _sample(*arguments: Any) -> Run:
    from pgmm.inference.sampled import at_parameters  # which loads nutpie and ArviZ

    return at_parameters(*arguments)


def _warn(messages: Sequence[str]) -> None:
    if messages:
        warnings.warn("\n".join(messages), stacklevel=3)


def estimate(
    method: Method, integral: Integral, theta: np.ndarray, exact: Integral | None = None
) -> Estimate:
    """The integral's value, with its error measured against the default method."""
    structure = integral.structure
    values = integral.values(theta[None])[0]
    if not np.isfinite(values).all():
        explain_infinite(structure)
        dim, labels = structure.cluster_labels
        text = f"No finite mode was found for {dim} {labels[np.isfinite(values).argmin()]}."
        return Estimate(-np.inf, np.nan, kind=method.kind, method=repr(method), messages=(text,))
    reference = find_reference(exact or integral, theta)
    return Estimate(
        value=float(values.sum()),
        error=float(abs((reference.values - values).sum()) + reference.error),
        mcse=integral.mcse(theta),
        kind=method.kind,
        by_cluster=structure.by_cluster(values),
        error_by_cluster=structure.by_cluster(reference.values - values),
        method=repr(method),
        messages=reference.messages,
    )


def highest_value(solution: Solution, exact: Integral | None = None) -> Estimate:
    """The `estimate` at a maximum, or the limit of a likelihood that has none."""
    found = solution.maximum
    value = estimate(solution.method, found.integral, found.theta, exact)
    for supremum in (limit.supremum for limit in solution.limits if limit.supremum):
        value = Estimate(supremum.value, supremum.error, kind=value.kind, method=value.method)
    return value


def conditional(
    model: pm.Model,
    method: Method | None = None,
    *,
    at: Mapping[str, Any],
    effects: Effects = None,
    draws: int = 1000,
    chains: int = 4,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """p(effects | y, parameters), as the method sees it.

    Returns
    -------
    DataTree
        The groups ``mean``, ``sd`` and ``posterior`` (draws), keyed by the effects' names. A
        non-centred effect comes with the Deterministic that gives it its spread.

    Examples
    --------
    >>> import pgmm
    >>> at = {"beta": [-1.4, -1.0, -1.1, -1.6], "sd_herd": 0.65}
    >>> tree = pgmm.conditional(pgmm.models.cbpp(), at=at, random_seed=1)
    >>> tree["mean"]["u_herd"].values[:3].round(2)
    array([ 0.57, -0.34,  0.39])
    """
    check_count("draws", draws)
    check_count("chains", chains)
    structure = read(model, effects)
    chosen, theta = resolve(method, structure, "conditional"), encode(structure, at)
    variables = effect_variables(structure)
    if isinstance(chosen, Sampler):
        run = _sample(structure, chosen, theta, random_seed, progressbar, draws, chains)
        tree = conditional_tree(structure, chosen, theta, run.moments(variables), run.effects)
        tree["sample_stats"] = run.tree["sample_stats"]
        tree["posterior"].attrs |= run.tree["posterior"].attrs
        return tree
    with progress("Drawing the effects", show=progressbar):
        integral = chosen.at(structure, theta)
        if chosen.is_exact and (reference := integral.reference(theta)):
            _warn(reference.messages)
        distribution = integral.conditional(theta)
        moments = {name: distribution.moments(structure, x, theta) for name, x in variables.items()}
        thetas = np.broadcast_to(theta, (chains * draws, len(theta)))
        _, drawn = integral.sample(thetas, np.random.default_rng(random_seed))
    return conditional_tree(structure, chosen, theta, moments, drawn.reshape(chains, draws, -1))


def conditional_tree(
    structure: Structure,
    method: Method,
    theta: np.ndarray,
    moments: Mapping[str, tuple[np.ndarray, np.ndarray]],
    drawn: np.ndarray,
) -> xr.DataTree:
    """Means and variances by name, and effects (chain, draw, effect), with their labels."""
    posterior = structure.values(theta, drawn, effect_variables(structure))
    dataset = structure.labels.dataset
    groups = {
        "mean": dataset({name: mean for name, (mean, _) in moments.items()}),
        "sd": dataset({name: np.sqrt(variance) for name, (_, variance) in moments.items()}),
        "posterior": dataset(posterior, ("chain", "draw")),
    }
    tree = xr.DataTree.from_dict(groups)
    tree.attrs["method"] = repr(method)
    return tree


def effect_variables(structure: Structure) -> dict[str, Traced]:
    """The effects, and those variables of the model that hold them on the user's scale."""
    names = [*structure.effects.shapes, *structure.user_effects]
    return {name: structure.named[name] for name in names if name in structure.named}
