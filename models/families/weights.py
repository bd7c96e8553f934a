"""Weights, and what they mean."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from pgmm.arguments import check_choice

from ..formula.columns import check, convert, require
from .family import FAMILIES

type Meaning = Literal["frequency", "precision", "trials"]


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


def read_weights(weights: Any, data: pd.DataFrame) -> np.ndarray:
    """A column's values or an array, checked. NaN marks a missing one."""
    if isinstance(weights, str):
        require([weights], data.columns)
        weights = data[weights]
    if np.shape(weights) != (len(data),):
        raise ValueError(f"weights must be a column name or {len(data)} numbers, one for each row.")
    if isinstance(weights, pd.Series) and not weights.index.equals(data.index):
        raise ValueError("weights has another index than the data. Give a column name or an array.")
    values = convert(pd.Series(weights, data.index, name="weights"), labels=False)
    if isinstance(values, pd.Categorical):
        raise ValueError(f"weights must be numbers, but row {data.index[0]} has {values[0]!r}.")
    valid = ~((values < 0) | np.isinf(values))
    check(valid, values, data.index, "weights must be finite and not negative")
    return values.copy()
