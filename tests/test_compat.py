"""Each private name of PyMC, PyTensor and nutpie still means what pgmm takes it to mean."""

import re
from pathlib import Path

import numba
import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms

from pgmm import compat


def test_a_shallow_copy_is_another_variable_with_its_own_tag():
    x = pt.dvector("x")
    y = compat.shallow_copy(x)
    y.tag.note = "mine"
    assert not hasattr(x.tag, "note")
    assert (x - y).eval({x: [3.0], y: [1.0]}, mode="FAST_COMPILE") == [2]


def test_a_shared_variables_copy_has_its_own_storage():
    original, value = pytensor.shared(np.zeros(2)), np.ones(3)
    copy = compat.holding(original, value)
    assert copy.get_value(borrow=True) is value
    copy.set_value(np.full(4, 2.0))
    assert (copy.sum() + original.sum()).eval(mode="FAST_COMPILE") == 8


def test_coords_and_lengths_reach_the_model():
    model, length = pm.Model(), pytensor.shared(2)
    compat.set_coords(model, {"site": ("a", "b")}, {"site": length})
    assert model.coords["site"] == ("a", "b")
    assert model.dim_lengths["site"] is length
    with model:
        assert pm.Normal("u", dims="site").shape.eval(mode="FAST_COMPILE") == [2]


def test_default_transforms_are_those_that_a_model_gives():
    with pm.Model() as model:
        sd, share = pm.HalfNormal("sd"), pm.Uniform("share", 1, 3)
    assert compat.default_transform(sd) is transforms.log
    default = compat.default_transform(share)
    assert compat.has_same_bounds(default, model.rvs_to_transforms[share])
    assert not compat.has_same_bounds(default, transforms.Interval(1, 2))


def test_numba_can_call_the_function_inside_a_compiled_graph():
    x = pt.dvector()
    inner = compat.numba_function(pytensor.function([x], [2 * x], mode="NUMBA"))
    assert numba.njit(lambda x: inner(x)[0])(np.ones(1)) == [2]


def test_nutpie_samples_a_python_density():
    def density(z):
        return -((z - 3) ** 2).sum() / 2, 3 - z

    def keeper(*_):
        return lambda z: {"z": z.copy()}

    target = compat.nutpie_target(1, lambda: density, keeper, [np.dtype(float)], [(1,)], ["z"])
    tree = nutpie.sample(target, draws=400, tune=100, chains=1, seed=1, progress_bar=False)
    assert float(tree["posterior"]["z"].mean()) == pytest.approx(3, abs=0.3)


def test_no_other_module_uses_those_names():
    private = "_coords|_dim_lengths|_default_transform|args_fn|jit_fn|compiled_pyfunc|_lbllist"
    names = rf"(?<!self)\.({private})"
    root = Path(__file__).parents[1]
    files = [path for folder in ("pgmm", "models") for path in (root / folder).rglob("*.py")]
    assert [path.name for path in files if re.search(names, path.read_text())] == ["compat.py"]
