import numpy as np
import pytest
from scipy import stats

from pgmm.results import tukey


@pytest.mark.parametrize("seed", range(25))
def test_tail_and_quantile_are_those_of_the_studentized_range(seed):
    rng = np.random.default_rng(seed)
    means, df = int(np.exp(rng.uniform(1.1, 6))), np.exp(rng.uniform(-1, 8))
    t, prob = rng.uniform(0, 6), rng.uniform(0.5, 0.999)
    scipy_tail = stats.studentized_range(means, df).sf
    assert tukey.tail(t, df, means) == pytest.approx(scipy_tail(np.sqrt(2) * t), abs=1e-8)
    width = tukey.quantile(prob, df, means)
    assert scipy_tail(np.sqrt(2) * width) == pytest.approx(1 - prob, abs=1e-8)


@pytest.mark.parametrize("df", [0.5, 3, 50, np.inf])
@pytest.mark.parametrize("t", [0, -1, 8, 30])
def test_two_means_have_the_tails_of_t_however_small(t, df):
    assert tukey.tail(t, df, 2) == pytest.approx(2 * stats.t.sf(abs(t), df), rel=1e-6, abs=0)


def test_a_statistic_that_is_infinite_or_missing():
    assert tukey.tail(np.inf, 30, 4) < 1e-300
    assert np.isnan(tukey.tail(np.nan, 30, 4))
