"""The one record that every quadrature rule is."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

Function = Callable[[np.ndarray], ArrayLike]


@dataclass(frozen=True, repr=False)
class Rule:
    """``sum(weights * f(points))``, approximating the integral of ``f`` times a weight function.

    Make one with `simpson`, `legendre`, `hermite` and their like. Two rules are equal when they
    have the same name and arguments.

    Attributes
    ----------
    points, weights : ndarray of shape (nodes,)
        On the rule's own range, from ``lower`` to ``upper``. A finite range is [-1, 1].
    log_weights : ndarray of shape (nodes,)
        ``log(abs(weights))``, finite where a weight underflows. The signs are in ``signs``.
    degree : int
        Polynomials up to this degree are integrated exactly.
    exponents : tuple of float
        On a finite range the weight function is ``(b - x)**p * (x - a)**q``; these are ``p, q``.
    log_error : float
        Log of `error_bound` on the rule's own range, for a derivative bounded by one.

    Examples
    --------
    >>> from pgmm import quadrature
    >>> rule = quadrature.simpson(2)
    >>> rule.points, rule.degree
    (array([-1.,  0.,  1.]), 3)
    """

    name: str
    arguments: tuple[float, ...]
    points: np.ndarray = field(compare=False)
    weights: np.ndarray = field(compare=False)
    log_weights: np.ndarray = field(compare=False)
    degree: int
    log_error: float = field(compare=False)
    lower: float = -1.0
    upper: float = 1.0
    exponents: tuple[float, float] = (0.0, 0.0)

    def __post_init__(self) -> None:
        # Rules are cached, so one caller's edit would reach every other.
        for array in (self.points, self.weights, self.log_weights):
            array.setflags(write=False)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.arguments))})"

    @property
    def nodes(self) -> int:
        """The number of points."""
        return len(self.points)

    @property
    def signs(self) -> np.ndarray:
        """The weights' signs. Only Newton-Cotes of degree 8, or 10 and up, has negative ones."""
        return np.copysign(1.0, self.weights)

    @property
    def is_finite(self) -> bool:
        """Whether the range is finite, so that the rule can be laid on any ``[a, b]``."""
        return bool(np.isfinite(self.upper - self.lower))

    @property
    def is_plain(self) -> bool:
        """Whether the range is finite and the weight function is one: it integrates ``f`` alone."""
        return self.is_finite and self.exponents == (0.0, 0.0)

    def integrate(self, f: Function, a: float | None = None, b: float | None = None) -> float:
        """The integral of ``f`` times the weight function from ``a`` to ``b``.

        ``f`` takes and returns an array. The limits default to the rule's own.

        Examples
        --------
        >>> from pgmm.quadrature import simpson
        >>> round(simpson(2).integrate(lambda x: x**3, 0, 2), 9)
        4.0
        """
        centre, half = self._placement(a, b)
        total = self.weights @ evaluate(f, centre + half * self.points)
        return float(total * half * abs(half) ** sum(self.exponents)) if half else 0.0

    def expect(self, f: Function) -> float:
        """The mean of ``f`` under the weight function, scaled to be a density on its own range.

        Examples
        --------
        >>> from pgmm import quadrature
        >>> round(quadrature.hermite(2).expect(lambda z: z**2), 9)
        1.0
        """
        return self.integrate(f) / float(self.weights.sum())

    def error_bound(
        self, derivative: float, a: float | None = None, b: float | None = None
    ) -> float:
        """The largest error that `integrate` can make, rounding aside.

        ``derivative`` bounds the absolute derivative of order ``degree + 1`` over the range.

        Examples
        --------
        >>> from pgmm import quadrature
        >>> round(quadrature.trapezoid(4).error_bound(2, 0, 3), 5)  # for x**2
        0.28125
        """
        if not derivative >= 0:
            raise ValueError(f"derivative bounds an absolute value, so it cannot be {derivative}.")
        _, half = self._placement(a, b)
        power = self.degree + 2 + sum(self.exponents)
        with np.errstate(divide="ignore", over="ignore"):
            return float(np.exp(self.log_error + np.log(derivative) + power * np.log(abs(half))))

    def _placement(self, a: float | None, b: float | None) -> tuple[float, float]:
        """The shift and stretch that take the rule's own range to ``[a, b]``."""
        a, b = self.lower if a is None else a, self.upper if b is None else b
        if (a, b) == (self.lower, self.upper):
            return 0.0, 1.0
        if not self.is_finite:
            raise ValueError(
                f"{self} integrates from {self.lower} to {self.upper}, not from {a} to {b}. "
                "Leave the limits out, or use legendre() for a finite range."
            )
        if not np.isfinite([a, b]).all():
            raise ValueError(
                f"{self} needs finite limits, not {a} and {b}. "
                "Use laguerre(), hermite() or adaptive_hermite() for an infinite range."
            )
        return (a + b) / 2, (b - a) / 2


def evaluate(f: Function, points: np.ndarray) -> np.ndarray:
    """``f(points)`` in the shape of ``points``, so that ``f`` may return a constant."""
    return np.broadcast_to(np.asarray(f(points), dtype=float), points.shape)
