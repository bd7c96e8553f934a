"""What an exponentiated difference is a ratio of, if of anything."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import logit

from pgmm.models import Formula

type Ratio = tuple[str, float]  # its name, and its log for a difference of one

_COUNTS = ("poisson", "nb1", "nb2", "zip")
_PROPORTIONS = ("bernoulli", "binomial", "betabinomial", "ordinal", "categorical")


def ratio_of_means(formula: Formula) -> str:
    if formula.transform:
        return f"ratio of {'geometric' if log_slope(formula) else 'back-transformed'} means"
    if formula.family in _PROPORTIONS:
        return "risk ratio"
    return "rate ratio" if formula.family.endswith(_COUNTS) else "ratio of means"


def ratio_on_link(formula: Formula) -> Ratio | None:
    """That of a difference in the mean's linear predictor."""
    if formula.transform:
        if formula.link != "identity":
            return None
        if slope := log_slope(formula):
            return ratio_of_means(formula), slope
        return ("odds ratio", slope) if (slope := _slope(formula, logit)) else None
    if formula.family == "weibull" or formula.response_label.startswith("Surv("):
        return "time ratio", 1.0
    hazard = "inverse hazard ratio" if formula.family == "ordinal" else "hazard ratio"
    names = {"log": ratio_of_means(formula), "logit": "odds ratio", "cloglog": hazard}
    if formula.family == "lognormal":
        names["log"] = "ratio of geometric means"
    return (names[formula.link], 1.0) if formula.link in names else None


def log_slope(formula: Formula) -> float | None:
    """How fast the log of the original response rises with the written one, if that is constant."""
    return _slope(formula, np.log)


@np.errstate(all="ignore")
def _slope(formula: Formula, scale: Callable[[np.ndarray], np.ndarray]) -> float | None:
    assert formula.transform is not None
    slopes = np.diff(scale(formula.transform.undo([-0.5, 0.5, 1.5])))
    is_straight = np.isfinite(slopes).all() and np.isclose(*slopes, rtol=1e-9, atol=0)
    return float(slopes[0]) if is_straight else None
