"""Bambi's models, later changes to a fit's data, and single precision."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from scipy import stats

import pgmm
from pgmm.structure.pymc.entry import as_pymc
from pgmm.structure.reading import read

GROUP, DAY = np.divmod(np.arange(120), 10)
RNG = np.random.default_rng(0)
Y = RNG.normal(250 + 10 * DAY + RNG.normal(0, 10, 12)[GROUP], 10)
DATA = pd.DataFrame({"y": Y, "day": DAY, "g": GROUP.astype(str), "arm": RNG.choice([*"abc"], 120)})


@pytest.fixture(scope="module")
def bmb():
    return pytest.importorskip("bambi")


def exact(intercept, slope, sd, sigma):
    covariance = sd**2 * (GROUP[:, None] == GROUP) + sigma**2 * np.eye(120)
    return stats.multivariate_normal(intercept + slope * DAY, covariance).logpdf(Y)


def test_a_bambi_model_answers_in_bambis_parameters(bmb, tmp_path):
    spec = bmb.Model("y ~ day + (1|g)", DATA)
    at = {"Intercept": 250, "day": 10, "1|g_sigma": 9, "sigma": 11}
    assert pgmm.log_marginal(spec, at=at).value == pytest.approx(exact(*at.values()), abs=1e-8)
    fit = pgmm.fit(spec)
    slope, intercept = np.polyfit(DAY, Y, 1)  # the design is balanced
    assert float(fit.estimates["Intercept"]) == pytest.approx(intercept, abs=1e-4)
    fit.save(tmp_path / "fit.nc")
    assert pgmm.load(tmp_path / "fit.nc", spec).predict().equals(fit.predict())

    tree = pgmm.posterior(spec, draws=250, random_seed=1)
    ours = tree.posterior["mu"].values.copy()
    spec.predict(tree)
    assert tree.posterior["mu"].values == pytest.approx(ours, rel=1e-10)
    assert ours.mean() == pytest.approx(intercept + slope * DAY.mean(), abs=0.5)


@pytest.mark.parametrize(
    "case", ["student", "flat", "bounded", "uncentred", "sigma", "categorical"]
)
def test_bambis_posterior_density_is_kept(bmb, case):
    priors = {
        "student": bmb.Prior("StudentT", nu=3, mu=280, sigma=5),
        "flat": bmb.Prior("Flat"),
        "bounded": bmb.Prior("Uniform", lower=100, upper=400),
    }
    formula, options = "y ~ day + arm + offset(day) + (1|g)", {}
    if case in priors:
        options["priors"] = {"Intercept": priors[case]}
    elif case == "uncentred":
        options["center_predictors"] = False
    elif case == "sigma":
        formula = bmb.Formula(formula, "sigma ~ day")
    elif case == "categorical":
        formula, options["family"] = "arm ~ day + y + (1|g)", "categorical"
    spec = bmb.Model(formula, DATA, **options)
    spec.set_alias({"mu": {"Intercept": "start"}} if case == "sigma" else {})
    ours, theirs = as_pymc(spec), spec.backend.model
    assert as_pymc(ours) is ours

    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        point = {name: x + 0.01 for name, x in theirs.initial_point().items()}
        expected = theirs.compile_logp()(point)
        if case == "bounded":
            point["Intercept_centered_interval__"] = point.pop("Intercept_interval__")
            values = ours.replace_rvs_by_values([ours["Intercept_centered"] - ours["Intercept"]])
            shift = ours.compile_fn(values[0], inputs=ours.value_vars, on_unused_input="ignore")
            means = DAY.mean() + (DATA["arm"] != "a").mean()
            assert shift(point) == pytest.approx(0.01 * means)
        elif case == "categorical":
            point["Intercept"] -= DAY.mean() * point["day"] + Y.mean() * point["y"]
        elif case != "uncentred":
            shift = 0.01 * (DAY.mean() + (DATA["arm"] != "a").mean())
            point["start" if case == "sigma" else "Intercept"] -= shift
        if case == "sigma":
            point["sigma_Intercept"] -= 0.01 * DAY.mean()
        assert ours.compile_logp()(point) == pytest.approx(expected, rel=1e-12)


def test_bambis_inner_model_says_that_its_intercept_is_centred(bmb):
    spec = bmb.Model("y ~ day + (1|g)", DATA)
    spec.build()
    with pytest.warns(UserWarning, match="pass the bambi.Model itself"):
        estimates = pgmm.fit(spec.backend.model).estimates
    assert "Intercept" not in estimates and "Intercept" in spec.backend.model.named_vars
    assert float(estimates["Intercept_centered"]) == pytest.approx(Y.mean(), abs=1e-4)


def by_hand(x, group, y, hold=lambda name, values: values):
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sd", 10), shape=12)
        mean = pm.Normal("a", 250, 50) + pm.Normal("b") * hold("x", x) + u[hold("group", group)]
        pm.Normal("y", mean, pm.HalfNormal("sigma", 10), observed=hold("seen", y))
    return model


def answers(fit):
    tables = fit.summary(), fit.predict(), fit.effects(), fit.residuals(20, random_seed=1)
    simulated = fit.simulate(random_seed=1)["y"].values
    return [*(table.to_csv() for table in tables), simulated.tolist(), repr(fit)]


@pytest.mark.parametrize("kind", ["constants", "containers", "formula"])
def test_a_fit_is_a_snapshot(kind):
    def declare():
        frame = pd.DataFrame({"x": DAY / 1, "group": GROUP.copy(), "y": Y.copy()})
        arrays = [DAY / 1, GROUP.copy(), Y.copy()]
        if kind == "formula":
            return pgmm.models.glmm("y ~ x + offset(x) + (1 | group)", frame, "gaussian"), frame
        return by_hand(*arrays, *([pm.Data] if kind == "containers" else [])), arrays

    model, data = declare()
    fit = pgmm.fit(model)
    if kind == "formula":
        data.iloc[:60] = 3
    else:
        for array in data:
            array[:60] = 3
    pm.set_data({x.name: x.get_value() * 0 for x in model.data_vars}, model=model)
    pm.Deterministic("later", 2 * model.free_RVs[0], model=model)
    assert answers(fit) == answers(pgmm.fit(declare()[0]))


@pytest.mark.parametrize("family", ["gaussian", "ordinal"])
def test_a_formula_does_not_depend_on_floatx(family):
    def density():
        model = pgmm.models.glmm(
            "day ~ y + (y | g)", DATA, family, priors={"beta": pm.Normal.dist()}
        )
        structure = read(model)
        return structure.log_joint(structure.generic_theta, structure.effects_start + 0.1)

    with pytensor.config.change_flags(floatX="float32"):
        single = density()
    assert single == pytest.approx(density(), rel=1e-7)


def test_single_precision_models_are_fitted_in_double():
    with pytensor.config.change_flags(floatX="float32"):
        model = by_hand(DAY.astype("float32"), GROUP, Y)
        found = pgmm.log_marginal(model, at={"a": 250, "b": 10, "sd": 9, "sigma": 11})
        fit = pgmm.fit(model)
    assert found.value == pytest.approx(exact(250, 10, 9, 11), rel=1e-7)
    assert float(fit.estimates["b"]) == pytest.approx(np.polyfit(DAY, Y, 1)[0], rel=1e-6)
