"""``marginalize`` gives an ordinary PyMC model, and ``recover`` its effects."""

import subprocess
import sys

import cloudpickle
import declarations
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from declarations import REFERENCE_LOGLIK, G, M, X
from scipy import optimize, special, stats

import pgmm

PYTHON = pytensor.Mode(linker="py", optimizer="fast_compile")
POINT = {"beta0": -0.4, "beta1": 0.8, "sigma_log__": np.log(1.5)}
LOG_PRIOR = stats.norm.logpdf([-0.4, 0.8], 0, 2.5).sum() + stats.halfnorm.logpdf(1.5, 0, 2)
Y, NOISE = declarations._gaussian_response(4), 0.7


def log_density(model, point=POINT):
    return float(model.compile_logp(jacobian=False, mode=PYTHON)(point))


def tree_of(**draws):
    return xr.DataTree.from_dict(
        {"posterior": xr.Dataset({name: (("chain", "draw"), x) for name, x in draws.items()})}
    )


def linear():
    """One parameter, and a likelihood in closed form."""
    with pm.Model(coords={"site": declarations.LABELS}) as model:
        sigma = pm.HalfNormal("sigma", 2, initval=1.25)
        pm.Deterministic("variance", sigma**2)
        u = pm.Deterministic("u", sigma * pm.Normal("z", dims="site"), dims="site")
        pm.Normal("y", 0.8 * pm.Data("x", X) + u[G], NOISE, observed=Y)
    return model


def linear_log_posterior(sigma):
    covariance = sigma**2 * (G[:, None] == G) + NOISE**2 * np.eye(len(G))
    return stats.multivariate_normal.logpdf(Y, 0.8 * X, covariance) - sigma**2 / 8


@pytest.fixture(scope="module")
def marginal():
    return pgmm.marginalize(linear())


@pytest.mark.parametrize(
    "name", ["non_centred", "data_containers", "with_initvals", "dims_module", "bambi_built"]
)
def test_density_is_the_prior_times_the_marginal_likelihood(name):
    model = declarations.EQUIVALENT[name]()
    before = dict(model.named_vars)
    marginal = pgmm.marginalize(model, pgmm.AGHQ(tol=1e-8))
    point = dict(zip((x.name for x in marginal.value_vars), POINT.values(), strict=True))
    assert log_density(marginal, point) == pytest.approx(REFERENCE_LOGLIK + LOG_PRIOR, abs=1e-7)
    assert model.named_vars == before
    assert set(before.values()).isdisjoint(marginal.named_vars.values())
    steps = [point | {key: value + h} for key, value in point.items() for h in (1e-5, -1e-5)]
    slopes = np.reshape([*map(marginal.compile_logp(mode=PYTHON), steps)], (3, 2)) @ [5e4, -5e4]
    assert marginal.compile_dlogp(mode=PYTHON)(point) == pytest.approx(slopes, abs=1e-6)


def test_names_coords_and_initial_values_are_kept(marginal):
    assert list(marginal.named_vars) == ["sigma", "variance", "log_marginal"]
    assert marginal.coords["site"] == tuple(declarations.LABELS)
    assert marginal.rvs_to_initial_values[marginal["sigma"]] == 1.25


def test_a_parameter_can_be_fixed_by_pymc():
    fixed = pm.do(pgmm.marginalize(declarations.centred()), {"sigma": 1.5})
    found = log_density(fixed, {"beta0": -0.4, "beta1": 0.8})
    prior = LOG_PRIOR - stats.halfnorm.logpdf(1.5, 0, 2)
    assert found == pytest.approx(REFERENCE_LOGLIK + prior, abs=1e-4)


@pytest.mark.parametrize("sampler", ["nutpie", "pymc"])
def test_samplers_find_the_posterior_and_recover_its_effects(marginal, sampler):
    options = {"chains": 2, "cores": 2, "tune": 200, "random_seed": 1, "progressbar": False}
    tree = pm.sample(1000, model=marginal, nuts_sampler=sampler, **options)
    grid = np.linspace(0.3, 5, 100)
    weights = np.exp([linear_log_posterior(sigma) for sigma in grid])
    sigma = tree.posterior["sigma"]
    assert sigma.mean() == pytest.approx(np.average(grid, weights=weights), abs=0.06)

    full = pgmm.recover(marginal, tree, random_seed=1, progressbar=False)
    assert "u" not in tree.posterior
    assert full.posterior["sigma"].equals(sigma)
    assert full.posterior["u"].dims == ("chain", "draw", "site")
    assert full.log_likelihood["y"].shape == (2, 1000, M)
    assert full.posterior.attrs["integration_error"] < 1e-4
    # Given its own sigma, each draw of an effect is normal.
    precision = 5 / NOISE**2 + sigma.values[..., None] ** -2
    mean = np.bincount(G, Y - 0.8 * X) / NOISE**2 / precision
    z = (full.posterior["u"].values - mean) * np.sqrt(precision)
    assert stats.kstest(z.ravel(), "norm").pvalue > 1e-3


def test_find_map_finds_the_marginal_mode(marginal):
    best = optimize.minimize_scalar(lambda s: -linear_log_posterior(s), bounds=(0.3, 5)).x
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        found = pm.find_MAP(model=marginal, progressbar=False)
    assert found["sigma"] == pytest.approx(best, rel=1e-3)


