"""Exactness, order of convergence and error bounds of the classical rules."""

import math
import pickle

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special

from pgmm import quadrature as q

PLAIN = [q.left(3), q.right(3), q.midpoint(3), q.trapezoid(3), q.simpson(4), q.simpson38(6)]
PLAIN += [q.newton_cotes(4, 8), q.newton_cotes(5), q.newton_cotes(8), q.legendre(1), q.legendre(4)]
MOMENTS = [(rule, (0, 3), lambda k: 3 ** (k + 1) / (k + 1)) for rule in PLAIN] + [
    (q.jacobi(3, 1.5, -0.5), (0, 3), lambda k: 3 ** (k + 2) * special.beta(2.5, k + 0.5)),
    (q.jacobi(1, -0.5, -0.5), (0, 3), lambda k: 3**k * special.beta(0.5, k + 0.5)),
    (q.laguerre(4), (), math.factorial),
    (q.hermite(4), (), lambda k: 0 if k % 2 else math.prod(range(1, k, 2))),
]
quick = settings(derandomize=True, deadline=None, max_examples=20)


@pytest.mark.parametrize(("rule", "limits", "moment"), MOMENTS, ids=[repr(m[0]) for m in MOMENTS])
def test_rule_is_exact_to_its_degree_and_attains_its_bound_at_the_next(rule, limits, moment):
    *exact, missed = (
        rule.integrate(lambda x, k=k: x**k, *limits) - moment(k) for k in range(rule.degree + 2)
    )
    assert exact == pytest.approx(np.zeros(len(exact)), abs=1e-10)
    bound = rule.error_bound(math.factorial(rule.degree + 1), *limits)
    assert abs(missed) == pytest.approx(bound, rel=1e-8)


@pytest.mark.parametrize(
    ("make", "order", "divisor"),
    [
        (q.left, 1, 2),
        (q.right, 1, 2),
        (q.midpoint, 2, 24),
        (q.trapezoid, 2, 12),
        (q.simpson, 4, 180),
        (q.simpson38, 4, 80),
    ],
)
def test_order_of_convergence_and_textbook_bound(make, order, divisor):
    coarse, fine = (make(n).integrate(np.exp, 0, 1) - (math.e - 1) for n in (48, 96))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.01)
    assert make(6).error_bound(7, 1, 4) == pytest.approx(3 * 0.5**order * 7 / divisor)


@quick
@given(st.sampled_from(PLAIN), st.floats(-3, 3), st.floats(-3, 3), st.floats(0.1, 4))
def test_bound_holds_for_any_wave_and_limits(rule, a, b, speed):
    exact = (np.sin(speed * b) - np.sin(speed * a)) / speed
    error = abs(rule.integrate(lambda x: np.cos(speed * x), a, b) - exact)
    assert error <= rule.error_bound(speed ** (rule.degree + 1), a, b) + 1e-13


@pytest.mark.parametrize("degree", range(1, 15))
def test_newton_cotes_matches_the_tabulated_weights(degree):
    rule = q.newton_cotes(degree)
    assert rule.weights == pytest.approx(integrate.newton_cotes(degree, 1)[0] * 2 / degree)
    assert rule.signs * np.exp(rule.log_weights) == pytest.approx(rule.weights)
    assert (rule.signs < 0).any() == (degree == 8 or degree >= 10)


def test_newton_cotes_of_high_degree_is_still_exact():
    assert q.newton_cotes(24).integrate(lambda x: x**24) == pytest.approx(2 / 25, abs=1e-10)


