"""Saved results."""

from __future__ import annotations

from typing import TYPE_CHECKING

import xarray as xr

from pgmm.inference.fitted.fit import Fit, restore
from pgmm.results.storage import PathLike, read_groups

if TYPE_CHECKING:
    from pgmm.comparison import Comparison
    from pgmm.structure.entry import Model


def load(
    path: PathLike, model: Model | None = None, *, progressbar: bool = True
) -> Fit | Comparison:
    """Read what ``save`` wrote.

    Parameters
    ----------
    model
        The model of a fit, with the same data. Printing and tabulating do not need it;
        predicting, simulating and profiling do.
    """
    kind, groups = read_groups(path)
    try:
        if kind == "fit":
            return restore(groups, model, progressbar)
        from pgmm import comparison

        return comparison.restore(xr.DataTree.from_dict(groups))
    except KeyError as error:
        raise ValueError(f"{str(path)!r} is damaged: it lacks {error}. Save it again.") from error
