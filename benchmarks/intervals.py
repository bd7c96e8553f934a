"""Coverage of the intervals for effects and for predictions, by simulation.

Each data set has binary responses, a covariate, and a treatment that half the clusters get.
"""

import argparse

import numpy as np
import pandas as pd
from scipy.special import expit, roots_hermitenorm

import pgmm
from pgmm.results.progress import track

INTERCEPT, SLOPE, TREATMENT, SD = -1.0, 1.0, 0.5, 1.0
PROB = 0.9
NODES, WEIGHTS = roots_hermitenorm(60)


def covered(table: pd.DataFrame, truth: np.ndarray) -> float:
    return ((table["lower"] <= truth) & (truth <= table["upper"])).mean()


def replicate(clusters: int, size: int, rng: np.random.Generator) -> dict[str, float]:
    g, u = np.repeat(np.arange(clusters), size), SD * rng.normal(size=clusters)
    data = pd.DataFrame({"g": g, "x": rng.normal(size=g.size), "arm": g % 2})
    fixed = (INTERCEPT + SLOPE * data["x"] + TREATMENT * data["arm"]).to_numpy()
    data["y"] = rng.binomial(1, expit(fixed + u[g]))
    fit = pgmm.fit(pgmm.models.glmm("y ~ x + arm + (1 | g)", data, "bernoulli"))
    rows, fixed = data.iloc[::size], fixed[::size]
    average = expit(fixed[:, None] + SD * NODES) @ WEIGHTS / WEIGHTS.sum()
    fresh = expit(fixed + SD * rng.normal(size=clusters))
    return {
        "effect, propagated": covered(fit.effects(prob=PROB), u),
        "effect, naive": covered(fit.effects("naive", PROB), u),
        "known cluster": covered(fit.predict(rows, prob=PROB), expit(fixed + u)),
        "new cluster": covered(fit.predict(rows, cluster="new", prob=PROB), fresh),
        "population": covered(fit.predict(rows, cluster="population", prob=PROB), average),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000)
    count, columns = parser.parse_args().replicates, {}
    for clusters, size in [(20, 320), (100, 10)]:
        rng, name = np.random.default_rng(1), f"{clusters} clusters of {size}"
        found = pd.DataFrame(replicate(clusters, size, rng) for _ in track(range(count), name))
        columns[name] = found.apply(lambda x: f"{x.mean():.3f} ({x.sem():.3f})")
    print(f"Coverage of 90% intervals in {count} data sets, with its Monte Carlo error\n")
    print("| Interval |", " | ".join(columns), "|\n" + "|---" * (1 + len(columns)) + "|")
    for row in pd.DataFrame(columns).itertuples():
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
