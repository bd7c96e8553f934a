"""The plain PyTensor engine is the kernel's oracle, and PyMC's compiled logp is the reading's."""

import declarations as d
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pgmm
from pgmm.algebra import translate
from pgmm.algebra.functions import exp
from pgmm.integrators.symbolic.interpreter import compiled
from pgmm.integrators.symbolic.quadrature import (
    LogJoint,
    ModeAndHessian,
    adaptive_hermite,
)
from pgmm.structure.reading import read

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
DECLARED = d.EQUIVALENT | d.SUPPORTED
# Those whose gradient is compared too: building its graph takes about a second.
DIFFERENTIATED = ("correlated_slopes_centred", "empty_cluster", "gamma_frailty")
RULE, AT, QUIET = pgmm.AGHQ(nodes=5, engine="pytensor"), d.REFERENCE_POINT, {"progressbar": False}


@pytest.mark.parametrize("name", DECLARED)
def test_the_engines_agree_in_every_cluster(name):
    structure = read(DECLARED[name]())
    theta, kernel, plain = (
        structure.generic_theta,
        pgmm.AGHQ(5).bind(structure),
        RULE.bind(structure),
    )
    assert plain.values(theta[None]) == pytest.approx(kernel.values(theta[None]), abs=1e-8)
    if name in DIFFERENTIATED:
        expected = kernel.expand(theta, False).gradient
        assert plain.expand(theta, False).gradient == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("name", d.SUPPORTED)
def test_the_reading_is_pymcs_compiled_density(name, rng):
    """The reading's effects may be standardised, so PyMC's density gains that map's Jacobian."""
    model = DECLARED[name]()
    structure = read(model)
    theta, effects = structure.generic_theta, rng.normal(0, 0.3, structure.effects.size)
    values = [model.rvs_to_values[rv] for rv in structure.roles.effects]

    def unconstrained(effects):
        natural = structure.values(theta, effects)
        return [
            natural[rv.name] if model.rvs_to_transforms[rv] is None else np.log(natural[rv.name])
            for rv in structure.roles.effects
        ]

    def flat(effects):
        return np.concatenate([x.ravel() for x in unconstrained(effects)])

    point = dict(zip((x.name for x in values), unconstrained(effects), strict=True))
    for key, raw in structure.parameters.split(structure.inputs.basis @ theta).items():
        point[model.rvs_to_values[model[key]].name] = raw
    density = model.logp([*structure.roles.likelihood, *structure.roles.effects])
    inputs = [x for x in model.value_vars if x.name in point]
    expected = compiled(inputs, density)(**point)
    slopes = [flat(effects + unit) - flat(effects) for unit in np.eye(len(effects))]
    expected += np.linalg.slogdet(slopes)[1]
    assert structure.log_joint(theta, effects) == pytest.approx(expected, abs=1e-8)


def test_a_planted_wrong_rewrite_is_refused(monkeypatch):
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sigma"), shape=d.M)
        pm.Poisson("y", pt.exp2(1 + u[d.G]), observed=d.Y)
    monkeypatch.setitem(translate._SPELLED, type(pt.exp2.scalar_op), lambda x: exp(0.69 * x))
    with pytest.raises(pgmm.StructureError, match="differs from PyMC's log density"):
        pgmm.fit(model, **QUIET)
    monkeypatch.undo()
    assert pgmm.describe(model).clusters == d.M


def test_the_mode_op_and_laplace_are_differentiable_twice():
    """For one Poisson count, ``h(u) = y u - exp(u) - t u^2 / 2``."""
    t, u, counts = pt.tensor(shape=(1,)), pt.tensor(shape=(2, 1)), np.array([0.0, 7.0])
    op = ModeAndHessian(LogJoint(t, u, (counts[:, None] * u - pt.exp(u) - t * u * u / 2)[:, 0]))
    value = adaptive_hermite(op, t, np.zeros((2, 1)), 1).log_integral.sum()
    slope = pt.grad(value, t)[0]
    found = compiled([t], [value, slope, pt.grad(slope, t)[0]])([0.8])

    def laplace(t):
        u = counts / t - special.lambertw(np.exp(counts / t) / t).real
        return sum(counts * u - np.exp(u) - t * u**2 / 2 + np.log(2 * np.pi / (np.exp(u) + t)) / 2)

    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(laplace), 14, (0.6, 1.0))
    assert found == pytest.approx([fitted.deriv(k)(0.8) for k in range(3)], abs=1e-7)


