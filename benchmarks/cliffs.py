"""Cliffs: models that take far longer than their neighbours, and verbs that crash on them.

python benchmarks/cliffs.py named [NAME ...]          # the known ones
python benchmarks/cliffs.py sweep [--models 300] [--record FILE]
python benchmarks/cliffs.py sweep --seeds 17 42       # only those models

Times are processor times without compiling. A unit is the time of a binary fit with one intercept
on 100,000 rows. A sweep adds each model to its record as it ends, and skips those already there.
"""

import argparse
import json
import signal
import tempfile
import time
import traceback
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from common import FORMULA, one_thread, simulate, table
from pgmm.models import glmm
from random_models import SLOPE, TRIALS, RandomModel
from rich.console import Console
from rich.progress import track
from scipy.special import expit, softmax

import pgmm
from pgmm.kernel.codegen.program import compile_seconds

CLIFF = 10  # times the neighbours' median
NEIGHBOURS = 5
UNNOTICED = 0.05  # seconds, below which a neighbour's time counts as this
QUIET = {"progressbar": False}
SEEDED = QUIET | {"random_seed": 1}


def timed(work):
    """Processor seconds without compiling, those of compiling, and the result."""
    began = np.array([time.process_time(), time.perf_counter(), compile_seconds()])
    result = work()
    busy, wall, compiling = [time.process_time(), time.perf_counter(), compile_seconds()] - began
    return busy * (1 - compiling / wall), busy * compiling / wall, result


def fitted(formula, frame, family="bernoulli", **options):
    fit = pgmm.fit(glmm(formula, frame, family, **options), **QUIET)
    fit.summary()
    return fit


def unit():
    frame = simulate(100_000, "bernoulli")
    return min(timed(partial(fitted, FORMULA, frame))[0] for _ in range(5))


# Each named cliff makes its data from a seed, and returns the work, which returns a status.


def singular_categorical(seed):
    rng, frame = np.random.default_rng(seed), simulate(100_000, "bernoulli", seed=seed)
    eta = frame.a / 2 + 0.7 * rng.normal(size=10_000)[frame.g.factorize()[0]]
    utility = np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(len(frame), 3))
    frame["y"] = utility.argmax(axis=1).astype(str)

    def work():
        fit = fitted(FORMULA, frame, "categorical")
        fit.predict()
        return fit.status

    return work


def slopes(seed, count, clusters, rows, sds, bar="|"):
    """A formula and binary data, in which the first effects have these ``sds``."""
    rng = np.random.default_rng(seed)
    g, x = np.arange(rows) % clusters, rng.normal(size=(rows, count))
    effects = rng.normal(size=(clusters, 1 + count)) * np.pad(sds, (0, 1 + count - len(sds)))
    eta = effects[g, 0] + (x * (0.3 / count**0.5 + effects[g, 1:])).sum(axis=1)
    frame = pd.DataFrame(x).add_prefix("x")
    terms = " + ".join(frame)
    frame = frame.assign(y=rng.binomial(1, expit(eta)), g=g.astype(str))
    return f"y ~ {terms} + (1 + {terms} {bar} g)", frame


def five_effects(seed):
    formula, frame = slopes(seed, 4, 200, 4000, [1.0])
    return lambda: fitted(formula, frame).status


def many_uncorrelated_slopes(seed):
    formula, frame = slopes(seed, 41, 40, 4000, [1.0, *[0.3] * 20], "||")
    return lambda: fitted(formula, frame).status


def mixed_logit(seed, people=100, tasks=10, options=3, tastes=20):
    rng, person = np.random.default_rng(seed), np.repeat(np.arange(people), tasks)
    x = rng.normal(size=(len(person), options, tastes))
    true = rng.normal(0, 0.3, tastes) + rng.normal(0, 0.3, (people, tastes))
    choice = rng.multinomial(1, softmax(np.matvec(x, true[person]), axis=1)).argmax(axis=1)

    def work():
        with pm.Model() as model:
            mean, sd = pm.Normal("mean", 0, 2, shape=tastes), pm.HalfNormal("sd", 1, shape=tastes)
            taste = pm.Normal("taste", mean, sd, shape=(people, tastes))
            utility = (x * taste[person][:, None]).sum(axis=2)
            pm.Categorical("choice", logit_p=utility, observed=choice)
        fit = pgmm.fit(model, **QUIET)
        fit.summary()
        return fit.status

    return work


def idle_zero_posterior(seed):
    frame = simulate(400, "poisson", 40, seed)

    def work():
        model = glmm("y ~ a + (1 | g)", frame, "poisson", zero="~ (1 | g)")
        return "sound" if pgmm.posterior(model, **SEEDED)["posterior"].attrs["sound"] else "unsound"

    return work


def fixed_factor(seed):
    frame = simulate(100_000, "bernoulli", seed=seed)
    frame["level"] = pd.Categorical(np.random.default_rng(seed + 1).integers(4000, size=len(frame)))

    def work():
        fit = fitted("y ~ a + level + (1 | g)", frame)
        fit.predict()
        fit.confint(**QUIET)
        return fit.status

    return work


