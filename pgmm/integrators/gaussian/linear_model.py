"""The arrays of a linear Gaussian model, from its structure."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.algebra.calculus import Evaluator
from pgmm.algebra.expression import ONE, Expr, symbol
from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.integrators.gaussian.columns import Matrix
from pgmm.integrators.gaussian.grouping import MAX_WIDTH, Effects, units_first
from pgmm.integrators.gaussian.normal_form import (
    NormalForm,
    is_linear_gaussian,
    mean_coefficients,
    normal_form,
    normalisers,
)
from pgmm.integrators.gaussian.outer_effects import Layout
from pgmm.integrators.gaussian.reduction import Design, Regression
from pgmm.integrators.gaussian.units import Loadings, Rows
from pgmm.integrators.gaussian.variances import Variances
from pgmm.structure.sparsity import side_by_side
from pgmm.structure.structure import Structure
from pgmm.structure.terms.blocks import Block
from pgmm.structure.terms.term import Term

__all__ = ["LinearModel", "is_linear_gaussian", "linear_model", "mean_coefficients"]

MAX_OUTER = 5000  # linked outer effects, whose matrices are dense
MAX_NUMBERS = 1.2e8  # in any one array, which is about a gigabyte
MAX_GROUPS = 20_000  # residual variances that have cross-products of their own
# Where the residual sd differs within a unit, its rows cannot all be reduced. Past this many
# multiplications for their dense covariances, the general engines are quicker.
_QUICK = 5e6
_STANDARD_NORMAL = -0.5 * symbol("effect", 0) ** 2


class _NotReducible(Exception):
    """The model is linear Gaussian, but not in a way that the cross-products serve."""


class _Response:
    """One term's rows, each scaled by the root of its weight."""

    def __init__(self, structure: Structure, term: Term, form: NormalForm, start: int) -> None:
        self.term, self.form, self.rows = term, form, slice(start, start + term.size)
        self._lookup = term.lookup(structure.inputs(structure.generic_theta), np.zeros(0))
        self.cluster = structure.cluster_of(term)
        weights = self.values(form.weight)
        is_separable = all(
            s.kind == "random" and x.kinds <= {"column"} for s, x in form.random.items()
        )
        if not (is_separable and np.all((weights >= 0) & (weights < np.inf))):
            raise _NotReducible("its effects are multiplied by parameters or by negative weights")
        self._scales = np.sqrt(weights)

    def values(self, x: Expr) -> Any:
        return Evaluator([x])(self._lookup)[0]

    def scaled(self, matrix: Any, covariate: Expr) -> Any:
        """(row, column) times a covariate, and the rows' scales."""
        if covariate is ONE and self.form.weight is ONE:
            return matrix
        product = matrix * (self.values(covariate) * self._scales)[..., None]
        return sparse.csr_array(product) if sparse.issparse(product) else product

    def matrix(self, inputs: np.ndarray) -> Matrix:
        """Its rows of ``[X y]``, with a column of ``X`` for each of these ``inputs``."""
        size = self.term.size
        blocks, mixings = [], [np.zeros((0, len(inputs)))]
        for leaf, covariate in self.form.mean.items():
            raw, mixing = np.ones((size, 1)), np.ones((1, 1))
            if leaf.kind == "predictor":
                design = self.term.designs[leaf.index]
                raw, mixing = design.raw(slice(None)).astype(float, copy=False), design.mixing
            first = np.searchsorted(inputs, self.term.inputs_of(leaf).start)
            blocks.append(self.scaled(raw, covariate))
            mixings.append(mixing @ np.eye(mixing.shape[1], len(inputs), first))
        columns = blocks[0] if len(blocks) == 1 else side_by_side([np.zeros((size, 0)), *blocks])
        response = np.broadcast_to(self.values(self.form.response), size)
        return Matrix(columns, np.vstack(mixings), self.scaled(response[:, None], ONE)[:, 0])


