"""NUTS, ADVI and bridge sampling on the joint model, against closed forms and quadrature."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, signal, special, stats

from pgmm.integrators.joint import advi, bridge, nuts
from pgmm.integrators.joint.density import joint_density
from pgmm.integrators.joint.diagnostics import effective_size, mixing

QUIET = {"random_seed": 1, "progressbar": False}
RNG = np.random.default_rng(0)
SITES = list("abcdef")
SITE = np.repeat(np.arange(6), 5)
YEAR = RNG.integers(2005, 2015, 30).astype(float)
LEVEL = 0.3 * (YEAR - 2010) + RNG.normal(size=6)[SITE] + RNG.normal(size=30)
BINARY = np.array([0] * 5 + [1] * 5 + [0, 1, np.nan, 1, 0] + [0, 1, 0, 0, 0] * 3)
FIXED = {"alpha": -0.4, "sigma": 2.5}


@pytest.fixture(scope="module")
def linear():
    """Jointly Gaussian, with a calendar year that is all but collinear with the intercept."""
    with pm.Model(coords={"site": SITES}) as model:
        beta = pm.Normal("beta", 0, [1000, 1], initval=np.zeros(2))
        u = pm.Normal("u", dims="site")
        pm.Deterministic("site_mean", beta[0] + 2010 * beta[1] + u, dims="site")
        pm.Normal("y", beta[0] + beta[1] * YEAR + u[SITE], observed=pm.Data("level", LEVEL))
    return model


def linear_truth(y=LEVEL):
    """The posterior's mean and precision, and the log evidence."""
    design = np.column_stack([np.ones(30), YEAR, np.eye(6)[SITE]])
    prior_sd = np.array([1000.0] + [1] * 7)
    precision = design.T @ design + np.diag(prior_sd**-2)
    mean = np.linalg.solve(precision, design.T @ y)
    joint = stats.norm.logpdf(y, design @ mean).sum() + stats.norm.logpdf(mean, 0, prior_sd).sum()
    return mean, precision, joint - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2


@pytest.fixture(scope="module")
def linear_draws(linear):
    return nuts.sample(linear, **QUIET)


@pytest.fixture(scope="module")
def logistic():
    """It has a missing response, and a Potential that is a prior."""
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        alpha, sigma = pm.Normal("alpha"), pm.HalfNormal("sigma")
        pm.Potential("penalty", -3 * sigma)
        u = pm.Normal("u", 0, sigma, shape=6)
        pm.Bernoulli("y", logit_p=alpha + u[SITE], observed=BINARY)
    return model


def site_log_joint(u, site):
    y = BINARY[site == SITE]
    eta = FIXED["alpha"] + u
    rows = (y == 1).sum() * special.log_expit(eta) + (y == 0).sum() * special.log_expit(-eta)
    return rows + stats.norm.logpdf(u, 0, FIXED["sigma"])


def autoregression(rng, shape, rho):
    """Stationary standard normal chains along the third axis."""
    noise = rng.normal(size=shape)
    noise[:, :, 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise, axis=2)


def test_nuts_finds_the_posterior_and_evidence_despite_a_calendar_year(linear_draws):
    mean, precision, log_evidence = linear_truth()
    sd = np.sqrt(np.diag(np.linalg.inv(precision)))
    posterior = linear_draws.tree["posterior"]
    x = np.concatenate([posterior["beta"], posterior["u"]], axis=2)
    assert linear_draws.messages == ()
    assert (abs(x.mean(axis=(0, 1)) - mean) < 4 * sd / np.sqrt(posterior.attrs["min_ess"])).all()
    assert x.std(axis=(0, 1)) == pytest.approx(sd, rel=0.07)
    found = bridge.log_evidence(linear_draws, random_seed=1)
    assert abs(found.value - log_evidence) < 3 * found.mcse < 0.03


def test_tree_is_the_models_own_and_suits_arviz(linear_draws, tmp_path):
    tree = linear_draws.tree
    posterior = tree["posterior"]
    assert set(tree.children) == {"posterior", "sample_stats", "observed_data"}
    assert set(posterior.data_vars) == {"beta", "u", "site_mean"}
    assert list(posterior["site_mean"]["site"]) == SITES
    shift = posterior["beta"].values @ [1, 2010]
    np.testing.assert_allclose(posterior["site_mean"], shift[..., None] + posterior["u"].values)
    summary = az.summary(tree, var_names=["beta", "u"], round_to="none")
    assert posterior.attrs["max_r_hat"] == pytest.approx(summary["r_hat"].max())
    assert posterior.attrs["min_ess"] == pytest.approx(summary["ess_bulk"].min())
    tree.to_netcdf(tmp_path / "tree.nc")
    np.testing.assert_array_equal(az.from_netcdf(tmp_path / "tree.nc")["observed_data/y"], LEVEL)
    plots = [plot(tree, var_names="beta") for plot in (az.plot_trace, az.plot_rank, az.plot_forest)]
    for plot in [*plots, az.plot_energy(tree)]:
        assert any(axes.has_data() for axes in plot.viz["figure"].item().axes)
    plt.close("all")


