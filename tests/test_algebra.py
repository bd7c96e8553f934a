"""Derivatives that have no closed form."""

import mpmath
import pytensor.scalar as ps
import pytest

from pgmm.algebra.calculus import Evaluator, derivative
from pgmm.algebra.expression import symbol
from pgmm.algebra.translate import foreign


@pytest.mark.parametrize(
    "orders", [(1, 0, 0), (1, 1, 0), (2, 1, 0), (2, 2, 0), (0, 4, 0), (3, 0, 1)]
)
@pytest.mark.parametrize("point", [(6.0, 3.0, 0.8), (0.05, 0.4, 0.3), (150.0, 60.0, 0.75)])
def test_the_beta_distribution_function_in_its_shapes(orders, point):
    arguments = [symbol("effect", i) for i in range(3)]
    found = foreign(ps.betainc, arguments)
    for argument, order in zip(arguments, orders, strict=True):
        for _ in range(order):
            found = derivative(found, argument)
    with mpmath.workdps(30):
        exact = mpmath.diff(lambda a, b, x: mpmath.betainc(a, b, 0, x, True), point, orders)
    (value,) = Evaluator([found])(lambda leaf: point[leaf.index])
    assert value == pytest.approx(float(exact), rel=[1e-7, 1e-4, 1e-3, 1e-2][sum(orders) - 1])
