"""Which fixed effects two nested fits differ by, for a test that holds with few clusters."""

from __future__ import annotations

import numpy as np
from scipy.linalg import orth

from pgmm.inference.errors.options import Options
from pgmm.inference.fitted.fit import Fit
from pgmm.inference.fitted.link import find_link
from pgmm.results.ratio import Calibration
from pgmm.structure.errors import StructureError

_MAX_CELLS = 50_000_000  # of a design, beyond which the coefficients are matched by their names
_SPANNED = 1e-7  # what is left of a whitened column that lies in the span of others


def calibration(small: Fit, large: Fit, count: int) -> Calibration | None:
    """``None`` unless the fits are seen to differ by ``count`` fixed effects."""
    facts, ddf = large.facts, Options(*large.facts.options).ddf or "small-sample"
    if ddf == "asymptotic":
        return Calibration()
    if large.has_model:
        estimation, contrasts = large.estimation, _by_design(small, large, count)
        if contrasts is None and (named := _by_name(small, large, count)) is not None:
            jacobian = estimation.unrestricted.verdict.jacobian[facts.table["position"]]
            contrasts = named @ np.nan_to_num(jacobian)
        if contrasts is None or not estimation.solution.is_usable:
            return None
        asymptotic = contrasts @ estimation.unrestricted.covariance @ contrasts.T
        return Calibration.of(estimation.errors_by(ddf, robust=False).of(contrasts), asymptotic)
    if (named := _by_name(small, large, count)) is None or facts.asymptotic is None:
        return None
    asymptotic = named @ np.nan_to_num(facts.asymptotic) @ named.T
    return Calibration.of(large._wald(None, robust=False).of(named), asymptotic)


def _by_name(small: Fit, large: Fit, count: int) -> np.ndarray | None:
    """Picks the fixed effects that only the larger fit has, from its elements."""
    table = large.facts.table
    is_added = ~table.index.isin(small.facts.table.index) & table["estimate"].notna().to_numpy()
    is_nested = is_added.sum() == count and large.facts.is_fixed[is_added].all()
    return np.eye(len(table))[is_added] if is_nested else None


def _by_design(small: Fit, large: Fit, count: int) -> np.ndarray | None:
    """The contrasts of the larger fit's ``theta`` that its predictor has and the other's lacks."""
    if (
        not small.has_model
        or (ours := _design(large)) is None
        or (theirs := _design(small)) is None
    ):
        return None
    if len(ours) != len(theirs):
        return None
    if "categorical" in small.facts.response["families"]:  # cutpoints stand for an intercept
        theirs = np.column_stack([theirs, np.ones(len(theirs))])
    basis = orth(theirs, _SPANNED)
    _, values, rows = np.linalg.svd(ours - basis @ (basis.T @ ours), full_matrices=False)
    contrasts = rows[values > _SPANNED * np.sqrt(len(ours))]
    return contrasts if len(contrasts) == count else None


def _design(fit: Fit) -> np.ndarray | None:
    """The slopes of the linear predictor in the coefficients: (row, parameter)."""
    structure = fit.solution.structure
    try:
        predictor = find_link(structure).predictor
    except StructureError:
        return None
    if predictor is None or structure.rows * structure.parameters.size > _MAX_CELLS:
        return None
    thetas = structure.start + np.vstack([0 * structure.start, np.diag(structure.is_coefficient)])
    values = structure.evaluate(structure.tracer()(predictor), thetas, structure.effects_start)
    here, *moved = values.reshape(len(thetas), -1)
    return (np.array(moved) - here).T
