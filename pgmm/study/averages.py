"""Means over replicates, with their Monte Carlo errors."""

from __future__ import annotations

import numpy as np

from pgmm.inference.solution import Solution
from pgmm.inference.verdict import SOUND


def is_usable(solution: Solution) -> bool:
    """Whether a fit has estimates. One on the boundary has, and any other counts as failed."""
    return solution.verdict.status in SOUND


def average(values: np.ndarray) -> tuple[float, float]:
    """The mean of independent values and its standard error: NaN where they are too few."""
    count = len(values)
    with np.errstate(invalid="ignore"):
        mean = values.mean() if count else np.nan
        return float(mean), float(values.std(ddof=1) / np.sqrt(count) if count > 1 else np.nan)
