"""An ordinal response with nested effects, whose clusters leave lanes of a pack spare."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import pgmm


def laplace(data, cutpoints, sds):
    """By Newton's method on dense matrices."""
    z = np.hstack([sd * pd.get_dummies(data[g]) for g, sd in zip("ab", sds, strict=True)])
    edges, u = np.array([-np.inf, *cutpoints, np.inf]), np.zeros(z.shape[1])
    for _ in range(30):
        low, high = (special.expit(edges[data["y"] + k] - z @ u) for k in (0, 1))
        information = z.T * (low * (1 - low) + high * (1 - high)) @ z + np.eye(len(u))
        u += np.linalg.solve(information, (low + high - 1) @ z - u)
    return np.log(high - low).sum() - u @ u / 2 - np.linalg.slogdet(information)[1] / 2


def test_the_fit_is_the_maximum_of_laplaces_approximation():
    rng, b = np.random.default_rng(0), np.arange(440) // 8
    latent = rng.logistic(rng.normal(size=11)[b // 5] + rng.normal(size=55)[b])
    data = pd.DataFrame({"y": np.digitize(latent, [-1, 0, 1]), "a": b // 5, "b": b})
    model = pgmm.models.glmm("y ~ (1 | a) + (1 | b)", data, "ordinal")
    fit = pgmm.fit(model, pgmm.Laplace(), reml=False)
    top = np.hstack([fit.estimates[name] for name in ("cutpoints", "sd_a", "sd_b")])
    steps = 1e-2 * np.vstack([np.zeros(5), np.eye(5), -np.eye(5)])
    here, *around = (laplace(data, x[:3], x[3:]) for x in top + steps)
    assert fit.status == "converged"
    assert fit.log_marginal.value == pytest.approx(here, abs=1e-7)
    assert here > max(around)
