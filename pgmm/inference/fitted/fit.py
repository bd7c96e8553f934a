"""Maximum likelihood, and all that follows a fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pgmm.arguments import (
    Effects,
    Seed,
    check_choice,
    check_count,
    check_probability,
    normal_quantile,
)
from pgmm.inference.fitted import residuals, saving
from pgmm.inference.fitted.confint import bootstrap, percentiles, select
from pgmm.inference.fitted.effects import effect_table, is_usable, with_probability
from pgmm.inference.fitted.facts import gather
from pgmm.inference.fitted.identity import identity
from pgmm.inference.fitted.intervals import KINDS, Kind
from pgmm.inference.fitted.predict import Cluster, Scale, predict
from pgmm.inference.fitted.profile import Profiles
from pgmm.inference.marginal import estimate
from pgmm.inference.maximum.solution import Solution, against_exact, solve
from pgmm.inference.maximum.verdict import SOUND, Status, Verdict
from pgmm.inference.restricted.estimation import Estimation
from pgmm.inference.restricted.sandwich import sandwich
from pgmm.integrators.base import Integral, Method
from pgmm.integrators.choice import has_exact, resolve
from pgmm.pickling import Portable
from pgmm.results import storage
from pgmm.results.equations import read_hypothesis
from pgmm.results.estimate import Estimate
from pgmm.results.facts import Facts
from pgmm.results.progress import progress, track
from pgmm.results.summary import Page, parameter_tables, sizes
from pgmm.results.wald import Sandwich, Wald
from pgmm.structure.copies import snapshot
from pgmm.structure.entry import Model, as_pymc
from pgmm.structure.errors import StructureError
from pgmm.structure.reading import read
from pgmm.structure.structure import Structure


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

    log_marginal: Estimate
    estimates: xr.Dataset
    se: xr.Dataset
    method: Method
    status: Status
    messages: tuple[str, ...]
    _estimation: Estimation | None
    _saved: Mapping[str, xr.Dataset] = field(default_factory=dict)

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
        return Facts.from_groups(dict(self._saved)) if self._saved else gather(self.estimation)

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

    def summary(
        self, robust: bool = False, *, prob: float = 0.95, exponentiate: bool = False
    ) -> pd.DataFrame:
        """A row for each parameter, with a Wald interval from ``lower`` to ``upper``.

        Only the fixed effects have a test of zero: ``z`` is the estimate over its ``se``, and ``p``
        refers it to a t distribution on ``df``. ``robust`` is as in `cov`.

        Parameters
        ----------
        exponentiate
            Gives the fixed effects as odds ratios, rate ratios or the like, with their intervals.
            Their ``se`` is then by the delta method, and ``p`` is still that of a ratio of one.
        """
        return self.facts.summary(self._errors(robust), prob, exponentiate)

    def cov(self, robust: bool = False) -> pd.DataFrame:
        """The covariance of the estimates on their natural scale.

        ``robust`` gives the sandwich of the clusters' scores, corrected for their leverage.
        """
        names = self.facts.table.index
        return pd.DataFrame(self._errors(robust).covariance, names, names.rename(None), copy=True)

    def test(self, hypothesis: Any) -> pd.DataFrame:
        """The F test of a linear hypothesis, as one row: ``df``, ``den_df``, ``F`` and ``p``.

        Parameters
        ----------
        hypothesis
            Equations in the coefficients' names, such as ``"dose[low] = dose[high], age = 0"``.
            Or a matrix whose product with the fixed effects is zero: it has a column for each, in
            the order of `summary`, or is a DataFrame with some of their names as its columns.
        """
        facts = self.facts
        matrix, values = read_hypothesis(hypothesis, list(facts.table.index[facts.is_fixed]))
        contrasts = matrix @ np.eye(len(facts.table))[facts.is_fixed]
        return facts.tests(facts.wald, {"hypothesis": (contrasts, values)})

    def confint(
        self,
        parameters: str | Sequence[str] | None = None,
        *,
        method: Literal["wald", "profile", "bootstrap"] | None = None,
        prob: float = 0.95,
        robust: bool = False,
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
        robust
            Wald intervals from cluster-robust standard errors.
        """
        facts, z = self.facts, normal_quantile(prob)
        check_choice("method", method, (None, "wald") if robust else _METHODS)
        table = facts.table.loc[select(facts.table, parameters)]
        how = np.where(robust | (table["role"] == "fixed"), method or "wald", method or "profile")
        wald = self.summary(robust, prob=prob).loc[table.index]
        ends = wald[["lower", "upper"]].to_numpy(copy=True)
        if method == "bootstrap":
            check_count("replicates", replicates)
            positions, rng = table["position"].to_numpy(), np.random.default_rng(random_seed)
            draws = bootstrap(
                self._sound("A bootstrap").solution, positions, replicates, rng, progressbar
            )
            known = table["estimate"].notna().to_numpy()
            ends[known] = percentiles(draws[:, known], list(table.index[known]), prob)
        elif "profile" in how:
            if not self.method.has_likelihood:
                raise ValueError(
                    f"{self.method!r} has no likelihood to profile. Use method='wald' or "
                    "method='bootstrap', or fit with AGHQ()."
                )
            profiles = Profiles(self._usable("A profile").unrestricted)
            for i in track(np.flatnonzero(how == "profile"), "Profiling", progressbar):
                name, position = table.index[i], table["position"].iloc[i]
                ends[i] = profiles.interval(name, position, facts.support(name), z)
        result = table[["estimate"]].assign(lower=ends[:, 0], upper=ends[:, 1], method=how)
        result.attrs = {"prob": prob}
        return result

    def effects(self, interval: Kind = "propagated", prob: float = 0.95) -> pd.DataFrame:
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
        return self._effects(interval, prob).drop(columns="df", errors="ignore")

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
        cluster: residuals.Source = "known",
        var_name: str | None = None,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> pd.DataFrame:
        """Each row's ``observed`` and ``expected`` value, and its ``residual``.

        That is its rank among simulated responses, with ties broken at random, so it is uniform
        on (0, 1) if the model is right. ``cluster="known"`` simulates given one conditional draw
        of the effects. ``"new"`` draws them anew, which leaves a cluster's residuals correlated.
        """
        solution, rng = self._usable("Simulation").solution, np.random.default_rng(random_seed)
        return residuals.residuals(solution, draws, cluster, var_name, rng, progressbar)

    def save(self, path: storage.PathLike) -> None:
        """Write a netCDF file for `pgmm.load`. It holds neither the model nor the data."""
        about = {"status": self.status, "messages": self.messages}
        groups = {
            "/": xr.Dataset(attrs=about | {"method": saving.pack_method(self.method)}),
            "/log_marginal": saving.pack_estimate(self.log_marginal),
            "/estimates": self.estimates,
            "/se": self.se,
            "/effects": storage.from_frame(self._effects("propagated", 0.95)),
        }
        facts = replace(
            self.facts, identity=self.facts.identity or identity(self.solution.structure)
        )
        if robust := self._sandwich:
            facts = replace(facts, robust=robust.covariance, robust_df=robust.df)
        storage.write(groups | facts.to_groups(), path, "fit")

    @cached_property
    def _sandwich(self) -> Sandwich | None:
        if self._saved:
            return self.facts.sandwich
        if not (self.method.has_likelihood and np.isfinite(self.log_marginal.value)):
            return None
        found, positions = self.estimation, self.facts.table["position"].to_numpy(int)
        return sandwich(
            self.solution.integral, found.errors, positions, found.has_restricted_errors
        )

    def _errors(self, robust: bool) -> Wald | Sandwich:
        if not robust:
            return self.facts.wald
        if self._sandwich is None:
            raise ValueError(
                "Cluster-robust standard errors need a likelihood and several independent "
                "clusters, which crossed effects, PQL and MQL do not have. Use "
                "confint(method='bootstrap')."
            )
        return self._sandwich

    def _effects(self, interval: Kind, prob: float) -> pd.DataFrame:
        if self.has_model or interval != "propagated":
            return effect_table(self.estimation, self.facts, interval, prob)
        return with_probability(storage.to_frame(self._saved["/effects"]), prob)

    def _usable(self, subject: str) -> Estimation:
        if not is_usable(self.solution):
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
        lines = facts.heading | {"Method": repr(self.method), "Status": self.status}
        lines["Log likelihood"] = f"{value.value:.3f} ({remark})"
        lines["AIC, BIC"] = f"{self.aic:.2f}, {self.bic:.2f} ({facts.parameters} parameters)"
        tables, notes = parameter_tables(facts), (*self.messages, *facts.notes)
        return Page("Mixed model fit", lines | sizes(facts), tables, notes)

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()


