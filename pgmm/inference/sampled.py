"""What a sampler answers, from runs on the joint model."""

from __future__ import annotations

import warnings
from time import perf_counter
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors

from pgmm.arguments import Effects, Seed
from pgmm.inference.bayes.evidence import improper, log_prior_mass
from pgmm.integrators.joint.clusters import ClusterDensity
from pgmm.integrators.joint.diagnostics import mixing
from pgmm.integrators.joint.runs import Run
from pgmm.integrators.sampler import Draws, Request, Sampler
from pgmm.structure.pymc.roles import find_roles
from pgmm.structure.structure import Structure


def posterior(
    model: pm.Model,
    method: Sampler,
    *,
    effects: Effects = None,
    draws: int = 1000,
    chains: int = 4,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """p(parameters, effects | y). The model need not have clusters that pgmm can read.

    ``posterior.attrs`` holds ``method``, ``messages``, ``sound`` (0 if the run raised a warning),
    ``compile_seconds`` and ``run_seconds``. Under proper priors it also holds ``log_evidence``,
    with its ``_mcse``, ``_error``, ``_kind`` and ``_seconds``.
    """
    if effects is not None or not isinstance(model, pm.Model):
        find_roles(model, effects)  # Every variable is drawn alike, but a wrong name is an error.
    rng = np.random.default_rng(random_seed)
    result = _run(model, method, Request(draws, chains, rng, progressbar))
    attrs = result.tree["posterior"].attrs
    messages = [*result.messages, *method.cautions(result)]
    if not improper(model, effects):
        began = perf_counter()
        evidence = method.evidence(result, rng)
        messages += [text for text in evidence.messages if text not in messages]
        attrs["log_evidence"] = evidence.value - log_prior_mass(model)
        for name in ("mcse", "error", "kind"):
            attrs[f"log_evidence_{name}"] = getattr(evidence, name)
        attrs["log_evidence_seconds"] = perf_counter() - began
    attrs["messages"] = "\n".join(messages)
    return result.tree


def has_discrete(model: pm.Model) -> bool:
    """Whether a free variable has no gradient. A missing response needs none."""
    discrete = (rv for rv in model.free_RVs if rv.dtype in pm.vartypes.discrete_types)
    reached = set(ancestors([*model.observed_RVs, *model.potentials]))
    return any(rv in reached for rv in discrete)


def by_pymc(model: pm.Model, *, effects: Effects, **options: Any) -> xr.DataTree:
    """``pm.sample``, which has steps for discrete variables. It gives no evidence."""
    if effects is not None:
        find_roles(model, effects)
    began = perf_counter()
    tree = pm.sample(
        model=model,
        cores=1,
        compute_convergence_checks=False,
        quiet=True,
        **options | {"progressbar": False},
    )
    drawn = (tree["posterior"][rv.name].values.astype(float) for rv in model.free_RVs)
    # An indicator that never changes is no fault of the sampler's.
    moving = {
        rv.name: x[..., np.ptp(x, axis=(0, 1)) > 0]
        for rv, x in zip(model.free_RVs, drawn, strict=True)
    }
    r_hat, ess, messages = mixing(moving)
    if divergences := int(np.sum(tree["sample_stats"].get("diverging", 0))):
        messages.append(f"{divergences} transitions diverged, so the draws may be biased.")
    attrs = {"method": "pm.sample", "sampler": "pymc", "max_r_hat": r_hat, "min_ess": ess}
    attrs |= {"messages": "\n".join(messages), "sound": int(not messages)}
    tree["posterior"].attrs |= attrs | {
        "compile_seconds": np.nan,
        "run_seconds": perf_counter() - began,
    }
    if messages:
        warnings.warn("\n".join(messages), stacklevel=4)
    return tree


def _run(model: pm.Model, method: Sampler, request: Request) -> Draws:
    result = method.sample(model, request)
    result.tree.attrs["method"] = repr(method)
    result.tree["posterior"].attrs |= {
        "method": repr(method),
        "messages": "\n".join(result.messages),
        "sound": int(not result.messages),
        "compile_seconds": result.compile_seconds,
        "run_seconds": result.run_seconds,
    }
    if result.messages:
        warnings.warn("\n".join(result.messages), stacklevel=5)
    return result


def at_parameters(
    structure: Structure,
    method: Sampler,
    theta: np.ndarray,
    random_seed: Seed = None,
    progressbar: bool = True,
    draws: int | None = None,
    chains: int = 4,
) -> Run:
    """One run on the effects, which gives both ``log_marginal`` and ``conditional``."""
    rng = np.random.default_rng(random_seed)
    fixed = structure.values(
        theta, None, {k: structure.named[k] for k in structure.parameters.shapes}
    )
    request = Request(draws or method.draws_for_likelihood, chains, rng, progressbar, fixed)
    result = _run(structure.model, method, request)
    return method.by_cluster(ClusterDensity(structure, theta), result, rng)
