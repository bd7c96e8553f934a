"""Splitting ``exp(eta + u)`` into two factors keeps its digits, however large the parts are."""

import declarations as d
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import special, stats

from pgmm.kernel.rows.kernel import Kernel
from pgmm.kernel.rows.separable import find_splits
from pgmm.structure.reading import read


@pytest.fixture(scope="module")
def structure():
    return read(d.non_centred())


@given(intercept=st.floats(-2000, 2000), rest=st.floats(-40, 40))
@example(intercept=99.0, rest=0.3)
@example(intercept=-750.0, rest=-2.0)
def test_a_logistic_density_where_the_parts_cancel(structure, intercept, rest):
    kernel, sd = structure.derived(Kernel.of), 1000.0
    assert any(find_splits(term.density) for term in kernel.form.terms)
    z = (rest - intercept + np.arange(d.M)) / sd
    theta = np.linalg.solve(structure.inputs.basis, [intercept, 0.8, np.log(sd)])
    found = kernel.density(structure.inputs(theta[None]), z[None, :, None])[0]
    rows = special.log_expit((2 * d.Y - 1) * (intercept + 0.8 * d.X + sd * z[d.G]))
    assert found == pytest.approx(np.bincount(d.G, rows) + stats.norm.logpdf(z), abs=1e-9)
