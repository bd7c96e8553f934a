"""A fitted smooth along its variables, with its band (Marra and Wood 2012)."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from pgmm.arguments import check_probability
from pgmm.frames import as_frame
from pgmm.inference.errors.errors import Errors
from pgmm.inference.fitted.smooths.coefficients import FittedSmooth, fitted_smooths
from pgmm.inference.maximum.solution import Solution
from pgmm.results.table import captioned, intervals
from pgmm.results.wald import t_quantile
from pgmm.structure.redundancy import row_information

_GRID = {1: 100, 2: 40}  # values of each variable in a band's default grid; 8 in more variables


def band(
    solution: Solution, errors: Errors, label: str | None, at: Any, prob: float
) -> pd.DataFrame:
    """On the scale of its predictor, with the error of all the parameters and of its level."""
    check_probability(prob)
    smooth = _named(fitted_smooths(solution), label)
    names = [x.label for x in smooth.term.call.variables]
    points = _grid(smooth.term.points) if at is None else _points(at, names)
    columns, conditional = smooth.columns(points), solution.integral.conditional
    penalised = columns[:, smooth.free :]

    def curve(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        given = conditional(theta)
        variance = (penalised @ smooth.covariance(theta, given) * penalised).sum(axis=1)
        return columns @ smooth.mean(theta, given), variance

    estimate, (variance, df) = curve(solution.theta)[0], errors.spread(curve)
    se = np.sqrt(variance + _level_variance(smooth))
    half = t_quantile(prob, df) * se
    index = pd.DataFrame(points, columns=names).set_index(names).index
    ends = {"lower": estimate - half, "upper": estimate + half}
    table = pd.DataFrame({"estimate": estimate, "se": se, **ends}, index)
    caption = (
        f"{smooth.placed.label} on the scale of its predictor, with {intervals(prob, errors.name)}."
    )
    return captioned(table, caption, smooth=smooth.placed.label, prob=prob)


def _level_variance(smooth: FittedSmooth) -> float:
    """That of the predictor's mean over the smooth's rows, given the clusters' effects.

    A smooth that sums to zero has no error where a straight line crosses zero. Without this part,
    the band of a curve that was smoothed to nearly a line would cover it far too seldom.
    """
    solution, term, structure = smooth.solution, smooth.term, smooth.solution.structure
    if "Intercept" in term.unpenalised and smooth.placed.is_own[0]:
        return 0.0
    inputs, information = structure.inputs(solution.theta), 0.0
    effects = solution.integral.conditional(solution.theta).mean
    uses = (use for x in structure.blocks if smooth.placed.effects in x.names for use in x.uses)
    for number, part in {(use.term, use.part) for use in uses}:
        rows = structure.terms[number]
        weights = row_information(structure, rows, part, inputs, effects)
        by = np.ones(len(term.points)) if term.multiplier is None else term.multiplier
        information += weights @ (by if rows.positions is None else by[rows.positions]) ** 2
    return 1 / information if information else 0.0


def _named(smooths: list[FittedSmooth], label: str | None) -> FittedSmooth:
    curves = [smooth for smooth in smooths if not smooth.term.group]
    if not curves:
        raise ValueError("The model has no smooth such as s(x). For clusters, see effects().")
    wanted = "".join(str(label).split())
    for smooth in curves:
        if "".join(smooth.placed.label.split()) == wanted or (label is None and len(curves) == 1):
            return smooth
    raise ValueError(f"Name one of the smooths {[smooth.placed.label for smooth in curves]}.")


def _grid(fitted: np.ndarray) -> np.ndarray:
    count = _GRID.get(fitted.shape[1], 8)
    axes = np.linspace(fitted.min(axis=0), fitted.max(axis=0), count).T
    return np.column_stack([x.ravel() for x in np.meshgrid(*axes, indexing="ij")])


def _points(at: Any, names: list[str]) -> np.ndarray:
    frame = (
        pd.DataFrame({key: np.ravel(x) for key, x in at.items()})
        if isinstance(at, dict)
        else as_frame(at)
    )
    if lacking := [name for name in names if name not in frame]:
        raise ValueError(f"at needs values of {lacking[0]!r}, under just that name.")
    points = frame[names].to_numpy(float)
    if not (len(points) and np.isfinite(points).all()):
        raise ValueError("The values in at must be finite numbers.")
    return points