class LinearModel:
    """It depends on the terms and the blocks, and not on how ``theta`` gives the inputs.

    Attributes
    ----------
    blocks
        The units' comes first.
    mean_inputs
        The inputs that the columns of ``X`` multiply.
    constants : (cluster,)
    is_quick
        False if the general engines would be quicker.
    """

    def __init__(self, structure: Structure) -> None:
        self.checks = [term for term in structure.terms if term.role == "check"]
        self._responses: dict[int, _Response] = {}
        size = 0
        for i, term in enumerate(structure.terms):
            if term.role == "likelihood" and (form := normal_form(term)):
                self._responses[i] = _Response(structure, term, form, size)
                size += term.size
        if not size or structure.fields is not None or not _has_standard_priors(structure):
            raise _NotReducible("its effects have a prior that joins them, or lie behind a field")
        responses = list(self._responses.values())
        terms, variances = [r.term for r in responses], [r.form.variance for r in responses]
        self.variances = Variances(terms, variances, structure.inputs.size)
        found = structure.derived(normalisers)
        self._normalisers = [each for i in self._responses if (each := found[i])]
        frequencies = [each.frequency for each in self._normalisers]
        is_weighted = any((each != 1).any() for each in frequencies)
        self.rows = Rows(
            cluster=_joined([r.cluster for r in responses]),
            clusters=structure.cluster_count,
            group=self.variances.group,
            groups=self.variances.count,
            frequency=self._by_row(frequencies) if is_weighted else None,
        )
        in_mean = np.zeros(structure.inputs.size, bool)
        for response in responses:
            for leaf in response.form.mean:
                in_mean[response.term.inputs_of(leaf)] = True
        self.mean_inputs = np.flatnonzero(in_mean)

        self.blocks = units_first(
            [self._read(structure, block) for block in structure.blocks], size
        )
        outer = [block.loadings for block in self.blocks[1:]]
        self.layout = Layout(outer, self.rows.clusters) if outer else None
        self.is_quick = self._check_size()

    def _by_row(self, values: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(self._responses.values(), values, strict=True)
        return _joined([np.broadcast_to(x, response.term.size) for response, x in pairs])

    def _read(self, structure: Structure, block: Block) -> Effects:
        width, cluster = max(block.entries.shape), structure.clusters.of[block.effects[:, 0]]
        if width > MAX_WIDTH or any(use.term not in self._responses for use in block.uses):
            raise _NotReducible(
                f"{block.name!r} has too many effects at a level, or reaches another likelihood"
            )
        responses = [self._responses[use.term] for use in block.uses]
        level = _joined([use.level for use in block.uses])
        parts = [
            response.scaled(use.covariates, response.form.random[symbol("random", use.part).value])
            for response, use in zip(responses, block.uses, strict=True)
        ]
        covariates, rows = _padded(_joined(parts), (len(level), width), 0.0), None
        if responses != list(self._responses.values()):
            rows = np.concatenate([np.arange(r.rows.start, r.rows.stop) for r in responses])
        # A row that the block does not reach may name any level, with covariates of zero.
        is_reached = cluster.take(level) == _joined([response.cluster for response in responses])
        if not is_reached.all():
            if covariates[~is_reached].any():
                raise _NotReducible(f"{block.name!r} reaches rows outside its clusters")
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
                raise _NotReducible(f"it links more than {MAX_OUTER:,} outer effects")
        for_groups = max(groups, 1) * max(outer, len(self.mean_inputs) ** 2)
        if groups > MAX_GROUPS or max(for_groups, 10 * slots**2 * units) > MAX_NUMBERS:
            raise _NotReducible("it has too many residual variances")
        return slots <= 2 * block.width or slots**3 * units < _QUICK

    @cached_property
    def constants(self) -> np.ndarray:
        total = np.zeros(self.rows.clusters)
        for response, normaliser in zip(self._responses.values(), self._normalisers, strict=True):
            rows = normaliser.constant + response.term.constant
            weights = rows if rows.size > 1 else None
            sums = np.bincount(response.cluster, weights, len(total))
            total += sums if rows.size > 1 else sums * rows
        return total

    @cached_property
    def design(self) -> Design:
        return Design(self.rows, [block.loadings for block in self.blocks], self.layout)

    def matrix(self) -> Matrix:
        """``[X y]``, in the scaled rows."""
        parts = [response.matrix(self.mean_inputs) for response in self._responses.values()]
        if len(parts) == 1:
            return parts[0]
        design = np.concatenate([part.design @ part.mixing for part in parts])
        return Matrix(design, np.eye(design.shape[1]), _joined([part.response for part in parts]))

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
    except _NotReducible as error:
        return str(error)


def _has_standard_priors(structure: Structure) -> bool:
    priors = [term for term in structure.terms if term.role == "prior"]
    return sum(term.size for term in priors) == structure.effects.size and all(
        term.density is _STANDARD_NORMAL and np.all(abs(term.constant + HALF_LOG_2PI) < 1e-14)
        for term in priors
    )


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _padded(matrix: np.ndarray, shape: tuple[int, int], filler: float) -> np.ndarray:
    if matrix.shape == shape:
        return matrix
    return np.pad(
        matrix,
        [(0, n - m) for n, m in zip(shape, matrix.shape, strict=True)],
        constant_values=filler,
    )
