"""Small models with a sparse precision or a basis, each with its dense covariance."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pgmm.precision import Covariance, Innovations, Penalties, Regressions, StructuredNormal

N = 12
SITE, GROUP = np.tile(np.arange(N), 4), np.arange(4 * N) // 6
X = np.cos(np.arange(4 * N) ** 2)
LAGS = np.abs(np.subtract.outer(np.arange(N), np.arange(N)))
CHAIN = np.diag((LAGS == 1).sum(axis=1)) - (LAGS == 1)
BASIS = np.exp(-0.5 * (np.linspace(0, 8, N)[:, None] - np.arange(9)) ** 2)
SERIES = np.arange(N) // 4
PARENTS = np.where(np.arange(N) % 4, np.arange(N) - 1, -1)[:, None]
SINGULAR = BASIS[:, :6] @ BASIS[:, :6].T
SAME_SITE = np.ix_(SITE, SITE)
AT = {"a": 0.2, "b": -0.3, "sd": 0.8, "other": 0.6, "sd_g": 0.5}


def autoregressions(corr):
    is_later = 1.0 * (PARENTS[:, 0] >= 0)
    return Regressions(corr, 1 - is_later * corr**2, [is_later[:, None]], [-2 * corr * is_later])


def series(sd, other):
    return StructuredNormal("u", Innovations(PARENTS, autoregressions), [other], sd=sd)[SITE]


def series_covariance(other):
    return (other**LAGS * (SERIES[:, None] == SERIES))[SAME_SITE]


def tensor(sd, other):
    penalties = Penalties([np.diag(np.arange(9.0)), np.diag(np.arange(9.0)[::-1])])
    return pt.dot(BASIS, StructuredNormal("u", penalties, [sd**-2, other**-2]))[SITE]


def slopes(precision):
    def term(sd, other):
        chol = pt.stack([pt.stack([sd, 0]), pt.stack([0.3 * sd, other])])
        u = StructuredNormal("u", precision(), chol=chol)[SITE]
        return u[:, 0] + X * u[:, 1]

    return term


def slopes_covariance(matrix, sd, other):
    loadings = np.column_stack([sd * (1 + 0.3 * X), other * X])
    return matrix[SAME_SITE] * (loadings @ loadings.T)


def narrow(sd, other):
    first, second = pm.Normal("u", 0, sd, shape=3), pm.Normal("v", 0, other, shape=6)
    return pt.dot(BASIS[SITE, :3], first) + X * pt.dot(BASIS[:, 3:], second)[SITE]


def walk(sd, other):
    return pm.GaussianRandomWalk("u", 0, sd, init_dist=pm.Normal.dist(0, other), shape=N)[SITE]


def lagged(sd, other):
    start = pm.Normal.dist(0, sd / pt.sqrt(1 - other**2))
    return pm.AR("u", other, sigma=sd, init_dist=start, ar_order=1, shape=N)[SITE]


def by_rows(root):
    return root @ root.T


# By name: the term, and its covariance among the rows, both from the two parameters.
TERMS = {
    "series": (series, lambda sd, other: sd**2 * series_covariance(other)),
    "map": (
        lambda sd, other: (
            StructuredNormal("u", Penalties(CHAIN, sum_to_zero=True))[SITE] * (sd + other * X)
        ),
        lambda sd, other: by_rows(sd + other * X[:, None]) * np.linalg.pinv(CHAIN)[SAME_SITE],
    ),
    "tensor": (
        tensor,
        lambda sd, other: by_rows(
            BASIS[SITE] / np.sqrt(np.arange(9) / sd**2 + np.arange(9)[::-1] / other**2)
        ),
    ),
    "sparse slopes": (
        slopes(lambda: Penalties(CHAIN + np.eye(N))),
        lambda sd, other: slopes_covariance(np.linalg.inv(CHAIN + np.eye(N)), sd, other),
    ),
    "kinship slopes": (
        slopes(lambda: Covariance(SINGULAR)),
        lambda sd, other: slopes_covariance(SINGULAR, sd, other),
    ),
    "narrow smooths": (
        narrow,
        lambda sd, other: (
            by_rows(sd * BASIS[SITE, :3]) + by_rows(other * X[:, None] * BASIS[SITE, 3:])
        ),
    ),
    "random walk": (walk, lambda sd, other: other**2 + sd**2 * np.minimum.outer(SITE, SITE)),
    "autoregression": (lagged, lambda sd, other: (sd**2 * other**LAGS / (1 - other**2))[SAME_SITE]),
}


def mean(a, b, **_):
    return a + b * X


def covariance(name, sd, other, sd_g, **_):
    return TERMS[name][1](sd, other) + sd_g**2 * (GROUP[:, None] == GROUP)


def response(name, family):
    rng = np.random.default_rng(1)
    eta = rng.multivariate_normal(mean(**AT), covariance(name, **AT), method="eigh")
    return rng.normal(eta, 0.7) if family == "gaussian" else rng.poisson(np.exp(eta))


def declared(name, family="gaussian", residual=None):
    """The term beside an intercept for each group."""
    with pm.Model() as model:
        term = TERMS[name][0](pm.HalfNormal("sd"), pm.Uniform("other", 0, 1))
        groups = pm.Normal("g", 0, pm.HalfNormal("sd_g"), shape=8)
        eta = pm.Normal("a") + pm.Normal("b") * X + term + groups[GROUP]
        if family == "gaussian":
            sigma = pm.HalfNormal("sigma") if residual is None else residual()
            pm.Normal("y", eta, sigma, observed=response(name, family))
        else:
            pm.Poisson("y", pt.exp(eta), observed=response(name, family))
    return model


def effects_of(model):
    return [name for name in ("u", "v", "g") if name in model.named_vars]
