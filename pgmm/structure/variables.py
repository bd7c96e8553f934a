"""Named arrays laid end to end in one vector, with the model's dims and labels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import pymc as pm
import xarray as xr


@dataclass(frozen=True)
class Vector:
    """Where each named array lies in a flat vector."""

    shapes: dict[str, tuple[int, ...]]

    @cached_property
    def slices(self) -> dict[str, slice]:
        ends = list(accumulate(map(math.prod, self.shapes.values()), initial=0))
        return dict(zip(self.shapes, map(slice, ends, ends[1:]), strict=False))

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def split(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        """Arrays of shape (..., *shape) from a vector of shape (..., size)."""
        return {
            name: flat[..., at].reshape(flat.shape[:-1] + self.shapes[name])
            for name, at in self.slices.items()
        }

    def owner(self, index: int) -> tuple[str, int]:
        """The array that holds an element, and the element's flat index in it."""
        name = next(name for name, at in self.slices.items() if index < at.stop)
        return name, index - self.slices[name].start


class Labels:
    """The dims and coords of a model's variables, as they were when it was read."""

    def __init__(self, model: pm.Model) -> None:
        self._dims = dict(model.named_vars_to_dims)
        self._coords = dict(model.coords)
        self._arrays: dict[str, np.ndarray] = {}

    def alias(self, name: str, like: str) -> None:
        """Give ``name`` the dims of ``like``, unless it has its own."""
        if name not in self._dims and like in self._dims:
            self._dims[name] = self._dims[like]

    def dims(self, name: str, shape: tuple[int, ...]) -> list[str]:
        given = self._dims.get(name) or ()
        given = given if len(given) == len(shape) else [None] * len(shape)
        return [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(given)]

    def coords(self, dim: str, length: int) -> np.ndarray:
        values = self._coords.get(dim)
        if values is None or len(values) != length:
            return np.arange(length)
        if dim not in self._arrays:
            text = any(isinstance(value, str | tuple) for value in values[:1] + values[-1:])
            self._arrays[dim] = np.fromiter(values, object, length) if text else np.asarray(values)
        return self._arrays[dim]

    def element(self, name: str, shape: tuple[int, ...], index: int) -> str:
        """One element as the user knows it, such as ``beta[time]``."""
        at = np.unravel_index(index, shape)
        dims = self.dims(name, shape)
        parts = [str(self.coords(d, n)[i]) for d, n, i in zip(dims, shape, at, strict=True)]
        return f"{name}[{', '.join(parts)}]" if parts else name

    def dataset(self, arrays: Mapping[str, np.ndarray], lead: tuple[str, ...] = ()) -> xr.Dataset:
        """The arrays with their labels. ``lead`` names the axes in front, such as the draws'."""
        variables, coords = {}, {}
        for name, values in arrays.items():
            dims = [*lead, *self.dims(name, np.shape(values)[len(lead) :])]
            variables[name] = (dims, values)
            for dim, length in zip(dims, np.shape(values), strict=True):
                if dim not in coords:
                    coords[dim] = self.coords(dim, length)
        return xr.Dataset(variables, coords)
