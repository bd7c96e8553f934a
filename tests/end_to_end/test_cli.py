import os
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from pgmm.models.families.family import FAMILIES

import pgmm
from pgmm import cli
from pgmm.inference.errors.options import Ddf

FORMULA = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
FAMILY = ["--family", "binomial"]


@pytest.fixture
def cbpp(tmp_path):
    pgmm.models.load("cbpp").to_csv(tmp_path / "cbpp.csv", index=False)
    return str(tmp_path / "cbpp.csv")


def run(capsys, *arguments):
    try:
        status = cli.main([str(argument) for argument in arguments])
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "pgmm", "compare", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--family" in done.stdout
    assert "numpy" not in done.stderr


def test_every_family_is_offered():
    assert set(cli.FAMILIES) == set(FAMILIES)


def test_the_command_gives_means_and_contrasts_with_the_chosen_errors(cbpp, tmp_path, capsys):
    assert cli.DDFS == get_args(Ddf)
    options = ["--ddf", "between-within", "--robust", "--means", "period", "--contrasts", "period"]
    status, printed, _ = run(capsys, "fit", cbpp, FORMULA, *FAMILY, *options, "--out", tmp_path)
    model = pgmm.models.glmm(FORMULA, pgmm.models.load("cbpp"), "binomial")
    fit = pgmm.fit(model, ddf="between-within", robust=True)
    ends = fit.means("period")["upper"].iloc[0], fit.contrasts("period")["lower"].iloc[0]
    assert status == 0
    for text in (printed, (tmp_path / "fit.html").read_text(encoding="utf-8")):
        assert all(part in text for part in ("p1 - p2", "robust", *(f"{x:.4f}" for x in ends)))
    status, _, error = run(capsys, "fit", cbpp, FORMULA, *FAMILY, "--means", "period | age")
    assert (status, "'age'" in error) == (1, True)


def test_fit_writes_its_result_and_overwrites_nothing(cbpp, tmp_path, capsys, reference):
    out, case = tmp_path / "new" / "folder", reference["cbpp_binomial"]
    status, printed, _ = run(capsys, "fit", cbpp, FORMULA, *FAMILY, "--out", out)
    assert status == 0
    assert str(pgmm.load(out / "fit.nc")) in printed
    before = (out / "fit.html").read_bytes()
    _, printed, _ = run(capsys, "fit", cbpp, FORMULA, *FAMILY, "--method", "Laplace", "--out", out)
    assert "fit-2.html, and kept the earlier files" in printed
    assert (out / "fit.html").read_bytes() == before
    for name, method in (("fit.nc", "exact"), ("fit-2.nc", "laplace")):
        value = pgmm.load(out / name).log_marginal.value
        assert value == pytest.approx(case[method]["loglik"], abs=1e-4)


def test_the_command_takes_every_part_of_a_model_and_tests_its_terms(tmp_path, capsys):
    data = pgmm.models.load("sleepstudy").assign(late=lambda d: d["days"] > 4, w=[1, 2] * 90)
    data.to_csv(path := tmp_path / "sleep.csv", index=False)
    formula, parts = "reaction ~ days + (1 | subject)", {"dispersion": "~ late", "weights": "w"}
    options = ["--family", "gaussian", "--dispersion", "~ late", "--weights", "w"]
    model = pgmm.models.glmm(formula, data, "gaussian", weights_are="precision", **parts)
    for flag, reml in (["--reml", True], ["--no-reml", False]):
        fit, out = pgmm.fit(model, reml=reml), tmp_path / flag
        more = ["--weights-are", "precision", flag, "--out", out]
        _, printed, _ = run(capsys, "fit", path, formula, *options, *more)
        statistic = f"{fit.anova().loc['days', 'F']:.2f}"
        assert pgmm.load(out / "fit.nc").reml == reml
        assert statistic in printed.partition("Terms (type III)")[2]
        assert f"<td>{statistic}</td>" in (out / "fit.html").read_text(encoding="utf-8")


def test_compare_takes_several_methods(cbpp, tmp_path, capsys):
    methods = ["--method", "laplace,aghq:3", "--method", "simpson:8", "--method", "GHQ(nodes=5)"]
    options = [*FAMILY, *methods, "--level", "fit", "--draws", 20, "--out", tmp_path]
    status, printed, _ = run(capsys, "compare", cbpp, FORMULA, *options)
    result = pgmm.load(tmp_path / "comparison.nc")
    names = ["Laplace()", "AGHQ(nodes=3)", "Quadrature(rule=simpson(8))", "GHQ(nodes=5)"]
    assert (status, list(result.summary().index)) == (0, ["AGHQ()", *names])
    assert str(result) in printed
    assert (tmp_path / "comparison.html").read_text(encoding="utf-8").count("<img") == 5


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["fit", "absent.csv", FORMULA, *FAMILY], 1, "absent.csv"),
        (["fit", "{}", "incidence ~ perod + (1 | herd)", "--family", "poisson"], 1, "perod"),
        (["fit", "{}", FORMULA, *FAMILY, "--link", "inverse"], 1, "logit"),
        (["fit", "{}", FORMULA, *FAMILY, "--method", "nuts"], 1, "Use AGHQ()"),
        (["fit", "{}", FORMULA, *FAMILY, "--method", "aghq:0"], 1, "nodes"),
        (["fit", "{}", FORMULA, *FAMILY, "--out", "{}"], 1, "cbpp.csv"),
        (["fit", "{}", FORMULA, *FAMILY, "--method", "magic"], 2, "laplace"),
        (["compare", "{}", FORMULA, *FAMILY, "--level", "all"], 2, "posterior"),
        (["fit", "{}", FORMULA], 2, "--family"),
        ([], 2, "command"),
    ],
)
def test_failure_is_one_line(arguments, status, cause, cbpp, capsys):
    found, printed, error = run(capsys, *(cbpp if x == "{}" else x for x in arguments))
    assert (found, printed, error.count("\n")) == (status, "", 1)
    assert cause in error


def test_a_fit_without_a_maximum_is_a_failure(capsys):
    path = Path(__file__).parents[1] / "data" / "hard" / "complete_separation.csv"
    status, printed, error = run(capsys, "fit", path, "y ~ x + (1 | g)", "--family", "bernoulli")
    assert status == cli.NO_MAXIMUM
    assert "diverged" in printed
    assert "Separation" in error


def test_notes_and_accents_survive_an_ascii_locale(tmp_path):
    data = pgmm.models.load("toenail").head(300).rename(columns={"time": "durée"})
    data["severe"] = data["severe"].map({0: "no", 1: "yes"})
    data.loc[3, "durée"] = None
    data.to_csv(tmp_path / "data.csv", sep=";", decimal=",", index=False)
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    if sys.platform == "win32":  # which takes no encoding from the locale's variables
        ascii_only["PYTHONIOENCODING"] = "ascii"
    arguments = ["data.csv", "severe ~ durée + (1 | patient)", "--family", "bernoulli"]
    done = subprocess.run(
        [sys.executable, "-m", "pgmm", "fit", *arguments, "--out", "."],
        capture_output=True,
        cwd=tmp_path,
        env=os.environ | ascii_only,
    )
    printed = done.stdout.decode("ascii")
    complaints = [x for x in done.stderr.splitlines() if b"g++" not in x]  # that one is PyTensor's
    assert (done.returncode, complaints) == (0, [])
    assert r"  dur\xe9e  " in printed
    page = (tmp_path / "fit.html").read_text(encoding="utf-8")
    assert ">durée<" in page
    for text in (printed, page):
        assert text.count("success") == text.lower().count("dropped") == 1
