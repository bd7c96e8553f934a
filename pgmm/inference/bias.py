"""How far a method's integral is from the exact one, across the posterior."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.inference.importance import Target, extremes
from pgmm.inference.methods import applies, exact_integral
from pgmm.integrators.aghq import AGHQ
from pgmm.integrators.base import Method

MATTERS = 0.1  # posterior sds by which the exact likelihood could move a mean to be mentioned
_TYPICAL = 40  # draws at which an approximate method is checked
_FEW = 6  # and one that controls its error, or whose truth needs sampling


@dataclass(frozen=True)
class Bias:
    """The size of the error in the log evidence, and what the user must know of it.

    ``refined`` says that the rules were too coarse for some draws, and have been made finer.
    """

    error: float
    messages: tuple[str, ...]
    refined: bool = False


def is_controlled(method: Method) -> bool:
    return isinstance(method, AGHQ) and method.nodes is None


def measure(method: Method, target: Target, thetas: np.ndarray) -> Bias:
    """Compare with the exact integral at typical draws, and at the extremes if that is cheap.

    The exact posterior is the method's, reweighted by the exponential of the gap. To first order
    a mean therefore moves by at most the gap's sd, in posterior sds.
    """
    integral, controlled = target.integral, is_controlled(method)
    count = _TYPICAL if not controlled and applies(AGHQ(), integral.structure) else _FEW
    points = thetas[np.linspace(0, len(thetas) - 1, count).astype(int)]
    if controlled:
        points = np.vstack([points, extremes(integral, thetas)])
    values = integral.values(points).sum(axis=1)
    exact, truths = integral, []
    for theta in target.progress.track(points, description="Checking"):
        if (truth := exact.truth(theta)) is None:
            exact = exact_integral(integral)
            truth = exact.truth(theta)
        assert truth is not None
        truths.append(truth)
    gaps = np.array([truth.values.sum() for truth in truths]) - values
    doubts = np.array([truth.doubt for truth in truths])
    gap, spread = gaps[:count].mean(), gaps[:count].std(ddof=1)
    error = float(abs(gap + spread**2 / 2) + doubts[:count].mean())
    # A doubt at an extreme draw alone is harmless unless it is large.
    worst = doubts.argmax() if doubts.max() > MATTERS else doubts[:count].argmax()
    messages = truths[worst].messages
    if controlled:
        return Bias(error, messages, bool(abs(gaps).max() > MATTERS / 2))
    if not spread <= MATTERS:
        instead = "AGHQ()" if applies(AGHQ(), integral.structure) else "NUTS()"
        messages += (
            f"The error of {method!r} varies by {spread:.2g} across the posterior, so under the "
            f"exact likelihood a mean could move by about that many posterior sds. Use {instead}.",
        )
    return Bias(error, messages)
