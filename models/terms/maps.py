"""An intrinsic autoregression on a map (Besag, York and Mollié 1991)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pgmm.precision import Penalties

from ..formula.known import KnownCovariance
from ..formula.spelling import text_of
from .labels import coded_labels

MOST_AREAS, MOST_PAIRS = 500_000, 10_000_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Map(KnownCovariance):
    """Also has its precision as a matrix, ``penalty``, so that islands can join it."""

    penalty: sparse.csr_array

    def covering(self, labels: pd.Index, group: str) -> tuple["Map", str | None]:
        """An area that is in no pair is an island, unless that holds for most of the areas."""
        islands = labels[self.positions(labels) < 0]
        if not 0 < 2 * len(islands) <= len(labels):
            return super().covering(labels, group)
        penalty = sparse.block_diag([self.penalty, sparse.eye_array(len(islands))], format="csr")
        shown = ", ".join([*map(repr, islands[:5].tolist()), *["..."] * (len(islands) > 5)])
        note = f"The map gives no neighbour for {shown} of {group!r}, so each is an island."
        both = self.labels.append(islands)
        return _map(both.map(text_of) if both.dtype == object else both, penalty), note


def neighbours(pairs: Any) -> Map:
    """The covariance of areas on a map, for ``glmm(..., covariance={"area": ...})``.

    Given all the others, an area's effect is centred on the mean of its neighbours'. In each
    connected part, the effects sum to zero, and the geometric mean of their variances is one
    (Freni-Sterrantino, Ventrucci and Rue 2018). An island has an independent effect.

    Parameters
    ----------
    pairs : DataFrame
        Its first two columns are the labels of two areas that touch, once or both ways round. An
        island has an empty partner, or no row.

    Examples
    --------
    >>> road = neighbours(pd.DataFrame({"from": ["a", "b"], "to": ["b", "c"]}))
    >>> road.matrix().round(2).to_numpy()
    array([[ 1.36, -0.27, -1.09],
           [-0.27,  0.54, -0.27],
           [-1.09, -0.27,  1.36]])
    """
    needs = "A map needs two columns of areas that are neighbours"
    codes, labels = coded_labels(pairs, 2, MOST_PAIRS, needs)
    if len(codes) > 2 and set(labels) <= {0, 1, "0", "1", "True", "False"}:
        raise ValueError(
            f"{needs}, and this looks like a matrix of adjacencies. For a labelled one, pass "
            "matrix.stack().loc[lambda touch: touch > 0].index.to_frame()."
        )
    if (size := len(labels)) > MOST_AREAS:
        raise ValueError(f"The map has {size:,} areas, and the limit is {MOST_AREAS:,}.")
    a, b = codes[(codes >= 0).all(axis=1) & (codes[:, 0] != codes[:, 1])].T
    if not len(a):
        raise ValueError("The map has no pair of different areas.")
    half = sparse.csr_array((np.ones(len(a)), (a, b)), (size, size))
    touches = (half + half.T).sign()
    penalty = sparse.diags_array(touches.sum(axis=1).clip(1)) - touches
    parts = connected_components(touches, directed=False)[1]
    variances = Penalties(penalty, sum_to_zero=True).variances()
    typical = np.exp(np.bincount(parts, np.log(variances)) / np.bincount(parts))
    return _map(labels, sparse.diags_array(typical[parts]) @ penalty)


def _map(labels: pd.Index, penalty: sparse.csr_array) -> Map:
    return Map("map", labels, Penalties(penalty, sum_to_zero=True), penalty=penalty)
