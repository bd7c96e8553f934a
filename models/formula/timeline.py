"""The times of each cluster's series, and where a new time falls among them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

# The correlation at each gap and its slope, given the parameter of the series.
type Decay = Callable[[np.ndarray, float], tuple[np.ndarray, np.ndarray]]


class NewLevels(NamedTuple):
    """Levels that were not fitted but depend on those that were, such as new places.

    For a value of the term's ``parameter``, the ``regression`` gives their weights (new level,
    fitted effect), and the share of their variance that those leave.
    """

    size: int
    parameter: str
    regression: Callable[[float], tuple[sparse.csr_array, np.ndarray]]


def autoregressive(gaps: np.ndarray, corr: float) -> tuple[np.ndarray, np.ndarray]:
    """A negative correlation says nothing of the times between two steps."""
    base = np.where(gaps % 1 == 0, corr, max(corr, 0.0))
    return base**gaps, gaps * base ** np.maximum(gaps - 1, 0)


def exponential(gaps: np.ndarray, length: float) -> tuple[np.ndarray, np.ndarray]:
    correlation = np.exp(-gaps / length)
    return correlation, correlation * gaps / length**2


DECAYS: dict[str, Decay] = {"corr": autoregressive, "range": exponential}  # by their parameters


@dataclass(frozen=True, eq=False)
class Timeline:
    """Distinct pairs of a ``cluster`` and a ``time``, sorted by both. Each has an effect."""

    cluster: np.ndarray
    time: np.ndarray

    @classmethod
    def of(cls, cluster: np.ndarray, time: np.ndarray) -> "Timeline":
        pairs = np.unique(_pairs(cluster, time))
        return cls(pairs.real.astype(int), pairs.imag)

    @cached_property
    def follows(self) -> np.ndarray:
        """Whether each effect has an earlier one in its cluster."""
        return np.append(False, np.diff(self.cluster) == 0)

    @cached_property
    def gaps(self) -> np.ndarray:
        """From those earlier ones."""
        return np.diff(self.time)[self.follows[1:]]

    @property
    def typical_gap(self) -> float:
        return float(np.median(self.gaps)) if len(self.gaps) else 1.0

    def locate(
        self, cluster: np.ndarray, time: np.ndarray, parameter: str
    ) -> tuple[np.ndarray, NewLevels | None]:
        """Each row's effect: -1 in a new cluster, and past the fitted ones at a new time."""
        own, pairs = _pairs(self.cluster, self.time), _pairs(cluster, time)
        index = np.searchsorted(own, pairs).clip(max=len(own) - 1)
        is_new = (own[index] != pairs) & (cluster >= 0)
        codes, new = pd.factorize(pairs[is_new])
        index[is_new], index[cluster < 0] = len(own) + codes, -1
        between = partial(self._between, new, DECAYS[parameter])
        return index, NewLevels(len(new), parameter, between) if len(new) else None

    def _between(
        self, new: np.ndarray, decay: Decay, value: float
    ) -> tuple[sparse.csr_array, np.ndarray]:
        """A Markov series depends on the fitted times only through the one on each side."""
        after = np.searchsorted(_pairs(self.cluster, self.time), new)
        sides = np.stack([after - 1, after])
        inside = sides.clip(0, len(self.time) - 1)
        gaps = np.abs(self.time[inside] - new.imag)
        correlations = decay(gaps, value)[0]
        correlations *= (sides == inside) & (self.cluster[inside] == new.real)
        unexplained = 1 - correlations**2
        across = (1 - correlations.prod(axis=0) ** 2).clip(np.finfo(float).tiny)
        weights = correlations * unexplained[::-1] / across
        entries = weights.ravel(), (np.tile(np.arange(len(new)), 2), inside.ravel())
        variance = unexplained.prod(axis=0) / across
        return sparse.csr_array(entries, (len(new), len(self.time))), variance


def _pairs(cluster: np.ndarray, time: np.ndarray) -> np.ndarray:
    """NumPy sorts and searches complex numbers by their real parts, and then by the imaginary."""
    return cluster + 1j * time
