"""The map from the parameters to the kernel's inputs, with its derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pgmm.algebra.calculus import Evaluator, derivative
from pgmm.algebra.expression import ZERO, Expr, symbol


class _Derivatives(NamedTuple):
    """Those that are not zero, by the input and then the raw values that they are taken in."""

    entries: dict[tuple[int, ...], Expr]
    indices: np.ndarray
    evaluator: Evaluator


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
        self._picked = np.eye(len(basis))[coordinates]
        self._values = Evaluator(self.expressions)
        # Most often each input is one of the raw values, and the map is a matrix.
        self._matrix = None
        if all(x.op == "symbol" for x in self.expressions):
            self._matrix = np.vstack([basis[[x.value.index for x in expressions]], self._picked])
            self._matrix.flags.writeable = False
        self._derivatives: list[_Derivatives] = []

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        """(..., input) from (..., parameter)."""
        if self._matrix is not None:
            return theta @ self._matrix.T
        raw = theta @ self.basis.T
        result = np.empty((*theta.shape[:-1], self.size))
        for i, values in enumerate(self._values(lambda leaf: raw[..., leaf.index])):
            result[..., i] = values
        result[..., len(self.expressions) :] = theta[..., self.coordinates]
        return result

    def reaches_expressions(self, coordinate: int) -> bool:
        """Whether a coordinate of ``theta`` moves any input other than its own."""
        moved = np.abs(self.basis[:, coordinate]) > 1e-9 * np.abs(self.basis[:, coordinate]).max()
        return any(moved[leaf.index] for x in self.expressions for leaf in x.symbols)

    def _of_order(self, order: int) -> _Derivatives:
        """They are found only when needed, since the second ones of a large factor are many."""
        known = self._derivatives
        if len(known) < order:
            lower: dict[tuple[int, ...], Expr] = {(i,): x for i, x in enumerate(self.expressions)}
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
        if self._matrix is not None:
            return self._matrix
        indices, values = self._entries(1, theta)
        raw = np.zeros((len(self.expressions), len(theta)))
        raw[tuple(indices)] = values
        return np.concatenate([raw @ self.basis, self._picked])

    def pull_back(
        self, theta: np.ndarray, gradient: np.ndarray, hessian: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """A gradient and a Hessian in the inputs, as those in the parameters."""
        jacobian = self.jacobian(theta)
        if hessian is None:
            return gradient @ jacobian, None
        matrix = jacobian.T @ hessian @ jacobian + self.curvature(theta, gradient)
        return gradient @ jacobian, matrix

    def curvature(self, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The Hessian of ``weights @ inputs``: (parameter, parameter)."""
        raw = np.zeros(self.basis.shape)
        if self._matrix is not None:
            return raw
        (which, row, column), values = self._entries(2, theta)
        np.add.at(raw, (row, column), weights[which] * values)
        return self.basis.T @ raw @ self.basis

    def pull_back_each(
        self, thetas: np.ndarray, gradients: np.ndarray, hessians: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`pull_back` along a first axis."""
        if self._matrix is not None:
            return gradients @ self._matrix, self._matrix.T @ hessians @ self._matrix
        raw, (count, size) = thetas @ self.basis.T, thetas.shape
        slopes, curvature = np.zeros((count, self.size, size)), np.zeros((count, size, size))
        first, second = self._of_order(1), self._of_order(2)
        values = (x.evaluator(lambda leaf: raw[:, leaf.index]) for x in (first, second))
        for (i, j), slope in zip(first.entries, next(values), strict=True):
            slopes[:, i, j] = slope
        for (i, j, k), bend in zip(second.entries, next(values), strict=True):
            curvature[:, j, k] += gradients[:, i] * bend
        jacobians = slopes @ self.basis
        jacobians[:, len(self.expressions) :] = self._picked
        hessians = jacobians.mT @ hessians @ jacobians + self.basis.T @ curvature @ self.basis
        return np.einsum("ri,rij->rj", gradients, jacobians), hessians
