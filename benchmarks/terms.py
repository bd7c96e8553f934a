"""Smooths, fields, a pedigree and repeated measures, beside their peers on one thread.

python benchmarks/terms.py                   # every case, which takes some tens of minutes
python benchmarks/terms.py --quick           # at a tenth of the size, in a few minutes
python benchmarks/terms.py animal --alone    # some cases, without their peers

The R peers need ``Rscript`` on the path or in $RSCRIPT, with mgcv and mmrm. Each of pgmm's fits
runs in a process of its own, after a small one that compiles what it needs, so that its memory can
be measured. Its time covers the declaration, the fit and the summary.
"""

import argparse
import os
import resource
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from common import best, one_thread, table
from scipy import sparse

import pgmm

SMOOTHS = "y ~ s(a) + s(b) + s(c) + s(d)"


@dataclass
class Case:
    """``options`` makes the further arguments of ``glmm``, which is a part of the work."""

    formula: str
    frame: pd.DataFrame
    family: str = "gaussian"
    options: object = dict
    extra: dict = field(default_factory=dict)

    def fit(self):
        model = pgmm.models.glmm(self.formula, self.frame, self.family, **self.options())
        fit = pgmm.fit(model, progressbar=False)
        str(fit.summary())
        return fit


def response(eta, family, rng):
    if family == "gaussian":
        return rng.normal(eta)
    return rng.poisson(np.exp(eta)) if family == "poisson" else 1 * (rng.logistic(eta) > 0)


def smooths(rows, family, clusters=0):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(size=(rows, 4)), columns=list("abcd"))
    eta = np.sin(2 * np.pi * frame.a) + np.exp(frame.b) - 2 + 4 * (frame.c - 0.5) ** 2
    eta += 0.5 * np.cos(3 * np.pi * frame.d)
    if clusters:
        frame["g"] = rng.integers(clusters, size=rows)
        eta += rng.normal(0, 0.5, clusters)[frame.g]
    frame["y"] = response(eta, family, rng)
    return Case(SMOOTHS + " + (1 | g)" * bool(clusters), frame, family)


