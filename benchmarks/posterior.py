"""``pgmm.posterior`` against nutpie on the models of zoo.py, and its calibration.

    python benchmarks/posterior.py [zoo] [single] [refits] [calibration] [--quick] [--keep FOLDER]

A rate is the least bulk effective size among the parameters, for each CPU second. Reading the
model, warming up and drawing the effects count, and compiling does not. A cold start is the first
answer of a process with empty caches, after its imports. nutpie's is less than that, because it
keeps what it compiled for the models before. Each runs on one thread.
"""

import argparse
import pickle
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from os import environ
from pathlib import Path
from time import process_time

CACHES = tempfile.TemporaryDirectory()  # which the compilers must know of when they are imported
environ |= {"PGMM_CACHE": CACHES.name, "NUMBA_CACHE_DIR": CACHES.name}
environ["PYTENSOR_FLAGS"] = f"base_compiledir={CACHES.name}"

# ruff: noqa: E402
import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import zoo
from common import one_thread, table
from scipy import special, stats

import pgmm
from pgmm.structure.pymc.entry import as_pymc
from pgmm.structure.pymc.roles import find_roles

PARTS = ("zoo", "single", "refits", "calibration")
QUICK = ("eight_schools", "crossed_binary", "glmm_100", "growth_mixture_unordered")
LONG = 5000  # draws a chain, in the run of nutpie that the answers are held to
SOME = 5  # levels of each effect, whose answers are compared
HAS_MODES = ("growth_mixture_unordered",)  # which nutpie's chains do not weigh


def one_effect(name, seed, centred=True):
    """A random intercept, on two trials and on 5,000 simulated clusters of five."""
    if name == "toenail":
        data = pgmm.models.load(name)
        drug, time = data["treatment"] == "terbinafine", data["time"]
        columns, cluster, y = [drug, time, drug * time], data["patient"], data["severe"]
    elif name == "epil":
        data = pgmm.models.load(name)
        drug, base = data["trt"] == "progabide", data["lbase"]
        columns = [base, drug, data["lage"], data["V4"], base * drug]
        cluster, y = data["subject"], data["seizures"]
    else:
        rng, cluster = np.random.default_rng(seed), np.repeat(np.arange(5000), 5)
        columns = rng.normal(size=(3, len(cluster)))
        eta = [0.5, -0.3, 0.2] @ columns - 0.5 + rng.normal(size=5000)[cluster]
        y = rng.binomial(1, special.expit(eta))
    design, (cluster, labels) = np.column_stack([np.ones(len(y)), *columns]), pd.factorize(cluster)
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 5, shape=design.shape[1])
        sd, count = pm.HalfNormal("sd", 5 if name == "toenail" else 2), len(labels)
        u = pm.Normal("u", 0, sd, shape=count) if centred else sd * pm.Normal("z", shape=count)
        eta = pm.math.dot(design, beta) + u[cluster]
        if name == "epil":
            pm.Poisson("y", pm.math.exp(eta), observed=np.asarray(y))
        else:
            pm.Bernoulli("y", logit_p=eta, observed=np.asarray(y))
    return model


SINGLE = ("toenail", "epil", "5,000 clusters of 5")
MODELS = {make.__name__: make for make in zoo.MODELS}
MODELS |= {name: partial(one_effect, name) for name in SINGLE}
MODELS |= {f"{name}, non-centred": partial(one_effect, name, centred=False) for name in SINGLE}


def timed(work, *arguments, **options):
    began = process_time()
    result = work(*arguments, **options)
    return process_time() - began, result


def summary(drawn, names):
    """For each element: the bulk effective size, and two moments of its arcsinh with their errors.

    The arcsinh has moments even under a Cauchy prior.
    """
    drawn = np.arcsinh(drawn[names])
    parts = [az.ess(drawn), drawn.mean(("chain", "draw")), drawn.std(("chain", "draw"))]
    parts += [az.mcse(drawn, method=moment) for moment in ("mean", "sd")]
    return np.array([np.concatenate([x[name].values.ravel() for name in names]) for x in parts])


def checked_names(model):
    """The parameters; and with them the effects, of which only the first few are compared."""
    roles = find_roles(model)
    return [rv.name for rv in roles.parameters], [rv.name for rv in roles.effects]


