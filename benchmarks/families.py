"""Exact zero-inflated NB2 and beta fits beside glmmTMB's Laplace, on one thread.

python benchmarks/families.py [--rows 100000] [--rscript PATH]

Each time runs from the formula and the table to the coefficients' standard errors. It stops if
pgmm's Laplace() and glmmTMB disagree on the log likelihood.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from common import FORMULA, best, one_thread, simulate, table
from scipy.special import expit

import pgmm

# pgmm's options, and glmmTMB's.
MODELS = {
    "zero-inflated NB2": ({"family": "nb2", "zero": "~ a"}, "family = nbinom2, ziformula = ~a"),
    "beta": ({"family": "beta"}, "family = beta_family"),
}
R = """
suppressMessages(library(glmmTMB)); d <- read.csv(commandArgs(TRUE)[1])
seconds <- system.time(summary(fit <- glmmTMB({formula}, d, {options})))[["elapsed"]]
cat(seconds, format(c(logLik(fit)), digits = 14))
"""


def data(name, rows):
    frame, rng = simulate(rows, "nb2"), np.random.default_rng(1)
    if name == "beta":
        clusters, labels = frame["g"].factorize()
        mean = expit(
            0.3 * frame["a"] - 0.2 * frame["b"] + rng.normal(0, 0.6, len(labels))[clusters]
        )
        return frame.assign(y=rng.beta(10 * mean, 10 * (1 - mean)).clip(1e-9, 1 - 1e-9))
    return frame.assign(y=frame["y"] * (rng.random(rows) > expit(0.5 * frame["a"] - 1)))


def ours(frame, options, method=None):
    fit = pgmm.fit(pgmm.models.glmm(FORMULA, frame, **options), method, progressbar=False)
    fit.summary()
    assert fit.status == "converged", fit.messages
    return fit.log_marginal.value


def theirs(frame, options, rscript):
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := Path(folder) / "data.csv", index=False)
        command = [rscript, "-e", R.format(formula=FORMULA, options=options), path]
        return map(float, subprocess.check_output(command, text=True).split())


def row(name, rows, rscript):
    frame, (options, r_options) = data(name, rows), MODELS[name]
    ours(frame[:2000], options)  # compiles
    seconds, exact = best(lambda: ours(frame, options), 2)
    if not rscript:
        return name, rows, seconds, "", "", ""
    r_seconds, laplace = theirs(frame, r_options, rscript)
    assert abs(ours(frame, options, pgmm.Laplace()) - laplace) < 1e-6 * abs(laplace)
    return name, rows, seconds, r_seconds, r_seconds / seconds, laplace - exact


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--rscript", help="an Rscript that has glmmTMB")
    arguments = parser.parse_args()
    one_thread()
    header = ["Model", "Rows", "pgmm, exact (s)", "glmmTMB (s)", "Ratio", "Laplace's error"]
    table(header, (row(name, arguments.rows, arguments.rscript) for name in MODELS))
