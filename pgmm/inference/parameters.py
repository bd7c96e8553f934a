"""Draw the parameters of an integrated model: by importance sampling, or else by NUTS."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from pgmm.inference import importance
from pgmm.inference.bias import Bias, measure
from pgmm.inference.importance import GUARD, Target, Weighted
from pgmm.inference.proposal import Proposal
from pgmm.integrators.base import Method

FEWEST = 2000  # proposals, however few draws are asked for, so that the checks have power
_ATTEMPTS = 3


@dataclass(frozen=True)
class Draws:
    """Equally weighted ``thetas`` (draw, parameter), and what is known of them.

    ``rows`` are their places among the first proposals, if they all came from those.
    """

    thetas: np.ndarray
    sampler: str
    effective_size: float
    pareto_k: float
    log_evidence: float
    mcse: float
    bias: Bias
    stats: dict[str, np.ndarray]
    messages: tuple[str, ...] = ()
    rows: np.ndarray | None = None
    extra: dict[str, float] = field(default_factory=dict)


def draw_parameters(
    method: Method,
    target: Target,
    shape: tuple[int, int],
    rng: np.random.Generator,
    first: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Draws:
    """``shape`` is (chains, draws).

    ``first`` stands in for ``target`` on the first proposals. They are usually enough, so the
    caller can draw the effects in the same pass.
    """
    size = shape[0] * shape[1]
    start = importance.approximate(target.integral)
    proposal = importance.adapt(target, start, rng)
    for _ in range(_ATTEMPTS):
        thetas = proposal.draw(max(size, FEWEST), GUARD, rng)
        opening = Weighted(thetas, (first or target)(thetas), proposal.log_density(thetas, GUARD))
        run = importance.extend(target, proposal, opening, len(thetas), rng)
        if not run.is_enough(len(thetas)):
            raise NotImplementedError
        rows = run.resample(size, rng)
        bias = measure(method, target, run.thetas[rows])
        if not bias.refined:
            break
    repeats = np.bincount(rows)
    return Draws(
        run.thetas[rows],
        "importance",
        min(run.effective_size, size**2 / float(repeats @ repeats)),
        run.pareto_k,
        *run.log_total(),
        bias,
        {"lp": run.log_target[rows]},
        rows=rows if run is opening else None,
        extra={"proposals": len(run.thetas)},
    )
