"""Size and power of `pgmm.variance_test` at the 0.05 level, and the cost of the score test.

python benchmarks/variance.py [--replicates 2000] [--bootstrap 0] [--jobs -1]
"""

import argparse
import time

import joblib
import numpy as np
import pandas as pd
from scipy.special import expit

import pgmm
from pgmm.results.progress import progress

# The family, the random term, and the sd at which power is measured.
CASES = [("bernoulli", "(1 | g)", 0.7), ("poisson", "(1 | g)", 0.25), ("nb2", "(0 + x | g)", 0.3)]
DESIGNS = [(20, 10), (100, 5)]
BATCH = 25


def simulate(family, term, sd, clusters, size, rng):
    g = np.repeat(np.arange(clusters), size)
    x = rng.normal(size=len(g))
    eta = 0.5 + 0.5 * x + rng.normal(0, sd, clusters)[g] * (x if "x" in term else 1)
    if family == "bernoulli":
        y = rng.binomial(1, expit(eta))
    else:
        y = rng.poisson(np.exp(eta) * (rng.gamma(2, 0.5, len(g)) if family == "nb2" else 1))
    return pgmm.models.glmm(f"y ~ x + {term}", pd.DataFrame({"y": y, "x": x, "g": g}), family)


def rejections(setting, kinds, draws, seeds):
    found = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        model = simulate(*setting, rng)
        options = {"replicates": max(draws, 1), "random_seed": rng, "progressbar": False}
        found.append([pgmm.variance_test(model, kind=k, **options).pvalue <= 0.05 for k in kinds])
    return found


def seconds(function, model):
    function(model)
    times = []
    for _ in range(5):
        began = time.process_time()
        function(model)
        times.append(time.process_time() - began)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=2000)
    parser.add_argument("--bootstrap", type=int, default=0, help="draws; 19 give an exact level")
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    kinds = ["score", "lrt", *["bootstrap"] * bool(options.bootstrap)]
    settings = [(f, t, s, *d) for f, t, sd in CASES for d in DESIGNS for s in (0.0, sd)]
    seeds = range(options.replicates)
    batches = [seeds[first : first + BATCH] for first in seeds[::BATCH]]
    lines = [f"| family | term | sd | clusters | rows in each | {' | '.join(kinds)} |"]
    lines.append("|---" * (5 + len(kinds)) + "|")
    with progress("Replicates", len(settings) * len(seeds)) as advance:
        for setting in settings:
            calls = (
                joblib.delayed(rejections)(setting, kinds, options.bootstrap, b) for b in batches
            )
            found = []
            for batch in joblib.Parallel(options.jobs, return_as="generator")(calls):
                found += batch
                advance(len(batch))
            cells = [*setting, *(f"{rate:.3f}" for rate in np.mean(found, axis=0))]
            lines.append("| " + " | ".join(str(x).replace("|", r"\|") for x in cells) + " |")
    print("\n".join(lines))
    print(f"\nA size of 0.05 has a Monte Carlo error of {np.sqrt(0.0475 / len(seeds)):.4f}.\n")

    print("| family | rows | score test, CPU s | mixed fit, CPU s |\n|---|---|---|---|")
    for case in CASES:
        for clusters in (20, 10_000):
            model = simulate(*case, clusters, 10, np.random.default_rng(0))
            test, fit = seconds(pgmm.variance_test, model), seconds(pgmm.fit, model)
            print(f"| {case[0]} | {10 * clusters:,} | {test:.3f} | {fit:.3f} |")


if __name__ == "__main__":
    main()
