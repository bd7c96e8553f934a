"""A sampler's draws of the effects at fixed parameters, and the integrals that they give."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import stats

from pgmm.integrators.choice import find_reference, has_exact, resolve
from pgmm.integrators.joint import advi, bridge
from pgmm.integrators.joint.clusters import ClusterDensity
from pgmm.integrators.sampler import Sampler
from pgmm.results.estimate import Estimate
from pgmm.structure.tracing.arrays import Traced


class Run(ABC):
    """A sampler's view of the effects at fixed parameters. ``effects`` is (chain, draw, effect)."""

    is_gaussian = False  # whether the draws are independent ones from a Gaussian that it knows

    def __init__(
        self, density: ClusterDensity, method: Sampler, result: Any, rng: np.random.Generator
    ) -> None:
        self.density, self.method, self.result, self.rng = density, method, result, rng
        self.structure, self.theta, self.tree = density.structure, density.theta, result.tree
        self.effects, _ = density.standardise(result.unconstrained)

    @abstractmethod
    def estimate(self) -> Estimate:
        """The log marginal likelihood."""

    @abstractmethod
    def _batches(self) -> Iterator[np.ndarray]:
        """Equally many effects (draw, effect) at a time, over which means are taken."""

    def moments(self, variables: Mapping[str, Traced]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The mean and the variance of each variable."""
        parts: dict[str, list[Any]] = {name: [] for name in variables}
        for effects in self._batches():
            for name, x in self.structure.values(self.theta, effects, variables).items():
                parts[name].append([x.mean(axis=0), x.var(axis=0)])
        stacked = {name: np.swapaxes(part, 0, 1) for name, part in parts.items()}
        return {
            name: (means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0))
            for name, (means, variances) in stacked.items()
        }

    def _estimate(self, values: np.ndarray, mcse: float, **fields: Any) -> Estimate:
        return Estimate(
            value=float(values.sum()),
            mcse=float(mcse),
            kind=self.method.kind,
            by_cluster=self.structure.by_cluster(values),
            method=repr(self.method),
            **fields,
        )


class Chains(Run):
    def _batches(self) -> Iterator[np.ndarray]:
        return iter(self.effects)

    def estimate(self) -> Estimate:
        found, messages = self.density.bridge(self.effects, self.rng), self.result.messages
        if found.overlap.min() < bridge.MIN_OVERLAP:
            dim, labels = self.structure.cluster_labels
            messages += (
                f"Bridge sampling's proposal barely overlaps the effects of {dim} "
                f"{labels[found.overlap.argmin()]}, so the log marginal likelihood cannot be "
                "trusted. Raise NUTS's bridge_draws.",
            )
        mcse = float(np.linalg.norm(found.mcse))
        error = np.nan if messages else 0.0
        return self._estimate(found.log_integral, mcse, error=error, messages=messages)


class MeanField(Run):
    is_gaussian = True

    def _noise(self) -> Iterator[np.ndarray]:
        size = self.structure.effects.size
        return (advi.hypercube(size, self.rng) for _ in range(advi.REPLICATES))

    def _batches(self) -> Iterator[np.ndarray]:
        return (self.density.shifted(self.result.mean, self.result.sd, z)[0] for z in self._noise())

    def estimate(self) -> Estimate:
        result, structure = self.result, self.structure
        bounds = np.array([self.density.elbo(result.mean, result.sd, z) for z in self._noise()])
        values, mcse = bounds.mean(axis=0), stats.sem(bounds.sum(axis=1))
        if not has_exact(structure):
            messages = (*result.messages, *self.method.cautions(result))
            return self._estimate(values, mcse, error=result.gap, messages=messages)
        exact = resolve(None, structure, "log_marginal").bind(structure)
        truth = find_reference(exact, self.theta)
        return self._estimate(
            values,
            mcse,
            error=float(abs((truth.values - values).sum()) + truth.error),
            error_by_cluster=structure.by_cluster(truth.values - values),
            messages=result.messages + truth.messages,
        )
