"""The attributes by which the package maketables reads a fit."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from pgmm.inference.fitted.methods.state import FitState
from pgmm.results.sections import MEAN, VARIANCES, sections

_COLUMNS = {"estimate": "b", "se": "se", "z": "t", "p": "p", "lower": "ci95l", "upper": "ci95u"}


class ForMaketables(FitState):
    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        table = sections(self.facts).join(self.facts.summary(self.facts.wald))
        is_clear = table["section"].isin([MEAN, VARIANCES]) | (table["label"] == table.index)
        labels = np.where(is_clear, table["label"], table["section"] + ", " + table["label"])
        table = table[list(_COLUMNS)].rename(columns=_COLUMNS)
        return table.set_axis(pd.Index(labels, name="Coefficient"))

    @property
    def __maketables_depvar__(self) -> str:
        return self.facts.response_name

    @property
    def __maketables_vcov_info__(self) -> dict[str, Any]:
        return {"vcov_type": self.facts.errors, "clustervar": None}

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return ["N", "ll", "aic"]

    def __maketables_stat__(self, key: str) -> Any:
        rows = self.facts.rows
        found = {"N": int(rows) if rows.is_integer() else rows, "se_type": self.facts.errors}
        return (found | {"ll": self.log_marginal.value, "aic": self.aic, "bic": self.bic}).get(key)
