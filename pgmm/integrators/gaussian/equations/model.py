"""What the equations hold that does not depend on the parameters: their design and pattern."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np
from scipy import sparse

from pgmm.integrators.gaussian.equations.design import Layout
from pgmm.integrators.gaussian.equations.overlap import Overlap
from pgmm.integrators.gaussian.normal_form import is_linear_gaussian
from pgmm.integrators.gaussian.responses import NotReducible, Responses
from pgmm.precision.base import Symmetric
from pgmm.precision.cholesky import TooDense, analyse
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import quote
from pgmm.structure.sparsity import dense
from pgmm.structure.structure import Structure

_ORTHOGONAL = 1e-13  # a correlation between two columns that is only rounding, as of eigenvectors


class Equations(Responses):
    """All that does not depend on the parameters.

    Attributes
    ----------
    slots : (slot,)
        The input of each entry of each block's factor. ``L`` repeats them for every level.
    slot_rows, slot_effects
        For each slot, the columns of ``W`` and the effects where it lies in ``L``.
    is_lone : (slot,)
        Whether it is its block's only one.
    origin
        Coefficients whose fit has been taken from the response, so that it keeps its digits.
    """

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        uses = (use for block in structure.blocks for use in block.uses)
        if any(use.term not in self.responses for use in uses):
            raise NotReducible("its effects reach more than the responses")
        if not structure.blocks:
            raise NotReducible("its effects reach no row")
        self.priors, self.size = structure.priors, structure.effects.size
        self.cluster = structure.clusters.of
        self.layout, matrix = Layout(structure, self), self.matrix()
        gram = matrix.mixing.T @ dense(matrix.design.T @ matrix.design) @ matrix.mixing
        self.origin = np.linalg.lstsq(gram, matrix.response @ matrix.design @ matrix.mixing)[0]
        residuals = matrix.response - matrix.design @ (matrix.mixing @ self.origin)
        self.design = self.layout.design(replace(matrix, response=residuals))
        frequency = self.rows.frequency
        self.counts = np.bincount(self.rows.group, frequency, self.rows.groups)
        self._lay_factors()
        self._lay_pattern()
        self.varying = np.unique(
            np.concatenate([self.slots, self.variances.inputs, *(x.inputs for x in self.priors)])
        )

    def _lay_factors(self) -> None:
        slots, self.slot_rows, self.slot_effects = [], [], []
        for block, start in zip(self.layout.blocks, self.layout.starts, strict=True):
            for i, j in zip(*np.nonzero(block.entries >= 0), strict=True):
                slots.append(block.entries[i, j])
                self.slot_rows.append(
                    start + i + len(block.entries) * np.arange(len(block.effects))
                )
                self.slot_effects.append(block.effects[:, j])
        self.slots = np.array(slots, int)
        sizes = [np.count_nonzero(block.entries >= 0) for block in self.layout.blocks]
        self.is_lone = np.repeat(np.equal(sizes, 1), sizes)
        numbers = np.repeat(np.arange(len(slots)), list(map(len, self.slot_rows)))
        places = np.concatenate(self.slot_rows), np.concatenate(self.slot_effects)
        self._numbers = sparse.csr_array((numbers + 1, places), (self.layout.size, self.size))

    def factor_matrix(self, slots: np.ndarray) -> sparse.csr_array:
        """``L``, from the values of the slots."""
        own = self._numbers
        return sparse.csr_array((slots[own.data - 1], own.indices, own.indptr), own.shape)

    def _lay_pattern(self) -> None:
        """Each entry of ``L' A L`` is a sum of products of an entry of ``A`` and two slots."""
        a, b = self.design.gram_places()
        self._unweighted = self.design.gram(np.ones(len(self.design.group)))
        self.squares = np.bincount(a[a == b], self._unweighted[a == b])
        entries = np.arange(len(a))
        if self.rows.groups == 1:
            least = _ORTHOGONAL * np.sqrt(self.squares[a] * self.squares[b])
            entries = entries[np.abs(self._unweighted) > least]
        mirrored = entries[a[entries] != b[entries]]
        a, b = np.append(a[entries], b[mirrored]), np.append(b[entries], a[mirrored])
        entries, own, parts = np.append(entries, mirrored), self._numbers, []
        counts = np.diff(own.indptr)
        for u, v in product(range(counts.max()), repeat=2):
            chosen = np.flatnonzero((counts[a] > u) & (counts[b] > v))
            left, right = own.indptr[a[chosen]] + u, own.indptr[b[chosen]] + v
            is_lower = own.indices[left] >= own.indices[right]
            parts.append([entries[chosen[is_lower]], left[is_lower], right[is_lower]])
        self._entry, left, right = np.hstack(parts)
        self._pair = (own.data[left] - 1) * len(self.slots) + own.data[right] - 1

        links = [(own.indices[left], own.indices[right]), *(x.links() for x in self.priors)]
        ends = np.hstack([np.reshape(x, (2, -1)) for x in links])
        self.pattern = Symmetric(ends[0], ends[1], self.size)
        self._place, *places = np.split(self.pattern.places, np.cumsum([a.size for a, _ in links]))
        self.prior_places = [
            at.reshape(-1, x.effects.shape[1]) for x, at in zip(self.priors, places, strict=False)
        ]
        self.unit = np.zeros(len(self.pattern))  # the precision of the independent effects
        self.unit[self.pattern.diagonal] = 1
        for prior in self.priors:
            self.unit[self.pattern.diagonal[prior.effects]] = 0
        self.analysis = analyse(self.pattern.rows, self.pattern.columns, self.size)

    @property
    def is_in_prior(self) -> np.ndarray:
        """Whether ``Q`` has each entry of the pattern."""
        found = self.unit > 0
        for places in self.prior_places:
            found[places] = True
        return found

    @cached_property
    def overlap(self) -> Overlap | None:
        return Overlap.of(self)

    def assembled(self, gram: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """The entries of ``L' A L``, from `gram` and the products of the slots (slot, slot)."""
        return np.bincount(self._place, gram * pairs.take(self._pair), len(self.pattern))

    def gram(self, weights: np.ndarray) -> np.ndarray:
        """``W' diag(w) W`` for the groups' ``weights``, at each of the products."""
        if len(weights) == 1:
            return weights[0] * self._unweighted[self._entry]
        return self.design.gram(weights[self.design.group])[self._entry]


def equations(structure: Structure) -> Equations | str:
    """For `Structure.derived`. In their place, what keeps a linear Gaussian model from them."""
    if structure.is_row_wise or not is_linear_gaussian(structure):
        return ""
    try:
        return Equations(structure)
    except NotReducible as error:
        return str(error)
    except TooDense as error:
        raise StructureError(f"{quote(structure.effects.shapes)}: {error}") from None
