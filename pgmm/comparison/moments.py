"""What a method says of each element of some variables, and how surely."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from scipy import stats

from pgmm.integrators.joint.diagnostics import effective_size

# The rows of a (statistic, element) array. ``ess`` is infinite where nothing was drawn.
STATISTICS = ("mean", "sd", "mcse_mean", "mcse_sd", "ess")
_CHUNK = 200  # elements at once, which bounds the work space


def known(moments: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """From each variable's means and sds, which are free of Monte Carlo error."""
    mean, sd = np.hstack([np.zeros((2, 0)), *(np.reshape(x, (2, -1)) for x in moments.values())])
    return np.array([mean, sd, *np.zeros((2, len(sd))), np.full(len(sd), np.inf)])


def drawn(draws: Mapping[str, np.ndarray], worth: float = np.inf) -> np.ndarray:
    """From each variable's draws (chain, draw, ...), which are worth ``worth`` at the most.

    Resampled draws are shuffled, so their autocorrelation does not show how few they really are.
    """
    parts = [np.zeros((len(STATISTICS), 0))]
    for values in draws.values():
        flat = np.moveaxis(values.reshape(*values.shape[:2], -1), -1, 0)
        for start in range(0, len(flat), _CHUNK):
            parts.append(_summarise(np.array(flat[start : start + _CHUNK], float), worth))
    return np.hstack(parts)


def _summarise(x: np.ndarray, worth: float) -> np.ndarray:
    mean = x.mean(axis=(1, 2))
    squares = (x - mean[:, None, None]) ** 2
    sd = np.sqrt(squares.mean(axis=(1, 2)))
    with np.errstate(all="ignore"):  # a constant has no effective size
        ess, ess_of_squares = np.fmin(effective_size(np.array([x, squares])), worth)
        mcse_sd = squares.std(axis=(1, 2)) / np.sqrt(ess_of_squares) / (2 * sd)
    ess_of_both = np.minimum(ess, ess_of_squares)
    return np.array([mean, sd, sd / np.sqrt(ess), np.nan_to_num(mcse_sd), ess_of_both])


def chance_limit(alarm: float, count: int, ess: np.ndarray | float) -> np.ndarray:
    """The size that any of ``count`` standardised differences passes with a chance of ``alarm``.

    A Monte Carlo error is itself estimated, and from correlated draws, so its degrees of freedom
    are taken as a small part of the effective size.
    """
    freedom = np.clip(np.nan_to_num(np.asarray(ess, float) / 20), 4, 1e4)
    return stats.t.isf(alarm / (2 * max(count, 1)), freedom)
