"""`fit_many` gives each response what `fit` gives it, from any kind of matrix and anywhere."""

import os
import pickle
import tracemalloc

import joblib
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from scipy import sparse, stats
from scipy.special import expit

import pgmm
from pgmm.inference.many.engine import Refitter

CLUSTERS, SIZE = 14, 8
ROWS = CLUSTERS * SIZE


def design(seed=0):
    rng, g = np.random.default_rng(seed), np.arange(ROWS) // SIZE
    return pd.DataFrame(
        {"g": g, "arm": g % 2, "x": rng.normal(size=ROWS), "h": np.arange(ROWS) % 5}
    )


def draw(family, count, sd=0.6, seed=1):
    rng, data = np.random.default_rng(seed), design()
    sds = sd * (np.arange(count) % 3)  # a third have no variance between clusters
    eta = 0.3 + 0.4 * data[["x"]].to_numpy() + (sds * rng.normal(size=(CLUSTERS, count)))[data["g"]]
    if family == "bernoulli":
        return 1.0 * (rng.random(eta.shape) < expit(eta))
    if family == "gaussian":
        return eta + rng.normal(size=eta.shape)
    return 1.0 * rng.poisson(
        np.exp(eta) * (rng.gamma(1.5, 1 / 1.5, eta.shape) if family == "nb2" else 1)
    )


def glmm(formula, y, family):
    return pgmm.models.glmm(formula, design().assign(y=y), family)


def assert_as_fit(fits, name, alone, close=2e-3):
    """Estimates agree to a small part of a standard error, and errors and tests relatively."""
    ours, theirs = fits.summary().query("response == @name").set_index("term"), alone.summary()
    assert fits.status.sel(response=name) == alone.status
    assert list(ours.index) == list(theirs.index)
    value = fits.log_marginal.sel(response=name)
    assert float(value) == pytest.approx(alone.log_marginal.value, abs=2e-4)
    units = theirs["se"].fillna(1)
    np.testing.assert_allclose(ours["estimate"] / units, theirs["estimate"] / units, atol=close)
    is_fixed = theirs["role"] == "fixed"
    np.testing.assert_allclose(ours["se"][is_fixed], theirs["se"][is_fixed], rtol=close)
    # Two calls of `fit` from different starts differ by 0.3% in the error of a dispersion.
    np.testing.assert_allclose(ours["se"], theirs["se"], rtol=5 * close)
    np.testing.assert_allclose(1 / ours["df"], 1 / theirs["df"], rtol=10 * close, atol=1e-4)
    np.testing.assert_allclose(np.log(ours["p"]), np.log(theirs["p"]), rtol=10 * close, atol=close)


@pytest.fixture(scope="module")
def counts():
    y = draw("poisson", 40)
    model = glmm("y ~ arm + x + (1 | g)", y[:, 0], "poisson")
    return model, y, pgmm.fit_many(model, y)


@pytest.mark.parametrize(
    ("formula", "family", "method", "options"),
    [
        ("y ~ arm + x + (1 | g)", "bernoulli", None, {}),
        ("y ~ arm + x + (1 | g)", "bernoulli", pgmm.Laplace(), {}),
        ("y ~ arm + x + (1 | g)", "nb2", None, {}),
        ("y ~ arm + x + (1 | g)", "poisson", None, {"reml": True}),
        ("y ~ arm + x + (1 | g)", "poisson", pgmm.AGHQ(nodes=11), {"reml": False}),
        ("y ~ arm + x + (x | g)", "gaussian", None, {}),
        ("y ~ arm + x + (1 | g) + (1 | h)", "gaussian", None, {}),
    ],
    ids=repr,
)
def test_each_response_gets_what_fit_gives_it(formula, family, method, options):
    y = draw(family, 6)
    fits = pgmm.fit_many(glmm(formula, y[:, 0], family), y, method, **options)
    assert "boundary" in fits.status
    if method is None and family != "gaussian":  # so that the reference has no error of its own
        method = pgmm.AGHQ(tol=1e-8)
    for i in fits:
        assert_as_fit(fits, i, pgmm.fit(glmm(formula, y[:, i], family), method, **options))


