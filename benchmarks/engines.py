"""One model on each path of the plan: CPU time, and answers to hold a later version to.

python benchmarks/engines.py [PATTERN] [--save FILE] [--against FILE]

Fits are by maximum likelihood on one thread, with the kernel compiled. Beside a saved run, it shows
the ratio of the times and the largest changes: of an estimate in standard errors, of a standard
error as a share of itself, and of the log likelihood.
"""

import argparse
import json
import re
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import one_thread, table

import pgmm

BUDGET = 0.4  # seconds of repeats for a quick case


def simulated(formula, family, rows, levels, sds, nested=False, covariates=4):
    """``levels`` of the factors a, b and c, whose intercepts and then slopes have these ``sds``."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, covariates))
    frame = pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(covariates)])
    eta = 0.5 * x[:, 0] - 0.3
    for name, count, own in zip("abc", levels, sds, strict=False):
        frame[name] = np.arange(rows) * count // rows if nested else rng.integers(count, size=rows)
        effects = rng.normal(0, own, (count, len(own)))[frame[name]]
        eta += effects[:, 0] + (effects[:, 1:] * x[:, : len(own) - 1]).sum(axis=1)
    frame["y"] = {
        "bernoulli": lambda: rng.binomial(1, 1 / (1 + np.exp(-eta))),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "gaussian": lambda: eta + rng.normal(size=rows),
    }[family]()
    return partial(pgmm.models.glmm, f"y ~ {formula}", frame, family)


def example(name, formula, family):
    return partial(pgmm.models.glmm, formula, pgmm.models.load(name), family)


def cases():
    two = "x1 + (1 | a) + (1 | b)"
    one, slope = [[1.0]] * 3, [[1.0, 0.5]] * 2
    many = " + ".join(f"x{j + 1}" for j in range(20))
    yield "toenail", lambda: pgmm.models.toenail, (None, pgmm.Laplace(), pgmm.GVA())
    gaussian = {
        "intercept": ("x1 + (1 | a)", 200, [20], one),
        "slope": ("x1 + (x1 | a)", 200, [20], slope),
        "small crossed": (two, 300, [20, 10], one),
        "crossed slopes": ("x1 + (x1 | a) + (x1 | b)", 2000, [60, 30], slope),
        "large crossed": (two, 40_000, [2000, 700], one),
    }
    for name, (formula, *design) in gaussian.items():
        yield f"Gaussian {name}", partial(simulated, formula, "gaussian", *design), (None,)
    both = (None, pgmm.Laplace())
    designs = {
        "100,000 rows": ("x1 + (1 | a)", 100_000, [10_000], one),
        "slope": ("x1 + (x1 | a)", 2000, [100], slope),
        "three effects": ("x1 + (x1 + x2 | a)", 4000, [200], [[1, 0.6, 0.5]]),
        "five effects": ("x1 + (x1 + x2 + x3 + x4 || a)", 1000, [50], [[1, 0.7, 0.7, 0.7, 0.7]]),
        "nested": (two, 2000, [400, 40], one, True),
        "three levels": (f"{two} + (1 | c)", 2000, [400, 80, 16], one, True),
        "small crossed": (two, 600, [40, 15], one),
        "crossed slopes": ("x1 + (x1 | a) + (x1 | b)", 1500, [50, 30], slope),
        "many coefficients": (f"{many} + (1 | a) + (1 | b)", 4000, [200, 30], one, False, 20),
        "dense crossed": (two, 12_000, [800, 300], one),
        "large crossed": (two, 40_000, [2500, 1200], one),
    }
    for name, (formula, *design) in designs.items():
        yield f"binary {name}", partial(simulated, formula, "bernoulli", *design), both
    ticks = "ticks ~ year + (1 | brood) + (1 | location)"
    yield "grouseticks", partial(example, "grouseticks", ticks, "poisson"), both
    yield "Poisson crossed", partial(simulated, two, "poisson", 1000, [100, 20], one), both


def measured(declare, method):
    seconds = []
    while len(seconds) < 2 or sum(seconds[1:]) < BUDGET:
        began = time.process_time()
        fit = pgmm.fit(declare(), method, reml=False, progressbar=False)
        summary = fit.summary(ddf="asymptotic") if hasattr(fit, "ddf") else fit.summary()
        seconds.append(time.process_time() - began)
    answers = {name: summary[name].tolist() for name in ("estimate", "se")}
    return answers | {"seconds": min(seconds), "value": fit.log_marginal.value}


def compared(now, before):
    se = np.array(before["se"])
    moved = np.nanmax(np.abs(np.subtract(now["estimate"], before["estimate"])) / se)
    changes = moved, np.nanmax(np.abs(now["se"] / se - 1)), now["value"] - before["value"]
    return [now["seconds"] / before["seconds"], *(f"{x:.1g}" for x in changes)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the cases to run")
    parser.add_argument("--save", type=Path)
    parser.add_argument("--against", type=Path)
    arguments = parser.parse_args()
    one_thread()
    before = json.loads(arguments.against.read_text()) if arguments.against else {}
    results = {}

    def rows():
        for model, prepare, methods in cases():
            for method in methods:
                if re.search(arguments.pattern, name := f"{model}, {method or 'default'}"):
                    now = results[name] = measured(prepare(), method)
                    changes = compared(now, before[name]) if name in before else []
                    yield [name, now["seconds"], *changes]

    table(["model", "seconds", *["ratio", "estimates", "errors", "value"] * bool(before)], rows())
    if arguments.save:
        arguments.save.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
