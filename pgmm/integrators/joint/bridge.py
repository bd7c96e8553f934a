"""Bridge sampling: the integral of a density, from Markov chain draws of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special
from scipy.optimize import elementwise

from pgmm.integrators.joint.diagnostics import effective_size

if TYPE_CHECKING:
    from pgmm.integrators.joint.nuts import Chains, Sample

CHUNK = 2**20  # numbers in one batch of points
MIN_OVERLAP = 10
LogDensity = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Bridge:
    """Log integrals and their Monte Carlo errors, of shape (problem,).

    ``overlap`` is about how many draws could have come from either density. Below `MIN_OVERLAP`
    the error cannot be measured, and ``mcse`` is a cautious figure.
    """

    log_integral: np.ndarray
    mcse: np.ndarray
    overlap: np.ndarray


@dataclass(frozen=True)
class Evidence:
    """A log evidence with its Monte Carlo error, and anything that speaks against it."""

    value: float
    mcse: float
    messages: tuple[str, ...]


def bridge(draws: np.ndarray, log_density: LogDensity, *, random_seed: Any = None) -> Bridge:
    """``log integral exp(log_density)`` for independent problems, by the optimal bridge.

    Parameters
    ----------
    draws : ndarray of shape (problem, chain, draw, dim)
        From each normalised density, on an unbounded scale. The first half of each chain fits a
        proposal and the second bridges to it, since using a draw for both biases the result.
    log_density
        Maps points of shape (problem, n, dim), for any ``n``, to (problem, n).

    References
    ----------
    Meng and Wong (1996), Statistica Sinica 6, 831-860.
    """
    if draws.ndim != 4 or draws.shape[2] < 16 or not np.isfinite(draws).all():
        raise ValueError(
            "Bridge sampling needs finite draws of shape (problem, chain, draw, dim), at least 16 "
            f"a chain. These have the shape {draws.shape}."
        )
    # A stream of its own, in case the same seed made the draws.
    rng = np.random.default_rng(random_seed).spawn(1)[0]
    problems, chains, length, dim = draws.shape
    proposal = _Proposal.fit(draws[:, :, : length // 2])
    batch = max(1, CHUNK // (problems * dim))

    def log_ratio(x: np.ndarray) -> np.ndarray:
        values = log_density(x)
        # A density gives NaN where it overflows, far out in the proposal's tails.
        return np.where(np.isnan(values), -np.inf, values) - proposal.logpdf(x)

    rest = draws[:, :, length // 2 :]
    starts = range(0, rest.shape[2], batch)
    own = np.hstack([log_ratio(rest[:, c, i : i + batch]) for c in range(chains) for i in starts])
    if not np.isfinite(own).all():
        raise ValueError("The log density is not finite at some of its own draws.")
    sizes = np.diff([*range(0, chains * length, batch), chains * length])
    other = np.hstack([log_ratio(proposal.draw(size, rng)) for size in sizes])
    step = max(1, CHUNK // (chains * length))
    parts = [
        _solve(own[i : i + step], other[i : i + step], chains) for i in range(0, problems, step)
    ]
    return Bridge(*np.hstack(parts))


def log_evidence(sample: "Sample | Chains", *, random_seed: Any = None) -> Evidence:
    """log p(y), or log p(y | fixed), from NUTS's draws. The priors must be proper."""
    frame = sample.frame
    # Along the sampler's axes, collinear coefficients need no finding among thousands of effects.
    z = sample.flat - frame.mean
    z /= frame.sd
    z[..., frame.block] = z[..., frame.block] @ np.linalg.inv(frame.rotation)
    log_jacobian = np.log(frame.sd).sum() + np.linalg.slogdet(frame.rotation).logabsdet
    found = bridge(
        z[None], lambda z: sample.density.logp(frame.mean + frame.step(z)), random_seed=random_seed
    )
    messages = sample.messages
    if found.overlap[0] < MIN_OVERLAP:
        messages += (
            f"Bridge sampling's proposal barely overlaps the posterior in {z.shape[-1]:,} "
            "dimensions, so the log evidence cannot be trusted. Raise draws, or use AGHQ().",
        )
    return Evidence(float(found.log_integral[0] + log_jacobian), float(found.mcse[0]), messages)


