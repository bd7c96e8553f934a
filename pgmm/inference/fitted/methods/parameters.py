"""The tables of a fit's parameters and effects."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any, Literal

import numpy as np
import pandas as pd

from pgmm.arguments import (
    Seed,
    check_choice,
    check_count,
    check_probability,
)
from pgmm.inference.errors.options import Ddf
from pgmm.inference.fitted.confint import bootstrap, percentiles, profile_ends, select
from pgmm.inference.fitted.effects import effect_table, with_probability
from pgmm.inference.fitted.influence import influence
from pgmm.inference.fitted.intervals import KINDS, Kind
from pgmm.inference.fitted.methods.state import FitState
from pgmm.inference.fitted.terms import (
    TYPES,
    Hypotheses,
    term_hypotheses,
    unpack_hypotheses,
)
from pgmm.results import storage
from pgmm.results.equations import read_hypothesis
from pgmm.results.expressions import Expression, read_expression
from pgmm.results.ratios import log_ratios, named_ratios
from pgmm.results.table import captioned, intervals, sentences

_METHODS = (None, "wald", "profile", "bootstrap")


class ParameterTables(FitState):
    @property
    def has_terms(self) -> bool:
        """Whether `anova` can answer. Without the model, that takes a file with the terms."""
        return self.has_model or "/terms3" in self._saved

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
            It is refused where they are the logs of no ratio, as under a probit link.

        Examples
        --------
        >>> import pgmm
        >>> fit = pgmm.fit(pgmm.models.cbpp())
        >>> round(float(fit.summary(exponentiate=True).at["beta[period[p2]]", "estimate"]), 2)
        0.37
        """
        estimates, ratios = self._estimates, self.facts.ratios if exponentiate else {}
        logs = log_ratios(estimates.table, ratios) if exponentiate else None
        table = estimates.summary(self._wald(ddf, robust, is_joint=False), prob, logs)
        clauses = named_ratios(ratios), intervals(prob, self._name_of_errors(ddf, robust))
        return captioned(table, sentences(*clauses))

    def cov(self, robust: bool | None = None, *, ddf: Ddf | None = None) -> pd.DataFrame:
        """The covariance of the estimates on their natural scale.

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("sleepstudy")
        >>> fit = pgmm.fit(pgmm.models.glmm("reaction ~ days + (1 | subject)", data, "gaussian"))
        >>> round(float(fit.cov().loc["beta[days]", "beta[days]"]), 3)
        0.647
        """
        names = self._estimates.table.index
        return pd.DataFrame(
            self._wald(ddf, robust, is_joint=False).covariance, names, names.rename(None), copy=True
        )

    def anova(
        self, type: Literal[2, 3] = 3, *, ddf: Ddf | None = None, robust: bool | None = None
    ) -> pd.DataFrame:
        """The F test of each term: ``df``, ``den_df``, ``F`` and ``p``, however factors are coded.

        Type 3 averages a term over the levels of the factors that it interacts with. Type 2 takes
        it after all terms that do not contain it. A model written by hand has a row for each
        variable of coefficients.

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("sleepstudy")
        >>> fit = pgmm.fit(pgmm.models.glmm("reaction ~ days + (1 | subject)", data, "gaussian"))
        >>> fit.anova().loc["days", ["df", "den_df", "F"]].round(1).tolist()
        [1.0, 161.0, 169.4]
        """
        check_choice("type", type, TYPES)
        hypotheses = {term: (x, 0) for term, x in self._terms(type).items()}
        table = self._estimates.tests(self._wald(ddf, robust), hypotheses)
        return captioned(table, f"Type {'I' * type} F tests ({self._name_of_errors(ddf, robust)}).")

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

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("sleepstudy")
        >>> fit = pgmm.fit(pgmm.models.glmm("reaction ~ days + (1 | subject)", data, "gaussian"))
        >>> round(fit.test("days = 10")["p"].item(), 2)
        0.56
        """
        facts = self._estimates
        matrix, values = read_hypothesis(hypothesis, list(facts.table.index[facts.is_fixed]))
        contrasts = matrix @ np.eye(len(facts.table))[facts.is_fixed]
        table = facts.tests(self._wald(ddf, robust), {"hypothesis": (contrasts, values)})
        return captioned(table, f"F test ({self._name_of_errors(ddf, robust)}).")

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

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("sleepstudy")
        >>> fit = pgmm.fit(pgmm.models.glmm("reaction ~ days + (1 | subject)", data, "gaussian"))
        >>> fit.confint("sd_subject")[["lower", "upper"]].round().to_numpy().tolist()
        [[27.0, 55.0]]
        """
        facts = self._estimates
        table = facts.table.loc[select(facts.table, parameters)]
        expressions = [Expression.of_row(facts, name) for name in table.index]
        wald = self.summary(robust, ddf=ddf, prob=prob).loc[table.index]
        settings = method, prob, ddf, robust, replicates, random_seed, progressbar
        found = self._intervals(expressions, wald[["estimate", "lower", "upper"]], *settings)
        return captioned(found, sentences(f"{100 * prob:g}% intervals"), prob=prob)

    def derived(
        self,
        expression: str,
        *,
        method: Literal["wald", "profile", "bootstrap"] | None = None,
        prob: float = 0.95,
        ddf: Ddf | None = None,
        robust: bool | None = None,
        replicates: int = 500,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> pd.DataFrame:
        """Any function of the estimates, as one row: ``estimate``, ``se``, ``lower``, ``upper``.

        Parameters
        ----------
        expression
            Text in the names of `summary`, with ``+ - * / ^``, ``pi``, ``exp``, ``log``, ``log2``,
            ``log10``, ``sqrt``, ``plogis`` and ``qlogis``. It is parsed, and never run. Each entry
            of `icc` is a name too, as ``icc[u_g]``, and ``icc`` is their sum.
        method
            As in `confint`: by default, Wald for a function of the fixed effects alone, and the
            profile likelihood for any other. The ``se`` is always by the delta method.

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("sleepstudy")
        >>> fit = pgmm.fit(pgmm.models.glmm("reaction ~ days + (1 | subject)", data, "gaussian"))
        >>> fit.derived("sd_subject^2 / (sd_subject^2 + sigma^2)").round(2).to_numpy().tolist()
        [[0.59, 0.09, 0.41, 0.77]]
        """
        facts, is_text = self._estimates, isinstance(expression, str)
        aliases = self.facts.icc_expressions if is_text and "icc" in expression else {}
        function = read_expression(expression, facts.table, aliases)
        row = function.wald(facts, self._wald(ddf, robust), prob)
        wald = pd.DataFrame([row], pd.Index([expression], name="expression"))
        settings = method, prob, ddf, robust, replicates, random_seed, progressbar
        found = self._intervals([function], wald, *settings)
        how = found.pop("method").item()
        caption = sentences(f"{100 * prob:g}% {how.replace('wald', 'Wald')} interval")
        return captioned(found, caption, prob=prob, method=how)

    def influence(self, group: str | None = None, *, progressbar: bool = True) -> pd.DataFrame:
        """A row for each cluster, with its ``cooks_distance`` and its leverage on each coefficient.

        ``leverage[x]`` is the cluster's share of the information on the coefficient ``x``, and
        ``leverage`` adds up to the number of coefficients. ``dfbetas[x]`` is that estimate less
        the one without the cluster, in standard errors. The variances are held as they are, and
        outside a linear model the deletion is one Newton step.

        Parameters
        ----------
        group
            One of a formula's groups, whose levels are then left out in turn. By default it is the
            outermost of nested groups, and each of crossed ones.

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("sleepstudy")
        >>> fit = pgmm.fit(pgmm.models.glmm("reaction ~ days + (days | subject)", data, "gaussian"))
        >>> int(fit.influence()["cooks_distance"].idxmax())
        309
        """
        return influence(self._sound("Influence"), self._estimates, group, progressbar)

    def _intervals(
        self,
        expressions: list[Expression],
        wald: pd.DataFrame,
        method: str | None,
        prob: float,
        ddf: Ddf | None,
        robust: bool | None,
        replicates: int,
        random_seed: Seed,
        show: bool,
    ) -> pd.DataFrame:
        """The table of ``wald`` intervals, with each one's ``method`` and the ends by that."""
        facts, robust = self._estimates, self.robust if robust is None else robust
        if method == "bootstrap" and ddf is not None:
            raise ValueError("A bootstrap's intervals have no degrees of freedom. Leave ddf= out.")
        check_choice("method", method, (None, "wald") if robust else _METHODS)
        is_wald = np.array([robust or facts.is_fixed[x.rows].all() for x in expressions])
        how = np.where(is_wald, method or "wald", method or "profile")
        ends = wald[["lower", "upper"]].to_numpy(copy=True)
        if method == "bootstrap":
            check_count("replicates", replicates)
            positions, rng = facts.table["position"].to_numpy(), np.random.default_rng(random_seed)
            draws = bootstrap(self._sound("A bootstrap"), positions, replicates, rng, show)
            draws = np.column_stack([x(draws[:, x.rows].T) for x in expressions])
            known = wald["estimate"].notna().to_numpy()
            ends[known] = percentiles(draws[:, known], list(wald.index[known]), prob)
        elif "profile" in how:
            chosen, estimation = (
                list(compress(expressions, how == "profile")),
                self._usable("A profile"),
            )
            errors = self._wald(ddf, robust) if (ddf or self.ddf) != "asymptotic" else None
            ends[how == "profile"] = profile_ends(estimation, facts, errors, chosen, prob, show)
        return wald.assign(lower=ends[:, 0], upper=ends[:, 1], method=how)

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

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("sleepstudy")
        >>> fit = pgmm.fit(pgmm.models.glmm("reaction ~ days + (1 | subject)", data, "gaussian"))
        >>> round(float(fit.effects().at[("u_subject", 308), "mean"]), 1)
        40.8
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
        caption = f"The effects' conditional means, with {100 * prob:g}% {interval} intervals."
        return captioned(table.drop(columns="df", errors="ignore"), caption)

    def _terms(self, kind: int) -> Hypotheses:
        if (saved := self._saved.get(f"/terms{kind}")) is not None:
            return unpack_hypotheses(saved)
        return term_hypotheses(self.solution, self._estimates.table, kind)

    @cached_property
    def _propagated(self) -> pd.DataFrame:
        if self._saved:
            return storage.to_frame(self._saved["/effects"])
        return effect_table(self.solution, self._errors(), self.facts, "propagated", 0.95)
