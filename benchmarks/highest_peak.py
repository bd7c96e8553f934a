"""Fit data sets that may have several peaks, and check that no independent search ends higher.

python benchmarks/highest_peak.py [DATA_SETS] [FIRST_SEED]

The designs and the oracle are those of tests/peaks.py. A fit is wrong if it is neither `converged`
nor `boundary`, or if the oracle is higher by 1e-3, in the likelihood or in a linear model's
restricted one.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from rich.console import Console
from rich.progress import track

import pgmm

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import peaks


def trial(seed):
    case = peaks.make(seed)
    fit = pgmm.fit(case.model, progressbar=False)
    short = peaks.highest(case, np.random.default_rng(seed)) - fit.log_marginal.value
    if fit.reml:
        restricted = peaks.highest(case, np.random.default_rng(seed), restricted=True)
        short = max(short, restricted - fit.log_restricted)
    design = peaks.KINDS[seed % len(peaks.KINDS)].__name__.replace("_", " ")
    return {"seed": seed, "design": design, "status": fit.status, "short": short}


def main(count=2000, first=0):
    jobs = Parallel(n_jobs=-1, return_as="generator")(
        map(delayed(trial), range(first, first + count))
    )
    results = pd.DataFrame(track(jobs, "Fitting", count, console=Console(stderr=True)))
    results["wrong"] = (results["short"] > 1e-3) | ~results["status"].isin(
        ["converged", "boundary"]
    )
    print("| design | data sets | singular | wrong |\n|---|---|---|---|")
    for design, rows in results.groupby("design", sort=False):
        singular = (rows["status"] == "boundary").sum()
        print(f"| {design} | {len(rows)} | {singular} | {rows['wrong'].sum()} |")
    if results["wrong"].any():
        sys.exit(results[results["wrong"]].to_string())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