def test_a_new_process_runs_the_pickled_model_and_its_compiled_function(marginal):
    """That process finds the code in PyTensor's disk cache, where an address would be fatal."""
    compiled, point = marginal.compile_logp(jacobian=False), {"sigma_log__": 0.3}
    expected = float(compiled(point))
    script = (
        "import pickle, sys; model, compiled = pickle.load(sys.stdin.buffer);"
        f"print(compiled({point}), model.integral.structure.clusters.count)"
    )
    body = cloudpickle.dumps((marginal, compiled))
    ran = subprocess.run([sys.executable, "-c", script], input=body, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    assert list(map(float, ran.stdout.split())) == pytest.approx([expected, M], rel=1e-12)


def test_new_data_are_refused_or_mentioned():
    model, point = linear(), {"sigma_log__": 0.0}
    marginal = pgmm.marginalize(model)
    before = log_density(marginal, point)
    with pytest.raises(ValueError, match=r"Cannot change 'x'.*marginalize again"):
        pm.set_data({"x": -X}, model=marginal)
    tree = tree_of(sigma=np.ones((1, 5)))
    drawn = pgmm.recover(marginal, tree, random_seed=1, progressbar=False)
    pm.set_data({"x": -X}, model=model)
    with pytest.warns(UserWarning, match="'x' changed in the original"):
        assert log_density(marginal, point) == before
    with pytest.warns(UserWarning, match="'x' changed in the original"):
        assert pgmm.recover(marginal, tree, random_seed=1, progressbar=False).equals(drawn)
    assert log_density(pgmm.marginalize(model), point) < before - 10


@pytest.mark.parametrize(
    ("method", "text"), [(pgmm.AGHQ(), "not good enough"), (pgmm.Laplace(), "varies by")], ids=str
)
def test_recover_says_when_the_integral_was_poor_at_the_draws(method, text):
    marginal = pgmm.marginalize(declarations.centred(), method)
    zeros = np.zeros((1, 8))
    tree = tree_of(beta0=zeros, beta1=zeros, sigma=np.geomspace(1, 300, 8)[None])
    for _ in range(2):  # the first check must not mend what the second looks at
        with pytest.warns(UserWarning, match=text):
            pgmm.recover(marginal, tree, progressbar=False)


def linked(terms):
    rng, row = np.random.default_rng(0), np.arange(120)
    data = pd.DataFrame({"a": row // 4, "b": row % 7, "c": row // 24, "x": rng.normal(size=120)})
    eta = 1.5 * rng.normal(size=30)[data["a"]] + rng.normal(size=7)[data["b"]]
    data["y"] = rng.binomial(1, special.expit(eta))
    return pgmm.models.glmm(f"y ~ x + {terms}", data, "bernoulli")


@pytest.mark.parametrize(
    ("terms", "method", "gap"),
    [
        ("(1 | a) + (1 | b)", pgmm.Laplace(), 1e-7),
        ("(1 | a) + (1 | b)", pgmm.Collapsed(draws=0), 2e-3),  # each chooses its own rules
        ("(1 | a) + (1 | b)", None, 0.03),  # and its own number of draws
        ("(1 | a) + (1 | c)", pgmm.AGHQ(nodes=2), 1e-7),
        ("(1 | a) + (1 | c)", None, 2e-4),
    ],
    ids=str,
)
def test_linked_effects_give_the_integral_and_the_gradient_of_that_value(terms, method, gap):
    model = linked(terms)
    marginal = pgmm.marginalize(model, method)
    raw, structure = pytensor.tensor.dvector(), marginal.integral.structure
    total = marginal.integral.graph(raw)
    function = pytensor.function([raw], [total, pytensor.grad(total, raw)], mode=PYTHON)
    x = np.array([-0.3, 0.2, 0.3, -0.4])
    value, gradient = function(x)
    own = marginal.integral.values(np.linalg.solve(structure.inputs.basis, x)[None])
    assert value == pytest.approx(own.sum(), abs=1e-7)
    at = dict(zip(structure.parameters.shapes, [x[:2], *np.exp(x[2:])], strict=True))
    assert value == pytest.approx(pgmm.log_marginal(model, method, at=at).value, abs=gap)
    slopes = [(function(x + h)[0] - function(x - h)[0]) / 2e-4 for h in 1e-4 * np.eye(4)]
    assert gradient == pytest.approx(slopes, abs=1e-6)
    assert function(np.array([0, 0, np.nan, 0]))[0] == -np.inf


@pytest.mark.filterwarnings("error:.*object mode")
def test_crossed_effects_compile_without_object_mode_and_survive_pickling():
    marginal = pgmm.marginalize(declarations.crossed())
    point = dict.fromkeys((x.name for x in marginal.value_vars), 0.2)
    compiled = marginal.compile_logp(mode="NUMBA")
    copied = cloudpickle.loads(cloudpickle.dumps(marginal))
    assert compiled(point) == pytest.approx(copied.compile_logp(mode=PYTHON)(point), abs=1e-10)


def test_bad_requests_are_refused(marginal):
    with pytest.raises(ValueError, match=r"NUTS\(\) cannot answer marginalize. Use AGHQ"):
        pgmm.marginalize(linear(), pgmm.NUTS())
    with pytest.raises(TypeError, match=r"pgmm\.marginalize returned"):
        pgmm.recover(linear(), tree_of(sigma=np.ones((1, 5))))
    with pytest.raises(ValueError, match="no draws of 'sigma'"):
        pgmm.recover(marginal, tree_of(tau=np.ones((1, 5))))
    with pytest.raises(ValueError, match="'sigma' are NaN, or outside"):
        pgmm.recover(marginal, tree_of(sigma=-np.ones((1, 5))))
