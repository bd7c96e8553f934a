"""Saved results."""

import datetime as dt
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmm.models import glmm, load

import pgmm
from pgmm.results import storage

STORED = Path(__file__).parents[1] / "data" / "fit-format-1.nc"
FORMULA = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
ATOMS = st.text() | st.integers() | st.dates() | st.booleans() | st.none() | st.floats(-9, 9)


def model(change=lambda data: data):
    return glmm(FORMULA, change(load("cbpp")), "binomial")


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.text(min_size=1), st.lists(ATOMS | st.tuples(ATOMS, ATOMS), max_size=4))
def test_any_name_and_label_survives(tmp_path_factory, name, labels):
    path, dim = tmp_path_factory.mktemp("saved") / "x.nc", f"a/b {name}"
    values = np.arange(len(labels), dtype=float)
    group = xr.Dataset(
        {f"1|g {name}": (dim, values), "labels": (dim, np.fromiter(labels, object, len(labels)))},
        {"é": pd.to_datetime(["2020-01-01 10:00:00.5", None]), dim: values},
        {name: {"labels": labels, 1: dt.timedelta(1)}},
    )
    storage.write({"AGHQ(tol=0.1)": group}, path, "comparison")
    kind, groups = storage.read_groups(path)
    assert kind == "comparison"
    xr.testing.assert_identical(groups["/AGHQ(tol=0.1)"], group)


@pytest.mark.parametrize(
    "method", [pgmm.GVA(), pgmm.Quadrature(pgmm.quadrature.legendre(20))], ids=repr
)
def test_a_loaded_fit_is_like_the_original(tmp_path, method):
    def renamed(data):
        return data.assign(herd=data["herd"].map("é/{}|<b>".format))

    fit = pgmm.fit(model(renamed), method)
    fit.save(tmp_path / "fit.nc")
    bare, whole = pgmm.load(tmp_path / "fit.nc"), pgmm.load(tmp_path / "fit.nc", model(renamed))
    assert (str(bare), bare._repr_html_()) == (str(fit), fit._repr_html_())
    assert (bare.method, bare.log_marginal) == (method, fit.log_marginal)
    xr.testing.assert_identical(bare.estimates, fit.estimates)
    for table in (
        lambda x: x.summary(robust=True),
        lambda x: x.cov(),
        lambda x: x.effects(prob=0.5),
        lambda x: x.confint(method="wald"),
    ):
        pd.testing.assert_frame_equal(table(bare), table(fit))
    pd.testing.assert_frame_equal(whole.predict(), fit.predict())
    with pytest.raises(ValueError, match="model=model"):
        bare.predict()


def test_a_file_of_the_first_format_still_loads():
    fit = pgmm.load(STORED, model())
    assert fit.aic == pytest.approx(194.05256, abs=1e-4)  # as in glmmTMB 1.1.14
    assert fit.confint("sd_herd")["upper"].item() == pytest.approx(np.exp(0.095258), abs=1e-4)
    assert pgmm.load(STORED).effects().loc[("u_herd", 1), "sd"] == pytest.approx(0.39392, abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.iloc[1:],
        lambda data: data.assign(herd=data["herd"] + 1),
        lambda data: data.assign(size=data["size"] + (data.index == 7)),
    ],
)
def test_another_model_is_refused(change):
    with pytest.raises(ValueError, match="not the model that was fitted"):
        pgmm.load(STORED, model(change))


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused(tmp_path, share):
    content = STORED.read_bytes()
    (tmp_path / "cut.nc").write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match="truncated"):
        pgmm.load(tmp_path / "cut.nc")


@pytest.mark.parametrize(
    ("attrs", "message"), [({}, "not a pgmm result"), ({"pgmm_format": 3}, "newer pgmm")]
)
def test_a_foreign_or_newer_file_is_refused(tmp_path, attrs, message):
    xr.Dataset({"x": ("row", [1])}, attrs=attrs).to_netcdf(tmp_path / "x.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match=message):
        pgmm.load(tmp_path / "x.nc")


def test_running_out_of_room_raises_and_leaves_the_old_files(tmp_path):
    pytest.importorskip("resource")
    code = f"""
import resource
import pgmm
fit, report = pgmm.load({str(STORED)!r}), pgmm.plots.report
report(fit, "whole.html")  # which fills the caches of fonts and of bytecode
for limit in (0, 3000, 15000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for write, name in ((fit.save, "old.nc"), (lambda path: report(fit, path), "old.html")):
        try:
            write(name)
        except OSError as error:
            print(error.filename)
"""
    for name in ("old.nc", "old.html"):
        (tmp_path / name).write_bytes(b"old")
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout.split()) == (0, [b"old.nc", b"old.html"] * 3), done.stderr
    (tmp_path / "whole.html").unlink()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old", b"old"]


def test_a_flipped_bit_in_any_number_or_label_is_noticed(tmp_path):
    fit, path = pgmm.load(STORED), tmp_path / "fit.nc"
    fit.save(path)
    whole = path.read_bytes()
    arrays = fit.estimates["beta"], fit.se["sd_herd"], fit.cov(), fit.effects()["mean"]
    saved = [x.to_numpy().ravel()[:1].tobytes() for x in arrays]
    for piece in (*saved, f"{fit.log_marginal.value!r}"[3:].encode(), b"Intercept"):
        damaged = bytearray(whole)
        damaged[whole.index(piece)] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            pgmm.load(path)


def test_every_type_of_number_matches_its_checksum(tmp_path):
    values = np.array([[0, 1], [1, 0]]).T
    group = xr.Dataset({kind: (("a", "b"), values.astype(kind)) for kind in "?bBiqQfd"})
    group["odd"] = "c", [np.nan, -np.nan, np.inf, -0.0]
    group["scalar"], group["none"] = 1.5, ("e", np.zeros(0))
    storage.write({"/a/b": group}, tmp_path / "x.nc", "fit")
    xr.testing.assert_identical(storage.read_groups(tmp_path / "x.nc")[1]["/a/b"], group)
