"""The simulation studies, their runner and their figures."""

import os
from functools import partial

import declarations
import joblib
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import pgmm
from pgmm.kernel.codegen.program import compile_seconds
from pgmm.study import coverage, recovery, runner

small = partial(coverage, [8, 12], [6], replicates=8, random_seed=1, n_jobs=1)
AT = {"mean": 1.0, "sd": 1.0, "noise": 0.5}
CLUSTERS, SIZE = 40, 4


def linear(size=SIZE):
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=CLUSTERS)
        y = np.random.default_rng(0).normal(size=(size, CLUSTERS))
        pm.Normal("y", pm.Normal("mean") + u, pm.HalfNormal("noise"), observed=y)
    return model


@pytest.fixture(scope="module")
def recovered():
    return recovery(linear(), [pgmm.Laplace()], at=AT, replicates=200, random_seed=1, n_jobs=1)


def test_coverage_matches_a_published_cell():
    table = coverage([80], [40], replicates=150, random_seed=1, n_jobs=1).set_index("interval")
    published = pd.Series({"naive": 0.876, "adjusted": 0.895, "mixture": 0.934})
    assert (table["coverage_all"] - published).abs().max() < 0.03
    assert ((table["coverage"] - published).abs() < 4 * table["se"]).all()
    assert not table["failed"].any()


def test_with_large_clusters_naive_covers_the_centred_effect_and_the_predictor():
    table = coverage(10, 320, replicates=150, random_seed=1, n_jobs=1).set_index("interval")
    naive = table.loc["naive"]
    assert naive["coverage_all"] < 0.62 and table.loc["adjusted", "coverage_all"] > 0.82
    assert naive["coverage_centred"] == pytest.approx(0.9, abs=0.04)
    assert naive["coverage_predictor"] == pytest.approx(0.9, abs=0.04)


def test_failed_fits_are_counted_and_shown_and_boundary_fits_are_not_failures():
    table = coverage([2], [2], replicates=12, random_seed=1, n_jobs=1)
    failed, boundary = table.loc[0, ["failed", "boundary"]]
    assert failed > 0 and boundary > 0 and failed + boundary <= 12
    ax = pgmm.plots.coverage(table).viz["plot"].values[0]
    assert f"{failed} failed" in ax.texts[0].get_text()
    assert ax.images[0].get_clim() == pytest.approx((0.862, 0.938), abs=1e-4)


def test_recovery_matches_the_theory_of_a_balanced_linear_model(recovered):
    table = recovered.set_index("parameter")
    shrunk = 1 / (1 + SIZE / 0.25)
    expected = {
        "mean": np.sqrt((1 + 0.25 / SIZE) / CLUSTERS),
        "noise": 0.5 / np.sqrt(2 * CLUSTERS * (SIZE - 1)),
        "u": np.sqrt(shrunk + (1 - shrunk) / CLUSTERS),
    }
    for name, rmse in expected.items():
        row = table.loc[name]
        assert abs(row["bias"]) < 3.5 * row["bias_se"]
        assert row["rmse"] == pytest.approx(rmse, abs=3.5 * row["rmse_se"])
        assert row["coverage"] == pytest.approx(0.9, abs=3.5 * row["coverage_se"])
    assert table.loc["mean", "bias_se"] == pytest.approx(expected["mean"] / 200**0.5, rel=0.2)
    assert len(pgmm.plots.recovery(recovered).viz["plot"]) == 3


def test_recovery_shows_the_bias_of_pql_and_compiles_once():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"y": rng.integers(2, size=600), "g": np.arange(600) // 3})
    model = pgmm.models.glmm("y ~ 1 + (1 | g)", data, "bernoulli")
    methods, at = [pgmm.AGHQ(), pgmm.PQL()], {"beta": [0.0], "sd_g": 2.0}
    run = partial(recovery, model, methods, at=at, n_jobs=1)
    run(replicates=2, random_seed=0)
    before = compile_seconds()
    bias = run(replicates=20, random_seed=1).set_index(["method", "parameter"])["bias"]
    assert compile_seconds() == before
    assert bias["PQL()", "sd_g"] < -0.6 and abs(bias["AGHQ()", "sd_g"]) < 0.2


def test_recovery_can_simulate_from_a_singular_covariance():
    at = {"beta0": 0.0, "beta1": 1.0, "chol": [1.0, 0.5, 0.0]}
    model = declarations.correlated_slopes_centred()
    table = recovery(model, pgmm.Laplace(), at=at, replicates=3, random_seed=1, n_jobs=1)
    assert np.isfinite(table.set_index("parameter").loc["b", "rmse"])


