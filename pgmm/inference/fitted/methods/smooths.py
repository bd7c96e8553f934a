"""What a fit says of its smooths."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import pandas as pd

from pgmm.inference.errors.options import Ddf
from pgmm.inference.fitted.methods.state import FitState
from pgmm.inference.fitted.smooths.bands import band
from pgmm.inference.fitted.smooths.table import smooth_table
from pgmm.results import storage
from pgmm.results.table import captioned

_CAPTION = "Each smooth's effective degrees of freedom, and the test that it is zero everywhere."


class SmoothTables(FitState):
    def smooths(self, *, ddf: Ddf | None = None, robust: bool | None = None) -> pd.DataFrame:
        """A row for each smooth, in the formula's order.

        ``edf`` is its effective degrees of freedom: 1 for a straight line, and at most ``max_edf``.
        ``p`` tests that it is zero everywhere (Wood 2013), by a ``statistic`` that is then nearly
        chi-squared on ``df``, and allows for the error in the variances as ``ddf`` does.

        Examples
        --------
        >>> import pgmm
        >>> formula = "bp_change ~ s(log2_dose, k=6) + (1 | animal)"
        >>> fit = pgmm.fit(pgmm.models.glmm(formula, pgmm.models.load("rabbit"), "gaussian"))
        >>> fit.smooths()["edf"].round(1).to_dict()
        {'s(log2_dose)': 3.2}
        """
        if self._rule(ddf, robust) == self._rule(None, None):
            return captioned(self._smooths.copy(), _CAPTION)
        return captioned(smooth_table(self.estimation, self._errors(ddf, robust)), _CAPTION)

    def band(
        self,
        smooth: str | None = None,
        at: Any = None,
        *,
        prob: float = 0.95,
        ddf: Ddf | None = None,
        robust: bool | None = None,
    ) -> pd.DataFrame:
        """One smooth, on the scale of its predictor: ``estimate``, ``se``, ``lower``, ``upper``.

        On average along the smooth, the band covers it with probability ``prob``. For the mean
        response, with the intercept and the other terms, see `means` and `predict`.

        Parameters
        ----------
        smooth
            Its label in `smooths`, unless there is only one.
        at
            Values of its variables, by name. By default, an even grid over the fitted ones.

        Examples
        --------
        >>> import pgmm
        >>> formula = "bp_change ~ s(log2_dose, k=6) + (1 | animal)"
        >>> fit = pgmm.fit(pgmm.models.glmm(formula, pgmm.models.load("rabbit"), "gaussian"))
        >>> fit.band(at={"log2_dose": [-2, 3]})["estimate"].round().tolist()
        [-10.0, 16.0]
        """
        return band(self._usable("A band").solution, self._errors(ddf, robust), smooth, at, prob)

    @cached_property
    def _smooths(self) -> pd.DataFrame:
        if "/smooths" in self._saved:
            return storage.to_frame(self._saved["/smooths"])
        return smooth_table(self._estimation)
