"""Coefficients as the ratios that they stand for."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd

from pgmm.results.names import split

type Ratios = Mapping[str, tuple[str, float | None]]  # as in ``Facts.ratios``


def ratio_of(name: str, ratios: Ratios) -> tuple[str, float]:
    """The name of the ratio that a coefficient stands for, and its log for a coefficient of 1."""
    ratio, log = ratios.get(split(name)[0], ("ratio", 1.0))
    if log is None:
        raise ValueError(
            f"A coefficient on {ratio} is not the log of any ratio. For ratios of the means, use "
            "contrasts(..., scale='log', exponentiate=True). If the response is a logarithm, "
            "write that in the formula, as in log(y) ~ x."
        )
    return ratio, log


def log_ratios(table: pd.DataFrame, ratios: Ratios) -> np.ndarray:
    """That log for each fixed effect in a table of estimates."""
    roles = table["role"].items()
    return np.array(
        [ratio_of(str(name), ratios)[1] if role == "fixed" else 1.0 for name, role in roles]
    )


def named_ratios(ratios: Ratios) -> str:
    """Which ratio each variable's coefficients are given as."""
    names = [f"{variable} as {plural(ratio)}" for variable, (ratio, _) in ratios.items()]
    return f"with {', '.join(names)}" if names else ""


def plural(ratio: str) -> str:
    return ratio.replace("ratio", "ratios")
