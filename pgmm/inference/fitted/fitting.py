"""From a model, or from a saved file, to a `Fit`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from pgmm.arguments import (
    Effects,
    check_choice,
)
from pgmm.inference.fitted import saving
from pgmm.inference.fitted.fit import Fit
from pgmm.inference.fitted.identity import identity
from pgmm.inference.marginal import highest_value
from pgmm.inference.maximum.solution import Solution, against_exact, solve
from pgmm.inference.restricted.estimation import Estimation
from pgmm.inference.restricted.linear import restricted_only
from pgmm.inference.restricted.restrict import restrict
from pgmm.integrators.base import Integral, Method
from pgmm.integrators.choice import has_exact, resolve
from pgmm.results.estimate import Estimate
from pgmm.results.progress import progress
from pgmm.structure.bounded_coefficients import is_within_bounds, without_bounds
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.copies import snapshot
from pgmm.structure.pymc.entry import Model, as_pymc
from pgmm.structure.reading import read
from pgmm.structure.structure import Structure


def fit(
    model: Model,
    method: Method | None = None,
    *,
    reml: bool | None = None,
    effects: Effects = None,
    progressbar: bool = True,
) -> Fit:
    """Maximise log p(y | parameters). The priors are not used.

    A hard fit is a result: see its ``status`` and ``messages``. The fit keeps its own copy of the
    model and the data, so later changes to either leave it as it is.

    Parameters
    ----------
    reml
        By default the errors and the degrees of freedom come from the restricted likelihood, and
        so do a linear Gaussian model's estimates. ``True`` gives any model restricted estimates.
        ``False`` is maximum likelihood with z tests, which reject too often with few clusters.

    Examples
    --------
    >>> import pgmm
    >>> round(float(pgmm.fit(pgmm.models.cbpp()).estimates["sd_herd"]), 3)
    0.648
    """
    check_choice("reml", reml, (None, True, False))
    with progress("Fitting", show=progressbar):
        structure = read(snapshot(as_pymc(model)), effects)
        method = resolve(method, structure, "fit")
        return fitted(structure, method, None if reml is None else bool(reml))


def fitted(
    structure: Structure,
    method: Method,
    reml: bool | None = None,
    without_bounds: Callable[[Structure], Structure | None] = without_bounds,
) -> Fit:
    """`fit`, for a model that has been read. With other data bound, give ``without_bounds``."""
    # The restricted likelihood integrates over coefficients, whatever bounds their priors set.
    if reml is not False and (unbounded := without_bounds(structure)):
        found = fitted(unbounded, method, reml)
        if is_within_bounds(structure, found.estimates):
            return found
    if reml is not False and (estimation := restricted_only(structure, method)):
        return _fit(estimation)
    solution = solve(structure, method)
    checked, exact = against_exact(solution)
    remarks = [x for x in checked.verdict.messages if x not in solution.verdict.messages]
    return labelled(checked, exact, reml, remarks)


def labelled(
    solution: Solution, exact: Integral, reml: bool | None = False, remarks: Sequence[str] = ()
) -> Fit:
    """The fit of an unrestricted ``solution``. ``remarks`` hold for restricted estimates too."""
    verdict, value = solution.verdict, highest_value(solution, exact)
    warnings = value.messages if solution.is_sound or verdict.status == "failed" else ()
    # Where no quadrature applies, a message only says that Laplace's error is uncertain.
    if warnings and solution.is_sound and has_exact(solution.structure):
        failed = replace(verdict, jacobian=np.nan * verdict.jacobian, status="failed")
        solution = replace(solution, verdict=failed)
    return _fit(restrict(solution, reml), value, [*remarks, *warnings])


def _fit(estimation: Estimation, value: Estimate | None = None, remarks: Sequence[str] = ()) -> Fit:
    solution, verdict = estimation.solution, estimation.solution.verdict
    messages = tuple(dict.fromkeys([*verdict.messages, *remarks, *estimation.messages]))
    split = solution.estimands.vector.split
    estimates = solution.structure.labels.dataset(split(verdict.values.copy()))
    se = estimates.copy(data=split(estimation.errors.se.copy()))
    return Fit(estimates, se, solution.method, verdict.status, messages, estimation, value)


def restore(groups: Mapping[str, xr.Dataset], model: Model | None, progressbar: bool) -> Fit:
    """A saved fit. With its model, the maximum is found again, which no file could hold."""
    about, value = groups["/"].attrs, saving.unpack_estimate(groups["/log_marginal"])
    method, estimates, se = (
        saving.unpack_method(about["method"]),
        groups["/estimates"],
        groups["/se"],
    )
    saved = Fit(estimates, se, method, about["status"], about["messages"], None, value, groups)
    facts = saved.facts
    if model is None:
        return saved
    different = ValueError(
        "This is not the model that was fitted, or its data have changed. Pass that model with "
        "the same rows, or leave model= out."
    )
    try:
        structure = read(snapshot(as_pymc(model)), facts.effects)
    except StructureError as error:
        raise different from error

    def is_saved(structure: Structure | None) -> bool:
        if structure is None:
            return False
        ours, theirs = identity(structure), facts.identity
        is_close = np.isclose(ours["density"], theirs["density"], rtol=1e-11, atol=1e-7)
        return bool(ours["digest"] == theirs["digest"] and is_close)

    if not (is_saved(structure) or is_saved(without_bounds(structure))):
        raise different
    with progress("Restoring the fit", show=progressbar):
        reml = facts.reml or (False if facts.slopes is None else None)
        again = fitted(structure, resolve(method, structure, "fit"), reml)
    return replace(saved, _estimation=again.estimation)
