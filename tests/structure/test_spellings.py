"""However a model is written, it has one likelihood."""

import declarations as d
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from declarations import N_PER, G, M, N, X, Y

import pgmm

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
POINT = d.REFERENCE_POINT
RENAMED = {
    "precision": {"beta0": -0.4, "beta1": 0.8, "tau": 1.5**-2},
    "design_matrix": {"beta": [-0.4, 0.8], "sigma": 1.5},
    "bambi_built": {"Intercept": -0.4, "x": 0.8, "1|site_sigma": 1.5},
}
EXACT = pgmm.AGHQ(tol=1e-9)


@pytest.mark.parametrize("name", d.EQUIVALENT)
def test_equivalent_spellings_have_the_reference_likelihood(name):
    model = d.EQUIVALENT[name]()
    assert tuple(pgmm.describe(model).effects) == d.EFFECTS[name]
    found = pgmm.log_marginal(model, EXACT, at=RENAMED.get(name, POINT))
    assert found.value == pytest.approx(d.REFERENCE_LOGLIK, abs=1e-8)


def normal(sigma, shape=M, name="u"):
    return pm.Normal(name, 0, sigma, shape=shape)


def joined(sigma):
    return pt.concatenate([normal(sigma, 5), normal(sigma, M - 5, "v")])[G]


def filled(sigma):
    u, rows = normal(sigma), pt.zeros(N)
    for j in range(M):
        rows = rows[j * N_PER : (j + 1) * N_PER].set(u[j])
    return rows


def chosen(sigma):
    u, v = normal(sigma, 6), normal(sigma, 6, "v")
    return pt.where(G < 6, u[G % 6], v[G % 6])


def scanned(sigma):
    u = normal(sigma)
    return pytensor.scan(lambda j, u: u[j], pt.as_tensor(G), non_sequences=u, return_updates=False)