@pytest.mark.parametrize("family", ["bernoulli", "gaussian"])
def test_fits_on_the_boundary_need_no_search_of_their_own(family, monkeypatch):
    y, formula = draw(family, 30, sd=0), f"y ~ arm + x + ({'x' if family == 'gaussian' else 1} | g)"
    alone, estimate = [], Refitter.estimate
    monkeypatch.setattr(Refitter, "estimate", lambda *args: alone.append(1) or estimate(*args))
    assert (pgmm.fit_many(glmm(formula, y[:, 0], family), y).status == "boundary").sum() >= 15
    assert len(alone) <= 2


@settings(max_examples=5, deadline=None, derandomize=True)
@given(chosen=st.lists(st.integers(0, 39), min_size=1, max_size=8))
def test_a_fit_does_not_depend_on_the_other_responses(counts, chosen):
    model, y, fits = counts
    some = pgmm.fit_many(model, y[:, chosen])
    np.testing.assert_allclose(some.estimates["beta"], fits.estimates["beta"][chosen], atol=1e-8)
    np.testing.assert_allclose(some.se["beta"], fits.se["beta"][chosen], rtol=1e-6)


def test_counts_of_any_size_in_many_rows_get_what_fit_gives_them():
    rng, data = np.random.default_rng(2), pd.concat([design()] * 10, ignore_index=True)
    eta = np.array([-2, 3, 16]) + 0.5 * rng.normal(size=(CLUSTERS, 3))[data["g"]]
    for family, noise in {"nb2": rng.gamma(2, 0.5, eta.shape), "poisson": 1}.items():
        y = rng.poisson(np.exp(eta) * noise)
        models = [pgmm.models.glmm("y ~ arm + x + (1 | g)", data.assign(y=x), family) for x in y.T]
        fits = pgmm.fit_many(models[0], y)
        for i, model in enumerate(models):
            assert_as_fit(fits, i, pgmm.fit(model))


