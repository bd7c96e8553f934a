"""The coefficients' covariance near a point, as a quadratic in the coordinates of a `Chart`.

It takes some passes over the rows to measure, and then gives the restricted likelihood's adjustment
nearby for none. Every array has a first axis of *members*: one for a fit, or many responses.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from pgmm.inference.restricted.chart import Chart, Order
from pgmm.inference.restricted.stacks import whiten

# By `Local.distance`: how far a linear and a quadratic model give the errors, and guide a search.
NEAR_LINEAR, NEAR, FAR = 0.1, 0.15, 1.5
SAME_RULES = 0.5  # and how far the rules of quadrature stay good enough for errors
_BENT = 2.0  # the ratio of a tangent to its chord, from which a step counts as bent


class Measurable(Protocol):
    """A likelihood for each member, near a centre at which it has the best coefficients.

    Attributes
    ----------
    centres, curvatures : (member, parameter)
        The latter are the sizes of the Hessians' diagonals.
    following : (member, other parameter, parameter)
        The slopes of the best coefficients there.
    """

    centres: np.ndarray
    curvatures: np.ndarray
    following: np.ndarray

    def informations(self, points: np.ndarray) -> np.ndarray:
        """Of the coefficients, at the centres and then at (member, point, parameter)."""

    def moves(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """From the centres' coefficients to the best ones at these members' points."""


class Adjustments(NamedTuple):
    """Half the log determinant of the covariance, with its derivatives in the other parameters.

    ``slopes`` (member, other parameter, coefficient, coefficient) are the derivatives of the
    covariance itself, in units in which it is the identity: those of its inverse's Cholesky factor.
    """

    value: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    slopes: np.ndarray


@dataclass(frozen=True)
class Local:
    """With ``z`` the steps from the ``centre``, the covariance is ``I + z first + z second z / 2``.

    Attributes
    ----------
    per_unit : (member, step, coordinate)
        The steps that make up a unit of each of the chart's coordinates.
    first, second : (member, step or pair, coefficient, coefficient)
        The second derivatives are for the chart's pairs of this ``order``. The rest count as zero.
    value, rise
        The adjustment at the centre, and the rise for each step in its part that is a change of
        scale, as that of an ordinal model's cutpoints is.
    """

    chart: Chart
    order: Order
    centre: np.ndarray
    per_unit: np.ndarray
    first: np.ndarray
    second: np.ndarray
    value: np.ndarray
    rise: np.ndarray

    @classmethod
    def measure(
        cls, chart: Chart, source: Measurable, log_scale_slope: np.ndarray, order: Order
    ) -> Local:
        """NaN where the coefficients have no peak."""
        (i, j), single = chart.pairs(order), np.eye(count := len(chart.others))
        is_central, thetas = (i == j) & chart.is_own[i], source.centres
        pairs = np.where(is_central[:, None], -single[i], single[i] + single[j])
        points = chart.points(thetas, source.curvatures, counts := np.vstack([single, pairs]))
        centre, jacobian = chart.at(thetas)
        moved = chart.at(points[:, :count].reshape(len(thetas) * count, thetas.shape[1]))[0]
        steps = moved.reshape(len(thetas), count, count) - centre[:, None]
        if not chart.is_linear:  # in which case the information does not depend on the coefficients
            points += counts @ _moves(
                chart, source, points[:, :count], steps @ _inverse(jacobian).mT
            )
        informations = source.informations(points)
        axes = whiten(informations[:, 0])
        roots = whiten(axes[:, None] @ informations[:, 1:] @ axes[:, None].mT)
        first, both = np.split(roots.mT @ roots - np.eye(axes.shape[1]), [count], axis=1)
        second = both + np.where(is_central, 1, -1)[:, None, None] * first[:, i]
        second[:, ~is_central] -= first[:, j[~is_central]]
        first[:, i[i == j]] -= second[:, i == j] / 2
        value = np.log(np.einsum("rii->ri", axes)).sum(axis=1) + thetas @ log_scale_slope
        rise = (points[:, :count] - thetas[:, None]) @ log_scale_slope
        return cls(chart, order, centre, _inverse(steps).mT, first, second, value, rise)

    def take(self, members: np.ndarray) -> Local:
        return replace(self, **{name: x[members] for name, x in self._arrays.items()})

    def put(self, members: np.ndarray, other: Local) -> None:
        """Take over models of the same order."""
        for name, x in other._arrays.items():
            self._arrays[name][members] = x

    def as_complete(self) -> Local:
        """The same, with zeros for the second derivatives that were not measured."""
        if self.order == "complete":
            return self
        (i, j), pairs = self.chart.pairs("complete"), self.chart.pairs(self.order)[0]
        second = np.zeros((len(self.first), len(i), *self.first.shape[2:]))
        second[:, np.flatnonzero(i == j)[pairs]] = self.second
        return replace(self, order="complete", second=second)

    @property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}

    def at(self, thetas: np.ndarray) -> Adjustments:
        """NaN where the quadratic is no covariance."""
        z, jacobian, first, axes = self._expanded(thetas)
        (i, j), size = self.chart.pairs(self.order), axes.shape[1]
        slopes = axes[:, None] @ first @ axes[:, None].mT
        flat = slopes.reshape(*z.shape, size**2)
        curvature = np.zeros(jacobian.shape)
        curvature[:, i, j] = curvature[:, j, i] = np.einsum(
            "rpab,rab->rp", self.second, axes.mT @ axes
        )
        gradient = np.vecmat(np.einsum("rkaa->rk", slopes) / 2 + self.rise, self.per_unit)
        through = self.per_unit @ jacobian
        return Adjustments(
            self.value + np.vecdot(z, self.rise) - np.log(np.einsum("rii->ri", axes)).sum(axis=1),
            np.vecmat(gradient, jacobian),
            through.mT @ (curvature - flat @ flat.mT) @ through / 2
            + self.chart.curvature(gradient),
            (through.mT @ flat).reshape(slopes.shape),
        )

    def distance(self, thetas: np.ndarray) -> np.ndarray:
        """From the centre, as the largest relative change in a variance."""
        change = self.chart.at(thetas)[0] - self.centre
        z = np.matvec(self.per_unit, change)
        is_log = self.chart.structure.is_bounded[self.chart.others]
        own = np.where(self.chart.is_own, is_log * change, self.chart.share * z)
        of_coefficients = np.einsum("rk,rkaa->ra", z, self.first)
        return np.abs(np.hstack([own, of_coefficients])).max(axis=1, initial=0)

    def shortfall(self, thetas: np.ndarray, other_axes: np.ndarray) -> np.ndarray:
        """Axes for what the covariance falls short by on average, in the units of the slopes.

        It is concave in the covariance of correlated effects, so that an estimate of that makes it
        too small (Kenward and Roger, 1997). ``other_axes`` are the errors of ``theta``.
        """
        _, jacobian, _, axes = self._expanded(thetas)
        errors = other_axes[..., self.chart.others] * self.chart.is_correlated
        errors, (i, j) = errors @ (self.per_unit @ jacobian).mT, self.chart.pairs(self.order)
        weights = (errors.mT @ errors)[:, i, j] * np.where(i == j, 0.5, 1)
        bias = axes @ np.einsum("rp,rpab->rab", weights, self.second) @ axes.mT
        values, vectors = np.linalg.eigh(-np.nan_to_num(bias))
        return np.sqrt(values.clip(0))[..., None] * vectors.mT

    def _expanded(self, thetas: np.ndarray) -> tuple[np.ndarray, ...]:
        """The steps, the chart's Jacobian, the first derivatives there, and their new units."""
        coordinates, jacobian = self.chart.at(thetas)
        z, (i, j) = (
            np.matvec(self.per_unit, coordinates - self.centre),
            self.chart.pairs(self.order),
        )
        weights, pairs = np.zeros((*z.shape, len(i))), np.arange(len(i))
        weights[:, i, pairs], weights[:, j, pairs] = z[:, j], z[:, i]
        first = self.first + np.einsum("rkp,rpab->rkab", weights, self.second)
        covariance = np.eye(first.shape[-1]) + np.einsum("rk,rkab->rab", z, self.first + first) / 2
        return z, jacobian, first, whiten(covariance[:, ::-1, ::-1])[:, ::-1, ::-1]


def _moves(
    chart: Chart, source: Measurable, points: np.ndarray, tangents: np.ndarray
) -> np.ndarray:
    """In the best coefficients, for each step. ``tangents`` are the steps as ``theta`` begins them.

    Near a singular covariance those are far too long, and the move takes a pass of its own.
    """
    moves, chords = (
        tangents @ source.following,
        (points - source.centres[:, None])[..., chart.others],
    )
    tangent, chord = (np.linalg.norm(x, axis=2) for x in (tangents, chords))
    is_straight = (tangent < _BENT * chord).all(axis=1)
    if len(bent := np.flatnonzero(~is_straight)):
        moves[bent] = source.moves(bent, points[bent])
    return moves


def _inverse(matrices: np.ndarray) -> np.ndarray:
    """NaN for a singular matrix, where NumPy's own would raise an error for the whole stack."""
    is_regular = np.isfinite(np.linalg.slogdet(matrices)[1])[:, None, None]
    inverse = np.linalg.inv(np.where(is_regular, matrices, np.eye(matrices.shape[1])))
    return np.where(is_regular, inverse, np.nan)
