"""Compute the numbers of reference.json and hard/cases.json again, with no code of pgmm's.

    python tests/references/exact_fits.py [TEXT THAT A CASE'S NAME HOLDS]

At each stored fit it finds the log likelihood, the Newton step that is left, and the standard
errors. It prints how far they are from the stored ones, and fails if one is too far.
"""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations_with_replacement, product
from pathlib import Path

import numpy as np
import pandas as pd
from formulaic import model_matrix
from scipy import sparse, special, stats

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
TOLERANCES = {"loglik": 1e-6, "step / se": 1e-3, "se ratio": 1e-3, "nodes": 1e-6, "moments": 1e-6}
LOG_PROBABILITIES = {  # of a success and of a failure
    "logit": lambda eta: (special.log_expit(eta), special.log_expit(-eta)),
    "probit": lambda eta: (special.log_ndtr(eta), special.log_ndtr(-eta)),
    "cloglog": lambda eta: (np.log(-np.expm1(-np.exp(eta))), -np.exp(eta)),
}


def log_density(family, link, y, trials, own, eta):
    """Of each row, which is the last axis of ``eta``. ``own`` has the family's parameters."""
    if family in ("bernoulli", "binomial"):
        success, failure = LOG_PROBABILITIES[link](np.clip(eta, -600, 600))
        ways = -np.log1p(trials) - special.betaln(y + 1, trials - y + 1)
        return ways + y * success + (trials - y) * failure
    if family == "gaussian":
        return stats.norm.logpdf(y, eta, own[0])
    if family == "ordinal":
        cuts = np.array([-np.inf, *own, np.inf])
        upper, lower = cuts[y] - eta, cuts[y - 1] - eta
        gap = np.log(-np.expm1(cuts[y - 1] - cuts[y]))
        return special.log_expit(upper) + special.log_expit(-lower) + gap
    eta = np.clip(eta, -600, 600)
    if family == "poisson":
        return y * eta - np.exp(eta) - special.gammaln(y + 1)
    (shape,) = own
    if family == "gamma":
        return (
            shape * (np.log(shape * y) - eta - y / np.exp(eta)) - np.log(y) - special.gammaln(shape)
        )
    ways = -np.log(shape + y) - special.betaln(shape, y + 1)
    odds = eta - np.log(shape)
    return ways + y * special.log_expit(odds) + shape * special.log_expit(-odds)


