"""Saved results."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import xarray as xr

from pgmm.inference.fitted.fit import Fit
from pgmm.inference.fitted.fitting import restore
from pgmm.results.migration import migrated
from pgmm.results.storage import PathLike, read_groups

if TYPE_CHECKING:
    from pgmm.comparison import Comparison
    from pgmm.inference.many.fits import Fits
    from pgmm.structure.pymc.entry import Model


def load(
    path: PathLike, model: Model | None = None, *, responses: Any = None, progressbar: bool = True
) -> Fit | Fits | Comparison:
    """Read what ``save`` wrote.

    Parameters
    ----------
    model
        The model of a fit, with the same data. Printing and tabulating do not need it;
        predicting, simulating and profiling do.
    responses
        Those of `fit_many`. With the model, they let ``fits[name]`` give a whole fit again.

    Examples
    --------
    >>> import tempfile
    >>> import pgmm
    >>> model = pgmm.models.cbpp()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pgmm.fit(model).save(f"{folder}/cbpp.nc")
    ...     fit = pgmm.load(f"{folder}/cbpp.nc", model)
    >>> len(fit.predict())
    56
    """
    kind, groups = read_groups(path)
    try:
        groups = migrated(kind, groups)
        if kind == "fit":
            return restore(groups, model, progressbar)
        if kind == "fits":
            from pgmm.study import many

            return many.restore(groups, model, responses)
        from pgmm import comparison

        return comparison.restore(xr.DataTree.from_dict(groups))
    except KeyError as error:
        raise ValueError(f"{str(path)!r} is damaged: it lacks {error}. Save it again.") from error
