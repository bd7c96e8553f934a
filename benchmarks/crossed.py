"""Crossed and nested binary models, beside the fastest peers, on one thread.

python benchmarks/crossed.py [CASE ...] [--all] [--seed N] [--rscript PATH]

Times run from the formula and the DataFrame to the table, with the kernel compiled. The quick cases
are the default. It stops if a peer's Laplace likelihood disagrees with pgmm's.
"""

import os

for library in ("OMP", "OPENBLAS", "NUMBA", "RAYON"):
    os.environ[f"{library}_NUM_THREADS"] = "1"

import argparse  # noqa: E402
import subprocess  # noqa: E402
import tempfile  # noqa: E402
import tracemalloc  # noqa: E402
import warnings  # noqa: E402
from dataclasses import dataclass  # noqa: E402
from functools import partial  # noqa: E402

import arviz as az  # noqa: E402
import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
import pymc as pm  # noqa: E402
from common import best, table  # noqa: E402
from peers import agree  # noqa: E402

import pgmm  # noqa: E402

WARM_UP = 8000  # rows
TWO_FACTORS = "y ~ x + (1 | a) + (1 | b)"
MAXIMAL = "y ~ a * b + (a * b | subject) + (a * b | item)"
VERBAGG = "yes ~ anger + gender + btype + situ + (1 | person) + (1 | item)"


def two_factors(a, b, rng, sd_a=1.0):
    x = rng.normal(size=len(a))
    eta = 0.8 * x - 0.5 + rng.normal(0, sd_a, a.max() + 1)[a] + rng.normal(size=b.max() + 1)[b]
    return pd.DataFrame({"a": a, "b": b, "x": x, "y": rng.binomial(1, 1 / (1 + np.exp(-eta)))})


def crossed(rows, first, second, rng):
    return two_factors(rng.integers(first, size=rows), rng.integers(second, size=rows), rng)


def nested(rows, rng):
    """Five rows in an inner group, and ten of those in an outer one."""
    return two_factors(np.arange(rows) // 5, np.arange(rows) // 50, rng)


def maximal(subjects, items, rng):
    """A two-by-two design in a Latin square, in which every effect varies by subject and item."""
    subject, item = np.divmod(np.arange(subjects * items), items)
    a, b = np.array(np.divmod((subject + item) % 4, 2)) - 0.5
    design, sds = np.column_stack([np.ones(len(a)), a, b, a * b]), np.array([1, 0.6, 0.5, 0.4])
    slopes = rng.normal(0, sds, (subjects, 4))[subject] + rng.normal(0, 0.7 * sds, (items, 4))[item]
    eta = (design * (slopes + np.array([0.3, 0.5, -0.4, 0.2]))).sum(axis=1)
    y = rng.binomial(1, 1 / (1 + np.exp(-eta)))
    return pd.DataFrame({"subject": subject, "item": item, "a": a, "b": b, "y": y})


def ours(formula, frame, method):
    fit = pgmm.fit(pgmm.models.glmm(formula, frame, "bernoulli"), method, progressbar=False)
    fit.summary()
    return fit


def glmm(formula, frame, repeats):
    import glmm

    return best(lambda: glmm.fit(frame, formula, "binomial", anova_test="Wald").loglik, repeats)


def gpboost(formula, frame, repeats):
    import gpboost

    def work():
        groups = frame[["a", "b"]].to_numpy()
        model = gpboost.GPModel("bernoulli_logit", group_data=groups, num_parallel_threads=1)
        model.fit(frame["y"].to_numpy(float), np.column_stack([np.ones(len(frame)), frame["x"]]))
        model.get_coef(std_err=True)
        return -model.get_current_neg_log_likelihood()

    return best(work, repeats)


def in_r(function, formula, frame, repeats):
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        frame.to_csv(file.name, index=False)
        repeats = 1 if "glmer" in function else repeats  # it takes many seconds
        work = f"system.time(summary(m <<- {function}({formula}, d, family = binomial)))[3]"
        script = (
            f"invisible(loadNamespace('{function.split('::')[0]}')); "
            f"d <- read.csv(commandArgs(TRUE)); t <- min(replicate({repeats}, {work})); "
            "cat(t, format(as.numeric(logLik(m)), digits = 12))"
        )
        command = [os.environ["RSCRIPT"], "-e", script, file.name]
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True)
    return tuple(float(word.replace("NA", "nan")) for word in output.split())


PEERS = {"glmm": glmm, "GPBoost": gpboost}
R_PEERS = {"glmer": partial(in_r, "lme4::glmer"), "glmmTMB": partial(in_r, "glmmTMB::glmmTMB")}


