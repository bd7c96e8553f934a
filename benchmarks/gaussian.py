"""Linear Gaussian models beside lmer, glmm and GPBoost, in one run and on one thread.

    python benchmarks/gaussian.py [--folder PUBLISHED] [--rscript PATH] [--seed N] [--only TEXT]

Times are CPU seconds from the formula and the DataFrame to the table, with every program at its
defaults. The folder of published models adds InstEval, and an Rscript with lmerTest adds lmer.
A peer's log likelihood is given less pgmm's, so a positive one would be a missed peak.
"""

import argparse
import shutil
import subprocess
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import one_thread, table
from formulaic import model_matrix

import pgmm

LMER = """
suppressMessages(library(lmerTest))
given <- commandArgs(TRUE)
rows <- read.csv(given[1], stringsAsFactors = TRUE)
once <- function() system.time(summary(fit <<- lmer(as.formula(given[2]), rows)))[[1]]
took <- once()
if (took < 2) took <- min(took, once())
cat(took, format(logLik(fit)[1], digits = 15))
"""


def maximal(rng, subjects, items, terms="a * b"):
    """Each subject sees each item once, in a Latin square. Most slopes do not vary."""
    s, i = np.divmod(np.arange(subjects * items), items)
    a, b, c = ((s + i) // 2 ** np.arange(3)[:, None]) % 2 - 0.5
    by_subject, by_item = rng.normal(size=(2, subjects)), rng.normal(size=(2, items))
    y = by_subject[0, s] + 0.7 * by_item[0, i] + a * (0.3 + 0.4 * by_subject[1, s])
    y += 0.2 * b * by_item[1, i] + rng.normal(size=len(y))
    frame = pd.DataFrame({"subject": s, "item": i, "a": a, "b": b, "c": c, "y": y})
    return f"y ~ {terms} + ({terms} | subject) + ({terms} | item)", frame


def singular(rng):
    """A slope for a factor of five levels, whose true covariance has rank two."""
    g, level = np.divmod(np.arange(30 * 20) // 4, 5)
    effects = rng.normal(size=(30, 2)) @ rng.normal(size=(2, 5)) / 2
    y = effects[g, level] + rng.normal(size=len(g))
    return "y ~ f + (f | g)", pd.DataFrame({"g": g, "f": np.array(list("abcde"))[level], "y": y})


def crossed(rng, rows=75_000, levels=(3000, 1100)):
    frame = pd.DataFrame({name: rng.normal(size=rows) for name in "abcy"})
    for name, count in zip("sd", levels, strict=True):
        chances = rng.gamma(2, size=count)
        frame[name] = rng.choice(count, rows, p=chances / chances.sum())
        frame["y"] += 0.5 * rng.normal(size=count)[frame[name]]
    return "y ~ a + b + c + (1 | s) + (1 | d)", frame


def million(rng, has_slope, rows=1_000_000):
    frame = pd.DataFrame({name: rng.normal(size=rows) for name in "abcdy"})
    frame["g"], effects = rng.integers(rows // 10, size=rows), rng.normal(size=(2, rows // 10))
    frame["y"] += (
        effects[0, frame["g"]] + (0.5 + 0.5 * has_slope * effects[1, frame["g"]]) * frame["a"]
    )
    return f"y ~ a + b + c + d + ({'a' if has_slope else 1} | g)", frame


def timed(work):
    """The shorter CPU time of two runs, and the result."""
    seconds = []
    for _ in range(2):
        began, result = time.process_time(), work()
        seconds.append(time.process_time() - began)
    return min(seconds), result


def ours(formula, frame):
    fit = pgmm.fit(pgmm.models.glmm(formula, frame, "gaussian"), progressbar=False)
    fit.summary()
    return fit


def glmm(formula, frame, fit):
    import glmm

    seconds, found = timed(lambda: glmm.fit(frame, formula))
    return seconds, found.loglik - fit.log_restricted


def gpboost(formula, frame, fit):
    """It maximises the unrestricted likelihood."""
    import gpboost

    def work():
        design = model_matrix(formula.split("~")[1].split("+ (")[0], frame).to_numpy(float)
        codes = np.column_stack([frame[name].factorize()[0] for name in "sd"])
        model = gpboost.GPModel("gaussian", group_data=codes, num_parallel_threads=1)
        model.fit(frame["y"].to_numpy(float), design)
        model.get_coef(std_err=True)
        return -model.get_current_neg_log_likelihood()

    seconds, value = timed(work)
    return seconds, value - fit.log_marginal.value


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--rscript", default=shutil.which("Rscript"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="text that a row's name must hold")
    options = parser.parse_args()
    one_thread()
    warnings.simplefilter("ignore")

    def lmer(formula, frame, fit):
        if not options.rscript:
            return np.nan, np.nan
        with tempfile.TemporaryDirectory() as folder:
            frame.to_csv(path := Path(folder) / "rows.csv", index=False)
            command = [options.rscript, "-e", LMER.strip().replace("\n", "; "), path, formula]
            output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        seconds, value = map(float, output.split())
        return seconds, value - fit.log_restricted

    def inst_eval(rng):
        frame = pd.read_csv(options.folder / "data" / "lme4_InstEval.csv.gz")
        return "y ~ service * dept + (1 | s) + (1 | d)", frame

    cases = {
        "maximal crossed slopes, 4 + 4": (lambda rng: maximal(rng, 24, 16), [lmer]),
        "the same, larger": (lambda rng: maximal(rng, 48, 32), [lmer]),
        "singular slope of five levels": (singular, [lmer]),
        "InstEval": (inst_eval if options.folder else None, [glmm, gpboost]),
        "3,000 crossed with 1,100 levels": (crossed, [glmm, gpboost]),
        "one intercept": (lambda rng: million(rng, False), [glmm]),
        "intercept and slope": (lambda rng: million(rng, True), [glmm]),
    }

    def rows():
        for name, (make, peers) in cases.items():
            if make and options.only in name:
                formula, frame = make(np.random.default_rng(options.seed))
                seconds, fit = timed(partial(ours, formula, frame))
                for peer in peers:
                    theirs, gap = peer(formula, frame, fit)
                    numbers = seconds, peer.__name__, theirs, theirs / seconds, gap
                    yield name, f"{len(frame):,}", fit.status, *numbers

    header = ["model", "rows", "status", "pgmm", "peer", "its time", "ratio", "its log likelihood"]
    table(header, rows())


if __name__ == "__main__":
    main()
