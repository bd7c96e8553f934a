"""Draws as an ArviZ tree in the model's own names."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from pymc.backends.arviz import find_observations

from pgmm.structure.variables import Labels

LEAD = ("chain", "draw")


def observations(model: pm.Model) -> dict[str, np.ndarray]:
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        return {name: np.array(value) for name, value in find_observations(model).items()}


def build_tree(
    model: pm.Model,
    posterior: Mapping[str, np.ndarray],
    stats: Mapping[str, np.ndarray],
    attrs: Mapping[str, Any] | None = None,
    labels: Labels | None = None,
) -> xr.DataTree:
    """Arrays of shape (chain, draw, ...), labelled, with the observed data beside them."""
    labels = labels or Labels(model)
    groups = {
        "posterior": labels.dataset(posterior, LEAD).assign_attrs(attrs or {}),
        "sample_stats": labels.dataset(stats, LEAD),
        "observed_data": labels.dataset(observations(model)),
    }
    return xr.DataTree.from_dict(groups)
