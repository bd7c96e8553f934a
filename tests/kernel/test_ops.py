"""The graphs that run the kernel's routines."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import declarations
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.gradient import verify_grad
from scipy import stats

from pgmm import AGHQ, GHQ, GVA, Laplace, Quadrature
from pgmm.algebra.expression import node, symbol
from pgmm.algebra.functions import FUNCTIONS
from pgmm.integrators.graph import inputs_graph
from pgmm.kernel import ops
from pgmm.quadrature import legendre
from pgmm.structure.reading import read
from pgmm.structure.terms.inputs import Inputs

PYTHON = pytensor.Mode(linker="py", optimizer="fast_compile")
RAW = np.array([-0.4, 0.8, np.log(1.5)])  # the declarations' reference point
METHODS = [AGHQ(nodes=1), AGHQ(nodes=3), AGHQ(nodes=15), AGHQ(), GHQ(), GVA()]
METHODS += [Quadrature(legendre(20))]


def graph_of(model, method, raw):
    """The function from raw values to the clusters' graph, with the rules made good at ``raw``."""
    structure = read(model)
    return method.at(structure, np.linalg.solve(structure.inputs.basis, raw)).graph


def evaluate(function, point):
    x = pt.dvector()
    return pytensor.function([x], function(x), mode=PYTHON)(point)


def uneven():
    """A cluster large enough for a pack of its own, small ones, and one with no rows."""
    rng = np.random.default_rng(3)
    group = np.repeat(np.arange(10), [300, 1, 2, 3, 4, 5, 6, 7, 8, 9])
    x, y = rng.normal(size=len(group)), rng.integers(2, size=len(group))
    with pm.Model() as model:
        beta0, beta1 = pm.Normal("beta0"), pm.Normal("beta1")
        u = pm.Normal("u", 0, pm.HalfNormal("sigma"), shape=11)
        pm.Bernoulli("y", logit_p=beta0 + beta1 * x + u[group], observed=y)
    return model


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_each_clusters_gradient_matches_differences(method, rng):
    verify_grad(graph_of(uneven(), method, RAW), [RAW], rng=rng, mode=PYTHON, rel_tol=1e-5)


@pytest.mark.parametrize("method", [Laplace(), AGHQ(nodes=3)], ids=repr)
def test_gradient_for_vector_effects(method, rng):
    model = declarations.correlated_slopes_centred()
    raw = rng.normal(0, 0.3, 5)
    verify_grad(graph_of(model, method, raw), [raw], rng=rng, mode=PYTHON, rel_tol=1e-5)


@pytest.mark.parametrize("method", [AGHQ(tol=1e-8), Quadrature(legendre(60))], ids=repr)
def test_graph_gives_the_reference_likelihood(method):
    values = evaluate(graph_of(declarations.centred(), method, RAW), RAW)
    assert values.shape == (declarations.M,)
    assert values.sum() == pytest.approx(declarations.REFERENCE_LOGLIK, abs=1e-7)


def test_compiled_graph_sweeps_once_needs_no_python_and_is_safe_in_threads(rng):
    x = pt.dvector()
    total = graph_of(declarations.centred(), AGHQ(nodes=15), RAW)(x).sum()
    outputs = [total, pt.grad(total, x)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*object mode")
        compiled = pytensor.function([x], outputs, mode="NUMBA")
    nodes = compiled.maker.fgraph.toposort()
    assert sum(isinstance(node.op, ops.RunRoutine) for node in nodes) == 1

    points = RAW + rng.normal(size=(40, 3))
    shared = [variable.get_value() for variable in compiled.get_shared()]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda point: compiled.vm.jit_fn(point, *shared), points))
    interpreted = pytensor.function([x], outputs, mode=PYTHON)
    for point, pair in zip(points, found, strict=True):
        assert np.hstack(pair) == pytest.approx(np.hstack(interpreted(point)), abs=1e-9)


@pytest.fixture(scope="module")
def gaussian():
    x = pt.dvector()
    graphs = [graph_of(declarations.gaussian(), m, np.zeros(4))(x) for m in (Laplace(), GVA())]
    return pytensor.function([x], [graph.sum() for graph in graphs], mode=PYTHON)


@given(st.lists(st.floats(-2, 2), min_size=4, max_size=4))
def test_gaussian_response_is_integrated_exactly(gaussian, raw):
    (beta0, beta1), (sigma, noise) = raw[:2], np.exp(raw[2:])
    same = declarations.G[:, None] == declarations.G
    covariance = sigma**2 * same + noise**2 * np.eye(declarations.N)
    y = declarations._gaussian_response(4)
    exact = stats.multivariate_normal.logpdf(y, beta0 + beta1 * declarations.X, covariance)
    assert gaussian(np.array(raw)) == pytest.approx([exact, exact], rel=1e-9)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_of_the_parameters_has_a_graph(name):
    arity = 3 if name == "switch" else 1
    arity += name in ("pow", "logaddexp", "lt", "le", "eq", "and", "or")
    args = tuple(symbol("theta", i) for i in range(arity))
    inputs = Inputs(np.eye(3), [node(name, args, None, (-np.inf, np.inf))], np.zeros(0, int), 1)
    x = pt.dvector()
    function = pytensor.function([x], inputs_graph(inputs, x), mode=PYTHON)
    for point in np.array([[0.7, 1.3, 2], [-0.4, 2, 1], [0, 0, 3], [-45, 1, 0], [9, 0, 0]]):
        with np.errstate(all="ignore"):
            assert function(point) == pytest.approx(inputs(point), rel=1e-9, nan_ok=True)
