"""Slopes in thousands of parameters, of arrays whose elements each rest on a few of them.

A row's prediction rests on its own level of a fixed factor, and on those in its cluster. Levels
that reach no element together can take their difference quotients at once (Curtis, Powell and
Reid, 1974).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.algebra.expression import Expr
from pgmm.structure.sparsity import colours
from pgmm.structure.structure import Structure
from pgmm.structure.terms.dense_products import lean
from pgmm.structure.tracing.arrays import Arrays, Column, Rows, Traced

_BLOCK = 128  # elements whose slopes are one small dense matrix


@dataclass(frozen=True)
class Reach:
    """The coordinates of ``theta`` that can move the conditional moments of each element.

    Attributes
    ----------
    uses : (element, coordinate or cluster)
        What each element is written in.
    sources : (coordinate or cluster, coordinate)
        What moves each of those.
    is_shared : (coordinate,)
        Those that are no level's own, and are taken to reach every element.
    """

    uses: sparse.csr_array
    sources: sparse.csr_array
    is_shared: np.ndarray

    @classmethod
    def of(cls, structure: Structure, xs: Sequence[Traced]) -> Reach | None:
        """For the flat elements of all ``xs``. There is none if most parameters meet each other."""
        basis = lean(structure.inputs.basis)
        if not sparse.issparse(basis) or structure.fields or structure.priors:
            return None
        of_clusters, is_shared = _of_clusters(structure)
        raw, owners = _uses(structure, Arrays().rows(Arrays().join(xs)))
        shared = sparse.kron(np.ones((raw.shape[0], 1)), sparse.csr_array(1.0 * is_shared[None]))
        uses = sparse.hstack([raw @ abs(basis) + shared, owners], "csr")
        sources = sparse.vstack([sparse.eye_array(len(is_shared)), of_clusters], "csr")
        found = cls(uses, sources, is_shared)
        return found if 2 * found.colours.max() < basis.shape[1] else None

    @cached_property
    def colours(self) -> np.ndarray:
        """A number for each coordinate. Those that share one reach different elements."""
        return colours(self.sources.T @ (self.uses.T @ self.uses) @ self.sources)

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Some elements, the coordinates that reach any, and which do: (element, coordinate)."""
        last_used = self.uses.sign().multiply(np.arange(self.uses.shape[1])).max(axis=1).toarray()
        order = np.argsort(last_used, stable=True)  # by cluster
        for elements in np.split(order, range(_BLOCK, len(order), _BLOCK)):
            pattern = self.uses[elements] @ self.sources
            coordinates = np.unique(pattern.indices)
            yield elements, coordinates, pattern[:, coordinates].toarray() > 0


def _uses(structure: Structure, x: Rows) -> tuple[Any, Any]:
    """(element, raw value) and (element, cluster). A new effect counts as its model's cluster's."""
    clusters, size = structure.clusters, structure.parameters.size
    raw, owners = sparse.csr_array((x.size, size)), sparse.csr_array((x.size, clusters.count))
    for i, piece in enumerate(x.pieces):
        place = _picks(x.positions(i), x.size).T
        for leaf in piece.symbols:
            if not isinstance(leaf, Column):
                raw += place @ _picks(np.full(place.shape[1], leaf.index), size)
            elif leaf.kind == "effect":
                owner = clusters.of[leaf.array % structure.effects.size]
                owners += place @ _picks(owner, clusters.count)
            elif leaf.kind != "data":
                own = _symbols(leaf.coefficients, size)
                own = own if leaf.kind == "choice" else abs(sparse.csr_array(leaf.matrix)) @ own
                raw += place @ (own if leaf.array is None else own[leaf.array])
    return raw, owners


def _of_clusters(structure: Structure) -> tuple[Any, np.ndarray]:
    """(cluster, coordinate) through the sparse designs, and the coordinates with any other way."""
    clusters, inputs = structure.clusters, structure.inputs
    curved = _symbols(inputs.curved, len(inputs.basis)) @ abs(lean(inputs.basis))
    linear = abs(sparse.csr_array(lean(inputs.linear)))
    moves = sparse.vstack([curved, linear], "csr")  # (input, coordinate)
    is_sparse, is_dense = np.zeros((2, inputs.size), bool)
    found = sparse.csr_array((clusters.count, inputs.size))
    for term in structure.terms:
        for design in term.designs:
            own = design.start + np.arange(design.width)
            (is_sparse if design.is_sparse else is_dense)[own] = True
            if design.is_sparse and term.effects:
                owner = _picks(clusters.of[term.effects[0]], clusters.count).T
                found += owner @ abs(design.matrix) @ _picks(own, inputs.size)
    return found @ moves, 1.0 * (is_dense | ~is_sparse) @ moves > 0


def _symbols(expressions: Sequence[Expr], size: int) -> sparse.csr_array:
    """(expression, raw value)."""
    pairs = [(i, leaf.index) for i, x in enumerate(expressions) for leaf in x.symbols]
    places = np.array(pairs, int).reshape(-1, 2).T
    return sparse.csr_array((np.ones(len(pairs)), tuple(places)), (len(expressions), size))


def _picks(columns: np.ndarray, width: int) -> sparse.csr_array:
    """A one in each row, at these columns."""
    count = len(columns)
    return sparse.csr_array((np.ones(count), columns, np.arange(count + 1)), (count, width))
