"""Check the fits of crossed/values.json, with no code of pgmm's: python crossed_fits.py

At each stored estimate, the first factor's effects are integrated on a grid, and the second's by
importance sampling. It prints the log likelihood, and its slopes times the standard errors.
"""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
from formulaic import model_matrix
from scipy import optimize, sparse, special, stats

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "tests" / "data" / "crossed"
GRID, DRAWS = np.linspace(-6, 6, 41), 2000


def check(case):
    own = FOLDER / case["file"]
    data = pd.read_csv(own if own.exists() else ROOT / "models" / "data" / case["file"])
    y, x = map(np.asarray, model_matrix(case["formula"].split(" + (")[0], data))
    inner, outer = (pd.factorize(data[g])[0] for g in re.findall(r"\| (\w+)", case["formula"]))
    *beta, sd_inner, sd_outer = case["estimate"].values()
    owner = sparse.csr_array((np.ones(len(y)), (inner, np.arange(len(y)))))
    log_weights = stats.norm.logpdf(GRID) + np.log(GRID[1] - GRID[0])

    def joint(v):
        """At standardised outer effects: the log density, and its slopes in them and in theta."""
        eta = (x @ beta + sd_outer * v[outer])[:, None] + sd_inner * GRID
        chance = special.expit(eta)
        terms = owner @ np.log(np.where(y, chance, 1 - chance)) + log_weights
        residuals = special.softmax(terms, axis=1)[inner] * (y - chance)
        by_row = residuals.sum(axis=1)
        by_level = np.bincount(outer, by_row)
        value = special.logsumexp(terms, axis=1).sum() + stats.norm.logpdf(v).sum()
        score = [*(by_row @ x), residuals.sum(axis=0) @ GRID, by_level @ v]
        return value, sd_outer * by_level - v, score

    mode = optimize.root(lambda v: joint(v)[1], np.zeros(outer.max() + 1)).x
    hessian = optimize.approx_fprime(mode, lambda v: joint(v)[1], 1e-6)
    proposal = stats.multivariate_normal(mode, np.linalg.inv(-(hessian + hessian.T) / 2))
    half = proposal.rvs(DRAWS // 2, random_state=1)
    draws = np.vstack([half, 2 * mode - half])
    values, _, scores = zip(*map(joint, draws), strict=True)
    ratios = np.array(values) - proposal.logpdf(draws)
    slopes = special.softmax(ratios) @ np.array(scores) * list(case["se"].values())
    return special.logsumexp(ratios) - np.log(DRAWS), np.abs(slopes).max()


if __name__ == "__main__":
    for name, case in json.loads((FOLDER / "values.json").read_text()).items():
        loglik, slope = check(case)
        print(f"{name}: loglik {loglik:.3f}, stored {case['loglik']}; slope times se {slope:.3f}")
        assert abs(loglik - case["loglik"]) < 0.01 and slope < 0.1