# Each gives the effect of every row.
SHIFTS = {
    "repeat": lambda s: pt.repeat(normal(s), N_PER),
    "repeat_counts": lambda s: pt.repeat(normal(s), np.bincount(G)),
    "tile_and_transpose": lambda s: pt.tile(normal(s), (N_PER, 1)).T.ravel(),
    "column_vector": lambda s: normal(s, (M, 1))[G, 0],
    "two_way_index": lambda s: normal(s, (3, 4))[G // 4, G % 4],
    "reshaped": lambda s: normal(s, (4, 3)).T.reshape((M,))[G],
    "take": lambda s: pt.take(normal(s), G),
    "reversed": lambda s: normal(s)[::-1][G],
    "negative_index": lambda s: normal(s)[G - M],
    "rolled": lambda s: pt.roll(normal(s), 3)[G],
    "spare_effects": lambda s: normal(s, 2 * M)[::2][G],
    "concatenated": joined,
    "set_in_a_loop": filled,
    "incremented": lambda s: pt.zeros(N)[np.arange(N)].inc(normal(s)[G]),
    "chosen_by_data": chosen,
    "masked_sum": lambda s: (np.eye(M)[G] * normal(s)).sum(axis=1),
    "row_times_matrix": lambda s: normal(s) @ np.eye(M)[G].T,
    "einsum": lambda s: pt.einsum("ij,j->i", np.eye(M)[G], normal(s)),
    "outer": lambda s: pt.outer(normal(s), pt.ones(N_PER)).flatten(),
    "kron": lambda s: pt.linalg.kron(pt.eye(M), pt.ones((N_PER, 1))) @ normal(s),
    "broadcast_to": lambda s: pt.broadcast_to(normal(s)[:, None], (M, N_PER)).reshape((-1,)),
    "stacked": lambda s: pt.stack([normal(s)] * N_PER, axis=1).ravel(),
    "divided": lambda s: (normal(1) / (1 / s))[G],
    "subtracted": lambda s: -normal(s)[G],
    "diagonal_covariance": lambda s: pm.MvNormal("u", np.zeros(M), s**2 * np.eye(M))[G],
    "diagonal_factor": lambda s: pm.MvNormal("u", pt.zeros(M), chol=pt.diag(s * pt.ones(M)))[G],
    "diagonal_precision": lambda s: pm.MvNormal("u", np.zeros(M), tau=pt.eye(M) / s**2)[G],
    "batched_mvnormal": lambda s: pm.MvNormal("u", [0.0], s**2 * pt.eye(1), shape=(M, 1))[G, 0],
    "lognormal": lambda s: pt.log(pm.LogNormal("u", 0, s, shape=M))[G],
    "custom_effects": lambda s: pm.CustomDist(
        "u", s, dist=lambda s, size: s * pm.Normal.dist(size=size), shape=M
    )[G],
    "scan": scanned,
}


def bernoulli(eta):
    pm.Bernoulli("y", logit_p=eta, observed=Y)


def in_two_parts(eta):
    pm.Bernoulli("y", logit_p=eta[:33], observed=Y[:33])
    pm.Bernoulli("more", logit_p=eta[33:], observed=Y[33:])


def row_densities(eta):
    return Y * eta - pt.log(1 + pt.exp(eta))


def one_for_each_cluster(eta):
    for j in range(M):
        pm.Bernoulli(f"y{j}", logit_p=eta[G == j], observed=Y[G == j])


def both(eta):
    return pt.stack([1 - pt.sigmoid(eta), pt.sigmoid(eta)], axis=-1)


# Each declares the response from the linear predictor.
RESPONSES = {
    "two_observed": in_two_parts,
    "observed_in_a_loop": one_for_each_cluster,
    "categorical": lambda eta: pm.Categorical("y", p=both(eta), observed=Y),
    "softmax": lambda eta: pm.Categorical("y", logit_p=pt.stack([0 * eta, eta], 1), observed=Y),
    "multinomial": lambda eta: pm.Multinomial("y", 1, both(eta), observed=np.eye(2)[Y]),
    "ordered": lambda eta: pm.OrderedLogistic("y", eta, np.zeros(1), observed=Y),
    "ratio": lambda eta: pm.Bernoulli("y", pt.exp(eta) / (1 + pt.exp(eta)), observed=Y),
    "reciprocal": lambda eta: pm.Bernoulli("y", 1 / (1 + pt.exp(-eta)), observed=Y),
    "tanh": lambda eta: pm.Bernoulli("y", (1 + pt.tanh(eta / 2)) / 2, observed=Y),
    "clipped": lambda eta: pm.Bernoulli(
        "y", pt.clip(pt.sigmoid(eta), 1e-15, 1 - 1e-15), observed=Y
    ),
    "boolean": lambda eta: pm.Bernoulli("y", logit_p=eta, observed=Y.astype(bool)),
    "potential": lambda eta: pm.Potential("y", row_densities(eta)),
    "potential_mean": lambda eta: pm.Potential("y", N * row_densities(eta).mean()),
    "potential_dot": lambda eta: pm.Potential("y", Y @ eta - pt.softplus(eta).sum()),
    "potential_by_cluster": lambda eta: pm.Potential("y", pt.zeros(M)[G].inc(row_densities(eta))),
    "censored_latent": lambda eta: pm.Potential(
        "y", pm.logcdf(pm.Logistic.dist(0, 1), (2 * Y - 1) * eta)
    ),
}


def build(shift, response):
    with pm.Model() as model:
        beta0, beta1, sigma = pm.Normal("beta0"), pm.Normal("beta1"), pm.HalfNormal("sigma")
        response(beta0 + shift(sigma) + beta1 * X)
    return model


@pytest.mark.parametrize(
    ("shift", "response"),
    [(shift, bernoulli) for shift in SHIFTS.values()]
    + [(lambda s: normal(s)[G], response) for response in RESPONSES.values()],
    ids=[*SHIFTS, *RESPONSES],
)
def test_operations_are_followed_in_general(shift, response):
    found = pgmm.log_marginal(build(shift, response), EXACT, at=POINT)
    assert found.value == pytest.approx(d.REFERENCE_LOGLIK, abs=1e-8)


@pytest.mark.parametrize("name", d.NOT_INDEPENDENT)
@pytest.mark.parametrize("method", [pgmm.AGHQ(), pgmm.AGHQ(nodes=5), pgmm.GVA()], ids=repr)
def test_linked_clusters_are_refused(name, method):
    with pytest.raises(pgmm.StructureError, match=rf"'{d.EFFECTS[name][0]}'.*Use "):
        pgmm.fit(d.NOT_INDEPENDENT[name](), method)


def test_new_data_are_honoured_and_an_old_fit_stays():
    model = d.data_containers()
    before = pgmm.fit(model)
    order = np.random.default_rng(0).permutation(N)[:40]
    pm.set_data({"group": G[order], "x": X[order], "y_data": Y[order]}, model=model)
    with pm.Model() as fresh:
        eta = pm.Normal("beta0") + pm.Normal("beta1") * X[order]
        u = normal(pm.HalfNormal("sigma"))
        pm.Bernoulli("y", logit_p=eta + u[G[order]], observed=Y[order])
    changed, expected = (pgmm.log_marginal(m, EXACT, at=POINT).value for m in (model, fresh))
    assert changed == pytest.approx(expected, abs=1e-9)
    assert before.effects().equals(pgmm.fit(d.data_containers()).effects())


def test_describe_shows_what_was_found():
    found = pgmm.describe(d.empty_cluster())
    assert found.effects == {"u": (M,)}
    assert list(found.parameters) == ["beta0", "beta1", "sigma"]
    assert found.sizes.tolist() == [5, 5, 5, 0, 5, 5, 5, 5, 5, 5, 5, 0]
    crossed = pgmm.describe(d.crossed())
    assert crossed.design == "crossed"
    assert crossed.methods["Laplace"] is None
    assert "'v' is crossed with 'u'" in str(crossed)


def test_clusters_keep_their_labels():
    sorted_, shuffled = (
        pgmm.log_marginal(build(), EXACT, at=POINT).by_cluster
        for build in (d.named_dims, d.unsorted_index)
    )
    np.testing.assert_allclose(shuffled.sel(site=d.LABELS), sorted_, atol=1e-9)
