"""Seeded data sets on which a mixed model's likelihood may have several peaks, and an oracle.

The oracle writes the likelihood out with dense matrices or a grid, and climbs it with SciPy from
many starts. It shares no code with pgmm.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
from scipy import linalg, optimize, special

import pgmm


@dataclass
class Case:
    """``terms`` holds, for each random term, its covariates (row, d) and each row's level."""

    model: pm.Model
    family: str
    y: np.ndarray
    design: np.ndarray
    terms: list
    trials: np.ndarray | None = None


def _root(rng, size):
    """A covariance factor of any rank."""
    rank = rng.integers(0, size + 1)
    return rng.normal(size=(size, rank)) * rng.choice([0.2, 0.6, 1.5])


def _effects(rng, covariates, level):
    root = _root(rng, covariates.shape[1])
    u = rng.normal(size=(level.max() + 1, root.shape[1])) @ root.T
    return (covariates * u[level]).sum(axis=1)


def _levels(rng, counts=(5, 8, 14, 25), most=9):
    return np.repeat(np.arange(m := rng.choice(counts)), rng.integers(3, most, m))


def _gaussian(rng, formula, columns, design, terms, extra=0):
    y = extra + sum(_effects(rng, *term) for term in terms) + rng.normal(size=len(design))
    model = pgmm.models.glmm(formula, pd.DataFrame(columns | {"y": y}), "gaussian")
    return Case(model, "gaussian", y, design, terms)


