"""The No-U-Turn sampler (Hoffman and Gelman, 2014) on the joint model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm

from pgmm.arguments import check_count
from pgmm.integrators.sampler import Draws, Request, Sampler
from pgmm.results.estimate import Estimate

MIN_BRIDGE_DRAWS = 16


@dataclass(frozen=True, repr=False)
class NUTS(Sampler):
    """Draws of the effects by nutpie, and integrals from those draws by bridge sampling.

    Parameters
    ----------
    tune
        Warm-up steps of each chain.
    target_accept
        Left out it is 0.9, and a run with divergences is repeated once at 0.99.
    bridge_draws
        Draws in each of four chains for ``log_marginal``, whose Monte Carlo error falls with the
        square root of it. Verbs that return draws have their own ``draws=``.

    Examples
    --------
    >>> NUTS(target_accept=0.95)
    NUTS(target_accept=0.95)
    """

    tune: int = 500
    target_accept: float | None = None
    bridge_draws: int = 1000

    def __post_init__(self) -> None:
        check_count("tune", self.tune)
        check_count("bridge_draws", self.bridge_draws)
        if self.bridge_draws < MIN_BRIDGE_DRAWS:
            raise ValueError(
                f"bridge_draws must be at least {MIN_BRIDGE_DRAWS}, not {self.bridge_draws}."
            )
        if self.target_accept is not None and not 0 < self.target_accept < 1:
            raise ValueError(f"target_accept must lie between 0 and 1, not {self.target_accept}.")

    @property
    def draws_for_likelihood(self) -> int:
        return self.bridge_draws

    def sample(self, model: pm.Model, request: Request) -> Draws:
        from pgmm.integrators.joint import nuts  # which loads nutpie and ArviZ

        return nuts.sample(
            model, tune=self.tune, target_accept=self.target_accept, **request.options
        )

    def evidence(self, draws: Any, rng: np.random.Generator) -> Estimate:
        from pgmm.integrators.joint import bridge

        half = draws.flat[:, : draws.flat.shape[1] // 2]
        if 2 * half.shape[1] < MIN_BRIDGE_DRAWS or not np.ptp(half, axis=(0, 1)).all():
            text = "There are too few distinct draws for bridge sampling. Raise draws."
            return Estimate(np.nan, np.nan, np.nan, messages=(text,))
        found = bridge.log_evidence(draws, random_seed=rng)
        error = np.nan if found.messages else 0
        return Estimate(found.value, error, found.mcse, messages=found.messages)
