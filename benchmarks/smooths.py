"""Smooths: the time beside mgcv, the coverage of their bands, and the size of their tests.

python benchmarks/smooths.py speed [--full] [--rscript PATH]   # --full has the large data too
python benchmarks/smooths.py coverage [--full]                 # 40 data sets a row, or 400
python benchmarks/smooths.py size [--full]                     # 200 data sets a row, or 2,000
"""

import argparse
import resource
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from common import best, one_thread, table
from scipy.special import expit

import pgmm

SMOOTHS = "y ~ s(a) + s(b) + s(c) + s(d)"
MGCV = """
suppressMessages(library(mgcv)); given <- commandArgs(TRUE)
d <- transform(read.csv(given[1]), g = factor(g)); formula <- as.formula(given[2])
fit <- function() if (nrow(d) < 1e4) gam(formula, given[3], d, method = "REML") else
  bam(formula, given[3], d, discrete = TRUE)
cat(min(replicate(2, system.time(fit())[["elapsed"]])))
"""
CURVES = {
    "a wave": lambda x: np.sin(2 * np.pi * x),
    "a bump": lambda x: 2.5 * np.exp(-(((x - 0.35) / 0.15) ** 2)),
    "a gentle rise": lambda x: np.exp(2 * x) / 3,
}


def respond(rng, eta, family):
    return eta + rng.normal(size=len(eta)) if family == "gaussian" else rng.binomial(1, expit(eta))


def fit(formula, frame, family):
    return pgmm.fit(pgmm.models.glmm(formula, frame, family), progressbar=False)


def four_smooths(rows, clusters, family):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((rows, 4)), columns=list("abcd"))
    frame["g"] = rng.integers(clusters or 1, size=rows)
    eta = sum(curve(frame[x]) for x, curve in zip("abc", CURVES.values(), strict=True))
    eta += 0.3 * np.sin(9 * frame["d"]) - 1.7
    eta += rng.normal(0, 0.6, clusters)[frame["g"]] if clusters else 0
    return frame.assign(y=respond(rng, eta, family))


def time_ours(rows, clusters, family):
    frame, formula = four_smooths(rows, clusters, family), SMOOTHS + " + (1 | g)" * bool(clusters)
    fit(formula, frame[:2000], family)
    seconds, _ = best(lambda: fit(formula, frame, family).smooths(), 3 if rows < 10**4 else 1)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def time_mgcv(rows, clusters, family, rscript):
    formula = SMOOTHS + " + s(g, bs = 're')" * bool(clusters)
    with tempfile.TemporaryDirectory() as folder:
        four_smooths(rows, clusters, family).to_csv(path := Path(folder) / "data.csv", index=False)
        given = [path, formula, family.replace("bernoulli", "binomial")]
        return float(subprocess.check_output([rscript, "-e", MGCV, *given]))


def speed(options):
    """Each in a process of its own, for its peak memory."""
    for rows, clusters in [(2000, 50), (10**6, 0), (10**5, 1000)][: 3 if options.full else 1]:
        for family in ("gaussian", "bernoulli"):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                ours, memory = pool.submit(time_ours, rows, clusters, family).result()
            theirs = (
                time_mgcv(rows, clusters, family, options.rscript) if options.rscript else np.nan
            )
            yield f"{rows:,}", clusters, family, ours, theirs, theirs / ours, memory


def coverage(options):
    """Beside 200 clusters of three binary rows, with an sd of 1.5, over the fitted values of x."""
    for name, curve in CURVES.items():
        found = []
        for seed in range(400 if options.full else 40):
            rng = np.random.default_rng(seed)
            frame = pd.DataFrame({"x": rng.random(600), "g": np.repeat(np.arange(200), 3)})
            truth = curve(frame["x"].to_numpy())
            truth -= truth.mean()
            frame["y"] = respond(rng, truth + rng.normal(0, 1.5, 200)[frame["g"]], "bernoulli")
            fitted = fit("y ~ s(x) + (1 | g)", frame, "bernoulli")
            bands = fitted.band(at=frame), fitted.predict(scale="link", cluster="zero")
            covered = [np.mean((x["lower"] <= truth) & (truth <= x["upper"])) for x in bands]
            found.append(
                [*covered, fitted.smooths()["edf"].item(), fitted.estimates["sd_g"].item()]
            )
        errors = np.std(found, axis=0, ddof=1) / np.sqrt(len(found))
        yield name, *np.mean(found, axis=0), errors[:2].max()


def size(options):
    """Where the term has no effect, in 20 clusters of 10 Gaussian rows. ``w`` varies by cluster."""
    for term in ("s(x)", "s(w)", "s(x, bs='cc')", "te(x, z)", "s(x, factor(g), bs='re')"):
        found = []
        for seed in range(2000 if options.full else 200):
            rng, g = np.random.default_rng(seed), np.repeat(np.arange(20), 10)
            frame = pd.DataFrame({"x": rng.normal(size=200), "z": rng.random(200), "g": g})
            frame = frame.assign(
                w=rng.random(20)[g], y=respond(rng, rng.normal(size=20)[g], "gaussian")
            )
            fitted = fit(f"y ~ {term} + (1 | g)", frame, "gaussian")
            is_warned = any("k may be" in message for message in fitted.messages)
            found.append([fitted.smooths()["p"].item() < 0.05, is_warned])
        yield term, *np.mean(found, axis=0)


SECTIONS = {
    speed: ["rows", "clusters", "family", "pgmm, s", "mgcv, s", "ratio", "peak, GB"],
    coverage: ["curve", "band", "predict", "edf", "sd", "Monte Carlo error"],
    size: ["term", "rejected at 0.05", "warned of k"],
}

if __name__ == "__main__":
    by_name = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=by_name)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--rscript", default="", help="one with mgcv")
    options = parser.parse_args()
    one_thread()
    table(SECTIONS[by_name[options.section]], by_name[options.section](options))
