"""An order of elimination with little fill, by approximate minimum degree.

The method is that of Amestoy, Davis and Duff (SIAM J. Matrix Anal. Appl. 17, 1996). A row that is
eliminated becomes an *element*: the list of the remaining *variables* that it joins into a clique.
Each variable lists its elements and then its other neighbours. Variables with the same lists are
merged, and the ``weight`` of the first is then their number.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pgmm.precision.supernodes import compiled


class _Graph(NamedTuple):
    """Variable ``i`` has ``length[i]`` items of ``lists`` from ``start[i]``, ``elements[i]`` first.

    ``size`` is an element's weight, or zero once another has absorbed it. ``follower`` chains the
    variables that were merged, up to the ``last``.
    """

    start: np.ndarray
    lists: np.ndarray
    length: np.ndarray
    elements: np.ndarray
    weight: np.ndarray
    size: np.ndarray
    follower: np.ndarray
    last: np.ndarray


class _Buckets(NamedTuple):
    """Doubly linked lists of the variables, by their ``degree``."""

    degree: np.ndarray
    head: np.ndarray
    after: np.ndarray
    before: np.ndarray


@compiled
def _insert(buckets: _Buckets, i: int) -> None:
    degree, head, after, before = buckets
    after[i], before[i] = head[degree[i]], -1
    if after[i] >= 0:
        before[after[i]] = i
    head[degree[i]] = i


@compiled
def _remove(buckets: _Buckets, i: int) -> None:
    degree, head, after, before = buckets
    if after[i] >= 0:
        before[after[i]] = before[i]
    if before[i] >= 0:
        after[before[i]] = after[i]
    else:
        head[degree[i]] = after[i]


@compiled
def _merge(graph: _Graph, i: int, j: int) -> None:
    """Let ``j`` be eliminated right after ``i``."""
    graph.follower[graph.last[i]], graph.last[i], graph.weight[j] = j, graph.last[j], 0


@compiled
def _prune(graph: _Graph, i: int, pivot: int, outside: np.ndarray, holder: np.ndarray) -> int:
    """Put the pivot's element in a variable's list in place of all that it covers.

    Returns the weight of the variable's neighbours outside that element, some more than once.
    """
    lists, first, degree = graph.lists, graph.start[i], 0
    end = first
    for at in range(first, first + graph.elements[i]):
        element = lists[at]
        if graph.size[element] and outside[element]:
            lists[end], end, degree = element, end + 1, degree + outside[element]
        else:
            graph.size[element] = 0
    middle = end
    for at in range(first + graph.elements[i], first + graph.length[i]):
        j = lists[at]
        if graph.weight[j] and holder[j] != pivot:
            lists[end], end, degree = j, end + 1, degree + graph.weight[j]
    lists[end] = lists[middle]
    lists[middle] = pivot
    graph.elements[i], graph.length[i] = middle + 1 - first, end + 1 - first
    return degree


@compiled
def _merge_twins(graph: _Graph, members: np.ndarray, marks: np.ndarray) -> None:
    """Merge those of an element's ``members`` that have the same lists. ``marks`` stay false."""
    lists, start, length = graph.lists, graph.start, graph.length
    sums = np.array([lists[start[i] : start[i] + length[i]].sum() for i in members])
    order = np.argsort(sums)
    for a in range(len(order) - 1):
        i = members[order[a]]
        if not graph.weight[i] or sums[order[a + 1]] != sums[order[a]]:
            continue
        marks[lists[start[i] : start[i] + length[i]]] = True
        for b in order[a + 1 :]:
            j = members[b]
            if sums[b] != sums[order[a]]:
                break
            is_alike = graph.weight[j] and length[j] == length[i]
            if is_alike and marks[lists[start[j] : start[j] + length[j]]].all():
                graph.weight[i] += graph.weight[j]
                _merge(graph, i, j)
        marks[lists[start[i] : start[i] + length[i]]] = False


@compiled
def minimum_degree(starts: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """For a symmetric graph without loops, in compressed rows."""
    count, length = len(starts) - 1, np.diff(starts)
    none, zeros = np.full(count + 1, -1), np.zeros(count, np.int64)
    weight, follower, size = zeros + 1, none.copy(), zeros.copy()
    graph = _Graph(
        starts, neighbours.copy(), length, zeros.copy(), weight, size, follower, np.arange(count)
    )
    buckets = _Buckets(length.copy(), none.copy(), none.copy(), none.copy())
    for i in range(count):
        _insert(buckets, i)
    degree, holder, counter = buckets.degree, none.copy(), none.copy()
    outside, marks, order = zeros.copy(), zeros > 0, zeros.copy()
    pool, pool_start, pool_end = np.empty(4 * count, np.int64), zeros.copy(), zeros.copy()
    least, done, end = 0, 0, 0
    while done < count:
        while buckets.head[least] < 0:
            least += 1
        pivot = buckets.head[least]
        _remove(buckets, pivot)
        if end + count > len(pool):
            pool = np.concatenate((pool, pool))

        # The new element holds the pivot's neighbours, and absorbs the pivot's elements.
        first, weight[pivot], total = end, 0, 0
        for k in range(length[pivot]):
            at = starts[pivot] + k
            item, reached = graph.lists[at], graph.lists[at : at + 1]
            if k < graph.elements[pivot]:
                reached = pool[pool_start[item] : pool_end[item] if size[item] else 0]
                size[item] = 0
            for i in reached:
                if weight[i] and holder[i] != pivot:
                    holder[i], pool[end], end = pivot, i, end + 1
                    total += int(weight[i])
                    _remove(buckets, i)
        members = pool[first:end]

        # The weight that each other element has outside it bounds the members' degrees.
        for i in members:
            for at in range(starts[i], starts[i] + graph.elements[i]):
                element = graph.lists[at]
                if counter[element] != pivot:
                    counter[element], outside[element] = pivot, size[element]
                outside[element] -= weight[i]
        for i in members:
            degree[i] = min(degree[i], _prune(graph, i, pivot, outside, holder))
            if length[i] == 1:  # it has no other neighbour, so it makes no more fill
                total -= weight[i]
                _merge(graph, pivot, i)
        if len(members) > 1:
            _merge_twins(graph, members, marks)

        i = pivot
        while i >= 0:
            order[done], done, i = i, done + 1, follower[i]
        end = first
        for i in members:
            if weight[i]:
                degree[i] = min(degree[i] + total, count - done) - weight[i]
                _insert(buckets, i)
                least, pool[end], end = min(least, degree[i]), i, end + 1
        pool_start[pivot], pool_end[pivot], size[pivot] = first, end, total
    return order
