"""Maps of the parameters that the likelihood cannot see, and so give the posterior twin modes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

import numpy as np
from pymc.logprob.transforms import SimplexTransform

from pgmm.inference.bayes.mode import Approximation
from pgmm.inference.bayes.targets import Target
from pgmm.structure.concavity import is_concave
from pgmm.structure.structure import Structure

MAX_IMAGES = 720  # as six exchangeable components have
_MOST_COMPONENTS = 8
_ALL_SUBSETS = 7  # variables, past which only one, all but one, and all are exchanged together
_APART = 3.0  # sds
_UNLIKELY = 15.0  # a fall in the log prior that leaves a twin no mass

type Change = tuple[np.ndarray, np.ndarray]  # some unconstrained values, and a linear map of them


def find_images(target: Target, mode: Approximation) -> np.ndarray:
    """The group of those that lead far from the mode: (image, parameter, parameter).

    It tries the signs of each element and of each parameter as a whole, and exchanges of two
    places along an axis of one or more parameters. The identity comes first.
    """
    structure, d = target.structure, len(mode.mean)
    basis, candidates = structure.inputs.basis, [*_signs(structure), *_exchanges(structure)]
    near = mode.mean + mode.root.sum(axis=1) / np.sqrt(4 * d)  # no coordinate is zero by symmetry
    raws = np.tile(basis @ near, (len(candidates), 1))
    for raw, changes in zip(raws, candidates, strict=True):
        for at, matrix in changes:
            raw[at] = matrix @ raw[at]
    points = np.vstack([near, np.linalg.solve(basis, raws.T).T])
    with np.errstate(all="ignore"):
        priors = structure.log_prior(points)
        is_far = mode.distances(points - near + mode.mean) > _APART
        kept = np.append(0, np.flatnonzero(is_far & (priors > priors[0] - _UNLIKELY)))
        if len(kept) == 1:
            return np.eye(d)[None]
        values = target(points[kept]) - priors[kept]
    # Where a cluster has two modes, Laplace's value depends on which one its search finds.
    gaps, tolerance = abs(values[1:] - values[0]), 1e-3 if is_concave(structure, near) else 0.5
    best_first = kept[1:][np.argsort(gaps)[: np.sum(gaps < tolerance)]]
    generators = _distinct([_as_matrix(candidates[i - 1], d) for i in best_first], basis, mode)
    group = _closure(structure, generators)
    return np.array([np.linalg.solve(basis, image @ basis) for image in group])


def _distinct(maps: list[np.ndarray], basis: np.ndarray, mode: Approximation) -> list[np.ndarray]:
    """The first of the maps that lead to each twin. Each is its own inverse.

    Two components of equal weight have the same twin with their weights exchanged or not.
    """
    found: list[np.ndarray] = []
    for matrix in maps:
        twin = matrix @ basis @ mode.mean
        back = np.reshape([other @ twin for other in found], (-1, len(twin)))
        if (mode.distances(np.linalg.solve(basis, back.T).T) > _APART).all():
            found.append(matrix)
    return found


def _as_matrix(changes: list[Change], size: int) -> np.ndarray:
    matrix = np.eye(size)
    for at, part in changes:
        matrix[np.ix_(at, at)] = part
    return matrix


def _closure(structure: Structure, generators: list[np.ndarray]) -> list[np.ndarray]:
    group = [np.eye(structure.parameters.size)]
    seen = {group[0].astype(int).tobytes()}
    for member in group:
        for product in (generator @ member for generator in generators):
            if (key := product.astype(int).tobytes()) not in seen:
                seen.add(key)
                group.append(product)
        if len(group) > MAX_IMAGES:
            name, _ = structure.parameters.owner(int(generators[0].diagonal().argmin()))
            raise ValueError(
                f"The likelihood cannot tell the signs or the order of {name!r} and others, so the "
                "posterior has too many modes. Give them positive priors, or the ordered transform."
            )
    return group


def _signs(structure: Structure) -> Iterator[list[Change]]:
    for at in structure.parameters.slices.values():
        own = np.arange(at.start, at.stop)
        if structure.is_untransformed[at].all():
            yield from ([(np.array([i]), -np.eye(1))] for i in own)
            if len(own) > 1:
                yield [(own, -np.eye(len(own)))]


def _exchanges(structure: Structure) -> Iterator[list[Change]]:
    by_place: dict[tuple[int, ...], list[tuple[str, Change]]] = defaultdict(list)
    for rv in structure.roles.parameters:
        at, shape = structure.parameters.slices[rv.name], structure.parameters.shapes[rv.name]
        is_simplex = isinstance(structure.model.rvs_to_transforms[rv], SimplexTransform)
        own = np.arange(at.start, at.stop)
        if not shape and not structure.is_untransformed[at.start]:  # such as one of two weights
            by_place[2, 0, 1].append((rv.name, (own, -np.eye(1))))
        for axis, length in enumerate(shape):
            is_short = is_simplex and axis == len(shape) - 1  # it leaves out its last element
            # Not neighbours alone, since two components may coincide at the mode.
            for pair in combinations(range((length + is_short) * (length <= _MOST_COMPONENTS)), 2):
                change = own, _exchange(shape, axis, list(pair), is_short)
                by_place[length + is_short, *pair].append((rv.name, change))
    for options in by_place.values():
        count = len(options)
        sizes = range(1, count + 1) if count <= _ALL_SUBSETS else (1, 2, count - 1, count)
        for chosen in (c for size in sizes for c in combinations(options, size)):
            has_array = any(structure.parameters.shapes[name] for name, _ in chosen)
            if has_array and len(dict(chosen)) == len(chosen):
                yield [change for _, change in chosen]


def _exchange(shape: tuple[int, ...], axis: int, pair: list[int], is_short: bool) -> np.ndarray:
    """The map of a flat array that exchanges a ``pair`` of places along an axis."""
    length = shape[axis]
    whole = np.vstack([np.eye(length), -np.ones((int(is_short), length))])
    whole[pair] = whole[pair[::-1]]
    before, after = (np.eye(np.prod(part, dtype=int)) for part in (shape[:axis], shape[axis + 1 :]))
    return np.kron(before, np.kron(whole[:length], after))
