"""Products that are taken in another order than the plain one have the plain value."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from pgmm.kernel.rows.kernel import Kernel
from pgmm.kernel.rows.softmax import find_softmaxes
from pgmm.kernel.sparse.triplets import Triplets, sampled_products
from pgmm.structure.reading import read


@pytest.mark.parametrize("batch", [3, 8, 21])
def test_a_full_sparse_matrix_times_a_batch(batch):
    rng, dense = np.random.default_rng(batch), np.zeros((7, 5))
    values, rows, columns = rng.normal(size=99), rng.integers(7, size=99), rng.integers(5, size=99)
    np.add.at(dense, (rows, columns), values)
    left, right = rng.normal(size=(batch, 7)), rng.normal(size=(batch, 5))
    assert Triplets(values, rows, columns, 7) @ right.T == pytest.approx(dense @ right.T)
    expected = (left.T @ right)[rows, columns]
    assert sampled_products(left, rows, right, columns) == pytest.approx(expected)


@pytest.mark.parametrize("size", [0.5, 2000.0])
def test_many_choices_among_four_options_keep_their_digits(size):
    rng, who = np.random.default_rng(0), np.repeat([0, 1, 2], [900, 200, 3])
    x, y, z = rng.normal(size=(len(who), 4)), rng.integers(4, size=len(who)), rng.normal(size=3)
    with pm.Model() as model:
        taste = pm.Normal("z", shape=3) * pm.HalfNormal("sd", initval=1.0)
        pm.Categorical("y", logit_p=x * taste[who][:, None], observed=y)
    structure = read(model)
    kernel, theta = structure.derived(Kernel.of), np.log([[size]])
    assert any(find_softmaxes(term.density) for term in kernel.form.terms)
    rows = special.log_softmax(x * size * z[who, None], axis=1)[np.arange(len(y)), y]
    found = kernel.density(structure.inputs(theta), z[None, :, None])[0]
    assert found == pytest.approx(np.bincount(who, rows) + stats.norm.logpdf(z), rel=1e-12)
