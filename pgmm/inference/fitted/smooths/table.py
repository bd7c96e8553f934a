"""The table of a fit's smooths."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pgmm.inference.errors.errors import STEP, Errors
from pgmm.inference.estimation import Estimation
from pgmm.inference.fitted.smooths.coefficients import FittedSmooth, fitted_smooths
from pgmm.inference.fitted.smooths.wald_tests import Test, curve_test, variance_test
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.models.declare.moments import moments

MOST_TESTED = 2000  # effects of a smooth with clusters, whose test needs all their covariances


def smooth_table(estimation: Estimation | None, errors: Errors | None = None) -> pd.DataFrame:
    """It is empty without a model, and has no numbers if the fit has no estimates."""
    smooths = fitted_smooths(estimation.solution) if estimation else []
    labels = pd.Index([smooth.placed.label for smooth in smooths], name="smooth", dtype=str)
    table = pd.DataFrame(np.nan, labels, ["edf", *Test._fields])
    if estimation and smooths and estimation.solution.is_usable:
        table[:] = list(_rows(estimation, errors or estimation.errors, smooths))
    table.insert(1, "max_edf", np.array([smooth.size for smooth in smooths], int))
    return table


def _rows(
    estimation: Estimation, errors: Errors, smooths: list[FittedSmooth]
) -> Iterator[tuple[float, ...]]:
    """All is given the variance parameters, as in mgcv, and allows for the coefficients' error."""
    theta, conditional = estimation.solution.theta, estimation.solution.integral.conditional
    given, axes = conditional(theta), estimation.coefficient_axes
    means = [smooth.mean(theta, given) for smooth in smooths]
    loadings = [np.empty((smooth.size, len(axes))) for smooth in smooths]
    for i, moved in enumerate(theta + STEP * axes):
        there = conditional(moved)
        for smooth, mean, own in zip(smooths, means, loadings, strict=True):
            own[:, i] = (smooth.mean(moved, there) - mean) / STEP
    for smooth, mean, own in zip(smooths, means, loadings, strict=True):
        edf = smooth.edf(smooth.variances(theta, given) + (own[smooth.free :] ** 2).sum(axis=1))
        yield edf, *_test(smooth, given, mean, own, _den_df(estimation, errors, smooth, edf))


def _test(
    smooth: FittedSmooth,
    given: ConditionalDistribution,
    mean: np.ndarray,
    loadings: np.ndarray,
    den_df: float,
) -> Test:
    if smooth.size > MOST_TESTED or not np.isfinite(loadings).all():
        return Test(np.nan, np.nan, np.nan)
    free, sds = smooth.free, smooth.prior_sds
    covariance = loadings @ loadings.T
    covariance[free:, free:] += smooth.covariance(smooth.solution.theta, given)
    is_live = sds > 0
    live, sds = free + np.flatnonzero(is_live), sds[is_live]
    left = covariance[np.ix_(live, live)] / np.outer(sds, sds)
    if not free:  # zero is then the end of a variance's range, where a Wald test fails
        return variance_test(mean[live] / sds, left, den_df)
    # The trace of 2 F - F F, for the matrix F whose trace is the edf.
    rank = free + len(live) - (left**2).sum()
    root = _design_root(smooth)
    return curve_test(root @ mean, root @ covariance @ root.T, rank, den_df)


def _design_root(smooth: FittedSmooth) -> np.ndarray:
    """A matrix with the cross-products of the smooth's columns in the fitted rows."""
    mean, spread = moments(smooth.fitted_columns(), smooth.frequencies)
    return np.vstack([mean, spread])


def _den_df(estimation: Estimation, errors: Errors, smooth: FittedSmooth, edf: float) -> float:
    """Those of its straight line, which are few if only clusters differ in its variable."""
    structure = estimation.solution.structure
    if name := smooth.placed.coefficients:
        line = errors.jacobian[estimation.solution.estimands.vector.slices[name]]
        return float(errors.each(line).df.min())
    if estimation.is_linear and np.isfinite(errors.wald.least_df):
        return max(structure.rows - structure.is_coefficient.sum() - edf, 1)
    return np.inf
