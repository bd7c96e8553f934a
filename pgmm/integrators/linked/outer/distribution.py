"""The effects' conditional distribution under the collapsed method: its moments, and draws.

The outer effects are draws from a ``proposal``, corrected by importance weights. Without one they
are Laplace's Gaussian, moved by the leading term of the skew. Given them, the inner ones are exact.
"""

from __future__ import annotations

import numpy as np

from pgmm.integrators.conditional import ConditionalDistribution, Covariance, Deferred
from pgmm.integrators.linked.factors.elimination import JointGaussian
from pgmm.integrators.linked.outer.density import OuterDensity
from pgmm.integrators.linked.outer.importance import Draws, Proposal, Weights, fixed_noise
from pgmm.integrators.linked.outer.modes import skew
from pgmm.integrators.linked.outer.newton import Mode
from pgmm.kernel.rows.offsets import Placed

_STORED = 1 << 22  # draws times effects, from which the moments are found
_FEWEST_PAIRS = 8
_BURN_IN, _THINNING = 16, 2  # of the Metropolis chain, which forgets its state at each move
_BATCH = 1 << 18  # offsets times draws at once
_FILLED = 10  # a whole product is quicker than picking out one in so many of its entries


def _moments(density: OuterDensity, placed: Placed) -> np.ndarray:
    """Frames that hold each inner cluster's mean and the factor of its covariance."""
    kernel = density.layout.kernel
    assert placed.frames is not None and placed.scheme is not None
    given = kernel.given(placed.offsets)
    return kernel.integrate(placed.inputs, placed.frames, placed.scheme, "moments", **given)[1]


def _inner_moments(density: OuterDensity, placed: Placed) -> tuple[np.ndarray, np.ndarray]:
    """Means (batch, cluster, slot) and covariance factors (batch, cluster, slot, slot)."""
    count, batch = density.layout.pattern.inner.count, len(placed.offsets)
    if not count:
        return np.zeros((batch, 0, 0)), np.zeros((batch, 0, 0, 0))
    means, scales = density.layout.kernel.unpack(_moments(density, placed))
    return means[:, :count], scales[:, :count]


