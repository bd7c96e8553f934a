"""A fit, and all that follows from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pgmm.arguments import (
    Seed,
    check_choice,
    check_count,
    check_probability,
)
from pgmm.inference.errors.errors import Errors
from pgmm.inference.errors.options import Ddf, Options
from pgmm.inference.estimation import Estimation
from pgmm.inference.fitted import residuals, saving
from pgmm.inference.fitted.confint import bootstrap, percentiles, profile_ends, select
from pgmm.inference.fitted.effects import effect_table, with_probability
from pgmm.inference.fitted.elements import estimates_of, listed
from pgmm.inference.fitted.facts import gather
from pgmm.inference.fitted.grid import Names, make_grid
from pgmm.inference.fitted.identity import identity
from pgmm.inference.fitted.intervals import KINDS, Kind
from pgmm.inference.fitted.means import Over, as_ratios, contrasts, means
from pgmm.inference.fitted.predict import predict
from pgmm.inference.fitted.prediction import Cluster, Scale
from pgmm.inference.fitted.shares import r2
from pgmm.inference.fitted.terms import (
    TYPES,
    Hypotheses,
    pack_hypotheses,
    term_hypotheses,
    unpack_hypotheses,
)
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.maximum.verdict import Status
from pgmm.integrators.base import Method
from pgmm.integrators.plan import plan_of
from pgmm.models import formula_of
from pgmm.pickling import Portable
from pgmm.results import storage
from pgmm.results.equations import read_hypothesis
from pgmm.results.estimate import Estimate
from pgmm.results.facts import Estimates, Facts
from pgmm.results.multiplicity import Adjust
from pgmm.results.plan import Plan
from pgmm.results.sandwich import Listed, Sandwich
from pgmm.results.saved_errors import Rule
from pgmm.results.summary import Page, estimator, parameter_tables, sizes
from pgmm.results.wald import Wald
from pgmm.structure.errors import StructureError

_METHODS = (None, "wald", "profile", "bootstrap")


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Portable):
    """A maximum of the likelihood. ``print`` shows it in full.

    Attributes
    ----------
    estimates, se
        The parameters, and the Deterministics that depend only on them, on their natural scale.
        Unless the fit has converged, an estimate may be infinite or NaN, and an ``se`` NaN.
    status
        ``"converged"``, ``"boundary"``, ``"diverged"``, ``"unidentified"`` or ``"failed"``.
    """

    estimates: xr.Dataset
    se: xr.Dataset
    method: Method
    status: Status
    messages: tuple[str, ...]
    _estimation: Estimation | None
    _log_marginal: Estimate | None = None
    _saved: Mapping[str, xr.Dataset] = field(default_factory=dict)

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
    def has_terms(self) -> bool:
        """Whether `anova` can answer. Without the model, that takes a file with the terms."""
        return self.has_model or "/terms3" in self._saved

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

    @property
    def icc(self) -> dict[str, float]:
        """Each random intercept's share of the variance of a Gaussian or a latent response.

        It is empty where that share is not one number: with random slopes, and for counts.
        """
        return dict(self.facts.icc)

    @property
    def r2(self) -> pd.Series:
        """Nakagawa's shares of variance: ``marginal``, of the fixed terms, and ``conditional``."""
        return r2(self._sound("r2").solution)

    def summary(
        self,
        robust: bool | None = None,
        *,
        ddf: Ddf | None = None,
        prob: float = 0.95,
        exponentiate: bool = False,
    ) -> pd.DataFrame:
        """A row for each parameter, with a Wald interval from ``lower`` to ``upper``.

        Only the fixed effects have a test of zero: ``z`` is the estimate over its ``se``, and ``p``
        refers it to a t distribution on ``df``.

        Parameters
        ----------
        robust, ddf
            As in `pgmm.fit`. Here and in every other table, the default is the fit's own choice.
        exponentiate
            Gives the fixed effects as odds ratios, rate ratios or the like, with their intervals.
            Their ``se`` is then by the delta method, and ``p`` is still that of a ratio of one.
        """
        return self._estimates.summary(self._wald(ddf, robust), prob, exponentiate)

    def cov(self, robust: bool | None = None, *, ddf: Ddf | None = None) -> pd.DataFrame:
        """The covariance of the estimates on their natural scale."""
        names = self._estimates.table.index
        return pd.DataFrame(
            self._wald(ddf, robust).covariance, names, names.rename(None), copy=True
        )

    def anova(
        self, type: Literal[2, 3] = 3, *, ddf: Ddf | None = None, robust: bool | None = None
    ) -> pd.DataFrame:
        """The F test of each term: ``df``, ``den_df``, ``F`` and ``p``, however factors are coded.

        Type 3 averages a term over the levels of the factors that it interacts with. Type 2 takes
        it after all terms that do not contain it. A model written by hand has a row for each
        variable of coefficients.
        """
        check_choice("type", type, TYPES)
        hypotheses = {term: (x, 0) for term, x in self._terms(type).items()}
        return self._estimates.tests(self._wald(ddf, robust), hypotheses)

    def test(
        self, hypothesis: Any, *, ddf: Ddf | None = None, robust: bool | None = None
    ) -> pd.DataFrame:
        """The F test of a linear hypothesis, as one row: ``df``, ``den_df``, ``F`` and ``p``.

        Parameters
        ----------
        hypothesis
            Equations in the coefficients' names, such as ``"dose[low] = dose[high], age = 0"``.
            Or a matrix whose product with the fixed effects is zero: it has a column for each, in
            the order of `summary`, or is a DataFrame with some of their names as its columns.
        """
        facts = self._estimates
        matrix, values = read_hypothesis(hypothesis, list(facts.table.index[facts.is_fixed]))
        contrasts = matrix @ np.eye(len(facts.table))[facts.is_fixed]
        return facts.tests(self._wald(ddf, robust), {"hypothesis": (contrasts, values)})

    def means(
        self,
        terms: Names,
        *,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        scale: Scale = "response",
        cluster: Over = "zero",
        prob: float = 0.95,
    ) -> pd.DataFrame:
        """Marginal means over a balanced grid: ``mean``, ``se``, ``df``, ``lower`` and ``upper``.

        Parameters
        ----------
        terms, by
            Variables of the formula. There is a row for each combination of their values.
        at
            Values for the grid, which by default has each factor's levels and each number's mean.
        cluster
            ``"zero"`` has effects of zero, and ``"population"`` is the average over all clusters.
        """
        estimation = self._usable("A marginal mean")
        grid = make_grid(formula_of(estimation.solution.structure.model), terms, by, at)
        return means(estimation, grid, scale, cluster, prob)

    def contrasts(
        self,
        term: Names,
        *,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        against: Any = None,
        adjust: Adjust = "tukey",
        scale: Scale = "link",
        cluster: Over = "zero",
        prob: float = 0.95,
        exponentiate: bool = False,
    ) -> pd.DataFrame:
        """Differences of `means`: ``estimate``, ``se``, ``df``, ``lower``, ``upper`` and ``p``.

        Parameters
        ----------
        against
            A level that each of the others is compared with. By default, all pairs are.
        adjust
            For the number of comparisons within each level of ``by``, in p-values and intervals.
        exponentiate
            Gives differences on the link scale as odds ratios or rate ratios.
        """
        estimation = self._usable("A contrast")
        grid = make_grid(formula_of(estimation.solution.structure.model), term, by, at)
        if exponentiate and scale != "link":
            raise ValueError("exponentiate=True makes ratios of differences on scale='link'.")
        table = contrasts(estimation, grid, against, adjust, scale, cluster, prob)
        return as_ratios(table) if exponentiate else table

    def confint(
        self,
        parameters: str | Sequence[str] | None = None,
        *,
        method: Literal["wald", "profile", "bootstrap"] | None = None,
        prob: float = 0.95,
        ddf: Ddf | None = None,
        robust: bool | None = None,
        replicates: int = 500,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> pd.DataFrame:
        """A row for each parameter: ``estimate``, ``lower``, ``upper`` and ``method``.

        Parameters
        ----------
        parameters
            Names such as ``"beta"`` or ``"beta[time]"``. By default, all.
        method
            By default, Wald for the fixed effects and the profile likelihood for all others.
            ``"bootstrap"`` takes percentiles of fits to ``replicates`` simulated data sets.
        ddf, robust
            As in `summary`. Robust intervals are all Wald's.
        """
        facts, robust = self._estimates, self.robust if robust is None else robust
        if method == "bootstrap" and ddf is not None:
            raise ValueError("A bootstrap's intervals have no degrees of freedom. Leave ddf= out.")
        check_choice("method", method, (None, "wald") if robust else _METHODS)
        table = facts.table.loc[select(facts.table, parameters)]
        how = np.where(robust | (table["role"] == "fixed"), method or "wald", method or "profile")
        wald = self.summary(robust, ddf=ddf, prob=prob).loc[table.index]
        ends = wald[["lower", "upper"]].to_numpy(copy=True)
        if method == "bootstrap":
            check_count("replicates", replicates)
            positions, rng = table["position"].to_numpy(), np.random.default_rng(random_seed)
            draws = bootstrap(self._sound("A bootstrap"), positions, replicates, rng, progressbar)
            known = table["estimate"].notna().to_numpy()
            ends[known] = percentiles(draws[:, known], list(table.index[known]), prob)
        elif "profile" in how:
            names, estimation = list(table.index[how == "profile"]), self._usable("A profile")
            errors = self._wald(ddf, robust) if (ddf or self.ddf) != "asymptotic" else None
            ends[how == "profile"] = profile_ends(
                estimation, facts, errors, names, prob, progressbar
            )
        result = table[["estimate"]].assign(lower=ends[:, 0], upper=ends[:, 1], method=how)
        result.attrs = {"prob": prob}
        return result

    def effects(
        self,
        interval: Kind = "propagated",
        prob: float = 0.95,
        *,
        ddf: Ddf | None = None,
        robust: bool | None = None,
    ) -> pd.DataFrame:
        """A row for each effect and label: ``mean``, ``sd``, and ``lower`` to ``upper``.

        Parameters
        ----------
        interval
            ``"propagated"`` adds the parameters' error to the conditional variance, and covers
            the effect in any model. ``"naive"`` is the conditional variance alone, as in lme4;
            with large clusters it covers the effect less the mean of all. ``"adjusted"`` and
            ``"mixture"`` are for one random intercept with no other cluster-level term.
        """
        check_choice("interval", interval, KINDS)
        check_probability(prob)
        is_own = self._rule(ddf, robust) == self._estimates.rule
        if not (is_own or interval == "propagated"):
            raise ValueError(f"The {interval} interval has no use for ddf= or robust=.")
        if is_own and interval == "propagated":
            table = with_probability(self._propagated, prob)
        else:
            table = effect_table(
                self.solution, self._errors(ddf, robust), self.facts, interval, prob
            )
        return table.drop(columns="df", errors="ignore")

    def predict(
        self,
        data: Any = None,
        *,
        scale: Scale = "response",
        cluster: Cluster = "known",
        prob: float = 0.95,
        var_name: str | None = None,
    ) -> pd.DataFrame:
        """Each row's expected response, or linear predictor: ``mean``, ``lower`` and ``upper``.

        Parameters
        ----------
        data
            A DataFrame for a formula, and otherwise new values of ``pm.Data`` by name. By
            default, the fitted rows.
        cluster
            ``"known"`` is the row's own fitted cluster. ``"population"`` is the average over all
            clusters, and ``"new"`` is that average with an interval for one new cluster's mean.
            ``"either"`` is known where a formula's label was fitted, and new elsewhere.
            ``"zero"`` has effects of zero.
        var_name
            One of several responses, or a Deterministic.
        """
        return predict(self._usable("Prediction"), data, scale, cluster, prob, var_name)

    def simulate(
        self,
        draws: int = 1,
        *,
        cluster: residuals.Source = "new",
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Responses at the estimates, with the effects behind them, along the dim ``draw``.

        The effects are drawn anew, or with ``cluster="known"`` held at their conditional means.
        """
        rng = np.random.default_rng(random_seed)
        return residuals.simulate(
            self._usable("Simulation").solution, draws, cluster, rng, progressbar
        )

    def residuals(
        self,
        draws: int = 250,
        *,
        kind: residuals.Kind = "rank",
        cluster: residuals.Source = "known",
        var_name: str | None = None,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> pd.DataFrame:
        """Each row's ``observed`` and ``expected`` value, and its ``residual``.

        Parameters
        ----------
        kind
            ``"rank"`` is its rank among ``draws`` simulated responses, with ties broken at random,
            which is uniform on (0, 1) if the model is right. ``"ordinary"``, for a Gaussian
            response, is observed less expected, and adds that over its sd as ``scaled``.
        cluster
            ``"known"`` is given the effects: for ranks, one conditional draw of them. ``"new"``
            leaves them out, so that a cluster's residuals are correlated.
        """
        check_choice("kind", kind, ("rank", "ordinary"))
        estimation, rng = self._usable("A residual"), np.random.default_rng(random_seed)
        if kind == "ordinary":
            return residuals.ordinary(estimation, cluster, var_name)
        return residuals.ranks(estimation.solution, draws, cluster, var_name, rng, progressbar)

    def save(self, path: storage.PathLike) -> None:
        """Write a netCDF file for `pgmm.load`. It holds neither the model nor the data."""
        plan = asdict(self.plan) if self.plan else None
        about = {"status": self.status, "messages": self.messages, "plan": plan}
        groups = {
            "/": xr.Dataset(attrs=about | {"method": saving.pack_method(self.method)}),
            "/log_marginal": saving.pack_estimate(self.log_marginal),
            "/estimates": self.estimates,
            "/se": self.se,
            "/effects": storage.from_frame(self._propagated),
        }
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
        quick += ["satterthwaite"] if estimation.solution.maximum.integral.is_closed else []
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

    def _terms(self, kind: int) -> Hypotheses:
        if (saved := self._saved.get(f"/terms{kind}")) is not None:
            return unpack_hypotheses(saved)
        return term_hypotheses(self.solution, self._estimates.table, kind)

    def _errors(self, ddf: Ddf | None = None, robust: bool | None = None) -> Errors:
        """Those of ``theta``. What is left out is as it was chosen with the fit."""
        return self.estimation.errors_by(ddf, robust)

    def _wald(self, ddf: Ddf | None, robust: bool | None) -> Wald:
        """The same for the rows of `summary`, which a file may hold without the model."""
        estimates, rule = self._estimates, self._rule(ddf, robust)
        if rule == estimates.rule:
            return estimates.wald
        saved = self.facts.saved_errors.get(rule) if self._saved else None
        if saved and not (self.has_model and isinstance(saved, Listed)):
            return saved
        return listed(self._errors(ddf, robust), estimates.table["position"].to_numpy(int))

    def _rule(self, ddf: Ddf | None, robust: bool | None) -> Rule:
        estimates = self._estimates
        options = Options(*estimates.options).overridden(ddf, robust)
        return options.rule(estimates.is_linear), options.robust

    @cached_property
    def _propagated(self) -> pd.DataFrame:
        if self._saved:
            return storage.to_frame(self._saved["/effects"])
        return effect_table(self.solution, self._errors(), self.facts, "propagated", 0.95)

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
        lines |= {"Estimates": estimator(facts), "Errors": facts.errors}
        lines["Status"] = self.status
        lines["Log likelihood"] = f"{value.value:.3f} ({remark})"
        lines["AIC, BIC"] = f"{self.aic:.2f}, {self.bic:.2f} ({facts.parameters} parameters)"
        tables, notes = parameter_tables(facts), (*self.messages, *facts.notes)
        return Page("Mixed model fit", lines | sizes(facts), tables, notes)

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()
