"""Bad input is refused in the user's own names."""

import declarations as d
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from declarations import G, M, X, Y

import pgmm

POINT = d.REFERENCE_POINT


def model_with(x=X, y=Y, group=G, family=pm.Bernoulli, containers=True):
    with pm.Model() as model:
        if containers:
            x, group = pm.Data("dose", x), pm.Data("ward", group)
        u = pm.Normal("u", 0, pm.HalfNormal("sigma"), shape=M)
        eta = pm.Normal("beta0") + pm.Normal("beta1") * x + u[group]
        family("ill", pm.math.sigmoid(eta), observed=pm.Data("seen", y) if containers else y)
    return model


def changed(values, to):
    return np.where(np.arange(len(values)) == 7, to, values)


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ({"beta0": 0, "sigma": 1}, "no value for 'beta1'"),
        (POINT | {"sigmaa": 1}, "'sigmaa', which is not a parameter"),
        (POINT | {"z": np.zeros(M)}, "'z'.*integrated out"),
        (POINT | {"sigma": -1}, r"at\['sigma'\] is -1"),
        (POINT | {"beta0": np.nan}, r"at\['beta0'\] is nan"),
        (POINT | {"beta0": np.inf}, r"at\['beta0'\] is inf"),
        (POINT | {"beta0": [1, 2]}, r"at\['beta0'\] has the shape"),
        (POINT | {"beta0": "low"}, r"at\['beta0'\]"),
        (POINT | {"icc": 0.9}, r"at\['icc'\].*Deterministic"),
    ],
)
def test_bad_point(at, message):
    with pytest.raises(ValueError, match=message):
        pgmm.log_marginal(d.deterministic_wrappers(), at=at)


def test_a_labelled_point_goes_by_its_labels():
    model = pgmm.models.cbpp()
    fit = pgmm.fit(model)
    backwards = fit.estimates.isel(term=slice(None, None, -1))
    series = {"beta": backwards["beta"].to_series(), "sd_herd": float(backwards["sd_herd"])}
    for at in (backwards, series):
        assert pgmm.log_marginal(model, at=at).value == pytest.approx(fit.log_marginal.value)
    wrong = xr.DataArray(np.zeros(4), {"term": list("abcd")})
    with pytest.raises(ValueError, match=r"at\['beta'\].*'Intercept'"):
        pgmm.log_marginal(model, at=series | {"beta": wrong})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": changed(Y, 2)}, r"'ill'.*outside the support.*position 7 \(2\)"),
        ({"y": changed(Y, 2), "containers": False}, "'ill'.*outside the support"),
        ({"y": 0 * Y + 2}, "'ill'.*outside the support"),
        ({"y": changed(Y, -1), "family": pm.Poisson}, r"'ill'.*position 7 \(-1\)"),
        ({"y": changed(Y, 0.5), "family": pm.Poisson}, r"'ill'.*position 7 \(0.5\)"),
        ({"y": changed(Y + 1.0, -1), "family": pm.Exponential}, r"'ill'.*position 7 \(-1\)"),
        ({"x": changed(X, np.inf)}, "'dose'.*position 7"),
        ({"x": changed(X, np.nan), "containers": False}, "covariate of 'ill'.*position 7"),
        ({"group": changed(G, M)}, "'ward' into 'u' holds 12"),
        ({"group": changed(G, -1)}, "'ward' into 'u' holds -1.*missing label"),
    ],
)
@pytest.mark.parametrize("method", [pgmm.AGHQ(), pgmm.NUTS(), pgmm.ADVI()], ids=repr)
def test_bad_data(arguments, message, method):
    with pytest.raises(ValueError, match=message):
        pgmm.posterior(model_with(**arguments), method)


def test_new_data_of_the_wrong_length():
    model = model_with()
    pm.set_data({"dose": X[:40]}, model=model)
    with pytest.raises(ValueError, match=r"'ill'.*'dose' \(40,\)"):
        pgmm.fit(model)


def test_no_random_effect():
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 1, shape=M)[G], observed=Y)
    with pytest.raises(pgmm.StructureError, match=r"no random effect.*'a'.*effects="):
        pgmm.fit(model)
    assert pgmm.log_marginal(model, at={}, effects="a").value < 0
    assert pgmm.fit(model, effects="a").status == "converged"


def test_doubtful_effects_are_listed():
    with pm.Model() as model:
        a, b = pm.Normal("a", 1, 5, shape=M), pm.Normal("b", 1, 5, shape=M)
        eta = (pm.Normal("s") * a + pm.Normal("t") * b)[G]
        pm.Bernoulli("y", logit_p=eta, observed=Y)
    with pytest.raises(pgmm.StructureError, match="'a' and 'b'"):
        pgmm.describe(model)
    with pytest.raises(pgmm.StructureError, match="'c' is not one"):
        pgmm.describe(model, effects=["c"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: pgmm.AGHQ(nodes=0),
        lambda: pgmm.AGHQ(nodes=2.5),
        lambda: pgmm.AGHQ(tol=0),
        lambda: pgmm.GHQ(nodes=-1),
        lambda: pgmm.Quadrature(pgmm.quadrature.hermite(5)),
    ],
)
def test_impossible_settings(make):
    with pytest.raises(ValueError, match=r"nodes|tol|finite range"):
        make()


def test_a_method_must_be_a_value():
    with pytest.raises(TypeError, match=r"pgmm.AGHQ\(\)"):
        pgmm.fit(d.centred(), "laplace")


def test_past_the_budget_of_nodes(rng):
    frame = pd.DataFrame(rng.normal(size=(60, 5)), columns=list("yabce")).assign(g=G)
    with pytest.raises(pgmm.StructureError, match=r"budget.*Laplace\(\) or GVA\(\)"):
        pgmm.fit(pgmm.models.glmm("y ~ (a + b + c | g)", frame, "gaussian"), pgmm.AGHQ(nodes=25))
    with pytest.raises(pgmm.StructureError, match=r"5 effects.*Collapsed\(\) or GVA\(\)"):
        pgmm.fit(pgmm.models.glmm("y ~ (a + b + c + e | g)", frame, "gaussian"), pgmm.AGHQ())


def test_a_reading_that_cannot_be_checked_is_refused():
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=M)
        pm.Normal("y", u[G], pm.Normal("noise") - 50, observed=X)
    with pytest.raises(ValueError, match="initval"):
        pgmm.describe(model)
