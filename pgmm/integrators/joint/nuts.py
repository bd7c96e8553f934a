"""NUTS on the joint model, by nutpie."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from time import perf_counter
from timeit import repeat
from typing import Any

import numpy as np
import nutpie
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike

from pgmm import threads
from pgmm.compat import nutpie_target
from pgmm.integrators.joint.density import Density, Differentiable, joint_density
from pgmm.integrators.joint.diagnostics import ESS_PER_CHAIN, mixing
from pgmm.integrators.joint.meanfield import Frame, first_frame
from pgmm.integrators.joint.tree import build_tree
from pgmm.results.progress import progress

MAX_THIN = 8
LONG_TRAJECTORY = 200  # steps; beyond it the geometry is at fault, and a repeat only wastes time
# Below this many seconds a gradient, threads lose more to the interpreter's lock than they gain.
WORTH_THREADS = 5e-5


@dataclass(frozen=True)
class Sample:
    """NUTS's draws. ``messages`` is empty when nothing speaks against them.

    ``unconstrained`` has arrays of shape (chain, draw, ...) by free variable name. They are views
    of ``flat``, the points of ``density``; ``frame`` holds the axes that the sampler moved along.
    """

    tree: xr.DataTree
    unconstrained: dict[str, np.ndarray]
    messages: tuple[str, ...]
    compile_seconds: float
    run_seconds: float
    flat: np.ndarray
    density: Density
    frame: Frame


def sample(
    model: pm.Model,
    *,
    fixed: Mapping[str, ArrayLike] | None = None,
    draws: int = 1000,
    chains: int = 4,
    tune: int = 500,
    target_accept: float | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> Sample:
    """Draw the free variables, other than those ``fixed`` at natural-scale values.

    A rough variational fit gives the chains' starts and axes, so the scale and collinearity of
    covariates do not matter. A run that mixes slowly is repeated once, longer and thinned to
    ``draws``. ``target_accept`` left out is 0.9, and 0.99 in a repeat after divergences.
    ``posterior.attrs`` has ``divergences``, ``max_r_hat``, ``min_ess``, ``thin`` and
    ``target_accept`` of the run returned.
    """
    rng = np.random.default_rng(random_seed)
    began = perf_counter()
    density = joint_density(model, fixed)
    compiled = perf_counter()
    run = run_chains(density, draws, chains, rng, progressbar, tune, target_accept)
    tree = build_tree(model, density.natural(run.flat), run.stats, run.attrs)
    seconds = compiled - began, perf_counter() - compiled
    return Sample(
        tree, density.split(run.flat), run.messages, *seconds, run.flat, density, run.frame
    )


@dataclass(frozen=True)
class Chains:
    """Draws (chain, draw, size) of a ``density``, with their statistics and their diagnosis."""

    flat: np.ndarray
    density: Differentiable
    frame: Frame
    stats: dict[str, np.ndarray]
    attrs: dict[str, Any]
    messages: tuple[str, ...]


def run_chains(
    density: Differentiable,
    draws: int,
    chains: int,
    rng: np.random.Generator,
    progressbar: bool,
    tune: int = 500,
    target_accept: float | None = None,
) -> Chains:
    """As `sample`, on any density."""
    frame = first_frame(density, rng)
    thin, accept = 1, target_accept or 0.9
    wanted = chains * min(ESS_PER_CHAIN, draws / 10)
    for is_last in (False, True):
        x, stats = _run(density, frame, chains, draws, tune, thin, accept, rng, progressbar)
        divergences = int(stats["diverging"].sum())
        r_hat, ess, messages = mixing(density.split(x))
        too_bold = divergences > 0 and target_accept is None
        too_short = wanted / MAX_THIN / 2 < ess < wanted  # Below that no repeat would do.
        too_long = stats["n_steps"].mean() > LONG_TRAJECTORY
        if is_last or too_long or not (too_short or too_bold):
            break
        thin = int(min(np.ceil(2 * wanted / ess), MAX_THIN)) if ess < 2 * wanted else 1
        accept = 0.99 if too_bold else accept
    advice = "Write the effects in the other of the centred and non-centred forms."
    if too_long and messages:
        messages.append(f"The sampler needed hundreds of steps a draw. {advice}")
    if divergences:
        messages.append(
            f"{divergences} of {chains * draws * thin} transitions diverged, so the draws may be "
            f"biased. {advice}"
        )
    kept = {name: values[:, thin - 1 :: thin] for name, values in stats.items()}
    kept["diverging"] = stats["diverging"].reshape(chains, draws, thin).any(axis=2)
    attrs = {
        "inference_library": "nutpie",
        "inference_library_version": nutpie.__version__,
        "divergences": divergences,
        "max_r_hat": r_hat,
        "min_ess": ess,
        "thin": thin,
        "target_accept": accept,
    }
    return Chains(x, density, frame, kept, attrs, tuple(messages))


def _run(
    density: Differentiable,
    frame: Frame,
    chains: int,
    draws: int,
    tune: int,
    thin: int,
    target_accept: float,
    rng: np.random.Generator,
    progressbar: bool,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Draws of shape (chain, draw, size), and the statistics of every transition."""
    size = frame.mean.size

    @np.errstate(all="ignore")  # An overflow is a divergence, which nutpie counts.
    def logp(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = density(frame.mean + frame.step(z))
        return value, frame.pull(gradient)

    # nutpie would hold every draw, warm-up included, so it is handed only the kept ones' rows.
    pool, next_row = np.empty((chains * draws, size)), count()

    def keeper(*_: int) -> Callable:
        numbers = count(1 - tune)

        def keep(z: np.ndarray) -> dict[str, np.ndarray]:
            advance()
            number, row = next(numbers), -1
            if number > 0 and number % thin == 0:
                row = next(next_row)
                pool[row] = frame.mean + frame.step(z)
            return {"row": np.array(float(row))}

        return keep

    def start(seed: int) -> np.ndarray:
        return np.random.default_rng(seed).uniform(-2, 2, size)

    target = nutpie_target(
        size, lambda: logp, keeper, [np.dtype(float)], [()], ["row"], make_initial_point_fn=start
    )
    is_slow = min(repeat(lambda: density(frame.mean), number=1, repeat=5)) > WORTH_THREADS
    with progress("NUTS", chains * (tune + draws * thin), progressbar) as advance:
        trace = nutpie.sample(
            target,
            draws=draws * thin,
            tune=tune,
            chains=chains,
            cores=min(chains, threads.count()) if is_slow else 1,
            seed=int(rng.integers(2**32)),
            target_accept=target_accept,
            save_warmup=False,
            progress_bar=False,
        )
    if next(next_row) < len(pool):
        raise KeyboardInterrupt  # which nutpie swallows, returning what it has
    rows = trace["posterior"]["row"].values[:, thin - 1 :: thin].astype(int)
    stats = trace["sample_stats"].data_vars.items()
    numeric = {str(k): v.values for k, v in stats if v.ndim == 2 and v.dtype.kind in "biuf"}
    return pool[rows], numeric
