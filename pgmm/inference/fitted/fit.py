"""A fit, and all that follows from it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np
import xarray as xr

from pgmm.inference.errors.options import Ddf
from pgmm.inference.fitted import saving
from pgmm.inference.fitted.identity import identity
from pgmm.inference.fitted.methods.maketables import ForMaketables
from pgmm.inference.fitted.methods.means import MeanTables
from pgmm.inference.fitted.methods.parameters import ParameterTables
from pgmm.inference.fitted.methods.rows import RowTables
from pgmm.inference.fitted.methods.smooths import SmoothTables
from pgmm.inference.fitted.terms import (
    TYPES,
    pack_hypotheses,
)
from pgmm.integrators.abilities import ClosedIntegral
from pgmm.results import storage
from pgmm.results.facts import Facts
from pgmm.results.sandwich import Listed, Sandwich
from pgmm.results.saved_errors import Rule
from pgmm.results.summary import Page, estimator, parameter_tables, sizes
from pgmm.results.wald import Wald
from pgmm.structure.errors import StructureError


class Fit(ParameterTables, MeanTables, RowTables, SmoothTables, ForMaketables):
    """A maximum of the likelihood. ``print`` shows it in full.

    Attributes
    ----------
    estimates, se
        The parameters, and the Deterministics that depend only on them, on their natural scale.
        Unless the fit has converged, an estimate may be infinite or NaN, and an ``se`` NaN.
    status
        ``"converged"``, ``"boundary"``, ``"diverged"``, ``"unidentified"`` or ``"failed"``.

    Examples
    --------
    >>> import pgmm
    >>> fit = pgmm.fit(pgmm.models.cbpp())
    >>> fit.status, round(fit.aic, 1)
    ('converged', 194.0)
    """

    def save(self, path: storage.PathLike) -> None:
        """Write a netCDF file for `pgmm.load`. It holds neither the model nor the data.

        Examples
        --------
        >>> import tempfile
        >>> import pgmm
        >>> fit = pgmm.fit(pgmm.models.cbpp())
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fit.save(f"{folder}/cbpp.nc")
        ...     again = pgmm.load(f"{folder}/cbpp.nc")
        >>> round(again.aic, 1)
        194.0
        """
        plan = asdict(self.plan) if self.plan else None
        about = {"status": self.status, "messages": self.messages, "plan": plan}
        groups = {
            "/": xr.Dataset(attrs=about | {"method": saving.pack_method(self.method)}),
            "/log_marginal": saving.pack_estimate(self.log_marginal),
            "/estimates": self.estimates,
            "/se": self.se,
            "/effects": storage.from_frame(self._propagated),
        }
        if len(self._smooths):
            groups["/smooths"] = storage.from_frame(self._smooths)
        for kind in TYPES if self.has_terms else ():
            groups[f"/terms{kind}"] = pack_hypotheses(self._terms(kind))
        storage.write(groups | self._facts_to_save().to_groups(), path, "fit")

    def _facts_to_save(self) -> Facts:
        """With the errors by those other rules that take few passes over the rows."""
        if self._saved:
            return self.facts
        estimation, errors = self.estimation, dict[Rule, Wald]()
        structure = estimation.solution.structure
        quick: list[Ddf | None] = [None, "asymptotic"]
        if isinstance(estimation.solution.maximum.integral, ClosedIntegral):
            quick.append("satterthwaite")
        for ddf, robust in [*((ddf, False) for ddf in quick), (None, True)]:
            with suppress(StructureError):
                wald = self._wald(ddf, robust)
                is_large = isinstance(wald, Sandwich)
                errors[self._rule(ddf, robust)] = (
                    Listed(wald.covariance, wald.df) if is_large else wald
                )
        facts = replace(self.facts, identity=identity(structure), saved_errors=errors)
        is_quick = structure.is_independent or "satterthwaite" in (self.ddf, *quick)
        return replace(facts, log_restricted=self.log_restricted) if is_quick else facts

    def _page(self) -> Page:
        facts, value = self.facts, self.log_marginal
        error = "not measured" if np.isnan(value.error) else f"{value.error:.2g}"
        remark = f"integration error {error}"
        if not self.method.has_likelihood:
            remark = f"at these estimates, not a maximum; {remark}"
        elif value.kind == "lower_bound":
            remark = f"a lower bound, {remark}"
        lines = facts.heading | {"Method": repr(self.method)}
        if self.plan:
            lines["Plan"] = str(self.plan)
        lines |= {"Estimates": estimator(facts, self.method.has_likelihood), "Errors": facts.errors}
        lines["Status"] = self.status
        lines["Log likelihood"] = f"{value.value:.3f} ({remark})"
        basis = f"{facts.parameters} parameters, and the unrestricted log likelihood above"
        lines["AIC, BIC"] = f"{self.aic:.2f}, {self.bic:.2f} ({basis})"
        tables = parameter_tables(facts, self.estimates, self._smooths)
        notes = (*self.messages, *facts.notes)
        return Page("Mixed model fit", lines | sizes(facts), tables, notes)

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()
