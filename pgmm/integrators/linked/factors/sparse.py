"""The outer effects' curvature as a sparse Cholesky factor, whose steps a routine can record."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import qdldl
from scipy import sparse
from scipy.linalg import LinAlgError
from scipy.sparse.csgraph import reverse_cuthill_mckee

from pgmm.integrators.linked.pattern import Curvature, Pattern, Selected
from pgmm.kernel.codegen.routine import NOW, Runner
from pgmm.kernel.sparse.cholesky import Triangle
from pgmm.kernel.sparse.triplets import Triplets, sampled_products


class Squares:
    """Square matrices that hold ``Y'Y``: one for each inner cluster, or each block if that is less.

    Attributes
    ----------
    a, b : (cell,)
        The outer effects of each cell.
    links
        The cell for two links of a cluster is the sum of the one's row and the other's column.
    """

    def __init__(self, pattern: Pattern) -> None:
        sizes, linked = np.bincount(pattern.block), pattern.links.linked
        if sizes @ sizes < pattern.link_pairs:
            members = np.argsort(pattern.block, stable=True)
            of_links = np.argsort(members)[linked]
        else:
            sizes, members, of_links = np.diff(pattern.links.starts), linked, np.arange(len(linked))
        first, widths = np.repeat(np.cumsum(sizes) - sizes, sizes), np.repeat(sizes, sizes)
        rows = np.cumsum(widths) - widths
        self.a = np.repeat(members, widths)
        self.b = members[np.arange(len(self.a)) + np.repeat(first - rows, widths)]
        self.links = rows[of_links], (np.arange(len(members)) - first)[of_links]


def curvature_places(pattern: Pattern) -> tuple[np.ndarray, np.ndarray]:
    """Where the curvature has entries, some of them more than once."""
    squares = pattern.derived(Squares)
    return np.append(pattern.row, squares.a), np.append(pattern.column, squares.b)


def _like_curvature(pattern: Pattern) -> sparse.csc_matrix:
    """A positive definite matrix with the curvature's pattern."""
    a, b = curvature_places(pattern)
    half = sparse.csc_matrix((np.ones(len(a)), (a, b)), (pattern.size, pattern.size))
    return half + half.T + 2 * len(a) * sparse.identity(pattern.size, format="csc")


def banded_work(pattern: Pattern) -> float:
    """The multiplications in a banded factorisation, which a minimum-degree order usually beats."""
    order = reverse_cuthill_mckee(pattern.derived(_like_curvature), symmetric_mode=True)
    a, b = np.argsort(order)[np.array(curvature_places(pattern))]
    first = np.arange(pattern.size)
    np.minimum.at(first, np.maximum(a, b), np.minimum(a, b))
    heights = np.cumsum(np.bincount(first, minlength=pattern.size) - 1.0)
    return float(heights @ heights / 2)


class Ordered:
    """Factors the curvatures of a ``pattern``, eliminating the effects in this ``order``."""

    def __init__(self, pattern: Pattern, order: np.ndarray) -> None:
        self.pattern, self.squares = pattern, pattern.derived(Squares)
        self.triangle = triangle = Triangle(*curvature_places(pattern), order)
        self.size, a, b = len(triangle.rows), self.squares.a, self.squares.b
        entries, cells = triangle.find(pattern.row, pattern.column), triangle.find(a, b)
        self._put_entries = Triplets.summing(entries, self.size)
        self._put_cells = Triplets.summing(cells, self.size)
        self._take_entries = Triplets.taking(entries, 2 / pattern.multiplicity)
        self._take_cells = Triplets.taking(cells, 1.0 + (a == b))

    @classmethod
    def naturally(cls, pattern: Pattern) -> Ordered:
        """In the effects' own order, in which the factor and its draws are those of `Dense`."""
        return cls(pattern, np.arange(pattern.size))

    @classmethod
    def by_degree(cls, pattern: Pattern) -> Ordered:
        """In QDLDL's minimum-degree order."""
        order = qdldl.Solver(pattern.derived(_like_curvature)).factors()[2]
        return cls(pattern, order.astype(np.int64))

    def __call__(self, curvature: Curvature) -> Cholesky:
        factor = self.factorise(curvature)
        if np.isnan(factor.log_pivots.sum()):
            raise LinAlgError
        return factor

    def factorise(self, curvature: Curvature, run: Runner = NOW) -> Cholesky:
        """The factor, with NaN among its log pivots if the curvature is not positive definite."""
        matrix = self._put_entries.times(curvature.entries, run)
        if len(self.squares.a):
            cells = run.zeros(len(self.squares.a))
            self.pattern.links.subtract_gram(curvature.links, cells, *self.squares.links, run)
            self._put_cells.add_to(matrix, cells, run)
        return Cholesky(self, matrix, self.triangle.factorise(matrix, run), run)

    def select(self, cotangent: np.ndarray, links: np.ndarray, run: Runner) -> Selected:
        """The ``N`` for which ``N : C / 2`` has this ``cotangent`` in the lower triangle."""
        if len(self.squares.a):
            cells = self._take_cells.times(cotangent, run)
            links = self.pattern.links.times_matrix(links, cells, *self.squares.links, run)
        return Selected(self._take_entries.times(cotangent, run), links)


@dataclass(frozen=True, eq=False)
class Cholesky:
    """``C = L L'``, with the ``values`` of ``L``."""

    ordered: Ordered
    values: np.ndarray
    log_pivots: np.ndarray
    run: Runner = NOW
    mcse = 0.0

    def solve(self, right: np.ndarray) -> np.ndarray:
        x = self.run.copy(right.T)
        self.ordered.triangle.forward(self.values, x, self.run)
        self.ordered.triangle.backward(self.values, x, self.run)
        return x.T

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        self.ordered.triangle.backward(self.values, x := np.array(noise.T, float, order="C"))
        return x.T

    def inverse(self, links: np.ndarray) -> Selected:
        return self.pull(self.run.zeros(len(self.values)), np.ones(len(self.log_pivots)), links)

    def draws_vjp(self, noise: np.ndarray, of_draws: np.ndarray, links: np.ndarray) -> Selected:
        """As `Dense.draws_vjp`."""
        triangle, steps = self.ordered.triangle, self.correlate(noise).T
        cotangent = sampled_products(
            steps, triangle.rows, self.pull_draws(of_draws).T, triangle.columns
        )
        return self.pull(cotangent, np.ones(len(self.log_pivots)), links)

    def pull_draws(self, of_draws: np.ndarray) -> np.ndarray:
        """The noise's cotangent in `correlate`."""
        self.ordered.triangle.forward(self.values, x := np.array(of_draws.T, float, order="C"))
        return x.T

    def pull(self, cotangent: np.ndarray, of_logs: np.ndarray, links: np.ndarray) -> Selected:
        """The ``N`` by which ``cotangent : L + of_logs . log diag L`` changes by ``N : dC / 2``.

        The ``cotangent`` is overwritten.
        """
        self.ordered.triangle.factorise_vjp(self.values, cotangent, of_logs, self.run)
        return self.ordered.select(cotangent, links, self.run)
