"""The offsets of rows that read fields, as a linear map of the outer effects.

`Offsets` first takes the fields' elements ``f`` for further outer effects. Then ``f = m + T v`` is
put in: with ``M`` the identity stacked on ``T``, ``Z`` becomes ``Z M``, ``B`` becomes ``M' B M``
and ``Y`` becomes ``Y M``. So the mode, the factors and the draws know nothing of fields.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.differences import jacobian
from pgmm.integrators.linked.factors.selection import MAX_DENSE
from pgmm.integrators.linked.offsets.bases import BasisOffsets, reads_only_bases
from pgmm.integrators.linked.offsets.linear_map import LinearMap, Offsets, Operator
from pgmm.integrators.linked.pattern import Pattern
from pgmm.structure.clusters import Clusters
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.fields import Affine
from pgmm.structure.variables import Vector

MAX_CELLS = 20_000_000  # of the matrix T, of which a few copies are kept for each parameter
MAX_CROSSINGS = 2_000_000  # a field's effects times the others that share a row with it
_BASIS_ROOM = 10  # times both, for constant bases, of which there is one copy
# The derivative of T is extrapolated from two long steps. It is then smooth enough to be
# differenced again, although the factor of an ill-conditioned covariance has lost digits.
_STEP = 2e-3
_CHUNK = 1 << 20  # numbers in a temporary array


def check_fields(method: object, structure: Structure) -> None:
    """Refuse fields whose dense algebra would take too long. Nothing large is formed."""
    if (fields := structure.fields) is None:
        return
    size, count = structure.effects.size, len(fields.sources)
    others = np.zeros(size + fields.size, bool)
    for term in (term for term in structure.terms if term.fields):
        for effects in term.effects:
            others[effects] = True
    others[fields.sources] = False
    values, room = (
        (structure.rows, _BASIS_ROOM) if reads_only_bases(structure) else (fields.size, 1)
    )
    amounts = {
        "effects": (count, MAX_DENSE),
        "products of an effect and a value that rows read": (count * values, room * MAX_CELLS),
        "pairs with other effects": (count * int(others[:size].sum()), room * MAX_CROSSINGS),
    }
    for what, (amount, limit) in amounts.items():
        if amount > limit:
            names = [n for n, at in structure.effects.slices.items() if at.start in fields.sources]
            raise StructureError(
                f"{quote(names)} reach the rows through a dense matrix, with {amount:,} {what}, "
                f"and the limit of {method!r} is {limit:,}. Use fewer basis functions, a sparse "
                "prior such as pm.CAR or pm.GaussianRandomWalk, or posterior(model, NUTS())."
            )


def make_offsets(structure: Structure, pattern: Pattern) -> Offsets:
    if structure.fields is None:
        return Offsets(structure, pattern)
    return (BasisOffsets if reads_only_bases(structure) else FieldOffsets)(structure, pattern)


class FieldOffsets(Offsets):
    """``plain`` is the same layout with the fields' elements as the last outer effects.

    Attributes
    ----------
    sources, near
        The places among the outer effects of ``v``, and of those that meet a field in a row.
    """

    def __init__(self, structure: Structure, pattern: Pattern) -> None:
        assert structure.fields is not None
        self.fields, n = structure.fields, pattern.size
        self.plain = Offsets(*_with_free_elements(structure, pattern.inner))
        vars(self).update(vars(self.plain), pattern=pattern)
        wide, self.sources = self.plain.pattern, pattern.place[self.fields.sources]

        # The entries of the wide B, by whether they join two effects, one element, or two.
        kinds = (wide.row >= n).astype(int) + (wide.column >= n)
        self.kept, self.mixed, self.within = (np.flatnonzero(kinds == kind) for kind in range(3))
        self.kept_places = pattern.find(wide.row[self.kept], wide.column[self.kept])
        self.near, self.which_near = np.unique(wide.column[self.mixed], return_inverse=True)
        self.near_places = pattern.find(self.near[:, None], self.sources)
        self.source_places = pattern.find(self.sources[:, None], self.sources)

        is_element = wide.links.linked >= n
        self.kept_links, self.element_links = (
            np.flatnonzero(~is_element),
            np.flatnonzero(is_element),
        )
        self.kept_link_places = pattern.find_link(
            wide.link_cluster[~is_element], wide.links.linked[~is_element]
        )
        self.linked_elements = wide.links.linked[is_element] - n
        self.element_link_places = pattern.find_link(
            wide.link_cluster[is_element, None], self.sources
        )

    def at(self, inputs: np.ndarray) -> FieldMap:
        plain = self.plain.at(inputs)
        arrays = inputs, plain.kernel_inputs, plain.fixed, plain.loadings
        return FieldMap(self, *arrays, plain, self.fields.at(inputs))


def _with_free_elements(structure: Structure, inner: Clusters) -> tuple[Structure, Pattern]:
    assert structure.fields is not None
    count = structure.fields.size
    wide = replace(
        structure,
        effects=Vector(structure.effects.shapes | {"": (count,)}),
        terms=tuple(replace(term, fields=None) for term in structure.terms),
    )
    of, slot = (np.pad(x, (0, count), constant_values=-1) for x in (inner.of, inner.slot))
    return wide, Pattern(wide, replace(inner, of=of, slot=slot))


@dataclass(frozen=True, eq=False)
class FieldMap(LinearMap):
    """A cotangent of its loadings is that of the ``plain`` ones, followed by that of ``T``."""

    layout: FieldOffsets
    plain: LinearMap
    affine: Affine

    def _widen(self, x: np.ndarray) -> np.ndarray:
        """``M x``."""
        return np.concatenate([x, self.affine.matrix @ x[self.layout.sources]])

    def _narrow(self, x: np.ndarray) -> np.ndarray:
        """``M' x``."""
        own, elements = np.split(x, [self.layout.pattern.size])
        own[self.layout.sources] += self.affine.matrix.T @ elements
        return own

    @cached_property
    def _mean(self) -> np.ndarray:
        return np.concatenate([np.zeros(self.layout.pattern.size), self.affine.mean])

    @property
    def cotangent_size(self) -> int:
        return len(self.loadings) + self.affine.matrix.size

    def offsets(self, effects: np.ndarray) -> np.ndarray:
        return self.plain.offsets(self._widen(effects.T).T + self._mean)

    @property
    def z(self) -> Any:
        return Operator(lambda x: self.plain.z @ self._widen(x))

    @property
    def z_transposed(self) -> Any:
        return Operator(lambda x: self._narrow(self.plain.z_transposed @ x))

    def _of_elements(self, of_offsets: np.ndarray) -> np.ndarray:
        return (self.plain.z_transposed @ of_offsets)[self.layout.pattern.size :]

    def z_vjp(self, of_offsets: np.ndarray, effects: np.ndarray) -> np.ndarray:
        of_matrix = self._of_elements(of_offsets.T) @ effects[:, self.layout.sources]
        return np.append(self.plain.z_vjp(of_offsets, self._widen(effects.T).T), of_matrix)

    @cached_property
    def _link_map(self) -> sparse.csr_array:
        """``M'`` for each inner cluster: (link, wide link)."""
        own = self.layout
        values = np.ones(len(own.kept_links)), self.affine.matrix[own.linked_elements]
        rows = own.kept_link_places, own.element_link_places
        columns = own.kept_links, np.repeat(own.element_links, len(own.sources))
        data, *places = (np.concatenate(x, axis=None) for x in (values, rows, columns))
        shape = len(own.pattern.link_cluster), len(own.plain.pattern.link_cluster)
        return sparse.coo_array((data, places), shape).tocsr()

    def links(self, deviations: np.ndarray) -> np.ndarray:
        return self._link_map @ self.plain.links(deviations)

    def links_vjp(
        self, deviations: np.ndarray, of_links: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        own, of_matrix = self.layout, np.zeros(self.affine.matrix.shape)
        wide = self.plain.links(deviations)[own.element_links]
        for at in _chunks(len(wide), len(own.sources) * of_links.shape[1]):
            products = of_links[own.element_link_places[at]] @ wide[at, :, None]
            np.add.at(of_matrix, own.linked_elements[at], products[..., 0])
        of_deviations, of_loadings = self.plain.links_vjp(deviations, self._link_map.T @ of_links)
        return of_deviations, np.append(of_loadings, of_matrix)

    def _blocks(self, wide: np.ndarray) -> tuple[np.ndarray, sparse.coo_array]:
        """From the wide ``B``: its block for the elements times ``T``, and that for the `near`."""
        own, pattern, n = self.layout, self.layout.plain.pattern, self.layout.pattern.size
        a, b, count = pattern.row[own.within] - n, pattern.column[own.within] - n, own.fields.size
        half = wide[own.within] * pattern.multiplicity[own.within] / 2
        within = sparse.coo_array((np.tile(half, 2), (np.r_[a, b], np.r_[b, a])), (count, count))
        places = own.which_near, pattern.row[own.mixed] - n
        mixed = sparse.coo_array((wide[own.mixed], places), (len(own.near), count))
        return _times(within, self.affine.matrix), mixed

    @cached_property
    def _twice(self) -> np.ndarray:
        """A mixed entry lands twice on the diagonal, if the near effect is a source itself."""
        return 1.0 + (self.layout.near[:, None] == self.layout.sources)

    def entries(self, seconds: np.ndarray) -> np.ndarray:
        own, matrix, wide = self.layout, self.affine.matrix, self.plain.entries(seconds)
        bent, mixed = self._blocks(wide)
        entries = np.zeros(len(own.pattern.row))
        entries[own.source_places] = matrix.T @ bent
        entries[own.kept_places] += wide[own.kept]
        np.add.at(entries, own.near_places, _times(mixed, matrix) * self._twice)
        return entries

    def entries_vjp(
        self, seconds: np.ndarray, of_entries: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        own, matrix, n = self.layout, self.affine.matrix, self.layout.pattern.size
        pattern, places = own.plain.pattern, own.source_places
        of_square = of_entries[places] / own.pattern.multiplicity[places]
        of_mixed = of_entries[own.near_places] * self._twice
        rows, columns = pattern.row - n, pattern.column - n
        of_wide = np.empty(len(rows))
        of_wide[own.kept] = of_entries[own.kept_places]
        of_wide[own.mixed] = _dots(matrix, rows[own.mixed], of_mixed, own.which_near)
        of_wide[own.within] = pattern.multiplicity[own.within] * _dots(
            matrix @ of_square, rows[own.within], matrix, columns[own.within]
        )
        bent, mixed = self._blocks(self.plain.entries(seconds))
        of_seconds, of_loadings = self.plain.entries_vjp(seconds, of_wide)
        return of_seconds, np.append(of_loadings, 2 * bent @ of_square + _times(mixed.T, of_mixed))

    @cached_property
    def _derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """The fields' inputs, and the derivatives of ``m`` and ``T``, end to end, in each."""
        fields = self.layout.fields
        which = np.unique(np.concatenate(fields.inputs))

        def flat(points: np.ndarray) -> np.ndarray:
            return np.array([np.append(x.mean, x.matrix) for x in map(fields.at, points)])

        rates = np.empty((len(which), self.affine.mean.size + self.affine.matrix.size))
        for rate, unit in zip(rates, np.eye(len(self.inputs))[which], strict=True):
            near, far = jacobian(flat, self.inputs, np.outer([_STEP, 2 * _STEP], unit)).T
            rate[:] = (4 * near - far) / 3
        return which, rates

    def scores(
        self, of_offsets: np.ndarray, of_loadings: np.ndarray, direct: np.ndarray
    ) -> np.ndarray:
        of_plain, of_matrix = np.split(of_loadings, [len(self.loadings)])
        of_plain = of_plain + self.plain.z_vjp(of_offsets[None], self._mean[None])
        scores, (which, rates) = self.plain.scores(of_offsets, of_plain, direct), self._derivatives
        scores[0, which] += rates @ np.append(self._of_elements(of_offsets), of_matrix)
        return scores


def _times(matrix: sparse.coo_array, x: np.ndarray) -> np.ndarray:
    """SciPy drops an axis of length one from the product of this format."""
    return np.reshape(matrix @ x, (matrix.shape[0], x.shape[1]))


def _chunks(length: int, width: int) -> list[slice]:
    step = max(1, _CHUNK // max(1, width))
    return [slice(first, first + step) for first in range(0, length, step)]


def _dots(a: np.ndarray, rows: np.ndarray, b: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The entries ``(a @ b.T)[rows, others]``."""
    parts = (
        np.einsum("ik,ik->i", a[rows[at]], b[others[at]]) for at in _chunks(len(rows), a.shape[1])
    )
    return np.concatenate([np.zeros(0), *parts])
