"""Draws as an ArviZ tree in the model's own names."""

from numbers import Integral
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_observations


def check_counts(**counts: int) -> None:
    """Refuse a count that is not a positive whole number."""
    for name, value in counts.items():
        if not isinstance(value, Integral) or value < 1:
            raise ValueError(f"{name} must be a positive whole number, not {value!r}.")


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
