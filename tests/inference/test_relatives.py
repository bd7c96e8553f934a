"""Fits with a known covariance, against REML and best linear prediction with dense matrices."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from pgmm.models import glmm, neighbours, pedigree, tree
from scipy.optimize import minimize

import pgmm

SIZE, UNSEEN = 40, 8
LABELS = [f"a{i}" for i in range(SIZE)]


def family():
    parents = np.arange(SIZE)[:, None] - np.random.default_rng(0).integers(1, 9, (SIZE, 2))
    names = np.append(LABELS, None)[parents.clip(-1)]
    return pedigree(pd.DataFrame({"id": LABELS, "dam": names[:, 0], "sire": names[:, 1]}))


def markers():
    """Fewer markers than animals, so it is singular."""
    genes = np.random.default_rng(0).normal(size=(SIZE, 25))
    return pd.DataFrame(genes @ genes.T / 25, LABELS, LABELS)


def clades():
    genera = (",".join(f"{x}:{1 + i % 3}" for x in LABELS[i::7]) for i in range(7))
    return tree("(" + ",".join(f"({tips}):2" for tips in genera) + ");")


def two_roads():
    """The last area is an island."""
    pairs = [(a, b) for a, b in pairwise(LABELS[:-1]) if a != "a14"]
    return neighbours(pd.DataFrame([*pairs, (LABELS[-1], None)]))


KNOWN = {"pedigree": family(), "matrix": markers(), "tree": clades(), "map": two_roads()}


def dense(known):
    return (known if isinstance(known, pd.DataFrame) else known.matrix(LABELS)).to_numpy()


def simulate(covariance, seed=1):
    """The first levels have no rows."""
    rng = np.random.default_rng(seed)
    level = np.repeat(np.arange(UNSEEN, SIZE), 4)
    u = rng.multivariate_normal(np.zeros(SIZE), covariance, 2, method="eigh")
    x = rng.normal(size=len(level))
    y = 1 + u[0, level] + (0.5 + 0.5 * u[0, level] + 0.7 * u[1, level]) * x
    y += 0.5 * rng.normal(size=len(x))
    return pd.DataFrame({"y": y, "x": x, "g": np.array(LABELS)[level]}), level


def dense_reml(data, level, covariance, effects):
    """The maximum; the coefficients; and each level's first effect, with its error."""
    y, X = data["y"].to_numpy(), np.column_stack([np.ones(len(data)), data["x"]])
    slopes, lower = X[:, :effects], np.tril_indices(effects)

    def parts(theta):
        root = np.zeros((effects, effects))
        root[lower] = theta[1:]
        sigma = root @ root.T
        V = covariance[np.ix_(level, level)] * (slopes @ sigma @ slopes.T)
        W = np.linalg.inv(V + theta[0] ** 2 * np.eye(len(y)))
        information = X.T @ W @ X
        return sigma, W, information, W - W @ X @ np.linalg.solve(information, X.T @ W)

    def deviance(theta):
        _, W, information, P = parts(theta)
        logs = np.linalg.slogdet(information)[1] - np.linalg.slogdet(W)[1]
        return logs + y @ P @ y + (len(y) - 2) * np.log(2 * np.pi)

    found = minimize(deviance, np.full(1 + len(lower[0]), 0.7))
    sigma, W, information, P = parts(found.x)
    crossed = covariance[:, level] * (slopes @ sigma[0])
    error = np.sqrt(sigma[0, 0] * covariance.diagonal() - ((crossed @ P) * crossed).sum(axis=1))
    return -found.fun / 2, np.linalg.solve(information, X.T @ W @ y), crossed @ P @ y, error


@pytest.mark.parametrize("effects", [1, 2], ids=["(1 | g)", "(x | g)"])
@pytest.mark.parametrize("name", KNOWN)
def test_a_fit_is_dense_reml_and_predicts_levels_without_rows(name, effects):
    covariance = dense(KNOWN[name])
    data, level = simulate(covariance)
    formula = "y ~ x + (1 | g)" if effects == 1 else "y ~ x + (x | g)"
    fit = pgmm.fit(glmm(formula, data, "gaussian", covariance={"g": KNOWN[name]}))
    top, beta, blups, errors = dense_reml(data, level, covariance, effects)
    assert fit.log_restricted == pytest.approx(top, abs=1e-5)
    assert fit.estimates["beta"].values == pytest.approx(beta, abs=1e-4)
    table = fit.effects().loc["u_g" if effects == 1 else "u_g[Intercept]"].loc[LABELS]
    assert table["mean"].to_numpy() == pytest.approx(blups, abs=1e-3)
    assert (table["sd"] / errors).between(0.999, 1.25).all()  # ours add the variances' error
    predicted = fit.predict(pd.DataFrame({"x": 0.0, "g": LABELS}))
    assert predicted["mean"].to_numpy() == pytest.approx(beta[0] + blups, abs=1e-3)


