"""Smooths: the coverage of their bands, and the size of their tests. terms.py has their times.

python benchmarks/smooths.py coverage [--full]    # 100 data sets a row, or 400
python benchmarks/smooths.py size [--full]        # 200 data sets a row, or 2,000
"""

import argparse

import numpy as np
import pandas as pd
from common import one_thread, table
from scipy.special import expit

import pgmm

CURVES = {
    "a wave": lambda x: np.sin(2 * np.pi * x),
    "a bump": lambda x: 2.5 * np.exp(-(((x - 0.35) / 0.15) ** 2)),
    "a gentle rise": lambda x: np.exp(2 * x) / 3,
}


def respond(rng, eta, family):
    return eta + rng.normal(size=len(eta)) if family == "gaussian" else rng.binomial(1, expit(eta))


def fit(formula, frame, family):
    return pgmm.fit(pgmm.models.glmm(formula, frame, family), progressbar=False)


def coverage(options):
    """Beside 200 clusters of three binary rows, with an sd of 1.5, over the fitted values of x."""
    for name, curve in CURVES.items():
        found = []
        for seed in range(400 if options.full else 100):
            rng = np.random.default_rng(seed)
            frame = pd.DataFrame({"x": rng.random(600), "g": np.repeat(np.arange(200), 3)})
            truth = curve(frame["x"].to_numpy())
            truth -= truth.mean()
            frame["y"] = respond(rng, truth + rng.normal(0, 1.5, 200)[frame["g"]], "bernoulli")
            fitted = fit("y ~ s(x) + (1 | g)", frame, "bernoulli")
            bands = fitted.band(at=frame), fitted.predict(scale="link", cluster="zero")
            covered = [np.mean((x["lower"] <= truth) & (truth <= x["upper"])) for x in bands]
            found.append(
                [*covered, fitted.smooths()["edf"].item(), fitted.estimates["sd_g"].item()]
            )
        errors = np.std(found, axis=0, ddof=1) / np.sqrt(len(found))
        yield name, *np.mean(found, axis=0), errors[:2].max()


def size(options):
    """Where the term has no effect, in 20 clusters of 10 Gaussian rows. ``w`` varies by cluster."""
    for term in ("s(x)", "s(w)", "s(x, bs='cc')", "te(x, z)", "s(x, factor(g), bs='re')"):
        found = []
        for seed in range(2000 if options.full else 200):
            rng, g = np.random.default_rng(seed), np.repeat(np.arange(20), 10)
            frame = pd.DataFrame({"x": rng.normal(size=200), "z": rng.random(200), "g": g})
            frame = frame.assign(
                w=rng.random(20)[g], y=respond(rng, rng.normal(size=20)[g], "gaussian")
            )
            fitted = fit(f"y ~ {term} + (1 | g)", frame, "gaussian")
            is_warned = any("k may be" in message for message in fitted.messages)
            found.append([fitted.smooths()["p"].item() < 0.05, is_warned])
        yield term, *np.mean(found, axis=0)


SECTIONS = {
    coverage: ["curve", "band", "predict", "edf", "sd", "Monte Carlo error"],
    size: ["term", "rejected at 0.05", "warned of k"],
}

if __name__ == "__main__":
    by_name = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=by_name)
    parser.add_argument("--full", action="store_true")
    options = parser.parse_args()
    one_thread()
    table(SECTIONS[by_name[options.section]], by_name[options.section](options))
