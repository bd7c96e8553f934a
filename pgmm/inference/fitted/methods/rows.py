"""What a fit says of its rows, and of new ones."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pgmm.arguments import (
    Seed,
    check_choice,
)
from pgmm.inference.errors.options import Ddf
from pgmm.inference.fitted import residuals
from pgmm.inference.fitted.check import check
from pgmm.inference.fitted.expectation import Cluster
from pgmm.inference.fitted.explained import r2
from pgmm.inference.fitted.methods.state import FitState
from pgmm.inference.fitted.predict import Scale, predict
from pgmm.inference.fitted.residuals import Kind, Source


class RowTables(FitState):
    @property
    def icc(self) -> dict[str, float]:
        """Each random intercept's share of the variance of a Gaussian or a latent response.

        It is empty where that share is not one number: with random slopes, and for counts.

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("sleepstudy")
        >>> fit = pgmm.fit(pgmm.models.glmm("reaction ~ days + (1 | subject)", data, "gaussian"))
        >>> round(fit.icc["u_subject"], 2)
        0.59
        """
        return dict(self.facts.icc)

    @property
    def r2(self) -> pd.Series:
        """Nakagawa's shares of variance: ``marginal``, of the fixed terms, and ``conditional``.

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("sleepstudy")
        >>> fit = pgmm.fit(pgmm.models.glmm("reaction ~ days + (1 | subject)", data, "gaussian"))
        >>> fit.r2.round(2).tolist()
        [0.28, 0.7]
        """
        return r2(self._sound("r2").solution)

    def predict(
        self,
        data: Any = None,
        *,
        scale: Scale = "response",
        cluster: Cluster = "known",
        prob: float = 0.95,
        var_name: str | None = None,
        ddf: Ddf | None = None,
        robust: bool | None = None,
    ) -> pd.DataFrame:
        """Each row's expected response, or linear predictor: ``mean``, ``lower`` and ``upper``.

        Parameters
        ----------
        data
            A DataFrame for a formula, and otherwise new values of ``pm.Data`` by name. By
            default, the fitted rows.
        scale
            ``"response"`` is the response as the formula writes it, such as ``log(y)``, and
            ``"original"`` undoes that function. ``"link"`` is the linear predictor.
        cluster
            ``"known"`` is the row's own fitted cluster. ``"population"`` is the average over all
            clusters, and ``"new"`` is that average with an interval for one new cluster's mean.
            ``"either"`` is known where a formula's label was fitted, and new elsewhere.
            ``"zero"`` has effects of zero.
        var_name
            One of several responses, or a Deterministic.
        ddf, robust
            As in `summary`.

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("sleepstudy")
        >>> model = pgmm.models.glmm("log(reaction) ~ days + (1 | subject)", data, "gaussian")
        >>> fit = pgmm.fit(model)
        >>> fit.predict({"days": [0, 9]}, scale="original", cluster="zero")["mean"].round().tolist()
        [252.0, 341.0]
        """
        solution = self._usable("Prediction").solution
        return predict(solution, self._errors(ddf, robust), data, scale, cluster, prob, var_name)

    def simulate(
        self,
        draws: int = 1,
        *,
        cluster: Source = "new",
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Responses at the estimates, with the effects behind them, along the dim ``draw``.

        The effects are drawn anew, or with ``cluster="known"`` held at their conditional means.
        A smooth is always held, and effects that stand for the residuals never are. The response
        is as the formula writes it: ``log(y)`` stays a log, and a proportion a proportion.

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("sleepstudy")
        >>> fit = pgmm.fit(pgmm.models.glmm("reaction ~ days + (1 | subject)", data, "gaussian"))
        >>> fit.simulate(3, random_seed=1)["reaction"].shape
        (3, 180)
        """
        rng = np.random.default_rng(random_seed)
        return residuals.simulate(
            self._usable("Simulation").solution, draws, cluster, rng, progressbar
        )

    def residuals(
        self,
        draws: int = 250,
        *,
        kind: Kind = "rank",
        cluster: Source = "known",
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

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("sleepstudy")
        >>> fit = pgmm.fit(pgmm.models.glmm("reaction ~ days + (1 | subject)", data, "gaussian"))
        >>> fit.residuals(kind="ordinary")["residual"].head(2).round(1).tolist()
        [-42.6, -44.0]
        """
        check_choice("kind", kind, ("rank", "ordinary"))
        estimation, rng = self._usable("A residual"), np.random.default_rng(random_seed)
        if kind == "ordinary":
            return residuals.ordinary(estimation.solution, cluster, var_name)
        return residuals.ranks(estimation.solution, draws, cluster, var_name, rng, progressbar)

    def check(
        self,
        draws: int = 250,
        *,
        cluster: Source = "known",
        var_name: str | None = None,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> pd.DataFrame:
        """Tests by simulation, in the rows ``dispersion``, ``zeros`` and ``outliers``.

        ``observed`` is the mean squared Pearson residual, the number of zeros, or the number of
        rows beyond all of ``draws`` simulated responses. ``expected`` is its mean in those data
        sets, and ``statistic`` is the ratio of the two. ``p`` is two-sided, except for outliers.

        Parameters
        ----------
        cluster
            ``"known"`` simulates given the clusters' effects, and ``"new"`` draws them anew.

        Examples
        --------
        >>> import pgmm
        >>> found = pgmm.fit(pgmm.models.epil()).check(random_seed=1)
        >>> bool(found.loc["dispersion", "statistic"] > 1 and found.loc["dispersion", "p"] < 0.05)
        True
        """
        solution, rng = self._usable("A check").solution, np.random.default_rng(random_seed)
        return check(solution, draws, cluster, var_name, rng, progressbar)
