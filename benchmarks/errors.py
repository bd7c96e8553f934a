"""What the default fit's small-sample errors cost beside ``reml=False``, by CPU time on one thread.

python benchmarks/errors.py [--rows 1000000]

A time runs from the formula and the DataFrame to the summary. Small data are ten sets of 12 unequal
clusters of about 20 rows.
"""

import argparse
import time
import warnings
from functools import partial

import numpy as np
from common import FORMULA, one_thread, simulate, table
from size import Cell

import pgmm

REPEATS = 3
FAMILIES = ("gaussian", "bernoulli", "poisson", "nb2", "ordinal")


def seconds(*works):
    """The least CPU time of each, taken in turn after a first run that compiles."""
    times = np.empty((1 + REPEATS, len(works)))
    for at in np.ndindex(times.shape):
        began = time.process_time()
        works[at[1]]()
        times[at] = time.process_time() - began
    return times[1:].min(axis=0)


def row(name, family, declarations):
    def fit_all(reml):
        return [pgmm.fit(each(), reml=reml, progressbar=False).summary() for each in declarations]

    plain, default = seconds(partial(fit_all, False), partial(fit_all, None)) / len(declarations)
    return [name, family, 1e3 * plain, 1e3 * default, default / plain]


def rows(size):
    for design in ("intercept", "slope", "crossed"):
        for family in FAMILIES:
            cell = Cell(family, design, 12, 20, 0.7, effect=0)
            sets = [cell.simulate(i, 1, 0) for i in range(10)]
            yield row(
                f"small, {design}", family, [partial(cell.model, x, y[:, 0]) for x, y in sets]
            )
    for family in ("bernoulli", "nb2", "gaussian"):
        declare = partial(pgmm.models.glmm, FORMULA, simulate(size, family), family)
        yield row(f"{size:,} rows", family, [declare])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    one_thread()
    warnings.simplefilter("ignore")
    table(["data", "family", "`reml=False`, ms", "default, ms", "ratio"], rows(options.rows))
