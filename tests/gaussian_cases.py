"""Linear Gaussian models, each with its mean and covariance written out as dense matrices."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
from pgmm.models import glmm


@dataclass
class Case:
    model: pm.Model
    y: np.ndarray
    moments: object  # the mean and the covariance of y, from the parameters' natural values


def frame(rows, seed=0, **levels):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({name: rng.normal(size=rows) for name in ("x", "z", "y")})
    for name, count in levels.items():
        data[name] = rng.permutation(
            np.r_[np.arange(count), rng.integers(count, size=rows - count)]
        )
        data["y"] += rng.normal(size=count)[data[name]]
    return data


def same(group):
    group = np.asarray(group)
    return group[:, None] == group


def columns(data, names):
    return np.column_stack([data.assign(one=1.0)[name] for name in names])


def from_formula(text, data, **terms):
    """``terms`` gives each group's covariates. The mean is linear in x."""

    def moments(at):
        covariance = at["sigma"] ** 2 * np.eye(len(data))
        for group, names in terms.items():
            z = columns(data, names) * at[f"sd_{group}"]
            covariance += same(data[group]) * (
                z @ at.get(f"corr_{group}", np.eye(len(names))) @ z.T
            )
        return columns(data, ["one", "x"]) @ at["beta"], covariance

    return Case(glmm(text, data, "gaussian"), data["y"].to_numpy(), moments)


def intercept():
    return from_formula("y ~ x + (1 | g)", frame(40, g=9), g=["one"])


def slopes_in_small_clusters():
    return from_formula("y ~ x + (x + z | g)", frame(50, g=16), g=["one", "x", "z"])


def uncorrelated_slopes():
    return from_formula("y ~ x + (x || g)", frame(50, g=8), g=["one", "x"])


def nested():
    data = frame(240, g=100)
    data["h"] = data["g"] % 37
    return from_formula("y ~ x + (1 | g) + (1 | h)", data, g=["one"], h=["one"])


def three_levels_with_slopes():
    data = frame(200, g=48)
    data["h"], data["k"] = data["g"] % 20, data["g"] % 20 % 7
    terms = {"g": ["one", "z"], "h": ["one", "x"], "k": ["one"]}
    return from_formula("y ~ x + (z | g) + (x | h) + (1 | k)", data, **terms)


def crossed():
    data = frame(60, g=12, h=5, k=3)
    return from_formula(
        "y ~ x + (1 | g) + (1 | h) + (1 | k)", data, g=["one"], h=["one"], k=["one"]
    )


def sparsely_crossed():
    data = frame(400, g=170, h=120)
    return from_formula("y ~ x + (1 | g) + (1 | h)", data, g=["one"], h=["one"])


def crossed_slopes():
    terms = {"g": ["one", "x", "z"], "h": ["one", "x"]}
    return from_formula("y ~ x + (x + z | g) + (x | h)", frame(90, g=9, h=6), **terms)


def sds_by_group():
    data = frame(70, g=10, h=4, k=3)
    g, h, k, x, y = (data[name].to_numpy() for name in "ghkxy")
    weights = 1 + np.arange(70) % 4
    with pm.Model() as model:
        u = pm.Normal("u", pm.Normal("a"), pm.HalfNormal("s"), shape=10)
        v = pm.Normal("v", 0, pm.HalfNormal("t"), shape=4)
        sd = pm.HalfNormal("sigma", shape=3)[k] / np.sqrt(weights)
        pm.Normal("y", u[g] - v[h] + pm.Normal("b") * x + 2 * x**2, sd, observed=y)

    def moments(at):
        shared = at["s"] ** 2 * same(g) + at["t"] ** 2 * same(h)
        return at["a"] + at["b"] * x + 2 * x**2, shared + np.diag(at["sigma"][k] ** 2 / weights)

    return Case(model, y, moments)


def sds_by_row():
    data = frame(50, g=11)
    g, x, z, y = (data[name].to_numpy() for name in "gxzy")
    with pm.Model() as model:
        u = pm.Normal("u", 0, 1, shape=11) * pm.HalfNormal("s")
        sd = pm.math.exp(pm.Normal("c") + pm.Normal("d") * z)
        pm.Normal("y", pm.Normal("a") + u[g] + pm.Normal("b") * x, sd, observed=y)

    def moments(at):
        own = np.diag(np.exp(2 * (at["c"] + at["d"] * z)))
        return at["a"] + at["b"] * x, at["s"] ** 2 * same(g) + own

    return Case(model, y, moments)


def known_errors():
    data = frame(30, g=30)
    y, errors = data["y"].to_numpy(), 0.2 + data["x"].to_numpy() ** 2
    with pm.Model() as model:
        pm.Normal(
            "y", pm.Normal("u", pm.Normal("a"), pm.HalfNormal("s"), shape=30), errors, observed=y
        )
    return Case(model, y, lambda at: (np.full(30, at["a"]), np.diag(at["s"] ** 2 + errors**2)))


