"""Clusters of many effects: importance sampling by Sobol points, in each cluster's own frame.

A product rule needs ``k ** d`` nodes for ``d`` effects. The error of ``n`` scrambled Sobol points
falls at least as ``n ** -0.5`` whatever ``d`` is, and other scrambles measure it (Owen, 1997).
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import logsumexp, ndtri

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.integrators.base import Expansion, Integral, Reference
from pgmm.integrators.clusters.framed import RuleIntegral
from pgmm.integrators.clusters.other_modes import find_other_modes
from pgmm.integrators.linked.outer.hessian import hessian_by_gradients
from pgmm.integrators.linked.sparse_frames import SparseFrames
from pgmm.kernel.rows.kernel import Derivatives
from pgmm.kernel.rows.rules import Scheme
from pgmm.structure.concavity import is_concave
from pgmm.structure.structure import Structure

MAX_DIMENSION = 20
FEWEST_POINTS, MOST_POINTS = 128, 16_384
# The Monte Carlo error that is aimed at in the total. Past this many clusters it may grow as their
# root, as a standard error shrinks, so that it moves an estimate by as little.
TARGET, _MANY_CLUSTERS = 0.02, 200
# In a posterior only the error's change with the parameters counts, which is a part of it.
_ROUGH_TARGET = 0.2  # for the search that finds roughly where a maximum is
_STEEP_POINTS = 1024  # which that search needs only where an integrand has a cliff
_TOLERATED = 5  # times the target, beyond which the most points are reported as too few
_REPLICATES = 7  # other scrambles, from which the error is measured
_FINER = 8  # times as many points in the rule that they are measured against
_TABLE = 1 << 17  # points in all the scrambles of one scheme
_NEARBY = 0.3  # a change in theta that leaves the error about the same size
_DRAWS_PER_SCRAMBLE = 64
_SHARES = 1 << 23  # draws times clusters times points at once, which bounds the work space
_BITS = 30
_HESSIAN_POINTS = 256


def sobol_rules(points: int, dimension: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Independent rules for a plain integral, as `kernel.rules` lays them out: (rule, node, _).

    Points come in opposite pairs and have exactly the moments of a normal, so that a skew cancels
    to first order. That normal is wider than the frame's, to cover a likelihood's flat side. The
    weights are scaled to integrate the frame's own normal exactly.
    """
    from scipy.stats import qmc  # slow to import, and rarely needed

    half = max(points // 2, 2 * dimension)
    sobol = qmc.Sobol(dimension, bits=_BITS, rng=rng)
    digits = sobol.random_base2(int(np.ceil(np.log2(half)))) * 2**_BITS
    shifted = digits.astype(np.int64) ^ rng.integers(2**_BITS, size=(count, 1, dimension))
    z = ndtri((shifted + 0.5) / 2**_BITS)
    variances, axes = np.linalg.eigh(z.mT @ z / z.shape[1])
    z = z @ (axes / np.sqrt(variances)[:, None]) @ axes.mT
    z = np.concatenate([z, -z], axis=1)
    width = 1 + 0.5 / np.sqrt(dimension)  # costs about the same efficiency in any dimension
    squares = (z**2).sum(axis=2, keepdims=True)
    normal_mass = logsumexp((1 - width**2) * squares / 2, axis=1, keepdims=True)
    log_weights = squares / 2 - normal_mass + dimension * HALF_LOG_2PI
    return np.concatenate([width * z, log_weights, np.ones_like(squares)], axis=2)


@dataclass(frozen=True)
class _Check:
    """Each cluster's value by a far finer rule at ``theta``, and the errors of the total."""

    theta: np.ndarray
    finer: np.ndarray
    mcse: float
    missed: np.ndarray  # each cluster's log mass in modes that the points do not reach


class SobolIntegral(RuleIntegral):
    """The points are fixed, so the value is a smooth function of ``theta``, and it repeats.

    Parameters
    ----------
    draws
        Points for each cluster, rounded up to a power of two. By default `refined` chooses.
    target
        The Monte Carlo error at which it then aims.
    """

    engine = "importance sampling in each cluster"

    def __init__(self, structure: Structure, draws: int | None = None, target: float = TARGET):
        super().__init__(structure)
        self.is_adaptive, self.target = draws is None, target
        self.resolution = target
        self.budget = target * max(1, structure.clusters.count / _MANY_CLUSTERS) ** 0.5
        self.scheme = self._scheme(draws or FEWEST_POINTS, np.random.default_rng(0))
        self._checked: _Check | None = None  # where the points were last found to be enough
        self._measured: _Check | None = None

    def _scheme(self, points: int, rng: np.random.Generator) -> Scheme:
        """Packs get different scrambles, so that their errors do not add up in one direction."""
        packs = len(self.packs.cluster)
        count = min(packs, max(1, _TABLE // points))
        rules = sobol_rules(points, self.kernel.form.dimension, count, rng)
        return Scheme(list(rules), np.arange(packs) % count)

    def coarse(self) -> Integral | None:
        is_fine = self.is_adaptive and self.target < _ROUGH_TARGET
        return explorer(self.structure) if is_fine else None

    def _check(self, theta: np.ndarray) -> _Check:
        inputs, rng = self.structure.inputs(theta[None]), np.random.default_rng(1)
        frames, points = self.frames(inputs), self.scheme.most
        finest, missed = self._scheme(_FINER * points, rng), np.zeros(self.packs.count)
        if not is_concave(self.structure, theta):
            frames, _, missed = find_other_modes(self.kernel, inputs, frames, finest.rules[:1])
            self.warm = np.where(np.isfinite(frames), frames, self.warm)
        schemes = [finest, self.scheme, *(self._scheme(points, rng) for _ in range(_REPLICATES))]
        finer, *others = (self.kernel.integrate(inputs, frames, scheme)[0][0] for scheme in schemes)
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(np.array(others) - finer, posinf=0, neginf=0).sum(axis=1)
        return _Check(theta.copy(), finer, float(np.sqrt(np.mean(errors**2))), missed)

    def refined(self, theta: np.ndarray) -> Self:
        last = self._checked
        is_known = last is not None and np.abs(theta - last.theta).max(initial=0) < _NEARBY
        if is_known or not self.is_adaptive:
            return self
        # Points that were chosen before get some room, since the measured error is itself noisy.
        result, allowed = self, self.budget * (1 if last is None else 1.5)
        check = self._check(theta)
        while check.mcse > allowed and result.scheme.most < MOST_POINTS:
            points = min(result.scheme.most * (4 if check.mcse > 2.5 * allowed else 2), MOST_POINTS)
            result = self._with_points(points)
            result.is_steep = points >= _STEEP_POINTS
            check = result._check(theta)
        is_inaccurate = check.mcse > _TOLERATED * self.budget
        if is_inaccurate != result.is_inaccurate:
            result = copy(result)
            result.is_inaccurate = is_inaccurate
        result._checked = result._measured = check
        return result

    def _check_at(self, theta: np.ndarray) -> _Check:
        check = self._measured
        if check is None or not np.array_equal(theta, check.theta):
            check = self._measured = self._check(theta)
        return check

    def mcse(self, theta: np.ndarray) -> float:
        return self._check_at(theta).mcse

    def reference(self, theta: np.ndarray) -> Reference:
        check, messages = self._check_at(theta), []
        if check.missed.sum() > self.budget:
            dim, labels = self.structure.cluster_labels
            messages.append(
                f"The integrand of {dim} {labels[check.missed.argmax()]} has modes too far apart "
                "for the points to cover, so the log marginal likelihood is uncertain by about "
                f"{check.missed.sum():.2g}. Check it with NUTS()."
            )
        if self.scheme.most >= MOST_POINTS and check.mcse > _TOLERATED * self.budget:
            messages.append(
                f"The clusters' integrands are far from normal: {self.scheme.most:,} points leave "
                f"a Monte Carlo error of {check.mcse:.2g} in the log marginal likelihood. Check it "
                "with NUTS()."
            )
        error = check.mcse / _FINER**0.5 + float(check.missed.sum())
        return Reference(check.finer, error, tuple(messages))

    @cached_property
    def _sparse(self) -> SparseFrames:
        return SparseFrames(self.structure)

    def search(self, inputs: np.ndarray) -> np.ndarray:
        if not self.kernel.is_wide:
            return super().search(inputs)
        return self._sparse.adapt(inputs, self.warm)

    def _with_points(self, points: int) -> Self:
        other = copy(self)
        other.scheme, other.known = self._scheme(points, np.random.default_rng(0)), None
        return other

    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        """For wide rows, as in a mixed logit, Laplace's Hessian guides the search."""
        if not (hessian and self.kernel.is_wide):
            return super().expand(theta, hessian)
        guide = self._sparse.laplace.expand(theta).hessian
        return replace(super().expand(theta, False), hessian=guide)

    def exact_hessian(self, theta: np.ndarray) -> np.ndarray | None:
        """A part of the points gives standard errors to about 0.2%."""
        fewest = _HESSIAN_POINTS if self.target < _ROUGH_TARGET else FEWEST_POINTS
        points = max(fewest, self.scheme.most // _FINER)
        fewer = self._with_points(points) if points < self.scheme.most else self
        return hessian_by_gradients(fewer, theta)

    def derive(self, inputs: np.ndarray, hessian: bool) -> tuple[Derivatives, bool]:
        """Louis's Hessian has Monte Carlo error, so it only guides the search."""
        frames = self.frames(inputs)
        found = self.kernel.differentiate(inputs, frames, self.scheme, hessian)
        assert found.cotangents is not None
        with np.errstate(invalid="ignore", over="ignore"):
            source = self._sparse if self.kernel.is_wide else self.kernel
            found.scores[...] += source.frames_vjp(inputs, frames, found.cotangents)
        return found, False

    def draw(self, inputs: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Each draw is one of a fresh set of points, picked by its weight.

        Those points are placed by the conditional mean and covariance, so a few hundred will do.
        """
        values, effects = [], []
        points = max(FEWEST_POINTS, self.scheme.most // 4)
        step = min(_DRAWS_PER_SCRAMBLE, max(1, _SHARES // (points * self.packs.count)))
        for part in np.split(inputs, range(step, len(inputs), step)):
            distinct = part[:1] if (part == part[0]).all() else part
            value, moments = self.kernel.integrate(
                distinct, self.frames(distinct), self.scheme, "moments"
            )
            scheme = self._scheme(points, rng)
            values.append(np.broadcast_to(value, (len(part), self.packs.count)))
            effects.append(self.pick_nodes(distinct, moments, scheme, len(part), rng)[1])
        return np.concatenate(values), np.concatenate(effects)


def explorer(structure: Structure) -> SobolIntegral:
    """An integral with few points, whose errors have no common direction to mislead a search."""
    return SobolIntegral(structure, target=_ROUGH_TARGET)
