"""The posterior and the evidence, by any method."""

from __future__ import annotations

import warnings
from time import perf_counter
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from rich.progress import Progress

from pgmm.inference import trees
from pgmm.inference.evidence import improper, require_proper
from pgmm.inference.importance import Target
from pgmm.inference.marginal import Effects, Seed
from pgmm.inference.methods import resolve
from pgmm.inference.parameters import FEWEST, draw_parameters
from pgmm.integrators import base
from pgmm.integrators.base import Method, check_count
from pgmm.kernel.program import compile_seconds
from pgmm.results.estimate import Estimate
from pgmm.structure.reading import read


def posterior(
    model: pm.Model,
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
    """p(parameters, effects | y) under the model's priors."""
    check_count("draws", draws)
    check_count("chains", chains)
    if isinstance(method, getattr(base, "Sampler", ())):
        from pgmm.inference import sampled

        return sampled.posterior(
            model,
            method,
            draws=draws,
            chains=chains,
            effects=effects,
            random_seed=random_seed,
            progressbar=progressbar,
        )
    began, compiled = perf_counter(), compile_seconds()
    structure, rng = read(model, effects), np.random.default_rng(random_seed)
    method = resolve(method, structure, "posterior")
    trees.check_memory(structure, max(chains * draws, FEWEST), keep_effects, log_likelihood)
    with Progress(disable=not progressbar, transient=True) as progress:
        target = Target(method.bind(structure), progress)
        store = trees.Store(target, keep_effects, log_likelihood, rng)
        found = draw_parameters(method, target, (chains, draws), rng, store)
        tree = trees.build(store, found, (chains, draws))
    messages = (*found.messages, *found.bias.messages)
    attrs: dict[str, Any] = {
        "method": repr(method),
        "sampler": found.sampler,
        "messages": "\n".join(messages),
        "pareto_k": found.pareto_k,
        "effective_draws": found.effective_size,
        **found.extra,
    }
    if not improper(model, list(structure.effects.shapes)):
        attrs["log_evidence"], attrs["log_evidence_mcse"] = found.log_evidence, found.mcse
        attrs["log_evidence_error"], attrs["log_evidence_kind"] = found.bias.error, method.kind
    attrs["compile_seconds"] = compile_seconds() - compiled
    attrs["run_seconds"] = perf_counter() - began - attrs["compile_seconds"]
    tree["posterior"].attrs.update(attrs)
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return tree


def log_evidence(
    model: pm.Model,
    method: Method | None = None,
    *,
    draws: int = 1000,
    chains: int = 4,
    effects: Effects = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Estimate:
    """log p(y)."""
    require_proper(model, effects)
    attrs = posterior(
        model,
        method,
        draws=draws,
        chains=chains,
        effects=effects,
        keep_effects=False,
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
