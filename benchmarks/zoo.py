"""Ordinary hierarchical models on simulated data, written as a PyMC user would write them."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit


def _effect(name, n, scale=1.0):
    return pm.HalfNormal(f"sd_{name}", scale) * pm.Normal(f"z_{name}", 0, 1, shape=n)


def _correlated(name, n, k, scale=1.0):
    chol, _, _ = pm.LKJCholeskyCov(
        f"chol_{name}", n=k, eta=2, sd_dist=pm.HalfNormal.dist(scale, shape=k)
    )
    return pm.Normal(f"z_{name}", 0, 1, shape=(n, k)) @ chol.T


def eight_schools(seed=0):
    y, se = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    with pm.Model() as m:
        theta = pm.Deterministic(
            "theta", pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
        )
        pm.Normal("y", theta, se, observed=y)
    return m


def radon_lkj(seed=0):
    r = np.random.default_rng(seed)
    g, x = r.choice(85, 919, p=r.dirichlet(np.full(85, 1.5))), r.binomial(1, 0.2, 919)
    y = (
        1.5
        + r.normal(0, 0.35, 85)[g]
        + (-0.65 + r.normal(0, 0.3, 85)[g]) * x
        + r.normal(0, 0.72, 919)
    )
    with pm.Model() as m:
        b, u = pm.Normal("b", 0, 5, shape=2), _correlated("county", 85, 2)
        pm.Normal(
            "y", b[0] + u[g, 0] + (b[1] + u[g, 1]) * x, pm.Exponential("sigma", 1), observed=y
        )
    return m


def _wide(seed, p):
    r = np.random.default_rng(seed)
    g, X = r.integers(50, size=1500), r.normal(size=(1500, p))
    y = r.binomial(1, expit(X @ r.normal(0, p**-0.5, p) + r.normal(0, 0.8, 50)[g]))
    with pm.Model() as m:
        eta = pm.Normal("a", 0, 2) + X @ pm.Normal("beta", 0, 1, shape=p) + _effect("g", 50)[g]
        pm.Bernoulli("y", logit_p=eta, observed=y)
    return m


def glmm_30(seed=0):
    return _wide(seed, 30)


def glmm_100(seed=0):
    return _wide(seed, 100)


def glmm_200(seed=0):
    return _wide(seed, 200)


def nested_3(seed=0):
    """Binary pupils in 120 classes in 40 schools in 10 districts."""
    r = np.random.default_rng(seed)
    c, x = np.repeat(np.arange(120), 8), r.normal(size=960)
    s, d = c // 3, c // 12
    y = r.binomial(
        1,
        expit(
            0.5 * x + r.normal(0, 0.6, 120)[c] + r.normal(0, 0.5, 40)[s] + r.normal(0, 0.5, 10)[d]
        ),
    )
    with pm.Model() as m:
        u = _effect("class", 120)[c] + _effect("school", 40)[s] + _effect("district", 10)[d]
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 2) + pm.Normal("b", 0, 1) * x + u, observed=y)
    return m


def _crossed(seed, binary):
    r = np.random.default_rng(seed)
    s, i = np.repeat(np.arange(40), 24), np.tile(np.arange(24), 40)
    x = (s + i) % 2 - 0.5
    eta = (
        0.4
        + r.normal(0, 0.7, 40)[s]
        + r.normal(0, 0.5, 24)[i]
        + (0.5 + r.normal(0, 0.4, 40)[s] + r.normal(0, 0.3, 24)[i]) * x
    )
    with pm.Model() as m:
        b, u, w = (
            pm.Normal("b", 0, 2, shape=2),
            _correlated("subj", 40, 2),
            _correlated("item", 24, 2),
        )
        mu = b[0] + u[s, 0] + w[i, 0] + (b[1] + u[s, 1] + w[i, 1]) * x
        if binary:
            pm.Bernoulli("y", logit_p=mu, observed=r.binomial(1, expit(eta)))
        else:
            pm.Normal("y", mu, pm.HalfNormal("sigma", 2), observed=r.normal(eta, 1))
    return m


def crossed_gaussian(seed=0):
    return _crossed(seed, False)


def crossed_binary(seed=0):
    return _crossed(seed, True)


def mrp(seed=0):
    r = np.random.default_rng(seed)
    sizes = {"age": 6, "edu": 5, "eth": 4, "income": 5, "region": 9}
    idx, male = {k: r.integers(n, size=1000) for k, n in sizes.items()}, r.binomial(1, 0.5, 1000)
    y = r.binomial(
        1, expit(0.3 * male + sum(r.normal(0, 0.4, n)[idx[k]] for k, n in sizes.items()))
    )
    with pm.Model() as m:
        eta = pm.Normal("a", 0, 1.5) + pm.Normal("b", 0, 1) * male
        pm.Bernoulli(
            "y", logit_p=eta + sum(_effect(k, n)[idx[k]] for k, n in sizes.items()), observed=y
        )
    return m


def ordinal_raters(seed=0):
    r = np.random.default_rng(seed)
    s, j, x = np.repeat(np.arange(60), 8), np.tile(np.arange(8), 60), r.normal(size=480)
    y = np.digitize(
        0.5 * x + r.normal(0, 1.2, 60)[s] + r.normal(0, 0.5, 8)[j] + r.logistic(size=480),
        [-1.5, 0, 1.5],
    )
    with pm.Model() as m:
        cut = pm.Normal("cut", [-1, 0, 1], 2, transform=pm.distributions.transforms.ordered)
        eta = pm.Normal("b", 0, 1) * x + _effect("essay", 60, 2)[s] + _effect("rater", 8)[j]
        pm.OrderedLogistic("y", eta, cut, observed=y, compute_p=False)
    return m


def student_effects(seed=0):
    r = np.random.default_rng(seed)
    g, x = np.repeat(np.arange(60), 6), r.normal(size=360)
    y = r.poisson(np.exp(0.7 + 0.3 * x + 0.5 * r.standard_t(4, 60)[g]))
    with pm.Model() as m:
        u = pm.HalfNormal("sd", 1) * pm.StudentT("z", nu=pm.Gamma("nu", 2, 0.1), shape=60)
        pm.Poisson("y", pt.exp(pm.Normal("a", 0, 2) + pm.Normal("b", 0, 1) * x + u[g]), observed=y)
    return m


def pk_oral(seed=0):
    """One compartment with first-order absorption; ka, clearance and volume vary by subject."""
    r = np.random.default_rng(seed)
    g, t = np.repeat(np.arange(24), 9), np.tile([0.25, 0.5, 1, 2, 4, 6, 9, 12, 24], 24)

    def curve(p, exp):
        ka, cl, v = exp(p[g, 0]), exp(p[g, 1]), exp(p[g, 2])
        return 320 * ka / (v * (ka - cl / v)) * (exp(-cl / v * t) - exp(-ka * t))

    y = r.normal(
        curve(np.log([1.5, 2.8, 32]) + r.normal(size=(24, 3)) * [0.5, 0.3, 0.15], np.exp), 0.6
    )
    with pm.Model() as m:
        p = pm.Normal("mu", np.log([1, 3, 30]), 0.5, shape=3) + pm.HalfNormal(
            "omega", 0.5, shape=3
        ) * pm.Normal("z", shape=(24, 3))
        pm.Normal("y", curve(p, pt.exp), pm.HalfNormal("sigma", 1), observed=y)
    return m


def joint_survival(seed=0):
    r = np.random.default_rng(seed)
    u, trt = r.normal(size=(100, 2)) * [1, 0.4], r.binomial(1, 0.5, 100)
    T = r.weibull(1.4, 100) * np.exp(-(-2 - 0.4 * trt + u @ [0.6, 0.8]) / 1.4)
    T = np.minimum(T, 5)
    g, t = np.repeat(np.arange(100), 5), np.tile(np.arange(5.0), 100)
    g, t = g[t < T[g]], t[t < T[g]]
    y = r.normal(2 + u[g, 0] + (u[g, 1] - 0.3) * t, 0.5)
    with pm.Model() as m:
        b, v = pm.Normal("b", 0, 3, shape=2), _correlated("id", 100, 2)
        pm.Normal("y", b[0] + v[g, 0] + (b[1] + v[g, 1]) * t, pm.HalfNormal("sigma", 1), observed=y)
        k, c, link = (
            pm.LogNormal("k", 0, 0.5),
            pm.Normal("c", 0, 2, shape=2),
            pm.Normal("link", 0, 1, shape=2),
        )
        scale = pt.exp(-(c[0] + c[1] * trt + v @ link) / k)
        pm.Censored("T", pm.Weibull.dist(k, scale), lower=None, upper=5, observed=T)
    return m


def four_effects(seed=0):
    r = np.random.default_rng(seed)
    g, X = np.repeat(np.arange(40), 20), np.c_[np.ones(800), r.normal(size=(800, 3))]
    y = r.binomial(
        1,
        expit(
            (X * ([0.2, 0.5, -0.4, 0.3] + r.normal(size=(40, 4)) * [0.9, 0.6, 0.5, 0.4])[g]).sum(1)
        ),
    )
    with pm.Model() as m:
        b = pm.Normal("b", 0, 2, shape=4) + _correlated("g", 40, 4)
        pm.Bernoulli("y", logit_p=(X * b[g]).sum(1), observed=y)
    return m


def twins_ace(seed=0):
    """The ACE model as variance components: 100 identical and 100 fraternal pairs."""
    r = np.random.default_rng(seed)
    pair = np.repeat(np.arange(200), 2)
    shared, own = np.where(pair < 100, 1, 0.5**0.5), np.where(pair < 100, 0, 0.5**0.5)
    y = (
        0.7 * (shared * r.normal(size=200)[pair] + own * r.normal(size=400))
        + r.normal(0, 0.4, 200)[pair]
        + r.normal(0, 0.6, 400)
    )
    with pm.Model() as m:
        A = pm.HalfNormal("sd_a", 1) * (
            shared * pm.Normal("z_pair", shape=200)[pair] + own * pm.Normal("z_own", shape=400)
        )
        pm.Normal(
            "y",
            pm.Normal("mu", 0, 2) + A + _effect("c", 200)[pair],
            pm.HalfNormal("sd_e", 1),
            observed=y,
        )
    return m


def hurdle(seed=0):
    r = np.random.default_rng(seed)
    g, x = np.repeat(np.arange(50), 10), r.normal(size=500)
    y = r.binomial(1, expit(0.5 + 0.4 * x + r.normal(0, 0.8, 50)[g])) * r.lognormal(
        1 + 0.3 * x + r.normal(0, 0.5, 50)[g], 0.7
    )
    with pm.Model() as m:
        a, b, u = (
            pm.Normal("a", 0, 2, shape=2),
            pm.Normal("b", 0, 2, shape=2),
            _correlated("g", 50, 2),
        )
        psi = pm.math.sigmoid(a[0] + a[1] * x + u[g, 0])
        pm.HurdleLogNormal(
            "y", psi=psi, mu=b[0] + b[1] * x + u[g, 1], sigma=pm.HalfNormal("sigma", 1), observed=y
        )
    return m


def random_walk(seed=0):
    r = np.random.default_rng(seed)
    g, t = np.repeat(np.arange(15), 40), np.tile(np.arange(40), 15)
    y = r.poisson(np.exp(1 + np.cumsum(r.normal(0, 0.1, 40))[t] + r.normal(0, 0.4, 15)[g]))
    with pm.Model() as m:
        trend = pt.cumsum(_effect("walk", 40, 0.3))
        pm.Poisson(
            "y", pt.exp(pm.Normal("a", 0, 2) + trend[t] + _effect("site", 15)[g]), observed=y
        )
    return m


def spline(seed=0):
    from scipy.interpolate import BSpline

    r = np.random.default_rng(seed)
    g, x = r.integers(40, size=800), r.uniform(size=800)
    B = BSpline.design_matrix(x, np.r_[0, 0, 0, np.linspace(0, 1, 10), 1, 1, 1], 3).toarray()
    y = r.binomial(1, expit(np.sin(6 * x) + r.normal(0, 0.7, 40)[g]))
    with pm.Model() as m:
        pm.Bernoulli(
            "y",
            logit_p=pm.Normal("a", 0, 2) + B @ _effect("w", 12) + _effect("g", 40)[g],
            observed=y,
        )
    return m


def hsgp_2d(seed=0):
    r = np.random.default_rng(seed)
    g, X = r.integers(25, size=400), r.uniform(-1, 1, (400, 2))
    y = r.poisson(
        np.exp(0.7 + 0.7 * np.sin(2.5 * X[:, 0]) * np.cos(2 * X[:, 1]) + r.normal(0, 0.4, 25)[g])
    )
    with pm.Model() as m:
        cov = pm.HalfNormal("amp", 1) ** 2 * pm.gp.cov.Matern52(2, ls=pm.InverseGamma("ls", 5, 4))
        f = pm.gp.HSGP(m=[10, 10], c=2.0, cov_func=cov).prior("f", X=X)
        pm.Poisson("y", pt.exp(pm.Normal("a", 0, 2) + f + _effect("g", 25)[g]), observed=y)
    return m


def measurement_error(seed=0):
    r = np.random.default_rng(seed)
    g, x = np.repeat(np.arange(30), 10), r.normal(1, 1, 300)
    w, y = r.normal(x, 0.5), r.normal(0.5 + 0.8 * x + r.normal(0, 0.6, 30)[g], 0.6)
    with pm.Model() as m:
        true = pm.Normal("x", pm.Normal("mu_x", 0, 2), pm.HalfNormal("sd_x", 2), shape=300)
        pm.Normal("w", true, 0.5, observed=w)
        pm.Normal(
            "y",
            pm.Normal("a", 0, 2) + pm.Normal("b", 0, 2) * true + _effect("g", 30)[g],
            pm.HalfNormal("sigma", 1),
            observed=y,
        )
    return m


def growth_mixture(seed=0, ordered=True):
    """Two latent classes of slopes, summed out for each person, and a random intercept."""
    r = np.random.default_rng(seed)
    t = np.arange(5.0)
    y = r.normal(
        1 + r.normal(0, 0.8, (80, 1)) + np.where(r.random((80, 1)) < 0.4, 0.6, 0.0) * t, 0.7
    )
    with pm.Model() as m:
        w, sigma = pm.Dirichlet("w", [2.0, 2.0]), pm.HalfNormal("sigma", 1)
        order = {"transform": pm.distributions.transforms.ordered} if ordered else {}
        slope = pm.Normal("slope", [-0.2, 0.2], 1, **order)
        base = pm.Normal("a", 0, 3) + _effect("id", 80)
        mu = base[:, None, None] + slope[None, :, None] * t
        each = pm.logp(pm.Normal.dist(mu, sigma), y[:, None, :]).sum(-1)
        pm.Potential("lik", pm.math.logsumexp(pt.log(w) + each, axis=1, keepdims=False))
    return m


def growth_mixture_unordered(seed=0):
    """The same with no order on the classes, which gives two modes of unequal mass."""
    return growth_mixture(seed, ordered=False)


def censored_gamma(seed=0):
    r = np.random.default_rng(seed)
    g, x = np.repeat(np.arange(40), 8), r.normal(size=320)
    y = np.minimum(r.gamma(3, np.exp(1 + 0.3 * x + r.normal(0, 0.5, 40)[g]) / 3), 6)
    with pm.Model() as m:
        k = pm.Gamma("k", 2, 0.5)
        mu = pt.exp(pm.Normal("a", 0, 2) + pm.Normal("b", 0, 1) * x + _effect("g", 40)[g])
        pm.Censored("y", pm.Gamma.dist(k, k / mu), lower=None, upper=6, observed=y)
    return m


def horseshoe(seed=0):
    r = np.random.default_rng(seed)
    g, X = r.integers(30, size=400), r.normal(size=(400, 15))
    y = r.normal(X[:, :3] @ [1, -0.6, 0.3] + r.normal(0, 0.7, 30)[g], 1)
    with pm.Model() as m:
        tau, lam = pm.HalfCauchy("tau", 0.1), pm.HalfCauchy("lam", 1, shape=15)
        beta = pm.Deterministic("beta", pm.Normal("z", shape=15) * tau * lam)
        pm.Normal(
            "y",
            pm.Normal("a", 0, 2) + X @ beta + _effect("g", 30)[g],
            pm.HalfNormal("sigma", 2),
            observed=y,
        )
    return m


def bambi_slopes(seed=0):
    import bambi as bmb

    r = np.random.default_rng(seed)
    g, days = np.repeat(np.arange(18), 10), np.tile(np.arange(10.0), 18)
    y = r.normal(250 + r.normal(0, 25, 18)[g] + (10 + r.normal(0, 6, 18)[g]) * days, 25)
    return bmb.Model(
        "y ~ days + (days | subject)",
        pd.DataFrame({"y": y, "days": days, "subject": g.astype(str)}),
    )


def bambi_negbin(seed=0):
    import bambi as bmb

    r = np.random.default_rng(seed)
    s, t, x, f = (
        r.integers(30, size=500),
        r.integers(8, size=500),
        r.normal(size=500),
        r.choice(list("abc"), 500),
    )
    mu = np.exp(1 + 0.3 * x + 0.4 * (f == "b") + r.normal(0, 0.5, 30)[s] + r.normal(0, 0.3, 8)[t])
    data = pd.DataFrame(
        {
            "y": r.negative_binomial(3, 3 / (3 + mu)),
            "x": x,
            "f": f,
            "site": s.astype(str),
            "year": t.astype(str),
        }
    )
    return bmb.Model("y ~ x + f + (1 | site) + (1 | year)", data, family="negativebinomial")


def kinship(seed=0):
    """Binomial counts in 40 families of two parents and two children."""
    r = np.random.default_rng(seed)
    root = np.linalg.cholesky(
        [[1, 0, 0.5, 0.5], [0, 1, 0.5, 0.5], [0.5, 0.5, 1, 0.5], [0.5, 0.5, 0.5, 1]]
    )
    x = r.normal(size=(40, 4))
    y = r.binomial(5, expit(0.4 * x + 0.9 * r.normal(size=(40, 4)) @ root.T))
    with pm.Model() as m:
        eta = pm.Normal("a", 0, 2) + pm.Normal("b", 0, 1) * x + _effect("g", (40, 4)) @ root.T
        pm.Binomial("y", 5, logit_p=eta, observed=y)
    return m


def item_response(seed=0):
    """Two parameters for each of 20 items, and 100 people."""
    r = np.random.default_rng(seed)
    y = r.binomial(
        1, expit(r.lognormal(0, 0.4, 20) * (r.normal(size=(100, 1)) - r.normal(0, 1, 20)))
    )
    with pm.Model() as m:
        slope, hard = pt.exp(_effect("slope", 20)), pm.Normal("mu", 0, 2) + _effect("hard", 20, 2)
        pm.Bernoulli("y", logit_p=slope * (_effect("person", 100)[:, None] - hard), observed=y)
    return m


def teams(seed=0):
    """Goals of 16 teams, whose attacks and defences each sum to zero."""
    r = np.random.default_rng(seed)
    one, other = np.nonzero(1 - np.eye(16))
    y = r.poisson(np.exp(0.3 + r.normal(0, 0.3, 16)[one] - r.normal(0, 0.2, 16)[other]))
    with pm.Model() as m:
        attack, defence = (
            pm.HalfNormal(f"sd_{name}") * pm.ZeroSumNormal(name, shape=16)
            for name in ("attack", "defence")
        )
        pm.Poisson("y", pt.exp(pm.Normal("a", 0, 1) + attack[one] - defence[other]), observed=y)
    return m


def six_slopes(seed=0):
    r = np.random.default_rng(seed)
    g, X = np.repeat(np.arange(120), 12), np.c_[np.ones(1440), r.normal(size=(1440, 5))]
    y = r.binomial(1, expit((X * (0.3 + r.normal(0, 0.6, (120, 6)))[g]).sum(1)))
    with pm.Model() as m:
        b = pm.Normal("b", 0, 2, shape=6) + pm.HalfNormal("sd", 1, shape=6) * pm.Normal(
            "z", shape=(120, 6)
        )
        pm.Bernoulli("y", logit_p=(X * b[g]).sum(1), observed=y)
    return m


def bym(seed=0):
    """Counts on a map of 100 areas, with a smooth and a rough part."""
    r = np.random.default_rng(seed)
    cells = np.argwhere(np.ones((10, 10)))
    y = r.poisson(np.exp(2 + 0.5 * np.sin(cells / 2).sum(1) + r.normal(0, 0.2, 100)))
    with pm.Model() as m:
        smooth = pm.ICAR("phi", W=(np.abs(cells[:, None] - cells).sum(-1) == 1).astype(int))
        eta = pm.Normal("a", 0, 3) + pm.HalfNormal("sd_phi", 1) * smooth + _effect("area", 100)
        pm.Poisson("y", pt.exp(eta), observed=y)
    return m


def hsgp_clusters(seed=0):
    """A smooth of 20 basis functions beside 200 clusters of three binary rows."""
    r = np.random.default_rng(seed)
    g, x = np.repeat(np.arange(200), 3), r.uniform(-1, 1, 600)
    y = r.binomial(1, expit(np.sin(3 * x) + r.normal(0, 1, 200)[g]))
    with pm.Model() as m:
        cov = pm.HalfNormal("amp", 1) ** 2 * pm.gp.cov.Matern52(1, ls=pm.InverseGamma("ls", 5, 4))
        f = pm.gp.HSGP(m=[20], c=2.0, cov_func=cov).prior("f", X=x[:, None])
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 2) + f + _effect("g", 200)[g], observed=y)
    return m


MODELS = [
    eight_schools,
    radon_lkj,
    glmm_30,
    glmm_100,
    glmm_200,
    nested_3,
    crossed_gaussian,
    crossed_binary,
    mrp,
    ordinal_raters,
    student_effects,
    pk_oral,
    joint_survival,
    four_effects,
    twins_ace,
    hurdle,
    random_walk,
    spline,
    hsgp_2d,
    measurement_error,
    growth_mixture,
    growth_mixture_unordered,
    censored_gamma,
    horseshoe,
    bambi_slopes,
    bambi_negbin,
    kinship,
    item_response,
    teams,
    six_slopes,
    bym,
    hsgp_clusters,
]
