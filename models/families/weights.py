"""Weights and known variances, and what they mean."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from pgmm.arguments import check_choice

from ..formula.columns import check, convert, require
from .family import FAMILIES

type Meaning = Literal["frequency", "precision", "trials", "variances"]


def choose_meaning(family: str, weights: Any, weights_are: Any) -> Meaning | None:
    """What the user said the weights are. Only a continuous response leaves a doubt."""
    if weights is None:
        if weights_are is not None:
            raise ValueError(f"weights_are={weights_are!r} is given, but no weights.")
        return None
    record = FAMILIES[family]
    if weights_are is None and record.is_continuous:
        raise ValueError(
            f"Weights of a {family} response are ambiguous. Give weights_are='precision' if a "
            "row's variance is divided by its weight, as in lmer, or weights_are='frequency' if a "
            "row stands for so many equal rows."
        )
    meaning: Meaning = "frequency" if weights_are is None else weights_are
    check_choice("weights_are", meaning, ("frequency", "precision"))
    if meaning == "precision" and not any(x.precision_power for x in record.parameters):
        raise ValueError(
            f"The {family} family has no variance of its own for a precision to divide. Its "
            "weights can only be frequencies."
        )
    return meaning


def check_variances(family: str, weights: Any, dispersion: str | None) -> None:
    """Known variances are the whole of a Gaussian residual."""
    if family != "gaussian":
        raise ValueError(f"variances= is for the gaussian family, and not for {family}.")
    if weights is not None or dispersion is not None:
        other = "dispersion" if weights is None else "weights"
        raise ValueError(
            f"variances= gives each row's residual variance, so it cannot have {other}= beside it. "
            "For a further variance, add a random term with a level for each row."
        )


def argument_of(meaning: Meaning | None) -> str:
    return "variances" if meaning == "variances" else "weights"


def read_weights(weights: Any, data: pd.DataFrame, meaning: Meaning | None) -> np.ndarray:
    """A column's values or an array, checked. NaN marks a missing one."""
    name = argument_of(meaning)
    if isinstance(weights, str):
        require([weights], data.columns)
        weights = data[weights]
    if np.shape(weights) != (len(data),):
        raise ValueError(f"{name} must be a column name or {len(data)} numbers, one for each row.")
    if isinstance(weights, pd.Series) and not weights.index.equals(data.index):
        raise ValueError(f"{name} has another index than the data. Give a column name or an array.")
    values = convert(pd.Series(weights, data.index, name=name), labels=False)
    if isinstance(values, pd.Categorical):
        raise ValueError(f"{name} must be numbers, but row {data.index[0]} has {values[0]!r}.")
    is_low, rule = (
        (values <= 0, "positive") if name == "variances" else (values < 0, "not negative")
    )
    check(~(is_low | np.isinf(values)), values, data.index, f"{name} must be finite and {rule}")
    return values.copy()
