"""The degrees of freedom that a singular covariance costs.

Satterthwaite's formula takes a variance that is held at zero for known, and with few clusters its
tests then reject too often. So the missing variance is raised, and what that does to a contrast
counts as a relative error in its variance:

- A covariance of zero is raised by one standard error, and a contrast loses a share of its
  information. Without this, a p-value of 0.001 comes three times too often with ten clusters.
- Where a correlation is estimated as one, the fit takes one effect to be a known multiple of
  another, and corrects the coefficients by it. The missing variance is raised to the end of its 95%
  interval, and a contrast's estimate moves by some standard errors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pgmm.inference.restricted.chart import Chart, Triangle
from pgmm.inference.restricted.stacks import whiten, widened

_ONE_ERROR, _END_OF_INTERVAL = 0.5, 2.0  # as drops in the restricted log likelihood
_MANY_LEVELS = 200  # from which the degrees of freedom are as good as infinite either way
_CLOSE = 0.005  # the log of a ratio of two drops that is near enough
_TRIALS = 8
_LONGEST_STEP = 2.5  # in the log of a variance


class Partial(NamedTuple):
    """The log likelihoods with any change of scale, and their derivatives in the coefficients."""

    value: np.ndarray
    gradient: np.ndarray
    information: np.ndarray


type Evaluate = Callable[[np.ndarray, np.ndarray], Partial]  # for some members, at their thetas


class _Best(NamedTuple):
    """The restricted log likelihoods; the moves to the best coefficients; and their axes."""

    value: np.ndarray
    move: np.ndarray
    axes: np.ndarray


def singular_slopes(
    chart: Chart, evaluate: Evaluate, thetas: np.ndarray, curvatures: np.ndarray, size: int
) -> np.ndarray:
    """As the slopes of `Errors`: (member, triangle, coefficient, coefficient).

    They are zero for a covariance of full rank. ``curvatures`` are the Hessians' diagonals.
    """
    slopes = np.zeros((len(thetas), len(chart.triangles), size, size))
    for i, triangle in enumerate(chart.triangles):
        ranks = triangle.read(thetas).any(axis=1).sum(axis=1)
        is_due = (ranks < len(triangle.places)) & np.isfinite(thetas).all(axis=1)
        if triangle.levels >= _MANY_LEVELS or not len(due := np.flatnonzero(is_due)):
            continue
        top, noise = _best(evaluate(due, thetas[due])), chart.noise(curvatures[due], triangle)
        raised = _raised(evaluate, triangle, due, thetas[due], ranks[due], top.value, noise)
        kept = top.axes @ np.linalg.inv(raised.axes)
        shift = np.linalg.solve(top.axes.mT, (raised.move - top.move)[..., None])
        length = np.linalg.norm(shift, axis=1, keepdims=True).clip(1e-300)
        is_zero = (ranks[due] == 0)[:, None, None]
        slopes[due, i] = np.where(is_zero, np.eye(size) - kept @ kept.mT, shift @ shift.mT / length)
    return slopes


def _best(found: Partial) -> _Best:
    axes = whiten(found.information)
    step = np.matvec(axes, found.gradient)
    value = found.value + np.vecdot(step, step) / 2 + np.log(np.einsum("rii->ri", axes)).sum(axis=1)
    return _Best(value, np.vecmat(step, axes), axes)


def _raised(
    evaluate: Evaluate,
    triangle: Triangle,
    members: np.ndarray,
    thetas: np.ndarray,
    ranks: np.ndarray,
    tops: np.ndarray,
    noise: np.ndarray,
) -> _Best:
    """By the secant method, for the log of the drop in the log of the missing variance."""
    roots, wanted = triangle.read(thetas), np.where(ranks == 0, _ONE_ERROR, _END_OF_INTERVAL)
    missing = np.linalg.svd(roots)[0] * (np.arange(roots.shape[1]) >= ranks[:, None])[:, None]
    logs, active = np.log(noise * np.sqrt(wanted / triangle.levels)), np.arange(len(members))
    misses, steps, result = np.zeros(len(logs)), np.zeros(len(logs)), None
    for _ in range(_TRIALS):
        theta, wider = thetas[active], roots[active]
        for direction in np.moveaxis(missing[active], -1, 0):
            wider = widened(wider, np.exp(logs[active, None] / 2) * direction)
        triangle.write(theta, wider)
        found = _best(evaluate(members[active], theta))
        result = result or found
        for whole, part in zip(result, found, strict=True):
            whole[active] = part
        miss = np.log(((tops[active] - found.value) / wanted[active]).clip(1e-2))
        with np.errstate(divide="ignore", invalid="ignore"):
            rate = np.where(steps[active] == 0, 1.2, (miss - misses[active]) / steps[active])
        misses[active] = miss
        steps[active] = -(miss / rate.clip(0.3, 3)).clip(-_LONGEST_STEP, _LONGEST_STEP)
        logs[active] += steps[active]
        if not len(active := active[np.abs(miss) > _CLOSE]):
            break
    assert result is not None
    return result
