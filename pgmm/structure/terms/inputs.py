"""The map from the parameters to the kernel's inputs, with its derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pgmm.algebra.calculus import Evaluator, derivative
from pgmm.algebra.expression import ZERO, Expr, intercept, summands, symbol, walk
from pgmm.differences import jacobian
from pgmm.structure.terms.dense_products import chain

_MOST_OPERATIONS = 500  # in the first derivatives, up to which the second ones are written out too


class _Derivatives(NamedTuple):
    """Those that are not zero, by the input and then the raw values that they are taken in."""

    entries: dict[tuple[int, ...], Expr]
    indices: np.ndarray
    evaluator: Evaluator


def _is_linear(x: Expr) -> bool:
    return not intercept(x) and all(term.op == "symbol" for term, _ in summands(x))


class Inputs:
    """``expressions`` of ``raw = basis @ theta``, followed by ``theta[coordinates]``.

    ``raw`` holds PyMC's unconstrained values. The first ``scalars`` inputs are ``input`` symbols.
    """

    def __init__(
        self, basis: np.ndarray, expressions: Sequence[Expr], coordinates: np.ndarray, scalars: int
    ) -> None:
        self.basis, self.expressions = basis, list(expressions)
        self.coordinates, self.scalars = coordinates, scalars
        self.size = len(expressions) + len(coordinates)
        # The last inputs are linear in the parameters, and most often all are.
        is_curved = [not _is_linear(x) for x in self.expressions]
        self.curved = self.expressions[: np.flatnonzero(is_curved).max(initial=-1) + 1]
        self._values = Evaluator(self.curved)
        self.linear = np.zeros((self.size - len(self.curved), len(basis)))  # (input, parameter)
        for row, x in zip(self.linear, self.expressions[len(self.curved) :], strict=False):
            for term, weight in summands(x):
                row += weight * basis[term.value.index]
        self.linear[np.arange(-len(coordinates), 0), coordinates] = 1
        self.linear.flags.writeable = False
        self._derivatives: list[_Derivatives] = []
        self._last_jacobian: tuple[bytes | None, np.ndarray] = None, self.linear

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        """(..., input) from (..., parameter)."""
        if not self.curved:
            return theta @ self.linear.T
        raw = theta @ self.basis.T
        result = np.empty((*theta.shape[:-1], self.size))
        for i, values in enumerate(self._values(lambda leaf: raw[..., leaf.index])):
            result[..., i] = values
        result[..., len(self.curved) :] = theta @ self.linear.T
        return result

    def reaches_expressions(self, coordinate: int, count: int) -> bool:
        """Whether a coordinate of ``theta`` moves any of the first ``count`` inputs."""
        moved = np.abs(self.basis[:, coordinate]) > 1e-9 * np.abs(self.basis[:, coordinate]).max()
        return any(moved[leaf.index] for x in self.expressions[:count] for leaf in x.symbols)

    def _of_order(self, order: int) -> _Derivatives:
        """They are found only when needed, since the second ones of a large factor are many."""
        known = self._derivatives
        if len(known) < order:
            lower: dict[tuple[int, ...], Expr] = {(i,): x for i, x in enumerate(self.curved)}
            if order > 1:
                lower = self._of_order(order - 1).entries
            entries = {
                (*at, leaf.index): slope
                for at, x in lower.items()
                for leaf in sorted(x.symbols, key=lambda leaf: leaf.index)
                if (slope := derivative(x, symbol("theta", leaf.index))) is not ZERO
            }
            indices = np.array(list(entries), int).reshape(-1, order + 1).T
            found = _Derivatives(entries, indices, Evaluator(list(entries.values())))
            known = self._derivatives = [*self._derivatives[: order - 1], found]
        return known[order - 1]

    def _entries(self, order: int, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        raw, found = self.basis @ theta, self._of_order(order)
        return found.indices, np.array(found.evaluator(lambda leaf: raw[leaf.index]), float)

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """(input, parameter)."""
        if not self.curved:
            return self.linear
        if (last := self._last_jacobian)[0] != theta.tobytes():  # one point asks several times
            indices, values = self._entries(1, theta)
            raw = np.zeros((len(self.curved), len(theta)))
            raw[tuple(indices)] = values
            matrix = np.concatenate([raw @ self.basis, self.linear])
            matrix.flags.writeable = False
            last = self._last_jacobian = theta.tobytes(), matrix
        return last[1]

    def pull_back(
        self, theta: np.ndarray, gradient: np.ndarray, hessian: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """A gradient and a Hessian in the inputs, as those in the parameters."""
        jacobian = self.jacobian(theta)
        if hessian is None:
            return gradient @ jacobian, None
        matrix = chain(jacobian.T, hessian, jacobian) + self.curvature(theta, gradient)
        return gradient @ jacobian, matrix

    def curvature(self, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The Hessian of ``weights @ inputs``: (parameter, parameter)."""
        if not self.curved:
            return np.zeros(self.basis.shape)
        if self._is_intricate:
            return self._curvature_by_differences(theta, weights)
        (which, row, column), values = self._entries(2, theta)
        used, places = np.unique([row, column], return_inverse=True)
        raw = np.zeros((len(used), len(used)))
        np.add.at(raw, tuple(places), weights[which] * values)
        return self.basis[used].T @ raw @ self.basis[used]

    @cached_property
    def _is_intricate(self) -> bool:
        """Whether the second derivatives are too many to write out, as a Toeplitz factor's are."""
        return sum(1 for _ in walk(self._of_order(1).entries.values())) > _MOST_OPERATIONS

    def _curvature_by_differences(self, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
        first = self._of_order(1)
        which, column = first.indices
        summing = weights[which, None] * self.basis[column]  # (derivative, parameter)

        def gradients(thetas: np.ndarray) -> np.ndarray:
            raw = thetas @ self.basis.T
            slopes = first.evaluator(lambda leaf: raw[:, leaf.index])
            return np.transpose([np.broadcast_to(x, len(raw)) for x in slopes]) @ summing

        matrix = jacobian(gradients, theta)
        return (matrix + matrix.T) / 2

    def pull_back_each(
        self, thetas: np.ndarray, gradients: np.ndarray, hessians: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`pull_back` along a first axis."""
        if not self.curved:
            return gradients @ self.linear, self.linear.T @ hessians @ self.linear
        raw, (count, size) = thetas @ self.basis.T, thetas.shape
        slopes, curvature = np.zeros((count, self.size, size)), np.zeros((count, size, size))
        first, second = self._of_order(1), self._of_order(2)
        values = (x.evaluator(lambda leaf: raw[:, leaf.index]) for x in (first, second))
        for (i, j), slope in zip(first.entries, next(values), strict=True):
            slopes[:, i, j] = slope
        for (i, j, k), bend in zip(second.entries, next(values), strict=True):
            curvature[:, j, k] += gradients[:, i] * bend
        jacobians = slopes @ self.basis
        jacobians[:, len(self.curved) :] = self.linear
        hessians = jacobians.mT @ hessians @ jacobians + self.basis.T @ curvature @ self.basis
        return np.einsum("ri,rij->rj", gradients, jacobians), hessians