def measure(program, name, options):
    """The cold start, the warm seconds and rates, and the answers."""
    warnings.simplefilter("ignore")
    seed = options.seed
    model = as_pymc(MODELS[name](seed))
    if program == "fit":
        return {"cold": timed(pgmm.fit, model, progressbar=False)[0]}
    if program == "pgmm":
        cold = timed(pgmm.posterior, model, random_seed=0, progressbar=False)[0]
        models = [as_pymc(MODELS[name](seed)) for _ in range(options.repeats)]
        draw = partial(pgmm.posterior, progressbar=False)
        runs = [timed(draw, each, random_seed=seed + i) for i, each in enumerate(models)]
        checked = runs[0][1]
    else:
        compiling, compiled = timed(nutpie.compile_pymc_model, model)
        sample = partial(nutpie.sample, chains=4, cores=1, save_warmup=False, progress_bar=False)
        runs = [timed(sample, compiled, seed=seed)]
        cold, checked = compiling + runs[0][0], runs[0][1]
        if options.long:
            checked = sample(compiled, draws=LONG, target_accept=0.95, seed=0)
    parameters, effects = checked_names(model)
    rates = [summary(x["posterior"].dataset, parameters)[0].min() / seconds for seconds, x in runs]
    drawn = checked["posterior"].to_dataset()
    first = {dim: slice(SOME) for x in effects for dim in drawn[x].dims[2:3]}
    answers = summary(drawn, parameters), summary(drawn.isel(first), effects)
    found = {"cold": cold, "seconds": [seconds for seconds, _ in runs], "rate": np.median(rates)}
    return found | {"answers": np.hstack(answers), "attrs": dict(checked["posterior"].attrs)}


def from_cold(program, name, options):
    """Measure in a copy of this process, which has imported everything and compiled nothing."""
    for path in Path(CACHES.name).rglob("*"):
        if path.is_file():
            path.unlink()
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(measure, program, name, options).result()


def by_nutpie(names, options):
    """One copy of this process takes the models in turn, so it compiles their shared parts once."""
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        for name in names:
            kept = options.keep and options.keep / f"{name} {options.seed} {options.long}.pickle"
            if kept and kept.exists():
                yield pickle.loads(kept.read_bytes())
                continue
            found = pool.submit(measure, "nutpie", name, options).result()
            if kept:
                kept.parent.mkdir(exist_ok=True)
                kept.write_bytes(pickle.dumps(found))
            yield found


def largest_z(ours, theirs):
    (_, *a), (_, *b) = ours["answers"], theirs["answers"]
    return np.nanmax(np.abs(np.subtract(a[:2], b[:2]) / np.hypot(a[2:], b[2:])))


def run_zoo(names, options):
    ratios = {"effective draws a second": {}, "cold posterior": {}, "cold fit": {}}

    def rows():
        for name, theirs in zip(names, list(by_nutpie(names, options)), strict=True):
            ours, fit = (from_cold(program, name, options) for program in ("pgmm", "fit"))
            colds = ours["cold"], fit["cold"], theirs["cold"]
            found = ours["rate"] / theirs["rate"], colds[2] / colds[0], colds[2] / colds[1]
            for each, ratio in zip(ratios.values(), found, strict=True):
                each[name] = ratio
            sampler = ours["attrs"]["sampler"] + ("" if ours["attrs"]["sound"] else ", unsound")
            seconds = max(ours["seconds"])
            rates = f"{ours['rate']:,.0f}", f"{theirs['rate']:,.0f}", found[0]
            z = "-" if name in HAS_MODES else largest_z(ours, theirs)
            yield name, sampler, seconds, *rates, *colds, z

    header = ["model", "sampler", "seconds", "pgmm's rate", "nutpie's", "ratio", "cold: posterior"]
    table([*header, "fit", "nutpie", "largest z of a mean or sd"], rows())
    print()
    table(
        ["times as fast as nutpie", "median", "worst", "on", "best"],
        (
            (what, np.median([*x.values()]), min(x.values()), min(x, key=x.get), max(x.values()))
            for what, x in ratios.items()
        ),
    )


def run_single(names, options):
    def rows():
        forms = [form for name in names for form in (name, f"{name}, non-centred")]
        rates = np.reshape([found["rate"] for found in by_nutpie(forms, options)], (-1, 2))
        for name, theirs in zip(names, rates, strict=True):
            ours = from_cold("pgmm", name, options)
            seconds = float(np.median(ours["seconds"]))
            yield name, seconds, f"{ours['rate']:,.0f}", *theirs, ours["rate"] / max(theirs)

    table(["data", "seconds", "pgmm's rate", "nutpie, centred", "non-centred", "ratio"], rows())


STRUCTURES = ("one binary intercept", "binary slopes", "crossed counts")
CLUSTER, ITEM = np.repeat(np.arange(15), 6), np.tile(np.arange(6), 15)


def predictor(structure, x, rows, beta, sd, z, w):
    eta = beta[0] + beta[1] * x[rows] + sd[0] * z[CLUSTER[rows]]
    if structure == "binary slopes":
        return eta + sd[1] * w[CLUSTER[rows]] * x[rows]
    return eta + sd[1] * w[ITEM[rows]] if structure == "crossed counts" else eta


