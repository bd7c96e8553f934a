"""Entries of a sparse matrix's inverse, from its factor."""

from contextlib import suppress

import numba
import numpy as np


@numba.njit(nogil=True)
def selected_inverse(
    starts: np.ndarray, rows: np.ndarray, lower: np.ndarray, pivots: np.ndarray
) -> np.ndarray:
    """The inverse on the factor's pattern, then on the diagonal (Erisman and Tinney, 1975)."""
    n, stored = len(pivots), len(lower)
    inverse, place = np.zeros(stored + n), np.zeros(n, np.int64)
    for j in range(n - 1, -1, -1):
        for p in range(starts[j], starts[j + 1]):
            place[rows[p]] = p + 1
        for p in range(starts[j], starts[j + 1]):
            k = rows[p]
            total = inverse[stored + k] * lower[p]
            for q in range(starts[k], starts[k + 1]):
                at = place[rows[q]]
                if at > 0:
                    inverse[at - 1] -= inverse[q] * lower[p]
                    total += inverse[q] * lower[at - 1]
            inverse[p] -= total
        inverse[stored + j] = 1 / pivots[j]
        for p in range(starts[j], starts[j + 1]):
            inverse[stored + j] -= inverse[p] * lower[p]
            place[rows[p]] = 0
    return inverse


with suppress(RuntimeError):  # With no folder to write to, each process compiles it again.
    selected_inverse.enable_caching()
