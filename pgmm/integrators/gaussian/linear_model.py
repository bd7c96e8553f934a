"""The arrays of a linear Gaussian model, from its structure."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from pgmm.integrators.gaussian.grouping import MAX_WIDTH, Effects, units_first
from pgmm.integrators.gaussian.normal_form import (
    is_linear_gaussian,
    mean_coefficients,
)
from pgmm.integrators.gaussian.outer_effects import Layout
from pgmm.integrators.gaussian.reduction import Design, Regression
from pgmm.integrators.gaussian.responses import NotReducible, Responses, joined
from pgmm.integrators.gaussian.units import Loadings
from pgmm.structure.structure import Structure
from pgmm.structure.terms.blocks import Block

__all__ = ["LinearModel", "is_linear_gaussian", "linear_model", "mean_coefficients"]

MAX_OUTER = 5000  # linked outer effects, whose matrices are dense
MAX_NUMBERS = 1.2e8  # in any one array, which is about a gigabyte
MAX_GROUPS = 20_000  # residual variances that have cross-products of their own
# Where the residual sd differs within a unit, its rows cannot all be reduced. Past this many
# multiplications for their dense covariances, the general engines are quicker.
_QUICK = 5e6


class LinearModel(Responses):
    """It depends on the terms and the blocks, and not on how ``theta`` gives the inputs.

    Attributes
    ----------
    blocks
        The units' comes first.
    is_quick
        False if the general engines would be quicker.
    """

    def __init__(self, structure: Structure) -> None:
        if not structure.is_row_wise:
            raise NotReducible("its effects lie behind a field")
        super().__init__(structure)
        size = len(self.rows.cluster)
        self.blocks = units_first(
            [self._read(structure, block) for block in structure.blocks], size
        )
        outer = [block.loadings for block in self.blocks[1:]]
        self.layout = Layout(outer, self.rows.clusters) if outer else None
        self.is_quick = self._check_size()

    def _read(self, structure: Structure, block: Block) -> Effects:
        width, cluster = max(block.entries.shape), structure.clusters.of[block.effects[:, 0]]
        if width > MAX_WIDTH or any(use.term not in self.responses for use in block.uses):
            raise NotReducible(
                f"{block.name!r} has too many effects at a level, or reaches another likelihood"
            )
        responses = [self.responses[use.term] for use in block.uses]
        level = joined([use.level for use in block.uses])
        parts = list(map(self.covariates, block.uses))
        covariates, rows = _padded(joined(parts), (len(level), width), 0.0), None
        if responses != list(self.responses.values()):
            rows = np.concatenate([np.arange(r.rows.start, r.rows.stop) for r in responses])
        # A row that the block does not reach may name any level, with covariates of zero.
        is_reached = cluster.take(level) == joined([response.cluster for response in responses])
        if not is_reached.all():
            if covariates[~is_reached].any():
                raise NotReducible(f"{block.name!r} reaches rows outside its clusters")
            rows = np.flatnonzero(is_reached) if rows is None else rows[is_reached]
            level, covariates = level[is_reached], covariates[is_reached]
        # A level without rows may be in several blocks. Its effects just keep their prior.
        effects, is_shared = (
            block.effects,
            sum(b.names == block.names for b in structure.blocks) > 1,
        )
        if is_shared:
            sizes = np.bincount(level, covariates.any(axis=1), len(cluster))
            effects = np.where(sizes[:, None] > 0, effects, -1)
        return Effects(
            Loadings(rows, level, covariates, cluster),
            _padded(block.entries, (width, width), -1),
            _padded(effects, (len(cluster), width), -1),
        )

    def _check_size(self) -> bool:
        """Raise if an array would be too large, and return `is_quick`."""
        block, groups = self.blocks[0].loadings, self.rows.groups
        slots, units, outer = block.width, len(block.cluster), 0
        if groups > 1 and units:
            group = self.rows.group if block.rows is None else self.rows.group[block.rows]
            cells, sizes = np.unique(block.level * groups + group, return_counts=True)
            slots = int(np.bincount(cells // groups, np.minimum(sizes, block.width)).max(initial=1))
            within = len(np.unique(cells[sizes > block.width] % groups))
            groups = within if block.rows is None else groups
        if self.layout is not None:
            outer = self.layout.bins * self.layout.size**2
            if self.layout.size > MAX_OUTER:
                raise NotReducible(f"it links more than {MAX_OUTER:,} outer effects")
        for_groups = max(groups, 1) * max(outer, len(self.mean_inputs) ** 2)
        if groups > MAX_GROUPS or max(for_groups, 10 * slots**2 * units) > MAX_NUMBERS:
            raise NotReducible("it has too many residual variances")
        return slots <= 2 * block.width or slots**3 * units < _QUICK

    @cached_property
    def design(self) -> Design:
        return Design(self.rows, [block.loadings for block in self.blocks], self.layout)

    @cached_property
    def regression(self) -> Regression:
        with np.errstate(all="ignore"):
            return Regression(self.design, self.matrix())


def linear_model(structure: Structure) -> LinearModel | None:
    """``None`` unless the model is linear Gaussian, with its effects in blocks that fit."""
    found = structure.derived(_linear_model)
    return found if isinstance(found, LinearModel) else None


def obstacle(structure: Structure) -> str:
    """What keeps a linear Gaussian model from the closed form. Empty for any other model."""
    found = structure.derived(_linear_model)
    if isinstance(found, str):
        return found
    return "" if found.is_quick else "its residual sd differs among many rows of a cluster"


def _linear_model(structure: Structure) -> LinearModel | str:
    try:
        return LinearModel(structure) if is_linear_gaussian(structure) else ""
    except NotReducible as error:
        return str(error)


def _padded(matrix: np.ndarray, shape: tuple[int, int], filler: float) -> np.ndarray:
    if matrix.shape == shape:
        return matrix
    return np.pad(
        matrix,
        [(0, n - m) for n, m in zip(shape, matrix.shape, strict=True)],
        constant_values=filler,
    )
