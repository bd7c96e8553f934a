"""The null distribution of a test of a variance, with few clusters.

In a balanced linear design, both the score and the likelihood ratio are functions of the share of
the squares that lies between the clusters, and that share has a beta distribution. Any other design
is referred to the balanced one whose working model has the same traces (Zhang and Lin, 2003).
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy  # whose submodules load on first use
from scipy.special import betaincc, chdtrc, gammaln

from pgmm.inference.errors.traces import Traces
from pgmm.inference.errors.working import Working
from pgmm.structure.terms.blocks import Block

_MOST_WITHIN = 1e7  # stands for a variance within clusters that is known
_LEAST_BETWEEN = 0.5  # degrees of freedom, with fewer of which nothing can be shown
_ROUNDING = 1e-10  # what is left of a direction that was the tested one


@dataclass(frozen=True)
class Balanced:
    """Effective counts: of ``clusters``, their ``coefficients``, and the df ``within`` them."""

    clusters: float
    coefficients: float
    within: float

    @classmethod
    def like(cls, working: Working, effect: int) -> Balanced:
        """For the variance of the ``effect`` at this place, and of its like in other clusters."""
        tested, rest, covariances, is_beside = _split(working, effect)
        directions = [np.hstack(pair) for pair in zip(tested, rest, strict=True)]
        found = Traces(replace(working, covariances=covariances, directions=directions))
        traces, shares = found.terms.traces[0], np.einsum("aii->a", found.terms.first[0])
        # A slope counts for what the other effects of its own cluster leave of it.
        own = _residual(traces, 1 + np.flatnonzero(is_beside))
        left = _residual(traces, np.arange(1, len(traces)))
        total, squares = own[: found.sums.shape[1]] @ found.sums[0], own @ traces @ own
        clusters, kept = total**2 / squares, left @ traces @ left / squares
        within = clusters * kept / max(1 - kept, clusters / _MOST_WITHIN)
        return cls(float(clusters), float(clusters * (own @ shares) / total), float(within))

    def score_tail(self, score: float) -> float:
        m, n = self.clusters, self.within
        return self._tail((m + score * np.sqrt(2 * m * n / (m + n))) / (m + n))

    def ratio_tail(self, ratio: float, covariances: int) -> float:
        """Each covariance that vanishes with the variance adds a chi-squared, and takes one df."""
        if not covariances:
            return self._tail(self._share(ratio))
        rest, half = replace(self, coefficients=self.coefficients + covariances), covariances / 2

        def weighted(root: float) -> float:
            density = (
                2 * root ** (covariances - 1) * np.exp(-(root**2) / 2 - gammaln(half)) / 2**half
            )
            return density * rest.ratio_tail(ratio - root**2, 0)

        below = scipy.integrate.quad(weighted, 0, np.sqrt(ratio), epsabs=0, epsrel=1e-5)[0]
        return float(min(chdtrc(covariances, ratio) + below, 1))

    def _tail(self, share: float) -> float:
        if (between := self.clusters - self.coefficients) < _LEAST_BETWEEN:
            return 1.0
        return float(betaincc(between / 2, self.within / 2, np.clip(share, 0, 1)))

    def _share(self, ratio: float) -> float:
        """That which gives this likelihood ratio."""
        m, n = self.clusters, self.within

        def miss(log_f: float) -> float:
            return (m + n) * np.log1p(m * np.expm1(log_f) / (m + n)) - m * log_f - ratio

        log_f = scipy.optimize.brentq(miss, 0, 600) if miss(600) > 0 else 600
        return 1 / (1 + n / m * np.exp(-log_f))


def _split(
    working: Working, effect: int
) -> tuple[list[np.ndarray], list[np.ndarray], list[np.ndarray], np.ndarray]:
    """By grouping: the tested direction, the other ones, and the covariance without the effect.

    Also says which of the others belong to the effect's own grouping.
    """
    tested = [np.zeros((1, 1, x.width, x.width)) for x in working.groupings]
    rest, covariances = list(working.directions), list(working.covariances)
    is_beside = np.zeros(rest[0].shape[1], bool)
    for i, x in enumerate(working.groupings):
        places = x.block.effects if x.block else x.effects[:, None]
        if effect in places:
            column, row = _covariate(x.block, np.argwhere(places == effect)[0, 1])
            tested[i][0, 0] = np.outer(column, column)
            left = rest[i] - (rest[i] @ row @ row)[..., None, None] * tested[i]
            sizes = np.abs(rest[i]).max(axis=(2, 3), keepdims=True)
            rest[i] = np.where(np.abs(left) > _ROUNDING * sizes, left, 0)
            without = np.eye(x.width) - np.outer(column, row)
            covariances[i] = without @ covariances[i] @ without.T
            is_beside = rest[i][0].any(axis=(1, 2))
    return tested, rest, covariances, is_beside


def _covariate(block: Block | None, j: int) -> tuple[np.ndarray, np.ndarray]:
    """A level's ``j``-th effect among its whitened ones: as a column, and as the row to read it."""
    whitening = block.whitening if block else np.eye(1)
    return whitening[:, j], np.linalg.inv(whitening)[j]


def _residual(traces: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The first direction less its regression on the ``others``."""
    found = np.eye(len(traces))[0]
    found[others] = -np.linalg.lstsq(traces[np.ix_(others, others)], traces[others, 0], 1e-12)[0]
    return found
