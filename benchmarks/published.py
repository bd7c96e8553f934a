"""Documented models on real data: pgmm's answers and times beside R's.

    python benchmarks/published.py FOLDER [--only TEXT] [--family NAME] [--all] [--cold]

FOLDER holds ``models.json``, the data and ``time_peers.R``. Times are CPU seconds on one thread,
from the formula and the DataFrame to the table. By default the models that R takes seconds over
are left out, and the kernels come from the cache; ``--cold`` starts from an empty one.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import one_thread, table

import pgmm

LIKELIHOOD, RESTRICTED, RELATIVE = 2e-3, 1e-3, 0.01  # the tolerances
QUICK_ROWS = {"gaussian": 10_000}  # and 1,000 for the other families


def r_seconds(folder, models, rscript):
    """From ``time_peers.R``, on just these models."""
    with tempfile.TemporaryDirectory() as subset:
        located = {name: m | {"file": f"folder/{m['file']}"} for name, m in models.items()}
        (Path(subset) / "models.json").write_text(json.dumps(located))
        (Path(subset) / "folder").symlink_to(folder.resolve())
        command = [rscript, folder / "time_peers.R", subset]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: float(seconds) for name, seconds in (line.split(",") for line in lines.split())}


def fitted(spec, data, *method, **options):
    model = pgmm.models.glmm(spec["formula"], data, spec["family"])
    return pgmm.fit(model, *method, progressbar=False, **options)


def seconds(spec, data):
    """The best time to the default fit's table, what the first fit took beyond it, and that fit."""
    times = []
    while len(times) < 2 or (len(times) < 4 and sum(times[1:]) < 2):
        began = time.process_time()
        fit = fitted(spec, data)
        fit.summary()
        times.append(time.process_time() - began)
    return min(times), times[0] - min(times), fit


def differences(name, found, expected, scale=None):
    """Numbers in any order, since R's terms come in another."""
    found, expected = np.sort(np.asarray(found, float)), np.sort(np.atleast_1d(expected))
    if len(found) != len(expected):
        return [f"{len(found)} values of {name} for R's {len(expected)}"]
    worst = np.max(np.abs(found - expected) / (expected if scale is None else scale))
    return [] if worst < RELATIVE else [f"{name} off by {worst:.2g}"]


def restricted_faults(fit, spec):
    known, faults = spec["reml"], []
    gap = fit.log_restricted - known["loglik"]
    if not gap > -RESTRICTED:
        return [f"restricted likelihood lower by {-gap:.2g}"]
    if gap > RESTRICTED:
        return []
    if known.get("kr_se"):
        fixed = fit.summary().query("role == 'fixed'").dropna(subset="se")
        faults += differences("Kenward-Roger se", fixed["se"], known["kr_se"])
        faults += differences("Kenward-Roger df", fixed["df"], known["kr_df"])
    if spec["singular"]:  # whose df depend on how lmerTest treats the boundary
        return faults
    fixed = fit.summary(ddf="satterthwaite").query("role == 'fixed'").dropna(subset="se")
    faults += differences("se", fixed["se"], known["se"])
    faults += differences("df", fixed["df"], known["df"])
    if known.get("type3") and known["type3"].get("term"):
        terms = fit.anova(ddf="satterthwaite")
        faults += differences("type III F", terms["F"], known["type3"]["F"])
        faults += differences("type III df", terms["den_df"], known["type3"]["den_df"])
    return faults


def check(spec, data, default):
    """Laplace's log likelihood less R's, and what is wrong. A higher one than R's is right."""
    laplace = fitted(spec, data, pgmm.Laplace(), reml=False)
    gap = laplace.log_marginal.value - spec["laplace"]["loglik"]
    faults = [] if gap > -LIKELIHOOD else ["likelihood lower"]
    faults += [f.status for f in (laplace, default) if f.status in ("failed", "diverged")]
    return gap, faults + (restricted_faults(default, spec) if "reml" in spec else [])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="text that a model's name must hold")
    parser.add_argument("--family")
    parser.add_argument("--all", action="store_true", help="the large models too")
    parser.add_argument("--brief", action="store_true", help="list only the slow or faulty models")
    parser.add_argument("--cold", action="store_true", help="start from an empty kernel cache")
    parser.add_argument("--rscript", default=shutil.which("Rscript"), help="none leaves R out")
    options = parser.parse_args()
    one_thread()
    models = {
        name: spec
        for name, spec in json.loads((options.folder / "models.json").read_text()).items()
        if options.only in name
        and options.family in (None, spec["family"])
        and (options.all or options.only or spec["rows"] <= QUICK_ROWS.get(spec["family"], 1000))
    }
    has_r = options.rscript not in (None, "none")
    theirs = r_seconds(options.folder, models, options.rscript) if has_r else {}
    warnings.simplefilter("ignore")
    results = []

    def rows():
        for name, spec in models.items():
            path = options.folder / spec["file"]
            data = pd.read_csv(path, keep_default_na=False, na_values=["NA"])
            ours = wait = gap = np.nan
            try:
                ours, wait, fit = seconds(spec, data)
                gap, faults = check(spec, data, fit)
            except Exception as error:
                faults = [f"{type(error).__name__}: {str(error)[:80]}"]
            peer = theirs.get(name, np.nan)
            results.append((spec["family"] == "gaussian", peer / ours, wait, bool(faults)))
            numbers = gap, wait, ours, peer, peer / ours
            if faults or not options.brief or peer < ours:
                yield name, spec["family"], spec["rows"], *numbers, "; ".join(faults)

    with tempfile.TemporaryDirectory() as cache:
        if options.cold:
            os.environ["PGMM_CACHE"] = cache
        times = ["first-fit wait", "pgmm", "R", "R / pgmm"]
        table(["model", "family", "rows", "log likelihood less R's", *times, "faults"], rows())

    found = pd.DataFrame(results, columns=["gaussian", "ratio", "wait", "is_wrong"])
    parts = {"Gaussian": found[found["gaussian"]], "other": found[~found["gaussian"]], "all": found}
    print()
    table(
        [
            "models",
            "count",
            "with faults",
            "slower than R",
            "median R / pgmm",
            "least",
            "median wait",
        ],
        (
            (
                name,
                len(x),
                x["is_wrong"].sum(),
                (x["ratio"] < 1).sum(),
                x["ratio"].median(),
                x["ratio"].min(),
                x["wait"].median(),
            )
            for name, x in parts.items()
            if len(x)
        ),
    )


if __name__ == "__main__":
    main()