NAMED = {  # each with its target in units
    fixed_factor: 500,
    singular_categorical: 40,
    five_effects: 40,
    mixed_logit: 200,
    many_uncorrelated_slopes: 200,
    idle_zero_posterior: 200,
}


def named(names, seed):
    one = unit()
    print(f"A unit is {one:.3f} s.\n")

    def row(cliff):
        seconds, compiling, status = timed(cliff(seed))
        return cliff.__name__.replace("_", " "), status, compiling, seconds, seconds / one

    rows = ((*row(x), NAMED[x]) for x in NAMED if x.__name__ in names or not names)
    table(["Work", "status", "compile, s", "s", "units", "target"], rows)


class TooLong(BaseException):
    """No handler of ordinary errors catches it."""


def attempt(work, limit):
    """A record of the time and of any trouble, and the result."""

    def stop(*_):
        spent = time.process_time() - began
        if spent * (1 - (compile_seconds() - compiled) / (time.perf_counter() - wall)) > limit:
            raise TooLong

    def guarded():
        try:
            signal.setitimer(signal.ITIMER_PROF, limit, 1)
            return work(), None
        except TooLong:
            return None, ("stopped", "")
        except Exception as error:
            *_, last = frames = traceback.extract_tb(error.__traceback__)
            is_ours = isinstance(error, ValueError) and last.line.startswith("raise ")
            if is_ours and "site-packages" not in last.filename:
                return None, ("refused", str(error))
            places = ", ".join(f"{Path(x.filename).name}:{x.lineno}" for x in frames[:2:-1])
            return None, ("crash", f"{error!r} in {places}")
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    began, wall, compiled = time.process_time(), time.perf_counter(), compile_seconds()
    signal.signal(signal.SIGPROF, stop)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seconds, compiling, (result, trouble) = timed(guarded)
    for warning in (x for x in caught if x.category is RuntimeWarning and not trouble):
        trouble = "warning", f"{warning.message} in {Path(warning.filename).name}:{warning.lineno}"
    return {"seconds": seconds, "compiling": compiling, "trouble": trouble}, result


def verbs(fit, data, folder):
    path = Path(folder) / "fit.nc"
    return {
        "print": lambda: str(fit),
        "summary": fit.summary,
        "anova": fit.anova,
        "means": partial(fit.means, "f"),
        "contrasts": partial(fit.contrasts, "arm"),
        "population means": partial(fit.means, "arm", cluster="population"),
        "trends": partial(fit.trends, "x"),
        "predict": fit.predict,
        "predict rows": partial(fit.predict, data.head()),
        "predict new": partial(fit.predict, data.head().assign(g="new"), cluster="either"),
        "confint": partial(fit.confint, **QUIET),
        "robust": partial(fit.summary, robust=True),
        "effects": fit.effects,
        "residuals": partial(fit.residuals, 50, **SEEDED),
        "r2": lambda: (fit.r2, fit.icc),
        "check": partial(fit.check, 50, **SEEDED),
        "influence": partial(fit.influence, **QUIET),
        "smooths": fit.smooths,
        "save": lambda: (fit.save(path), pgmm.load(path).summary())[1],
    }


def doubt_of_fit(fit, model):
    """What a fit of well-behaved data should not say."""
    if fit.status == "failed":
        return " ".join(fit.messages)
    if fit.status != "converged":
        return None
    for name, x in fit.estimates.items():
        x, se = np.asarray(x), np.asarray(fit.se[name])
        if not np.isfinite(x + se).all():
            return f"converged, but {name} or its error is not finite"
        if name.startswith("sd_") and (x < 1e-3).any():
            return f"converged, but {name} is {x.min():.1g}"
        if name.startswith("corr_") and x.ndim == 2 and np.linalg.eigvalsh(x)[0] < 1e-5:
            return f"converged, but {name} is singular"
    if model.family != "categorical" and not model.zero:
        row = fit.summary().loc["beta[x]"]
        if abs(row["estimate"] - SLOPE) > 5 * row["se"]:
            return f"the slope of {SLOPE} is put at {row['estimate']:.2f} ± {row['se']:.2f}"
    return None


def doubt_of_table(verb, results, y):
    """What the table of a sound fit should not hold."""
    found = results[verb]
    is_of_means = verb.startswith(("predict", "means", "population", "contrasts", "anova"))
    if is_of_means and found.isna().any(axis=None):
        return "NaN in " + ", ".join(found.columns[found.isna().any()])
    if "lower" in found:
        centre = found["mean" if "mean" in found else "estimate"]
        if (np.maximum(found["lower"] - centre, centre - found["upper"]) > 1e-9).any():
            return "an estimate lies outside its interval"
    if verb == "predict" and len(found) == len(y):
        gap = y.mean() - found["mean"].mean()
        if abs(gap) > 5 * y.std() / len(y) ** 0.5:
            return f"the predictions are off by {gap:.2g} on average"
    twin = {"predict rows": "predict", "save": "summary"}.get(verb)
    if results.get(twin) is not None:
        other = results[twin].select_dtypes("number").head(len(found))
        if not np.allclose(found[other.columns], other, 1e-3, 1e-6, equal_nan=True):
            return f"it differs from {twin}"
    return None


