"""The generated code: its elementary functions, its tails, its threads and its cache."""

import os
import subprocess
import sys

import mpmath as mp
import numpy as np
import oracle
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import pgmm
from pgmm.algebra.calculus import Evaluator, derivative
from pgmm.algebra.expression import symbol
from pgmm.algebra.functions import apply
from pgmm.kernel.codegen.program import build, fingerprint, words
from pgmm.structure.reading import read

X = symbol("x", 0)


def compiled(expression, values):
    def write(w):
        for i in w.range(w.argument("count")):
            w.bind(X, w.array("values")[i])
            w.array("result")[i] = expression

    padded = np.resize(np.asarray(values, float), -len(values) // 8 * -8)
    result = np.empty_like(padded)
    program = build(f"test {fingerprint([expression])}", write)
    program(words({"count": len(padded) // 8, "values": padded, "result": result}))
    return result[: len(values)]


@pytest.mark.parametrize(
    ("name", "truth", "ulps"),
    [
        ("exp", np.exp, 3),
        ("expm1", np.expm1, 4),
        ("log", np.log, 3),
        ("log1p", np.log1p, 4),
        ("sigmoid", special.expit, 5),
        ("softplus", lambda x: -special.log_expit(-x), 6),
    ],
)
def test_elementary_functions_are_good_to_a_few_ulp(rng, name, truth, ulps):
    sizes = np.concatenate([10 ** rng.uniform(-320, 308, 20000), rng.uniform(0, 710, 20000)])
    edges = [0, 1, 5e-324, 709.78, 709.79, 1.7e308, np.inf, np.nan]
    x = np.concatenate([sizes, rng.uniform(0, 2, 20000), edges])
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        expected = truth(x)
    # Results below 1e-307 are flushed to zero.
    np.testing.assert_allclose(compiled(apply(name, X), x), expected, ulps * 2.3e-16, 1e-307)


def test_normal_tails(rng):
    x = np.concatenate([rng.uniform(-40, 40, 4000), -(10 ** rng.uniform(0, 100, 400))])
    np.testing.assert_allclose(compiled(apply("log_ndtr", X), x), special.log_ndtr(x), 1e-13, 1e-15)
    np.testing.assert_allclose(compiled(apply("erfcx", X), abs(x)), special.erfcx(abs(x)), 2e-14)


def ndtr(eta):
    return mp.ncdf(eta), mp.ncdf(-eta)


def cloglog(eta):
    return -mp.expm1(-mp.exp(eta)), mp.exp(-mp.exp(eta))


LINKS = {
    "invprobit": (pm.math.invprobit, ndtr),
    "erf": (lambda eta: 0.5 + 0.5 * pt.erf(eta / np.sqrt(2)), ndtr),
    "logcdf": (lambda eta: pt.exp(pm.logcdf(pm.Normal.dist(), eta)), ndtr),
    "cloglog": (lambda eta: 1 - pt.exp(-pt.exp(eta)), cloglog),
    "expm1": (lambda eta: -pt.expm1(-pt.exp(eta)), cloglog),
    "logit": (pm.math.invlogit, lambda eta: (1 / (1 + mp.exp(-eta)), 1 / (1 + mp.exp(eta)))),
}


def row_derivatives(declare, eta, at=()):
    """Each row's log density and three derivatives in its effect, which is its whole predictor."""
    with pm.Model() as model:
        declare(pm.Normal("u", shape=len(eta)))
    structure = read(model, "u")
    (term,) = (term for term in structure.terms if term.role == "likelihood")
    orders = [term.density]
    for _ in range(3):
        orders.append(derivative(orders[-1], symbol("effect", 0)))
    found = Evaluator(orders)(term.lookup(structure.inputs(np.array(at)), eta))
    return np.array([found[0] + term.constant, *found[1:]]).T


@pytest.mark.parametrize("name", LINKS)
def test_links_keep_their_digits_in_the_tails(name):
    link, chances = LINKS[name]
    eta, y = np.repeat([-40.0, -9, -1, 2, 9, 40], 2), np.tile([0, 1], 6)
    found = row_derivatives(lambda u: pm.Bernoulli("y", link(u), observed=y), eta)
    with mp.workdps(60):
        expected = [
            list(mp.diffs(lambda t, y=y: mp.log(chances(t)[1 - y]), e, 3))
            for e, y in zip(eta, y.tolist(), strict=True)
        ]
    np.testing.assert_allclose(found, np.array(expected, float), rtol=1e-6, atol=1e-12)


@given(st.floats(-6, 40), st.sampled_from([0, 1, 7, 300, 10**6]), st.floats(-2, 2))
def test_counts_keep_their_digits(log_alpha, count, gap):
    y, eta = np.array([count, 3]), np.array([np.log(count + 1) + gap / np.sqrt(count + 1), 1.0])

    def declare(u):
        pm.NegativeBinomial("y", mu=pt.exp(u), alpha=pm.HalfNormal("alpha"), observed=y)

    def exact(t):
        a, mu = mp.exp(log_alpha), mp.exp(t)
        ways = mp.loggamma(count + a) - mp.loggamma(a) - mp.loggamma(count + 1)
        return ways + count * t + a * mp.log(a) - (count + a) * mp.log(mu + a)

    with mp.workdps(80):
        expected = np.array(list(mp.diffs(exact, eta[0], 3)), float)
    found = row_derivatives(declare, eta, [log_alpha])[0]
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12 + 2e-14 * count)


@pytest.mark.parametrize("method", [pgmm.AGHQ(), pgmm.Laplace()], ids=repr)
def test_the_answer_does_not_depend_on_the_threads(rng, monkeypatch, method):
    sizes = [*rng.integers(1, 20, 15000), 5000]
    frame, formula = oracle.simulate(rng, "bernoulli", "logit", sizes, [-0.5, 0.5], 1)
    model, fits = pgmm.models.glmm(formula, frame, "bernoulli"), []
    for threads in (1, 2):
        monkeypatch.setenv("NUMBA_NUM_THREADS", str(threads))
        fits.append(pgmm.fit(model, method))
    assert fits[0].log_marginal == fits[1].log_marginal
    assert fits[0].estimates.equals(fits[1].estimates)
    assert abs(float(fits[0].estimates["beta"][1]) - 0.5) < 4 * float(fits[0].se["beta"][1])


def test_a_shared_or_damaged_cache_gives_the_right_answer(tmp_path, reference):
    script = "import pgmm; print(pgmm.fit(pgmm.models.cbpp(), pgmm.Laplace()).log_marginal.value)"
    environment = os.environ | {"PGMM_CACHE": str(tmp_path)}

    def check(processes):
        command = [sys.executable, "-c", script]
        running = [
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
            for _ in range(processes)
        ]
        for process in running:
            value = float(process.communicate()[0])
            assert value == pytest.approx(reference["cbpp_binomial"]["laplace"]["loglik"], abs=1e-8)

    check(2)
    first, second, third, *others = sorted(tmp_path.iterdir())
    flipped = bytearray(first.read_bytes())
    flipped[len(flipped) // 2] ^= 1
    third.write_bytes(second.read_bytes())
    first.write_bytes(flipped)
    second.write_bytes(second.read_bytes()[:100])
    stamps = [path.stat().st_mtime_ns for path in others]
    check(1)
    assert first.read_bytes() != flipped
    assert stamps == [path.stat().st_mtime_ns for path in others]