def _joined(density: OuterDensity, inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
    """(batch, effect) from (batch, cluster, slot) and (batch, outer effect)."""
    pattern = density.layout.pattern
    effects, own = np.empty((len(outer), len(pattern.place))), pattern.place < 0
    effects[:, own] = inner[:, pattern.inner.of[own], pattern.inner.slot[own]]
    effects[:, pattern.outer] = outer
    return effects


def _gaussian(density: OuterDensity, mode: Mode) -> JointGaussian:
    """The inner effects with their covariance at the mode, and means linear in the outer ones."""
    point, pattern, kernel = mode.point, density.layout.pattern, density.layout.kernel
    (means,), (scales,) = _inner_moments(density, point.placed)
    links, placed, count = point.curvature.links, point.placed, pattern.inner.count
    if (scheme := placed.scheme) is not None:
        assert placed.frames is not None and placed.shares is not None
        centres, widths = (x[0, :count] for x in kernel.unpack(placed.frames))
        first, nodes = scheme.arguments["spans"][kernel.packs.pack_of[:count]].T
        at = first[:, None] + np.minimum(np.arange(scheme.most), nodes[:, None] - 1)
        points = centres[:, None] + scheme.arguments["rules"][at, :-2] @ widths.mT
        roots = np.sqrt(kernel.packs.collect(placed.shares)[0, :count, :, None])
        standard = roots * ((points - means[:, None]) @ np.linalg.inv(scales).mT)
        # A mean's derivative in an outer effect is its covariance with the slope in that effect.
        links = -np.einsum("lk,lki->li", links[:, : scheme.most], standard[pattern.link_cluster])
    return JointGaussian(pattern, scales.mT, links, mode.factor)


def conditional_distribution(
    density: OuterDensity, mode: Mode, pairs: int, proposal: Proposal | None
) -> ConditionalDistribution:
    """The moments. Those of `_gaussian` are known, so the draws need only measure the rest."""
    pattern = density.layout.pattern
    size, of, slot = len(pattern.place), pattern.inner.of, pattern.inner.slot
    noise = fixed_noise(pattern.size, max(_FEWEST_PAIRS, min(pairs, _STORED // (2 * size))))
    draws = Draws(density, mode, noise, proposal or Proposal(skew(density, mode)))
    logs, parts, covariances = [], [], []
    for run in draws.runs():
        means, scales = _inner_moments(density, run.placed)
        logs.append(run.log_weights if proposal else np.zeros(run.log_weights.shape))
        parts.append(_joined(density, means, run.effects))
        covariances.append(scales @ scales.mT)
    shares = Weights(np.vstack(logs)).ratios / noise.shape[1]
    block = np.empty(size, int)
    block[pattern.outer], block[of >= 0] = pattern.block, density.layout.parent[of[of >= 0]]
    points = np.where(shares[:, block] > 0, np.vstack(parts), 0)
    mean = np.einsum("de,de->e", shares[:, block], points)

    def measured() -> Covariance:
        gaussian, gaps = _gaussian(density, mode), np.sqrt(shares[:, block]) * (points - mean)
        linear = gaussian.inner_means(mode.factor.correlate(noise)).T / np.sqrt(noise.shape[1])
        inner_shares = shares[:, density.layout.parent[: pattern.inner.count]]
        within = np.einsum("dc,dcij->cij", inner_shares, np.nan_to_num(np.concatenate(covariances)))
        within -= gaussian.roots.mT @ gaussian.roots

        def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            rest = _column_products(gaps, a, b) - _column_products(linear, a, b)
            result = gaussian.covariance(a, b) + rest * (block[a] == block[b])
            same = (of[a] == of[b]) & (of[a] >= 0)
            result[same] += within[of[a[same]], slot[a[same]], slot[b[same]]]
            return result

        return covariance

    return ConditionalDistribution(mean, Deferred(measured))


def _column_products(x: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The entries ``a, b`` of ``x' x``."""
    (left, i), (right, j) = np.unique(a, return_inverse=True), np.unique(b, return_inverse=True)
    if len(left) * len(right) <= _FILLED * len(a):
        return (x[:, left].T @ x[:, right])[i, j]
    runs = np.array_split(x, min(len(x), 1 + len(x) * len(a) // _BATCH))
    return sum((np.einsum("di,di->i", run[:, a], run[:, b]) for run in runs), np.zeros(len(a)))


def draw_effects(
    density: OuterDensity,
    mode: Mode,
    count: int,
    proposal: Proposal | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """(draw, effect). With weights, the outer effects are an independence Metropolis chain."""
    pattern = density.layout.pattern
    if proposal is None:
        steps = mode.factor.correlate(rng.standard_normal((pattern.size, count)))
        return with_inner(density, mode, mode.point.effects + skew(density, mode) + steps.T, rng)
    draws = Draws(
        density, mode, rng.standard_normal((pattern.size, _BURN_IN + _THINNING * count)), proposal
    )
    logs = draws.weights().logs
    states, height = np.zeros(logs.shape, int), np.full(pattern.blocks, -np.inf)
    for i, bid in enumerate(logs + rng.standard_exponential(logs.shape)):
        moves = bid > height
        states[i], height = np.where(moves, i, states[i - 1]), np.where(moves, logs[i], height)
    return with_inner(density, mode, draws.chosen(states[_BURN_IN::_THINNING]), rng)


def with_inner(
    density: OuterDensity, mode: Mode, outer: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """All effects (draw, effect), with the inner ones drawn given each row of ``outer`` ones."""
    kernel, point, parts = density.layout.kernel, mode.point, []
    if density.scheme is None:
        return outer
    length = max(1, _BATCH // kernel.size)
    for run in np.split(outer, range(length, len(outer), length)):
        placed, _ = density.place(point.map, run, point.placed.frames)
        given = kernel.given(placed.offsets)
        parts.append(
            _joined(
                density, kernel.draw(placed.inputs, _moments(density, placed), rng, **given), run
            )
        )
    return np.vstack(parts)
