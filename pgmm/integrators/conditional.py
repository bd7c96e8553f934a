"""A distribution of the effects, and the moments of any variable under it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.algebra.calculus import derivative, is_affine, substitute
from pgmm.algebra.expression import Expr, variable
from pgmm.kernel.rows.rules import expectation_rule
from pgmm.structure.clusters import Clusters
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import FIELDS_START, Arrays, Rows, Traced, columns
from pgmm.structure.tracing.fields import Fields

_BATCH = 1 << 15  # elements times nodes that are evaluated at once
_ROUNDING = 1e-13  # the share of a variance that is left when other effects determine it

type Covariance = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass
class Deferred:
    """A `Covariance` that is made when first asked for. A fit's errors need the mean alone."""

    make: Callable[[], Covariance]
    made: Covariance | None = None

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        self.made = self.made or self.make()
        return self.made(a, b)


@dataclass(frozen=True)
class ConditionalDistribution:
    """p(effects | y, theta) as a method sees it.

    Attributes
    ----------
    mean : (effect,)
    covariance
        Entries of the covariance matrix, from two arrays of effect indices. It need only know
        those of effects that meet in a row.
    nodes
        For a shape other than the Gaussian: yields the effects at each node, and the weight of
        that node in each effect's cluster, both (effect,).
    inner : (effect,)
        For nested levels, the inner effects. Their weights hold those of the outer nodes too.
    is_rough
        Whether a Gaussian's `moments` take only the few nodes that their slopes need.
    """

    mean: np.ndarray
    covariance: Covariance
    nodes: Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]] | None = None
    inner: np.ndarray | None = None
    is_rough: bool = False

    @classmethod
    def from_frames(
        cls, clusters: Clusters, centres: np.ndarray, scales: np.ndarray, nodes: Any = None
    ) -> ConditionalDistribution:
        """Independent clusters with means (cluster, d) and covariance factors (cluster, d, d)."""
        of, slot = clusters.of, clusters.slot

        def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return (scales[of[a], slot[a]] * scales[of[b], slot[b]]).sum(axis=-1) * (of[a] == of[b])

        return cls(centres[of, slot], covariance, nodes)

    def moved_as(
        self, here: ConditionalDistribution, there: ConditionalDistribution
    ) -> ConditionalDistribution:
        """With the change in the moments between two other distributions."""

        def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return self.covariance(a, b) + (there.covariance(a, b) - here.covariance(a, b))

        return ConditionalDistribution(self.mean + (there.mean - here.mean), covariance)

    def moments(
        self, structure: Structure, x: Traced, theta: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of each element of a traced array."""
        x = Arrays().rows(x)
        mean, variance = np.empty((2, x.size))
        for i, piece in enumerate(x.pieces):
            at = x.positions(i)

            def at_effects(e: Expr, effects: np.ndarray, size: int = len(at)) -> np.ndarray:
                return structure.evaluate(Rows((size,), (e,)), theta, effects)

            distribution, piece = self._with_fields(piece, structure.inputs.basis @ theta)
            mean[at], variance[at] = distribution._moments(piece, at_effects)
        return mean.reshape(x.shape), variance.reshape(x.shape)

    def _with_fields(self, piece: Expr, raw: np.ndarray) -> tuple[ConditionalDistribution, Expr]:
        """The joint normal of the effects and the fields in ``piece``, as one longer vector."""
        leaves = [c for c in columns(piece) if c.kind == "effect" and c.matrix is not None]
        if not leaves:
            return self, piece
        members = tuple(dict.fromkeys(c.matrix for c in leaves))
        fields, size = Fields(members, tuple(f.parameters for f in members)), len(self.mean)
        affine, sources, arrays = fields.at(raw), fields.sources, Arrays(first_serial=FIELDS_START)
        first = dict(zip(members, np.cumsum([size, *(f.size for f in members)]), strict=False))
        placed = {
            variable(c): arrays.column("effect", c.array - FIELDS_START + first[c.matrix])
            for c in leaves
        }

        def with_sources(effects: np.ndarray) -> np.ndarray:
            pairs = np.repeat(effects, len(sources)), np.tile(sources, len(effects))
            return self.covariance(*pairs).reshape(len(effects), len(sources))

        def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            a, b = (a, b) if a[0] >= size else (b, a)
            if a[0] < size:
                return self.covariance(a, b)
            others, which = np.unique(b, return_inverse=True)
            if b[0] < size:
                crossed = with_sources(others)
            else:
                crossed = affine.matrix[others - size] @ with_sources(sources)
            pairs, place = np.unique([a - size, which], axis=1, return_inverse=True)
            return np.einsum("ik,ik->i", affine.matrix[pairs[0]], crossed[pairs[1]])[place.ravel()]

        mean = np.concatenate([self.mean, affine.mean + affine.matrix @ self.mean[sources]])
        joint = ConditionalDistribution(mean, covariance, is_rough=self.is_rough)
        return joint, substitute(piece, placed)

    def _moments(
        self, piece: Expr, evaluate: Callable[[Expr, np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, Any]:
        leaves = [c for c in columns(piece) if c.kind == "effect"]
        centre = evaluate(piece, self.mean)
        if is_affine(piece, "effect"):
            slopes = {c: evaluate(derivative(piece, variable(c)), self.mean) for c in leaves}
            pairs = product(leaves, repeat=2)
            return centre, sum(
                slopes[a] * slopes[b] * self.covariance(a.array, b.array) for a, b in pairs
            )
        if self.nodes is not None:
            owner = leaves[0].array
            if self.inner is not None:
                for leaf in leaves:
                    owner = np.where(self.inner[leaf.array], leaf.array, owner)
            weighted = ((evaluate(piece, u), w[owner]) for u, w in self.nodes())
        else:
            weighted = self._gaussian_nodes(piece, leaves, evaluate)
        first, second = np.zeros((2, len(centre)))
        for values, weight in weighted:
            gap = np.where(weight != 0, values - centre, 0)
            first += weight * gap
            second += weight * gap**2
        return centre + first, second - first**2

    def _gaussian_nodes(
        self, piece: Expr, leaves: list[Any], evaluate: Callable[[Expr, np.ndarray], np.ndarray]
    ) -> Any:
        """A rule over the few effects that each element holds, laid out afresh."""
        count, size, arrays = len(leaves), len(leaves[0].array), Arrays()
        root = _roots(
            [
                [self.covariance(a.array, b.array) for b in leaves[: i + 1]]
                for i, a in enumerate(leaves)
            ]
        )
        if not (used := root.shape[1]):
            return
        fresh = np.arange(count * size).reshape(count, size)
        piece = substitute(
            piece, {variable(c): arrays.column("effect", fresh[j]) for j, c in enumerate(leaves)}
        )
        means = np.array([self.mean[c.array] for c in leaves])
        along = max(3, 40 // used**2 + 2)
        rule = _quintic_rule(used) if self.is_rough else expectation_rule(along, used, used)
        step = 1 + _BATCH // size
        for nodes in np.split(rule, range(step, len(rule), step)):
            effects = means + np.einsum("nj,ije->nie", nodes[:, :used], root)
            values = evaluate(piece, effects.reshape(len(nodes), -1))
            yield from zip(values, nodes[:, -1], strict=True)


def _roots(lower: list[list[np.ndarray]]) -> np.ndarray:
    """Cholesky factors (row, column, element), without the columns that are zero in them all."""
    root = np.zeros((len(lower), len(lower), len(lower[0][0])))
    for i, row in enumerate(lower):
        for j, entry in enumerate(row):
            rest = entry - (root[i, :j] * root[j, :j]).sum(axis=0)
            if i == j:
                root[i, i] = np.sqrt(np.where(rest <= _ROUNDING * entry, 0, rest))
            else:
                root[i, j] = rest / np.where(root[j, j] == 0, np.inf, root[j, j])
    return root[:, root.any(axis=(0, 2))]


def _quintic_rule(count: int) -> np.ndarray:
    """Points and weights for a normal that are exact to degree five (Stroud, 1971).

    They lie at the centre, on each axis and between each pair of axes.
    """
    axes = np.sqrt(3) * np.vstack([np.eye(count), -np.eye(count)])
    a, b = np.triu_indices(2 * count, 1)
    between = (axes[a] + axes[b])[b != a + count]
    weights = np.repeat([(4 - count) / 18, 1 / 36], [len(axes), len(between)])
    points = np.vstack([axes, between, np.zeros(count)])
    return np.column_stack([points, np.append(weights, 1 - weights.sum())])


def effect_slopes(structure: Structure, x: Traced, theta: np.ndarray) -> sparse.csr_array:
    """The derivative of an array that is affine in the effects: (flat element, effect)."""
    x, shape = Arrays().rows(x), (x.size, structure.effects.size)
    total, raw = sparse.csr_array(shape), structure.inputs.basis @ theta
    for i, piece in enumerate(x.pieces):
        at = x.positions(i)
        for leaf in (c for c in columns(piece) if c.kind == "effect"):
            slope = Rows((len(at),), (derivative(piece, variable(leaf)),))
            values = structure.evaluate(slope, theta, structure.effects_start)
            if (field := leaf.matrix) is None:
                total += sparse.csr_array((values, (at, leaf.array)), shape)
                continue
            rows = field.at(raw[field.parameters]).matrix[leaf.array - FIELDS_START]
            places = np.repeat(at, rows.shape[1]), np.tile(field.sources, len(at))
            total += sparse.csr_array(((values[:, None] * rows).ravel(), places), shape)
    return total
