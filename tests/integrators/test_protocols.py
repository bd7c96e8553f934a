"""What every method and every integral promises: new methods, copies, threads and forks."""

import copy
import gc
import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import declarations
import joblib
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pgmm
from pgmm.integrators.base import Integrator
from pgmm.integrators.clusters.framed import RuleIntegral
from pgmm.integrators.design import check_rule
from pgmm.integrators.joint.tree import build_tree
from pgmm.integrators.sampler import Sampler
from pgmm.kernel import ops
from pgmm.kernel.codegen import program
from pgmm.kernel.rows.rules import sinh_rule
from pgmm.structure.reading import read

AT = {"beta0": -0.4, "beta1": 0.8, "sigma": 1.5}
QUIET = {"progressbar": False}


@dataclass(frozen=True, repr=False)
class Trapezoid(Integrator):
    step: float = 0.2

    def check(self, structure):
        check_rule(self, structure, nodes=round(14 / self.step))

    def bind(self, structure):
        return RuleIntegral(structure, sinh_rule(self.step, 30, structure.clusters.dimension))


def linked(is_crossed):
    rng = np.random.default_rng(1)
    inner = np.repeat(np.arange(24), 5)
    outer = rng.integers(6, size=120) if is_crossed else inner // 4
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sd_u"), shape=24)
        v = pm.Normal("v", 0, pm.HalfNormal("sd_v"), shape=6)
        eta = pm.Normal("beta") + u[inner] + v[outer]
        pm.Poisson("y", pm.math.exp(eta), observed=rng.poisson(1 + inner % 5 + outer))
    return model


def test_a_method_defined_here_works_in_every_verb():
    model, method, exact = declarations.centred(), Trapezoid(), declarations.REFERENCE_LOGLIK
    assert pgmm.describe(model).methods["Trapezoid"] is None
    assert "crossed" in pgmm.describe(linked(is_crossed=True)).methods["Trapezoid"]
    assert pgmm.log_marginal(model, method, at=AT).value == pytest.approx(exact, abs=1e-6)

    def answers(method):
        sd = pgmm.conditional(model, method, at=AT, draws=5, **QUIET)["sd"]["u"]
        evidence = pgmm.log_evidence(model, method, random_seed=1, **QUIET)
        return [*sd.values, pgmm.fit(model, method, **QUIET).aic], evidence.value

    (ours, our_evidence), (theirs, their_evidence) = answers(method), answers(pgmm.AGHQ())
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert our_evidence == pytest.approx(their_evidence, abs=0.05)

    marginal = pgmm.marginalize(model, method, **QUIET)
    logp = marginal.compile_logp(marginal.potentials, mode="FAST_COMPILE")
    point = {"beta0": -0.4, "beta1": 0.8, "sigma_log__": np.log(1.5)}
    assert logp(point) == pytest.approx(exact, abs=1e-6)
    assert any(isinstance(node.op, ops.RunRoutine) for node in logp.f.maker.fgraph.apply_nodes)


def test_a_sampler_defined_here_gives_the_likelihood_and_the_effects():
    y = np.array([-1.0, 0.5, 2.0])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", 0, pm.HalfNormal("sd"), shape=3), 1, observed=y)

    @dataclass(frozen=True, repr=False)
    class Conjugate(Sampler):
        def sample(self, model, request):
            share = 1 / (1 + request.fixed["sd"] ** -2)
            drawn = {
                "u": request.rng.normal(share * y, share**0.5, (request.chains, request.draws, 3))
            }
            tree = build_tree(model, drawn, {})
            return SimpleNamespace(
                tree=tree, unconstrained=drawn, messages=(), compile_seconds=0, run_seconds=0
            )

        def evidence(self, draws, rng):
            raise NotImplementedError

    options = {"at": {"sd": 1.0}, "effects": ["u"], "random_seed": 1}
    found = pgmm.log_marginal(model, Conjugate(), **options)
    assert found.value == pytest.approx(stats.norm.logpdf(y, 0, 2**0.5).sum(), abs=0.02)
    means = pgmm.conditional(model, Conjugate(), **options)["mean"]["u"]
    assert means.values == pytest.approx(y / 2, abs=0.05)
    assert pgmm.describe(model, effects=["u"]).methods["Conjugate"] is None