@dataclass
class Model:
    """At given parameters: ``rows(fixed + loadings @ z)``, with standard normal ``z``."""

    rows: Callable
    fixed: np.ndarray
    groups: list  # for each grouping, each row's level
    roots: list  # and the Cholesky factor of its covariance
    covariates: list  # and each row's covariates of the effects

    def mode(self):
        """The joint mode of ``z``, the log density there, and minus its Hessian."""
        parts = []
        for level, root, covariates in zip(self.groups, self.roots, self.covariates, strict=True):
            row, column = np.indices(covariates.shape).reshape(2, -1)
            places = row, level[row] * len(root) + column
            parts.append(sparse.csr_array(((covariates @ root).ravel(), places)))
        loadings = sparse.hstack(parts, format="csr")

        def height(z):
            return self.rows(self.fixed + loadings @ z).sum() - z @ z / 2

        z, h = np.zeros(loadings.shape[1]), 0.03
        for _ in range(200):
            values = self.rows(self.fixed + loadings @ z + h * np.arange(-3, 4)[:, None])
            slope = np.array([-1, 9, -45, 0, 45, -9, 1]) @ values / (60 * h)
            bend = np.array([2, -27, 270, -490, 270, -27, 2]) @ values / (180 * h**2)
            curvature = np.eye(len(z)) - (loadings.T * bend @ loadings).toarray()
            step = np.linalg.solve(curvature, loadings.T @ slope - z)
            if np.abs(step).max() < 1e-10:
                return z, height(z), curvature
            while height(z + step) < height(z) - 1e-3:
                step /= 2
            z = z + step
        raise RuntimeError("The mode was not found.")

    def laplace(self):
        _, height, curvature = self.mode()
        return height - np.linalg.slogdet(curvature)[1] / 2

    def terms(self, points, log_weights):
        """A product rule at each cluster's mode: the log of each term, and the effects there."""
        (level,), (root,), (covariates,) = self.groups, self.roots, self.covariates
        size, count = len(root), level.max() + 1
        mode, _, curvature = self.mode()
        blocks = np.einsum("iaib->iab", curvature.reshape(count, size, count, size))
        scale = np.linalg.cholesky(root @ np.linalg.inv(blocks) @ root.T)
        grid = np.array([*product(points, repeat=size)])
        u = mode.reshape(count, size) @ root.T + np.einsum("iab,kb->kia", scale, grid)
        rows = self.rows(self.fixed + (u[:, level] * covariates).sum(axis=-1))
        terms = rows @ sparse.csr_array(np.eye(count)[level]) + np.linalg.slogdet(scale)[1]
        terms += stats.multivariate_normal(cov=root @ root.T).logpdf(u).reshape(terms.shape)
        return terms + np.sum([*product(log_weights, repeat=size)], axis=1)[:, None], u

    def hermite(self, nodes):
        points, weights = special.roots_hermitenorm(nodes)
        terms, _ = self.terms(points, np.log(weights) + points**2 / 2)
        return special.logsumexp(terms, axis=0).sum()

    def exact_terms(self):
        """By the trapezoid rule. One effect gets points that spread out, for long tails."""
        if len(self.groups) == 2:
            return self.nested_terms()
        if len(self.roots[0]) == 2:
            return self.terms(0.6 * np.arange(-14, 15), np.full(29, np.log(0.6)))
        t = 0.025 * np.arange(-170, 171)
        return self.terms(np.sinh(t), np.log(0.025 * np.cosh(t)))

    def nested_terms(self):
        """On one fixed grid, for the outer effect and for its sum with the inner one."""
        (outer, inner), grid = self.groups, 0.025 * np.arange(-320, 321)[:, None]
        outer_sd, inner_sd = (root.item() for root in self.roots)
        each = self.rows(self.fixed + grid) @ np.eye(inner.max() + 1)[inner]
        top = each.max(axis=0)
        given = np.log(0.025 * stats.norm.pdf(grid, grid.T, inner_sd) @ np.exp(each - top)) + top
        terms = given @ (pd.crosstab(inner, outer).to_numpy() > 0)
        terms += np.log(0.025) + stats.norm.logpdf(grid, 0, outer_sd)
        return terms, np.broadcast_to(grid[..., None], (*terms.shape, 1))

    def exact(self):
        if not self.groups:
            return self.rows(self.fixed).sum()
        return special.logsumexp(self.exact_terms()[0], axis=0).sum()


def declare(formula, family, link, data, terms):
    """The model, as a function of the coefficients, sds, correlation and own parameters."""
    response, right = formula.split(" ~ ")
    random = re.findall(r"\((.*?) \| (\w+)\)", right)
    columns = model_matrix(re.sub(r" \+ \(.*", "", right), data)
    columns.columns = [re.sub(r"\[T\.(.*?)\]", r"\1", name) for name in columns]
    design = columns.rename(columns={"Intercept": "(Intercept)"})[terms].to_numpy(float)
    counts = [
        data.eval(each).to_numpy() for each in re.sub(r"cbind\(|\)", "", response).split(", ")
    ]
    trials = sum(counts) if len(counts) == 2 else 1
    groups = [pd.factorize(data[group])[0] for _, group in random]
    covariates = [model_matrix(effects, data).to_numpy(float) for effects, _ in random]

    def model(theta):
        beta, rest, roots = theta[: len(terms)], list(theta[len(terms) :]), []
        for each in covariates:
            if each.shape[1] == 1:
                roots.append(np.array([[rest.pop(0)]]))
            else:
                a, b, corr = (rest.pop(0) for _ in range(3))
                roots.append(np.array([[a, 0], [b * corr, b * np.sqrt(1 - corr**2)]]))

        def rows(eta):
            return log_density(family, link, counts[0], trials, rest, eta)

        return Model(rows, design @ beta, groups, roots, covariates)

    return model


