"""Rules on equal panels of width ``h``. ``M_k`` bounds the absolute ``k``-th derivative."""

from dataclasses import replace

import numpy as np
from scipy.special import gammaln, roots_legendre

from pgmm.arguments import check_count
from pgmm.quadrature.rule import Rule

MAX_PANELS = 10_000_000
MAX_DEGREE = 60  # The weights grow as 2**degree, and by here rounding has taken every digit.


def left(panels: int) -> Rule:
    """Rectangles as high as each panel's left end. The error is at most ``(b-a) h M_1 / 2``.

    Examples
    --------
    >>> from pgmm import quadrature
    >>> round(quadrature.left(4).integrate(lambda x: x**2, 0, 3), 4)
    5.9062
    """
    return _rectangles("left", panels, offset=0.0, degree=0, divisor=2)


def right(panels: int) -> Rule:
    """Rectangles as high as each panel's right end. The error is at most ``(b-a) h M_1 / 2``.

    Examples
    --------
    >>> from pgmm import quadrature
    >>> round(quadrature.right(4).integrate(lambda x: x**2, 0, 3), 4)
    12.6562
    """
    return _rectangles("right", panels, offset=1.0, degree=0, divisor=2)


def midpoint(panels: int) -> Rule:
    """Rectangles as high as each panel's middle. The error is at most ``(b-a) h^2 M_2 / 24``.

    Examples
    --------
    >>> from pgmm import quadrature
    >>> round(quadrature.midpoint(4).integrate(lambda x: x**2, 0, 3), 4)
    8.8594
    """
    return _rectangles("midpoint", panels, offset=0.5, degree=1, divisor=24)


def trapezoid(panels: int) -> Rule:
    """A straight line over each panel. The error is at most ``(b-a) h^2 M_2 / 12``.

    Examples
    --------
    >>> from pgmm import quadrature
    >>> round(quadrature.trapezoid(4).integrate(lambda x: x**2, 0, 3), 4)
    9.2812
    """
    return _named("trapezoid", 1, panels)


def simpson(panels: int) -> Rule:
    """A parabola over each pair of panels. The error is at most ``(b-a) h^4 M_4 / 180``.

    Examples
    --------
    >>> from pgmm import quadrature
    >>> round(quadrature.simpson(4).integrate(lambda x: x**2, 0, 3), 4)
    9.0
    """
    return _named("simpson", 2, panels)


def simpson38(panels: int) -> Rule:
    """A cubic over each three panels. The error is at most ``(b-a) h^4 M_4 / 80``.

    Examples
    --------
    >>> from pgmm import quadrature
    >>> round(quadrature.simpson38(3).integrate(lambda x: x**2, 0, 3), 4)
    9.0
    """
    return _named("simpson38", 3, panels)


def newton_cotes(degree: int, panels: int | None = None) -> Rule:
    """The closed rule that lays a polynomial of this degree over each ``degree`` panels.

    ``panels`` defaults to ``degree``. By symmetry an even degree is exact to one degree more.

    Examples
    --------
    >>> (newton_cotes(4).weights * 45).round(9).tolist()
    [7.0, 32.0, 12.0, 32.0, 7.0]
    """
    degree = check_count("degree", degree, MAX_DEGREE)
    return _closed("newton_cotes", degree, degree if panels is None else panels)


def _rectangles(name: str, panels: int, offset: float, degree: int, divisor: int) -> Rule:
    panels = check_count("panels", panels, MAX_PANELS)
    points = 2 * (np.arange(panels) + offset) / panels - 1
    weights = np.full(panels, 2 / panels)
    log_error = np.log(2 * (2 / panels) ** (degree + 1) / divisor)
    return Rule(name, (panels,), points, weights, np.log(weights), degree, log_error)


def _named(name: str, span: int, panels: int) -> Rule:
    rule = _closed(name, span, panels)
    return replace(rule, arguments=rule.arguments[1:])


def _closed(name: str, span: int, panels: int) -> Rule:
    panels = check_count("panels", panels, MAX_PANELS)
    if panels % span:
        need = "an even number of panels" if span == 2 else f"a multiple of {span} panels"
        raise ValueError(f"{name} needs {need}, not {panels}. Use {panels + -panels % span}.")
    pieces = panels // span
    piece, degree, log_error = _one_piece(span)
    weights = np.zeros(panels + 1)
    for k, weight in enumerate(piece):
        weights[k : k + panels : span] += weight / pieces
    points = np.linspace(-1, 1, panels + 1)
    log_error -= (degree + 1) * np.log(pieces)
    return Rule(name, (span, panels), points, weights, np.log(abs(weights)), degree, log_error)


def _one_piece(span: int) -> tuple[np.ndarray, int, float]:
    """Weights, degree of exactness and log error constant of one polynomial over [-1, 1]."""
    # scipy.integrate.newton_cotes inverts a Vandermonde matrix past degree 14 and loses its
    # digits, so the Lagrange basis is integrated by a Gauss rule that is exact for it.
    x, w = roots_legendre(span // 2 + 2)
    knots = np.linspace(-1, 1, span + 1)
    weights = np.empty(span + 1)
    for k, knot in enumerate(knots):
        others = np.delete(knots, k)
        weights[k] = w @ np.prod((x[:, None] - others) / (knot - others), axis=1)
    degree = span | 1
    # The Peano kernel keeps one sign, so the worst case is a polynomial of the next degree.
    missed = w @ (x ** (degree - span) * np.prod(x[:, None] - knots, axis=1))
    return (weights + weights[::-1]) / 2, degree, np.log(abs(missed)) - gammaln(degree + 2)