def frequencies():
    data = frame(30, g=6, h=4)
    g, h, x, y = (data[name].to_numpy() for name in "ghxy")
    counts = np.arange(30) % 3
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("s"), shape=6)
        v = pm.Normal("v", 0, pm.HalfNormal("t"), shape=4)
        rows = pm.Normal.dist(pm.Normal("b") * x + u[g] + v[h], tau=pm.HalfNormal("tau"))
        pm.Potential("y", counts * pm.logp(rows, y))
    g, h, x, y = (np.repeat(each, counts) for each in (g, h, x, y))

    def moments(at):
        shared = at["s"] ** 2 * same(g) + at["t"] ** 2 * same(h)
        return at["b"] * x, shared + np.eye(len(y)) / at["tau"]

    return Case(model, y, moments)


def sd_by_arm():
    data = frame(50, g=12)
    g, y, arm = data["g"].to_numpy(), data["y"].to_numpy(), np.arange(12) % 2
    with pm.Model() as model:
        u = pm.Normal("u", pm.Normal("a"), pm.HalfNormal("s", shape=2)[arm], shape=12)
        pm.Normal("y", u[g], pm.HalfNormal("sigma"), observed=y)

    def moments(at):
        shared = at["s"][arm][g] ** 2 * same(g)
        return np.full(50, at["a"]), shared + at["sigma"] ** 2 * np.eye(50)

    return Case(model, y, moments)


def several_responses():
    """One effect loads on two responses, a third has none, and one level has no rows."""
    data = frame(24, g=6)
    g, x, z, y = (data[name].to_numpy() for name in "gxzy")
    with pm.Model() as model:
        u, a = pm.Normal("u", 0, pm.HalfNormal("s"), shape=7), pm.Normal("a")
        sigma = pm.HalfNormal("sigma")
        pm.Normal("y", a + u[g], sigma, observed=y)
        pm.Normal("x", pm.Normal("load") * u[g], pm.HalfNormal("tau"), observed=x)
        pm.Normal("z", 2 * a, sigma, observed=z)

    def moments(at):
        load = at["s"] * np.repeat([1, at["load"], 0], 24)
        sds = np.repeat([at["sigma"], at["tau"], at["sigma"]], 24)
        shared = same(np.tile(g, 3)) * np.outer(load, load)
        return at["a"] * np.repeat([1, 0, 2], 24), shared + np.diag(sds**2)

    return Case(model, np.r_[y, x, z], moments)


def two_memberships():
    data = frame(50, g=8, h=8)
    g, h, y = (data[name].to_numpy() for name in "ghy")
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("s"), shape=8)
        pm.Normal("y", pm.Normal("a") + u[g] - 0.5 * u[h], pm.HalfNormal("sigma"), observed=y)
    z = np.eye(8)[g] - 0.5 * np.eye(8)[h]

    def moments(at):
        return np.full(50, at["a"]), at["s"] ** 2 * z @ z.T + at["sigma"] ** 2 * np.eye(50)

    return Case(model, y, moments)


def shared_variance():
    data = frame(40, g=8)
    g, y = data["g"].to_numpy(), data["y"].to_numpy()
    with pm.Model() as model:
        total, share = pm.HalfNormal("total"), pm.Beta("share", 2, 2)
        u = pm.Normal("u", pm.Normal("a"), total * pm.math.sqrt(share), shape=8)
        pm.Normal("y", u[g], total * pm.math.sqrt(1 - share), observed=y)

    def moments(at):
        shares = at["share"] * same(g) + (1 - at["share"]) * np.eye(40)
        return np.full(40, at["a"]), at["total"] ** 2 * shares

    return Case(model, y, moments)


def no_residual():
    """Repeated measures with some times missing."""
    rng = np.random.default_rng(0)
    g, time = np.divmod(np.sort(rng.choice(48, 40, replace=False)), 4)
    y = rng.normal(size=40)
    with pm.Model() as model:
        chol, *_ = pm.LKJCholeskyCov("chol", n=4, eta=1, sd_dist=pm.HalfNormal.dist())
        u = pm.MvNormal("u", np.zeros(4), chol=chol, shape=(12, 4))
        pm.Normal("y", pm.Normal("a") + u[g, time], 1e-7, observed=y)

    def moments(at):
        covariance = at["chol_corr"] * np.outer(at["chol_stds"], at["chol_stds"])
        return np.full(40, at["a"]), same(g) * covariance[np.ix_(time, time)]

    return Case(model, y, moments)


CASES = [
    intercept,
    slopes_in_small_clusters,
    uncorrelated_slopes,
    nested,
    three_levels_with_slopes,
    crossed,
    sparsely_crossed,
    crossed_slopes,
    sds_by_group,
    sds_by_row,
    known_errors,
    frequencies,
    sd_by_arm,
    several_responses,
    two_memberships,
    shared_variance,
    no_residual,
]
