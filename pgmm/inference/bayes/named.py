"""The posterior that a method's own likelihood gives: by importance sampling, or else by NUTS."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pgmm.inference.bayes.draws import Draws, Request, resampled
from pgmm.inference.bayes.importance import Importance
from pgmm.inference.bayes.mode import Approximation
from pgmm.inference.bayes.regions import find_regions
from pgmm.inference.bayes.targets import MethodTarget
from pgmm.structure.parameter_values import encode_draws

MAX_PROPOSED = 150  # parameters; with more, NUTS is used at once
MOST = 25  # proposals for each draw that was asked for
_BRIDGED = 500  # draws a chain that bridge sampling gets, however few are asked for


def draw_named(target: MethodTarget, mode: Approximation, request: Request) -> Draws:
    regions, found = find_regions(target, mode, request.rng), None
    if len(mode.mean) <= MAX_PROPOSED and regions.is_placed:
        sampler = Importance(target, regions.proposal(), request.rng)
        if run := sampler.sample(request.size, request.keep, MOST):
            found = resampled(target, run, request)
    if found is None:
        found = _by_nuts(target, request)
        found = replace(found, messages=found.messages + regions.beyond_a_chain())
    how = "NUTS on" if found.attrs["sampler"] == "nuts" else "Importance sampling of"
    plan = f"{how} the parameters, with the effects integrated out by {target.integral.engine}."
    return replace(
        found, attrs=found.attrs | {"plan": plan}, messages=found.messages + regions.messages
    )


def _by_nuts(target: MethodTarget, request: Request) -> Draws:
    """NUTS on the marginalised model, with the evidence by bridge sampling."""
    from pgmm.inference.bayes.marginalize import marginal_model
    from pgmm.integrators.joint import bridge, nuts

    sample = nuts.sample(
        marginal_model(target.integral),
        draws=max(request.draws, _BRIDGED),
        chains=request.chains,
        random_seed=request.rng,
        progressbar=request.progressbar,
    )
    chains = encode_draws(target.structure, sample.tree["posterior"].to_dataset())
    messages, value, mcse = sample.messages, np.nan, np.nan
    if messages:
        text = (
            "Importance sampling could not cover the posterior, and NUTS on the integrated model "
            "is unsound too. The posterior may be improper, or have several modes."
        )
        messages = (text, *messages)
    elif request.wants_evidence:
        found = bridge.bridge(chains[None], lambda x: target(x[0])[None], random_seed=request.rng)
        value, mcse = float(found.log_integral[0]), float(found.mcse[0])
    attrs = {str(k): x for k, x in sample.tree["posterior"].attrs.items()}
    attrs |= {"sampler": "nuts", "pareto_k": np.nan, "compile_seconds": sample.compile_seconds}
    attrs["effective_draws"] = attrs["min_ess"] * request.draws / chains.shape[1]
    all_stats = sample.tree["sample_stats"].to_dataset().items()
    stats = {str(name): x.values[:, : request.draws].ravel() for name, x in all_stats}
    thetas = np.concatenate(chains[:, : request.draws])
    target.settle(thetas)
    kept = target.fetch(thetas, target.new_numbers(len(thetas)), request.keep)
    return Draws(thetas, *kept, value, mcse, attrs, stats, messages)