def test_advi_finds_the_mean_field_of_a_gaussian_and_follows_new_data(linear):
    for y in (LEVEL[::-1].copy(), LEVEL):
        pm.set_data({"level": y}, model=linear)
        mean, precision, log_evidence = linear_truth(y)
        sd = np.diag(precision) ** -0.5
        gap = -np.linalg.slogdet(precision * np.outer(sd, sd))[1] / 2
        found = advi.sample(linear, draws=10, chains=2, **QUIET)
        assert found.converged
        assert (abs(np.r_[found.mean["beta"], found.mean["u"]] - mean) < 0.01 * sd).all()
        assert np.r_[found.sd["beta"], found.sd["u"]] == pytest.approx(sd, rel=0.02)
        assert abs(found.elbo - (log_evidence - gap)) < 4 * found.elbo_mcse < 0.15
        assert found.tree["posterior/u"].shape == (2, 10, 6)


def test_advi_at_fixed_parameters_reaches_the_variational_optimum(logistic):
    z, w = np.polynomial.hermite_e.hermegauss(80)

    def loss(v, site):
        expected = w @ site_log_joint(v[0] + np.exp(v[1]) * z, site) / w.sum()
        return -expected - v[1] - np.log(2 * np.pi * np.e) / 2

    best = [optimize.minimize(loss, [0, 0], args=(site,)) for site in range(6)]
    mean, log_sd = np.array([b.x for b in best]).T
    found = advi.sample(logistic, fixed=FIXED, draws=10, **QUIET)
    assert found.converged
    assert (abs(found.mean["u"] - mean) < 0.01 * np.exp(log_sd)).all()
    assert found.sd["u"] == pytest.approx(np.exp(log_sd), rel=0.01)
    assert abs(found.elbo + sum(b.fun for b in best)) < 4 * found.elbo_mcse < 0.02


def test_advi_says_when_it_has_not_converged(logistic, monkeypatch):
    monkeypatch.setattr(advi, "TOL", 1e-9)
    monkeypatch.setattr(advi, "SAMPLE_SIZES", (32, 64))
    found = advi.sample(logistic, fixed=FIXED, draws=10, **QUIET)
    assert not found.converged
    assert "'u' last moved" in found.messages[0]


def test_nuts_at_fixed_parameters_gives_each_clusters_marginal_likelihood(logistic):
    exact = np.log(
        [integrate.quad(lambda u, s=s: np.exp(site_log_joint(u, s)), -30, 30)[0] for s in range(6)]
    )
    found = nuts.sample(logistic, fixed=FIXED, **QUIET)
    assert set(found.tree["posterior"].data_vars) == {"u"}
    whole = bridge.log_evidence(found, random_seed=1)
    assert abs(whole.value - exact.sum()) < 3 * whole.mcse < 0.03
    each = bridge.bridge(
        np.moveaxis(found.unconstrained["u"], 2, 0)[..., None],
        lambda u: np.array([site_log_joint(u[s, :, 0], s) for s in range(6)]),
        random_seed=1,
    )
    assert (abs(each.log_integral - exact) < 4 * each.mcse).all()


def test_a_seed_repeats_the_draws_and_a_short_run_is_flagged(logistic):
    one, two = (nuts.sample(logistic, fixed=FIXED, draws=30, tune=50, **QUIET) for _ in range(2))
    np.testing.assert_array_equal(one.flat, two.flat)
    assert any("effective size of 'u'" in message for message in one.messages)


def test_divergences_are_counted(logistic):
    found = nuts.sample(logistic, fixed=FIXED, draws=50, tune=100, target_accept=0.01, **QUIET)
    assert found.tree["posterior"].attrs["divergences"] > 0
    assert "diverged" in found.messages[-1]


def test_new_fixed_values_reuse_the_compiled_density(logistic):
    one, two = joint_density(logistic, FIXED), joint_density(logistic, FIXED | {"sigma": 1.0})
    u = np.linspace(-1, 1, 6)
    change = stats.norm.logpdf(u, 0, 2.5).sum() - stats.norm.logpdf(u).sum()
    assert one.compiled is two.compiled
    assert one(u)[0] - two(u)[0] == pytest.approx(change)