CASES = {
    "AGHQ": (declarations.centred, pgmm.AGHQ()),
    "GVA": (declarations.centred, pgmm.GVA()),
    "Simpson": (declarations.centred, pgmm.Quadrature(pgmm.quadrature.simpson(16))),
    "nested": (lambda: linked(is_crossed=False), pgmm.AGHQ()),
    "crossed": (lambda: linked(is_crossed=True), pgmm.Laplace()),
}


@pytest.fixture(scope="module", params=CASES)
def integral(request):
    declare, method = CASES[request.param]
    structure = read(declare())
    return method.at(structure, structure.start)


def test_refining_and_checking_leave_an_integral_as_it_is(integral):
    here, far = integral.structure.start, integral.structure.start + 1.5
    before = integral.values(far[None]).copy()
    finer = integral.refined(far)
    integral.reference(far)
    integral.values(here[None])
    assert integral.values(far[None]) == pytest.approx(before, abs=1e-5)  # as the modes are
    assert finer.refined(far) is finer


def test_an_integral_serves_threads_and_survives_pickling(integral, rng):
    thetas = integral.structure.start + rng.normal(0, 0.3, (24, len(integral.structure.start)))

    def slopes(integral, each=map):
        return np.array([*each(lambda theta: integral.expand(theta).gradient, thetas)])

    expected = slopes(pickle.loads(pickle.dumps(integral)))
    with ThreadPoolExecutor(4) as pool:
        assert slopes(integral, pool.map) == pytest.approx(expected, abs=1e-5)


def test_threads_fit_at_the_same_time():
    frames = [pgmm.models.load("cbpp").iloc[skipped:] for skipped in range(6)]

    def aic(frame):
        formula = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
        return pgmm.fit(pgmm.models.glmm(formula, frame, "binomial"), **QUIET).aic

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(aic, frames)) == [aic(frame) for frame in frames]


def fitted():
    return pgmm.fit(pgmm.models.cbpp(), **QUIET)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_fit_outlives_the_original(duplicate):
    original = fitted()
    effects, predicted = original.effects(), original.predict()
    other = duplicate(original)
    del original
    gc.collect()
    [np.full(size, np.nan) for size in range(1, 3000)]  # so that freed memory is written over
    assert other.effects().to_numpy() == pytest.approx(effects.to_numpy(), abs=1e-6)
    assert other.predict().to_numpy() == pytest.approx(predicted.to_numpy(), abs=1e-6)
    assert other.simulate(random_seed=1, **QUIET).sizes["draw"] == 1


def test_a_fit_comes_back_from_another_process():
    def work():
        return pgmm.fit(pgmm.models.cbpp(), progressbar=False)

    (fit,) = joblib.Parallel(2)([joblib.delayed(work)()])
    expected = fitted().confint("sd_herd", **QUIET)[["lower", "upper"]].to_numpy()
    found = fit.confint("sd_herd", **QUIET)[["lower", "upper"]].to_numpy()
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_compiles_can_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("PGMM_CACHE", str(tmp_path))
    is_compiling = threading.Event()

    def slowly(writer):
        is_compiling.set()
        threading.Event().wait(0.3)

    thread = threading.Thread(target=program.build, args=("slow", slowly))
    thread.start()
    is_compiling.wait()
    child = multiprocessing.get_context("fork").Process(
        target=program.build, args=("quick", lambda writer: None), daemon=True
    )
    child.start()
    child.join(60)
    thread.join()
    assert child.exitcode == 0
