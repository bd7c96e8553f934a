"""A method's maximum on a structure, in the search's coordinates and in the model's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pgmm.inference.maximum.maximum import find_maximum
from pgmm.inference.maximum.newton import Optimum
from pgmm.inference.maximum.records import Limit, Maximum
from pgmm.inference.maximum.search import climb, free_directions
from pgmm.inference.maximum.space import SearchSpace
from pgmm.integrators.abilities import own_starts
from pgmm.integrators.base import Integral, Integrator
from pgmm.structure.structure import Structure
from pgmm.structure.terms.dense_products import chain

_PILOT_ROWS = 20_000
UNIT_SD = 1.0  # a start that suits any link but the identity
_SAME_SIZE = 20.0  # a ratio to that within which the prior's size says nothing of the unit

type Wrap = Callable[[Integral], Integral]


@dataclass(frozen=True)
class Located:
    """The ``maximum`` in the search's ``space``.

    ``optimum`` and ``limits`` are the same in the model's own coordinates. That optimum's
    ``directions`` are the search's, carried over, and so are not orthonormal.
    """

    space: SearchSpace
    maximum: Maximum
    optimum: Optimum
    limits: tuple[Limit, ...]

    @property
    def structure(self) -> Structure:
        return self.space.own

    @property
    def theta(self) -> np.ndarray:
        return self.optimum.theta


def locate(
    structure: Structure,
    method: Integrator,
    start: np.ndarray | None = None,
    rivals: Sequence[np.ndarray] | None = None,
    wrap: Wrap | None = None,
) -> Located:
    """The maximum of the method's likelihood, or of what ``wrap`` makes of it.

    If the best covariance is one that the model's parameters cannot give, as when an sd has a
    uniform prior that ends too soon, the search is repeated in the model's own coordinates.
    """

    def within(space: SearchSpace) -> Located | None:
        integral = method.bind(space.structure)
        objective = wrap(integral) if wrap else integral
        point = own_starts(objective).first_guess() if start is None else space.from_own(start)
        point = _start(space, method, integral) if point is None else point
        others = None if rivals is None else [space.from_own(theta) for theta in rivals]
        return relocate(space, integral, point, others, wrap)

    own = SearchSpace(structure, structure)
    first = own if method.needs_own_parameters else structure.derived(SearchSpace.of)
    found = within(first) or within(own)
    assert found is not None
    return found


def relocate(
    space: SearchSpace,
    integral: Integral,
    start: np.ndarray,
    rivals: Sequence[np.ndarray] | None,
    wrap: Wrap | None,
) -> Located | None:
    """As `locate`, from points of the search's own. ``None`` if the model cannot get there."""
    if wrap is None:
        return in_own_coordinates(space, find_maximum(integral, start, rivals))
    found = find_maximum(wrap(integral), start, rivals)
    return in_own_coordinates(space, replace(found, integral=integral.refined(found.theta)))


def in_own_coordinates(space: SearchSpace, found: Maximum) -> Located | None:
    if not space.factors:
        return Located(space, found, found.optimum, found.limits)
    theta = space.to_own(found.theta, found.least_se)
    if theta is None:
        return None
    back = space.derivative(theta) * space.signs(found.theta)
    point = space.from_own(theta) * space.signs(found.theta)

    def carried(limit: Limit) -> Limit:
        direction, null_space = limit.direction, limit.null_space
        if limit.kind == "singular":
            # Each step is in proportion to what stands in for zero.
            direction = -point * null_space.any(axis=0)
            null_space = null_space * np.abs(direction).max()
        if limit.kind == "ridge":
            end = space.to_own(found.theta + null_space[0], found.least_se, theta)
            if end is not None:
                return replace(limit, direction=back @ direction, null_space=(end - theta)[None])
        null_space = null_space @ back.T if null_space.size else null_space
        return replace(limit, direction=back @ direction, null_space=null_space)

    optimum = replace(found.optimum, theta=theta, directions=chain(back, found.optimum.directions))
    return Located(space, found, optimum, tuple(map(carried, found.limits)))


def _start(space: SearchSpace, method: Integrator, integral: Integral) -> np.ndarray:
    """On a large data set it comes from a sample of the clusters, which saves most passes."""
    structure = space.structure
    step = min(structure.rows // _PILOT_ROWS, structure.clusters.count // 100, 31)
    sample = structure.thinned(step) if step >= 4 else None
    if sample is None:
        return _round_start(space, integral)
    pilot, unit = method.bind(sample), np.eye(len(structure.start))
    start = _round_start(space, pilot)
    directions = free_directions(len(unit), [unit[j] for j in structure.aliased])
    optimum = climb(pilot, start, directions, 0.1, 12)
    # The sample may lack what pins a parameter down, such as a rare level.
    largest = np.abs(optimum.theta[structure.is_factor]).max(initial=1)
    is_known = optimum.covariance().diagonal() < np.where(structure.is_factor, largest**2, 1)
    is_known &= optimum.converged
    return np.where(is_known, optimum.theta, start)


def _round_start(space: SearchSpace, integral: Integral) -> np.ndarray:
    """The model's initial point, with uncorrelated effects of equal size.

    That size is one, unless the prior's is far from that and has the higher likelihood.
    """
    starts = np.tile(space.structure.start, (2, 1))
    for factor in space.factors:
        root = factor.read(starts[0])
        lengths = (
            np.abs(root.diagonal()) if factor.block.is_triangular else np.abs(root).max(axis=0)
        )
        size = np.prod(lengths ** (1 / len(lengths))) or UNIT_SD
        shape = np.eye(len(root)) if factor.block.is_triangular else np.where(root < 0, -1, 1)
        is_near = abs(np.log(size / UNIT_SD)) < np.log(_SAME_SIZE)
        factor.write(starts[0], (UNIT_SD if is_near else size) * shape)
        factor.write(starts[1], UNIT_SD * shape)
    if np.array_equal(*starts):
        return starts[0]
    with np.errstate(all="ignore"):
        return starts[integral.values(starts).sum(axis=1).argmax()]