def test_a_sparse_matrix_is_never_dense_as_a_whole(monkeypatch):
    data = pd.concat([design()] * 10).assign(y=np.arange(10 * ROWS) % 3)
    model = pgmm.models.glmm("y ~ arm + x + (1 | g)", data, "poisson")
    wide = sparse.random_array((len(data), 10_000), density=0.01, format="csr", rng=0).astype(bool)
    monkeypatch.setattr(Refitter, "records", lambda self, y: self.outcomes.failed(len(y)))
    tracemalloc.start()
    fits = pgmm.fit_many(model, wide, n_jobs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(fits) == 10_000 and peak < 8 * len(data) * 10_000 / 3


@pytest.mark.filterwarnings("ignore:Dropped")
def test_rows_are_those_of_the_data_and_none_is_lost_unsaid(counts):
    y, data = counts[1][:, :2], design()
    data.loc[::9, "x"] = np.nan
    models = [pgmm.models.glmm("y ~ arm + x + (1 | g)", data.assign(y=x), "poisson") for x in y.T]
    assert_as_fit(pgmm.fit_many(models[0], y), 1, pgmm.fit(models[1]))
    with pytest.raises(ValueError, match="no row labelled 0"):
        pgmm.fit_many(counts[0], pd.DataFrame(y, 1 + np.arange(ROWS)))
    gaps = np.where(np.arange(ROWS) < 3, np.nan, y[:, 0])
    with pytest.raises(ValueError, match="missing in 3 rows"):
        pgmm.fit_many(glmm("y ~ x + (1 | g)", gaps, "poisson"), y)


def test_the_figures_show_every_tested_response(counts):
    fits = counts[2]
    table = fits.summary("x")
    others, found = pgmm.plots.volcano(fits, "x").viz["plot"].values[0].lines[:2]
    assert sorted(found.get_xdata()) == sorted(table["estimate"][table["q"] <= 0.05])
    assert len(others.get_xdata()) + len(found.get_xdata()) == 40
    points = pgmm.plots.pvalues(fits, "x").viz["plot"].values[0].lines[-1]
    np.testing.assert_allclose(
        10 ** -np.array(points.get_data()), [np.arange(1, 41) / 41, sorted(table["p"])]
    )
    with pytest.raises(ValueError, match="several terms"):
        pgmm.plots.volcano(fits, "beta")


def test_recovery_has_the_power_of_the_t_test_of_the_clusters_means():
    model = glmm("y ~ arm + (1 | g)", draw("gaussian", 1)[:, 0], "gaussian")
    at = {"beta": [0, 1.2], "sd_g": 1, "sigma": 0.5}
    table = pgmm.study.recovery(model, pgmm.AGHQ(), at=at, replicates=200, random_seed=1, n_jobs=1)
    power, shift = (
        table.set_index("parameter")["power"],
        1.2 / np.sqrt((1 + 0.25 / SIZE) * 4 / CLUSTERS),
    )
    expected = stats.nct.sf(stats.t.isf(0.025, CLUSTERS - 2), CLUSTERS - 2, shift)
    assert power["beta[arm]"] == pytest.approx(expected, abs=3 * np.sqrt(0.25 / 200))
    assert power["beta[Intercept]"] < 0.1 and power[["sd_g", "u_g"]].isna().all()


def test_a_balanced_design_gives_the_t_test_of_the_clusters_means():
    y = draw("gaussian", 30, sd=1.5)
    fits = pgmm.fit_many(glmm("y ~ arm + (1 | g)", y[:, 0], "gaussian"), y)
    means, table = y.reshape(CLUSTERS, SIZE, -1).mean(axis=1), fits.summary("arm")
    inside = table["status"] == "converged"
    assert inside.sum() >= 20
    np.testing.assert_allclose(
        table["estimate"], means[1::2].mean(0) - means[::2].mean(0), atol=1e-6
    )

    expected = stats.ttest_ind(means[1::2], means[::2]).pvalue
    np.testing.assert_allclose(table["p"][inside], expected[inside], rtol=1e-3)
    np.testing.assert_allclose(table["df"][inside], CLUSTERS - 2, rtol=1e-3)


def by_hand(y, keep=slice(None), prior=pm.Normal):
    data = design()[keep]
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=CLUSTERS)
        eta = pm.Normal("a") + prior("b") * data["x"].to_numpy() + u[data["g"].to_numpy()]
        pm.Poisson("y", pm.math.exp(eta), observed=y[keep].astype(int))
    return model


def test_hard_responses_do_not_stop_the_others(counts):
    model, y, easy = counts
    hard = pd.DataFrame(y[:, :5], columns=["zeros", "gaps", "none", "separated", "easy"])
    hard["zeros"], hard["none"] = 0.0, np.nan
    hard.loc[::7, "gaps"] = np.nan
    hard.loc[design()["arm"] == 1, "separated"] = 0
    fits = pgmm.fit_many(model, hard)
    assert fits.status.values[[0, 2, 3]].tolist() == ["diverged", "failed", "diverged"]
    assert fits.log_marginal[4] == pytest.approx(float(easy.log_marginal[4]), abs=1e-9)
    alone = pgmm.fit(glmm("y ~ arm + x + (1 | g)", hard["gaps"], "poisson"))
    assert_as_fit(fits, "gaps", alone)
    assert fits["gaps"].bic == pytest.approx(alone.bic, abs=1e-3)
    assert fits["gaps"].predict().index.equals(alone.predict().index)
    assert "Separation" in fits["separated"].messages[0]
    with pytest.raises(ValueError, match="missing"):
        fits["none"]

    fits = pgmm.fit_many(by_hand(y[:, 0]), hard)
    assert_as_fit(fits, "easy", pgmm.fit(by_hand(y[:, 4])))
    assert_as_fit(fits, "gaps", pgmm.fit(by_hand(y[:, 1], hard["gaps"].notna().to_numpy())))


