"""Draw the parameters of an integrated model: by importance sampling, or else by NUTS."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pgmm.inference.bayes.importance import Density, Importance, Target, Weighted, extremes
from pgmm.results.progress import track
from pgmm.structure.parameter_values import encode_draws

FEWEST = 2000  # proposals, however few draws are asked for, so that the checks have power
MAX_PROPOSED = 150  # parameters; with more, NUTS is used at once
# The most that the clusters' log likelihoods may be off at any draw, added up without their signs,
# since leave-one-out uses them one by one. If finer rules show more, the run is repeated.
ACCURACY = 0.01
_NOTICEABLE = 0.1  # the same, for a method that is approximate anyway
_ATTEMPTS = 3
_BRIDGED = 500  # draws a chain that bridge sampling gets, however few are asked for


@dataclass(frozen=True)
class Draws:
    """Equally weighted ``thetas`` (draw, parameter), chain after chain, and what is known of them.

    ``rows`` are their places among the proposals last given to ``first``, if they came from those.
    ``effects`` (draw, effect) are there if they were drawn along with the parameters.
    """

    thetas: np.ndarray
    log_evidence: float
    mcse: float
    attrs: dict[str, Any]
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    messages: tuple[str, ...] = ()
    rows: np.ndarray | None = None
    effects: np.ndarray | None = None


def draw_parameters(
    target: Target, shape: tuple[int, int], rng: np.random.Generator, first: Density | None = None
) -> Draws:
    """``shape`` is (chains, draws).

    ``first`` stands in for ``target`` on the first proposals. They are usually enough, so the
    caller can draw the effects in the same pass.
    """
    integral, size = target.integral, shape[0] * shape[1]
    count = integral.structure.parameters.size
    if not count and not integral.is_unbiased:
        target.refine(np.zeros((1, 0)))
        height = float(target(np.zeros((1, 0)))[0])
        attrs = {"sampler": "exact", "pareto_k": np.nan, "effective_draws": float(size)}
        return Draws(np.zeros((size, 0)), height, 0.0, attrs, {"lp": np.full(size, height)})
    if 0 < count <= MAX_PROPOSED:
        sampler = Importance(target, rng)
        if found := _by_importance(sampler, size, first):
            return found
        centre = sampler.mode.mean
    else:
        centre = target.approximate().mean if count else np.zeros(0)
    if integral.is_unbiased:
        return by_nuts_with_outer(target, centre, shape, rng)
    return by_nuts(target, shape, rng)


def _by_importance(sampler: Importance, size: int, first: Density | None) -> Draws | None:
    """None if the weights cannot vouch for the parameters, or for the outer effects."""
    target = sampler.target
    if not target.integral.has_uneven_weights:
        sampler.adapt()
    for _ in range(_ATTEMPTS):
        if target.integral.has_uneven_weights:
            break
        opening = sampler.run(max(size, FEWEST), density=first)
        run = sampler.extend(opening)
        if not (run.is_enough(len(opening.thetas)) and sampler.is_placed):
            break
        rows = run.resample(size, sampler.rng)
        holds = _rules_hold(target, run.thetas[rows])
        sampler.start_at_mode()
        if holds and not target.integral.has_uneven_weights:
            return _resampled(run, rows, run is opening)
    return None


def _resampled(run: Weighted, rows: np.ndarray, is_first: bool) -> Draws:
    # Repeats of a proposal count once, and the uneven weights limit what all of them are worth.
    repeats = np.bincount(rows)
    attrs = {
        "sampler": "importance",
        "pareto_k": run.pareto_k,
        "effective_draws": min(run.effective_size, len(rows) ** 2 / float(repeats @ repeats)),
        "proposals": len(run.thetas),
    }
    stats = {"lp": run.log_target[rows]}
    return Draws(run.thetas[rows], *run.log_total(), attrs, stats, rows=rows if is_first else None)


def _rules_hold(target: Target, thetas: np.ndarray, accuracy: float = ACCURACY) -> bool:
    """Refine the rules at the extreme draws and some others, and see whether that mattered."""
    integral = target.integral
    points = np.vstack([thetas[:: 1 + len(thetas) // 4], extremes(integral, thetas)])
    if not target.refine(points):
        return True
    errors = abs(target.integral.values(points) - integral.values(points)).sum(axis=1)
    if not integral.budget:  # it does not control its error, which is measured elsewhere
        return bool(errors.max() <= _NOTICEABLE)
    return bool(errors.max() <= max(0.75 * accuracy, integral.budget))  # the rest is the finer's


def by_nuts(target: Target, shape: tuple[int, int], rng: np.random.Generator) -> Draws:
    """NUTS on the marginalised model, with the evidence by bridge sampling."""
    from pgmm.inference.bayes.marginalize import marginal_model
    from pgmm.integrators.joint import bridge, nuts

    structure, (chains, draws) = target.integral.structure, shape
    for _ in range(2):
        sample = nuts.sample(
            marginal_model(target.integral),
            draws=max(draws, _BRIDGED),
            chains=chains,
            random_seed=rng,
            progressbar=target.progressbar,
        )
        thetas = encode_draws(structure, sample.tree["posterior"].to_dataset())
        if sample.messages or _rules_hold(target, thetas.reshape(-1, thetas.shape[-1])):
            break
    messages, (value, mcse) = sample.messages, (np.nan, np.nan)
    if not messages:
        found = bridge.bridge(thetas[None], lambda x: target(x[0])[None], random_seed=rng)
        value, mcse = float(found.log_integral[0]), float(found.mcse[0])
    attrs = {str(k): x for k, x in sample.tree["posterior"].attrs.items()}
    attrs["compile_seconds"] = sample.compile_seconds
    stats = {str(k): x.values for k, x in sample.tree["sample_stats"].to_dataset().items()}
    return _from_chains(Draws(thetas, value, mcse, attrs, stats, messages), draws)


def by_nuts_with_outer(
    target: Target, centre: np.ndarray, shape: tuple[int, int], rng: np.random.Generator
) -> Draws:
    """NUTS on the parameters and the outer effects, from the mode of those at ``centre``."""
    from pgmm.inference.bayes.outer import OuterPosterior
    from pgmm.integrators.joint import bridge, nuts

    chains, draws = shape
    for _ in range(2):
        density = OuterPosterior(target.integral, centre)
        run = nuts.run_chains(density, max(draws, _BRIDGED), chains, rng, target.progressbar)
        thetas, outer = density.parts(run.flat)
        if run.messages or _rules_hold(target, np.concatenate(thetas), _NOTICEABLE):
            break
    value, mcse = np.nan, np.nan
    if not run.messages and not (evidence := bridge.log_evidence(run, random_seed=rng)).messages:
        value, mcse = evidence.value, evidence.mcse
    found = _from_chains(Draws(thetas, value, mcse, run.attrs, run.stats, run.messages), draws)
    pairs = list(zip(found.thetas, np.concatenate(outer[:, :draws]), strict=True))
    effects = [
        density.complete(*pair, rng) for pair in track(pairs, "Sampling", target.progressbar)
    ]
    return replace(found, effects=np.array(effects))


def _from_chains(found: Draws, draws: int) -> Draws:
    """The first ``draws`` of each chain, end to end, from arrays (chain, draw, ...)."""
    attrs = found.attrs | {"sampler": "nuts", "pareto_k": np.nan}
    attrs["effective_draws"] = found.attrs["min_ess"] * draws / found.thetas.shape[1]
    stats = {name: x[:, :draws].ravel() for name, x in found.stats.items()}
    text = (
        "Importance sampling could not cover the posterior, and NUTS on the integrated model "
        "is unsound too. The posterior may be improper, or have several modes."
    )
    messages = (text, *found.messages) if found.messages else ()
    thetas = np.concatenate(found.thetas[:, :draws])
    return Draws(thetas, found.log_evidence, found.mcse, attrs, stats, messages)
