"""The map from the parameters to the kernel's inputs, with its derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pgmm.algebra.calculus import Evaluator, derivative
from pgmm.algebra.expression import ZERO, Expr, symbol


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

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        """(..., input) from (..., parameter)."""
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

    @cached_property
    def _derivatives(self) -> list[tuple[np.ndarray, Evaluator]]:
        """For orders one and two: the indices and the values of the entries that are not zero."""
        entries: dict[tuple[int, ...], Expr] = {(i,): x for i, x in enumerate(self.expressions)}
        orders = []
        for order in (1, 2):
            entries = {
                (*at, leaf.index): slope
                for at, x in entries.items()
                for leaf in sorted(x.symbols, key=lambda leaf: leaf.index)
                if (slope := derivative(x, symbol("theta", leaf.index))) is not ZERO
            }
            indices = np.array(list(entries), int).reshape(-1, order + 1).T
            orders.append((indices, Evaluator(list(entries.values()))))
        return orders

    def _entries(self, order: int, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        raw = self.basis @ theta
        indices, evaluator = self._derivatives[order - 1]
        return indices, np.array(evaluator(lambda leaf: raw[leaf.index]), float)

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """(input, parameter)."""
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
        (which, row, column), values = self._entries(2, theta)
        curvature = np.zeros_like(self.basis)
        np.add.at(curvature, (row, column), gradient[which] * values)
        return (
            gradient @ jacobian,
            jacobian.T @ hessian @ jacobian + self.basis.T @ curvature @ self.basis,
        )
