"""Every use of a private name of PyMC, PyTensor, nutpie, llvmlite or pandas.

Each has a test in ``tests/test_compat.py``, and ``pyproject.toml`` allows only the minor versions
that those tests have passed on.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import pymc as pm
from llvmlite.binding import ffi
from pymc.distributions import transforms
from pytensor.link.basic import Container


def shallow_copy(x: Any) -> Any:
    """A variable or a node again, with a tag of its own. PyTensor's ``clone`` checks every type."""
    copy, state = object.__new__(type(x)), vars(x).copy()
    old, tag = state["tag"], object.__new__(type(state["tag"]))
    # A tag's own access to its attributes is written in Python, and is slow.
    object.__setattr__(tag, "__dict__", object.__getattribute__(old, "__dict__").copy())
    state["tag"], copy.__dict__ = tag, state
    return copy


def holding(shared: Any, value: Any) -> Any:
    """A copy of a shared variable with storage of its own, which holds ``value`` itself."""
    copy, old = shallow_copy(shared), shared.container
    rules = {"strict": old.strict, "allow_downcast": old.allow_downcast}
    storage = [shared.type.filter(value, **rules)]
    copy.container = Container(shared.type, storage, name=shared.name, **rules)
    return copy


def set_coords(model: pm.Model, coords: Mapping[str, Any], lengths: Mapping[str, Any]) -> None:
    """Give dims their labels and the variables of their lengths. ``add_coord`` makes new ones."""
    model._coords.update(coords)
    model._dim_lengths.update(lengths)


def default_transform(rv: Any) -> Any:
    """The transform that PyMC gives a variable for which none is chosen."""
    return transforms._default_transform(rv.owner.op, rv)


def has_same_bounds(one: Any, other: Any) -> bool:
    """Whether two interval transforms find their bounds alike. Each has a closure of its own."""
    return one.args_fn.__code__ is other.args_fn.__code__


def numba_function(function: Any) -> Callable[..., Any]:
    """The Numba function inside a compiled PyTensor function, which threads can share."""
    return function.vm.jit_fn


def llvmlite_lock() -> Any:
    """The lock that llvmlite holds during each call of LLVM. The test of a fork covers it."""
    return ffi.lib._lock._lock


def nutpie_target(*arguments: Any, **options: Any) -> Any:
    """What ``nutpie.sample`` takes, for a density that is a Python function."""
    from nutpie.compiled_pyfunc import from_pyfunc  # nutpie is slow to import

    return from_pyfunc(*arguments, **options)


def stata_labels(reader: Any) -> list[dict[int, str]]:
    """Each column's labels, from a ``StataReader``, which gives them only by their set's name."""
    sets = reader.value_labels()
    return [sets.get(name, {}) for name in reader._lbllist]
