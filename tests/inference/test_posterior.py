"""Posteriors and evidences against closed forms, grids and real refits."""

import itertools
from dataclasses import dataclass

import arviz as az
import declarations
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pgmm
from pgmm.inference.bayes import named
from pgmm.inference.bayes.evidence import improper
from pgmm.inference.bayes.proposal import Proposal

QUIET = {"random_seed": 1, "progressbar": False}
OF_U = QUIET | {"effects": "u"}  # where the spread of beta is free too
GROUPS = "log_likelihood", "log_prior"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@dataclass
class Conjugate:
    """A normal response whose every variance is a multiple of one inverse gamma variable."""

    design: np.ndarray
    group: np.ndarray
    y: np.ndarray

    @classmethod
    def simulate(cls, clusters=8, rows=4, columns=3, seed=0, alias=False, unit=1.0):
        rng, group = np.random.default_rng(seed), np.repeat(np.arange(clusters), rows)
        design = np.column_stack([np.ones(len(group)), rng.normal(size=(len(group), columns - 1))])
        y = design @ rng.normal(size=columns) + rng.normal(size=clusters)[group]
        if alias:
            design[:, -1] = 2 * design[:, 1]
        design[:, -1] *= unit
        return cls(design, group, y + rng.normal(size=len(group)))

    def model(self):
        with pm.Model() as model:
            sd = pm.math.sqrt(pm.InverseGamma("variance", 3, 2))
            beta = pm.Normal("beta", 0, 2 * sd, shape=self.design.shape[1])
            u = pm.Normal("u", 0, 0.8 * sd, shape=len(set(self.group)))
            pm.Normal("y", self.design @ beta + u[self.group], sd, observed=self.y)
        return model

    def solve(self, rows=slice(None)):
        """The evidence, and the posterior means and sds of beta and u."""
        x = np.hstack([self.design, np.eye(self.group.max() + 1)[self.group]])[rows]
        y, p = self.y[rows], self.design.shape[1]
        prior = np.r_[np.full(p, 2.0**-2), np.full(x.shape[1] - p, 0.8**-2)]
        precision = x.T @ x + np.diag(prior)
        mean = np.linalg.solve(precision, x.T @ y)
        a, b = 3 + len(y) / 2, 2 + (y @ y - mean @ x.T @ y) / 2
        evidence = (np.log(prior).sum() - np.linalg.slogdet(precision)[1]) / 2
        evidence += special.gammaln(a) - special.gammaln(3) + 3 * np.log(2) - a * np.log(b)
        sd = np.sqrt(b / (a - 1) * np.linalg.inv(precision).diagonal())
        return evidence - len(y) / 2 * np.log(2 * np.pi), mean, sd

    def check(self, tree):
        evidence, mean, sd = self.solve()
        attrs = tree.posterior.attrs
        drawn = np.concatenate([tree.posterior["beta"], tree.posterior["u"]], axis=-1)
        error = 4.5 / np.sqrt(attrs["effective_draws"])
        assert abs(attrs["log_evidence"] - evidence) < 4 * attrs["log_evidence_mcse"] < 0.1
        assert np.abs((drawn.mean(axis=(0, 1)) - mean) / sd).max() < error
        assert np.abs(drawn.std(axis=(0, 1)) / sd - 1).max() < error


def binomial(counts, trials, sd_prior=None, intercept_prior=None):
    with pm.Model() as model:
        alpha = (intercept_prior or (lambda name: pm.Normal(name, 0, 3)))("alpha")
        sd = (sd_prior or (lambda name: pm.HalfNormal(name, 2)))("sd")
        z = pm.Normal("z", shape=len(counts))
        pm.Binomial("y", trials, logit_p=alpha + sd * z, observed=counts)
    return model


