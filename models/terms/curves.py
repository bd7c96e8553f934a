"""The functions of a smooth, split into polynomials and the functions that are penalised.

Each margin's basis is rotated to make its penalty diagonal. The penalties of a tensor product are
then diagonal too, and the functions that none of them touches are the products of polynomials.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np

from ..formula.syntax import TermCall
from .margins import Margin, distinct_points
from .splines import Basis
from .thin_plate import monomials, polynomial

_CELLS_AT_ONCE = 2**16  # of a basis, so that they stay in the cache

type Columns = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class _Side:
    """A margin's polynomials, and its basis with the penalty of each function."""

    positions: list[int]
    centre: np.ndarray
    terms: list[tuple[int, ...]]
    term_means: np.ndarray
    basis: Basis
    penalties: np.ndarray

    def polynomials(self, points: np.ndarray) -> np.ndarray:
        return polynomial(points[:, self.positions] - self.centre, self.terms) - self.term_means


@dataclass(frozen=True)
class Curves:
    """The columns of a smooth: first the polynomials, which have ``names``, then the others.

    ``penalties`` is (margin, penalised function), and each function's precision is the sum over
    the margins of ``penalties / sd^2``. With an sd of 1, their sum has a variance of about 1.
    """

    sides: list[_Side]
    names: list[str]
    penalties: np.ndarray
    transform: np.ndarray  # from a constant and the products of the margins to the columns

    def __call__(self, points: np.ndarray) -> Columns:
        """The polynomials and the penalised functions at these points, (row, variable)."""
        chunks = _chunks(len(points), len(self.transform))
        return self.transformed(
            ((x, _products(self.sides, points[x])) for x in chunks), len(points)
        )

    def transformed(self, products: Iterable[tuple[slice, np.ndarray]], size: int) -> Columns:
        """The same, from the margins' products in each chunk of the rows."""
        count = len(self.names)
        free, others = (np.empty((size, n)) for n in (count, self.penalties.shape[1]))
        for rows, each in products:
            np.matmul(each, self.transform[:, :count], out=free[rows])
            np.matmul(each, self.transform[:, count:], out=others[rows])
        return free, others


def learn_curves(
    call: TermCall,
    margins: list[Margin],
    points: np.ndarray,
    frequencies: np.ndarray | None,
    sums_to_zero: bool,
) -> tuple[Curves, Columns]:
    """The functions, and their values at the fitted ``points``.

    The penalised functions are made orthogonal to the polynomials over those points. That changes
    no penalty, and leaves the polynomials' coefficients as the smooth's trend.
    """
    shares = np.ones(len(points)) if frequencies is None else frequencies
    shares = shares / shares.sum()
    sides = [_side(call, margin, points, shares) for margin in margins]
    labels = [[_name(call, side, term) for term in side.terms] for side in sides]
    names = [":".join(filter(None, each)) or "Intercept" for each in product(*labels)]
    penalties = np.array(list(product(*(side.penalties for side in sides)))).T
    first = 1 + len(names)  # the first column that is no polynomial
    wiggly = np.flatnonzero(penalties.any(axis=0))
    products = [
        (x, _products(sides, points[x])) for x in _chunks(len(points), first + penalties.shape[1])
    ]
    cross = reduce(np.add, (each.T * shares[rows] @ each for rows, each in products))
    transform = np.eye(len(cross))
    free = list(range(1, first))
    if sums_to_zero and call.function != "ti":
        transform[0] -= cross[0]
        names, free = names[1:], free[1:]
    line, rest = transform[:, free], transform[:, first + wiggly]
    lengths = np.sqrt((line * (cross @ line)).sum(axis=0)).clip(1e-300)
    unit = line / lengths
    rest = rest - unit @ np.linalg.pinv(unit.T @ cross @ unit) @ (unit.T @ cross @ rest)
    penalties, scales = _standardised(penalties[:, wiggly], (rest * (cross @ rest)).sum(axis=0))
    curves = Curves(sides, names, penalties, np.hstack([line, rest * scales]))
    return curves, curves.transformed(products, len(points))


def _standardised(penalties: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Penalties that sum to 1 for each function, and the scales of the functions that allow it.

    ``squares`` are the functions' mean squares over the rows.
    """
    least = np.where(penalties > 0, penalties, np.inf).min(axis=1, keepdims=True)
    penalties = penalties / least
    total = penalties.sum(axis=0)
    return penalties / total, 1 / np.sqrt(total * (squares / total).sum())


def _side(call: TermCall, margin: Margin, points: np.ndarray, shares: np.ndarray) -> _Side:
    own = points[:, margin.positions]
    distinct = distinct_points(call, margin, points)
    basis, terms = margin.basis(distinct), monomials(own.shape[1], margin.order)
    centre, means = shares @ own, np.zeros(len(terms))
    if len(call.variables) > own.shape[1] and margin.bs in ("tp", "ps"):
        # The other margins penalise each coefficient alike, so make those values of the function.
        even = np.linspace(distinct[0], distinct[-1], basis.size)
        basis = basis.times(np.linalg.inv(basis.values(even)))
    if call.function == "ti":  # each margin sums to zero, which leaves out the main effects
        sums = sum(shares[rows] @ basis.values(own[rows]) for rows in _chunks(len(own), basis.size))
        basis = basis.times(np.linalg.qr(np.c_[sums], mode="complete")[0][:, 1:])
        terms = terms[1:]
        means = shares @ polynomial(own - centre, terms)
    _, values, rotation = np.linalg.svd(basis.root)
    penalties = np.append(values[: basis.size - len(terms)] ** 2, np.zeros(len(terms)))
    return _Side(margin.positions, centre, terms, means, basis.times(rotation.T), penalties)


def _name(call: TermCall, side: _Side, term: tuple[int, ...]) -> str:
    powers = {call.variables[side.positions[i]].label: term.count(i) for i in term}
    return ":".join(name if power == 1 else f"{name}^{power}" for name, power in powers.items())


def _products(sides: list[_Side], points: np.ndarray) -> np.ndarray:
    """A constant, the products of the margins' polynomials, and those of their bases."""
    free = reduce(_row_products, (side.polynomials(points) for side in sides))
    bases = reduce(_row_products, (side.basis.values(points[:, side.positions]) for side in sides))
    return np.hstack([np.ones((len(points), 1)), free, bases])


def _row_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), left.shape[1] * right.shape[1])


def _chunks(rows: int, columns: int) -> Iterator[slice]:
    step = max(_CELLS_AT_ONCE // columns, 2048)
    return (slice(start, start + step) for start in range(0, rows, step))
