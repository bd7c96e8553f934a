"""``pm.ICAR`` in coordinates in which its precision is sparse.

Its soft constraint on the sum of all the effects joins every pair of them. So the effects are laid
on a binary tree that follows the map, and each coordinate is the sum over a subtree. An effect is
then its own coordinate less those of its two children, the whole sum is the root's coordinate, and
the Jacobian is one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components

from pgmm.algebra.functions import HALF_LOG_2PI

MOST_DENSE = 200  # effects, up to which a full precision costs less


def _binary_tree(neighbours: sparse.csr_array) -> np.ndarray:
    """Each area's first child and next sibling in a spanning forest: (2, area). The root is area 0.

    An area that lacks either has itself in its place. The forest's roots count as siblings.
    """
    size = neighbours.shape[0]
    roots = np.unique(connected_components(neighbours, directed=False)[1], return_index=True)[1]
    stem = sparse.csr_array((np.ones(len(roots)), (0 * roots, roots)), (1, size))
    joined = sparse.block_array([[neighbours, stem.T], [stem, None]], format="csr")
    parents = breadth_first_order(joined, size, directed=False)[1][:size]
    areas = np.argsort(parents, stable=True)
    is_first = np.diff(parents[areas], prepend=-1) != 0
    children = np.tile(np.arange(size + 1), (2, 1))
    children[0, parents[areas[is_first]]] = areas[is_first]
    children[1, areas[:-1][~is_first[1:]]] = areas[1:][~is_first[1:]]
    return children[:, :size]


def by_subtrees(z: Any, adjacency: np.ndarray, sigma: Any, zero_sum_stdev: Any) -> list[Any]:
    """The effects, their log density as PyMC has it, and the log Jacobian, from the sums ``z``."""
    neighbours, size = sparse.csr_array(adjacency), len(adjacency)
    children = _binary_tree(neighbours)
    value = z - sum(z[child] * (1.0 * (child != np.arange(size))) for child in children)
    pairs, spread = sparse.tril(neighbours), zero_sum_stdev * size
    differences = -0.5 * pt.sum(pt.square(value[pairs.row] - value[pairs.col])) / sigma**2
    constraint = -0.5 * (z[0] / spread) ** 2 - HALF_LOG_2PI - pt.log(spread)
    return [value, differences + constraint, pt.zeros(())]