def grid(counts, trials, sd_prior, intercept_prior):
    """The evidence and the marginal distribution functions of alpha and sd, by trapezoids."""
    a, log_sd = np.linspace(-13, 13, 261), np.linspace(-19, 5, 193)
    alpha, z = np.sinh(a) / 5, np.linspace(-5.5, 5.5, 111)
    eta = alpha[:, None] + 0 * z
    heights = np.add.outer(intercept_prior.logpdf(alpha) + np.log(np.cosh(a) / 5), log_sd)
    heights += sd_prior.logpdf(np.exp(log_sd))
    for j, sd in enumerate(np.exp(log_sd)):
        p = special.expit(eta + sd * z)
        for count, repeats in zip(*np.unique(counts, return_counts=True), strict=True):
            terms = special.comb(trials, count) * p**count * (1 - p) ** (trials - count)
            heights[:, j] += repeats * np.log(terms @ stats.norm.pdf(z) * 0.1 + 1e-300)
    mass = special.softmax(heights)

    def cdf(points, masses):
        return lambda x: np.interp(x, points, masses.cumsum() - masses / 2)

    of_a, of_log_sd = cdf(a, mass.sum(axis=1)), cdf(log_sd, mass.sum(axis=0))
    evidence = special.logsumexp(heights) + np.log(0.1 * 0.125)
    return evidence, lambda x: of_a(np.arcsinh(5 * x)), lambda x: of_log_sd(np.log(x))


@pytest.fixture(scope="module")
def toenail():
    return pgmm.posterior(pgmm.models.toenail(), **QUIET)


@pytest.mark.parametrize("method", [None, pgmm.AGHQ(nodes=3), pgmm.Laplace(), pgmm.GVA()], ids=repr)
def test_conjugate_posterior_and_evidence(method):
    case = Conjugate.simulate()
    tree = pgmm.posterior(case.model(), method, **OF_U)
    case.check(tree)
    found = pgmm.log_evidence(case.model(), method, **OF_U)
    assert abs(found.value - case.solve()[0]) < 4 * found.mcse
    assert found.error < 1e-6
    assert found.kind == ("lower_bound" if method == pgmm.GVA() else "estimate")


@pytest.mark.parametrize(
    "design",
    [
        {"columns": 30, "clusters": 25},
        {"clusters": 2},
        {"alias": True},
        {"unit": 1e6},
        {"unit": 1e-6},
    ],
    ids=str,
)
def test_awkward_designs(design):
    case = Conjugate.simulate(**design)
    tree = pgmm.posterior(case.model(), **OF_U)
    assert tree.posterior.attrs["sampler"] == "importance"
    case.check(tree)


@settings(max_examples=8)
@given(st.integers(2, 30), st.integers(1, 8), st.integers(0, 1000))
def test_any_conjugate_data(clusters, rows, seed):
    case = Conjugate.simulate(clusters, rows, seed=seed)
    case.check(pgmm.posterior(case.model(), **OF_U | {"random_seed": seed}))


def test_stated_errors_are_calibrated():
    case = Conjugate.simulate()
    model, (evidence, mean, sd) = case.model(), case.solve()
    of_evidence, of_means = [], []
    for seed in range(40):
        found = pgmm.posterior(model, draws=500, **OF_U | {"random_seed": seed}).posterior
        attrs = found.attrs
        of_evidence.append((attrs["log_evidence"] - evidence) / attrs["log_evidence_mcse"])
        shifts = (found["beta"].values.mean(axis=(0, 1)) - mean[:3]) / sd[:3]
        of_means.append(shifts * np.sqrt(attrs["effective_draws"]))
    assert 0.65 < np.sqrt(np.mean(np.square(of_evidence))) < 1.4
    assert 0.75 < np.sqrt(np.mean(np.square(of_means))) < 1.2


HALF, CAUCHY, WIDE = stats.halfnorm(0, 2), stats.halfcauchy(0, 2), stats.norm(0, 3)
GRIDS = {
    "five clusters": ([1, 2, 5, 7, 9], lambda n: pm.HalfCauchy(n, 2), CAUCHY, None, WIDE),
    "sd near zero": ([4, 5, 5, 6] * 10, None, HALF, None, WIDE),
    "separation": ([0] * 8, None, HALF, lambda n: pm.Cauchy(n, 0, 2.5), stats.cauchy(0, 2.5)),
    "vague sd": ([2, 3, 5, 7, 8], lambda n: pm.LogNormal(n, 0, 5), stats.lognorm(5), None, WIDE),
    "either sign": ([0, 1, 5, 8, 10] * 4, lambda n: pm.Normal(n, 0, 2), HALF, None, WIDE),
}  # fmt: skip


