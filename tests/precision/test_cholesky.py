"""Sparse and dense factors against NumPy's dense algebra."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.linalg import LinAlgError

from pgmm.precision import cholesky
from pgmm.precision.cholesky import DenseAnalysis, SparseAnalysis, TooDense


def random_matrix(rng, size, density):
    root = sparse.random_array((size, size), density=density, rng=rng).toarray()
    return root @ root.T + np.diag(rng.uniform(0.5, 2, size))


@pytest.mark.parametrize("kind", [DenseAnalysis, SparseAnalysis])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 150), st.sampled_from([0, 0.005, 0.02, 0.2]), st.integers(0, 1000))
def test_a_factor_solves_and_inverts_its_matrix(kind, size, density, seed):
    rng = np.random.default_rng(seed)
    matrix = random_matrix(rng, size, density)
    rows, columns = np.nonzero(np.tril(matrix))
    factor, inverse = kind(rows, columns, size).factor(matrix[rows, columns]), np.linalg.inv(matrix)
    x, (a, b) = rng.normal(size=(size, 3)), rng.integers(size, size=(2, 30))
    assert factor.log_pivots.sum() == pytest.approx(np.linalg.slogdet(matrix)[1])
    assert np.allclose(factor.solve(x), inverse @ x)
    assert np.allclose(factor.selected, inverse[rows, columns])
    assert np.allclose(factor.inverse_at(a, b), inverse[a, b])
    assert np.allclose(factor.variances(sparse.eye_array(size, format="csr")), inverse.diagonal())
    root = factor.correlate(np.eye(size))
    assert np.allclose(root @ root.T, inverse)


@pytest.mark.parametrize("kind", [DenseAnalysis, SparseAnalysis])
@pytest.mark.parametrize("bad", [-1.0, np.nan])
def test_a_matrix_that_is_not_positive_definite_is_refused(kind, bad):
    matrix = random_matrix(np.random.default_rng(0), 40, 0.05)
    rows, columns = np.nonzero(np.tril(matrix))
    matrix[7, 7] = bad
    with pytest.raises(LinAlgError):
        kind(rows, columns, 40).factor(matrix[rows, columns])


def test_a_factor_that_would_fill_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(cholesky, "MAX_STORED", 1000)
    rows, columns = np.nonzero(np.tril(random_matrix(np.random.default_rng(0), 300, 0.01)))
    with pytest.raises(TooDense):
        SparseAnalysis(rows, columns, 300)
