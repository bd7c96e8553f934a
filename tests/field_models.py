"""Models on simulated data whose effects are fields, smooths, or many to a cluster."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit


def lattice(rows=4, columns=5):
    cells = np.array([(i, j) for i in range(rows) for j in range(columns)])
    return (np.abs(cells[:, None] - cells).sum(-1) == 1).astype(int)


def _groups(rng, groups=20, rows=6, sd=0.7):
    g = np.repeat(np.arange(groups), rows)
    x = rng.normal(size=g.size)
    return g, x, 0.4 * x + rng.normal(0, sd, groups)[g]


def car():
    """A proper CAR field on counts."""
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        phi = pm.CAR("phi", np.zeros(20), lattice(), alpha=0.9, tau=pm.Gamma("tau", 2, 1))
        pm.Poisson(
            "y", pt.exp(pm.Normal("a") + phi), observed=rng.poisson(np.exp(rng.normal(1, 0.6, 20)))
        )
    return model


def bym2():
    """An ICAR field mixed with independent noise."""
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        share = pm.Beta("share", 1, 1)
        field = pt.sqrt(share) * pm.ICAR("phi", W=lattice()) + pt.sqrt(1 - share) * pm.Normal(
            "e", shape=20
        )
        eta = pm.Normal("a") + pm.HalfNormal("sd") * field
        pm.Poisson("y", pt.exp(eta), observed=rng.poisson(np.exp(rng.normal(1, 0.6, 20))))
    return model


def centred_teams():
    """Attack and defence, each less its mean: twelve effects in all."""
    rng = np.random.default_rng(0)
    one, other = np.array([(i, j) for i in range(6) for j in range(6) if i != j]).T
    truth = rng.normal(0, 0.3, (2, 6))
    with pm.Model() as model:
        att = pm.Normal("att", 0, pm.HalfNormal("sd_att"), shape=6)
        dfn = pm.Normal("dfn", 0, pm.HalfNormal("sd_dfn"), shape=6)
        eta = pm.Normal("a", 3) + (att - att.mean())[one] + (dfn - dfn.mean())[other]
        pm.Poisson(
            "y", pt.exp(eta), observed=rng.poisson(np.exp(3 + truth[0, one] + truth[1, other]))
        )
    return model


def latent_gp():
    """Counts on a latent Gaussian process at eleven points."""
    rng = np.random.default_rng(0)
    x = np.linspace(-5, 5, 11)
    with pm.Model() as model:
        cov = pm.HalfNormal("amp", 2) ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("ell", 10, 4))
        f = pm.gp.Latent(cov_func=cov).prior("f", X=x[:, None])
        pm.Poisson("y", pt.exp(f), observed=rng.poisson(np.exp(2 + np.sin(x / 2))))
    return model


def two_parameter_irt(seed=0, people=100, items=20):
    """2PL with hierarchical discriminations, whose log has a true sd of 0.5."""
    rng = np.random.default_rng(seed)
    slope, hard = np.exp(rng.normal(0, 0.5, (items, 1))), rng.normal(-1, 2, (items, 1))
    y = rng.binomial(1, expit(slope * (rng.normal(size=people) - hard)))
    with pm.Model() as model:
        ability = pm.Normal("ability", 0, pm.HalfNormal("sd_ability", 2), shape=people)
        a = pm.LogNormal("a", 0, pm.HalfNormal("sd_a", 2), shape=items)
        b = pm.Normal("b", pm.Normal("mean_b", 0, 5), pm.HalfNormal("sd_b", 3), shape=items)
        pm.Bernoulli("y", logit_p=a[:, None] * (ability - b[:, None]), observed=y)
    return model


def hsgp_with_groups():
    """A smooth of twelve basis functions beside a group intercept."""
    rng = np.random.default_rng(0)
    g, x, eta = _groups(rng)
    with pm.Model() as model:
        cov = pm.HalfNormal("amp") ** 2 * pm.gp.cov.ExpQuad(1, pm.InverseGamma("ell", 4, 4))
        f = pm.gp.HSGP(m=[12], c=1.5, cov_func=cov).prior("f", X=x[:, None])
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=20)
        pm.Normal("y", f + u[g], pm.HalfNormal("s"), observed=rng.normal(eta + np.sin(2 * x)))
    return model


def zero_sum():
    """One random intercept, as a ZeroSumNormal."""
    rng = np.random.default_rng(0)
    g, _, eta = _groups(rng)
    with pm.Model() as model:
        u = pm.ZeroSumNormal("u", pm.HalfNormal("sd"), shape=20)
        pm.Poisson("y", pt.exp(pm.Normal("a") + u[g]), observed=rng.poisson(np.exp(eta)))
    return model


def binary_slopes(size=6, groups=40, rows=25, seed=0):
    """A binary response with ``size`` correlated effects a cluster: an intercept and slopes."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), rows)
    x = np.column_stack([np.ones(g.size), rng.normal(size=(g.size, size - 1))])
    slopes = np.linspace(-0.5, 0.5, size) + rng.normal(0, 0.7, (groups, size))
    y = rng.binomial(1, expit((x * slopes[g]).sum(axis=1)))
    with pm.Model() as model:
        sd = pm.HalfNormal.dist(1, shape=size)
        chol, _, _ = pm.LKJCholeskyCov("L", n=size, eta=2, sd_dist=sd)
        u = pm.Normal("z", shape=(groups, size)) @ chol.T
        eta = x @ pm.Normal("beta", 0, 2, shape=size) + (x * u[g]).sum(axis=1)
        pm.Bernoulli("y", logit_p=eta, observed=y)
    return model