def test_log_weights_hold_where_weights_underflow():
    rule = q.hermite(651)
    x = mpmath.mpf(rule.points[0]) / mpmath.sqrt(2)
    exact = mpmath.log(2**650 * mpmath.factorial(651) / (651 * mpmath.hermite(650, x)) ** 2)
    assert rule.weights[0] == 0
    assert rule.log_weights[0] == pytest.approx(float(exact), abs=1e-8)
    # E exp(t Z) = exp(t^2 / 2), and at t = 40 only nodes of underflowed weight matter.
    assert special.logsumexp(rule.log_weights + 40 * rule.points) == pytest.approx(800, abs=1e-9)
    rule = q.laguerre(300)
    found = special.logsumexp(rule.log_weights + 590 * np.log(rule.points))
    assert found == pytest.approx(math.lgamma(591), abs=1e-8)


def test_a_rule_is_a_value():
    rule = q.simpson(np.int64(8))
    assert repr(rule) == "simpson(8)"
    assert {rule, pickle.loads(pickle.dumps(rule))} == {q.simpson(8)}
    assert rule != q.simpson(6)
    assert all(rule.is_plain for rule in PLAIN)
    assert not any(rule.is_plain for rule in (q.hermite(3), q.laguerre(3), q.jacobi(3, 1, 0)))
    assert q.legendre(2).expect(lambda x: x**2) == pytest.approx(1 / 3)
    with pytest.raises(ValueError, match="read-only"):
        q.hermite(3).points[0] = 1


@pytest.mark.parametrize(
    ("f", "rule", "exact"),
    [
        (np.sqrt, None, 2 / 3),
        (lambda x: x > 1 / 3, None, 2 / 3),
        (lambda x: np.sin(64 * np.pi * x) ** 2, None, 0.5),
        (lambda x: 1e-3 / (1e-6 + (x - 0.3) ** 2), None, np.arctan(700) + np.arctan(300)),
        (lambda x: x**-0.5, q.legendre(5), 2),
    ],
)
def test_subdivision_meets_its_tolerance(f, rule, exact):
    found = q.adaptive(f, 0, 1, 1e-7, rule)
    assert abs(found.value - exact) <= found.error <= 1e-7


@quick
@given(st.floats(-1e3, 1e3), st.floats(-5, 5), st.integers(1, 9))
def test_adaptive_hermite_is_exact_for_any_gaussian(mean, log_sd, nodes):
    sd = 10**log_sd
    found = q.adaptive_hermite(lambda x: -900 - ((x - mean) / sd) ** 2 / 2, nodes)
    assert found.log_value == pytest.approx(np.log(sd * np.sqrt(2 * np.pi)) - 900, abs=1e-6)


def test_adaptive_hermite_goes_from_stirling_to_the_gamma_function():
    def log_f(u):
        return 50 * u - np.exp(u)

    stirling = 49.5 * np.log(50) - 50 + np.log(2 * np.pi) / 2
    assert q.adaptive_hermite(log_f, 1).log_value == pytest.approx(stirling, abs=1e-8)
    assert q.adaptive_hermite(log_f, 20).log_value == pytest.approx(math.lgamma(50), abs=1e-11)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: q.simpson(7), "even number of panels"),
        (lambda: q.simpson38(4), "multiple of 3"),
        (lambda: q.hermite(0), "nodes must be"),
        (lambda: q.legendre(2.5), "nodes must be"),
        (lambda: q.midpoint(-1), "panels must be"),
        (lambda: q.jacobi(3, 0, -1), "exponent q"),
        (lambda: q.hermite(3).integrate(np.cos, 0, 1), "Leave the limits out"),
        (lambda: q.simpson(2).integrate(np.cos, 0, np.inf), "finite limits"),
        (lambda: q.adaptive(np.cos, 0, 1, rule=q.hermite(3)), "weight function"),
        (lambda: q.adaptive(lambda x: np.nan, 0, 1), "not finite"),
        (lambda: q.adaptive_hermite(lambda x: x, 5), "no smooth, curved maximum"),
        (lambda: q.adaptive_hermite(lambda x: -(x**4), 5), "no smooth, curved maximum"),
        (lambda: q.adaptive_hermite(lambda x: -abs(x), 5), "no smooth, curved maximum"),
        (lambda: q.adaptive_hermite(np.log, 5), "Pass a start"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