def test_a_coefficient_with_a_bounded_prior_is_fitted_to_each_response(counts):
    y = counts[1][:, :2]
    fits = pgmm.fit_many(by_hand(y[:, 0], prior=pm.HalfNormal), y)
    assert_as_fit(fits, 1, pgmm.fit(by_hand(y[:, 1], prior=pm.HalfNormal)))


@pytest.mark.parametrize("value", [-1, 0.5, np.inf])
def test_a_value_outside_the_support_is_named_before_any_work(counts, value, tmp_path):
    model, y, _ = counts
    bad = pd.DataFrame(y).add_prefix("gene")
    bad.loc[17, "gene33"] = value
    with pytest.raises(ValueError, match=f"'gene33' has {value} in row 17, which is outside"):
        pgmm.fit_many(model, bad, folder=tmp_path)
    assert not any(tmp_path.iterdir())


def test_more_successes_than_trials_are_outside_the_support():
    with pytest.raises(ValueError, match="response 0 has 15 in row 0"):
        pgmm.fit_many(pgmm.models.cbpp(), np.full((56, 2), 15))


def test_a_wrong_matrix_is_refused(counts):
    model, y, _ = counts
    for message, matrix in {
        "Transpose it": y.T,
        "have 112 rows": y[1:],
        "use pgmm.fit": y[:, 0],
        "'name' do not": pd.DataFrame(y).assign(name="a"),
        "several columns named 'a'": pd.DataFrame(y[:, :2], columns=["a", "a"]),
    }.items():
        with pytest.raises(ValueError, match=message):
            pgmm.fit_many(model, matrix)


def test_every_kind_of_matrix_gives_the_same_fits(counts, monkeypatch):
    array = pytest.importorskip("dask.array")
    model, y, fits = counts
    monkeypatch.setattr("pgmm.study.columns._SLAB", 1000)
    for matrix in (
        pd.DataFrame(y).sample(frac=1, random_state=0),
        sparse.csr_matrix(y.astype(np.int16)),
        sparse.coo_array(y),
        array.from_array(y, chunks=(50, 13)),
    ):
        assert_frame_equal(pgmm.fit_many(model, matrix).summary(), fits.summary(), rtol=1e-6)


def test_q_is_benjamini_and_hochbergs_for_each_term(counts):
    table = counts[2].summary()
    for term in ("beta[arm]", "beta[x]"):
        p, q = table[table["term"] == term][["p", "q"]].to_numpy().T
        expected = [min(len(p) * t / (p <= t).sum() for t in p[p >= own]) for own in p]
        np.testing.assert_allclose(q, expected)
    assert table.query("term == 'sd_g'")["q"].isna().all()
    assert "40" in repr(counts[2])


def test_saved_and_pickled_fits_are_whole(counts, tmp_path):
    model, y, fits = counts
    fits.save(tmp_path / "fits.nc")
    loaded = pgmm.load(tmp_path / "fits.nc")
    assert_frame_equal(loaded.summary(), fits.summary(), check_exact=True)
    assert loaded.estimates.identical(fits.estimates) and loaded.status.identical(fits.status)
    with pytest.raises(ValueError, match="responses=responses"):
        loaded[3]
    assert_as_fit(fits, 3, pgmm.load(tmp_path / "fits.nc", model, responses=y)[3])
    assert_as_fit(fits, 3, pickle.loads(pickle.dumps(fits))[3])
    with pytest.raises(ValueError, match="have changed"):
        pgmm.load(tmp_path / "fits.nc", model, responses=y[::-1])[3]


def test_an_interrupted_run_does_only_what_is_missing(counts, tmp_path, monkeypatch):
    (model, y, fits), fitted, whole = counts, [], Refitter.records

    def counted(self, responses):
        fitted.append(len(responses))
        if len(fitted) == 2:
            fitted[-1] = 0
            raise KeyboardInterrupt
        return whole(self, responses)

    monkeypatch.setattr(Refitter, "records", counted)
    with pytest.raises(KeyboardInterrupt):
        pgmm.fit_many(model, y, folder=tmp_path)
    assert_frame_equal(pgmm.fit_many(model, y, folder=tmp_path).summary(), fits.summary())
    assert sum(fitted) == 40
    with pytest.raises(ValueError, match="differs in responses"):
        pgmm.fit_many(model, y[::-1], folder=tmp_path)