@pytest.mark.parametrize("name", GRIDS)
def test_hard_posteriors_match_a_grid(name):
    counts, sd_prior, sd_density, intercept_prior, intercept_density = GRIDS[name]
    found = pgmm.posterior(binomial(counts, 10, sd_prior, intercept_prior), **QUIET).posterior
    evidence, *cdfs = grid(counts, 10, sd_density, intercept_density)
    assert abs(found.attrs["log_evidence"] - evidence) < 4 * found.attrs["log_evidence_mcse"]
    for x, cdf in zip((found["alpha"], abs(found["sd"])), cdfs, strict=True):
        distance = stats.kstest(x.values.ravel(), cdf).statistic
        assert distance < 2 / np.sqrt(found.attrs["effective_draws"])
    assert (found["sd"] < 0).mean() == pytest.approx(0.5 * (name == "either sign"), abs=0.04)


def test_toenail(toenail):
    """Against long runs of NUTS, and of two other importance samplers."""
    found, loo = toenail.posterior, az.loo(toenail)
    assert found.attrs["log_evidence"] == pytest.approx(-642.04, abs=0.03)
    assert found.attrs["log_evidence_error"] < 0.01
    assert found.attrs["pareto_k"] < 0.7
    assert float(found["sd_patient"].mean()) == pytest.approx(4.14, abs=0.04)
    assert float(found["sd_patient"].std()) == pytest.approx(0.40, abs=0.03)
    assert loo.elpd == pytest.approx(-633.5, abs=0.4)
    assert loo.elpd_i.dims == ("patient",)


def test_log_likelihood_estimates_each_clusters_marginal_across_the_posterior(toenail):
    drawn = toenail.posterior.to_dataset()[["beta", "sd_patient"]]
    sd, typical = drawn["sd_patient"], [{"chain": c, "draw": 7} for c in range(4)]
    for index in (*typical, sd.argmin(...), sd.argmax(...)):
        exact = pgmm.log_marginal(pgmm.models.toenail(), at=drawn.isel(index)).by_cluster
        assert float(((toenail.log_likelihood["severe"].isel(index) - exact) ** 2).sum()) < 0.1


def test_an_explicit_tolerance_is_honoured():
    model = pgmm.models.toenail()
    tree = pgmm.posterior(model, pgmm.AGHQ(tol=1e-7), draws=10, keep_effects=False, **QUIET)
    at = tree.posterior.to_dataset().isel(chain=0, draw=0)
    exact = pgmm.log_marginal(model, pgmm.AGHQ(tol=1e-9), at=at).value
    assert float(tree.log_likelihood["severe"][0, 0].sum()) == pytest.approx(exact, abs=1e-7)


def test_laplace_says_how_wrong_it_is(toenail):
    with pytest.warns(UserWarning, match=r"would move by up to 2.* sds"):
        found = pgmm.log_evidence(pgmm.models.toenail(), pgmm.Laplace(), **QUIET)
    gap = abs(found.value - toenail.posterior.attrs["log_evidence"])
    assert gap > 1
    assert found.error == pytest.approx(gap, abs=0.05)
    assert "Use AGHQ()" in found.messages[0]


def test_a_bound_is_below_the_evidence_by_its_error():
    bound, exact = (
        pgmm.log_evidence(pgmm.models.epil(), method, **QUIET) for method in (pgmm.GVA(), None)
    )
    assert exact.value - bound.value == pytest.approx(bound.error, abs=0.03)
    assert bound.error > 0.1


def test_repeated_draws_are_adjacent_and_counted(toenail):
    x = toenail.posterior["sd_patient"].values
    distinct, worth = len(np.unique(x)), toenail.posterior.attrs["effective_draws"]
    assert 1 + np.count_nonzero(np.diff(x.ravel())) == distinct < x.size
    assert 2500 < worth < distinct
    assert float(az.ess(toenail)["u_patient"].median()) == pytest.approx(worth, rel=0.1)


def test_loo_matches_real_refits():
    counts = np.array([1, 2, 2, 3, 4, 4, 5, 5, 6, 7, 7, 9])
    loo = az.loo(pgmm.posterior(binomial(counts, 10), **QUIET))
    z, weights = np.polynomial.hermite_e.hermegauss(60)
    for left in (0, 5, 11):
        refit = pgmm.posterior(binomial(np.delete(counts, left), 10), **QUIET).posterior
        p = special.expit(refit["alpha"].values[..., None] + refit["sd"].values[..., None] * z)
        chance = (stats.binom.pmf(counts[left], 10, p) @ weights).mean() / weights.sum()
        assert float(loo.elpd_i[left]) == pytest.approx(np.log(chance), abs=0.08)


