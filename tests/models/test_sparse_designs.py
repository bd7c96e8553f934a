"""Fixed factors with many levels, against dense NumPy and SciPy."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from pgmm.models import glmm
from scipy import linalg, sparse, special, stats

import pgmm
from pgmm.differences import corrected
from pgmm.inference.errors.reach import Reach
from pgmm.structure.reading import read
from pgmm.structure.terms.whitening import sparse_root

LEVELS, ROWS = 70, 900
FORMULA = "y ~ x + level + (1 | g)"


def simulate(family, clusters=60):
    """The first cluster is large enough to have a pack of its own."""
    rng = np.random.default_rng(0)
    level, x = rng.permutation(ROWS) % LEVELS, rng.normal(size=ROWS)
    g = np.where(np.arange(ROWS) < 260, 0, np.arange(ROWS) % clusters)
    eta = 0.4 * x + rng.normal(0.5, 0.3, LEVELS)[level] + rng.normal(0, 0.5, clusters)[g]
    y = rng.normal(eta) if family == "gaussian" else rng.poisson(np.exp(eta))
    return pd.DataFrame({"y": y, "x": x, "level": pd.Categorical(level), "g": g})


def columns(data):
    dummies = pd.get_dummies(data["level"], drop_first=True).to_numpy(float)
    return np.column_stack([np.ones(len(data)), data["x"], dummies])


def poisson_likelihood(data, beta, sd):
    """The value and its gradient in ``beta`` and ``sd``, by the trapezium rule."""
    z, matrix, y = np.linspace(-7, 7, 351), columns(data), data["y"].to_numpy()[:, None]
    members = pd.get_dummies(data["g"]).to_numpy(float).T
    eta = (matrix @ beta)[:, None] + sd * z
    joint = members @ (y * eta - np.exp(eta) - special.gammaln(y + 1)) + stats.norm.logpdf(z)
    residuals = (y - np.exp(eta)) * special.softmax(joint, axis=1)[data["g"]]
    value = (special.logsumexp(joint, axis=1) + np.log(z[1] - z[0])).sum()
    return value, np.append(residuals.sum(axis=1) @ matrix, (residuals @ z).sum())


def is_sparse(fit):
    return any(x.is_sparse for term in fit.solution.structure.terms for x in term.designs)


def test_a_count_fit_is_the_maximum_and_has_its_curvature():
    data = simulate("poisson")
    fit = pgmm.fit(glmm(FORMULA, data, "poisson"), reml=False)
    top = np.append(fit.estimates["beta"], fit.estimates["sd_g"])
    value, gradient = poisson_likelihood(data, top[:-1], top[-1])
    moved = [poisson_likelihood(data, x[:-1], x[-1])[1] for x in top + 1e-6 * np.eye(len(top))]
    covariance = np.linalg.inv((gradient - moved) / 1e-6)
    assert is_sparse(fit)
    assert fit.log_marginal.value == pytest.approx(value, abs=1e-4)
    assert gradient @ covariance @ gradient < 1e-6
    assert_allclose(np.append(fit.se["beta"], fit.se["sd_g"]), covariance.diagonal() ** 0.5, 1e-3)
    new = fit.predict(data[:40].drop(columns="y"), cluster="zero", scale="link")
    assert_allclose(new["mean"], columns(data)[:40] @ top[:-1], atol=1e-9)


@pytest.mark.parametrize("crossed", ["", " + (1 | h)"])
def test_a_gaussian_fit_is_generalised_least_squares(crossed):
    data = simulate("gaussian").assign(h=np.arange(ROWS) % 7)
    data["y"] += np.sin(data["h"])
    fit = pgmm.fit(glmm(FORMULA + crossed, data, "gaussian"), ddf="satterthwaite")
    variance = float(fit.estimates["sigma"]) ** 2 * np.eye(ROWS)
    for name in ("g", "h") if crossed else ("g",):
        group = data[name].to_numpy()
        variance += float(fit.estimates[f"sd_{name}"]) ** 2 * (group == group[:, None])
    weighted = np.linalg.solve(variance, columns(data)).T
    covariance = np.linalg.inv(weighted @ columns(data))
    beta = covariance @ weighted @ data["y"]
    statistic = beta[2:] @ np.linalg.solve(covariance[2:, 2:], beta[2:]) / (LEVELS - 1)
    assert is_sparse(fit)
    assert_allclose(fit.estimates["beta"], beta, atol=1e-6)
    assert_allclose(fit.se["beta"], covariance.diagonal() ** 0.5, 1e-5)
    for kind in (2, 3):
        assert fit.anova(kind).loc["level", "F"] == pytest.approx(statistic, 1e-5)


def test_an_index_by_hand_is_the_same_model_as_a_factor():
    data = simulate("poisson")
    with pm.Model() as model:
        beta, slope = pm.Flat("beta", shape=LEVELS), pm.Flat("slope")
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=60)
        eta = beta[data["level"].cat.codes.to_numpy()] + slope * data["x"].to_numpy()
        pm.Poisson("y", pm.math.exp(eta + u[data["g"].to_numpy()]), observed=data["y"])
    ours, theirs = pgmm.fit(model), pgmm.fit(glmm("y ~ 0 + level + x + (1 | g)", data, "poisson"))
    assert is_sparse(ours)
    assert_allclose(ours.estimates["beta"], theirs.estimates["beta"][:LEVELS], atol=1e-4)
    assert_allclose(ours.se["beta"], theirs.se["beta"][:LEVELS], 1e-3)


def test_a_factor_within_another_is_aliased():
    data = simulate("gaussian")
    data["coarse"] = pd.Categorical(data["level"].cat.codes % 3)
    fit = pgmm.fit(glmm("y ~ x + level + coarse + (1 | g)", data, "gaussian"))
    without = pgmm.fit(glmm(FORMULA, data, "gaussian"))
    assert fit.status == "unidentified"
    assert np.isnan(fit.estimates["beta"][-2:]).all()
    assert_allclose(fit.se["beta"][:-2], without.se["beta"], 1e-5)


@pytest.mark.parametrize("terms", ["level * {}", "0 + level + {0} + I({0}^2)"])
def test_a_calendar_year_loses_nothing(terms):
    data = simulate("gaussian").assign(time=np.random.default_rng(1).normal(size=ROWS))
    data["year"] = 2020 + data["time"]
    centred, far = (
        pgmm.fit(glmm(f"y ~ {terms.format(name)} + (1 | g)", data, "gaussian"))
        for name in ("time", "year")
    )
    assert far.status == "converged"
    assert far.log_marginal.value == pytest.approx(centred.log_marginal.value, abs=1e-5)
    assert float(far.se["beta"][-1]) == pytest.approx(float(centred.se["beta"][-1]), 1e-5)


def test_a_model_without_a_random_term_gives_each_level_its_mean():
    data = simulate("gaussian")
    fit = pgmm.fit(glmm("y ~ 0 + level", data, "gaussian"))
    assert_allclose(fit.estimates["beta"], data.groupby("level")["y"].mean(), atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_a_sparse_root_has_the_cross_products_and_the_rank(seed):
    rng = np.random.default_rng(seed)
    matrix = (
        rng.normal(size=(200, 30)) * (rng.random((200, 30)) < 0.1) * 10.0 ** rng.normal(size=30)
    )
    matrix[:, 0], matrix[:, 7], matrix[:, 9] = (
        rng.normal(50, 1, 200),
        0,
        matrix[:, 3] - matrix[:, 5],
    )
    root = sparse_root(sparse.csr_array(matrix))
    assert_allclose(root.T @ root, matrix.T @ matrix, 1e-9, 1e-9)
    assert np.linalg.matrix_rank(root) == 28


def test_a_formula_holds_only_the_entries_of_a_sparse_matrix():
    data = pd.DataFrame({"y": np.arange(4000) % 2, "level": pd.Categorical(np.arange(4000) // 10)})
    structure = read(glmm("y ~ level", data, "bernoulli"))
    assert max(x.size for x in structure.data.values() if x.shape[:1] == (4000,)) == 2 * 4000


def test_more_than_5000_coefficients_are_refused():
    data = pd.DataFrame({"y": np.arange(5001) % 2, "level": pd.Categorical(np.arange(5001))})
    with pytest.raises(ValueError, match="5,001 coefficients, and the limit is 5,000"):
        glmm("y ~ level", data, "bernoulli")


@pytest.mark.parametrize("rank", [0, 3, 20, 150])
def test_a_guide_is_corrected_wherever_it_is_wrong(rank):
    rng = np.random.default_rng(rank)
    root, wrong = rng.normal(size=(150, 300)), np.linalg.qr(rng.normal(size=(300, rank)))[0]
    matrix, used = root @ (np.eye(300) + 0.05 * wrong @ wrong.T) @ root.T, []
    found = corrected(root @ root.T, lambda rows: used.append(len(rows)) or rows @ matrix)
    assert_allclose(linalg.eigvalsh(found, matrix), 1, atol=2e-3)
    assert sum(used) <= 2 * rank + 40


def test_a_coarse_rule_has_the_errors_of_its_own_likelihood():
    """Louis's Hessian is only a guide there."""
    model, method = glmm(FORMULA, simulate("poisson"), "poisson"), pgmm.AGHQ(nodes=3)
    fit = pgmm.fit(model, method, reml=False)
    integral, theta = fit.solution.maximum.integral, fit.solution.maximum.theta
    moved = integral.gradients(theta + 1e-6 * np.eye(len(theta)))
    hessian = (moved - integral.expand(theta).gradient) / 1e-6
    assert not integral.expand(theta).exact
    assert_allclose(linalg.eigvalsh(-fit.solution.maximum.optimum.hessian, -hessian), 1, atol=3e-3)


