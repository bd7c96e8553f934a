"""The labels in a table of parents or of neighbours."""

from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from pgmm.frames import as_frame

from ..formula.spelling import text_of

_EXACT = 2**53  # whole numbers that a float holds


def coded_labels(table: Any, count: int, most: int, needs: str) -> tuple[np.ndarray, pd.Index]:
    """The first columns as (row, column) codes, with -1 for an empty cell, and their labels.

    A column with a missing value has been read as floats, so 7, 7.0 and "7" are one label.
    """
    if isinstance(table, str | PathLike):
        raise TypeError(f"{needs}, in a DataFrame. Read the file first, as with models.read().")
    frame = as_frame(table)
    if len(frame) > most:
        raise ValueError(f"{needs}, in at most {most:,} rows, but it has {len(frame):,}.")
    if frame.shape[1] < count or not len(frame):
        raise ValueError(f"{needs}, but it has {len(frame)} rows and {frame.shape[1]} columns.")
    cells = pd.concat([frame.iloc[:, j].astype(object) for j in range(count)])
    codes, found = pd.factorize(cells)
    labels = found.infer_objects()
    if any(isinstance(x, float) and abs(x) >= _EXACT for x in found):
        raise ValueError(
            "Labels of 16 digits or more were read as floats. Read them with dtype=str."
        )
    if labels.inferred_type in ("integer", "floating", "mixed-integer-float"):
        is_whole = not any(x % 1 for x in found)
        labels = pd.Index([int(x) if is_whole else float(x) for x in found])
    else:
        same, labels = pd.factorize(pd.Series([text_of(x) or None for x in found], dtype=object))
        codes = np.append(same, -1)[codes]
    return codes.reshape(count, -1).T, pd.Index(labels.tolist())
