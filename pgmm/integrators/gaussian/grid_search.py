"""Every peak of the likelihood of one or two single variances, from a grid.

The coefficients and the residual variance are profiled out, and the whole grid is one batch. Each
level adds a term that changes over about one unit of the log sd, so no peak is narrower than that.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pgmm.integrators.gaussian.columns import flat
from pgmm.integrators.gaussian.fisher_scoring import Guess
from pgmm.integrators.gaussian.reduction import Regression

_SPACING = {1: 0.3, 2: 0.5}  # of the log sds, by their number
_NARROWEST = 0.2  # sd, in standard errors of the largest level's mean
_WIDEST = 1e4  # over the residual sd
_MAX_WORK = 3e7  # multiplications, beyond which a few climbs are quicker


def survey(
    regression: Regression, chosen: np.ndarray, known: np.ndarray, restricted: bool
) -> list[Guess] | None:
    """The grid's peaks away from the ``known`` one, which is each sd over the residual sd.

    ``chosen`` are the combinations of the columns whose coefficients are free. The result is
    ``None`` if the grid would be too large.
    """
    design, count = regression.design, len(known)
    if count not in _SPACING or max(design.widths) > 1:
        return None
    weights = np.vstack([chosen, np.eye(chosen.shape[1])[-1]])
    columns = regression.pooled.combined(weights)
    axes = list(_axes(regression, known))
    grid = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    ratios = np.vstack([grid.reshape(-1, count), known])
    outer = design.outer.layout.bins * design.outer.layout.size**2 if design.outer else 0
    work = len(weights) * (columns.between.size + outer) + outer**1.5
    if len(ratios) * work > _MAX_WORK:
        return None

    factors = list(ratios.T[..., None, None])
    covariance = design.covariance(factors, np.ones((len(ratios), 1)), regression.units)
    roots = np.linalg.cholesky(covariance.gram(covariance.residuals(columns)))
    freedom = design.rows - len(chosen) * restricted
    variances = roots[:, -1, -1] ** 2 / freedom
    deviances = covariance.log_determinant() + freedom * np.log(variances)
    if restricted:
        deviances += 2 * np.log(np.einsum("gii->gi", roots[:, :-1, :-1])).sum(axis=1)

    table = deviances[:-1].reshape(grid.shape[:-1])
    around = sliding_window_view(np.pad(table, 1, mode="edge"), (3,) * count)
    is_peak = (table <= around.min(axis=tuple(range(-count, 0)))).ravel()
    least = np.array([axis[1] for axis in axes])
    distances = np.abs(np.log(ratios[:-1].clip(least) / known.clip(least))).max(axis=1)
    is_other = (distances > 1.2 * _SPACING[count]) | (deviances[:-1] < deviances[-1] - 1e-4)
    return [
        Guess(
            list(ratios[i, :, None, None] * variances[i] ** 0.5),
            variances[i],
            np.linalg.solve(roots[i, :-1, :-1].T, roots[i, -1, :-1]),
        )
        for i in np.flatnonzero(is_peak & is_other)
    ]


def _axes(regression: Regression, known: np.ndarray) -> Iterator[np.ndarray]:
    """Each sd, from zero to where its levels would account for all the variation."""
    design, columns = regression.design, regression.pooled
    within = columns.within[:, -1, -1].sum()
    total = (flat(columns.between)[-1] ** 2).sum() + within
    if design.outer is not None and columns.removed is not None:
        total = 2 * (total + ((design.outer.rows @ columns.removed[-1].ravel()) ** 2).sum())
    for levels, largest, ratio in zip(design.levels, design.largest_levels, known, strict=True):
        widest = np.sqrt(total * design.rows / levels / within) if within > 0 else np.inf
        ends = np.log([_NARROWEST / largest**0.5, max(min(2 * widest, _WIDEST), 2 * ratio)])
        yield np.append(0, np.exp(np.arange(ends[0], max(ends) + 1, _SPACING[len(known)])))
