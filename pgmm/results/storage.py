"""Results as netCDF files, with a format version, a checksum and no pickle.

netCDF takes only some names, attributes and types. So names are percent-encoded, and attributes and
every array that is not numeric are held as JSON.
"""

from __future__ import annotations

import datetime as dt
import json
import os
from collections.abc import Callable, Mapping
from decimal import Decimal
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, get_args
from urllib.parse import quote, unquote

import numpy as np
import pandas as pd
import xarray as xr

from pgmm.files import save

FORMAT = 2
_READABLE = (1, FORMAT)

Kind = Literal["fit", "fits", "comparison"]
type PathLike = str | os.PathLike[str]

# For each type that JSON lacks: its class, and the ways to JSON and back. Subclasses first.
_TYPES: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "tuple": (tuple, list, tuple),
    "dict": (Mapping, lambda x: [list(pair) for pair in x.items()], dict),
    "array": (np.ndarray, np.ndarray.tolist, np.array),
    "missing": (type(pd.NA), lambda x: None, lambda x: pd.NA),
    "timestamp": (dt.datetime | np.datetime64, str, pd.Timestamp),
    "date": (dt.date, str, dt.date.fromisoformat),
    "time": (dt.time, str, dt.time.fromisoformat),
    "timedelta": (dt.timedelta | np.timedelta64, lambda x: str(pd.Timedelta(x)), pd.Timedelta),
    "period": (pd.Period, lambda x: [str(x), x.freqstr], lambda x: pd.Period(*x)),
    "interval": (pd.Interval, lambda x: [x.left, x.right, x.closed], lambda x: pd.Interval(*x)),
    "decimal": (Decimal, str, Decimal),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}


def write(groups: Mapping[str, xr.Dataset], path: PathLike, kind: Kind) -> None:
    """Write groups by their paths. An existing file is replaced whole or not at all."""
    stored = xr.DataTree.from_dict({quote(key): _encode(group) for key, group in groups.items()})
    stored.attrs |= {"pgmm_format": FORMAT, "pgmm_kind": kind, "pgmm_checksum": _checksum(stored)}
    # HDF5 crashes the process when a write fails, so it only ever writes to memory.
    save(path, stored.to_netcdf(engine="h5netcdf"))


def read_groups(path: PathLike) -> tuple[Kind, dict[str, xr.Dataset]]:
    """The kind of a result, and its groups by path. Unlike a tree's, their dims may hold a '/'."""
    name = os.fspath(path)
    with Path(path).expanduser().open("rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf") as tree:
                version, kind = tree.attrs.get("pgmm_format"), tree.attrs.get("pgmm_kind")
                groups = _checked_groups(tree.load()) if version in _READABLE else {}
        except (OSError, ValueError, LookupError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"{name!r} is not a whole pgmm result: it is truncated, damaged or not netCDF. "
                "Copy it again, or save the result again."
            ) from error
    if version is None or (version in _READABLE and kind not in get_args(Kind)):
        raise ValueError(f"{name!r} is netCDF, but not a pgmm result. Try xarray.open_datatree.")
    if version not in _READABLE:
        raise ValueError(
            f"{name!r} has format {version}, from a newer pgmm. This one reads up to format "
            f"{FORMAT}: upgrade pgmm."
        )
    if version != FORMAT and kind != "comparison":  # whose groups have not changed
        groups["/"].attrs["format"] = int(version)
    return kind, groups  # type: ignore[return-value]


def _checked_groups(stored: xr.DataTree) -> dict[str, xr.Dataset]:
    # The first release wrote no checksum.
    if "pgmm_checksum" in stored.attrs and stored.attrs["pgmm_checksum"] != _checksum(stored):
        raise ValueError("The contents do not match their checksum.")
    return {unquote(node.path): _decode(node.to_dataset(inherit=False)) for node in stored.subtree}


