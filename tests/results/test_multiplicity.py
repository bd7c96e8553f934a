import numpy as np
import pytest
from scipy import stats

from pgmm.results.multiplicity import adjusted


@pytest.mark.parametrize(
    ("adjust", "expected"),
    [("holm", [0.06, 0.03, np.nan, 0.06]), ("bonferroni", [0.12, 0.03, np.nan, 0.09])],
)
def test_a_missing_comparison_does_not_count_in_the_family(adjust, expected):
    t = stats.t.isf(np.array([0.04, 0.01, np.nan, 0.03]) / 2, 9)
    p, half = adjusted(t, np.full(4, 9.0), 4, adjust, 0.95)
    assert p == pytest.approx(expected, nan_ok=True)
    assert half == pytest.approx(stats.t.isf(0.05 / 6, 9))
