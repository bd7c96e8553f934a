"""What NUTS and ADVI answer, from runs on the joint model."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from scipy import stats

from pgmm.arguments import Effects, Seed
from pgmm.inference.bayes.evidence import improper
from pgmm.integrators.aghq import AGHQ
from pgmm.integrators.choice import applies
from pgmm.integrators.joint import advi, bridge, nuts
from pgmm.integrators.joint.clusters import ClusterDensity
from pgmm.integrators.nuts import MIN_BRIDGE_DRAWS, NUTS
from pgmm.integrators.sampler import Sampler
from pgmm.results.estimate import Estimate
from pgmm.structure.arrays import Traced
from pgmm.structure.roles import find_roles
from pgmm.structure.structure import Structure

type Result = nuts.Sample | advi.Approximation


def posterior(
    model: pm.Model,
    method: Sampler,
    *,
    effects: Effects = None,
    draws: int = 1000,
    chains: int = 4,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """p(parameters, effects | y). The model need not have clusters that pgmm can read.

    ``posterior.attrs`` holds ``method``, ``messages``, ``sound`` (0 if the run raised a warning),
    ``compile_seconds`` and ``run_seconds``. Under proper priors it also holds ``log_evidence``,
    with its ``_mcse``, ``_error``, ``_kind`` and ``_seconds``.
    """
    if effects is not None or not isinstance(model, pm.Model):
        find_roles(model, effects)  # Every variable is drawn alike, but a wrong name is an error.
    rng = np.random.default_rng(random_seed)
    result = _run(model, method, None, draws, chains, rng, progressbar)
    attrs = result.tree["posterior"].attrs
    messages = [*result.messages, *_poor_fit(result)]
    if not improper(model, effects):
        began = perf_counter()
        evidence = _evidence(result, rng)
        messages += [text for text in evidence.messages if text not in messages]
        attrs["log_evidence"] = evidence.value
        for name in ("mcse", "error", "kind"):
            attrs[f"log_evidence_{name}"] = getattr(evidence, name)
        attrs["log_evidence_seconds"] = perf_counter() - began
    attrs["messages"] = "\n".join(messages)
    return result.tree


def _run(
    model: pm.Model,
    method: Sampler,
    fixed: Mapping[str, np.ndarray] | None,
    draws: int,
    chains: int,
    rng: np.random.Generator,
    progressbar: bool,
) -> Result:
    options: dict[str, Any] = {"fixed": fixed, "draws": draws, "chains": chains}
    options |= {"random_seed": rng, "progressbar": progressbar}
    result: Result = (
        nuts.sample(model, tune=method.tune, target_accept=method.target_accept, **options)
        if isinstance(method, NUTS)
        else advi.sample(model, **options)
    )
    result.tree.attrs["method"] = repr(method)
    result.tree["posterior"].attrs |= {
        "method": repr(method),
        "messages": "\n".join(result.messages),
        "sound": int(not result.messages),
        "compile_seconds": result.compile_seconds,
        "run_seconds": result.run_seconds,
    }
    if result.messages:
        warnings.warn("\n".join(result.messages), stacklevel=5)
    return result


def _poor_fit(result: Result) -> list[str]:
    if isinstance(result, nuts.Sample) or result.pareto_k <= advi.GOOD_K:
        return []
    return [
        f"ADVI's independent normals are far from the posterior (Pareto k {result.pareto_k:.2f}, "
        f"above {advi.GOOD_K}), so its sds may be too small and its ELBO well below the log "
        "evidence. Use AGHQ() or NUTS()."
    ]


def _evidence(result: Result, rng: np.random.Generator) -> Estimate:
    if isinstance(result, advi.Approximation):
        return Estimate(result.elbo, result.gap, result.elbo_mcse, "lower_bound")
    half = result.flat[:, : result.flat.shape[1] // 2]
    if 2 * half.shape[1] < MIN_BRIDGE_DRAWS or not np.ptp(half, axis=(0, 1)).all():
        text = "There are too few distinct draws for bridge sampling. Raise draws."
        return Estimate(np.nan, np.nan, np.nan, messages=(text,))
    found = bridge.log_evidence(result, random_seed=rng)
    return Estimate(
        found.value, np.nan if found.messages else 0, found.mcse, messages=found.messages
    )


def at_parameters(
    structure: Structure,
    method: Sampler,
    theta: np.ndarray,
    random_seed: Seed = None,
    progressbar: bool = True,
    draws: int | None = None,
    chains: int = 4,
) -> Run:
    """One run on the effects, which gives both ``log_marginal`` and ``conditional``."""
    rng = np.random.default_rng(random_seed)
    fixed = structure.values(
        theta, None, {k: structure.named[k] for k in structure.parameters.shapes}
    )
    draws = draws or (method.bridge_draws if isinstance(method, NUTS) else 1)
    result = _run(structure.model, method, fixed, draws, chains, rng, progressbar)
    kind = _Chains if isinstance(result, nuts.Sample) else _MeanField
    return kind(ClusterDensity(structure, theta), method, result, rng)


class Run(ABC):
    """A sampler's view of the effects at fixed parameters. ``effects`` is (chain, draw, effect)."""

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


class _Chains(Run):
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


class _MeanField(Run):
    def _noise(self) -> Iterator[np.ndarray]:
        size = self.structure.effects.size
        return (advi.hypercube(size, self.rng) for _ in range(advi.REPLICATES))

    def _batches(self) -> Iterator[np.ndarray]:
        return (self.density.shifted(self.result.mean, self.result.sd, z)[0] for z in self._noise())

    def estimate(self) -> Estimate:
        result, structure = self.result, self.structure
        bounds = np.array([self.density.elbo(result.mean, result.sd, z) for z in self._noise()])
        values, mcse = bounds.mean(axis=0), stats.sem(bounds.sum(axis=1))
        if not applies(AGHQ(), structure):
            messages = (*result.messages, *_poor_fit(result))
            return self._estimate(values, mcse, error=result.gap, messages=messages)
        truth = AGHQ().bind(structure).reference(self.theta)
        assert truth is not None
        return self._estimate(
            values,
            mcse,
            error=float(abs((truth.values - values).sum()) + truth.error),
            error_by_cluster=structure.by_cluster(truth.values - values),
            messages=result.messages + truth.messages,
        )
