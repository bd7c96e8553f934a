"""Any likelihood and any distribution of effects, against brute force on PyMC's own density."""

import declarations as d
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from declarations import DATA, G, M, N, X, Y
from pytensor.graph.replace import graph_replace, vectorize_graph
from scipy import integrate, special, stats

import pgmm

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
EXACT = pgmm.AGHQ(tol=1e-8)
COUNTS = np.random.default_rng(3).poisson(np.exp(0.5 + 0.5 * DATA.eta))
POSITIVE = np.exp(0.4 * DATA.eta + 0.5 * np.random.default_rng(4).normal(size=N))
SHARES = special.expit(0.5 * DATA.eta + 0.5 * np.random.default_rng(5).normal(size=N))
GRADES = np.digitize(DATA.eta + np.random.default_rng(6).normal(size=N), [-1.5, 0, 1.5])


def declare(response, effects=lambda s: pm.Normal("u", 0, s, shape=M)):
    def build():
        with pm.Model() as model:
            u = effects(pm.HalfNormal("sigma"))
            eta = pm.Normal("beta0") + pm.Normal("beta1") * X + u[G]
            response(eta, pm.Gamma("k", 4, 2))
        return model

    return build


def binary(eta, k):
    pm.Bernoulli("y", logit_p=k * eta, observed=Y)


MODELS = {name: build for name, build in d.SUPPORTED.items() if "correlated" not in name} | {
    "beta": declare(lambda e, k: pm.Beta("y", mu=pt.sigmoid(e), nu=k, observed=SHARES)),
    "beta_binomial": declare(
        lambda e, k: pm.BetaBinomial(
            "y", n=20, alpha=k * pt.sigmoid(e), beta=k * pt.sigmoid(-e), observed=COUNTS % 20
        )
    ),
    "weibull_censored": declare(
        lambda e, k: pm.Censored(
            "y", pm.Weibull.dist(k, pt.exp(e)), None, 1.5, observed=POSITIVE.clip(max=1.5)
        )
    ),
    "lognormal": declare(lambda e, k: pm.LogNormal("y", e, k, observed=POSITIVE)),
    "student": declare(lambda e, k: pm.StudentT("y", nu=k, mu=e, sigma=0.3, observed=DATA.eta)),
    "hurdle": declare(lambda e, k: pm.HurdlePoisson("y", pt.sigmoid(e), k, observed=COUNTS)),
    "zinb": declare(
        lambda e, k: pm.ZeroInflatedNegativeBinomial("y", 0.8, pt.exp(e), k, observed=COUNTS)
    ),
    "ordered_probit": declare(
        lambda e, k: pm.OrderedProbit("y", e, k * np.array([-1.0, 0, 1]), observed=GRADES)
    ),
    "truncated_normal": declare(
        lambda e, k: pm.TruncatedNormal("y", e, k, lower=0, observed=POSITIVE)
    ),
    "von_mises": declare(lambda e, k: pm.VonMises("y", pt.arctan(e), k, observed=SHARES)),
    "mixture": declare(
        lambda e, k: pm.NormalMixture(
            "y", [0.3, 0.7], pt.stack([e, e + k], axis=1), sigma=0.5, observed=DATA.eta
        )
    ),
    "logistic_effects": declare(binary, lambda s: pm.Logistic("u", 0, s, shape=M)),
    "skewed_effects": declare(binary, lambda s: pm.SkewNormal("u", sigma=s, alpha=3, shape=M)),
    "beta_effects": declare(binary, lambda s: pm.Beta("u", 1 + s, 2, shape=M)),
}
del MODELS["two_independent_effects"]


