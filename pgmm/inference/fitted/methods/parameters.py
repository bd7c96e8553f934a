"""The tables of a fit's parameters and effects."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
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

    def _terms(self, kind: int) -> Hypotheses:
        if (saved := self._saved.get(f"/terms{kind}")) is not None:
            return unpack_hypotheses(saved)
        return term_hypotheses(self.solution, self._estimates.table, kind)

    @cached_property
    def _propagated(self) -> pd.DataFrame:
        if self._saved:
            return storage.to_frame(self._saved["/effects"])
        return effect_table(self.solution, self._errors(), self.facts, "propagated", 0.95)
