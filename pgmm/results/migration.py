"""The groups of a file of format 1, as those of format 2. No number changes."""

from __future__ import annotations

import numpy as np
import xarray as xr

from pgmm.results.sandwich import Listed
from pgmm.results.saved_errors import Rule, arrays_of, to_groups
from pgmm.results.storage import to_frame
from pgmm.results.wald import Satterthwaite, Wald

type Groups = dict[str, xr.Dataset]


def migrated(kind: str, groups: Groups) -> Groups:
    """The root of an older file has the attribute ``format``."""
    if "format" not in groups["/"].attrs:
        return groups
    return _fit(groups) if kind == "fit" else _fits(groups)


def _fit(groups: Groups) -> Groups:
    """Its errors were among its facts: Satterthwaite's if it has their slopes, or else z tests."""
    arrays, about = arrays_of(groups["/facts"]), dict(groups["/facts"].attrs)
    covariance, robust = arrays["covariance"], arrays.get("robust")
    errors: dict[Rule, Wald] = {("asymptotic", False): Wald(covariance)}
    options: tuple[bool | None, str | None, bool]
    if "slopes" in arrays:
        parts = covariance, arrays["conditional"], arrays["slopes"]
        errors = {("satterthwaite", False): Satterthwaite(*parts)}
        options, name = (about["reml"] or None, "satterthwaite", False), "Satterthwaite"
    else:
        options, name = (False, None, False), "z tests"
    rule = next(iter(errors))
    if robust is not None:
        df = arrays.get("robust_df", np.full(len(robust), np.inf))
        errors["small-sample" if "slopes" in arrays else "asymptotic", True] = Listed(robust, df)
    about |= {"options": options, "rule": rule, "errors": name}
    facts = groups["/facts"].drop_vars(list(arrays.keys() - {"asymptotic"})).assign_attrs(about)
    return {**groups, "/facts": facts, **to_groups(errors)}


def _fits(groups: Groups) -> Groups:
    """They kept no reasons, and had no choice of errors. Only the coefficients had df."""
    fits = groups["/fits"]
    ddf = None if fits.attrs["reml"] is False else "satterthwaite"
    df = fits["df"].where(to_frame(groups["/terms"])["role"].to_numpy() == "fixed", np.inf)
    fits = fits.assign(reason=xr.full_like(fits["status"], "", object), df=df)
    return {**groups, "/fits": fits.assign_attrs(ddf=ddf)}