def brute_force(model, effect, point, reach):
    """A trapezoid rule for each effect in turn, with the others held, on ``model.logp``."""
    variables = [*model.observed_RVs, *model.potentials, model[effect]]
    value = model.rvs_to_values[model[effect]]
    fixed = {v: v.type.filter_variable(point[v.name]) for v in model.value_vars if v is not value}
    total = graph_replace(model.logp(variables), fixed, strict=False)
    batch = pt.matrix()
    graph = vectorize_graph(total, {value: batch})
    density = pytensor.function([batch], graph, mode="FAST_COMPILE")
    centre = np.zeros(M)
    t, step = np.linspace(-reach, reach, 521, retstep=True)
    base = density(centre[None])[0]
    answer = base
    for j in range(M):
        effects = np.tile(centre, (len(t), 1))
        effects[:, j] = np.sinh(t)
        with np.errstate(all="ignore"):
            h = np.nan_to_num(density(effects) - base, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
        answer += special.logsumexp(h + np.log(step * np.cosh(t)))
    return answer


@pytest.mark.parametrize("name", MODELS)
def test_likelihood_matches_brute_force(name):
    model = MODELS[name]()
    (effect,) = pgmm.describe(model).effects
    rng = np.random.default_rng(1)
    point, at = {}, {}
    for rv in model.free_RVs:
        value, transform = model.rvs_to_values[rv], model.rvs_to_transforms[rv]
        shape = tuple(rv.shape.eval(mode="FAST_COMPILE"))
        point[value.name] = rng.uniform(0.1, 0.5, shape).astype(value.dtype)
        if rv.name != effect and not rv.name.endswith("_unobserved"):
            raw = pt.as_tensor(point[value.name])
            natural = transform.backward(raw, *rv.owner.inputs) if transform else raw
            at[rv.name] = natural.eval(mode="FAST_COMPILE")
    found = pgmm.log_marginal(model, EXACT, at=at)
    reach = {"student_t_effects": 7.5, "beta": 3.2}.get(name, 5.2)  # to suit the tails
    assert found.value == pytest.approx(brute_force(model, effect, point, reach), abs=1e-6)
    assert not found.messages


def test_gamma_frailty_has_its_closed_form_and_moments():
    y, rate, kappa = d._count_response(3), np.exp(0.3 + 0.4 * X), 0.7
    at = {"beta0": 0.3, "beta1": 0.4, "kappa": kappa}
    shape, slope = kappa + np.bincount(G, y), kappa + np.bincount(G, rate)
    rows = np.sum(y * np.log(rate) - special.gammaln(y + 1))
    clusters = kappa * np.log(kappa) - special.gammaln(kappa) + special.gammaln(shape)
    expected = rows + np.sum(clusters - shape * np.log(slope))
    assert pgmm.log_marginal(d.gamma_frailty(), EXACT, at=at).value == pytest.approx(
        expected, abs=1e-7
    )
    tree = pgmm.conditional(d.gamma_frailty(), EXACT, at=at, random_seed=1)
    np.testing.assert_allclose(tree["mean"]["frailty"], shape / slope, rtol=1e-6)
    np.testing.assert_allclose(tree["sd"]["frailty"], np.sqrt(shape) / slope, rtol=1e-5)
    chances = stats.gamma.cdf(tree["posterior"]["frailty"], shape, scale=1 / slope)
    assert stats.kstest(chances.ravel(), "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    "name",
    ["correlated_slopes_centred", "correlated_slopes_non_centred", "two_independent_effects"],
)
def test_vector_effects_match_a_grid(name):
    is_correlated = "correlated" in name
    factor = np.array([[1.2, 0], [0.5 * is_correlated, 0.8]])
    at = (
        {"chol": factor[np.tril_indices(2)]}
        if is_correlated
        else {"sigma": 1.2, "sigma_slope": 0.8}
    )
    z = np.stack(np.meshgrid(*[np.linspace(-8, 8, 81)] * 2)).reshape(2, -1)
    a, b = factor @ z + [[-0.4], [0.8]]
    rows = special.log_expit((2 * Y - 1)[:, None] * (a + X[:, None] * b))
    h = rows.reshape(M, -1, len(a)).sum(axis=1) + stats.norm.logpdf(z).sum(axis=0)
    expected = special.logsumexp(h + 2 * np.log(0.2), axis=1).sum()
    found = pgmm.log_marginal(d.SUPPORTED[name](), EXACT, at=at | {"beta0": -0.4, "beta1": 0.8})
    assert found.value == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("noise", [1.0, 0.3, 0.15])
def test_two_modes_are_both_integrated(noise):
    y = np.linspace(0.5, 6, M)
    with pm.Model() as model:
        u = pm.Normal("u", 0.2, pm.HalfNormal("sigma"), shape=M)
        pm.Normal("y", u**2, noise, observed=y)

    def cluster(value):
        def f(u):
            return stats.norm.pdf(value, u**2, noise) * stats.norm.pdf(u, 0.2, 1.5)

        return np.log(
            integrate.quad(f, -12, 12, points=np.sqrt(value) * np.array([-1, 0, 1]), limit=500)[0]
        )

    expected = sum(map(cluster, y))
    found = pgmm.log_marginal(model, at={"sigma": 1.5})
    assert found.value == pytest.approx(expected, abs=1e-4)
    laplace = pgmm.log_marginal(model, pgmm.Laplace(), at={"sigma": 1.5})
    assert laplace.error == pytest.approx(abs(laplace.value - expected), abs=1e-3)


def test_modes_beyond_every_rule_are_reported():
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sigma"), shape=M)
        pm.Normal("y", u**2, 1e-5, observed=np.linspace(1, 6, M))
    with pytest.warns(UserWarning, match="modes too far apart"):
        found = pgmm.log_marginal(model, at={"sigma": 1.5})
    assert "modes too far apart" in found.messages[0]
    assert found.error > M * np.log(2) / 2