def _checksum(stored: xr.DataTree) -> str:
    """Of the contents and not of the file's bytes, so that it survives repacking by other tools."""
    digest = sha256()
    for node in sorted(stored.subtree, key=lambda node: node.path):
        group = node.to_dataset(inherit=False)
        digest.update(json.dumps([node.path, group.attrs.get("pgmm_group")]).encode())
        for name, x in sorted(group.variables.items()):
            digest.update(json.dumps([name, x.dims, x.shape, sorted(x.attrs.items())]).encode())
            if x.dtype.kind in "biuf":
                digest.update(np.ascontiguousarray(x.values, x.dtype.newbyteorder("<")))
            else:
                digest.update(json.dumps(x.values.tolist()).encode())
    return digest.hexdigest()


def from_frame(frame: pd.DataFrame) -> xr.Dataset:
    """A table as a group, whatever its index and its column names are."""
    levels = [frame.index.get_level_values(i) for i in range(frame.index.nlevels)]
    parts = [*levels, *(column for _, column in frame.items())]
    names = {"index": list(frame.index.names), "columns": list(frame.columns)}
    variables = {f"column{i}": ("row", part.to_numpy()) for i, part in enumerate(parts)}
    return xr.Dataset(variables, attrs=names | {"attrs": frame.attrs})


def to_frame(group: xr.Dataset | xr.DataTree) -> pd.DataFrame:
    """The table that `from_frame` was given."""
    index, columns = group.attrs["index"], group.attrs["columns"]
    parts = {i: group[f"column{i}"].values for i in range(len(index) + len(columns))}
    frame = pd.DataFrame(parts).set_index(list(range(len(index)))).rename_axis(index)
    frame.columns, frame.attrs = pd.Index(columns), group.attrs["attrs"]
    return frame


def _as_json(x: Any) -> Any:
    if isinstance(x, str | float | int | None):
        return x
    if isinstance(x, list):
        return list(map(_as_json, x))
    for tag, (kind, forward, _) in _TYPES.items():
        if isinstance(x, kind):
            return {tag: _as_json(forward(x))}
    return x.item() if isinstance(x, np.generic) else str(x)


def _from_json(tagged: dict[str, Any]) -> Any:
    ((tag, value),) = tagged.items()
    return _TYPES[tag][2](value)


_loads = json.JSONDecoder(object_hook=_from_json).decode


def _encode(group: xr.Dataset) -> xr.Dataset:
    variables = {}
    for name, x in group.variables.items():
        values, attrs = x.values, {"pgmm_attrs": json.dumps(_as_json(x.attrs))}
        if values.dtype.kind not in "biuf":
            attrs["pgmm_dtype"] = values.dtype.str
            texts = [json.dumps(_as_json(item)) for item in values.flat]
            values = np.array(texts, object if texts else str).reshape(values.shape)
        variables[_escape(name)] = xr.Variable(list(map(_escape, x.dims)), values, attrs)
    about = {"attrs": group.attrs, "order": list(group.variables), "coords": list(group.coords)}
    return xr.Dataset(variables, attrs={"pgmm_group": json.dumps(_as_json(about))})


def _decode(stored: xr.Dataset) -> xr.Dataset:
    if "pgmm_group" not in stored.attrs:  # it only holds other groups
        return xr.Dataset()
    about, variables = _loads(stored.attrs["pgmm_group"]), {}
    for name in about["order"]:
        x = stored.variables[_escape(name)]
        values = x.values
        if dtype := x.attrs.get("pgmm_dtype"):
            items = np.fromiter(map(_loads, values.flat), object, values.size)
            values = (pd.Index(items).to_numpy() if np.dtype(dtype).kind in "mM" else items).astype(
                dtype
            )
        dims = [unquote(str(dim)) for dim in x.dims]
        variables[name] = xr.Variable(dims, values.reshape(x.shape), _loads(x.attrs["pgmm_attrs"]))
    coords = {name: variables.pop(name) for name in about["coords"]}
    return xr.Dataset(variables, coords, about["attrs"])


def _escape(name: Any) -> str:
    return quote(str(name), safe="").replace(".", "%2E")
