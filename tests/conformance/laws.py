"""Each family's distribution given its linear predictor, by SciPy alone.

A law's keyword arguments are the family's own parameters, with the values to simulate from.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats
from scipy.special import expit

TRIALS = 6


class Law(NamedTuple):
    log_density: Callable  # of the responses
    draw: Callable  # from a generator


def plain(dist):
    log_density = dist.logpmf if hasattr(dist.dist, "pmf") else dist.logpdf
    return Law(log_density, lambda rng: dist.rvs(random_state=rng))


def above_zero(dist):
    def draw(rng):
        return dist.isf(dist.sf(0) * rng.random(dist.mean().shape))

    return Law(lambda y: plain(dist).log_density(y) - dist.logsf(0), draw)


def with_zeros(law, chance, is_hurdle):
    def log_density(y):
        other = np.log1p(-chance) + law.log_density(np.where(is_hurdle & (y == 0), 1, y))
        at_zero = np.log(chance) if is_hurdle else np.logaddexp(np.log(chance), other)
        return np.where(y == 0, at_zero, other)

    return Law(log_density, lambda rng: (y := law.draw(rng)) * (rng.random(y.shape) > chance))


def hurdle(law, beta_zero):
    return with_zeros(law, expit(beta_zero[0]), is_hurdle=True)


def ordinal(eta, cutpoints=(-0.5, 0.5, 1.5)):
    cuts = np.array([-np.inf, *cutpoints, np.inf])
    return Law(
        lambda y: np.log(expit(cuts[y + 1] - eta) - expit(cuts[y] - eta)),
        lambda rng: np.digitize(rng.logistic(eta), cutpoints),
    )


def ordered_beta(eta, cutpoints=(-1.5, 2.5), phi=6):
    none, whole = expit(cutpoints[0] - eta), expit(eta - cutpoints[1])
    inner = beta(eta, phi)

    def log_density(y):
        between = np.log1p(-none - whole) + inner.logpdf(y.clip(1e-9, 1 - 1e-9))
        return np.where(y == 0, np.log(none), np.where(y == 1, np.log(whole), between))

    def draw(rng):
        u = rng.random(eta.shape)
        return np.where(u < none, 0, np.where(u > 1 - whole, 1, inner.rvs(random_state=rng)))

    return Law(log_density, draw)


def tweedie(eta, phi=1.2, power=1.5):
    """A Poisson number of gamma amounts."""
    rate, shape = np.exp(eta * (2 - power)) / phi / (2 - power), (2 - power) / (power - 1)
    scale = phi * (power - 1) * np.exp(eta * (power - 1))

    def log_density(y):
        counts = np.arange(1, 50).reshape(-1, *[1] * eta.ndim)
        amounts = stats.gamma.logpdf(np.where(y, y, 1), counts * shape, scale=scale)
        return np.where(
            y, special.logsumexp(stats.poisson.logpmf(counts, rate) + amounts, 0), -rate
        )

    return Law(log_density, lambda rng: rng.gamma(rng.poisson(rate) * shape, scale))


def poisson(eta):
    return stats.poisson(np.exp(eta))


def nb2(eta, alpha):
    return stats.nbinom(alpha, expit(np.log(alpha) - eta))


def gamma(eta, alpha):
    return stats.gamma(alpha, scale=np.exp(eta) / alpha)


def beta(eta, phi):
    return stats.beta(expit(eta) * phi, expit(-eta) * phi)


LAWS = {
    "bernoulli": lambda eta: plain(stats.bernoulli(expit(eta))),
    "binomial": lambda eta: plain(stats.binom(TRIALS, expit(eta))),
    "betabinomial": lambda eta, phi=3: plain(stats.betabinom(TRIALS, *beta(eta, phi).args)),
    "poisson": lambda eta: plain(poisson(eta)),
    "nb1": lambda eta, alpha=1.5: plain(stats.nbinom(np.exp(eta) / alpha, 1 / (1 + alpha))),
    "nb2": lambda eta, alpha=2: plain(nb2(eta, alpha)),
    "zip": lambda eta, psi=0.7: with_zeros(plain(poisson(eta)), 1 - psi, is_hurdle=False),
    "truncated_poisson": lambda eta: above_zero(poisson(eta)),
    "truncated_nb2": lambda eta, alpha=2: above_zero(nb2(eta, alpha)),
    "hurdle_poisson": lambda eta, beta_zero=(-1,): hurdle(above_zero(poisson(eta)), beta_zero),
    "hurdle_nb2": lambda eta, alpha=2, beta_zero=(-1,): hurdle(
        above_zero(nb2(eta, alpha)), beta_zero
    ),
    "hurdle_gamma": lambda eta, alpha=3, beta_zero=(-1,): hurdle(
        plain(gamma(eta, alpha)), beta_zero
    ),
    "gaussian": lambda eta, sigma=0.6: plain(stats.norm(eta, sigma)),
    "student": lambda eta, sigma=0.6, nu=4: plain(stats.t(nu, eta, sigma)),
    "gamma": lambda eta, alpha=3: plain(gamma(eta, alpha)),
    "lognormal": lambda eta, sigma=0.6: plain(stats.lognorm(sigma, scale=np.exp(eta))),
    "weibull": lambda eta, alpha=1.5: plain(stats.weibull_min(alpha, scale=np.exp(eta))),
    "beta": lambda eta, phi=6: plain(beta(eta, phi)),
    "tweedie": tweedie,
    "ordered_beta": ordered_beta,
    "ordinal": ordinal,
    "categorical": lambda eta: Law(None, ordinal(eta, (0, 1.5)).draw),  # which has two predictors
}
