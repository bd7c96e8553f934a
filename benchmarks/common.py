"""Simulated data, timing and Markdown for the benchmarks."""

import os
import time

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

FORMULA = "y ~ a + b + c + d + (1 | g)"


def simulate(rows, family, clusters=None, seed=0, covariates="abcd"):
    """Shuffled rows, text labels and unequal clusters of ten on average, with an sd of 1."""
    rng = np.random.default_rng(seed)
    clusters = clusters or rows // 10
    g = rng.permutation(rows) if clusters == rows else rng.integers(clusters, size=rows)
    frame = pd.DataFrame({name: rng.normal(size=rows) for name in covariates})
    slopes = np.resize([0.5, -0.3, 0.2, 0.1], len(covariates)) * 2 / np.sqrt(len(covariates))
    eta = frame.to_numpy() @ slopes - 0.5 + rng.normal(size=clusters)[g]
    if family == "bernoulli":
        frame["y"] = rng.binomial(1, 1 / (1 + np.exp(-eta)))
    else:
        noise = rng.gamma(2, 0.5, rows) if family == "nb2" else 1
        frame["y"] = rng.poisson(np.exp(eta) * noise)
    frame["g"] = pd.Series([f"site-{i}" for i in range(clusters)]).take(g).array
    return frame


def best(work, repeats=3):
    """The shortest wall time of some runs, and the last result."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - began)
    return min(seconds), result


def table(header, rows):
    """Print rows as Markdown. Floats get three significant digits."""
    for row in [header, ["---"] * len(header)]:
        print(f"| {' | '.join(row)} |")
    for row in rows:
        cells = (f"{float(f'{x:.3g}'):g}" if isinstance(x, float) else str(x) for x in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def one_thread():
    """For this process, and for those that it starts."""
    for name in ("NUMBA", "OMP", "OPENBLAS", "RAYON"):
        os.environ[f"{name}_NUM_THREADS"] = "1"
    threadpool_limits(1)
