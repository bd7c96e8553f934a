"""The size and the power of the tests at 0.05, with few unequal clusters.

python benchmarks/size.py [default | others] [--full] [--only FAMILY,DESIGN]

``arm`` is given to half of the clusters, and ``x`` varies within them or between the items.
``default`` is for the default t tests, beside the calibrated likelihood ratio. With ``m`` clusters
and ``q`` cluster-level coefficients, that refers ``(m - q) (exp(LR / m) - 1)`` to F(1, m - q).
``others`` is for `likelihood_ratio`, ``robust=True``, the z test and `variance_test`.
"""

import argparse
import warnings
import zlib
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from common import one_thread, table
from scipy import stats
from scipy.special import expit

import pgmm
from pgmm.results.progress import track

LEVEL = 0.05
ITEMS = 12
RANDOM = {"intercept": "(1 | g)", "slope": "(x | g)", "crossed": "(1 | g) + (1 | item)"}
LAYOUTS = 20  # draws of the clusters' sizes and the covariate, which share a cell's replicates
QUIET = {"progressbar": False}


@dataclass(frozen=True)
class Cell:
    """Sizes are gamma mixtures of Poissons of this ``shape``, or from 2 to 6 for a mean of 4."""

    family: str
    design: str
    clusters: int
    rows: int
    sd: float
    effect: float
    term: str = "arm"
    shape: float = 4.0
    intercept: float = -0.3

    @property
    def replicates(self):
        """Fewer where each takes longer."""
        if self.design == "crossed" or self.family == "ordinal":
            return 400
        return 3000 if self.design == "intercept" or self.family == "gaussian" else 1000

    @property
    def label(self):
        design = self.design + ", very unequal" * (self.shape < 1)
        return [self.family, design, self.clusters, self.rows, self.sd, f"`{self.term}`"]

    def simulate(self, layout, count, effect):
        """The covariates, and a column for each of ``count`` responses."""
        rng = np.random.default_rng([zlib.crc32(repr(self).encode()), layout, bool(effect)])
        rates = (self.rows - 2) * rng.gamma(self.shape, 1 / self.shape, self.clusters)
        sizes = rng.integers(2, 7, self.clusters) if self.rows == 4 else 2 + rng.poisson(rates)
        g = np.repeat(np.arange(self.clusters), sizes)
        item = rng.integers(ITEMS, size=len(g))
        x = item % 2 - 0.5 if self.design == "crossed" else rng.normal(size=len(g))
        data = pd.DataFrame({"g": g, "item": item, "arm": g % 2 - 0.5, "x": x})
        eta = self.sd * rng.normal(size=(self.clusters, count))[g]
        if self.design == "slope":
            eta += 0.6 * self.sd * rng.normal(size=(self.clusters, count))[g] * x[:, None]
        if self.design == "crossed":
            eta += self.sd * rng.normal(size=(ITEMS, count))[item]
        eta += self.intercept + effect * data[[self.term]].to_numpy()
        return data, self.respond(eta, rng)

    def respond(self, eta, rng):
        match self.family:
            case "gaussian":
                return eta + rng.normal(size=eta.shape)
            case "bernoulli":
                return rng.binomial(1, expit(eta))
            case "poisson":
                return rng.poisson(np.exp(eta))
            case "nb2":
                return rng.poisson(np.exp(eta + 1.3) * rng.gamma(2, 1 / 2, eta.shape))
        return np.digitize(eta + rng.logistic(size=eta.shape), [-1.3, 0, 1.2])

    def model(self, data, y, is_null=False, random=None):
        terms = " + ".join(x for x in ("arm", "x") if not (is_null and x == self.term))
        formula = f"y ~ {terms} + {random or RANDOM[self.design]}"
        return pgmm.models.glmm(formula, data.assign(y=y), self.family)

    def default_tests(self, layout, count, effect):
        """The default p-value, whether its interval covers, and the calibrated ratio's p-value."""
        data, y = self.simulate(layout, count, effect)
        full, null = (
            pgmm.fit_many(self.model(data, y[:, 0], x), y, reml=reml, n_jobs=1, **QUIET)
            for x, reml in [(False, None), (True, False)]
        )
        found = full.summary(self.term)
        m = ITEMS if self.design == "crossed" and self.term == "x" else self.clusters
        df = m - (1 if self.design == "slope" and self.term == "x" else 2)
        ratio = 2 * (full.log_marginal - null.log_marginal).to_numpy()
        covers = ((found["lower"] <= effect) & (effect <= found["upper"])).where(found["p"].notna())
        return np.column_stack([found["p"], covers, stats.f.sf(df * np.expm1(ratio / m), 1, df)])

    def other_tests(self, layout, count, effect):
        data, responses = self.simulate(layout, count, effect)
        for y in responses.T:
            fit, null = (pgmm.fit(self.model(data, y, x), **QUIET) for x in (False, True))
            if "failed" not in (fit.status, null.status):
                tables = fit.summary(robust=True), fit.summary(ddf="asymptotic")
                ratio = pgmm.likelihood_ratio(null, fit).pvalue
                yield [ratio, *(x["p"][f"beta[{self.term}]"] for x in tables)]

    def variance_tests(self, layout, count, effect):
        data, responses = replace(self, sd=0.0).simulate(layout, count, 0)
        for y in responses.T:
            name = "u_g[x]" if self.design == "slope" else "u_g"
            model = self.model(data, y)
            yield [pgmm.variance_test(model, effect=name, kind=x).pvalue for x in (None, "lrt")]


