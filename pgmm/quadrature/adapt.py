"""Rules that adapt to the function: by splitting panels, or by moving Hermite's nodes."""

import heapq
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy  # whose submodules load on first use
from scipy import special

from pgmm.quadrature.gauss import hermite
from pgmm.quadrature.panels import newton_cotes
from pgmm.quadrature.rule import Function, Rule, evaluate

MAX_PANELS = 20_000
# Unequal, so that no periodic function vanishes on every first point.
FIRST_EDGES = np.linspace(0, 1, 17) ** 1.1
# Halving a panel shows only part of its error at a jump or an infinite slope.
SAFETY = 4


@dataclass(frozen=True)
class Integral:
    """An integral's ``value``, its estimated absolute ``error``, and the ``panels`` it took.

    Examples
    --------
    >>> from pgmm import quadrature
    >>> found = quadrature.adaptive(lambda x: x**0.5, 0, 9, tol=1e-8)
    >>> round(found.value, 6), bool(found.error < 1e-8)
    (18.0, True)
    """

    value: float
    error: float
    panels: int


@dataclass(frozen=True)
class HermiteIntegral:
    """The log of an integral, and the ``mode`` and ``scale`` that placed the nodes.

    Examples
    --------
    >>> from pgmm import quadrature
    >>> found = quadrature.adaptive_hermite(lambda u: -((u - 3) ** 2) / 8, nodes=1)
    >>> round(found.mode, 4), round(found.scale, 4)
    (3.0, 2.0)
    """

    log_value: float
    mode: float
    scale: float

    @property
    def value(self) -> float:
        """The integral itself, which may overflow where ``log_value`` does not."""
        return float(np.exp(self.log_value))


def adaptive(
    f: Function, a: float, b: float, tol: float = 1e-10, rule: Rule | None = None
) -> Integral:
    """Integrate ``f`` from ``a`` to ``b``, halving the worst panel until the error is in ``tol``.

    A panel's error is estimated from ``rule`` on the whole of it and on its halves, so a spike
    that falls between all the first points is missed. ``rule`` defaults to ``newton_cotes(4)``.

    Examples
    --------
    >>> round(adaptive(np.sqrt, 0, 9).value, 9)
    18.0
    """
    rule = newton_cotes(4) if rule is None else rule
    if not rule.is_plain:
        raise ValueError(f"{rule} has a weight function, so it cannot be split. Use legendre().")
    if not tol > 0:
        raise ValueError(f"tol must be positive, not {tol}.")
    if not np.isfinite([a, b]).all():
        raise ValueError(f"The limits must be finite, not {a} and {b}. Use adaptive_hermite().")

    def panel(start: float, end: float) -> tuple[float, float, float, float]:
        middle = (start + end) / 2
        value = rule.integrate(f, start, middle) + rule.integrate(f, middle, end)
        if not np.isfinite(value):
            raise ValueError(
                f"f is not finite somewhere from {start:g} to {end:g}. "
                "If that is at a limit, pass rule=legendre(5), which has no point there."
            )
        return -SAFETY * abs(value - rule.integrate(f, start, end)), value, start, end

    panels = sorted(panel(*ends) for ends in pairwise(a + (b - a) * FIRST_EDGES))  # worst first
    while (error := -sum(p[0] for p in panels)) > tol:
        if len(panels) > MAX_PANELS:
            raise ValueError(
                f"The error is still {error:.2g} after {MAX_PANELS:,} panels. "
                "Raise tol, use a rule of higher degree, or check that the integral exists."
            )
        for _ in range(len(panels) // 8):  # in batches, so that summing the error stays cheap
            *_, start, end = heapq.heappop(panels)
            for ends in pairwise((start, (start + end) / 2, end)):
                heapq.heappush(panels, panel(*ends))
    return Integral(sum(p[1] for p in panels), abs(error), len(panels))


def adaptive_hermite(
    log_f: Function,
    nodes: int,
    *,
    start: float = 0.0,
    mode: float | None = None,
    scale: float | None = None,
) -> HermiteIntegral:
    """Integrate the positive unimodal function ``exp(log_f)`` over the real line.

    Hermite's nodes are centred on the ``mode`` and stretched by ``scale``, which is
    ``(-log_f''(mode))**-0.5``. Both are found numerically, from ``start``, unless given.
    One node is Laplace's approximation.

    References
    ----------
    Liu and Pierce (1994), A note on Gauss-Hermite quadrature, Biometrika 81, 624-629.

    Examples
    --------
    >>> found = adaptive_hermite(lambda u: 5 * u - np.exp(u), 40)  # the gamma function at 5
    >>> round(found.value, 6)
    24.0
    """
    rule = hermite(nodes)
    with np.errstate(all="ignore"):
        if mode is None or scale is None:
            peak, width = _peak(log_f, start if mode is None else mode)
            mode = peak if mode is None else mode
            scale = width if scale is None else scale
        if not (np.isfinite(mode) and 0 < scale < np.inf):
            raise ValueError(f"mode must be finite and scale positive, not {mode} and {scale}.")
        heights = evaluate(log_f, mode + scale * rule.points)
    if np.isnan(heights).any():
        raise ValueError("log_f is NaN at a node. Return -inf where the function is zero.")
    # The rule's weights contain the N(0, 1) density, so it is divided out again.
    terms = heights + rule.log_weights - scipy.stats.norm.logpdf(rule.points)
    return HermiteIntegral(float(special.logsumexp(terms) + np.log(scale)), mode, scale)


def _peak(log_f: Function, start: float) -> tuple[float, float]:
    """The mode of ``log_f``, and the sd of the Gaussian with the same curvature there."""

    def height(x: np.ndarray) -> np.ndarray:
        return evaluate(log_f, np.ravel(x).astype(float)).reshape(np.shape(x))

    if not np.isfinite(height(np.array(start))):
        raise ValueError(f"log_f is not finite at {start}. Pass a start where it is.")
    found = scipy.optimize.minimize_scalar(
        lambda x: -height(x), bracket=(start, start + 1), options={"xtol": 1e-14}
    )
    # Differences need steps on the function's own scale, whatever its units.
    widths = 2.0 ** np.arange(-200, 200)
    fall = -found.fun - np.minimum(height(found.x - widths), height(found.x + widths))
    width = widths[np.argmax(~(fall < 0.1))]

    def slope(t: np.ndarray) -> np.ndarray:
        return scipy.differentiate.derivative(
            lambda s: height(found.x + width * s), t, initial_step=0.25, maxiter=2
        ).df

    curvature = -scipy.differentiate.derivative(slope, 0.0, initial_step=0.25, maxiter=2).df
    if not (found.success and 1e-6 < curvature < 10):
        raise ValueError(
            "log_f has no smooth, curved maximum that can be found from "
            f"{start}. Pass a better start, or both mode and scale."
        )
    # Heights alone fix a mode to half the digits; a Newton step gives the rest.
    mode = found.x + width * slope(np.array(0.0)) / curvature
    return float(mode), float(width / np.sqrt(curvature))