@pytest.mark.parametrize("engine", ["pytensor", "kernel"])
def test_a_node_that_fails_a_check_spoils_only_its_own_cluster(engine):
    """Under a log link the last cluster's outer nodes have probabilities above one."""
    counts, u = np.array([1, 4, 7]), np.linspace(-5, 1, 20_001)
    with pm.Model() as model:
        effect = pm.Normal("u", 0, pm.HalfNormal("sigma"), shape=3)
        pm.Binomial("y", 9, pt.exp(effect - 1), observed=counts)
    density = stats.binom.pmf(counts[:, None], 9, np.exp(u - 1)) * stats.norm.pdf(u, 0, 0.5)
    structure = read(model)
    found = pgmm.AGHQ(25, engine=engine).bind(structure).values(np.log([[0.5]]))[0]
    assert found == pytest.approx(np.log(np.trapezoid(density, u)), abs=5e-3)


@pytest.mark.parametrize("method", [RULE, pgmm.Laplace(engine="pytensor")], ids=repr)
def test_the_verbs_give_the_kernels_answers(method):
    model, twin = d.centred(), pgmm.AGHQ(nodes=getattr(method, "nodes", 1))
    for reml in (None, False, True):
        plain, kernel = (pgmm.fit(model, m, reml=reml, **QUIET) for m in (method, twin))
        assert plain.status == kernel.status == "converged"
        assert plain.log_marginal.value == pytest.approx(kernel.log_marginal.value, abs=1e-8)
        for part in ("estimates", "se"):
            found, expected = (getattr(fit, part) for fit in (plain, kernel))
            if reml is None and part == "se":  # an sd's error then rests on each engine's quadratic
                found, expected = found.drop_vars("sigma"), expected.drop_vars("sigma")
            expected = expected.to_dataarray().values
            assert found.to_dataarray().values == pytest.approx(expected, abs=2e-3)
    plain, kernel = (
        pgmm.conditional(model, m, at=AT, random_seed=1, **QUIET) for m in (method, twin)
    )
    for part in ("mean", "sd"):
        assert plain[part]["u"].values == pytest.approx(kernel[part]["u"].values, abs=1e-7)
    ours, theirs = (
        tree["posterior"]["u"].quantile([0.2, 0.8], ("chain", "draw")) for tree in (plain, kernel)
    )
    assert ours.values == pytest.approx(theirs.values, abs=0.1)


def test_the_marginal_model_is_a_graph_of_the_models_own_density():
    marginal = pgmm.marginalize(d.centred(), RULE, **QUIET)
    logp = marginal.compile_logp(marginal.potentials, mode="FAST_COMPILE")
    point = {"beta0": -0.4, "beta1": 0.8, "sigma_log__": np.log(1.5)}
    expected = pgmm.log_marginal(d.centred(), pgmm.AGHQ(nodes=5), at=AT).value
    assert logp(point) == pytest.approx(expected, abs=1e-8)
    assert any(isinstance(node.op, ModeAndHessian) for node in logp.f.maker.fgraph.apply_nodes)


def test_what_the_engine_needs_is_named():
    with pytest.raises(ValueError, match=r"AGHQ\(nodes=9, engine='pytensor'\)"):
        pgmm.AGHQ(engine="pytensor")
    with pytest.raises(ValueError, match="engine must be"):
        pgmm.Laplace(engine="jax")
    with pytest.raises(pgmm.StructureError, match=r"no independent clusters.*default engine"):
        pgmm.fit(d.crossed(), pgmm.Laplace(engine="pytensor"))