def test_arviz_takes_the_tree_as_it_is(toenail, tmp_path):
    assert set(toenail.children) == {"posterior", "sample_stats", "observed_data", *GROUPS}
    assert toenail.posterior["u_patient"].dims == ("chain", "draw", "patient")
    for plot in (az.plot_trace, az.plot_rank, az.plot_forest):
        figure = plot(toenail, var_names=["sd_patient"], backend="matplotlib").viz["figure"].item()
        assert any(axes.has_data() for axes in figure.axes)
        plt.close(figure)
    toenail.to_netcdf(tmp_path / "tree.nc")
    assert az.from_netcdf(tmp_path / "tree.nc").posterior.attrs == toenail.posterior.attrs


def test_compare_prefers_the_model_with_clusters():
    counts = [0, 1, 5, 8, 10] * 4
    trees = {
        name: pgmm.posterior(binomial(counts, 10, lambda n, s=s: pm.Gamma(n, 20, 20 / s)), **QUIET)
        for name, s in (("narrow", 0.7), ("wide", 2.5))
    }
    assert az.compare(trees).index[0] == "wide"


def test_shapes_seeds_and_optional_parts():
    model = declarations.EQUIVALENT["non_centred"]()
    first, second = (pgmm.posterior(model, draws=7, chains=3, **QUIET) for _ in range(2))
    xr.testing.assert_equal(first, second)
    assert first.posterior["sigma"].shape == (3, 7)
    assert first.posterior.attrs["effective_draws"] <= 21
    lean = pgmm.posterior(model, keep_effects=False, log_likelihood=False, **QUIET)
    assert set(lean.posterior) == {"beta0", "beta1", "sigma"}
    assert "log_likelihood" not in lean.children


def test_too_many_draws_are_refused_with_the_keywords():
    with pytest.raises(ValueError, match=r"GB.*keep_effects=False or log_likelihood=False"):
        pgmm.posterior(pgmm.models.toenail(), draws=10**6)
    for method in (None, pgmm.NUTS(), pgmm.ADVI()):
        with pytest.raises(ValueError, match="draws must be a whole number"):
            pgmm.posterior(pgmm.models.toenail(), method, draws=0)


def test_bystanders_and_untraced_deterministics():
    with binomial([1, 2, 5, 7, 9], 10) as model:
        pm.Normal("new", model["alpha"], 0.01)
        pm.Deterministic("ranked", pt.sort(model["z"]))
        pm.Deterministic("sorted", pt.sort(pt.stack([model["alpha"], model["sd"]])))
    found = pgmm.posterior(model, draws=100, **QUIET).posterior
    assert float((found["new"] - found["alpha"]).std()) == pytest.approx(0.01, rel=0.2)
    np.testing.assert_array_equal(found["ranked"], np.sort(found["z"]))
    lean = pgmm.posterior(model, draws=100, keep_effects=False, **QUIET).posterior
    assert set(lean) == {"alpha", "sd", "new", "sorted"}
    np.testing.assert_allclose(lean["sorted"][..., 1], np.maximum(lean["alpha"], lean["sd"]))


def test_a_model_without_parameters():
    y = np.array([0.3, -1.0, 2.0])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", shape=3), observed=y)
    found = pgmm.posterior(model, effects="u", **QUIET).posterior
    assert found.attrs["log_evidence"] == pytest.approx(stats.norm(0, 2**0.5).logpdf(y).sum())
    np.testing.assert_allclose(found["u"].mean(("chain", "draw")), y / 2, atol=0.05)


def test_crossed_and_nested_effects():
    rng, (a, b) = np.random.default_rng(0), np.array([*itertools.product(range(6), range(4))] * 2).T
    for inner in (b, 4 * a + b):
        y = rng.normal(size=6)[a] + rng.normal(size=24)[inner] + rng.normal(size=48)
        with pm.Model() as model:
            sd = pm.math.sqrt(pm.InverseGamma("variance", 3, 2))
            u, v = pm.Normal("u", 0, sd, shape=6), pm.Normal("v", 0, sd, shape=len(set(inner)))
            pm.Normal("y", u[a] + v[inner], sd, observed=y)
        shape = np.eye(48) + (a == a[:, None]) + (inner == inner[:, None])
        found = pgmm.log_evidence(model, draws=100, **QUIET)
        exact = stats.multivariate_t(shape=2 / 3 * shape, df=6).logpdf(y)
        assert abs(found.value - exact) < 4 * found.mcse < 0.05


