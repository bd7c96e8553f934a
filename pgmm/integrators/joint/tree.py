"""Draws as an ArviZ tree in the model's own names."""

from typing import Any

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_observations


def build_tree(
    model: pm.Model,
    posterior: dict[str, np.ndarray],
    stats: dict[str, np.ndarray],
    attrs: dict[str, Any],
) -> xr.DataTree:
    """Arrays of shape (chain, draw, ...), labelled, with the observed data beside them."""
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        coords, dims = coords_and_dims_for_inferencedata(model)
        observed = {name: np.array(value) for name, value in find_observations(model).items()}
    labels: dict[str, Any] = {"coords": coords, "dims": dims}
    groups = {
        "posterior": az.dict_to_dataset(posterior, attrs=attrs, check_conventions=False, **labels),
        "sample_stats": az.dict_to_dataset(stats, check_conventions=False),
        "observed_data": az.dict_to_dataset(observed, sample_dims=[], **labels),
    }
    return xr.DataTree.from_dict(groups)
