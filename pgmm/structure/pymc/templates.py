"""The one cache of PyTensor graphs, which are kept without their data and copied.

PyMC takes longer to declare a model, and again to derive its log density, than a small fit takes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs, toposort

from pgmm.structure.pymc.copies import GraphCopier, detached

_KEPT = 128
_LARGEST_CONSTANT = 20_000  # elements; constants are compared by value, and so are held here


@lru_cache(_KEPT)
def _shelf(key: Hashable) -> dict[Hashable, Any]:
    """What is kept for all the models that ``key`` describes."""
    return {}


def kept[T](key: Hashable, make: Callable[[], T]) -> T:
    """What ``make`` gave for an equal ``key``. It is shared, so use only copies of its graphs."""
    shelf = _shelf(key)
    return shelf[None] if shelf else shelf.setdefault(None, make())


class _Unique(Exception):
    """The model holds something that cannot be compared with another model's."""


class Templates:
    """The kept graphs that fit one model.

    Attributes
    ----------
    kind
        One object for all models that differ only in their containers' data. ``None`` for a model
        that cannot be compared, as one with a large constant cannot.
    shelf
        What is kept for those models, or ``None``.
    """

    def __init__(self, model: pm.Model) -> None:
        self._roots = [*model.named_vars.values(), *model.rvs_to_values.values()]
        # A constant response is an input too, because simulated data are bound in its place.
        values = set(graph_inputs(model.rvs_to_values.values()))
        self._inputs = [
            x for x in graph_inputs(self._roots) if x in values or not isinstance(x, Constant)
        ]
        self.shared = [x for x in self._inputs if isinstance(x, SharedVariable)]
        self.shelf: dict[Hashable, Any] | None
        try:
            self.shelf = _shelf(self._signature(model))
            self.kind: object = self.shelf.setdefault(None, object())
        except (_Unique, TypeError):
            self.shelf = self.kind = None

    def get(self, name: Hashable, derive: Callable[[], list[Variable]]) -> list[Variable]:
        """The graphs that ``derive`` gives, over this model's own containers."""
        if self.shelf is not None and name in self.shelf:
            blanks, copier = self.shelf[name]
            return copier(dict(zip(blanks, self._inputs, strict=True)))
        outputs = derive()
        # PyMC may have cloned a container's variable. The clone has the same storage.
        originals = {id(x.container): x for x in self.shared}
        clones = {
            x: originals.get(id(getattr(x, "container", None)), x) for x in graph_inputs(outputs)
        }
        outputs = GraphCopier(outputs)(clones)
        if self.shelf is not None:
            blanks = [x.type() for x in self._inputs]
            swaps = {x: detached(x) for x in graph_inputs(outputs) if isinstance(x, Constant)}
            swaps |= zip(self._inputs, blanks, strict=True)
            self.shelf[name] = blanks, GraphCopier(GraphCopier(outputs)(swaps))
        return outputs

    def _signature(self, model: pm.Model) -> Hashable:
        """Equal for two models only if their graphs are, whatever their containers hold."""
        numbers: dict[Variable, int] = {}
        parts: list[Any] = []

        def number(x: Variable) -> int:
            if x not in numbers:
                numbers[x] = len(numbers)
                parts.append(
                    (x.type, x.name, _content(x.data) if isinstance(x, Constant) else None)
                )
            return numbers[x]

        for node in toposort(self._roots):
            if hasattr(node.op, "precision"):  # which holds data, and must not be kept alive here
                raise _Unique
            parts.append((node.op, *map(number, node.inputs), *map(number, node.outputs)))
        for group in (
            self._roots,
            self._inputs,
            model.free_RVs,
            model.observed_RVs,
            model.potentials,
        ):
            parts.append(tuple(map(number, group)))
        for rv in model.basic_RVs:
            transform = model.rvs_to_transforms[rv]
            settings = tuple(map(_setting, vars(transform).values())) if transform else ()
            parts.append((type(transform), settings, _content(model.rvs_to_initial_values.get(rv))))
        return tuple(parts)


def _setting(x: Any) -> Hashable:
    """A transform's setting. One that is a graph of constants is compared by what it says."""
    if isinstance(x, Constant):
        return _content(x.data)
    if isinstance(x, Variable) and x.owner:
        return x.owner.op, x.index, *map(_setting, x.owner.inputs)
    return x


def _content(value: Any) -> Hashable:
    if value is None or isinstance(value, str | slice):
        return value
    if (
        not isinstance(value, np.ndarray | np.generic | float | int)
        or np.size(value) > _LARGEST_CONSTANT
    ):
        raise _Unique
    return np.shape(value), np.asarray(value).dtype, np.asarray(value).tobytes()
