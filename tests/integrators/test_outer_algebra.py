"""The factors of the outer effects' curvature, against dense algebra."""

import declarations
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pgmm
from pgmm.integrators.linked.factors.dense import Dense
from pgmm.integrators.linked.factors.elimination import Elimination
from pgmm.integrators.linked.factors.lanczos import Probed, Rough
from pgmm.integrators.linked.factors.sparse import Ordered
from pgmm.integrators.linked.pattern import Curvature, Pattern, no_clusters, split_pattern
from pgmm.structure.reading import read

CASES = st.integers(0, 3)
SEEDS = st.integers(0, 2**32)


@pytest.fixture(scope="module")
def structures():
    """Scalar and vector inner clusters, many blocks of unequal size, and a chain with no inner."""
    rng = np.random.default_rng(0)
    b = rng.integers(60, size=200)
    data = pd.DataFrame({"top": b**2 // 700, "a": b // 3, "b": b, "c": rng.integers(30, size=200)})
    data = data.assign(x=rng.normal(size=200), y=rng.integers(2, size=200))
    data["top"] = data.groupby("a")["top"].transform("min")
    random = ("(1 | b) + (1 | c)", "(x | b) + (1 | c) + (1 | a)", "(1 | top) + (1 | a) + (1 | b)")
    models = [pgmm.models.glmm(f"y ~ {terms}", data, "bernoulli") for terms in random]
    return [*(read(model, None) for model in models), read(declarations.random_walk(), "u")]


def random_curvature(pattern, rng, rank, least=0.1):
    """A curvature whose least eigenvalue is ``least``, its matrix, and the matrix ``Y``."""
    entries = rng.normal(size=len(pattern.row)) * (rng.random(len(pattern.row)) < 0.8)
    links = rng.normal(size=(len(pattern.link_cluster), rank))
    y = np.zeros((pattern.inner.count, pattern.size, rank))
    y[pattern.link_cluster, pattern.links.linked] = links
    matrix = np.zeros((pattern.size, pattern.size))
    matrix[pattern.row, pattern.column] = matrix[pattern.column, pattern.row] = entries
    matrix -= np.einsum("cir,cjr->ij", y, y)
    shift = least - np.linalg.eigvalsh(matrix)[0]
    entries[pattern.diagonal] += shift
    return Curvature(pattern, entries, links), matrix + shift * np.eye(len(matrix)), y


def by_degree(curvature):
    return Ordered.by_degree(curvature.pattern)(curvature)


def naturally(curvature):
    return Ordered.naturally(curvature.pattern)(curvature)


@given(CASES, st.sampled_from([Dense, by_degree, naturally]), st.sampled_from([1, 3, 11]), SEEDS)
def test_direct_factors_agree_with_dense_algebra(structures, case, kind, rank, seed):
    pattern, rng = split_pattern(structures[case]), np.random.default_rng(seed)
    curvature, matrix, y = random_curvature(pattern, rng, rank)
    factor, inverse, unit = kind(curvature), np.linalg.inv(matrix), np.eye(len(matrix))
    assert factor.log_pivots.sum() == pytest.approx(np.linalg.slogdet(matrix)[1])
    np.testing.assert_allclose(factor.solve(unit), inverse, atol=1e-9)
    root, selected = factor.correlate(unit), factor.inverse(curvature.links)
    np.testing.assert_allclose(root @ root.T, inverse, atol=1e-9)
    np.testing.assert_allclose(selected.entries, inverse[pattern.row, pattern.column], atol=1e-9)
    expected = (inverse @ y)[pattern.link_cluster, pattern.links.linked]
    np.testing.assert_allclose(selected.links, expected, atol=1e-8)
    with pytest.raises(np.linalg.LinAlgError):
        kind(random_curvature(pattern, rng, rank, least=-0.1)[0])


@given(CASES, SEEDS)
def test_eliminating_the_inner_effects_factors_the_whole(structures, case, seed):
    structure = structures[case]
    whole = Pattern(structure, no_clusters(structure.effects.size))
    curvature, matrix, _ = random_curvature(whole, np.random.default_rng(seed), 0)
    factor = Elimination(whole, split_pattern(structure))(curvature, Dense)
    inverse, unit = np.linalg.inv(matrix), np.eye(len(matrix))
    assert factor.log_pivots.sum() == pytest.approx(np.linalg.slogdet(matrix)[1])
    np.testing.assert_allclose(factor.solve(unit), inverse, atol=1e-9)
    root = factor.correlate(unit)
    np.testing.assert_allclose(root @ root.T, inverse, atol=1e-9)
    found = factor.covariance(*np.indices(inverse.shape).reshape(2, -1))
    np.testing.assert_allclose(found, inverse.ravel(), atol=1e-9)


@given(CASES, st.sampled_from([Probed, Rough]), st.sampled_from([1, 11]), SEEDS)
def test_an_iterative_inverse_is_the_gradient_of_its_log_determinant(
    structures, case, kind, rank, seed
):
    pattern, rng = split_pattern(structures[case]), np.random.default_rng(seed)
    curvature, matrix, _ = random_curvature(pattern, rng, rank, least=20.0)
    factor, unit = kind(curvature), np.eye(len(matrix))
    inverse = np.linalg.inv(matrix)
    np.testing.assert_allclose(factor.solve(unit), inverse, atol=1e-7)
    root = factor.correlate(unit)
    np.testing.assert_allclose(root @ root.T, inverse, atol=1e-5)

    entries, links = (rng.normal(size=x.shape) for x in (curvature.entries, curvature.links))
    up, down = (
        kind(Curvature(pattern, curvature.entries + h * entries, curvature.links + h * links))
        for h in (1e-6, -1e-6)
    )
    selected = factor.inverse(curvature.links)
    slope = selected.entries @ (pattern.multiplicity * entries) - 2 * (selected.links * links).sum()
    assert (up.log_pivots - down.log_pivots).sum() / 2e-6 == pytest.approx(slope, abs=1e-4)


def test_probes_state_the_error_of_their_log_determinant(structures, rng):
    pattern, errors, stated = split_pattern(structures[1]), [], []
    for _ in range(40):
        curvature, matrix, _ = random_curvature(pattern, rng, 1, least=5.0)
        factor = Probed(curvature)
        errors.append(factor.log_pivots.sum() - np.linalg.slogdet(matrix)[1])
        stated.append(factor.mcse)
    assert 0.5 < np.linalg.norm(errors) / np.linalg.norm(stated) < 2


@given(CASES, SEEDS)
def test_sparse_and_dense_factors_have_the_same_gradient_of_their_draws(structures, case, seed):
    pattern, rng = split_pattern(structures[case]), np.random.default_rng(seed)
    curvature, _, _ = random_curvature(pattern, rng, 3, least=1.0)
    arguments = *rng.normal(size=(2, pattern.size, 4)), curvature.links
    ours, theirs = (kind(curvature).draws_vjp(*arguments) for kind in (naturally, Dense))
    np.testing.assert_allclose(ours.entries, theirs.entries, atol=1e-9)
    np.testing.assert_allclose(ours.links, theirs.links, atol=1e-8)
