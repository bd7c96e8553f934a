"""Means over replicates, with their Monte Carlo errors."""

from __future__ import annotations

import numpy as np


def average(values: np.ndarray) -> tuple[float, float]:
    """The mean of independent values and its standard error: NaN where they are too few."""
    count = len(values)
    with np.errstate(invalid="ignore"):
        mean = values.mean() if count else np.nan
        return float(mean), float(values.std(ddof=1) / np.sqrt(count) if count > 1 else np.nan)
