"""``pgmm.posterior`` against nutpie on the models of zoo.py, and its calibration.

    python benchmarks/posterior.py [zoo] [single] [calibration] [--quick] [--seed 1] [--only NAME]

A rate is the least bulk effective size among the parameters, for each CPU second. Reading the
model, warming up and drawing the effects count, and compiling does not. A cold start is the first
answer of a process with empty caches, after its imports. Each runs on one thread.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from os import environ
from pathlib import Path
from time import process_time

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

QUICK = ("eight_schools", "crossed_binary", "glmm_100", "growth_mixture_unordered")
LONG = 5000  # draws a chain, in the run of nutpie that the answers are held to
REPEATS = 3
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


def summary(tree, names):
    """For each element: the bulk effective size, and two moments of its arcsinh with their errors.

    The arcsinh has moments even under a Cauchy prior.
    """
    drawn = np.arcsinh(tree["posterior"].to_dataset()[names])
    parts = [az.ess(drawn), drawn.mean(("chain", "draw")), drawn.std(("chain", "draw"))]
    parts += [az.mcse(drawn, method=moment) for moment in ("mean", "sd")]
    return np.array([np.concatenate([x[name].values.ravel() for name in names]) for x in parts])


def measure(program, name, seed):
    """In a new process: the cold start, the warm seconds and rates, and the answers."""
    warnings.simplefilter("ignore")
    model = as_pymc(MODELS[name](seed))
    names = [rv.name for rv in find_roles(model).parameters]
    if program == "fit":
        return {"cold": timed(pgmm.fit, model, progressbar=False)[0]}
    if program == "pgmm":
        cold = timed(pgmm.posterior, model, random_seed=0, progressbar=False)[0]
        models = [as_pymc(MODELS[name](seed)) for _ in range(REPEATS)]
        draw = partial(pgmm.posterior, progressbar=False)
        runs = [timed(draw, each, random_seed=seed + i) for i, each in enumerate(models)]
        checked = runs[0][1]
    else:
        compiling, compiled = timed(nutpie.compile_pymc_model, model)
        options = {"chains": 4, "cores": 1, "save_warmup": False, "progress_bar": False}
        runs = [timed(nutpie.sample, compiled, seed=seed, **options)]
        cold, checked = compiling + runs[0][0], runs[0][1]
        if runs[0][0] < 30:
            runs += [timed(nutpie.sample, compiled, seed=seed + i, **options) for i in (1, 2)]
            checked = nutpie.sample(compiled, draws=LONG, target_accept=0.95, seed=0, **options)
    rates = [summary(tree, names)[0].min() / seconds for seconds, tree in runs]
    found = {"cold": cold, "seconds": [seconds for seconds, _ in runs], "rate": np.median(rates)}
    return found | {"answers": summary(checked, names), "attrs": dict(checked["posterior"].attrs)}


def in_new_process(program, name, seed):
    with tempfile.TemporaryDirectory() as folder:
        caches = {"PGMM_CACHE": folder, "NUMBA_CACHE_DIR": folder}
        caches["PYTENSOR_FLAGS"] = f"base_compiledir={folder}"
        result = Path(folder) / "result"
        command = [__file__, "--measure", program, str(result), "--only", name, "--seed", str(seed)]
        subprocess.run([sys.executable, *command], env=environ | caches, check=True)
        return pickle.loads(result.read_bytes())


def run_zoo(names, seed):
    ratios = []

    def rows():
        for name in names:
            ours, fit, theirs = (in_new_process(p, name, seed) for p in ("pgmm", "fit", "nutpie"))
            (_, *a), (_, *b) = ours["answers"], theirs["answers"]
            z = np.abs(np.subtract(a[:2], b[:2]) / np.hypot(a[2:], b[2:])).max()
            ratios.append(ours["rate"] / theirs["rate"])
            sampler = ours["attrs"]["sampler"] + ("" if ours["attrs"]["sound"] else ", unsound")
            seconds = f"{min(ours['seconds']):.2f} to {max(ours['seconds']):.2f}"
            rates = f"{ours['rate']:,.0f}", f"{theirs['rate']:,.0f}", ratios[-1]
            colds = ours["cold"], fit["cold"], theirs["cold"]
            yield name, sampler, seconds, *rates, *colds, "-" if name in HAS_MODES else z

    header = ["model", "sampler", "seconds", "pgmm's rate", "nutpie's", "ratio", "cold: posterior"]
    table([*header, "fit", "nutpie", "largest z of a mean or sd"], rows())
    print(
        f"\nThe ratio's median is {np.median(ratios):.3g}, its worst {min(ratios):.3g} "
        f"and its best {max(ratios):.3g}."
    )


def run_single(names, seed):
    def rows():
        for name in names:
            ours = in_new_process("pgmm", name, seed)
            forms = name, f"{name}, non-centred"
            theirs = [in_new_process("nutpie", form, seed)["rate"] for form in forms]
            seconds = float(np.median(ours["seconds"]))
            yield name, seconds, f"{ours['rate']:,.0f}", *theirs, ours["rate"] / max(theirs)

    table(["data", "seconds", "pgmm's rate", "nutpie, centred", "non-centred", "ratio"], rows())


def simulated(structure, rng):
    """A model with data from its own prior, and the true values."""
    g, h = np.repeat(np.arange(15), 6), np.tile(np.arange(6), 15)
    x, width = rng.normal(size=len(g)), 1 + (structure != "one binary intercept")
    true = {"beta": rng.normal(size=2), "sd": np.abs(rng.normal(size=width))}
    true["z"] = rng.normal(size=15)
    second, is_crossed = rng.normal(size=15), structure == "crossed counts"

    def predictor(beta, sd, z, w):
        eta = beta[0] + beta[1] * x + sd[0] * z[g]
        return eta if width == 1 else eta + sd[1] * (w[h] if is_crossed else w[g] * x)

    eta = predictor(*true.values(), second)
    with pm.Model() as model:
        beta, sd = pm.Normal("beta", shape=2), pm.HalfNormal("sd", shape=width)
        z = pm.Normal("z", shape=15)
        w = pm.Normal("w", shape=6 if is_crossed else 15) if width > 1 else None
        if is_crossed:
            pm.Poisson(
                "y", pm.math.exp(predictor(beta, sd, z, w)), observed=rng.poisson(np.exp(eta))
            )
        else:
            y = rng.binomial(1, special.expit(eta))
            pm.Bernoulli("y", logit_p=predictor(beta, sd, z, w), observed=y)
    return model, true


def run_calibration(count, seed):
    """The true values' ranks among the draws must be uniform (Talts and others, 2018)."""

    def rows():
        for structure in ("one binary intercept", "binary slopes", "crossed counts"):
            rng, ranks, sound = np.random.default_rng(seed), [], 0
            for _ in range(count):
                model, true = simulated(structure, rng)
                options = {"draws": 500, "log_likelihood": False, "progressbar": False}
                drawn = pgmm.posterior(model, random_seed=rng, **options)["posterior"]
                below = [(drawn[k] < x).mean(("chain", "draw"))[:2] for k, x in true.items()]
                ranks, sound = [*ranks, np.concatenate(below)], sound + drawn.attrs["sound"]
            least = stats.kstest(ranks, "uniform", axis=0).pvalue.min()
            covered = (np.abs(np.array(ranks) - 0.5) < 0.45).mean()
            yield structure, count, sound, min(1.0, least * len(ranks[0])), covered

    table(["structure", "data sets", "sound", "p of uniform ranks", "90% intervals cover"], rows())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="zoo, single or calibration; by default all")
    parser.add_argument("--quick", action="store_true", help="a few models, and few data sets")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=MODELS, metavar="NAME")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    one_thread()
    if options.measure:
        program, path = options.measure
        Path(path).write_bytes(pickle.dumps(measure(program, options.only[0], options.seed)))
        return
    every = [make.__name__ for make in zoo.MODELS]
    for part in options.parts or ("zoo", "single", "calibration"):
        if part == "zoo":
            run_zoo(options.only or (QUICK if options.quick else every), options.seed)
        elif part == "single":
            run_single(options.only or (["epil"] if options.quick else SINGLE), options.seed)
        else:
            run_calibration(40 if options.quick else 500, options.seed)
        print()


if __name__ == "__main__":
    main()
