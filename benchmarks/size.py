"""How often the default tests reject a true null hypothesis at 0.05, with few unequal clusters.

``arm`` is given to half of the clusters and ``x`` varies within them, and neither has an effect.
The default is a smoke test; ``--replicates 2000`` gives rates to within about 0.01.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import pandas as pd
from common import table
from joblib import Parallel, delayed
from scipy.special import expit

import pgmm
from pgmm.results.progress import track

LEVEL = 0.05
ITEMS = 12
RANDOM = {"intercept": "(1 | g)", "slope": "(x | g)", "crossed": "(1 | g) + (1 | item)"}
TESTS = ("between", "within", "robust, between", "robust, within", "ratio", "z, between")


@dataclass(frozen=True)
class Cell:
    """Cluster sizes vary by about half of their mean, ``rows``."""

    family: str
    design: str
    clusters: int
    rows: int
    sd: float

    def simulate(self, rng):
        sizes = 2 + rng.poisson((self.rows - 2) * rng.gamma(4, 1 / 4, self.clusters))
        g = np.repeat(np.arange(self.clusters), sizes)
        item = rng.integers(ITEMS, size=len(g))
        x = item % 2 - 0.5 if self.design == "crossed" else rng.normal(size=len(g))
        eta = self.sd * rng.normal(size=self.clusters)[g]
        if self.design == "slope":
            eta += 0.6 * self.sd * rng.normal(size=self.clusters)[g] * x
        if self.design == "crossed":
            eta += self.sd * rng.normal(size=ITEMS)[item]
        columns = {"g": g, "item": item, "arm": g % 2, "x": x, "y": self.respond(eta, rng)}
        return pd.DataFrame(columns)

    def respond(self, eta, rng):
        match self.family:
            case "gaussian":
                return eta + rng.normal(size=len(eta))
            case "bernoulli":
                return rng.binomial(1, expit(eta - 0.5))
            case "poisson":
                return rng.poisson(np.exp(eta + 0.7))
            case "nb2":
                return rng.poisson(np.exp(eta + 1) * rng.gamma(2, 1 / 2, len(eta)))
        return np.digitize(eta + rng.logistic(size=len(eta)), [-1, 0.3, 1.5])

    def pvalues(self, seed):
        data = self.simulate(np.random.default_rng(seed))

        def fitted(terms, reml=None):
            model = pgmm.models.glmm(f"y ~ {terms} + {RANDOM[self.design]}", data, self.family)
            return pgmm.fit(model, reml=reml, progressbar=False)

        fit, names = fitted("arm + x"), ["beta[arm]", "beta[x]"]
        if fit.status not in ("converged", "boundary"):
            return np.full(len(TESTS), np.nan)
        robust = [np.nan] * 2 if self.design == "crossed" else fit.summary(True)["p"][names]
        ratio = pgmm.likelihood_ratio(fitted("x", reml=False), fit)
        plain = fitted("arm + x", reml=False).summary()["p"][names[0]]
        return np.array([*fit.summary()["p"][names], *robust, ratio.pvalue, plain])


CELLS = [
    Cell(family, *design)
    for family in ("gaussian", "bernoulli", "poisson", "nb2", "ordinal")
    for design in [
        ("intercept", 6, 40, 0.5),
        ("intercept", 12, 20, 0.3),
        ("intercept", 20, 10, 1.0),
        ("intercept", 40, 10, 0.5),
        ("slope", 8, 30, 0.7),
        ("crossed", 10, 24, 0.7),
    ]
]


def row(cell, replicates, jobs):
    seeds = track([(CELLS.index(cell), i) for i in range(replicates)], str(cell))
    found = pd.DataFrame(Parallel(jobs)(delayed(cell.pvalues)(seed) for seed in seeds))
    rates = [
        "" if p.isna().all() else f"{(p.dropna() < LEVEL).mean():.3f}" for _, p in found.items()
    ]
    return [*vars(cell).values(), int(found[0].notna().sum()), *rates]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=5)
    parser.add_argument("--only", default="", help="a family or a design, or both with a comma")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    wanted = set(filter(None, options.only.split(",")))
    cells = [cell for cell in CELLS if wanted <= {cell.family, cell.design}]
    header = ["family", "design", "clusters", "mean rows", "sd", "fits", *TESTS]
    table(header, (row(cell, options.replicates, options.jobs) for cell in cells))


if __name__ == "__main__":
    main()
