"""Any library's table as a pandas DataFrame."""

from __future__ import annotations

from typing import Any

import narwhals as nw
import pandas as pd


def as_frame(data: Any) -> pd.DataFrame:
    """A polars or an Arrow table, or anything that ``pandas.DataFrame`` takes."""
    if not is_foreign_frame(data):
        return pd.DataFrame(data)
    table = nw.from_native(data).lazy().collect()
    frame = table.to_pandas()
    for name, dtype in table.schema.items():
        # Unlike an Enum's, these levels are in the order in which they were met, by chance.
        if dtype == nw.Categorical and table.implementation.is_polars():
            frame[name] = frame[name].cat.reorder_categories(sorted(frame[name].cat.categories))
    return frame


def is_foreign_frame(data: Any) -> bool:
    """Whether it is the table of a library other than pandas."""
    if isinstance(data, pd.DataFrame):
        return False
    return isinstance(nw.from_native(data, pass_through=True), nw.DataFrame | nw.LazyFrame)
