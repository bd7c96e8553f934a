"""Prove that each cluster's log density is concave in its effects, and so has one mode."""

from __future__ import annotations

import numpy as np

from pgmm.algebra.calculus import Evaluator, derivative, is_affine, is_smooth
from pgmm.algebra.expression import Expr, factors, product, summands, symbol
from pgmm.structure.structure import Structure
from pgmm.structure.terms.term import Term

_BENDS = {"exp": 1, "softplus": 1, "abs": 1, "log_ndtr": -1, "log_cloglog": -1}


def is_quadratic(structure: Structure) -> bool:
    """Whether the log density is quadratic in the effects, so that Laplace's method is exact."""

    return all(
        is_smooth(term.density)
        and all(
            is_affine(derivative(term.density, symbol("effect", j)), "effect")
            for j in range(len(term.effects))
        )
        for term in structure.terms
    )


def is_concave(structure: Structure, theta: np.ndarray) -> bool:
    """False means only that no proof was found."""
    inputs = structure.inputs(theta)

    def bends(x: Expr, sign: float, term: Term) -> bool:
        """Whether ``sign * x`` is convex."""
        if is_affine(x, "effect"):
            return True
        if x.op == "sum":
            return all(bends(t, sign * np.sign(c), term) for t, c in summands(x))
        if x.op == "switch":
            return "effect" not in x.args[0].kinds and all(bends(a, sign, term) for a in x.args[1:])
        if x.op == "logaddexp":  # which is convex, and rises with both arguments
            return sign > 0 and all(bends(a, sign, term) for a in x.args)
        if x.op != "product":
            return _BENDS.get(x.op) == sign and is_affine(x.args[0], "effect")
        (base, power), *others = [(b, p) for b, p in factors(x) if "effect" in b.kinds]
        weight = product((b, p) for b, p in factors(x) if "effect" not in b.kinds)
        if weight.low < 0:
            (values,) = Evaluator([weight])(term.lookup(inputs, structure.effects_start))
            if values.min() < 0 < values.max():
                return False
            sign = -sign if values.min() < 0 else sign
        if others:
            return False
        if power == 1 or base.op == "exp":
            return bends(base, sign, term)
        return power == 2 and sign > 0 and is_affine(base, "effect")

    return all(bends(term.density, -1, term) for term in structure.terms)
