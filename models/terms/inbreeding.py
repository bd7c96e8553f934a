"""Coefficients of inbreeding, by the indirect method of Sargolzaei, Iwaisaki and Colleau (2005).

A child's coefficient is half its parents' relationship. One column of the relationship matrix
``A = T D T'`` takes a pass up from a sire to his ancestors and a pass down to his mates.
"""

import numba
import numpy as np

# After some forty generations of selfing, a line has no Mendelian variance left but rounding error.
LEAST_VARIANCE = 1e-10


def inbreeding_of(parents: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each individual's coefficient and Mendelian variance. ``order`` has parents first."""
    size, position = len(order), np.argsort(order)
    # In that order, with an unknown parent as one more individual at the end.
    pairs = np.append(position, size)[np.vstack([parents[order], [-1, -1]])]
    offspring = np.bincount(pairs.ravel(), minlength=size + 1)
    is_stranger = (pairs == size).all(axis=1) & (offspring == 1)  # related to no mate
    is_stranger[size] = True
    children = np.flatnonzero(~is_stranger[pairs].any(axis=1))
    # The parent with more offspring stands as the sire, so that few columns are needed.
    is_swapped = offspring[pairs[:, 1]] > offspring[pairs[:, 0]]
    pairs[is_swapped] = pairs[is_swapped, ::-1]
    inbreeding = np.append(np.zeros(size), -1.0)  # -1 makes the variances below hold for founders
    if len(children):
        _fill(pairs, children[np.argsort(pairs[children, 0], kind="stable")], inbreeding)
    variances = 0.5 - inbreeding[pairs].sum(axis=1) / 4
    return inbreeding[position], variances[position].clip(LEAST_VARIANCE)


@numba.njit(cache=True)
def _fill(pairs: np.ndarray, children: np.ndarray, inbreeding: np.ndarray) -> None:
    """The coefficients of ``children``, which are sorted by their sires, oldest first."""
    size = len(pairs)
    listed, stack = np.empty(size, np.int64), np.empty(size, np.int64)
    seen_for, shares, column = np.full(size, -1), np.zeros(size), np.zeros(size)
    sire, count = -1, 0
    for child in children:
        if pairs[child, 0] != sire:
            sire = seen_for[-1] = pairs[child, 0]
            count = _list_ancestors(pairs, sire, sire, seen_for, stack, listed, 0)
            shares[listed[:count]] = 0
            shares[sire] = 1
            for i in listed[:count][::-1]:  # the share of the sire's genes that come from i
                shares[pairs[i, 0]] += shares[i] / 2
                shares[pairs[i, 1]] += shares[i] / 2
            for i in listed[:count]:
                a, b = pairs[i, 0], pairs[i, 1]
                variance = 0.5 - (inbreeding[a] + inbreeding[b]) / 4
                column[i] = (column[a] + column[b]) / 2 + variance * shares[i]
        dam, first = pairs[child, 1], count
        count = _list_ancestors(pairs, dam, sire, seen_for, stack, listed, first)
        for i in listed[first:count]:
            column[i] = (column[pairs[i, 0]] + column[pairs[i, 1]]) / 2
        inbreeding[child] = column[dam] / 2


@numba.njit(cache=True)
def _list_ancestors(
    pairs: np.ndarray,
    start: int,
    sire: int,
    seen_for: np.ndarray,
    stack: np.ndarray,
    listed: np.ndarray,
    count: int,
) -> int:
    """List those not yet seen for this sire, parents first and ``start`` last. Gives the count."""
    stack[0], depth = start, int(seen_for[start] != sire)
    while depth:
        i = stack[depth - 1]
        parent = pairs[i, 0] if seen_for[pairs[i, 0]] != sire else pairs[i, 1]
        if seen_for[parent] != sire:
            stack[depth], depth = parent, depth + 1
        else:
            seen_for[i], listed[count] = sire, i
            count, depth = count + 1, depth - 1
    return count
