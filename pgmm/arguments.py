"""The arguments that many verbs share, and their checks."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from statistics import NormalDist

import numpy as np

type Effects = str | Sequence[str] | None
type Seed = int | np.random.Generator | None


def check_count(name: str, value: object, most: float = np.inf) -> int:
    """``value`` as a whole number from 1 to ``most``."""
    if not isinstance(value, Integral) or isinstance(value, bool) or not 1 <= int(value) <= most:
        limit = f"from 1 to {most:,}" if np.isfinite(most) else "of at least 1"
        raise ValueError(f"{name} must be a whole number {limit}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_probability(prob: float) -> None:
    if not (isinstance(prob, Real) and 0 < prob < 1):
        raise ValueError(f"prob must lie between 0 and 1, as 0.9 does, not {prob!r}.")


def normal_quantile(prob: float) -> float:
    """The half width of a central interval, in standard deviations."""
    check_probability(prob)
    return -NormalDist().inv_cdf((1 - prob) / 2)
