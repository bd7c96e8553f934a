"""Integrals cluster by cluster, from draws of the joint model at fixed parameters."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
from scipy.sparse.linalg import splu

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.integrators.conditional import effect_slopes
from pgmm.integrators.joint.bridge import CHUNK, Bridge, bridge
from pgmm.integrators.sums import Sums
from pgmm.structure.structure import Structure

type Arrays = Mapping[str, np.ndarray]


class ClusterDensity:
    """Each cluster's log joint density of data and effects, for clusters of any size."""

    def __init__(self, structure: Structure, theta: np.ndarray) -> None:
        self.structure, self.theta = structure, theta
        self._inputs = structure.inputs(theta)
        count = structure.cluster_count
        self._sums = [Sums(structure.cluster_of(term), count) for term in structure.terms]
        self._batch = max(1, CHUNK // sum(term.size for term in structure.terms))

    def __call__(self, effects: np.ndarray) -> np.ndarray:
        """(batch, cluster) from (batch, effect)."""
        total = np.zeros((len(effects), self.structure.cluster_count))
        for start in range(0, len(effects), self._batch):
            at = slice(start, start + self._batch)
            for term, sums in zip(self.structure.terms, self._sums, strict=True):
                total[at] += sums(term.log_density(self._inputs, effects[at]))
            for prior in self.structure.priors:
                total[at] += self.total(prior.shares(self._inputs, effects[at]))
        return total

    def total(self, values: np.ndarray) -> np.ndarray:
        """(batch, effect) summed to (batch, cluster)."""
        return Sums(self.structure.clusters.of, self.structure.cluster_count)(values)

    def standardise(self, drawn: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """PyMC's unconstrained effects (..., *shape) as the structure's (..., effect).

        Also returns the log slope of each of the former in the latter. Given those before it, an
        effect is affine in its own standard form, so two evaluations invert it.
        """
        structure = self.structure
        name, shape = next(iter(structure.effects.shapes.items()))
        batch = drawn[name].shape[: drawn[name].ndim - len(shape)]
        effects, log_slopes = np.zeros((2, *batch, structure.effects.size))
        views, slope_views = map(structure.effects.split, (effects, log_slopes))
        for rv, form in structure.graphs.standard.items():
            name = str(rv.name)
            z, given = views[name], drawn[name]
            if form.variable is form.value:
                z[...] = given
                continue
            value = partial(structure.evaluate, structure.unconstrained[name], self.theta, effects)
            if form.structured:  # whose values may each hold a few of the standard effects
                slopes = effect_slopes(structure, structure.unconstrained[name], self.theta)
                factor = splu(slopes[:, structure.effects.slices[name]].tocsc())
                gaps = (given - value()).reshape(-1, factor.shape[0])
                z[...] = factor.solve(gaps.T).T.reshape(z.shape)
                pivots = np.abs(factor.U.diagonal())[factor.perm_c]
                slope_views[name][...] = np.log(pivots).reshape(structure.effects.shapes[name])
                continue
            is_vector = getattr(rv.owner.op, "ndim_supp", 0)
            for at in [np.s_[..., j] for j in range(z.shape[-1])] if is_vector else [np.s_[...]]:
                location = value()[at]
                z[at] = 1
                scale = value()[at] - location
                if not (scale > 1e-9 * np.abs(location)).all():
                    raise ValueError(
                        f"{name!r} has no spread at these parameters, so it cannot be sampled. "
                        "Write it in the non-centred form, or use AGHQ() or Laplace()."
                    )
                z[at], slope_views[name][at] = (given[at] - location) / scale, np.log(scale)
        return effects, log_slopes

    def bridge(self, draws: np.ndarray, rng: np.random.Generator) -> Bridge:
        """Each cluster's log integral, from Markov chain ``draws`` (chain, draw, effect)."""
        clusters = self.structure.clusters
        # Rows that no effect reaches keep these values, which are exact.
        values = self(draws[0, :1])[0]
        mcse, overlap = np.zeros_like(values), np.full_like(values, np.inf)
        classes = np.ceil(np.log2(np.bincount(clusters.of)))  # so that padding at most doubles
        for size in np.unique(classes):
            chosen = np.flatnonzero(classes == size)
            found = self._bridge(chosen, draws, rng)
            values[chosen], mcse[chosen] = found.log_integral, found.mcse
            overlap[chosen] = found.overlap
        return Bridge(values, mcse, overlap)

    def _bridge(self, chosen: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> Bridge:
        """Smaller clusters are padded with standard normals, which integrate to one."""
        clusters = self.structure.clusters
        members = np.flatnonzero(np.isin(clusters.of, chosen))
        row, slot = np.searchsorted(chosen, clusters.of[members]), clusters.slot[members]
        spare = np.ones((len(chosen), slot.max() + 1))
        spare[row, slot] = 0
        points = rng.standard_normal((len(chosen), *draws.shape[:2], slot.max() + 1))
        points[row, :, :, slot] = np.moveaxis(draws[..., members], -1, 0)

        def log_density(x: np.ndarray) -> np.ndarray:
            effects = np.tile(draws[0, 0], (x.shape[1], 1))
            effects[:, members] = x[row, :, slot].T
            padding = np.einsum("pnd,pd->pn", x**2 / 2 + HALF_LOG_2PI, spare)
            return self(effects)[:, chosen].T - padding

        return bridge(points, log_density, random_seed=rng)

    def shifted(self, mean: Arrays, sd: Arrays, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`standardise` for draws of independent normals that ``noise`` (draw, effect) makes."""
        parts = self.structure.effects.split(noise)
        return self.standardise({name: mean[name] + sd[name] * z for name, z in parts.items()})

    def elbo(self, mean: Arrays, sd: Arrays, noise: np.ndarray) -> np.ndarray:
        """Each cluster's ELBO for those normals, as a mean over ``noise``."""
        effects, log_slopes = self.shifted(mean, sd, noise)
        sds = np.concatenate([sd[name].ravel() for name in self.structure.effects.shapes])
        log_q = -(noise**2) / 2 - HALF_LOG_2PI - np.log(sds)
        return (self(effects) - self.total(log_slopes + log_q)).mean(axis=0)
