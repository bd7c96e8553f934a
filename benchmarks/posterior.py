"""Effective draws per CPU second: ``pgmm.posterior`` against nutpie on the joint model.

The measure is the smallest bulk effective size over the parameters. Warm-up and the effects' draws
count, and compilation does not. nutpie gets the better of the centred and non-centred forms.

    python benchmarks/posterior.py [--clusters 5000] [--draws 1000] [--repeats 3]
"""

import os

os.environ |= dict.fromkeys(("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from time import process_time

import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import xarray as xr
from rich.console import Console
from rich.progress import track
from scipy.special import expit

import pgmm


@dataclass(frozen=True)
class Case:
    name: str
    design: np.ndarray
    cluster: np.ndarray
    y: np.ndarray
    family: str
    sd_prior: float

    def model(self, centred: bool) -> pm.Model:
        count = int(self.cluster.max()) + 1
        with pm.Model() as model:
            beta = pm.Normal("beta", 0, 5, shape=self.design.shape[1])
            sd = pm.HalfNormal("sd", self.sd_prior)
            u = pm.Normal("u", 0, sd, shape=count) if centred else sd * pm.Normal("z", shape=count)
            eta = pm.math.dot(self.design, beta) + u[self.cluster]
            if self.family == "poisson":
                pm.Poisson("y", pm.math.exp(eta), observed=self.y)
            else:
                pm.Bernoulli("y", logit_p=eta, observed=self.y)
        return model


def columns(*covariates: pd.Series) -> np.ndarray:
    return np.column_stack([np.ones(len(covariates[0])), *covariates])


def cases(clusters: int) -> list[Case]:
    nail, epil = pgmm.models.load("toenail"), pgmm.models.load("epil")
    drug, time = nail["treatment"] == "terbinafine", nail["time"]
    nail_design = columns(drug, time, drug * time)
    drug, base = epil["trt"] == "progabide", epil["lbase"]
    epil_design = columns(base, drug, epil["lage"], epil["V4"], base * drug)
    rng, cluster = np.random.default_rng(0), np.repeat(np.arange(clusters), 5)
    design = columns(*rng.normal(size=(3, len(cluster))))
    eta = design @ [-0.5, 0.5, -0.3, 0.2] + rng.normal(size=clusters)[cluster]
    y = rng.binomial(1, expit(eta))
    patient, subject = pd.factorize(nail["patient"])[0], pd.factorize(epil["subject"])[0]
    return [
        Case("toenail", nail_design, patient, nail["severe"].to_numpy(), "bernoulli", 5),
        Case("epil", epil_design, subject, epil["seizures"].to_numpy(), "poisson", 2),
        Case(f"{clusters:,} clusters of 5", design, cluster, y, "bernoulli", 2),
    ]


def rate(sample: Callable[[int], xr.DataTree], repeats: int) -> tuple[float, float]:
    """The medians of the effective size per second, and of the seconds."""
    found = []
    for seed in range(repeats):
        began = process_time()
        tree = sample(seed)
        seconds = process_time() - began
        sizes = az.ess(tree, var_names=["beta", "sd"], method="bulk")
        found.append((min(float(sizes[name].min()) for name in ("beta", "sd")) / seconds, seconds))
    return tuple(np.median(found, axis=0))


def joint_rate(model: pm.Model, draws: int, repeats: int) -> float:
    compiled = nutpie.compile_pymc_model(model)
    options = {"draws": draws, "chains": 4, "cores": 1, "save_warmup": False, "progress_bar": False}
    return rate(lambda seed: nutpie.sample(compiled, seed=seed, **options), repeats)[0]


def pgmm_rate(case: Case, draws: int, repeats: int) -> tuple[float, float]:
    """Each call gets a new model, so reading it counts. The first call compiles."""
    first, *models = (case.model(centred=True) for _ in range(repeats + 1))
    pgmm.posterior(first, draws=10, progressbar=False)
    options = {"draws": draws, "progressbar": False}
    return rate(lambda seed: pgmm.posterior(models[seed], random_seed=seed, **options), repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clusters", type=int, default=5000)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    lines = [
        "| Data | pgmm, seconds | pgmm | nutpie, centred | nutpie, non-centred | Ratio |",
        "|---|---|---|---|---|---|",
    ]
    for case in track(cases(options.clusters), console=Console(stderr=True), transient=True):
        ours, seconds = pgmm_rate(case, options.draws, options.repeats)
        repeats = options.repeats if len(case.y) < 10_000 else 1  # nutpie then takes minutes
        theirs = [joint_rate(case.model(form), options.draws, repeats) for form in (True, False)]
        lines.append(
            f"| {case.name} | {seconds:.2f} | {ours:,.0f} | {theirs[0]:,.1f} | {theirs[1]:,.1f} "
            f"| {ours / max(theirs):.0f} |"
        )
    print("\n".join(lines))


if __name__ == "__main__":
    main()