@pytest.fixture(scope="module")
def many_levels():
    """So many, in such small clusters, that few of them meet."""
    rng = np.random.default_rng(1)
    level, g, x = rng.permutation(2400) % 240, np.arange(2400) // 4, rng.normal(2020, 1, 2400)
    eta = 0.4 * (x - 2020) + rng.normal(1, 0.3, 240)[level] + rng.normal(0, 0.5, 600)[g]
    y = rng.poisson(np.exp(eta))
    return pd.DataFrame({"y": y, "x": x, "level": pd.Categorical(level), "g": g})


def test_predictions_among_many_levels_carry_every_coefficients_error(many_levels):
    data, u = many_levels, np.linspace(-4, 4, 401)
    fit = pgmm.fit(glmm(FORMULA, data, "poisson"), reml=False)
    matrix, sd, y = columns(data), float(fit.estimates["sd_g"]), data[["y"]].to_numpy()
    fixed, members = matrix @ fit.estimates["beta"].values, pd.get_dummies(data["g"]).T * 1.0
    eta = fixed[:, None] + u
    weights = special.softmax(members.values @ (y * eta - np.exp(eta)) - (u / sd) ** 2 / 2, axis=1)
    gaps = u - (weights @ u)[:, None]
    # The slope of an effect's conditional mean is its conditional covariance with the score.
    of_rows = -(np.exp(eta) * (weights * gaps)[data["g"]]).sum(axis=1, keepdims=True)
    slopes = np.column_stack([members.values @ (of_rows * matrix), weights * gaps @ u**2 / sd**3])
    covariance, given = fit.cov().to_numpy(), (weights * gaps**2).sum(axis=1)

    def errors(rows, g):
        jacobian = np.pad(rows, [(0, 0), (0, 1)]) + slopes[g]
        return np.sqrt(given[g] + np.vecdot(jacobian @ covariance, jacobian))

    assert Reach.of(fit.solution.structure, [*fit.solution.structure.user_effects.values()])
    assert_allclose(fit.effects()["sd"], errors(0 * matrix[:600], np.arange(600)), 1e-3)
    assert_allclose(fit.predict(scale="link")["sd"], errors(matrix, data["g"]), 1e-3)
    new = data.assign(g=data["g"].to_numpy()[::-1])[:300]
    assert_allclose(fit.predict(new, scale="link")["sd"], errors(matrix[:300], new["g"]), 1e-3)


@pytest.mark.parametrize("cluster", ["known", "new", "zero"])
@pytest.mark.parametrize(("family", "terms"), [("gaussian", "x | g"), ("poisson", "1 | g")])
def test_steps_in_many_levels_at_once_change_no_interval(
    many_levels, monkeypatch, family, terms, cluster
):
    fit = pgmm.fit(glmm(f"y ~ x + level + ({terms})", many_levels, family))
    found = fit.predict(many_levels[::7], cluster=cluster)
    monkeypatch.setattr(Reach, "of", lambda *_: None)
    pd.testing.assert_frame_equal(found, fit.predict(many_levels[::7], cluster=cluster), rtol=1e-4)
