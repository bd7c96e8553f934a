"""Recognise early a likelihood that rises for ever, since following it would cost too much.

When the whole predictor is magnified, a cluster with conflicting responses loses about the log of
the factor, and so stops its sd at last. If none does and the total still rises, the sd *runs away*.
When the responses are fitted *exactly*, each halving of the residual sd gains as much as the last.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pgmm.integrators.abilities import OuterModeIntegral
from pgmm.integrators.base import Integral
from pgmm.structure.redundancy import row_information
from pgmm.structure.structure import Structure

_CLIFF = 40.0  # a fall in a row's log density, within two sds of its effects
_LARGE_SD = 10.0  # at which Laplace's error can make a maximum
_RISE = 1e-4  # in the total, beyond the error of the rules
_LOSS = 0.25  # in a cluster's log likelihood, from magnifying by e
_SUSPECT_TRAVEL = 5.0  # of a log, from the start, at which an exact fit is looked for
_STEADY_GAIN = 0.2  # for a unit of that log; each exactly fitted row gains a half or more
# A residual this small beside the effects, or beside the fixed part, is rounding error.
_ROUNDING_OF_EFFECTS, _ROUNDING_OF_FIXED = 1e-7, 1e-12
_SAMPLE = 200  # rows


def runaway(integral: Integral, theta: np.ndarray) -> np.ndarray | None:
    """The direction of such an sd, once the rules meet cliffs."""

    def rises(far: np.ndarray) -> bool:
        changes = np.diff(integral.values(np.array([theta, far])), axis=0)
        return changes.min() > -_LOSS and changes.sum() > _RISE

    structure = integral.structure
    is_cliff = integral.is_steep and _steepness(structure, theta) > _CLIFF
    return _direction(structure, theta, rises) if is_cliff else None


def outer_runaway(integral: Integral, theta: np.ndarray) -> np.ndarray | None:
    """The same for outer effects, at whose cliffs Laplace's error makes a maximum.

    Its values cannot show the rise. But no response conflicts with those effects if, at their mode,
    every row gains from magnifying the predictor.
    """
    structure = integral.structure

    def rises(far: np.ndarray) -> bool:
        effects = integral.outer_mode(theta) if isinstance(integral, OuterModeIntegral) else None
        if effects is None:
            return False
        inputs = structure.inputs(np.array([theta, far]))
        rows = (t.log_density(inputs, effects) for t in structure.terms if t.role == "likelihood")
        return all((after >= before).all() for before, after in rows)

    is_large = structure.spread(theta).max(initial=0) > _LARGE_SD
    return _direction(structure, theta, rises) if is_large else None


def magnified(structure: Structure, theta: np.ndarray, log_factor: float) -> np.ndarray:
    """The parameters at which the whole predictor is ``exp(log_factor)`` times as large."""
    far = theta + log_factor * _log_scales(structure, theta).sum(axis=0)
    far[structure.is_factor] *= np.exp(log_factor)
    before, after = structure.spread(np.array([theta, far])).max(axis=1, initial=1e-300)
    far[structure.is_coefficient] *= after / before
    return far


def _log_scales(structure: Structure, theta: np.ndarray) -> np.ndarray:
    """The unit steps, in coordinates other than a factor's entries, that make some sd grow."""
    unit = np.eye(len(theta))[structure.is_bounded & structure.is_covariance]
    steps = np.vstack([unit, -unit])
    return steps[(structure.spread(theta + steps) > 1.5 * structure.spread(theta)).any(axis=1)]


def _steepness(structure: Structure, theta: np.ndarray) -> float:
    inputs, effects = structure.inputs(theta), structure.effects_start + np.array([[-2], [2]])
    rows = (t.log_density(inputs, effects) for t in structure.terms if t.role == "likelihood")
    return max(np.ptp(each, axis=0).max() for each in rows)


def _direction(
    structure: Structure, theta: np.ndarray, rises: Callable[[np.ndarray], bool]
) -> np.ndarray | None:
    """The step that multiplies the largest sd by about e, if magnifying gains."""
    steps = list(_log_scales(structure, theta))
    for factor in structure.free_factors.values():
        steps.append(factor.replaced(0 * theta, factor.read(theta)))
    if not steps or not rises(magnified(structure, theta, 1)):
        return None
    return steps[structure.spread(theta + np.array(steps)).max(axis=1).argmax()]


@dataclass(frozen=True)
class ExactFit:
    """The unit step toward no residual, and a point that is near enough to estimate the rest."""

    direction: np.ndarray
    theta: np.ndarray


def exact_fit(integral: Integral, theta: np.ndarray) -> ExactFit | None:
    """Whether the likelihood rises steadily until the residual sd is mere rounding error."""
    structure = integral.structure
    travel = np.where(structure.is_bounded & ~structure.is_covariance, theta - structure.start, 0)
    for j in np.flatnonzero(np.abs(travel) > _SUSPECT_TRAVEL):
        way = np.sign(travel[j]) * np.eye(len(theta))[j]
        path = theta + np.arange(_SUSPECT_TRAVEL - abs(travel[j]), 80, 2.0)[:, None] * way
        noise = _row_noise(structure, path)
        spread = structure.spread(theta).max(initial=0)
        fixed = np.linalg.norm(theta[structure.is_coefficient])
        rounding = _ROUNDING_OF_EFFECTS * spread + _ROUNDING_OF_FIXED * fixed + 1e-30
        if not noise[-1] < rounding:
            continue
        last = max(3, int(np.argmax(noise < rounding)))
        gains = np.diff(integral.values(path[last - 3 : last + 1]).sum(axis=1))
        if (gains > 2 * _STEADY_GAIN).all() and gains[-1] > gains[-2] / 2:
            return ExactFit(way, path[np.argmax(noise < 1e3 * rounding)])
    return None


def _row_noise(structure: Structure, thetas: np.ndarray) -> np.ndarray:
    """At each point, the sd with which the most informative rows determine their predictor."""
    inputs, information = structure.inputs(thetas), np.zeros(len(thetas))
    for term in structure.terms:
        if term.role == "likelihood" and term.outer is not None and term.random:
            sample = term.select(np.arange(min(term.size, _SAMPLE)))
            rows = row_information(structure, sample, 0, inputs)
            information = np.fmax(information, np.median(rows, axis=1))
    with np.errstate(divide="ignore"):
        return information**-0.5
