"""Families and links: what a response may be, and its PyMC distribution."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy import special

from .columns import Values, check, drop_unused, factor

BINARY = ("logit", "probit", "cloglog")
LINKS = {
    "bernoulli": BINARY,
    "binomial": BINARY,
    "poisson": ("log",),
    "nb2": ("log",),
    "zip": ("log",),
    "gaussian": ("identity",),
    "gamma": ("log",),
    "ordinal": ("logit",),
}
PARAMETER = {
    "nb2": "alpha",
    "zip": "psi",
    "gaussian": "sigma",
    "gamma": "alpha",
    "ordinal": "cutpoints",
}
INVERSE = {
    "logit": pm.math.sigmoid,
    "probit": pm.math.invprobit,
    "cloglog": lambda eta: 1 - pt.exp(-pt.exp(eta)),
    "log": pt.exp,
    "identity": lambda eta: eta,
}
FORWARD = {
    "logit": special.logit,
    "probit": special.ndtri,
    "cloglog": lambda p: np.log(-np.log1p(-p)),
    "log": np.log,
}
ANSWERS = {
    **dict.fromkeys(("no", "n", "false", "0"), 0.0),
    **dict.fromkeys(("yes", "y", "true", "1"), 1.0),
}


@dataclass(frozen=True)
class Response:
    """The response of each row; a binomial one has `trials`, and a factor has `levels`."""

    y: np.ndarray
    trials: np.ndarray | None = None
    levels: pd.Index | None = None
    note: str | None = None


def choose_link(family: str, link: str | None) -> str:
    """The family's default link, or the given one if the family has it."""
    if family not in LINKS:
        raise ValueError(f"There is no family {family!r}. Choose from {', '.join(LINKS)}.")
    if link is not None and link not in LINKS[family]:
        links = ", ".join(LINKS[family])
        raise ValueError(f"The {family} family has no link {link!r}. Choose from {links}.")
    return link or LINKS[family][0]


def read_response(
    family: str, label: str, values: Values, index: pd.Index, levels: pd.Index | None = None
) -> Response:
    """Check the response against the family's support. New rows reuse the fitted `levels`."""
    subject = f"The {family} response {label!r}"
    binary = LINKS[family] is BINARY
    note = None
    if values.ndim == 2 and (family != "binomial" or values.shape[1] != 2):
        raise ValueError(f"{subject} must be one column. cbind() is for family='binomial'.")
    if family == "ordinal":
        return _ordinal(subject, values, index, levels)
    if isinstance(values, pd.Categorical):
        if not binary:
            raise ValueError(f"{subject} must be a number, but row {index[0]} has {values[0]!r}.")
        values, levels, success = _binary(subject, drop_unused(values), index, levels)
        note = f"{label} = {success!r} is the success."
    check(np.isfinite(values), values, index, f"{subject} must be finite")
    if family == "gamma":
        check(values > 0, values, index, f"{subject} must be positive")
    if family in ("gaussian", "gamma"):
        return Response(np.array(values, float))
    if binary and values.ndim == 1:
        rule = f"{subject} must be 0 or 1 (counts need a binomial cbind(successes, failures))"
        check((values == 0) | (values == 1), values, index, rule)
        trials = np.ones(len(values), np.int64) if family == "binomial" else None
        return Response(values.astype(np.int64), trials, levels, note)
    # The tolerance admits counts that were computed, such as a proportion times its trials.
    whole = np.rint(values)
    valid = (abs(values - whole) < 1e-8) & (whole >= 0) & (whole < 2.0**62)
    check(valid, values, index, f"{subject} must be whole and not negative")
    counts = whole.astype(np.int64)
    return Response(counts[:, 0].copy(), counts.sum(axis=1)) if binary else Response(counts)


def _binary(
    subject: str, values: pd.Categorical, index: pd.Index, levels: pd.Index | None
) -> tuple[np.ndarray, pd.Index | None, Any]:
    """Zeros and ones, the two levels unless they are a yes and a no, and the success."""
    found = values.categories
    answers = found.astype(str).str.strip().str.lower().map(ANSWERS).to_numpy(float)
    if levels is None and not np.isnan(answers).any():
        return answers[values.codes], None, next(iter(found[answers == 1]), "yes")
    levels = found if levels is None else levels
    if len(levels) != 2:
        raise ValueError(f"{subject} must have two levels, but has {list(levels[:6])}.")
    return _codes(subject, values, index, levels).astype(float), levels, levels.tolist()[1]


def _ordinal(subject: str, values: Values, index: pd.Index, levels: pd.Index | None) -> Response:
    if not isinstance(values, pd.Categorical):
        check(np.isfinite(values), values, index, f"{subject} must be finite")
    elif levels is None and not values.ordered and values.categories.dtype.kind not in "iuf":
        raise ValueError(f"{subject} has no order. Give numbers or an ordered pandas Categorical.")
    values = drop_unused(factor(values))
    if levels is None:
        levels = values.categories if values.ordered else values.categories.sort_values()
    if len(levels) < 2:
        raise ValueError(f"{subject} needs at least two levels, but has only {levels[0]}.")
    return Response(_codes(subject, values, index, levels), levels=levels)


def _codes(subject: str, values: pd.Categorical, index: pd.Index, levels: pd.Index) -> np.ndarray:
    codes = levels.get_indexer(values.categories)[values.codes]
    check(codes >= 0, values, index, f"{subject} must be one of {list(levels)}")
    return codes.astype(np.int64)


def distribution(
    family: str, link: str, eta: TensorVariable, parameter: Any, trials: Any
) -> tuple[Any, dict[str, Any], TensorVariable]:
    """The PyMC distribution, its arguments and its mean, given the family's own `parameter`."""
    if family == "ordinal":
        # This is pm.OrderedLogistic, with its probabilities at hand.
        p = pm.OrderedLogistic.compute_p(eta, parameter)
        return pm.Categorical, {"p": p}, p
    mean = INVERSE[link](eta)
    match family:
        case "bernoulli":
            return pm.Bernoulli, {"p": mean}, mean
        case "binomial":
            return pm.Binomial, {"n": trials, "p": mean}, mean
        case "poisson":
            return pm.Poisson, {"mu": mean}, mean
        case "nb2":
            return pm.NegativeBinomial, {"mu": mean, "alpha": parameter}, mean
        case "zip":
            return pm.ZeroInflatedPoisson, {"psi": parameter, "mu": mean}, parameter * mean
        case "gamma":
            return pm.Gamma, {"alpha": parameter, "beta": parameter / mean}, mean
    return pm.Normal, {"mu": mean, "sigma": parameter}, mean
