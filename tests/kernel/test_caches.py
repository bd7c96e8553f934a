"""New constants share their programs, and what is kept of programs is bounded."""

import gc
import os
import weakref

import declarations as d
import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytest
from scipy import stats

import pgmm
from pgmm.algebra.expression import node, symbol
from pgmm.kernel.codegen import program
from pgmm.kernel.rows import kernel


def test_new_constants_compile_nothing_and_give_their_own_likelihood():
    y, u = d.X + d.G / 5, np.linspace(-8, 8, 1601)
    built = []
    for nu, sigma in [(4, 1.3), (3, 0.7), (5.5, 2.1), (30, 0.9), (7, 2.0)]:
        with pm.Model() as model:
            effect = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=d.M)
            pm.StudentT("y", nu=nu, mu=pm.Normal("a") + effect[d.G], sigma=sigma, observed=y)
        found = pgmm.log_marginal(model, pgmm.AGHQ(tol=1e-8), at={"sd": 0.8, "a": 1.0})
        rows = stats.t.pdf(y[:, None], nu, 1 + u, sigma).reshape(d.M, d.N_PER, -1)
        expected = np.log(np.trapezoid(rows.prod(axis=1) * stats.norm.pdf(u, 0, 0.8), u)).sum()
        assert found.value == pytest.approx(expected, abs=1e-7)
        built.append(kernel.program.cache_info().misses)
    assert len(set(built)) == 1


def test_the_disk_keeps_the_programs_that_were_used_last(tmp_path, monkeypatch):
    monkeypatch.setenv("PGMM_CACHE", str(tmp_path))
    monkeypatch.setattr(program, "MAX_STORED", 10)
    (tmp_path / "mine.kernel").write_text("not pgmm's")
    written = []
    for i in range(25):
        for path in tmp_path.iterdir():  # so that coarse clocks still tell the files' ages apart
            os.utime(path, (path.stat().st_atime - 10, 0))
        program.build("often", lambda writer: written.append("often"))
        program.build(f"once {i}", lambda writer: None)
        assert len(list(tmp_path.iterdir())) <= 11
    assert written == ["often"]
    assert (tmp_path / "mine.kernel").exists()


def test_a_program_that_is_dropped_unloads_its_code(tmp_path, monkeypatch):
    monkeypatch.setenv("PGMM_CACHE", str(tmp_path))
    kept, dropped = (program.build(name, lambda writer: None) for name in ("kept", "dropped"))
    code = weakref.ref(dropped._loaded)
    dropped.itself = dropped  # so that the collector frees its parts, in any order
    del dropped
    gc.collect()
    assert code() is None
    kept({})
    assert kernel.program.cache_info().maxsize is not None


def test_editing_an_array_in_place_leaves_the_kept_graphs_alone():
    def declared(x):
        with pm.Model() as model:
            u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=d.M)
            pm.Bernoulli("y", logit_p=pm.Normal("b") * x + u[d.G], observed=d.Y)
        return model

    x, at = d.X + 0.25, {"sd": 1.0, "b": 0.7}
    expected = pgmm.log_marginal(declared(x), at=at).value
    x[:] = 0
    assert pgmm.log_marginal(declared(d.X + 0.25), at=at).value == pytest.approx(expected)


def test_a_users_op_whose_gradient_changes_gets_a_new_program():
    def fingerprint(factor):
        class Soft(ps.UnaryScalarOp):
            def pullback(self, inputs, outputs, cotangents):
                return [factor * cotangents[0] / ps.sqrt(1 + inputs[0] ** 2)]

        return program.fingerprint([node("foreign", (symbol("effect", 0),), Soft(), (-9, 9))])

    assert fingerprint(1) != fingerprint(2)