def test_a_transformed_variable_keeps_its_jacobian_and_natural_scale():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=3)
    found = nuts.sample(model, draws=500, **QUIET)
    np.testing.assert_allclose(found.tree["posterior/rate"], np.exp(found.unconstrained["rate"]))
    evidence = bridge.log_evidence(found, random_seed=1)
    assert abs(evidence.value - stats.nbinom.logpmf(3, 2, 0.5)) < 3 * evidence.mcse < 0.02


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fixed": {"tau": 1}}, "Cannot fix \\['tau'\\]"),
        ({"fixed": FIXED | {"alpha": [1, 2]}}, "'alpha' needs finite values of shape"),
        ({"fixed": FIXED | {"sigma": -1}}, "'sigma'"),
        ({"fixed": FIXED | {"u": np.zeros(6)}}, "no free variable left"),
    ],
)
@pytest.mark.parametrize("engine", [nuts, advi])
def test_bad_input_is_refused(logistic, engine, arguments, message):
    with pytest.raises(ValueError, match=message):
        engine.sample(logistic, **arguments, **QUIET)


def test_a_discrete_variable_or_a_wild_index_is_refused():
    with pm.Model() as model:
        pm.Normal(
            "y", pm.Poisson("k", 3) + pm.Normal("u", shape=2)[pm.Data("i", [0, 7])], observed=[1, 2]
        )
    with pytest.raises(ValueError, match=r"\['k'\] are discrete"):
        joint_density(model)
    with pytest.raises(ValueError, match="index used by 'y'"):
        joint_density(model, {"k": 3})


@pytest.mark.parametrize(("dim", "rho"), [(1, 0.0), (1, 0.8), (4, 0.8)])
def test_bridge_error_is_calibrated(dim, rho):
    z = autoregression(np.random.default_rng(dim), (300, 4, 500, dim), rho)
    draws = special.logit(special.ndtr(z))  # logistic, so that the proposal is not exact

    def log_density(x):
        return (special.log_expit(x) + special.log_expit(-x)).sum(axis=2) + np.arange(300)[:, None]

    found = bridge.bridge(draws, log_density, random_seed=1)
    scores = (found.log_integral - np.arange(300)) / found.mcse
    assert abs(scores.mean()) < 0.2
    assert scores.std() == pytest.approx(1, abs=0.15)


def test_bridge_sees_no_false_correlations_in_antithetic_chains():
    draws = autoregression(np.random.default_rng(1), (1, 4, 500, 1100), -0.6)
    found = bridge.bridge(draws, lambda x: -(x**2).sum(axis=2) / 2, random_seed=1)
    assert abs(found.log_integral[0] - 550 * np.log(2 * np.pi)) < 3 * found.mcse[0] < 0.3


def test_a_slow_run_is_repeated_longer_and_thinned(logistic, monkeypatch):
    monkeypatch.setattr(nuts, "mixing", lambda draws: (1.0, 20.0, []))
    found = nuts.sample(logistic, fixed=FIXED, draws=100, tune=100, **QUIET)
    assert found.tree["posterior"].attrs["thin"] == 4
    np.testing.assert_allclose(found.tree["sample_stats/logp"], found.density.logp(found.flat))


def test_bridge_admits_to_no_overlap():
    draws = np.random.default_rng(1).laplace(size=(3, 2, 40, 3000))
    found = bridge.bridge(draws, lambda x: -abs(x).sum(axis=2), random_seed=1)
    assert (found.overlap < bridge.MIN_OVERLAP).all()
    assert (abs(found.log_integral - 3000 * np.log(2)) < found.mcse).all()


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(1, 12), st.integers(-6, 6), st.floats(-1e4, 1e4))
def test_bridge_integrates_any_gaussian(dim, power, constant):
    rng = np.random.default_rng(dim)
    root = rng.normal(size=(dim, dim)) * 10.0**power
    found = bridge.bridge(
        rng.normal(size=(1, 2, 1000, dim)) @ root,
        lambda x: constant - ((x @ np.linalg.inv(root)) ** 2).sum(axis=2) / 2,
        random_seed=1,
    )
    exact = constant + np.linalg.slogdet(root * np.sqrt(2 * np.pi))[1]
    assert abs(found.log_integral[0] - exact) < 4 * found.mcse[0] < 0.2


def test_effective_size_of_an_autoregression():
    x = autoregression(np.random.default_rng(1), (50, 4, 2000), 0.6)
    assert effective_size(x).mean() == pytest.approx(8000 * 0.4 / 1.6, rel=0.05)


def test_one_bad_effect_among_thousands_is_found_and_none_is_imagined():
    x = np.moveaxis(autoregression(np.random.default_rng(1), (2000, 4, 500), 0.3), 0, 2)
    r_hat, _, messages = mixing({"u": x})
    assert r_hat > 1.01
    assert messages == []
    x[0, :, 1234] *= 3
    assert "disagree about 'u'" in mixing({"u": x})[2][0]
