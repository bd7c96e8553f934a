"""Draws from NUTS in the Laplace frame: as cautious and as long as its diagnosis asks for."""

from __future__ import annotations

import numpy as np

from pgmm.inference.bayes.draws import Draws, Request
from pgmm.integrators.joint import bridge
from pgmm.integrators.joint.diagnostics import ESS_PER_CHAIN, mixing
from pgmm.integrators.unbiased.joint import FramedDensity
from pgmm.integrators.unbiased.warm_up import Chains
from pgmm.kernel.codegen.simd import LANES
from pgmm.results.progress import progress
from pgmm.structure.structure import Structure

ACCEPTANCE = (0.85, 0.95, 0.99)  # the next is aimed at as soon as a transition diverges
MAX_THIN = 8
_FEWEST = 250  # draws in each lane, however few are asked for, so that the checks have power
_CHECKED = 4  # chains into which the lanes are joined for those checks
_LONG_TRAJECTORY = 200  # steps; beyond it the geometry is at fault, and a repeat only wastes time


def draw(density: FramedDensity, structure: Structure, request: Request) -> Draws:
    """The lanes' chains are laid end to end, and cut into as many as were asked for."""
    count, thin = max(-(-request.size // LANES), _FEWEST), 1
    with progress("NUTS", show=request.progressbar):
        chains, targets = Chains(density, request.rng), list(ACCEPTANCE)
        chains.warm_up(accept := targets.pop(0))
        while True:
            if (found := chains.sample(count, thin, may_diverge=not targets)) is None:
                chains.warm_up(accept := targets.pop(0), again=True)
                continue
            points, stats = found
            thetas, effects = density.split(points.reshape(-1, density.size))
            r_hat, ess, messages = _diagnose(structure, thetas, effects)
            is_slow = stats["n_steps"].mean() > _LONG_TRAJECTORY
            if not messages or is_slow or thin == MAX_THIN:
                break
            thin = int(np.clip(2 * thin * _CHECKED * ESS_PER_CHAIN / ess, 2 * thin, MAX_THIN))
    if divergences := int(stats["diverging"].sum()):
        messages.append(
            f"{divergences} of {len(thetas)} draws came after a divergence, so they may be biased. "
            "Narrower priors on the spreads may help."
        )
    rows = np.arange(request.size) * len(thetas) // request.size
    attrs = {"sampler": "nuts", "pareto_k": np.nan, "effective_draws": min(ess, float(len(rows)))}
    attrs |= {"divergences": divergences, "max_r_hat": r_hat, "min_ess": ess}
    attrs |= {"thin": thin, "target_accept": accept}
    value, mcse, notes = np.nan, np.nan, tuple[str, ...]()
    if request.wants_evidence and not messages:
        value, mcse, notes = _evidence(density, points, request.rng)
    stats = {name: x.ravel()[rows] for name, x in stats.items()}
    kept = thetas[rows], effects[rows], np.zeros((len(rows), 0))
    return Draws(*kept, value, mcse, attrs, stats, tuple(messages), notes)


def _diagnose(
    structure: Structure, thetas: np.ndarray, effects: np.ndarray
) -> tuple[float, float, list[str]]:
    raw = (thetas @ structure.inputs.basis.T).reshape(_CHECKED, len(thetas) // _CHECKED, -1)
    effects = effects.reshape(*raw.shape[:2], -1)
    return mixing(structure.parameters.split(raw) | structure.effects.split(effects))


def _evidence(
    density: FramedDensity, points: np.ndarray, rng: np.random.Generator
) -> tuple[float, float, tuple[str, ...]]:
    found = bridge.bridge(points[None], lambda x: density.log_density(x[0])[None], random_seed=rng)
    if found.overlap[0] < bridge.MIN_OVERLAP:
        text = (
            "There is no log evidence, as bridge sampling's proposal barely overlaps the posterior "
            f"in {density.size:,} dimensions. Raise draws."
        )
        return np.nan, np.nan, (text,)
    return float(found.log_integral[0]), float(found.mcse[0]), ()
