"""Each row by itself, for effects that do not fall into small clusters.

Every row is packed as a cluster of its own, whose slots are the effects that it holds. Summing
the results into a gradient and a sparse Hessian is left to the caller.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pgmm.algebra.calculus import gradient
from pgmm.algebra.expression import Expr, add
from pgmm.kernel.kernel import Kernel
from pgmm.kernel.matrices import hessian, pairs, store, vector
from pgmm.kernel.mode import derivatives
from pgmm.kernel.packs import Packs
from pgmm.kernel.sweep import Row, Sweep
from pgmm.structure.structure import Structure


def _load(sweep: Sweep, name: str, width: int) -> np.ndarray:
    array = sweep.lanes(name, width)
    return vector(array[i] for i in range(width))


def _bind(sweep: Sweep) -> None:
    sweep.bind(sweep.effects, _load(sweep, "points", sweep.form.dimension))


def _contracted(sweep: Sweep, row: Row, matrix: np.ndarray) -> Expr:
    """``M : h''``, from the lower triangle of ``M``."""
    parts = zip(pairs(len(sweep.effects)), matrix, hessian(row.varying, sweep.effects), strict=True)
    return add(*((1 if i == j else 2) * m * second for (i, j), m, second in parts))


def expand(sweep: Sweep) -> None:
    """The log density at ``points``, then its gradient and Hessian in the effects."""
    for _ in sweep.packs():
        _bind(sweep)
        sums = sweep.total(lambda row: derivatives(row.term.density, sweep.effects))
        store(sweep.lanes("result", len(sums)), sums)


def curvature_gradient(sweep: Sweep) -> None:
    """The gradient of ``M : h''`` in the effects."""
    u = sweep.effects
    for _ in sweep.packs():
        _bind(sweep)
        matrix = _load(sweep, "matrix", len(pairs(len(u))))
        sums = sweep.total(lambda row: gradient(_contracted(sweep, row, matrix), u))
        store(sweep.lanes("result", len(u)), sums)


def vjp(sweep: Sweep) -> None:
    """The gradient of ``a h + v . h' + M : h''`` in the inputs."""
    u = sweep.effects
    for _ in sweep.packs():
        _bind(sweep)
        matrix, v = _load(sweep, "matrix", len(pairs(len(u)))), _load(sweep, "vector", len(u))
        a = sweep.writer.number("height")

        def whole(row: Row) -> list[Expr]:
            along = v @ vector(gradient(row.varying, u))
            return [a * row.term.density + along + _contracted(sweep, row, matrix)]

        sweep.total(lambda row: (), pulled=whole, into=sweep.lanes("result", sweep.inputs))


def cross(sweep: Sweep) -> None:
    """The second derivatives in an effect and an input, and their total in two inputs."""
    u = sweep.effects
    for _ in sweep.packs(hessian=True):
        _bind(sweep)
        sweep.total(
            lambda row: (),
            pulled=lambda row: gradient(row.varying, u),
            into=sweep.lanes("result", sweep.inputs * len(u)),
            curved=lambda row: row.term.density,
        )


class RowKernel(Kernel):
    """The programs above. Their arguments and results are in lanes: (pack, n, lane).

    Attributes
    ----------
    effects : (pack, slot, lane)
        The effect in each slot. An empty slot holds the number of effects.
    owners : (row,)
        Each row's cluster in the structure.
    """

    def __init__(self, structure: Structure) -> None:
        terms, width = structure.terms, structure.width
        ends = np.cumsum([term.size for term in terms])
        rows = [np.arange(end - term.size, end) for term, end in zip(terms, ends, strict=True)]
        effects = np.full((ends[-1], width), structure.effects.size)
        local = []
        for term, own in zip(terms, rows, strict=True):
            for slot, column in enumerate(term.effects):
                effects[own, slot] = column
            slots = tuple(np.broadcast_to(j, term.size) for j in range(len(term.effects)))
            local.append(replace(term, effects=slots))
        filled = np.ones(effects.shape, bool)
        super().__init__(Packs(local, rows, np.arange(width), filled, structure.inputs.scalars))
        self.effects = self.packs.spread(effects).astype(np.intp)
        self.owners = np.concatenate([structure.cluster_of(term) for term in terms])

    def expand(self, inputs: np.ndarray, points: np.ndarray) -> np.ndarray:
        options = {"points": points[None]}
        return self._run(expand, inputs, {"result": 1 + self.form.frame}, 1, options)["result"][0]

    def curvature_gradient(
        self, inputs: np.ndarray, points: np.ndarray, matrix: np.ndarray
    ) -> np.ndarray:
        options = {"points": points[None], "matrix": matrix[None]}
        return self._run(curvature_gradient, inputs, {"result": self.form.dimension}, 1, options)[
            "result"
        ][0]

    def vjp(
        self,
        inputs: np.ndarray,
        points: np.ndarray,
        height: float,
        along: np.ndarray,
        matrix: np.ndarray,
    ) -> np.ndarray:
        options = {"points": points[None], "vector": along[None], "matrix": matrix[None]}
        options["height"] = np.array([height], float)
        return self._run(vjp, inputs, {"result": inputs.shape[1]}, 1, options)["result"][0]

    def cross(self, inputs: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(pack, slot, input, lane), and the Hessian in the inputs."""
        packs, slots, lanes = points.shape
        options = {"points": points[None], "weight": self._real}
        found = self._run(cross, inputs, {"result": slots * inputs.shape[1]}, 1, options)
        half = found["half hessian"]
        return found["result"].reshape(packs, slots, -1, lanes), half + half.T