@dataclass(frozen=True)
class Case:
    formula: str
    simulate: object
    peers: tuple
    repeats: int = 1
    is_quick: bool = True


CASES = {
    "verbagg": Case(VERBAGG, lambda _: pgmm.models.load("verbagg"), ("glmmTMB", "glmer"), 3),
    "nested-2000": Case(TWO_FACTORS, partial(nested, 2000), ("glmm",), 5),
    "nested-200000": Case(TWO_FACTORS, partial(nested, 200_000), ("GPBoost",), is_quick=False),
    "5000x2000": Case(TWO_FACTORS, partial(crossed, 100_000, 5000, 2000), ("GPBoost",)),
    "20000x20000": Case(
        TWO_FACTORS, partial(crossed, 400_000, 20_000, 20_000), ("GPBoost",), is_quick=False
    ),
    "maximal-384": Case(MAXIMAL, partial(maximal, 24, 16), ("glmer",)),
    "maximal-1536": Case(MAXIMAL, partial(maximal, 48, 32), ("glmer",), is_quick=False),
}


def timed(name, case, rng):
    frame, peers = case.simulate(rng), PEERS | (R_PEERS if "RSCRIPT" in os.environ else {})
    times = {}
    for method in (pgmm.Laplace(), None):
        work = partial(ours, case.formula, frame, method)
        ours(case.formula, frame.head(WARM_UP), method)  # which compiles
        times[method] = best(work, case.repeats)
    (laplace, rough), (default, exact) = times.values()
    others = {p: peers[p](case.formula, frame, case.repeats) for p in case.peers if p in peers}
    for peer, (_, value) in others.items():
        # GPBoost's log determinant is random, and R's optimisers can stop short of the maximum.
        if peer == "GPBoost" or value > rough.log_marginal.value:
            agree(value, rough.log_marginal.value, 0.05 + 1e-4 * len(frame))
    peer = min(others, key=lambda peer: others[peer][0], default="not run")
    theirs = others[peer][0] if others else np.nan
    errors = (rough.log_marginal.error, exact.log_marginal.error, exact.log_marginal.mcse)
    return [name, laplace, default, peer, theirs, theirs / laplace, theirs / default, *errors]


def recovery(rng):
    """30,000 levels of three rows, crossed with 400."""
    frame = two_factors(np.arange(90_000) // 3, rng.integers(400, size=90_000), rng, sd_a=2.0)
    for method in (pgmm.Laplace(), None):
        tracemalloc.start()
        fit = ours(TWO_FACTORS, frame, method)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        sds = [f"{fit.estimates[k]:.3f} ± {fit.se[k]:.3f}" for k in ("sd_a", "sd_b")]
        yield [repr(fit.method), *sds, peak]


def posteriors(seed):
    model = pgmm.models.glmm(VERBAGG, pgmm.models.load("verbagg"), "bernoulli")
    options = {"random_seed": seed, "progressbar": False}
    tree = pgmm.posterior(model, **options)
    collapsed = tree.posterior.attrs["run_seconds"]  # like nutpie's time, without compiling
    nuts = pm.sample(model=model, chains=2, cores=1, nuts_sampler="nutpie", **options)
    runs = {
        "Collapsed()": (tree, collapsed),
        "nutpie": (nuts, nuts.posterior.attrs["sampling_time"]),
    }
    for name, (each, seconds) in runs.items():
        sizes = az.ess(each, var_names=["beta", "sd_person", "sd_item"]).to_dataset()
        least = min(float(x.min()) for x in sizes.values())
        least = min(least, each.posterior.attrs.get("effective_draws", np.inf))
        yield [name, float(seconds), least, least / seconds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join([*CASES, "recovery", "posterior"]))
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rscript")
    arguments = parser.parse_args()
    if arguments.rscript:
        os.environ["RSCRIPT"] = arguments.rscript
    quick = [name for name, case in CASES.items() if case.is_quick]
    chosen = arguments.cases or ([*CASES, "recovery", "posterior"] if arguments.all else quick)
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(arguments.seed)
    header = ["model", "Laplace(), s", "default, s", "peer", "its Laplace, s"]
    header += ["peer / Laplace()", "peer / default", "Laplace's error", "default's error", "mcse"]
    table(header, (timed(name, CASES[name], rng) for name in chosen if name in CASES))
    if "recovery" in chosen:
        print()
        table(["method", "sd of 30,000 (true 2)", "sd of 400 (true 1)", "peak MB"], recovery(rng))
    if "posterior" in chosen:
        print()
        header = ["VerbAgg's posterior", "seconds", "least effective draws", "a second"]
        table(header, posteriors(arguments.seed))


if __name__ == "__main__":
    main()
