"""Automatic differentiation variational inference (Kucukelbir et al., 2017)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm

from pgmm.integrators.sampler import Draws, Request, Sampler
from pgmm.results.estimate import Estimate


@dataclass(frozen=True, repr=False)
class ADVI(Sampler):
    """Independent normals on PyMC's unconstrained scale, fitted until they stop moving.

    At fixed parameters, with one effect in each cluster, it is `GVA` found by sampling.

    Examples
    --------
    >>> import pgmm
    >>> at = {"beta": [-1.4, -1.0, -1.1, -1.6], "sd_herd": 0.65}
    >>> found = pgmm.log_marginal(pgmm.models.cbpp(), pgmm.ADVI(), at=at, random_seed=1)
    >>> round(found.value), found.kind
    (-92, 'lower_bound')
    """

    kind = "lower_bound"
    refuses = {"fit": "GVA()", "marginalize": "GVA()"}  # noqa: RUF012

    @property
    def draws_for_likelihood(self) -> int:
        return 1  # the bound comes from the normals themselves

    def sample(self, model: pm.Model, request: Request) -> Draws:
        from pgmm.integrators.joint import advi  # which loads ArviZ

        return advi.sample(model, **request.options)

    def evidence(self, draws: Any, rng: np.random.Generator) -> Estimate:
        return Estimate(draws.elbo, draws.gap, draws.elbo_mcse, "lower_bound")

    def cautions(self, draws: Any) -> tuple[str, ...]:
        from pgmm.integrators.joint.weights import MAX_K

        if draws.pareto_k <= MAX_K:
            return ()
        return (
            "ADVI's independent normals are far from the posterior (Pareto k "
            f"{draws.pareto_k:.2f}, above {MAX_K}), so its sds may be too small and its ELBO well "
            "below the log evidence. Use AGHQ() or NUTS().",
        )

    def by_cluster(self, density: Any, draws: Any, rng: np.random.Generator) -> Any:
        from pgmm.integrators.joint.runs import MeanField

        return MeanField(density, self, draws, rng)
