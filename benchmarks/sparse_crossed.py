"""The bias of the default fit when both crossed factors have only a few binary rows a level.

python benchmarks/sparse_crossed.py [--rows N] [--replicates N]

The target is a mean error of under half a standard error. `Collapsed(draws=0)` is the same fit
without the next term of Laplace's expansion.
"""

import argparse

import numpy as np
import pandas as pd
from common import one_thread, table

import pgmm

TRUTH = pd.Series({"beta[x]": 0.5, "sd_a": 1.2, "sd_b": 1.2})


def simulate(rows, rng):
    """Five rows for a level of one factor, and six for one of the other."""
    frame = pd.DataFrame({"x": rng.normal(size=rows)})
    eta = TRUTH["beta[x]"] * frame["x"]
    for name, levels in (("a", rows // 5), ("b", rows // 6)):
        frame[name] = rng.integers(levels, size=rows)
        eta += rng.normal(0, TRUTH[f"sd_{name}"], levels)[frame[name]]
    return frame.assign(y=rng.binomial(1, 1 / (1 + np.exp(-eta))))


def errors(method, rows, replicates):
    """In standard errors: (replicate, parameter)."""
    for seed in range(replicates):
        frame = simulate(rows, np.random.default_rng(seed))
        model = pgmm.models.glmm("y ~ x + (1 | a) + (1 | b)", frame, "bernoulli")
        found = pgmm.fit(model, method, progressbar=False).summary().loc[TRUTH.index]
        yield (found["estimate"] - TRUTH) / found["se"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--replicates", type=int, default=40)
    arguments = parser.parse_args()
    one_thread()
    rows = []
    for method in (pgmm.Collapsed(), pgmm.Collapsed(draws=0)):
        found = pd.DataFrame(errors(method, arguments.rows, arguments.replicates))
        rows.append([method, *(f"{x.mean():.2f} ± {x.sem():.2f}" for _, x in found.items())])
    table(["mean error in standard errors", *TRUTH.index], rows)


if __name__ == "__main__":
    main()