def _solve(own: np.ndarray, other: np.ndarray, chains: int) -> np.ndarray:
    """`Bridge`'s fields from log ratios of shape (problem, n) at each density's draws."""
    odds = np.log(own.shape[1] / other.shape[1])

    def log_doubts(guess: np.ndarray, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each draw's log probability of having come from the density that it did not."""
        shift = guess[:, None] - odds
        return special.log_expit(shift - own[rows]), special.log_expit(other[rows] - shift)

    def imbalance(guess: np.ndarray, rows: np.ndarray) -> np.ndarray:
        mine, theirs = (special.logsumexp(d, axis=1) for d in log_doubts(guess, rows))
        return mine - theirs

    # Meng and Wong's iteration crawls when the overlap is poor, so its fixed point is bracketed.
    rows = np.arange(len(own))
    lower = np.minimum(own.min(axis=1), other.max(axis=1)) - 50
    upper = np.maximum(own.max(axis=1), other.max(axis=1)) + 50
    root = elementwise.find_root(
        imbalance, (lower, upper), args=(rows,), tolerances={"xatol": 1e-9}
    )
    logs = log_doubts(root.x, rows)
    mine, theirs = (special.softmax(d, axis=1) * d.shape[1] for d in logs)  # of mean one
    worth = effective_size(mine.reshape(len(own), chains, -1))
    variance = mine.var(axis=1) / worth + theirs.var(axis=1) / theirs.shape[1]
    overlap = np.exp(special.logsumexp(logs[0], axis=1))
    # That variance cannot exceed about two, however far apart the densities are. The truth then
    # lies between the two sets of ratios, and the width of that gap limits the error.
    gap = np.maximum(abs(np.median(own, axis=1) - other.max(axis=1)), 1)
    cautious = np.maximum(variance, 1 / np.maximum(overlap, gap**-2))
    return np.array([root.x, np.sqrt(np.where(overlap < MIN_OVERLAP, cautious, variance)), overlap])


@dataclass(frozen=True)
class _Proposal:
    """A normal of diagonal-plus-low-rank covariance, skewed in each coordinate.

    Arrays have the shape (problem, 1, dim), but ``axes`` (problem, rank, dim) and ``stretch``
    (problem, 1, rank).
    """

    centre: np.ndarray
    scale: np.ndarray
    skew: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    axes: np.ndarray
    stretch: np.ndarray

    @classmethod
    def fit(cls, draws: np.ndarray) -> "_Proposal":
        problems, chains, length, dim = draws.shape
        y = np.array(draws, dtype=float, order="C").reshape(problems, -1, dim)
        centre, scale = _standardise(y)
        skew = np.zeros_like(centre)
        step = max(1, CHUNK // y[0].size)
        for i in range(0, problems, step):
            for j in range(0, dim, 256):
                part = np.s_[i : i + step, :, j : j + 256]
                skew[part] = _symmetrising_skew(y[part])
                y[part] = _bend(y[part], skew[part])
        mean, sd = _standardise(y)
        axes, variances = _principal_axes(y)
        # Eigenvalues in the Marchenko-Pastur range are what independent coordinates would give.
        # Draws are worth fewer for variances than for means, above all when they are antithetic.
        squares = y[..., :: 1 + dim // 32].mT.reshape(problems, -1, chains, length) ** 2
        noise = np.sqrt(2 * dim / np.median(effective_size(squares), axis=1, keepdims=True))
        is_real = abs(np.sqrt(variances.clip(0)) - 1) > noise
        rest = (dim - (variances * is_real).sum(axis=1)) / np.maximum(dim - is_real.sum(axis=1), 1)
        rest = np.where(is_real.sum(axis=1) < dim, rest, 1)[:, None].clip(1e-12)
        stretch = np.sqrt(np.where(is_real, variances.clip(1e-14) / rest, 1))
        used = is_real.any(axis=0)
        sd = sd * np.sqrt(rest)[:, None]
        return cls(centre, scale, skew, mean, sd, axes[:, used], stretch[:, None, used])

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        z = rng.standard_normal((len(self.mean), size, self.mean.shape[2]))
        y = self.mean + self.sd * self._stretched(z, self.stretch)
        return self.centre + self.scale * _bend(y, -self.skew)

    def logpdf(self, x: np.ndarray) -> np.ndarray:
        x = (x - self.centre) / self.scale
        z = self._stretched((_bend(x, self.skew) - self.mean) / self.sd, 1 / self.stretch)
        slope = np.cosh(self.skew) - np.sinh(self.skew) * x / np.sqrt(1 + x**2)
        terms = np.log(slope / (self.scale * self.sd * np.sqrt(2 * np.pi))) - z**2 / 2
        return terms.sum(axis=2) - np.log(self.stretch).sum(axis=2)

    def _stretched(self, z: np.ndarray, factors: np.ndarray) -> np.ndarray:
        return z + (z @ self.axes.mT * (factors - 1)) @ self.axes


def _bend(x: np.ndarray, skew: np.ndarray) -> np.ndarray:
    """``sinh(arcsinh(x) - skew)``, which ``-skew`` undoes."""
    return x * np.cosh(skew) - np.sqrt(1 + x**2) * np.sinh(skew)


def _symmetrising_skew(x: np.ndarray) -> np.ndarray:
    skew = np.zeros_like(x[:, :1])
    for _ in range(4):
        y = _bend(x, skew)
        _standardise(y)
        # Near a normal, a unit of skew takes away about two of skewness.
        skew += (y * y * y).mean(axis=1, keepdims=True).clip(-1, 1) / 2
    return skew.clip(-1, 1)


def _standardise(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give (problem, n, dim) points mean 0 and sd 1 in place, and return the old ones."""
    mean = x.mean(axis=1, keepdims=True)
    x -= mean
    sd = np.sqrt(np.einsum("pnd,pnd->pd", x, x) / x.shape[1])[:, None]
    if not (sd > 0).all():
        raise ValueError("Some draws never move, so no proposal can be fitted to them.")
    x /= sd
    return mean, sd


def _principal_axes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvectors, as rows, and eigenvalues of ``y``'s covariance, by the smaller Gram matrix."""
    n, dim = y.shape[1:]
    if dim <= n:
        variances, vectors = np.linalg.eigh(y.mT @ y / n)
        return vectors.mT, variances
    variances, vectors = np.linalg.eigh(y @ y.mT / n)
    top = np.s_[..., -(n // 20 + 1) :]  # Fewer draws than dimensions show only the largest.
    return (vectors[top] / np.sqrt(n * variances[top])[:, None]).mT @ y, variances[top]
