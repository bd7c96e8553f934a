"""What a fit holds, and what all its methods draw on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import xarray as xr

from pgmm.inference.errors.errors import Errors
from pgmm.inference.errors.options import Ddf, Options
from pgmm.inference.estimation import Estimation
from pgmm.inference.fitted.elements import estimates_of, listed
from pgmm.inference.fitted.facts import gather
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.maximum.verdict import Status
from pgmm.integrators.base import Method
from pgmm.integrators.plan import plan_of
from pgmm.pickling import Portable
from pgmm.results.estimate import Estimate
from pgmm.results.facts import Estimates, Facts
from pgmm.results.plan import Plan
from pgmm.results.sandwich import Listed
from pgmm.results.saved_errors import Rule
from pgmm.results.wald import Wald


@dataclass(frozen=True, eq=False, repr=False)
class FitState(Portable):
    """The estimates, and either their `Estimation` or the groups of a saved file, or both."""

    method: Method
    status: Status
    messages: tuple[str, ...]
    _estimation: Estimation | None
    _log_marginal: Estimate | None = None
    _saved: Mapping[str, xr.Dataset] = field(default_factory=dict)

    @cached_property
    def estimates(self) -> xr.Dataset:
        """The parameters, and the Deterministics of them alone, on their natural scale."""
        if self._saved:
            return self._saved["/estimates"]
        solution = self.solution
        values = solution.estimands.vector.split(solution.verdict.values.copy())
        return solution.structure.labels.dataset(values)

    @cached_property
    def se(self) -> xr.Dataset:
        """The standard errors of the `estimates`."""
        if self._saved:
            return self._saved["/se"]
        values = self.solution.estimands.vector.split(self.estimation.errors.se.copy())
        return self.estimates.copy(data=values)

    @cached_property
    def log_marginal(self) -> Estimate:
        """The maximum of the unrestricted likelihood, with its integration error."""
        return self._log_marginal or self.estimation.value

    @cached_property
    def plan(self) -> Plan | None:
        """Which engine ran and why, and whether its likelihood is exact.

        ``None`` for a file from before plans were saved, unless it is loaded with its model.

        Examples
        --------
        >>> import pgmm
        >>> pgmm.fit(pgmm.models.cbpp()).plan.accuracy
        'controlled'
        """
        if self._saved and (saved := self._saved["/"].attrs.get("plan")):
            return Plan(**saved)
        return plan_of(self.solution.maximum.integral) if self.has_model else None

    @property
    def has_model(self) -> bool:
        """False for a fit that was loaded without its model."""
        return self._estimation is not None

    @property
    def solution(self) -> Solution:
        """The estimates as arrays, with their integral."""
        return self.estimation.solution

    @property
    def estimation(self) -> Estimation:
        """That, with the errors and the unrestricted maximum."""
        if self._estimation is None:
            raise ValueError(
                "This needs the model, and the fit was loaded without it. Use "
                "pgmm.load(path, model=model)."
            )
        return self._estimation

    @cached_property
    def facts(self) -> Facts:
        """What can be said without the model."""
        if self._saved:
            return Facts.from_groups(self._saved)
        return gather(self.estimation, self._estimates)

    @cached_property
    def _estimates(self) -> Estimates:
        """The part of the `facts` that takes no pass over the rows."""
        return self.facts if self._saved else estimates_of(self.estimation)

    @property
    def reml(self) -> bool:
        """Whether the estimates maximise the restricted likelihood."""
        return self._estimates.reml

    @property
    def log_restricted(self) -> float:
        """The restricted log likelihood at its maximum, as in lme4. NaN with ``reml=False``.

        Unless the fit rests on that maximum, it is found when it is first asked for.
        """
        known = self._estimates.log_restricted
        return self.estimation.log_restricted if np.isnan(known) and self.has_model else known

    @property
    def ddf(self) -> str:
        """The rule for the errors and degrees of freedom that every table follows."""
        return self._estimates.rule[0]

    @property
    def robust(self) -> bool:
        """Whether those errors are cluster-robust."""
        return self._estimates.rule[1]

    @property
    def aic(self) -> float:
        return 2 * self.facts.parameters - 2 * self.log_marginal.value

    @property
    def bic(self) -> float:
        """With the number of rows, or the sum of their weights, as the sample size."""
        return float(np.log(self.facts.rows) * self.facts.parameters - 2 * self.log_marginal.value)

    def _errors(self, ddf: Ddf | None = None, robust: bool | None = None) -> Errors:
        """Those of ``theta``. What is left out is as it was chosen with the fit."""
        return self.estimation.errors_by(ddf, robust)

    def _wald(self, ddf: Ddf | None, robust: bool | None, is_joint: bool = True) -> Wald:
        """The same for the rows of `summary`, which a file may hold without the model.

        It may hold only each row's own errors, which do not serve a table that ``is_joint``.
        """
        estimates, rule = self._estimates, self._rule(ddf, robust)
        if rule == estimates.rule:
            return estimates.wald
        saved = self.facts.saved_errors.get(rule) if self._saved else None
        if saved and not (is_joint and self.has_model and isinstance(saved, Listed)):
            return saved
        return listed(self._errors(ddf, robust), estimates.table["position"].to_numpy(int))

    def _name_of_errors(self, ddf: Ddf | None, robust: bool | None) -> str:
        if (rule := self._rule(ddf, robust)) == self._estimates.rule:
            return self._estimates.errors
        return "cluster-robust" if rule[1] else f"ddf={rule[0]!r}"

    def _rule(self, ddf: Ddf | None, robust: bool | None) -> Rule:
        estimates = self._estimates
        options = Options(*estimates.options).overridden(ddf, robust)
        return options.rule(estimates.is_linear), options.robust

    def _usable(self, subject: str) -> Estimation:
        if not self.solution.is_usable:
            raise self._refusal(subject)
        return self.estimation

    def _sound(self, subject: str) -> Estimation:
        if self.status == "diverged":
            raise self._refusal(subject)
        return self._usable(subject)

    def _refusal(self, subject: str) -> ValueError:
        why = " ".join(self.messages)
        return ValueError(f"{subject} needs estimates, and the fit has {self.status}. {why}")
