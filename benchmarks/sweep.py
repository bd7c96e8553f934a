"""Fit many random small data sets, and check every answer against an independent likelihood.

python benchmarks/sweep.py [DATA_SETS] [FIRST_SEED]

A fit marked `converged` or `boundary` is wrong if its log-likelihood is off by 2e-4, if the
independent likelihood is higher by 1e-3 anywhere that SciPy's optimiser finds, or if it shows an
estimate above 1e3. A fit marked `diverged` is a false alarm if SciPy finds a clear maximum.
"""

import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from rich.console import Console
from rich.progress import track
from scipy import optimize, special

import pgmm

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import oracle


def likelihood(frame, family, link):
    """A fine trapezoid rule over the range where each cluster's integrand lives."""
    codes, y, x = frame["g"].factorize()[0], frame["y"].to_numpy(), frame["x"].to_numpy()
    trials = (y + frame["fail"].to_numpy() if family == "binomial" else np.ones(len(y)))[:, None]
    starts = np.flatnonzero(np.diff(codes, prepend=-1))

    def value(point):
        alpha = 1 / point[3] ** 2 if family == "nb2" and abs(point[3]) > 1e-4 else np.inf
        low, high = np.full((2, len(starts)), [[-14.0], [14.0]])
        for count in (57, 41, 41, 241):
            z = np.linspace(low, high, count).T
            eta = (point[0] + point[1] * x)[:, None] + point[2] * z[codes]
            h = np.add.reduceat(
                oracle.row_density(family, link, eta, y[:, None], trials, alpha), starts
            )
            h -= z**2 / 2
            step, live = z[:, 1] - z[:, 0], h > h.max(axis=1, keepdims=True) - 30
            low = np.where(live, z, np.inf).min(axis=1) - step
            high = np.where(live, z, -np.inf).max(axis=1) + step
        return np.sum(special.logsumexp(h, axis=1) + np.log(step / np.sqrt(2 * np.pi)))

    return value


def trial(seed):
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    family, link = oracle.FAMILIES[seed % len(oracle.FAMILIES)]
    sizes = rng.integers(1, rng.choice([2, 4, 12]), size=rng.choice([4, 10, 25]), endpoint=True)
    sd = rng.choice([0, 0.3, 1, 2, 5 if link != "log" else 2.5])
    beta = rng.normal(size=2) * [1.5, 1]
    frame, formula = oracle.simulate(rng, family, link, sizes, beta, sd, rng.choice([0.5, 3, 1e3]))
    try:
        fit = pgmm.fit(pgmm.models.glmm(formula, frame, family, link), progressbar=False)
    except Exception as error:
        return seed, "crash", repr(error)
    if fit.status in ("failed", "unidentified"):
        return seed, fit.status, "" if fit.status == "unidentified" else fit.messages
    value, estimates = likelihood(frame, family, link), fit.estimates
    extra = [0.5] * (family == "nb2")
    found = optimize.minimize(
        lambda p: -value(p), [*beta, max(sd, 0.5), *extra], options={"maxiter": 60}
    )
    if fit.status == "diverged":
        is_sharp = found.success and np.abs(found.x).max() < 15 and found.hess_inv.max() < 100
        is_false = is_sharp and -found.fun > fit.log_marginal.value + 1e-3
        return seed, fit.status, f"false alarm: {found.x}" * int(is_false)
    point = [*estimates["beta"].values, float(estimates["sd_g"])]
    alpha = float(estimates["alpha"]) if family == "nb2" else None
    if not np.abs(point).max() < 1e3:
        return seed, fit.status, f"huge: {point}"
    exact = oracle.log_marginal(
        frame, family, link, point[0] + point[1] * frame["x"].to_numpy(), point[2], alpha
    )
    if abs(exact - fit.log_marginal.value) > 2e-4:
        return seed, fit.status, f"off by {fit.log_marginal.value - exact:.2g}"
    b0, b1, spread, *rest = found.x
    other = 1 / rest[0] ** 2 if rest and abs(rest[0]) > 1e-4 else np.inf
    best = -found.fun
    if best > exact + 1e-3:  # confirm with the slower, adaptive rule
        best = oracle.log_marginal(
            frame, family, link, b0 + b1 * frame["x"].to_numpy(), abs(spread), other
        )
    return (
        seed,
        fit.status,
        f"{best - exact:.2g} higher at {found.x}, not {point}" * int(best > exact + 1e-3),
    )


if __name__ == "__main__":
    count, first = (int(n) for n in [*sys.argv[1:], *["2000", "0"][len(sys.argv) - 1 :]])
    jobs = Parallel(n_jobs=-1, return_as="generator")(
        map(delayed(trial), range(first, first + count))
    )
    results = list(track(jobs, "Fitting", count, console=Console(stderr=True)))
    statuses, faults = Counter(r[1] for r in results), Counter(r[1] for r in results if r[2])
    print("| status | data sets | wrong |\n|---|---|---|")
    for status, number in statuses.most_common():
        print(f"| {status} | {number} | {faults[status]} |")
    for result in (r for r in results if r[2]):
        print(*result)
    sys.exit(bool(faults))
