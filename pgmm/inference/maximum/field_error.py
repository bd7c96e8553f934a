"""The error of a field's approximate precision, measured by a finer one at the maximum."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pgmm.inference.maximum.solution import MATTERS, Solution
from pgmm.integrators.laplace import Laplace
from pgmm.precision.cholesky import TooDense
from pgmm.structure.pymc.roles import quote
from pgmm.structure.terms.prior import Prior


@dataclass(frozen=True)
class FieldError:
    """The change in the log likelihood, and a message if the estimates would move.

    Attributes
    ----------
    finer
        If they would, the priors with which to fit again, unless the user chose the approximation.
    """

    size: float = 0.0
    messages: tuple[str, ...] = ()
    finer: tuple[Prior, ...] = ()


def field_error(solution: Solution) -> FieldError:
    """Both precisions get Laplace's approximation, whose own error all but cancels."""
    found = solution.maximum
    structure = found.integral.structure
    names = [prior.name for prior in structure.priors if prior.precision.approximation]
    if not (names and solution.is_usable):
        return FieldError()
    priors = tuple(replace(x, precision=x.precision.refined()) for x in structure.priors)
    try:
        coarse, fine = (
            Laplace().bind(each).expand(found.theta, False)
            for each in (structure, replace(structure, priors=priors))
        )
    except TooDense:
        text = f"The error of the approximation to {quote(names)} is too costly to measure."
        return FieldError(np.nan, (text,))
    covariance = found.optimum.covariance()
    step, se = covariance @ (fine.gradient - coarse.gradient), np.sqrt(covariance.diagonal())
    shifts = np.divide(np.abs(step), se, out=np.zeros_like(se), where=se > 0)
    change = fine.value - coarse.value
    size = abs(change - sum(x.constant for x in priors if x.name in names))
    if not shifts.max() >= MATTERS:
        return FieldError(size)
    name, _ = solution.structure.parameters.owner(int(shifts.argmax()))
    text = (
        f"With more neighbours in the approximation to {quote(names)}, {name!r} would move by "
        f"about {shifts.max():.2g} standard errors. Raise neighbours= in matern()."
    )
    if not all(x.precision.may_be_refined for x in structure.priors if x.name in names):
        return FieldError(size, (text,))
    # The likelihood keeps its height, so that fits with different neighbours can be compared.
    rise = change + step @ (fine.gradient - coarse.gradient) / 2
    level = (replace(x, constant=x.constant - rise) if x.name == names[0] else x for x in priors)
    return FieldError(size, (text,), tuple(level))
