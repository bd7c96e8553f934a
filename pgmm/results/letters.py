"""The compact letter display: means that share a letter do not differ significantly."""

from __future__ import annotations

from string import ascii_letters

import numpy as np


def letters(means: np.ndarray, differs: np.ndarray) -> list[str]:
    """Each mean's letters, from a symmetric matrix of the pairs that differ. The lowest has "a".

    This is Piepho's (2004) algorithm: insert, absorb and sweep.

    Examples
    --------
    >>> letters(np.array([1.0, 2.0, 3.0]), np.array([[0, 0, 1], [0, 0, 0], [1, 0, 0]], bool))
    ['a', 'ab', 'b']
    """
    order = np.argsort(means, kind="stable")
    groups = _without_redundant(_largest_groups(differs[np.ix_(order, order)]))
    names = [_name(i) for i in range(len(groups))]
    gap = "" if len(groups) <= len(ascii_letters) else " "
    found = [gap.join(names[i] for i in np.flatnonzero(own)) for own in groups.T]
    return [found[rank] for rank in np.argsort(order)]


def _largest_groups(differs: np.ndarray) -> np.ndarray:
    """(group, mean): the largest sets of means in which no two differ."""
    groups = np.ones((1, len(differs)), bool)
    for i, others in enumerate(differs):
        is_split = groups[:, i] & (groups & others).any(axis=1)
        with_it, without_it = groups[is_split] & ~others, groups[is_split].copy()
        without_it[:, i] = False
        groups = np.unique(np.vstack([groups[~is_split], with_it, without_it]), axis=0)
        is_within = (1.0 * groups) @ (1.0 * ~groups.T) == 0
        groups = groups[is_within.sum(axis=1) == 1]
    return groups[::-1]


def _without_redundant(groups: np.ndarray) -> np.ndarray:
    """Drop a group if each of its pairs also shares another."""
    shared, is_kept = (1.0 * groups.T) @ groups, np.ones(len(groups), bool)
    for i, members in enumerate(groups):
        if (shared[np.ix_(members, members)] > 1).all():
            shared[np.ix_(members, members)] -= 1
            is_kept[i] = False
    return groups[is_kept]


def _name(number: int) -> str:
    lap, place = divmod(number, len(ascii_letters))
    return ascii_letters[place] + (str(lap) if lap else "")
