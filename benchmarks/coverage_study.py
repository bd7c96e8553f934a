"""The published coverage study, timed and checked, and the three claims that go with it.

python benchmarks/coverage_study.py [--replicates 1000] [--grid 10 20] [--figure PNG]
"""

import argparse
import sys
import threading
import time

import numpy as np
import pandas as pd
import psutil

import pgmm

GRID = [10, 20, 40, 80, 160, 320]
TOLERANCE = 0.03
# From the talk "Gaussian Variational Approximation Asymptotics for Generalised Linear Mixed
# Models": coverage by clusters and interval, along GRID. None is off its colour scale.
PUBLISHED = {
    (320, "naive"): [0.895, 0.882, 0.893, 0.878, 0.883, 0.863],
    (320, "adjusted"): [0.896, 0.884, 0.900, 0.884, 0.899, 0.896],
    (320, "mixture"): [None, None, 0.931, 0.907, 0.908, 0.896],
    (80, "naive"): [0.887, 0.882, 0.876, None, None, None],
    (80, "adjusted"): [0.892, 0.893, 0.895, 0.890, 0.892, 0.911],
    (80, "mixture"): [None, None, 0.934, 0.903, 0.903, 0.911],
}


def show(title, frame):
    print(f"\n### {title}\n")
    frame = frame.reset_index()
    print("| " + " | ".join(map(str, frame.columns)) + " |\n" + "|---" * frame.shape[1] + "|")
    for row in frame.itertuples(index=False):
        print("| " + " | ".join(f"{x:.3f}" if isinstance(x, float) else str(x) for x in row) + " |")


def by_cell(table, interval, column):
    rows = table[table["interval"] == interval]
    return rows.pivot(index="clusters", columns="cluster_size", values=column)


def watch_memory(peak):
    """The resident memory of this process and its workers together."""
    while True:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sizes = (process.as_dict(["memory_info"])["memory_info"] for process in family)
        peak[0] = max(peak[0], sum(size.rss for size in sizes if size))
        time.sleep(0.5)


def against_published(table):
    cells = {
        (m, n, interval): value
        for (m, interval), values in PUBLISHED.items()
        for n, value in zip(GRID, values, strict=True)
        if value
    }
    found = table.set_index(["clusters", "cluster_size", "interval"])[["coverage_all"]]
    found = found.assign(published=[cells.get(key, np.nan) for key in found.index]).dropna()
    return found.assign(difference=found["coverage_all"] - found["published"])


def efficiency(clusters, size, options):
    """The exact estimate's mean squared error over GVA's, on the same replicates."""
    rows = np.arange(clusters * size)
    x = np.random.default_rng(0).normal(size=len(rows))
    data = pd.DataFrame({"y": rows % 2, "x": x, "g": rows // size})
    model = pgmm.models.glmm("y ~ x + (1 | g)", data, "bernoulli")
    at = {"beta": [-1, 1], "sd_g": 1}
    found = pgmm.study.recovery(model, [pgmm.GVA(), pgmm.AGHQ()], at=at, **options)
    found = found[found["kind"] == "parameter"]
    rmse = found.pivot(index="parameter", columns="method", values="rmse")
    return (rmse["AGHQ()"] / rmse["GVA()"]) ** 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--grid", type=int, nargs="+", default=GRID)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--folder")
    parser.add_argument("--figure")
    given = parser.parse_args()
    options = {"replicates": given.replicates, "n_jobs": given.jobs, "random_seed": 1}
    peak, began = [0], time.perf_counter()
    threading.Thread(target=watch_memory, args=(peak,), daemon=True).start()
    table = pgmm.study.coverage(given.grid, given.grid, folder=given.folder, **options)
    naive = table[table["interval"] == "naive"]
    print(
        f"{len(naive) * given.replicates:,} fits in {time.perf_counter() - began:.0f} s and "
        f"{peak[0] / 1e9:.2f} GB. {naive['failed'].sum()} failed, and {naive['boundary'].sum()} "
        "were on the boundary."
    )
    if given.figure:
        pgmm.plots.coverage(table).savefig(given.figure)
    for interval in table["interval"].unique():
        show(f"Coverage of u: {interval}", by_cell(table, interval, "coverage_all"))
    show("Against the published cells", compared := against_published(table))
    show(
        "The naive interval's coverage of u - mean(u)", by_cell(table, "naive", "coverage_centred")
    )
    show("Coverage of the linear predictor", by_cell(table, "naive", "coverage_predictor"))
    ratios = pd.DataFrame({n: efficiency(n, n, options) for n in given.grid[:5]})
    show("GVA's efficiency against the exact estimate", ratios.T.rename_axis("m = n"))
    if (worst := compared["difference"].abs().max()) > TOLERANCE:
        sys.exit(f"A cell is {worst:.3f} from the published one, and the limit is {TOLERANCE}.")


if __name__ == "__main__":
    main()
