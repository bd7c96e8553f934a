"""Marginal likelihoods by SciPy alone. Nothing here is shared with pgmm."""

import numpy as np
import pandas as pd
from scipy import integrate, optimize, special, stats

FAMILIES = [
    ("bernoulli", "logit"),
    ("bernoulli", "probit"),
    ("bernoulli", "cloglog"),
    ("binomial", "logit"),
    ("poisson", "log"),
    ("nb2", "log"),
]


def log_chances(link, eta):
    """The logs of the chances of success and of failure."""
    if link == "logit":
        return special.log_expit(eta), special.log_expit(-eta)
    if link == "probit":
        return special.log_ndtr(eta), special.log_ndtr(-eta)
    rate = np.exp(np.clip(eta, -700, 700))
    return np.log(-np.expm1(-rate)), -rate


def row_density(family, link, eta, y, trials=1, alpha=None):
    if family in ("bernoulli", "binomial"):
        yes, no = log_chances(link, eta)
        ways = (
            special.gammaln(trials + 1) - special.gammaln(y + 1) - special.gammaln(trials - y + 1)
        )
        return ways + y * yes + (trials - y) * no
    if family == "poisson" or alpha == np.inf:
        return y * eta - np.exp(np.minimum(eta, 700)) - special.gammaln(y + 1)
    odds = eta - np.log(alpha)
    ways = -special.betaln(alpha, y + 1) - np.log(alpha + y)
    return ways + y * special.log_expit(odds) + alpha * special.log_expit(-odds)


def log_integral(h, reach=60.0):
    """The log of the integral of exp(h), for an h with one mode."""
    grid = np.linspace(-reach, reach, 241)
    with np.errstate(all="ignore"):
        near = grid[np.nanargmax([h(z) for z in grid])]
        bounds = (near - reach / 120, near + reach / 120)
        options = {"xatol": 1e-12}
        mode = optimize.minimize_scalar(lambda z: -h(z), bounds=bounds, options=options).x
        top, total = h(mode), 0.0
        for side in (-1, 1):
            end = 1e-7
            while h(mode + side * end) > top - 45:
                end *= 2
            breaks = end * 2.0 ** -np.arange(1, 7)
            total += integrate.quad(
                lambda t, side=side: np.exp(h(mode + side * t) - top),
                0,
                end,
                points=breaks,
                epsabs=0,
                epsrel=1e-9,
                limit=200,
                full_output=True,
            )[0]
    return top + np.log(total)


def log_marginal(frame, family, link, eta, sd, alpha=None):
    """For a random intercept on the column ``g``, given each row's fixed predictor."""
    y = frame["y"].to_numpy()
    trials = y + frame["fail"].to_numpy() if family == "binomial" else np.ones(len(y))
    total = 0.0
    for rows in frame.groupby("g").indices.values():

        def h(z, rows=rows):
            density = row_density(family, link, eta[rows] + sd * z, y[rows], trials[rows], alpha)
            return density.sum() - z**2 / 2

        total += log_integral(h) + stats.norm.logpdf(0)
    return total


def simulate(rng, family, link, sizes, beta, sd, alpha=2.0):
    """A data set with one covariate, and its formula."""
    g = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=len(g))
    eta = beta[0] + beta[1] * x + sd * rng.normal(size=len(sizes))[g]
    frame = pd.DataFrame({"g": [f"c{i}" for i in g], "x": x})
    if family in ("bernoulli", "binomial"):
        trials = rng.integers(1, 20, len(g)) if family == "binomial" else 1
        frame["y"] = rng.binomial(trials, np.exp(log_chances(link, eta)[0]))
        frame["fail"] = trials - frame["y"]
    else:
        noise = rng.gamma(alpha, 1 / alpha, len(g)) if family == "nb2" else 1
        frame["y"] = rng.poisson(np.exp(np.minimum(eta, 12)) * noise)
    return frame, ("cbind(y, fail)" if family == "binomial" else "y") + " ~ x + (1 | g)"
