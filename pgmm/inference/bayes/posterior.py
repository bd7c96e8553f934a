"""The posterior and the evidence, by any method."""

from __future__ import annotations

import warnings
from time import perf_counter
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pgmm.arguments import Effects, Seed, check_count
from pgmm.inference.bayes import bias, trees
from pgmm.inference.bayes.evidence import improper, require_proper
from pgmm.inference.bayes.importance import Target, extremes
from pgmm.inference.bayes.parameters import ACCURACY, FEWEST, draw_parameters
from pgmm.integrators.base import Integrator, Method
from pgmm.integrators.choice import has_exact, resolve
from pgmm.integrators.sampler import Sampler
from pgmm.kernel.codegen.program import compile_seconds
from pgmm.results.estimate import Estimate
from pgmm.structure.errors import DataError
from pgmm.structure.parameter_values import encode_draws
from pgmm.structure.pymc.entry import Model, as_pymc
from pgmm.structure.reading import read
from pgmm.structure.structure import Structure

AFFORDABLE = 1e10  # draws times rows times nodes, for the log likelihood of NUTS's or ADVI's draws


def posterior(
    model: Model,
    method: Method | None = None,
    *,
    draws: int = 1000,
    chains: int = 4,
    effects: Effects = None,
    keep_effects: bool = True,
    log_likelihood: bool = True,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """p(parameters, effects | y) under the model's priors.

    An integrator removes the effects, and the parameters are drawn by importance sampling from a
    proposal fitted to pilot runs. If its Pareto k or effective size stay poor, NUTS runs on the
    integrated model. The effects then come from the method's own conditional distribution.
    ``NUTS()`` and ``ADVI()`` work on the joint model.

    Parameters
    ----------
    method
        At its default ``tol``, ``AGHQ()`` is checked to keep the errors of the clusters' log
        likelihoods within 0.01 in all, even at the most extreme draws. Any other ``tol`` is used
        as given.
    effects
        The free variables to integrate out. By default, the arrays whose spread is set by another.
    keep_effects
        Whether to return the effects, and the Deterministics that depend on them.
    log_likelihood
        Whether to return each cluster's marginal log likelihood, with which ``az.loo`` leaves out
        whole clusters. For ``NUTS()`` and ``ADVI()`` it is the exact one, where quadrature applies
        and takes no more than about 1e10 evaluations of a row.

    Returns
    -------
    DataTree
        The groups ``posterior``, ``sample_stats``, ``observed_data`` and ``log_likelihood``.
        ``posterior.attrs`` holds ``method``, ``sampler``, ``messages``, ``effective_draws``,
        ``pareto_k``, and ``compile_seconds``, ``run_seconds`` and ``check_seconds`` (for measuring
        the method's error). Under proper priors it also holds ``log_evidence``, with its
        ``_mcse``, ``_error`` and ``_kind``.

    Raises
    ------
    ValueError
        If the draws to be kept would take more than 4 GB.

    Examples
    --------
    >>> import pgmm
    >>> tree = pgmm.posterior(pgmm.models.cbpp(), random_seed=1, progressbar=False)
    >>> round(float(tree.posterior["sd_herd"].median()), 1)
    0.7
    """
    model = as_pymc(model)
    check_count("draws", draws)
    check_count("chains", chains)
    shape, rng = (chains, draws), np.random.default_rng(random_seed)
    keep = trees.Keep(keep_effects, log_likelihood)
    if isinstance(method, Sampler):
        return _joint(model, method, effects, shape, keep, rng, progressbar)
    began = _clock()
    structure = read(model, effects)
    chosen: Integrator = resolve(method, structure, "posterior")
    keep.check(structure, max(chains * draws, FEWEST))
    target = Target(chosen.bind_for_weights(structure, ACCURACY), progressbar)
    store = trees.Store(target, keep, rng)
    found = draw_parameters(target, shape, rng, store)
    tree, drawn = trees.build(store, found, shape), _clock()
    error = bias.measure(chosen, target, found, rng)
    messages, ended = found.messages + error.messages, _clock()
    compiling = found.attrs.get("compile_seconds", 0.0)
    attrs: dict[str, Any] = found.attrs | {
        "method": repr(chosen),
        "messages": "\n".join(messages),
        "sound": int(not messages),
        "draws_are_sound": int(not found.messages),
        "compile_seconds": float(ended[0] - began[0] + compiling),
        "run_seconds": float(drawn[1] - began[1] - compiling),
        "check_seconds": float(ended[1] - drawn[1]),
    }
    if not improper(model, list(structure.effects.shapes)):
        attrs["log_evidence"], attrs["log_evidence_mcse"] = found.log_evidence, found.mcse
        attrs["log_evidence_error"], attrs["log_evidence_kind"] = error.error, chosen.kind
    tree.attrs["method"] = repr(chosen)
    tree["posterior"].attrs.update(attrs)
    if messages:
        warnings.warn(attrs["messages"], stacklevel=2)
    return tree


def _clock() -> tuple[float, float]:
    """Seconds of compiling, and of all else."""
    return compile_seconds(), perf_counter() - compile_seconds()


def _joint(
    model: pm.Model,
    method: Sampler,
    effects: Effects,
    shape: tuple[int, int],
    keep: trees.Keep,
    rng: np.random.Generator,
    progressbar: bool,
) -> xr.DataTree:
    from pgmm.inference import sampled  # which loads nutpie and ArviZ

    try:
        structure = read(model, effects)
    except DataError:
        raise
    except Exception:  # The samplers run on PyMC's own density, so they need no reading of ours.
        structure = None
    (chains, draws), size = shape, shape[0] * shape[1]
    with_values = keep.likelihood and structure is not None and _is_affordable(structure, size)
    if structure is not None:
        trees.Keep(True, with_values).check(structure, size, optional=False)
    dropped = [] if keep.effects else trees.with_effects(model, effects)
    options: dict[str, Any] = {"random_seed": rng, "progressbar": progressbar}
    tree = sampled.posterior(model, method, effects=effects, draws=draws, chains=chains, **options)
    drawn = tree["posterior"].to_dataset()
    if with_values and structure is not None:
        thetas = encode_draws(structure, drawn).reshape(size, -1)
        exact = resolve(None, structure, "posterior").bind_for_weights(structure, ACCURACY)
        for theta in [*extremes(exact, thetas), np.median(thetas, axis=0)]:
            exact = exact.refined(theta)
        store = trees.Store(Target(exact, progressbar), trees.Keep(False), rng)
        store(thetas)
        tree["log_likelihood"] = trees.by_cluster(structure, store.values.reshape(*shape, -1))
    tree["posterior"] = drawn.drop_vars(dropped, errors="ignore")
    tree["posterior"].attrs.setdefault("sampler", type(method).__name__.lower())
    tree["posterior"].attrs.setdefault("pareto_k", np.nan)
    return tree


def _is_affordable(structure: Structure, size: int) -> bool:
    work = sum(term.size * 10.0 ** len(term.effects) for term in structure.terms)
    return size * work <= AFFORDABLE and has_exact(structure)


def log_evidence(
    model: Model,
    method: Method | None = None,
    *,
    draws: int = 1000,
    chains: int = 4,
    effects: Effects = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Estimate:
    """log p(y), with the parameters and the effects integrated out under the model's priors.

    An integrator gives it by importance sampling of the parameters, ``NUTS()`` by bridge sampling,
    and ``ADVI()`` as its ELBO. The arguments are those of `posterior`.

    Raises
    ------
    ValueError
        If the prior is not known to integrate to one: with ``pm.Flat`` and its like, a Potential on
        the parameters, or a transform such as ``ordered`` that cuts off part of a distribution.

    Examples
    --------
    >>> import pgmm
    >>> round(pgmm.log_evidence(pgmm.models.cbpp(), random_seed=1, progressbar=False).value, 1)
    -105.0
    """
    model = as_pymc(model)
    if isinstance(method, Method):
        method.require("log_evidence")
    require_proper(model, effects)
    attrs = posterior(
        model,
        method,
        draws=draws,
        chains=chains,
        effects=effects,
        keep_effects=isinstance(method, Sampler),  # which draws them anyway
        log_likelihood=False,
        random_seed=random_seed,
        progressbar=progressbar,
    )["posterior"].attrs
    return Estimate(
        value=attrs["log_evidence"],
        error=attrs["log_evidence_error"],
        mcse=attrs["log_evidence_mcse"],
        kind=attrs["log_evidence_kind"],
        method=attrs["method"],
        messages=tuple(attrs["messages"].splitlines()),
    )
