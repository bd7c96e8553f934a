"""A fit's marginal means, and what follows from them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd

from pgmm.inference.errors.options import Ddf
from pgmm.inference.fitted.means.average import Population, Scale
from pgmm.inference.fitted.means.grid import Names, Over
from pgmm.inference.fitted.means.tables import Request, contrasts, means, trends
from pgmm.inference.fitted.methods.state import FitState
from pgmm.results.multiplicity import Adjust


class MeanTables(FitState):
    def means(
        self,
        terms: Names,
        *,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        over: Over = "grid",
        scale: Scale = "response",
        cluster: Population = "zero",
        letters: bool = False,
        prob: float = 0.95,
        ddf: Ddf | None = None,
        robust: bool | None = None,
    ) -> pd.DataFrame:
        """Marginal means: ``mean``, ``se``, ``df``, ``lower`` and ``upper``.

        Parameters
        ----------
        terms, by
            Variables of the fixed terms. There is a row for each combination of their values.
            With ``None`` there is one overall mean.
        at
            Values for some variables, in place of a factor's levels or a number's mean.
        over
            What is averaged over. ``"grid"`` has the other factors' levels with equal weights,
            and ``"proportional"`` with their shares of the data. ``"data"`` has each fitted row as
            it is, but for ``terms`` and ``at``; ``by`` then sorts the rows into subgroups.
        scale
            ``"response"`` undoes the link, and any function such as ``log(y)`` in the formula.
            ``"link"``, ``"log"`` and ``"logit"`` are those functions of that same mean.
            ``"predictor"`` is the average linear predictor, which leaves out any zero part.
        cluster
            ``"zero"`` has effects of zero, and ``"population"`` is the average over all clusters.
        letters
            Adds a column in which means that share a letter do not differ by Tukey's test, at
            ``1 - prob`` and within each level of ``by``.
        ddf, robust
            As in `summary`.

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("cbpp")
        >>> formula = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
        >>> fit = pgmm.fit(pgmm.models.glmm(formula, data, "binomial"))
        >>> fit.means("period", cluster="population")["mean"].round(2).tolist()
        [0.22, 0.1, 0.09, 0.06]
        """
        fitted = self._usable("A marginal mean"), self._errors(ddf, robust)
        return means(Request(*fitted, terms, by, at, over, scale, cluster, prob), letters)

    def contrasts(
        self,
        term: Names,
        *,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        over: Over = "grid",
        against: Any = None,
        adjust: Adjust | None = None,
        scale: Scale = "link",
        cluster: Population = "zero",
        trend: str | None = None,
        prob: float = 0.95,
        exponentiate: bool = False,
        ddf: Ddf | None = None,
        robust: bool | None = None,
    ) -> pd.DataFrame:
        """Differences of `means`: ``estimate``, ``se``, ``df``, ``lower``, ``upper`` and ``p``.

        They are those of the table that `means` gives for the same arguments and ``scale``.

        Parameters
        ----------
        against
            A level that each of the others is compared with. By default, all pairs are.
        adjust
            For the number of comparisons within each level of ``by``, in p-values and intervals.
            The default is Tukey's method for all pairs, and Dunnett's with ``against``.
        trend
            A number, whose `trends` are compared in place of the means.
        exponentiate
            Gives ratios, labelled ``a / b``: odds, rate or time ratios by the link, and ratios of
            the means with ``scale="log"``. It is refused where a difference is the log of none.

        Examples
        --------
        A trial's marginal risk ratio after six months:

        >>> import pgmm
        >>> formula = "severe ~ treatment * time + (1 | patient)"
        >>> fit = pgmm.fit(pgmm.models.glmm(formula, pgmm.models.load("toenail"), "bernoulli"))
        >>> options = {"at": {"time": 6}, "over": "data", "cluster": "population"}
        >>> ratio = fit.contrasts("treatment", scale="log", exponentiate=True, **options)
        >>> round(ratio["estimate"].item(), 1)
        1.4
        """
        fitted = self._usable("A contrast"), self._errors(ddf, robust)
        request = Request(*fitted, term, by, at, over, scale, cluster, prob, trend)
        return contrasts(request, against, adjust, exponentiate)

    def trends(
        self,
        variable: str,
        *,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        over: Over = "grid",
        scale: Scale = "link",
        cluster: Population = "zero",
        prob: float = 0.95,
        ddf: Ddf | None = None,
        robust: bool | None = None,
    ) -> pd.DataFrame:
        """Slopes of `means` in a number: ``estimate``, ``se``, ``df``, ``lower``, ``upper``, ``p``.

        There is a row for each level of ``by``, which may be the variable itself at the values in
        ``at``. With ``over="data"`` and ``scale="response"`` this is the average marginal effect.

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("sleepstudy")
        >>> fit = pgmm.fit(pgmm.models.glmm("reaction ~ days + (days | subject)", data, "gaussian"))
        >>> round(fit.trends("days")["estimate"].item(), 2)
        10.47
        """
        fitted = self._usable("A trend"), self._errors(ddf, robust)
        return trends(Request(*fitted, None, by, at, over, scale, cluster, prob, variable))