_METHODS = (None, "wald", "profile", "bootstrap")


def fit(
    model: Model,
    method: Method | None = None,
    *,
    effects: Effects = None,
    progressbar: bool = True,
) -> Fit:
    """Maximise log p(y | parameters). The priors are not used.

    A hard fit is a result: see its ``status`` and ``messages``. The fit keeps its own copy of the
    model and the data, so later changes to either leave it as it is.

    Examples
    --------
    >>> import pgmm
    >>> round(float(pgmm.fit(pgmm.models.cbpp()).estimates["sd_herd"]), 3)
    0.648
    """
    with progress("Fitting", show=progressbar):
        structure = read(snapshot(as_pymc(model)), effects)
        method = resolve(method, structure, "fit")
        return _fitted(structure, method)


def _fitted(structure: Structure, method: Method) -> Fit:
    return labelled(*against_exact(solve(structure, method)))


def labelled(solution: Solution, exact: Integral) -> Fit:
    verdict, split = solution.verdict, solution.estimands.vector.split
    found = solution.maximum
    value = estimate(solution.method, found.integral, found.theta, exact)
    for supremum in (limit.supremum for limit in solution.limits if limit.supremum):
        value = Estimate(supremum.value, supremum.error, kind=value.kind, method=value.method)
    status, messages = verdict.status, verdict.messages
    is_sound = status in SOUND
    # Where no quadrature applies, a message only says that Laplace's error is uncertain.
    if value.messages and is_sound and has_exact(solution.structure):
        status = "failed"
    messages += value.messages * (is_sound or status == "failed")
    if status != verdict.status:
        failed = Verdict(verdict.values, np.nan * verdict.jacobian, status, messages)
        solution = replace(solution, verdict=failed)
    estimation = Estimation.asymptotic(solution)
    estimates = solution.structure.labels.dataset(split(verdict.values.copy()))
    se = estimates.copy(data=split(estimation.errors.se.copy()))
    return Fit(value, estimates, se, solution.method, status, messages, estimation)


def restore(groups: Mapping[str, xr.Dataset], model: Model | None, progressbar: bool) -> Fit:
    """A saved fit. With its model, the maximum is found again, which no file could hold."""
    about, value = groups["/"].attrs, saving.unpack_estimate(groups["/log_marginal"])
    method, estimates, se = (
        saving.unpack_method(about["method"]),
        groups["/estimates"],
        groups["/se"],
    )
    saved = Fit(value, estimates, se, method, about["status"], about["messages"], None, groups)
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
    ours, theirs = identity(structure), facts.identity
    is_close = np.isclose(ours["density"], theirs["density"], rtol=1e-11, atol=1e-7)
    if ours["digest"] != theirs["digest"] or not is_close:
        raise different
    with progress("Restoring the fit", show=progressbar):
        again = _fitted(structure, resolve(method, structure, "fit"))
    return replace(saved, _estimation=again.estimation)
