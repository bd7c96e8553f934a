"""Methods and estimates as the plain values that a file can hold."""

from __future__ import annotations

from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import xarray as xr

import pgmm
from pgmm.integrators.base import Method
from pgmm.quadrature import Rule
from pgmm.results.estimate import Estimate

_BY_CLUSTER = ("by_cluster", "error_by_cluster")


@dataclass(frozen=True, repr=False)
class Foreign(Method):
    """Stands for a saved method that is not pgmm's own. A file never names code to import."""

    text: str

    def __repr__(self) -> str:
        return self.text

    def require(self, verb: str) -> None:
        if verb == "fit":
            raise ValueError(f"{self!r} is not one of pgmm's methods. Fit the model with it again.")


def pack_method(value: Any) -> dict[str, Any]:
    settings = {f.name: getattr(value, f.name) for f in fields(value)}
    nested = {name: pack_method(x) for name, x in settings.items() if is_dataclass(x)}
    plain = {name: x for name, x in settings.items() if name not in nested}
    return {"class": type(value).__name__, "text": repr(value), "plain": plain, "nested": nested}


def unpack_method(packed: dict[str, Any]) -> Any:
    name = packed["class"]
    kind = Rule if name == "Rule" else getattr(pgmm, name) if name in dir(pgmm) else None
    if not (isinstance(kind, type) and issubclass(kind, Method | Rule)):
        return Foreign(packed["text"])
    return kind(**packed["plain"], **{k: unpack_method(x) for k, x in packed["nested"].items()})


def pack_estimate(estimate: Estimate) -> xr.Dataset:
    values = {f.name: getattr(estimate, f.name) for f in fields(estimate)}
    arrays = {name: values.pop(name) for name in _BY_CLUSTER if values[name] is not None}
    return xr.Dataset(arrays, attrs=values)


def unpack_estimate(group: xr.Dataset) -> Estimate:
    arrays: dict[str, Any] = {str(name): x.rename(None) for name, x in group.items()}
    return Estimate(**group.attrs, **arrays)
