"""Fields and many slopes: fits, and posteriors beside the stored long runs of NUTS.

python benchmarks/fields.py                # the fits
python benchmarks/fields.py --posteriors   # and the posteriors, which take several minutes
"""

import argparse
import json
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import best, one_thread, table
from peers import glmm

import pgmm

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))
import field_models  # noqa: E402

LONG_RUNS = json.loads((TESTS / "data" / "field_posteriors.json").read_text())


def binary_slopes(slopes, seed=0):
    """200 clusters of 20 rows, with an intercept of sd 1 and slopes of sd 0.5."""
    rng = np.random.default_rng(seed)
    g, x = np.repeat(np.arange(200), 20), rng.normal(size=(4000, slopes))
    effects = 0.3 + rng.normal(size=(200, 1 + slopes)) * np.append(1, np.full(slopes, 0.5))
    eta = effects[g, 0] + (x * effects[g, 1:]).sum(axis=1)
    frame = pd.DataFrame(x).add_prefix("x")
    terms = " + ".join(frame)
    frame = frame.assign(y=rng.binomial(1, 1 / (1 + np.exp(-eta))), g=g.astype(str))
    return f"y ~ {terms} + (1 + {terms} | g)", frame


def fit_formula(formula, frame):
    fit = pgmm.fit(pgmm.models.glmm(formula, frame, "bernoulli"), progressbar=False)
    fit.summary()
    return fit


def slopes():
    for count in (2, 3, 5):
        formula, frame = binary_slopes(count)
        ours, fit = best(partial(fit_formula, formula, frame), 2)
        theirs, _ = best(partial(glmm, formula, frame, "binomial", 1), 2)
        yield count, repr(fit.method), fit.log_marginal.error, ours, theirs, ours / theirs


def fits():
    for name in [name for name in LONG_RUNS if name != "binary_slopes"]:
        model = getattr(field_models, name)()
        seconds, fit = best(partial(pgmm.fit, model, progressbar=False), 2)
        yield name, repr(fit.method), fit.status, fit.log_marginal.mcse, seconds


def posteriors():
    for name, long_run in LONG_RUNS.items():
        began = time.perf_counter()
        tree = pgmm.posterior(getattr(field_models, name)(), random_seed=1, progressbar=False)
        seconds, attrs, gaps = time.perf_counter() - began, tree["posterior"].attrs, []
        for variable, found in long_run["variables"].items():
            mean, sd, mcse = (np.array(found[key]) for key in ("mean", "sd", "mcse_mean"))
            ours = tree["posterior"][variable].mean(["chain", "draw"]).values.ravel()[: len(mean)]
            gaps += list(abs(ours - mean) / np.sqrt(mcse**2 + sd**2 / attrs["effective_draws"]))
        sampler, worth = attrs["sampler"], attrs["effective_draws"]
        yield name, sampler, attrs["sound"], worth, len(gaps), float(max(gaps)), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriors", action="store_true")
    arguments = parser.parse_args()
    one_thread()
    warnings.simplefilter("ignore")
    table(["binary slopes", "method", "error", "pgmm, s", "glmm Laplace, s", "ratio"], slopes())
    print()
    table(["model", "method", "status", "mcse", "fit, s"], fits())
    if arguments.posteriors:
        print()
        header = ["model", "sampler", "sound", "effective draws", "means", "largest gap, mcse", "s"]
        table(header, posteriors())
