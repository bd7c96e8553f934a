"""Extra zeros: an integrand with two modes, and a probability of zero that vanishes."""

import numpy as np
import pandas as pd
import pytest
from pgmm.models import glmm
from scipy import special, stats

import pgmm

G = np.arange(120) // 3


def test_a_cluster_of_zeros_has_two_modes_and_both_are_integrated():
    # Either its effect is far below zero, or its zeros are all structural.
    y = np.random.default_rng(0).poisson(400, 120) * (G % 4 > 0)
    model = glmm("y ~ 1 + (1 | g)", pd.DataFrame({"y": y, "g": G}), "poisson", zero="~ 1")
    found = pgmm.log_marginal(model, at={"beta": [6.0], "sd_g": 2.0, "beta_zero": [-2.0]})
    u, zero = np.linspace(-20, 10, 15_001)[:, None], special.expit(-2)
    rows = zero * (y == 0) + (1 - zero) * stats.poisson.pmf(y, np.exp(6 + u))
    integrand = rows.reshape(len(u), -1, 3).prod(axis=2) * stats.norm.pdf(u, 0, 2)
    assert (np.diff(np.sign(np.diff(integrand[:, 0]))) < 0).sum() == 2
    assert found.value == pytest.approx(np.log(np.trapezoid(integrand, u, axis=0)).sum(), abs=1e-4)


def test_no_extra_zeros_is_a_boundary_with_the_plain_fit():
    rng = np.random.default_rng(1)
    y = rng.binomial(6, special.expit(rng.normal(-0.5, 1, 40)[G]))  # fewer zeros than a Poisson
    data = pd.DataFrame({"y": y, "g": G})
    inflated = pgmm.fit(glmm("y ~ 1 + (1 | g)", data, "poisson", zero="~ 1"))
    plain = pgmm.fit(glmm("y ~ 1 + (1 | g)", data, "poisson"))
    assert (inflated.status, inflated.estimates["beta_zero"].item()) == ("boundary", -np.inf)
    assert inflated.log_marginal.value == pytest.approx(plain.log_marginal.value, abs=1e-4)
    assert inflated.se["beta"].item() == pytest.approx(plain.se["beta"].item(), rel=1e-3)
