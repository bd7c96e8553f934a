"""How often the tests reject a true null hypothesis at 0.05, with few unequal clusters.

python benchmarks/size.py [size | others] [--full] [--only FAMILY,DESIGN]

``arm`` is given to half of the clusters and ``x`` varies within them, and neither has an effect.
``size`` is for the default t tests, and takes about ten minutes with ``--full``. ``others`` is for
the likelihood ratio, ``robust=True``, Kenward and Roger's test and the z test of ``arm``.
"""

import argparse
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from common import one_thread, table
from scipy.special import expit

import pgmm
from pgmm.results.progress import track

LEVEL = 0.05
ITEMS = 12
RANDOM = {"intercept": "(1 | g)", "slope": "(x | g)", "crossed": "(1 | g) + (1 | item)"}
FAMILIES = ("gaussian", "bernoulli", "poisson", "nb2", "ordinal")
LAYOUTS = 10  # draws of the clusters' sizes and the covariate, which share a cell's replicates
QUIET = {"progressbar": False}


@dataclass(frozen=True)
class Cell:
    """Cluster sizes vary by about half of their mean, ``rows``."""

    family: str
    design: str
    clusters: int
    rows: int
    sd: float

    @property
    def replicates(self):
        """Fewer where each takes longer."""
        if self.family == "gaussian":
            return 600 if self.design == "crossed" else 4000
        if self.design == "crossed" or self.family == "ordinal":
            return 400 if self.design == "intercept" else 250
        return 3000 if self.design == "intercept" else 1000

    def simulate(self, layout, count):
        """The covariates, and a column for each of ``count`` responses."""
        rng = np.random.default_rng([CELLS.index(self) if self in CELLS else len(CELLS), layout])
        sizes = 2 + rng.poisson((self.rows - 2) * rng.gamma(4, 1 / 4, self.clusters))
        g = np.repeat(np.arange(self.clusters), sizes)
        item = rng.integers(ITEMS, size=len(g))
        x = item % 2 - 0.5 if self.design == "crossed" else rng.normal(size=len(g))
        eta = self.sd * rng.normal(size=(self.clusters, count))[g]
        if self.design == "slope":
            eta += 0.6 * self.sd * rng.normal(size=(self.clusters, count))[g] * x[:, None]
        if self.design == "crossed":
            eta += self.sd * rng.normal(size=(ITEMS, count))[item]
        return pd.DataFrame({"g": g, "item": item, "arm": g % 2, "x": x}), self.respond(eta, rng)

    def respond(self, eta, rng):
        match self.family:
            case "gaussian":
                return eta + rng.normal(size=eta.shape)
            case "bernoulli":
                return rng.binomial(1, expit(eta - 0.5))
            case "poisson":
                return rng.poisson(np.exp(eta + 0.7))
            case "nb2":
                return rng.poisson(np.exp(eta + 1) * rng.gamma(2, 1 / 2, eta.shape))
        return np.digitize(eta + rng.logistic(size=eta.shape), [-1, 0.3, 1.5])

    def model(self, data, y, terms="arm + x"):
        formula = f"y ~ {terms} + {RANDOM[self.design]}"
        return pgmm.models.glmm(formula, data.assign(y=y), self.family)

    def default_tests(self, layout, count):
        data, y = self.simulate(layout, count)
        fits = pgmm.fit_many(self.model(data, y[:, 0]), y, n_jobs=1, **QUIET)
        return np.column_stack([fits.summary(term)["p"] for term in ("arm", "x")])

    def other_tests(self, layout, count):
        data, responses = self.simulate(layout, count)
        for y in responses.T:
            fit = pgmm.fit(self.model(data, y), **QUIET)
            plain, null = (
                pgmm.fit(self.model(data, y, x), reml=False, **QUIET) for x in ("arm + x", "x")
            )
            tables = [fit.summary(), fit.summary(robust=True), plain.summary()]
            if self.family == "gaussian":
                tables.append(fit.summary(ddf="kenward-roger"))
            tests = [
                pgmm.likelihood_ratio(null, fit).pvalue,
                *(x["p"]["beta[arm]"] for x in tables),
            ]
            yield tests if self.family == "gaussian" else [*tests, np.nan]


DESIGNS = [
    ("intercept", 6, 40, 0.5),
    ("intercept", 12, 20, 0.3),
    ("intercept", 40, 10, 0.7),
    ("slope", 8, 30, 0.7),
    ("slope", 20, 15, 0.7),
    ("crossed", 10, 24, 0.7),
]
CELLS = [Cell(family, *design) for family in FAMILIES for design in DESIGNS]


def row(cell, tests, replicates):
    layouts = min(LAYOUTS, replicates // 5)
    parts = (tests(cell, i, replicates // layouts) for i in track(range(layouts), str(cell)))
    found = pd.DataFrame([each for part in parts for each in part])
    rates = [f"{(p.dropna() < LEVEL).mean():.3f}" if p.count() else "" for _, p in found.items()]
    return [*vars(cell).values(), f"{found[0].count():,}", *rates]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", choices=("size", "others"), default="size")
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--only", default="", help="a family or a design, or both with a comma")
    options = parser.parse_args()
    one_thread()
    warnings.simplefilter("ignore")
    wanted = set(filter(None, options.only.split(",")))
    cells = [cell for cell in CELLS if wanted <= {cell.family, cell.design}]
    header = ["family", "design", "clusters", "mean rows", "sd", "fits"]
    if options.section == "size":
        rows = (row(x, Cell.default_tests, x.replicates if options.full else 5) for x in cells)
        table([*header, "`arm`", "`x`"], rows)
        return
    few = [cell for cell in cells if cell.clusters < 10]
    rows = (row(cell, Cell.other_tests, 500 if options.full else 5) for cell in few)
    table([*header, "likelihood ratio", "t", "robust", "z", "Kenward-Roger"], rows)


if __name__ == "__main__":
    main()
