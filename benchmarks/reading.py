"""`pgmm.models.read` beside `pandas.read_csv`, on files as different programs write them."""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import pgmm

FORMULA = "y ~ x + z + arm + (1 | patient)"
# By name: how the file is written, and what pandas must be told to read it.
STYLES = {
    "commas": ({"index": False}, {}),
    "R's write.csv": ({"quoting": 2, "na_rep": "NA"}, {}),
    "semicolons, decimal commas, CRLF": (
        {"index": False, "sep": ";", "decimal": ",", "lineterminator": "\r\n"},
        {"sep": ";", "decimal": ","},
    ),
    "blanks": ({"index": False, "sep": " ", "na_rep": "NA"}, {"sep": " "}),
}


def simulate(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "patient": rng.integers(rows // 20, size=rows),
            "y": rng.integers(2, size=rows),
            "x": rng.normal(size=rows),
            "z": rng.normal(size=rows).round(4),
            "arm": rng.choice(["placebo", "drug"], rows),
            "visits": rng.poisson(4, rows),
            "weight": np.where(rng.random(rows) < 0.02, np.nan, rng.normal(70, 9, rows)),
        }
    )


def seconds(read) -> float:
    """The least processor time of three."""
    times = []
    for _ in range(3):
        began = time.process_time()
        read()
        times.append(time.process_time() - began)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    data = simulate(parser.parse_args().rows)
    print("| File | MB | `pandas.read_csv` | `read`, with a formula | `read`, without |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.csv"
        for style, (written, told) in STYLES.items():
            data.to_csv(path, **written)
            found = pgmm.models.read(path, FORMULA)
            np.testing.assert_allclose(found[["x", "weight"]], data[["x", "weight"]], rtol=1e-12)
            theirs = seconds(partial(pd.read_csv, path, **told))
            ours = [seconds(partial(pgmm.models.read, path, text)) for text in (FORMULA, None)]
            cells = " | ".join(f"{each:.2f} s ({each / theirs:.1f} times)" for each in ours)
            print(f"| {style} | {path.stat().st_size / 1e6:.0f} | {theirs:.2f} s | {cells} |")


if __name__ == "__main__":
    main()
