"""Mean-field ADVI, run until its optimum stops moving."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from scipy import special, stats

from pgmm.integrators.joint.density import Density, joint_density
from pgmm.integrators.joint.meanfield import Frame, draw_noise, first_frame, maximise
from pgmm.integrators.joint.tree import build_tree
from pgmm.integrators.joint.weights import MAX_K, pareto_k
from pgmm.results.progress import progress

SAMPLE_SIZES = (64, 256, 1024, 4096, 16384)
# Each sample is four times the last, so the error left is a third to a half of the last move.
TOL = 0.03
REPLICATES = 32
Values = Mapping[str, ArrayLike]


@dataclass(frozen=True)
class Approximation:
    """Independent normals on the unconstrained scale, and draws from them.

    ``elbo`` bounds the log evidence, or log p(y | fixed). A ``pareto_k`` above 0.7 says that the
    best mean field is far from the posterior, which is no failure to converge. Otherwise ``gap``
    is how far the bound lies below the truth, by importance sampling.
    """

    tree: xr.DataTree
    unconstrained: dict[str, np.ndarray]  # the draws, each (chain, draw, ...)
    mean: dict[str, np.ndarray]
    sd: dict[str, np.ndarray]
    elbo: float
    elbo_mcse: float
    pareto_k: float
    gap: float
    converged: bool
    messages: tuple[str, ...]
    compile_seconds: float
    run_seconds: float


def sample(
    model: pm.Model,
    *,
    fixed: Values | None = None,
    draws: int = 1000,
    chains: int = 4,
    random_seed: Any = None,
    progressbar: bool = True,
) -> Approximation:
    """Maximise ``E_q[log p(x, y) - log q(x)]`` over independent normals ``q``, and draw from it.

    The expectation is a mean over reparameterised draws, held fixed while L-BFGS runs. Their
    number grows until the optimum stops moving, so there is no step size to choose.

    Parameters
    ----------
    fixed
        Natural-scale values of free variables to hold fixed.
    """
    rng = np.random.default_rng(random_seed)
    began = perf_counter()
    density = joint_density(model, fixed)
    compiled = perf_counter()
    with progress("ADVI", show=progressbar) as advance:
        frame, messages = _converge(density, rng, advance)
        log_ratios = np.array([_log_ratios(density, frame, rng) for _ in range(REPLICATES)])
    if not np.isfinite(log_ratios).all():
        raise ValueError(
            "The model's log density is not finite at some of ADVI's draws, so there is no ELBO. "
            "Give every bounded variable a distribution with that support, or use NUTS()."
        )
    elbo, mcse = float(log_ratios.mean()), float(stats.sem(log_ratios.mean(axis=1)))
    k = pareto_k(log_ratios.ravel())
    gap = special.logsumexp(log_ratios - elbo, b=1 / log_ratios.size)
    x = rng.normal(frame.mean, frame.sd, (chains, draws, frame.mean.size))
    attrs = {"elbo": elbo, "elbo_mcse": mcse, "pareto_k": k, "converged": int(not messages)}
    tree = build_tree(model, density.natural(x), {"logp": density.logp(x)}, attrs)
    return Approximation(
        tree=tree,
        unconstrained=density.split(x),
        mean=density.split(frame.mean),
        sd=density.split(frame.sd),
        elbo=elbo,
        elbo_mcse=mcse,
        pareto_k=k,
        gap=float(gap) if k <= MAX_K else np.nan,
        converged=not messages,
        messages=messages,
        compile_seconds=compiled - began,
        run_seconds=perf_counter() - compiled,
    )


def _converge(
    density: Density,
    rng: np.random.Generator,
    tick: Callable[[], None],
) -> tuple[Frame, tuple[str, ...]]:
    """The optimum, and a message if it was not reached."""
    frame = first_frame(density, rng, tick)
    for size in SAMPLE_SIZES:
        last, noise = frame, draw_noise(size, frame.mean.size, frame.block, rng)
        for _ in range(4):
            frame, settled = maximise(density, frame, noise, 100, tick)
            if settled:
                break
        move = np.maximum(abs(frame.mean - last.mean) / frame.sd, abs(np.log(frame.sd / last.sd)))
        # Each variable is judged by its typical element, and its worst gets more room: the
        # largest of thousands of small errors is large by chance.
        moves = {
            name: max(np.sqrt(np.mean(part**2)), part.max() / 3)
            for name, part in density.split(move).items()
            if part.size
        }
        name = max(moves, key=moves.__getitem__)
        if settled and moves[name] < TOL and size > SAMPLE_SIZES[0]:
            return frame, ()
        if not settled and size > SAMPLE_SIZES[1]:
            break  # More draws do not help an optimiser that is lost.
    reason = "its optimum was still moving" if settled else "its gradient had not vanished"
    return frame, (
        f"ADVI has not converged: with {size:,} draws a step {reason}, and '{name}' last moved "
        f"by {moves[name]:.2g} sds. Check that the posterior is proper, or use NUTS().",
    )


def hypercube(size: int, rng: np.random.Generator) -> np.ndarray:
    """An antithetic Latin hypercube of standard normals (draw, size), for unbiased means."""
    z = special.ndtri(stats.qmc.LatinHypercube(size, rng=rng).random(128))
    return np.concatenate([z, -z])


def _log_ratios(density: Density, frame: Frame, rng: np.random.Generator) -> np.ndarray:
    """``log p - log q`` at a fresh `hypercube`."""
    z = hypercube(frame.mean.size, rng)
    log_q = -(z**2 + np.log(2 * np.pi)).sum(axis=1) / 2 - np.log(frame.sd).sum()
    return density.logp(frame.mean + frame.sd * z) - log_q