def matern(rows, family):
    """A field of range 0.1 on the unit square, from random cosines of its spectrum."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(size=(rows, 3)), columns=["east", "north", "x"])
    waves = rng.normal(size=(2, 1000)) / np.sqrt(rng.chisquare(3, 1000) / 3) / 0.1
    phases = frame[["east", "north"]].to_numpy() @ waves + rng.uniform(0, 2 * np.pi, 1000)
    frame["y"] = response(frame.x + np.cos(phases).sum(axis=1) / np.sqrt(500), family, rng)
    return Case("y ~ x + matern(east, north)", frame, family)


def animal(size):
    """Ten generations, in which one in fifty is a sire, in herds of a hundred."""
    rng, each = np.random.default_rng(0), size // 10
    parents, values = np.zeros((size, 2), int), rng.normal(size=size)
    for first in range(each, size, each):
        own = slice(first, first + each)
        parents[own, 0] = first - each + 1 + rng.integers(each // 50, size=each)
        parents[own, 1] = first - rng.integers(each // 2, size=each)
        values[own] = values[parents[own] - 1].mean(axis=1) + values[own] * np.sqrt(0.5)
    table = pd.DataFrame(
        {"animal": 1 + np.arange(size), "sire": parents[:, 0], "dam": parents[:, 1]}
    )
    frame = table[["animal"]][each:].assign(x=rng.normal(size=size - each))
    frame["y"] = rng.normal(0.3 * frame.x + 0.6 * values[each:])

    def options():
        return {"covariance": {"animal": pgmm.models.pedigree(table)}}

    return Case("y ~ x + (1 | animal)", frame, options=options, extra={"parents": parents - 1})


def repeated(subjects):
    rng = np.random.default_rng(0)
    lags = np.abs(np.subtract.outer(np.arange(10), np.arange(10)))
    y = rng.multivariate_normal(0.1 * np.arange(10), 0.4 + 0.7**lags, subjects)
    subject, visit = np.indices(y.shape).reshape(2, -1)
    frame = pd.DataFrame({"y": y.ravel(), "id": subject, "visit": [f"v{i}" for i in visit]})
    frame["arm"] = np.where(subject % 2, "treated", "control")
    frame = frame[visit <= rng.geometric(0.04, subjects)[subject]]  # who drops out stays out
    formula = "y ~ arm * visit + us(0 + visit | id)"
    return Case(formula, frame, options=lambda: {"dispersion": "~ 0"})


def in_r(package, call, case):
    if not (rscript := shutil.which(os.environ.get("RSCRIPT") or "Rscript")):
        return np.nan
    with tempfile.TemporaryDirectory() as folder:
        case.frame.to_csv(path := Path(folder) / "rows.csv", index=False)
        script = f"""suppressMessages(library({package}))
        d <- read.csv("{path}", stringsAsFactors = TRUE)
        for (name in intersect(c("g", "id"), names(d))) d[[name]] <- factor(d[[name]])
        cat(min(replicate(2, system.time({call})[["elapsed"]])))"""
        return float(subprocess.check_output([rscript, "-e", script], text=True))


def mgcv(function, options, case):
    formula = case.formula.replace("(1 | g)", 's(g, bs = "re")')
    family = "gaussian" if case.family == "gaussian" else "binomial"
    return in_r("mgcv", f"{function}({formula}, {family}, d, {options})", case)


def mmrm(case):
    method = 'method = "Kenward-Roger", vcov = "Kenward-Roger-Linear"'
    return in_r("mmrm", f"summary(mmrm(y ~ arm * visit + us(visit | id), d, {method}))", case)


def gpboost(case):
    import gpboost

    def fit():
        places = case.frame[["east", "north"]].to_numpy()
        options = {"cov_fct_shape": 1.5, "gp_approx": "vecchia", "likelihood": case.family}
        model = gpboost.GPModel(gp_coords=places, cov_function="matern", **options)
        model.fit(
            case.frame.y.to_numpy(float), np.column_stack([np.ones(len(places)), case.frame.x])
        )

    return best(fit, 1)[0]


def cholmod(case):
    """Thirty numerical factorisations of the equations for the breeding values."""
    from cvxopt import cholmod, spmatrix

    parents = case.extra["parents"]
    child, known = np.nonzero(parents >= 0)
    halves = np.full(len(child), 0.5), (child, parents[child, known])
    root = sparse.eye_array(len(parents)) - sparse.csr_array(halves, (len(parents),) * 2)
    lower = sparse.tril(root.T @ root + sparse.eye_array(len(parents)), format="coo")
    matrix = spmatrix(lower.data.tolist(), lower.row.tolist(), lower.col.tolist())
    factor = cholmod.symbolic(matrix)
    return 30 * best(partial(cholmod.numeric, matrix, factor), 2)[0]


GAM, BAM = partial(mgcv, "gam", 'method = "REML"'), partial(mgcv, "bam", "discrete = TRUE")
# By name: the case from its size, that size, the peer, and the target for its time over ours.
CASES = {
    "smooths": (partial(smooths, family="gaussian", clusters=50), 2000, GAM, 5),
    "smooths-binary": (partial(smooths, family="bernoulli", clusters=50), 2000, GAM, 5),
    "million": (partial(smooths, family="gaussian"), 1_000_000, BAM, 2),
    "million-binary": (partial(smooths, family="bernoulli"), 1_000_000, BAM, 2),
    "clusters": (partial(smooths, family="gaussian", clusters=1000), 100_000, BAM, 5),
    "clusters-binary": (partial(smooths, family="bernoulli", clusters=1000), 100_000, BAM, 5),
    "matern": (partial(matern, family="gaussian"), 20_000, gpboost, 2),
    "matern-poisson": (partial(matern, family="poisson"), 10_000, gpboost, 2),
    "animal": (animal, 100_000, cholmod, 1),
    "repeated": (repeated, 1000, mmrm, 3),
}


def ours(name, size):
    """The seconds, the process's peak memory in GB, and the fit's status."""
    one_thread()
    make = CASES[name][0]
    make(min(size, 2000)).fit()
    case, began = make(size), time.process_time()
    status = case.fit().status
    seconds = time.process_time() - began
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, status


def rows(names, is_quick, is_alone):
    for name in names:
        make, size, peer, target = CASES[name]
        size = max(size // 10, min(size, 2000)) if is_quick else size
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds, memory, status = pool.submit(ours, name, size).result()
        theirs = np.nan if is_alone else peer(make(size))
        yield name, f"{size:,}", status, seconds, memory, theirs, theirs / seconds, target


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--alone", action="store_true")
    arguments = parser.parse_args()
    one_thread()
    header = ["case", "size", "status", "pgmm, s", "GB", "peer, s", "peer / pgmm", "target"]
    table(header, rows(arguments.cases or CASES, arguments.quick, arguments.alone))