def check_maximum(function, theta, scale, loglik, se):
    """By central differences in steps of ``0.03 * scale``, which is about a standard error."""
    steps = np.diag(0.03 * scale)
    gradient = [
        (
            8 * (function(theta + a) - function(theta - a))
            - function(theta + 2 * a)
            + function(theta - 2 * a)
        )
        / 12
        for a in steps
    ]
    hessian = np.zeros_like(steps)
    for i, j in combinations_with_replacement(range(len(theta)), 2):
        corners = product((1, -1), repeat=2)
        total = sum(a * b * function(theta + (a * steps[i] + b * steps[j]) / 2) for a, b in corners)
        hessian[i, j] = hessian[j, i] = total
    covariance = np.linalg.inv(-hessian)
    found = np.sqrt(np.diag(covariance))
    return {
        "loglik": function(theta) - loglik,
        "step / se": covariance @ gradient / found,
        "se ratio": (steps @ found)[: len(se)] / se - 1,
    }


def reference_case(case):
    data = pd.read_csv(ROOT / "models" / "data" / f"{case['data']}.csv")
    terms = list(case["laplace"]["estimate"]["beta"])
    model = declare(case["formula"], case["family"], case["link"], data, terms)

    def flat(stored):
        parts = (stored.get(part, {}) for part in ("beta", "sd", "corr", "family"))
        return np.array([value for part in parts for value in part.values()])

    for kind in (kind for kind in ("laplace", "exact") if kind in case):
        fit = case[kind]
        theta, se = flat(fit["estimate"]), flat(fit["se"])
        gaps = check_maximum(
            lambda x, kind=kind: getattr(model(x), kind)(), theta, se, fit["loglik"], se
        )
        if kind == "exact":
            at = model(theta)
            by_nodes = case.get("by_nodes", {})
            gaps["nodes"] = [at.hermite(int(nodes)) - value for nodes, value in by_nodes.items()]
            log_terms, u = at.exact_terms()
            weights = special.softmax(log_terms, axis=0)[..., None]
            mean = (weights * u).sum(axis=0)
            sd = np.sqrt((weights * (u - mean) ** 2).sum(axis=0))
            stored = [[each["mean"], each["sd"]] for each in fit["clusters"]]
            gaps["moments"] = np.stack([mean, sd], axis=1)[: len(stored)] - stored
        yield kind, gaps


def hard_case(case):
    data = pd.read_csv(DATA / "hard" / case["file"], dtype={"g": str}).dropna()
    if case["estimates"] is None:
        # The supremum is that of a saturated model: for each cluster, or for each value of x.
        by_cluster = case["sigma"] == "inf"
        y = data.groupby("g")["y"].first() if by_cluster else data["y"]
        share = y.mean() if by_cluster else y.groupby(data["x"]).transform("mean")
        yield "supremum", {"loglik": stats.bernoulli.logpmf(y, share).sum() - case["loglik"]}
        return
    terms, se = list(case["se"]), np.array([*case["se"].values()])
    formula, family, others = case["formula"], case["family"], [case["sigma"], case["dispersion"]]
    if case["sigma"] == 0:
        formula = formula.removesuffix(" + (1 | g)")
    if case["dispersion"] == "inf":
        family = "poisson"
    others = [value for value in others if value not in (0, "inf", None)]
    model = declare(formula, family, case["link"], data, terms)
    theta = np.array([*(case["estimates"][term] for term in terms), *others])
    scale = np.append(se, 0.1 * np.array(others))
    yield "exact", check_maximum(lambda x: model(x).exact(), theta, scale, case["loglik"], se)


def main(text=""):
    reference = json.loads((DATA / "reference.json").read_text())
    hard = json.loads((DATA / "hard" / "cases.json").read_text())
    cases = {name: reference_case(case) for name, case in reference.items()}
    cases |= {case["name"]: hard_case(case) for case in hard}
    faults = []
    for name in (name for name in cases if text in name):
        for kind, gaps in cases[name]:
            worst = {key: np.abs(gap).max(initial=0) for key, gap in gaps.items()}
            print(
                f"{name:24}{kind:9}", *(f"{key} {gap:.0e}" for key, gap in worst.items()), sep="  "
            )
            faults += [f"{name}: {key}" for key in worst if not worst[key] < TOLERANCES[key]]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