def simulated(structure, rng):
    """A covariate and a response from the model's own prior, and the true values."""
    x, width = rng.normal(size=len(CLUSTER)), 1 + (structure != "one binary intercept")
    true = {"beta": rng.normal(size=2), "sd": np.abs(rng.normal(size=width))}
    true["z"] = rng.normal(size=15)
    eta = predictor(structure, x, slice(None), *true.values(), rng.normal(size=15))
    is_counts = structure == "crossed counts"
    return x, rng.poisson(np.exp(eta)) if is_counts else rng.binomial(1, special.expit(eta)), true


def declared(structure, x, y, rows=slice(None)):
    width, is_counts = 1 + (structure != "one binary intercept"), structure == "crossed counts"
    with pm.Model() as model:
        beta, sd = pm.Normal("beta", shape=2), pm.HalfNormal("sd", shape=width)
        z = pm.Normal("z", shape=15)
        w = pm.Normal("w", shape=6 if is_counts else 15) if width > 1 else None
        eta = predictor(structure, x, rows, beta, sd, z, w)
        if is_counts:
            pm.Poisson("y", pm.math.exp(eta), observed=y[rows])
        else:
            pm.Bernoulli("y", logit_p=eta, observed=y[rows])
    return model


def run_refits(seed):
    """A cluster's predictive density is the evidence with it, over the evidence without it."""

    def rows():
        for structure in STRUCTURES:
            rng = np.random.default_rng(seed)
            x, y, _ = simulated(structure, rng)
            options = {"random_seed": rng, "progressbar": False}
            unit = CLUSTER if structure == "crossed counts" else True
            tree = pgmm.posterior(declared(structure, x, y), log_likelihood=unit, **options)
            without = (declared(structure, x, y, np.flatnonzero(i != CLUSTER)) for i in range(15))
            refits = [pgmm.log_evidence(model, **options) for model in without]
            whole = pgmm.log_evidence(declared(structure, x, y), draws=25_000, **options)
            exact = whole.value - np.array([refit.value for refit in refits])
            loo, noise = az.loo(tree, pointwise=True), max(refit.mcse for refit in refits)
            gap = np.abs(loo.elpd_i.values - exact).max()
            yield structure, f"{loo.elpd:.2f}", f"{exact.sum():.2f}", gap, noise

    table(["structure", "az.loo", "refits", "largest gap of a cluster", "a refit's mcse"], rows())


def run_calibration(count, seed):
    """The true values' ranks among the draws must be uniform (Talts and others, 2018)."""

    def rows():
        for structure in STRUCTURES:
            rng, ranks, sound = np.random.default_rng(seed), [], 0
            for _ in range(count):
                *data, true = simulated(structure, rng)
                options = {"draws": 500, "log_likelihood": False, "progressbar": False}
                drawn = pgmm.posterior(declared(structure, *data), random_seed=rng, **options)[
                    "posterior"
                ]
                below = [(drawn[k] < x).mean(("chain", "draw"))[:2] for k, x in true.items()]
                ranks, sound = [*ranks, np.concatenate(below)], sound + drawn.attrs["sound"]
            least = stats.kstest(ranks, "uniform", axis=0).pvalue.min()
            covered = (np.abs(np.array(ranks) - 0.5) < 0.45).mean()
            yield structure, count, sound, min(1.0, least * len(ranks[0])), covered

    table(["structure", "data sets", "sound", "p of uniform ranks", "90% intervals cover"], rows())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", choices=PARTS, help="by default the first two")
    parser.add_argument("--quick", action="store_true", help="a few models, and few data sets")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=MODELS, metavar="NAME")
    parser.add_argument("--repeats", type=int, default=1, help="warm runs of pgmm")
    parser.add_argument("--sets", type=int, default=500, help="data sets for the calibration")
    parser.add_argument("--long", action="store_true", help="check against a long run of nutpie")
    parser.add_argument("--keep", type=Path, help="a folder that keeps nutpie's figures")
    options = parser.parse_args()
    one_thread()
    every = [make.__name__ for make in zoo.MODELS]
    # The cold starts come first, while this process has compiled nothing.
    for part in (part for part in PARTS if part in (options.parts or PARTS[:2])):
        if part == "zoo":
            run_zoo(options.only or (QUICK if options.quick else every), options)
        elif part == "single":
            run_single(options.only or (["epil"] if options.quick else SINGLE[:2]), options)
        elif part == "refits":
            run_refits(options.seed)
        else:
            run_calibration(40 if options.quick else options.sets, options.seed)
        print()


if __name__ == "__main__":
    main()
