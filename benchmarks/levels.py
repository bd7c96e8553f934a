"""A fixed factor with many levels, from the table to the summary and the test of each term.

python benchmarks/levels.py [--levels 990] [--rows 20000] [--only TEXT]

Times are CPU seconds on one thread, with default settings and the kernels already compiled.
"""

import argparse
import time

import numpy as np
import pandas as pd
import pymc as pm
from common import one_thread, table

import pgmm

FORMULAS = {
    "formula": "y ~ x + level + (1 | g)",
    "crossed": "y ~ x + level + (1 | g) + (1 | h)",
}
CASES = [
    (family, kind)
    for kind in ("formula", "by hand", "crossed")
    for family in ("gaussian", "bernoulli", "poisson")
]


def simulate(family, levels, rows):
    """Levels of equal size, crossed with clusters of ten rows on average and with 30 others."""
    rng = np.random.default_rng(0)
    level = rng.permutation(rows) % levels
    g, h, x = (
        rng.integers(rows // 10, size=rows),
        rng.integers(30, size=rows),
        rng.normal(size=rows),
    )
    eta = 0.5 * x + rng.normal(0, 0.3, levels)[level] + rng.normal(0, 0.6, rows // 10)[g]
    eta += rng.normal(0, 0.3, 30)[h]
    y = {
        "gaussian": rng.normal(eta),
        "bernoulli": 1 * (rng.logistic(eta) > 0),
        "poisson": rng.poisson(np.exp(eta)),
    }
    # Each level gets a failure and a success, or some level of so many would be separated.
    by_level = np.argsort(level, stable=True)
    firsts = np.searchsorted(level[by_level], np.arange(levels))
    y["bernoulli"][by_level[firsts]], y["bernoulli"][by_level[firsts + 1]] = 0, 1
    return pd.DataFrame({"y": y[family], "x": x, "level": pd.Categorical(level), "g": g, "h": h})


def by_hand(frame, family):
    level, (g, clusters) = frame["level"].cat.codes.to_numpy(), frame["g"].factorize()
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 5, shape=frame["level"].nunique())
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=len(clusters))
        eta = beta[level] + pm.Normal("slope") * frame["x"].to_numpy() + u[g]
        if family == "gaussian":
            pm.Normal("y", eta, pm.HalfNormal("sigma"), observed=frame["y"])
        elif family == "bernoulli":
            pm.Bernoulli("y", logit_p=eta, observed=frame["y"])
        else:
            pm.Poisson("y", pm.math.exp(eta), observed=frame["y"])
    return model


def run(frame, family, kind):
    """The seconds for the fit with its summary, those for the tests of terms, and the status."""
    began = time.process_time()
    if kind == "by hand":
        model = by_hand(frame, family)
    else:
        model = pgmm.models.glmm(FORMULAS[kind], frame, family)
    fit = pgmm.fit(model, progressbar=False)
    fit.summary()
    fitted = time.process_time()
    fit.anova()
    return fitted - began, time.process_time() - fitted, fit.status


def row(family, kind, levels, rows):
    run(simulate(family, 70, 2000), family, kind)  # compiles
    return family, kind, levels, rows, *run(simulate(family, levels, rows), family, kind)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--levels", type=int, default=990)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--only", default="", help="such as 'poisson formula' or 'crossed'")
    options = parser.parse_args()
    one_thread()
    cases = (case for case in CASES if options.only in " ".join(case))
    header = ["Family", "Model", "Levels", "Rows", "Fit and summary (s)", "anova (s)", "Status"]
    table(header, (row(*case, options.levels, options.rows) for case in cases))