def test_a_cell_does_not_depend_on_the_rest_of_the_grid():
    alone = coverage([12], [6], replicates=8, random_seed=1, n_jobs=1)
    assert_frame_equal(small().iloc[3:].reset_index(drop=True), alone, check_exact=True)
    assert not small(random_seed=2).equals(small())


def test_a_dask_cluster_gives_the_same_tables(tmp_path):
    distributed = pytest.importorskip("distributed")
    refit = partial(recovery, linear(), pgmm.Laplace(), at=AT, replicates=8, random_seed=1)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        distributed.Client(cluster),
        distributed.get_task_stream() as stream,
        joblib.parallel_config(backend="dask"),
    ):
        tables = small(n_jobs=-1), refit()
    assert len(stream.data) >= 24
    assert_frame_equal(tables[0], small(), check_exact=True)
    assert_frame_equal(tables[1], refit(n_jobs=1), check_exact=True)


def test_local_workers_give_the_same_numbers_even_if_one_is_lost(tmp_path):
    def draw(rng, parent=os.getpid()):  # noqa: B008
        if os.getpid() != parent and not (tmp_path / "lost").exists():
            (tmp_path / "lost").touch()
            os._exit(1)
        return rng.random(2)

    alone, shared = (
        runner.Runner(16, 1, n_jobs, None, False).run({}, {(): runner.Cell(draw, 1)})[()]
        for n_jobs in (1, 2)
    )
    assert (tmp_path / "lost").exists()
    np.testing.assert_array_equal(alone, shared)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(stop=st.integers(0, 14), seed=st.none() | st.integers(0, 9))
def test_an_interrupted_study_repeats_no_finished_work(tmp_path_factory, stop, seed):
    folder, drawn = tmp_path_factory.mktemp("study"), []

    def run(limit):
        def draw(rng):
            if len(drawn) == limit:
                raise KeyboardInterrupt
            drawn.append(rng.random(1))
            return drawn[-1]

        return runner.Runner(15, seed, 1, folder, False).run({}, {(): runner.Cell(draw, 1)})[()]

    with pytest.raises(KeyboardInterrupt):
        run(stop)
    np.testing.assert_array_equal(run(None), drawn)
    assert len(np.unique(drawn)) == 15


def test_damaged_and_missing_files_are_made_again(tmp_path):
    whole = small(folder=tmp_path)
    first, second, third, *_ = sorted(tmp_path.glob("*.npy"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-9])
    third.write_bytes(b"")
    assert_frame_equal(small(folder=tmp_path), whole, check_exact=True)


def test_the_folder_of_another_study_is_refused(tmp_path):
    run = partial(recovery, methods=[pgmm.Laplace()], replicates=2, n_jobs=1, folder=tmp_path)
    assert_frame_equal(run(linear(), at=AT), run(linear(), at=AT))
    for different, call in {
        "model": partial(run, linear(5), at=AT),
        "at": partial(run, linear(), at=AT | {"sd": 2}),
        "random_seed": partial(run, linear(), at=AT, random_seed=5),
        "study": partial(small, folder=tmp_path),
    }.items():
        with pytest.raises(ValueError, match=f"different study: it differs in {different}"):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicates": 0}, "replicates"),
        ({"prob": 90}, "prob"),
        ({"clusters": [10, 1]}, "one cluster"),
        ({"clusters": []}, "clusters"),
        ({"cluster_sizes": [2.5]}, "whole number"),
        ({"cluster_sizes": [10**7]}, "limit"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"method": pgmm.NUTS()}, "AGHQ"),
    ],
)
def test_impossible_settings_are_refused_before_any_work(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        coverage(**{"clusters": [10], "cluster_sizes": [10]} | options, folder=tmp_path)
    assert not any(tmp_path.iterdir())


def test_recovery_checks_its_arguments_before_any_work(tmp_path):
    with pytest.raises(ValueError, match="no value for 'noise'"):
        recovery(linear(), [pgmm.AGHQ()], at={"mean": 0, "sd": 1}, folder=tmp_path)
    with pytest.raises(ValueError, match="methods is empty"):
        recovery(linear(), [], at=AT, folder=tmp_path)
    assert not any(tmp_path.iterdir())
