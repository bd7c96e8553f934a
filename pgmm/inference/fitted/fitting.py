"""From a model, or from a saved file, to a `Fit`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr

from pgmm.arguments import (
    Effects,
)
from pgmm.inference.errors.errors import Errors
from pgmm.inference.errors.options import Ddf, Options
from pgmm.inference.estimation import Estimation, estimate
from pgmm.inference.fitted import saving
from pgmm.inference.fitted.fit import Fit
from pgmm.inference.fitted.identity import identity
from pgmm.inference.fitted.smooths.basis_size import basis_messages
from pgmm.integrators.base import Method
from pgmm.integrators.choice import resolve
from pgmm.results.facts import Facts
from pgmm.results.progress import progress
from pgmm.structure.bounded_coefficients import without_bounds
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
    ddf: Ddf | None = None,
    robust: bool = False,
    effects: Effects = None,
    progressbar: bool = True,
) -> Fit:
    """Maximise log p(y | parameters). The priors are not used.

    A hard fit is a result: see its ``status`` and ``messages``. The fit keeps its own copy of the
    model and the data, so later changes to either leave it as it is.

    Parameters
    ----------
    reml
        By default a linear Gaussian model and a formula with a smooth have restricted estimates,
        and any other has those of maximum likelihood. ``True`` restricts any model. ``False`` is
        maximum likelihood, with z tests unless ``ddf`` says otherwise.
    ddf
        The errors and the degrees of freedom of every table. The default, ``"small-sample"``, is
        Kenward and Roger's adjustment: of the model itself if it is linear Gaussian, and otherwise
        of its working linear model. The others are ``"kenward-roger"`` as in pbkrtest,
        ``"kenward-roger-observed"`` as in mmrm and SAS, ``"satterthwaite"`` as in lmerTest,
        ``"between-within"`` and ``"asymptotic"``.
    robust
        Cluster-robust errors, corrected for the clusters' leverage.

    Examples
    --------
    >>> import pgmm
    >>> round(float(pgmm.fit(pgmm.models.cbpp()).estimates["sd_herd"]), 3)
    0.648
    >>> pgmm.fit(pgmm.models.cbpp(), ddf="between-within").summary()["df"].iloc[0].item()
    14.0
    """
    options = Options(reml, ddf, robust)
    with progress("Fitting", show=progressbar):
        structure = read(snapshot(as_pymc(model)), effects)
        return labelled(estimate(structure, resolve(method, structure, "fit"), options))


def labelled(estimation: Estimation) -> Fit:
    solution = estimation.solution
    messages = (*estimation.messages, *basis_messages(solution))
    return Fit(solution.method, solution.verdict.status, messages, estimation)


def restore(groups: Mapping[str, xr.Dataset], model: Model | None, progressbar: bool) -> Fit:
    """A saved fit. With its model, the maximum is found again, which no file could hold."""
    about, value = groups["/"].attrs, saving.unpack_estimate(groups["/log_marginal"])
    method = saving.unpack_method(about["method"])
    saved = Fit(method, about["status"], about["messages"], None, value, groups)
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
        again = estimate(structure, resolve(method, structure, "fit"), Options(*facts.options))
    se = again.errors.se[facts.table["position"].to_numpy(int)]
    if not np.allclose(se, facts.wald.se, rtol=1e-7, atol=0, equal_nan=True):  # an older release's
        again.known_errors[facts.rule] = _as_saved(again, facts)
    return replace(saved, _estimation=again)


def _as_saved(estimation: Estimation, facts: Facts) -> Errors:
    """The saved errors of the listed elements, as errors of ``theta``."""
    plain = estimation.errors_by("asymptotic", robust=False)
    loadings = plain.jacobian[facts.table["position"].to_numpy(int)] @ plain.axes.T
    scales = np.nan_to_num(1 / facts.wald.se, posinf=0) * np.isfinite(loadings).all(axis=1)
    back = np.linalg.pinv(np.nan_to_num(loadings) * scales[:, None]) * scales
    return replace(plain, name=facts.errors, wald=facts.wald.of(back))
