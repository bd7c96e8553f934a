"""The public data sets, against fits by an independent program."""

import json

import numpy as np
import pytest
from conftest import DATA

import pgmm

CASES = json.loads((DATA / "reference.json").read_text())
FITS = [(name, kind) for name in CASES for kind in ("exact", "laplace") if kind in CASES[name]]


def declare(case):
    data = pgmm.models.load(case["data"])
    return pgmm.models.glmm(case["formula"], data, case["family"], case["link"])


def flat(stored):
    """Stored values by pgmm's names."""
    values = {"beta": list(stored["beta"].values())}
    for key, sd in stored["sd"].items():
        values.setdefault(f"sd_{key.split(':')[0]}", []).append(sd)
    for key, value in stored.get("family", {}).items():
        name = {"theta": "alpha", "shape": "alpha", "sigma": "sigma"}.get(key, "cutpoints")
        values.setdefault(name, []).append(value)
    return {name: np.squeeze(v) if name != "beta" else np.array(v) for name, v in values.items()}


def point(case):
    stored = case["exact"]["estimate"]
    at = flat(stored)
    for group, corr in stored.get("corr", {}).items():
        at[f"chol_{group}"] = np.linalg.cholesky([[1, corr], [corr, 1]])
    return at


@pytest.mark.parametrize(("name", "kind"), FITS)
def test_fit_matches(name, kind):
    case = CASES[name]
    stored = case[kind]
    fit = pgmm.fit(
        declare(case), pgmm.AGHQ(tol=1e-8) if kind == "exact" else pgmm.Laplace(), reml=False
    )
    assert fit.status == "converged"
    assert fit.log_marginal.value == pytest.approx(stored["loglik"], abs=1e-6)
    errors = flat(stored["se"])
    for key, value in flat(stored["estimate"]).items():
        np.testing.assert_array_less(np.abs(fit.estimates[key].values - value), 1e-3 * errors[key])
        np.testing.assert_allclose(fit.se[key], errors[key], rtol=5e-3)
    for group, corr in stored["estimate"].get("corr", {}).items():
        se = stored["se"]["corr"][group]
        assert fit.estimates[f"corr_{group}"].values[0, 1] == pytest.approx(corr, abs=1e-3 * se)
        assert fit.se[f"corr_{group}"].values[0, 1] == pytest.approx(se, rel=5e-3)


@pytest.mark.parametrize("name", [name for name in CASES if "exact" in CASES[name]])
def test_default_meets_its_tolerance(name):
    fit = pgmm.fit(declare(CASES[name]), reml=False)
    assert fit.log_marginal.value == pytest.approx(CASES[name]["exact"]["loglik"], abs=1e-4)
    assert not fit.messages


@pytest.mark.parametrize("name", [name for name in CASES if "by_nodes" in CASES[name]])
def test_fixed_rules_match_and_know_their_error(name):
    case = CASES[name]
    model, exact = declare(case), case["exact"]["loglik"]
    for nodes, value in case["by_nodes"].items():
        found = pgmm.log_marginal(model, pgmm.AGHQ(nodes=int(nodes)), at=point(case))
        assert found.value == pytest.approx(value, abs=1e-6)
        assert found.error == pytest.approx(abs(value - exact), abs=1e-4)


@pytest.mark.parametrize("name", [name for name in CASES if "by_nodes" in CASES[name]])
def test_conditional_moments_match(name):
    case = CASES[name]
    tree = pgmm.conditional(declare(case), pgmm.AGHQ(tol=1e-8), at=point(case), draws=1)
    (effect,) = tree["mean"].data_vars
    labels = [str(label) for label in tree["mean"][effect[2:]].values]
    for cluster in case["exact"]["clusters"]:
        for moment in ("mean", "sd"):
            found = tree[moment][effect].values[labels.index(cluster["label"])]
            np.testing.assert_allclose(np.ravel(found), cluster[moment], atol=1e-6)


def test_laplace_says_how_far_it_moves_toenail():
    fit = pgmm.fit(pgmm.models.toenail(), pgmm.Laplace(), reml=False)
    assert fit.status == "converged"
    assert "2.1 standard errors" in fit.messages[0]


@pytest.mark.parametrize("nodes", [2, 3, 5])
def test_few_nodes_give_the_standard_errors_of_their_own_objective(nodes):
    model, method = pgmm.models.cbpp(), pgmm.AGHQ(nodes=nodes)
    fit = pgmm.fit(model, method, reml=False)
    top = np.append(fit.estimates["beta"], fit.estimates["sd_herd"])

    def value(x):
        return pgmm.log_marginal(model, method, at={"beta": x[:4], "sd_herd": x[4]}).value

    steps = 1e-3 * np.eye(5)
    hessian = [
        [
            value(top + a + b) - value(top + a - b) - value(top - a + b) + value(top - a - b)
            for a in steps
        ]
        for b in steps
    ]
    expected = np.sqrt(np.diag(np.linalg.inv(-np.array(hessian) / 4e-6)))
    np.testing.assert_allclose(np.append(fit.se["beta"], fit.se["sd_herd"]), expected, rtol=2e-3)
