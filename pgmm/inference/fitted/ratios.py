"""What an exponentiated difference is a ratio of, if of anything."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import logit

from pgmm.inference.fitted.link import find_link, name_of_link
from pgmm.models import Formula, formula_of
from pgmm.models.families.family import FAMILIES
from pgmm.structure.errors import StructureError
from pgmm.structure.responses.response import is_mean_parameter
from pgmm.structure.structure import Structure

type Ratio = tuple[str, float]  # its name, and its log for a difference of one

_COUNTS = ("poisson", "nb1", "nb2", "zip")
_PROPORTIONS = ("bernoulli", "binomial", "betabinomial", "ordinal", "categorical")


def coefficient_ratios(structure: Structure) -> dict[str, tuple[str, float | None]]:
    """As in ``Facts.ratios``. A model written by hand is judged by the link that it has."""
    if formula := formula_of(structure.model):
        own = FAMILIES[formula.family].parameters
        parts = {
            "mean": ratio_on_link(formula) or (where(formula), None),
            "zero": ("odds ratio of a zero", 1.0),
            "dispersion": (f"ratio of {own[0].name}" if own else "", 1.0),
        }
        found = {name: parts[name.partition("_")[2] or "mean"] for name in formula.fixed}
        return found | {x.coefficients: parts[x.part] for x in formula.terms if x.coefficients}
    try:
        link = find_link(structure)
    except StructureError:
        return {}
    # Under an identity link the response may be a log already, and then there is no telling.
    if (name := name_of_link(structure, link)) not in ("logit", "probit", "inverse"):
        return {}
    ratio = ("odds ratio", 1.0) if name == "logit" else (f"the {name} link", None)
    is_mean, slices = is_mean_parameter(structure), structure.parameters.slices
    return {variable: ratio for variable, at in slices.items() if is_mean[at].all()}


def where(formula: Formula) -> str:
    """The scale of the linear predictor, in words."""
    transform = formula.transform
    return f"the {formula.link} link" + (f" of {transform.written}" if transform else "")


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
    is_straight = np.isfinite(slopes).all() and np.isclose(slopes[0], slopes[1], rtol=1e-9, atol=0)
    return float(slopes[0]) if is_straight else None
