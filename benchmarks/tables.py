"""What follows a fit: its cost beside the fit's, and how well its intervals and checks hold.

python benchmarks/tables.py [speed] [coverage] [checks] [--replicates N] [--rows N]
"""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd
from common import one_thread, simulate, table
from pgmm.models import glmm
from scipy.special import expit, logit, roots_hermitenorm

import pgmm
from pgmm.results.progress import track

MARGINAL = {"over": "data", "cluster": "population"}
VERBS = {
    "means, with letters": lambda fit: fit.means("arm", letters=True),
    "marginal difference": lambda fit: fit.contrasts("arm", scale="response", **MARGINAL),
    "marginal slope": lambda fit: fit.trends("a", scale="response", **MARGINAL),
    "derived": lambda fit: fit.derived("sd_g^2 / (sd_g^2 + 1)", progressbar=False),
    "influence": lambda fit: fit.influence(),
    "table": lambda fit: pgmm.table([fit]),
    "r2": lambda fit: fit.r2,
    "check, which simulates": lambda fit: fit.check(random_seed=1, progressbar=False),
}
NODES, WEIGHTS = roots_hermitenorm(60)


def processor_time(work):
    began = time.process_time()
    result = work()
    return time.process_time() - began, result


def speed(options):
    """Each verb is timed on a new fit, so it pays for all that the fit has put off."""
    columns = {}
    for family in options.families:
        data = simulate(options.rows, "bernoulli" if family == "bernoulli" else "poisson")
        data["arm"] = np.where(pd.factorize(data["g"])[0] % 2, "new", "old")
        if family == "gaussian":
            data["y"] = np.log1p(data["y"])
        model, fits, verbs = glmm("y ~ arm + a + b + c + d + (1 | g)", data, family), [], []
        for verb in VERBS.values():
            seconds = []
            for _ in range(2):
                fitting, fit = processor_time(partial(pgmm.fit, model, progressbar=False))
                fits.append(fitting)
                seconds.append(processor_time(partial(verb, fit))[0])
            verbs.append(min(seconds))
        columns[family] = [min(fits), *(x / min(fits) for x in verbs)]
    print(f"The time of each verb over that of the fit, on {options.rows:,} rows\n")
    table(["Verb", *columns], zip(["the fit, in seconds", *VERBS], *columns.values(), strict=True))


def trial(rng, sd, size):
    """Twenty unequal clusters, half of them treated; and the true risks of its own patients."""
    g = np.repeat(np.arange(20), 2 + rng.poisson(rng.gamma(4, (size - 2) / 4, 20)))
    data = pd.DataFrame(
        {"g": g, "arm": np.where(g % 2, "new", "old"), "x": rng.normal(size=len(g))}
    )
    fixed = -0.8 + 0.7 * data["x"].to_numpy()
    data["y"] = rng.binomial(1, expit(fixed + 0.8 * (g % 2) + sd * rng.normal(size=20)[g]))
    risks = [
        expit(fixed[:, None] + effect + sd * NODES).mean(axis=0) @ WEIGHTS for effect in (0.8, 0)
    ]
    return data, np.array(risks) / WEIGHTS.sum()


def coverage(options):
    scales = {"response": np.asarray, "log": np.log, "logit": logit}
    rows = []
    for sd, size in ((0.3, 30), (0.7, 30), (1.2, 30), (0.7, 8)):
        rng, covered = np.random.default_rng(1), []
        for _ in track(range(options.replicates), f"sd {sd}"):
            data, risks = trial(rng, sd, size)
            fit = pgmm.fit(glmm("y ~ arm + x + (1 | g)", data, "bernoulli"), progressbar=False)
            for scale, function in scales.items():
                found = fit.contrasts("arm", scale=scale, **MARGINAL).iloc[0]
                covered.append(found["lower"] <= np.subtract(*function(risks)) <= found["upper"])
        rows.append([sd, size, *np.reshape(covered, (-1, 3)).mean(axis=0)])
    print(f"Coverage of 95% intervals in {options.replicates} trials of 20 clusters\n")
    table(["sd", "Mean rows", "Risk difference", "Risk ratio", "Odds ratio"], rows)


def checks(options):
    faults = {
        "none": lambda rng, mean: rng.poisson(mean),
        "variance of mean + mean²/10": lambda rng, mean: rng.poisson(rng.gamma(10, mean / 10)),
        "5% more zeros": lambda rng, mean: rng.poisson(mean) * (rng.random(len(mean)) > 0.05),
    }
    g, rows, count = np.repeat(np.arange(30), 10), [], options.replicates // 5
    for name, draw in faults.items():
        rng, rejected = np.random.default_rng(1), []
        for _ in track(range(count), name):
            x = rng.normal(size=len(g))
            y = draw(rng, np.exp(1 + 0.4 * x + 0.6 * rng.normal(size=30)[g]))
            model = glmm("y ~ x + (1 | g)", pd.DataFrame({"y": y, "x": x, "g": g}), "poisson")
            found = pgmm.fit(model, progressbar=False).check(random_seed=rng, progressbar=False)
            rejected.append(found["p"] < 0.05)
        rows.append([name, *np.mean(rejected, axis=0)])
    print(f"The share of {count} Poisson fits of 300 rows that check() rejects at 0.05\n")
    table(["Fault", "dispersion", "zeros", "outliers"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=["speed", "coverage", "checks"])
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--families", nargs="+", default=["gaussian", "bernoulli", "poisson"])
    options = parser.parse_args()
    one_thread()
    for name in options.sections:
        {"speed": speed, "coverage": coverage, "checks": checks}[name](options)
        print()


if __name__ == "__main__":
    main()