def _with_ones(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def slopes(rng):
    g = _levels(rng)
    x = rng.normal(size=len(g)) + rng.choice([0, 1, 30])
    z = _with_ones(x - x.mean())
    return _gaussian(rng, "y ~ x + (x | g)", {"x": x, "g": g}, z, [(z, g)])


def one_steep_subject(rng):
    """Its slope is far from the others', over a short range."""
    g = _levels(rng, (10, 20))
    x = rng.uniform(0, 10, len(g))
    x[g == 0] = rng.uniform(0, rng.choice([1, 3]), (g == 0).sum())
    z = _with_ones(x)
    steep = (g == 0) * rng.choice([4, 10, 25]) * (x - x[g == 0].mean() * rng.choice([0, 1]))
    return _gaussian(rng, "y ~ x + (x | g)", {"x": x, "g": g}, z, [(z * [1, 0.1], g)], steep)


def short_ranges(rng):
    """Three small clusters see a short range of x, and each pulls the covariance its own way."""
    sizes = np.r_[2, 2, 3, 25, 25, rng.integers(4, 9, rng.choice([1, 7]))]
    g = np.repeat(np.arange(len(sizes)), sizes)
    x, extra = rng.uniform(0, 10, len(g)), np.zeros(len(g))
    for rows in (g == k for k in range(3)):
        x[rows] = rng.uniform(0, 9) + rng.uniform(0, rng.choice([0.3, 1, 3]), rows.sum())
        extra[rows] = rng.normal(0, 3) + rng.normal(0, 3) * (x[rows] - x[rows].mean())
    z = _with_ones(x - 5)
    return _gaussian(rng, "y ~ x + (x | g)", {"x": x, "g": g}, z, [(z * [0.2, 0.06], g)], extra)


def factor_slopes(rng):
    size, m = rng.choice([3, 4]), rng.choice([6, 12])
    g, f = np.divmod(np.arange(m * size * 2) // 2, size)
    z = np.eye(size)[f]
    formula = rng.choice(["y ~ f + (f | g)", "y ~ f + (0 + f | g)"])
    return _gaussian(rng, str(formula), {"f": f.astype(str), "g": g}, z, [(z, g)])


def nested(rng):
    outer = _levels(rng, (3, 5, 8), 12)
    inner = np.unique(outer * 4 + rng.integers(0, 3, len(outer)), return_inverse=True)[1]
    one = np.ones((len(outer), 1))
    columns = {"a": outer, "b": inner}
    return _gaussian(rng, "y ~ 1 + (1 | a / b)", columns, one, [(one, outer), (one, inner)])


def crossed(rng):
    a, b = np.divmod(np.flatnonzero(rng.random(60) < 0.85), 6)
    z = _with_ones(x := rng.normal(size=len(a)))
    terms = [(z, a), (z[:, : rng.choice([1, 2])], b)]
    formula = f"y ~ x + (x | a) + ({'x' if terms[1][0].shape[1] == 2 else '1'} | b)"
    return _gaussian(rng, formula, {"x": x, "a": a, "b": b}, z, terms)


def _unequal_levels(rng):
    """A few large clusters that agree, and some tiny ones that do not."""
    large, small = rng.integers(2, 4), rng.integers(2, 7)
    sizes = np.r_[rng.integers(25, 60, large), rng.integers(1, 4, small)]
    u = np.r_[rng.normal(0, rng.choice([0, 0.15]), large), rng.normal(0, 1.8, small)]
    return sizes, u


def unequal(rng):
    sizes, u = _unequal_levels(rng)
    g = np.repeat(np.arange(len(sizes)), sizes)
    y, one = u[g] + rng.normal(size=len(g)), np.ones((len(g), 1))
    model = pgmm.models.glmm("y ~ 1 + (1 | g)", {"y": y, "g": g}, "gaussian")
    return Case(model, "gaussian", y, one, [(one, g)])


def unequal_binomial(rng):
    sizes, u = _unequal_levels(rng)
    n, g = 6 * sizes, np.arange(len(sizes))
    y, one = rng.binomial(n, special.expit(0.6 * u - 0.5)), np.ones((len(g), 1))
    model = pgmm.models.glmm("cbind(y, n - y) ~ 1 + (1 | g)", {"y": y, "n": n, "g": g}, "binomial")
    return Case(model, "binomial", y, one, [(one, g)], n)


def binomial_slopes(rng):
    g = _levels(rng, (6, 12), 6)
    z, n = _with_ones(x := rng.normal(size=len(g))), np.full(len(g), 4)
    y = rng.binomial(n, special.expit(0.6 * _effects(rng, z, g)))
    data = {"y": y, "n": n, "x": x, "g": g}
    model = pgmm.models.glmm("cbind(y, n - y) ~ x + (x | g)", data, "binomial")
    return Case(model, "binomial", y, z, [(z, g)], n)


def by_hand(rng):
    """The slopes of another case, with vague priors, spelled in one of two ways."""
    case = (slopes, one_steep_subject)[rng.integers(2)](rng)
    (_, g), origin = case.terms[0], rng.choice([0, 2000])
    x, m = case.design[:, 1] + origin, g.max() + 1
    with pm.Model() as case.model:
        if rng.integers(2):
            root, *_ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.HalfNormal.dist(100))
            u = root @ pm.Normal("z", shape=(2, m))
            first, second = u[0], u[1]
        else:
            z, rho = pm.Normal("z", shape=(2, m)), pm.Uniform("rho", -1, 1)
            first = z[0] / pm.math.sqrt(pm.Gamma("tau", 1, 1))
            second = pm.HalfCauchy("sd", 5) * (rho * z[0] + pm.math.sqrt(1 - rho**2) * z[1])
        mean = pm.Flat("a") + first[g] + (pm.Flat("b") + second[g]) * x
        pm.Normal("y", mean, pm.HalfNormal("sigma", 10), observed=case.y)
    return case


KINDS = (
    slopes, one_steep_subject, factor_slopes, nested, crossed,
    unequal, unequal_binomial, binomial_slopes, by_hand,
)  # fmt: skip


def make(seed):
    return KINDS[seed % len(KINDS)](np.random.default_rng(seed))


def _normal_likelihood(case, restricted):
    """With the coefficients and the residual sd profiled out, and its gradient."""
    n, terms = len(case.y), [(np.linalg.qr(z)[0] * len(z) ** 0.5, g) for z, g in case.terms]
    same = [g[:, None] == g for _, g in terms]

    def value(roots):
        parts = ((z @ r) @ (z @ r).T * s for (z, _), r, s in zip(terms, roots, same, strict=True))
        factor = linalg.cho_factor(np.eye(n) + sum(parts), check_finite=False)
        inverse = linalg.cho_solve(factor, np.eye(n), check_finite=False)
        weighted = inverse @ case.design
        residual = case.y - case.design @ np.linalg.solve(
            case.design.T @ weighted, case.y @ weighted
        )
        pulled = inverse @ residual
        freedom = n - case.design.shape[1] if restricted else n
        variance = residual @ pulled / freedom
        total = -freedom / 2 * (np.log(2 * np.pi * variance) + 1)
        total -= np.log(factor[0].diagonal()).sum()
        if restricted:
            total -= np.linalg.slogdet(information := case.design.T @ weighted)[1] / 2
            inverse = inverse - weighted @ np.linalg.solve(information, weighted.T)
        rates = np.outer(pulled, pulled) / variance - inverse
        pairs = zip(terms, roots, same, strict=True)
        return total, [z.T @ (rates * s) @ z @ r for (z, _), r, s in pairs]

    return value


def _binomial_likelihood(case):
    """By the trapezoid rule, and its gradient. The last root holds the coefficients."""
    ((z, g),), y, n = case.terms, case.y[:, None], case.trials[:, None]
    d = z.shape[1]
    axis = np.linspace(-6, 6, 1201 if d == 1 else 41)
    nodes = np.stack(np.meshgrid(*[axis] * d), -1).reshape(-1, d)
    log_weights = -(nodes**2).sum(axis=1) / 2
    log_weights -= special.logsumexp(log_weights)
    constant = (special.gammaln(n + 1) - special.gammaln(y + 1) - special.gammaln(n - y + 1)).sum()
    members = 1.0 * (np.arange(g.max() + 1)[:, None] == g)

    def value(roots):
        root, beta = roots
        eta = case.design @ beta + z @ root @ nodes.T
        terms = members @ (y * eta - n * np.logaddexp(0, eta)) + log_weights
        totals = special.logsumexp(terms, axis=1, keepdims=True)
        rates = (y - n * special.expit(eta)) * np.exp(terms - totals)[g]
        return constant + totals.sum(), [
            z.T @ rates @ nodes,
            case.design.T @ rates.sum(axis=1)[:, None],
        ]

    return value


def highest(case, rng, starts=12, restricted=False):
    """The highest log likelihood that SciPy finds, over square roots of any size and direction."""
    shapes = [(z.shape[1],) * 2 for z, _ in case.terms]
    if case.family == "gaussian":
        likelihood, sizes = _normal_likelihood(case, restricted), (0.02, 0.3, 2, 10)
    else:
        likelihood, sizes = _binomial_likelihood(case), (0.02, 0.3, 1)
        shapes.append((case.design.shape[1], 1))
    ends = np.cumsum([np.prod(shape) for shape in shapes])[:-1]

    def loss(x):
        parts = zip(np.split(x, ends), shapes, strict=True)
        try:
            value, slopes = likelihood([part.reshape(shape) for part, shape in parts])
        except linalg.LinAlgError:
            return 1e10, 0 * x
        return -value, -np.concatenate(slopes, axis=None)

    def start(i):
        # Every other start is close to rank one.
        roots = [
            rng.normal(size=s) * rng.choice(sizes) * np.r_[1, [0.03 ** (i % 2)] * (s[1] - 1)]
            for s in shapes
        ]
        return np.concatenate(roots, axis=None)

    options = {"ftol": 1e-11, "gtol": 1e-6}
    climbs = (
        optimize.minimize(loss, start(i), jac=True, method="L-BFGS-B", options=options)
        for i in range(starts)
    )
    return -min(found.fun for found in climbs)
