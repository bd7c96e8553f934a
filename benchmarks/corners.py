"""Time the fits that are known to be slow.

python benchmarks/corners.py
"""

import warnings

import numpy as np
import pandas as pd
from common import best, simulate, table

import pgmm


def cases():
    rng = np.random.default_rng(0)
    alike = simulate(20_000, "bernoulli")
    alike["y"] = alike.groupby("g")["y"].transform("first")
    wide = simulate(50_000, "bernoulli")
    wide["f"] = pd.Categorical(rng.integers(300, size=len(wide)))
    crossed = simulate(100_000, "bernoulli", 5000)
    crossed["item"] = rng.integers(2000, size=len(crossed))
    eta = (
        rng.normal(size=2000)[crossed["item"]] + rng.normal(size=5000)[crossed["g"].factorize()[0]]
    )
    crossed["y"] = 1 * (eta + rng.logistic(size=len(eta)) > 0)
    small = simulate(2000, "bernoulli", 100)
    return {
        "each cluster's responses all alike": ("a + (1 | g)", alike),
        "a fixed factor of 300 levels": ("a + f + (1 | g)", wide),
        "2,000 levels crossed with 5,000": ("a + (1 | item) + (1 | g)", crossed),
        "three correlated effects, two without variance": ("a + b + (1 + a + b | g)", small),
        "four correlated effects, three without": ("a + b + c + (1 + a + b + c | g)", small),
    }


def row(name, terms, frame):
    seconds, fit = best(lambda: pgmm.fit(pgmm.models.glmm(f"y ~ {terms}", frame, "bernoulli")), 2)
    return [name, f"{len(frame):,}", fit.status, seconds]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = (row(name, *case) for name, case in cases().items())
    table(["Bernoulli, the default method", "rows", "status", "seconds"], rows)
