"""Is the cheap approximation good enough? Four methods on the toenail trial.

Run it as ``python examples/toenail.py [FOLDER]``. The figures and reports go to ``out/``.
"""

import sys
from pathlib import Path

import pgmm

FORMULA = "severe ~ treatment * time + (1 | patient)"


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = pgmm.models.glmm(FORMULA, pgmm.models.load("toenail"), family="bernoulli")
    print(f"The toenail trial: {FORMULA}, Bernoulli\n")

    fits = pgmm.compare(model, [pgmm.Laplace()], level="fit", anatomy=False, random_seed=1)
    print(fits, end="\n\n")
    estimates = fits.parameters()["mean"].unstack("method", sort=False)
    print(estimates.round(3), end="\n\n", flush=True)

    methods = [pgmm.AGHQ(), pgmm.Laplace(), pgmm.ADVI()]
    posteriors = pgmm.compare(model, methods, reference=pgmm.NUTS(), random_seed=1)
    print(posteriors, end="\n\n")

    for name in ("parameters", "effects", "clusters", "nodes", "cost"):
        getattr(pgmm.plots, name)(posteriors).savefig(folder / f"toenail-{name}.png", dpi=130)
    posteriors.report(folder / "toenail.html")
    print(f"The figures are in {folder}, and the report is {folder / 'toenail.html'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out"))