@pytest.mark.parametrize("rest", ["x", "te(x, z, k=3)"])
def test_the_test_of_a_variance_is_the_ratio_of_two_fits(rest):
    data, _ = simulate(dense(KNOWN["map"]))
    data["z"] = np.random.default_rng(5).normal(size=len(data))
    model = glmm(f"y ~ {rest} + (1 | g)", data, "gaussian", covariance={"g": KNOWN["map"]})
    with_it, without = pgmm.fit(model), pgmm.fit(glmm(f"y ~ {rest}", data, "gaussian"))
    gain = with_it.log_marginal.value - without.log_marginal.value
    found = pgmm.variance_test(model, effect="u_g", kind="lrt")
    assert found.statistic == pytest.approx(2 * gain, abs=1e-3)


def test_a_stranger_has_the_variance_of_a_founder():
    data, _ = simulate(dense(KNOWN["pedigree"]))
    fit = pgmm.fit(glmm("y ~ (1 | g)", data, "gaussian", covariance={"g": KNOWN["pedigree"]}))
    stranger = pd.DataFrame({"g": ["bought"]})
    with pytest.raises(ValueError, match="cluster='either'"):
        fit.predict(stranger)
    found = fit.predict(stranger, cluster="either")
    assert found["mean"].item() == pytest.approx(fit.estimates["beta"].item())
    expected = np.hypot(fit.estimates["sd_g"].item(), fit.se["beta"].item())
    assert found["sd"].item() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("name", ["matrix", "pedigree"])
def test_many_responses_share_a_kinship_matrix(name):
    covariance = dense(KNOWN[name])
    data, level = simulate(covariance)
    responses = pd.DataFrame({seed: simulate(covariance, seed)[0]["y"] for seed in (2, 3)})
    responses.loc[:9, 3] = np.nan
    model = glmm("y ~ x + (1 | g)", data, "gaussian", covariance={"g": KNOWN[name]})
    fits = pgmm.fit_many(model, responses, n_jobs=1)
    for seed, y in responses.items():
        rows = y.notna()
        _, beta, *_ = dense_reml(data.assign(y=y)[rows], level[rows], covariance, 1)
        assert fits.estimates["beta"].sel(response=seed).values == pytest.approx(beta, abs=1e-4)


def test_a_unit_matrix_is_the_ordinary_model_in_any_family():
    data = pgmm.models.load("cbpp")
    formula, herds = (
        "cbind(incidence, size - incidence) ~ period + (1 | herd)",
        data["herd"].unique(),
    )
    known = {"herd": pd.DataFrame(4 * np.eye(len(herds)), herds, herds)}
    plain, scaled = (pgmm.fit(glmm(formula, data, "binomial", covariance=x)) for x in (None, known))
    assert scaled.log_marginal.value == pytest.approx(plain.log_marginal.value, abs=0.02)
    assert (plain.estimates / scaled.estimates)["sd_herd"].item() == pytest.approx(2, abs=0.02)
    assert scaled.se["beta"].values == pytest.approx(plain.se["beta"].values, rel=0.01)
    assert scaled.summary()["df"][:4].to_numpy() == pytest.approx(plain.summary()["df"][:4], 0.05)


def test_close_relatives_count_as_one_cluster():
    """Six genera of close species say little about a trait of the genera."""
    rng, species = np.random.default_rng(0), np.arange(30)
    genera = (",".join(f"{i}:1" for i in species[g::6]) for g in range(6))
    phylogeny = tree("(" + ",".join(f"({tips}):19" for tips in genera) + ");")
    data = pd.DataFrame({"g": species, "genus": species % 6, "trait": species % 2})
    data["y"] = rng.poisson(np.exp(2 + rng.normal(size=6)[data["genus"]]))
    found, dense_one = (
        pgmm.fit(glmm("y ~ trait + (1 | g)", data, "poisson", covariance={"g": x})).summary()
        for x in (phylogeny, phylogeny.matrix(species))
    )
    columns = ["estimate", "se", "df"]
    assert found[columns][:2].to_numpy() == pytest.approx(dense_one[columns][:2].to_numpy(), 0.02)
    assert found["df"][:2].to_numpy() == pytest.approx([4, 4], abs=0.2)  # genera less coefficients
