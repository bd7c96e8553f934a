"""The errors of many responses at once, by the functions that give those of one."""

from __future__ import annotations

import numpy as np

from pgmm.inference.errors.options import Ddf, Options
from pgmm.inference.errors.satterthwaite import from_slopes
from pgmm.inference.errors.small_sample import of_working_model
from pgmm.inference.errors.working import Working
from pgmm.inference.many.newton import Points
from pgmm.inference.many.restricted import Restricted
from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.integrators.batched.free_response import Free
from pgmm.integrators.batched.likelihoods import Likelihoods
from pgmm.integrators.gaussian.linear_model import is_linear_gaussian, linear_model
from pgmm.results.wald import Wald
from pgmm.stacks import whiten
from pgmm.structure.structure import Structure
from pgmm.structure.terms.term import Term


def serves(structure: Structure, options: Options) -> bool:
    """Whether `of` gives the errors that these options ask for."""
    rule = options.rule(structure.derived(is_linear_gaussian))
    if rule == "kenward-roger":  # which is that of the working model, if all rows share one sd
        model = linear_model(structure)
        return model is not None and (model.variances.count == 1 or not len(model.variances.inputs))
    is_served = rule in ("asymptotic", "satterthwaite", "small-sample")
    return is_served and not options.robust and bool(structure.is_standard.all())


def of(
    rule: Ddf,
    objective: Likelihoods | Restricted,
    points: Points,
    free: Free,
    responses: np.ndarray,
) -> tuple[np.ndarray, Wald]:
    """The axes (response, axis, coordinate) at the objective's peaks, and the errors along them."""
    structure, is_reml = objective.structure, isinstance(objective, Restricted)
    chosen = Coefficients.of if rule == "satterthwaite" else Coefficients.tested
    coefficients, (count, size) = chosen(structure), points.theta.shape
    # With the coefficients first, the Cholesky factor of the information has both kinds of axes.
    order, axes = np.argsort(~coefficients.which, kind="stable"), np.empty((count, size, size))
    axes[..., order] = whiten(points.information[:, order[:, None], order])
    axes *= ~points.is_held[:, None]
    own, others = np.split(axes, [coefficients.count], axis=1)
    if is_reml and structure.derived(is_linear_gaussian):
        others[..., Coefficients.of(structure).which] = 0
    if rule == "asymptotic":
        return axes, Wald(np.tile(np.eye(size), (count, 1, 1)))
    if rule == "satterthwaite":
        assert isinstance(objective, Restricted)
        slopes = objective.adjustments(np.arange(count), points.theta, points.here).slopes
        along = others[..., coefficients.others]
        return axes, from_slopes(np.einsum("rao,roij->raij", along, slopes), size)

    def column(term: Term, j: int) -> np.ndarray:
        return free.columns([term.free[j]], responses)[0] if j in term.free else term.columns[j]

    effects = objective.effects(points.theta)
    working = Working.at(structure, points.theta, effects, own, column=column)
    return axes, of_working_model(working, is_reml, size)
