"""A fit's errors by each rule, as groups of a file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import xarray as xr

from pgmm.results.sandwich import Listed, Sandwich
from pgmm.results.wald import KenwardRoger, Satterthwaite, Strata, Wald

type Rule = tuple[str, bool]  # a ``ddf``, and whether the errors are robust

_KINDS = {x.__name__: x for x in (Wald, Satterthwaite, KenwardRoger, Strata, Sandwich, Listed)}


def to_groups(errors: Mapping[Rule, Wald]) -> dict[str, xr.Dataset]:
    def group(rule: Rule, wald: Wald) -> xr.Dataset:
        arrays = {k: ([f"{k}_{i}" for i in range(x.ndim)], x) for k, x in vars(wald).items()}
        return xr.Dataset(arrays, attrs={"rule": rule, "kind": type(wald).__name__})

    return {f"/errors{i}": group(*pair) for i, pair in enumerate(errors.items())}


def from_groups(groups: Mapping[str, xr.Dataset]) -> dict[Rule, Wald]:
    own = (group for path, group in groups.items() if path.startswith("/errors"))
    return {x.attrs["rule"]: _KINDS[x.attrs["kind"]](**arrays_of(x)) for x in own}


def arrays_of(group: xr.Dataset) -> dict[str, Any]:
    return {str(name): x.values for name, x in group.items()}
