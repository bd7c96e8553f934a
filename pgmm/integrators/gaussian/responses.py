"""The rows of a linear Gaussian model: their responses, fixed designs and residual variances."""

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
from pgmm.integrators.gaussian.normal_form import NormalForm, normal_form, normalisers
from pgmm.integrators.gaussian.units import Rows
from pgmm.integrators.gaussian.variances import Variances
from pgmm.structure.sparsity import side_by_side
from pgmm.structure.structure import Structure
from pgmm.structure.terms.blocks import Use
from pgmm.structure.terms.term import Term

_STANDARD_NORMAL = -0.5 * symbol("effect", 0) ** 2


class NotReducible(Exception):
    """The model is linear Gaussian, but not in a way that the cross-products serve."""


class Response:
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
            raise NotReducible("its effects are multiplied by parameters or by negative weights")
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


class Responses:
    """All the terms of the likelihood, end to end.

    Attributes
    ----------
    mean_inputs
        The inputs that the columns of ``X`` multiply.
    constants : (cluster,)
    """

    def __init__(self, structure: Structure) -> None:
        self.checks = [term for term in structure.terms if term.role == "check"]
        self.responses: dict[int, Response] = {}
        size = 0
        for i, term in enumerate(structure.terms):
            if term.role == "likelihood" and (form := normal_form(term)):
                self.responses[i] = Response(structure, term, form, size)
                size += term.size
        if not size or not _has_standard_priors(structure):
            raise NotReducible("the prior of its effects is written row by row")
        responses = list(self.responses.values())
        terms, variances = [r.term for r in responses], [r.form.variance for r in responses]
        self.variances = Variances(terms, variances, structure.inputs.size)
        found = structure.derived(normalisers)
        self._normalisers = [each for i in self.responses if (each := found[i])]
        frequencies = [each.frequency for each in self._normalisers]
        is_weighted = any((each != 1).any() for each in frequencies)
        self.rows = Rows(
            cluster=joined([r.cluster for r in responses]),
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

    def _by_row(self, values: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(self.responses.values(), values, strict=True)
        return joined([np.broadcast_to(x, response.term.size) for response, x in pairs])

    @cached_property
    def constants(self) -> np.ndarray:
        total = np.zeros(self.rows.clusters)
        for response, normaliser in zip(self.responses.values(), self._normalisers, strict=True):
            rows = normaliser.constant + response.term.constant
            weights = rows if rows.size > 1 else None
            sums = np.bincount(response.cluster, weights, len(total))
            total += sums if rows.size > 1 else sums * rows
        return total

    def matrix(self) -> Matrix:
        """``[X y]``, in the scaled rows."""
        parts = [response.matrix(self.mean_inputs) for response in self.responses.values()]
        if len(parts) == 1:
            return parts[0]
        design = np.concatenate([part.design @ part.mixing for part in parts])
        return Matrix(design, np.eye(design.shape[1]), joined([part.response for part in parts]))

    def covariates(self, use: Use) -> np.ndarray:
        """Those of a block in one of the terms, in the scaled rows."""
        response = self.responses[use.term]
        return response.scaled(
            use.covariates, response.form.random[symbol("random", use.part).value]
        )

    def checked(self, inputs: np.ndarray) -> Any:
        """Minus infinity where PyMC's checks of the parameters fail, and otherwise zero."""
        return sum(term.log_density(inputs, np.zeros(0)).sum(axis=-1) for term in self.checks)


def _has_standard_priors(structure: Structure) -> bool:
    priors = [term for term in structure.terms if term.role == "prior"]
    size = sum(term.size for term in priors) + sum(x.effects.size for x in structure.priors)
    return size == structure.effects.size and all(
        term.density is _STANDARD_NORMAL and np.all(abs(term.constant + HALF_LOG_2PI) < 1e-14)
        for term in priors
    )


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