def test_nuts_takes_over_on_the_integrated_model(monkeypatch):
    monkeypatch.setattr(named, "MAX_PROPOSED", 0)
    case = Conjugate.simulate()
    tree = pgmm.posterior(case.model(), pgmm.Laplace(), **OF_U)
    assert tree.posterior.attrs["sampler"] == "nuts"
    assert not tree.sample_stats["diverging"].any()
    case.check(tree)


def test_joint_nuts_gets_the_marginal_log_likelihood():
    case = Conjugate.simulate(clusters=20)
    tree = pgmm.posterior(case.model(), pgmm.NUTS(), keep_effects=False, **OF_U)
    assert set(tree.posterior) == {"beta", "variance"}
    at, rows = tree.posterior.isel(chain=1, draw=2), case.group == 5
    normal = stats.multivariate_normal(
        case.design[rows] @ at["beta"].values, float(at["variance"]) * (np.eye(4) + 0.8**2)
    )
    assert float(tree.log_likelihood["y"][1, 2, 5]) == pytest.approx(normal.logpdf(case.y[rows]))


def _with_potential(name):
    x = pm.Normal(name)
    pm.Potential("penalty", -(x**2))
    return x


@pytest.mark.parametrize(
    ("prior", "culprit"),
    [
        (pm.Flat, "alpha"),
        (pm.HalfFlat, "alpha"),
        (_with_potential, "penalty"),
        (lambda n: pm.Normal(n, initval=1, transform=pm.distributions.transforms.log), "alpha"),
    ],
)
def test_unnormalised_priors_have_a_posterior_but_no_evidence(prior, culprit):
    model = binomial([1, 2, 5, 7, 9], 10, None, prior)
    assert improper(model) == [culprit]
    with pytest.raises(ValueError, match=f"proper priors. '{culprit}'"):
        pgmm.log_evidence(model)
    assert "log_evidence" not in pgmm.posterior(model, draws=10, **QUIET).posterior.attrs


@pytest.mark.parametrize(
    "prior",
    [
        lambda n: pm.Uniform(n, 0, 5),
        lambda n: pm.Truncated(n, pm.Cauchy.dist(0, 1), lower=0),
        lambda n: pm.Beta(n, 2, 2),
        lambda n: pm.Gamma(n, 2, 2, default_transform=pm.distributions.transforms.log_exp_m1),
    ],
)
def test_bounded_priors_are_proper(prior):
    assert improper(binomial([1, 2], 10, prior)) == []


def test_an_improper_posterior_is_refused():
    with pytest.raises(ValueError, match=r"improper.*'alpha'"):
        pgmm.posterior(binomial([0] * 8, 10, None, pm.Flat))
    with pytest.raises(ValueError, match=r"improper.*'sd'"):
        pgmm.posterior(binomial([4, 5, 6], 10, lambda n: pm.math.exp(pm.Flat(n))))


@given(st.integers(1, 12), st.integers(0, 1000))
def test_a_proposal_draws_from_its_own_density(size, seed):
    """The mean ratio of any density to the proposal's, over the proposal's draws, is one."""
    rng = np.random.default_rng(seed)
    root = np.eye(size) + 0.2 * rng.normal(size=(size, size)) / size
    proposal = Proposal.gaussian(rng.normal(size=size), root, rng.random(size) < 0.3)
    free = proposal._free()
    proposal.coefficients[free] = 0.3 * rng.normal(size=free.sum()) / size
    x = proposal.draw(20_000, 0.3, rng)
    other = stats.multivariate_normal(np.median(x, axis=0), 0.6 * root @ root.T)
    ratios = np.exp(other.logpdf(x) - proposal.log_density(x, 0.3))
    assert abs(ratios.mean() - 1) < 4.5 * stats.sem(ratios) < 0.2


def test_nothing_is_printed_away_from_a_terminal(capfd):
    pgmm.posterior(binomial([1, 2, 5, 7, 9], 10), random_seed=1)
    assert tuple(capfd.readouterr()) == ("", "")
