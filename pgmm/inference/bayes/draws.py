"""What a sampler hands to the tree."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pgmm.inference.bayes.importance import Weighted
from pgmm.inference.bayes.targets import Keep, Target


@dataclass(frozen=True)
class Request:
    """The draws that are asked for, and what is to be kept with them."""

    chains: int
    draws: int
    keep: Keep
    rng: np.random.Generator
    progressbar: bool
    wants_evidence: bool = True

    @property
    def size(self) -> int:
        return self.chains * self.draws


@dataclass(frozen=True)
class Draws:
    """Equally weighted ``thetas`` (draw, parameter), chain after chain, and what is known of them.

    ``effects`` (draw, effect) and the clusters' ``values`` (draw, cluster) may have no columns.
    ``messages`` speak against the draws, and ``notes`` do not.
    """

    thetas: np.ndarray
    effects: np.ndarray
    values: np.ndarray
    log_evidence: float = np.nan
    mcse: float = np.nan
    attrs: dict[str, Any] = field(default_factory=dict)
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    messages: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def resampled(target: Target, run: Weighted, request: Request) -> Draws:
    rows = run.resample(request.size, request.rng)
    # Repeats of a proposal count once, and the uneven weights limit what all of them are worth.
    repeats = np.bincount(rows)
    is_exact = not (run.thetas.shape[1] or target.noise)
    attrs = {
        "sampler": "exact" if is_exact else "importance",
        "pareto_k": np.nan if is_exact else run.pareto_k,
        "effective_draws": min(run.effective_size, len(rows) ** 2 / float(repeats @ repeats)),
        "proposals": len(run.thetas),
    }
    kept = target.fetch(run.thetas[rows], run.numbers[rows], request.keep)
    return Draws(run.thetas[rows], *kept, *run.log_total(), attrs, {"lp": run.log_target[rows]})
