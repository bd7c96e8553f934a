"""Dunnett's distribution against SciPy's multivariate t."""

import numpy as np
import pandas as pd
import pytest
from pgmm.models import glmm
from scipy import stats

import pgmm
from pgmm.results.dunnett import Dunnett


@pytest.mark.parametrize(
    ("variances", "df"), [([1, 1, 1], 5), ([0.2, 1, 3, 0.5, 2], 12.5), ([9, 1, 0.5, 1], 3000)]
)
def test_the_tail_is_that_of_the_multivariate_t(variances, df):
    covariance = variances[0] + np.diag(variances[1:])
    sds = np.sqrt(covariance.diagonal())
    exact = stats.multivariate_t(shape=covariance / np.outer(sds, sds), df=df)
    dunnett = Dunnett.of(covariance)
    for t in (0.7, dunnett.quantile(0.95, df)):
        ends = np.full(len(sds), t)
        within = exact.cdf(ends, lower_limit=-ends, maxpts=30_000, random_state=0)
        assert dunnett.tail(t, df) == pytest.approx(1 - within, abs=2e-4)
    assert dunnett.tail(t, df) == pytest.approx(0.05)


def test_far_out_independent_comparisons_add_their_tails():
    found = Dunnett.of(np.eye(4)).tail(9, np.inf)
    assert found == pytest.approx(8 * stats.norm.sf(9), rel=1e-3)


def test_comparisons_with_a_control_are_dunnetts_by_default(rng):
    data = pd.DataFrame({"dose": np.repeat(list("abcd"), [12, 5, 7, 9])})
    data["y"] = rng.normal(size=len(data)) + 0.9 * (data["dose"] == "d")
    control, *others = (part["y"] for _, part in data.groupby("dose"))
    exact = stats.dunnett(*others, control=control, rng=0)
    fit = pgmm.fit(glmm("y ~ dose", data, "gaussian"))
    found = fit.contrasts("dose", against="a")
    assert list(found["p"]) == pytest.approx(exact.pvalue, abs=2e-3)
    assert list(found["lower"]) == pytest.approx(exact.confidence_interval().low, abs=1e-2)
    with pytest.raises(ValueError, match="against="):
        fit.contrasts("dose", adjust="dunnett")