def examine(model, limit):
    """The record of each verb."""
    data = model.data()
    record, fit = attempt(lambda: pgmm.fit(model.declare(data), **QUIET), 3 * limit)
    if fit is None:
        return {"fit": record}
    records, results = {"fit": record | {"status": fit.status}}, {}
    if doubt := doubt_of_fit(fit, model):
        records["fit"]["trouble"] = "doubt", doubt
    y = data["y"] / TRIALS if model.family.endswith("binomial") else data["y"]
    with tempfile.TemporaryDirectory() as folder:
        for name, work in verbs(fit, data, folder).items():
            records[name], found = attempt(work, limit)
            results[name] = found
            is_table = isinstance(found, pd.DataFrame) and fit.status in ("converged", "boundary")
            if is_table and (doubt := doubt_of_table(name, results, y)):
                records[name]["trouble"] = "doubt", doubt
    return records


def cliffs(records):
    """Each time that is far above that of the nearest models, scaled up to as many rows."""
    models = {seed: RandomModel.draw(seed) for seed in records}
    for seed, model in models.items():
        nearest = sorted((x for x in models.values() if x is not model), key=model.distance)
        for verb, record in records[seed].items():
            times = [
                found["seconds"] * max(1, model.rows / other.rows)
                for other in nearest
                if (found := records[other.seed].get(verb)) and not _is_refused(found)
            ]
            usual = float(np.median(np.maximum(times[:NEIGHBOURS] or np.inf, UNNOTICED)))
            is_stopped = record["trouble"] and record["trouble"][0] == "stopped"
            if record["seconds"] > CLIFF * usual or is_stopped:
                seconds = f"{'over ' * bool(is_stopped)}{record['seconds']:.1f}"
                yield record["seconds"] / usual, seed, _cell(model), verb, seconds, usual


def _is_refused(record):
    return bool(record["trouble"]) and record["trouble"][0] in ("refused", "crash")


def _cell(text):
    return str(text).replace("|", r"\|").replace("\n", " ")[:200]


def report(records):
    every = [(seed, verb, x) for seed, found in records.items() for verb, x in found.items()]
    statuses = Counter(found["fit"].get("status", "without a fit") for found in records.values())
    minutes = [sum(x[key] for _, _, x in every) / 60 for key in ("seconds", "compiling")]
    counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    print(f"{len(records)} models: {counts}.")
    print(
        "The {:,} calls took {:.1f} minutes, and {:.1f} to compile.\n".format(len(every), *minutes)
    )
    faults = [
        (x["trouble"][0], seed, _cell(RandomModel.draw(seed)), verb, _cell(x["trouble"][1]))
        for seed, verb, x in every
        if x["trouble"] and x["trouble"][0] not in ("stopped", "refused")
    ]
    table(["Fault", "seed", "model", "verb", "message"], sorted(faults))
    print()
    header = ["Times its neighbours", "seed", "model", "verb", "s", "neighbours, s"]
    table(header, sorted(cliffs(records), reverse=True))


def warm_up():
    """Numba compiles the sparse factors, and `timed` does not see that."""
    for term in ("pedigree", "matern(z, w)"):
        model = RandomModel(0, "gaussian", term, 120, 4, "all", None, None)
        pgmm.fit(model.declare(model.data()), **QUIET).predict()


def sweep(seeds, path, limit):
    lines = path.read_text().splitlines() if path and path.exists() else []
    records = dict(map(json.loads, lines))
    left = [seed for seed in seeds if seed not in records]
    if left:
        warm_up()
    for seed in track(left, "Models", console=Console(stderr=True), transient=True):
        records[seed] = examine(RandomModel.draw(seed), limit)
        if path:
            with path.open("a") as file:
                print(json.dumps([seed, records[seed]]), file=file)
    report(records)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["named", "sweep"])
    parser.add_argument("names", nargs="*", help="of the named cliffs; by default all")
    parser.add_argument("--seed", type=int, default=0, help="of their data, or the first model")
    parser.add_argument("--models", type=int, default=300)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--record", type=Path)
    parser.add_argument("--limit", type=float, default=10, help="seconds a verb; thrice for fit")
    options = parser.parse_args()
    one_thread()
    warnings.simplefilter("ignore")
    if options.part == "named":
        named(options.names, options.seed)
    else:
        seeds = options.seeds or range(options.seed, options.seed + options.models)
        sweep(seeds, options.record, options.limit)


if __name__ == "__main__":
    main()