CELLS = [
    Cell("bernoulli", "intercept", 50, 4, 1.2, 1.0, intercept=1.5),
    Cell("bernoulli", "intercept", 20, 4, 1.0, 1.5),
    Cell("bernoulli", "intercept", 10, 30, 0.7, 1.2),
    Cell("bernoulli", "intercept", 12, 30, 0.6, 1.2, shape=0.7),
    Cell("poisson", "intercept", 10, 10, 0.5, 0.8),
    Cell("poisson", "intercept", 12, 15, 0.5, 0.7, shape=0.7),
]
for family in ["bernoulli", "gaussian", "nb2", "ordinal", "poisson"]:
    scale = 1 if family in ("bernoulli", "ordinal") else 0.85
    CELLS += [
        Cell(family, "intercept", 6, 40, 0.5, 1.5 * scale),
        Cell(family, "intercept", 12, 20, 0.3, 0.7 * scale),
        Cell(family, "intercept", 40, 10, 0.7, 0.6 * scale),
        Cell(family, "slope", 8, 30, 0.7, 1.4 * scale),
        Cell(family, "slope", 8, 30, 0.7, 0.5 * scale, "x"),
        Cell(family, "slope", 20, 15, 0.7, 0.9 * scale),
        Cell(family, "slope", 20, 15, 0.7, 0.45 * scale, "x"),
        Cell(family, "crossed", 10, 24, 0.7, 1.2 * scale),
        Cell(family, "crossed", 10, 24, 0.7, 1.2 * scale, "x"),
    ]
CELLS.sort(key=lambda cell: cell.family)


def gathered(cell, tests, replicates, effect):
    """A row for each replicate."""
    layouts = min(LAYOUTS, max(replicates // 5, 1))
    parts = (
        tests(cell, i, replicates // layouts, effect) for i in track(range(layouts), str(cell))
    )
    return pd.DataFrame([each for part in parts for each in part], dtype=float)


def rate(p):
    return (p.dropna() < LEVEL).mean()


def default_row(cell, replicates):
    null, real = (
        gathered(cell, Cell.default_tests, count, effect)
        for count, effect in [(replicates, 0), (max(replicates // 3, 5), cell.effect)]
    )
    # A test without a p-value has found nothing.
    ours, ratio = ((real[i] < LEVEL).mean() for i in (0, 2))
    figures = rate(null[0]), real[1].mean(), ours, rate(null[2]), ratio
    return [*cell.label, len(null), *(f"{x:.3f}" for x in figures), f"{ours / ratio:.0%}"]


def other_row(cell, replicates):
    null, real = (gathered(cell, Cell.other_tests, replicates, x) for x in (0, cell.effect))
    variance = gathered(cell, Cell.variance_tests, replicates, 0)
    pairs = [f"{rate(null[i]):.3f}, {rate(real[i]):.2f}" for i in null]
    return [*cell.label, len(null), *pairs, *(f"{rate(variance[i]):.3f}" for i in variance)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", choices=("default", "others"))
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--only", default="", help="a family or a design, or both with a comma")
    options = parser.parse_args()
    one_thread()
    warnings.simplefilter("ignore")
    wanted = set(filter(None, options.only.split(",")))
    cells = [cell for cell in CELLS if wanted <= {cell.family, cell.design}]
    header = ["family", "design", "clusters", "mean rows", "sd", "term", "fits"]
    if options.section == "others":
        few = [x for x in cells if x.clusters <= 8 and x.term == "arm" and x.family != "ordinal"]
        tests = ["`likelihood_ratio`", "robust", "z", "`variance_test`", '`kind="lrt"`']
        table([*header, *tests], (other_row(x, 200 if options.full else 5) for x in few))
    else:
        tests = ["size", "coverage", "power", "ratio's size", "ratio's power", "share of its power"]
        table(
            [*header, *tests], (default_row(x, x.replicates if options.full else 5) for x in cells)
        )


if __name__ == "__main__":
    main()
