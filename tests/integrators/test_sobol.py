"""Clusters of many effects, by Sobol points."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pgmm.integrators.sobol import sobol_rules


@given(st.integers(2, 20), st.sampled_from([1, 100, 512]), st.integers(0, 1000))
def test_a_rule_integrates_its_own_normal_and_odd_functions_exactly(dimension, points, seed):
    for rule in sobol_rules(points, dimension, 2, np.random.default_rng(seed)):
        z = rule[:, :dimension]
        weights = np.exp(rule[:, dimension] + stats.norm.logpdf(z).sum(axis=1))
        assert weights.sum() == pytest.approx(1, abs=1e-12)
        assert weights @ (z[:, 0] * z[:, 1] ** 2) == pytest.approx(0, abs=1e-12)