def test_a_cluster_fits_blocks_where_they_lie_and_survives_a_lost_worker(counts, tmp_path):
    distributed, array = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    model, y, fits = counts

    def read(block, here=os.getpid()):  # noqa: B008
        assert os.getpid() != here
        if (tmp_path / "run" / "study.json").exists() and not (tmp_path / "lost").exists():
            (tmp_path / "lost").touch()
            os._exit(1)
        return block

    lazy = array.from_array(y, chunks=(-1, 20)).map_blocks(read, meta=y[:0, :0])
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        distributed.Client(cluster),
    ):
        found = [pgmm.fit_many(model, lazy, folder=tmp_path / "run")]
        with distributed.get_task_stream() as stream, joblib.parallel_config(backend="dask"):
            found.append(pgmm.fit_many(model, sparse.csc_array(y)))
    assert (tmp_path / "lost").exists()
    keys = [str(task["key"]) for task in stream.data]
    assert len(keys) > 2 and sum(key.startswith("design") for key in keys) == 1
    for each in found:
        assert_frame_equal(each.summary(), fits.summary(), rtol=1e-6)


def test_each_column_is_transformed_as_the_formula_says():
    y = np.exp(draw("gaussian", 3))
    y[5, 1] = np.nan
    model = glmm("log(y) ~ arm + (1 | g)", y[:, 0], "gaussian")
    fits = pgmm.fit_many(model, y)
    for i in fits:
        assert_as_fit(fits, i, pgmm.fit(glmm("y ~ arm + (1 | g)", np.log(y[:, i]), "gaussian")))
    with pytest.raises(ValueError, match="has -2 in row 0, which is outside the support"):
        pgmm.fit_many(model, np.full((ROWS, 1), -2.0))


def test_labels_that_match_none_of_the_data_are_refused():
    names = [f"s-{i}" for i in range(ROWS)]
    y = pd.DataFrame(draw("poisson", 2), names)
    model = pgmm.models.glmm("y ~ x + (1 | g)", design().set_axis(names).assign(y=y[0]), "poisson")
    for responses in (y.rename(index=lambda x: x.replace("-", ".")), y.set_axis(["s"] * ROWS)):
        with pytest.raises(ValueError, match=r"Its first label is 's(\.0)?'"):
            pgmm.fit_many(model, responses)


def test_the_interaction_of_an_arm_without_counts_has_no_sign():
    data = design().assign(sex=design()["g"] // 2 % 2)
    y = draw("poisson", 6) * (1 - data[["arm"]].to_numpy())
    model = pgmm.models.glmm("y ~ arm * sex + (1 | g)", data.assign(y=y[:, 0] + 1), "poisson")
    fits = pgmm.fit_many(model, y)
    assert (fits.summary("arm")["estimate"] == -np.inf).all()
    assert fits.summary("arm:sex")["estimate"].isna().all()
    assert all("Separation" in reason for reason in fits.reasons.values)


def test_a_failure_keeps_its_reason_and_a_programming_error_is_raised(monkeypatch):
    y = np.column_stack([np.repeat(np.arange(CLUSTERS) ** 2, SIZE), np.full(ROWS, np.nan)])
    model = glmm("y ~ arm + (1 | g)", draw("gaussian", 1)[:, 0], "gaussian")
    fits = pgmm.fit_many(model, y)
    assert list(fits.status.values) == ["diverged", "failed"]
    assert "does not vary within" in fits.reasons.values[0]
    assert fits.reasons.values[1] == "All of its values are missing."
    assert fits.summary("arm")["p"].isna().all()
    monkeypatch.setattr(Refitter, "estimate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pgmm.fit_many(model, y)
