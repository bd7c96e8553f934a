"""The runs gathered into tables, each with the reference as its first method."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pgmm.comparison import verdict
from pgmm.comparison.moments import STATISTICS
from pgmm.comparison.runs import Run
from pgmm.structure.tracing.arrays import Traced
from pgmm.structure.variables import Labels

SOUND = ("ok", "boundary")
NO_ANSWER = ("not applicable", "failed", "diverged")
INEXACT = 0.1  # a reference whose own log likelihood has a larger error is called unsound


def elements(
    found: Mapping[str, np.ndarray],
    variables: Mapping[str, Traced],
    labels: Labels,
    only: Mapping[str, list[int]] | None = None,
) -> xr.Dataset:
    """A (method, element) table from each method's statistics, or of ``only`` some elements."""
    places = [(name, x.shape, i) for name, x in variables.items() for i in range(x.size)]
    values = np.reshape(list(found.values()), (len(found), len(STATISTICS), len(places)))
    series = [each for name, x in variables.items() for each in _series(name, x.shape, labels)]
    texts = {
        "variable": [name for name, _, _ in places],
        "series": [name for name, _ in series],
        "level": [level for _, level in series],
        "label": [labels.element(*place) for place in places],
    }
    coords = {name: ("element", np.array(x, object)) for name, x in texts.items()}
    table = xr.Dataset(
        {name: (("method", "element"), values[:, i]) for i, name in enumerate(STATISTICS)},
        {"method": list(found), "position": ("element", [i for _, _, i in places]), **coords},
    )
    if only:
        table = table.isel(element=[i in only[name] for name, _, i in places])
    return verdict.differences(table)


def _series(name: str, shape: tuple[int, ...], labels: Labels) -> list[tuple[str, str]]:
    """For each element: a name for those on its scale, such as all slopes, and its own label."""
    if not shape:
        return [(name, name)]
    coords = [labels.coords(d, n) for d, n in zip(labels.dims(name, shape), shape, strict=True)]
    axis, found = int(np.argmax(shape)), []
    for place in product(*([str(label) for label in each] for each in coords)):
        rest = ", ".join(place[:axis] + place[axis + 1 :])
        found.append((f"{name}[{rest}]" if rest else name, place[axis]))
    return found


def summarise(
    level: str, runs: Mapping[str, Run], parameters: xr.Dataset, effects: xr.Dataset
) -> pd.DataFrame:
    """A row for each method."""
    name = "log_evidence" if level == "posterior" else "log_marginal"
    unit = "se" if level == "fit" else "sd"
    reference = next(iter(runs.values()))
    unsound = why_unsound(reference, name)
    rows = {}
    for method, run in runs.items():
        value, base = run.likelihood, reference.likelihood
        row: dict[str, Any] = {name: value.value, "error": value.error, "mcse": value.mcse}
        row["kind"] = value.kind if np.isfinite(value.value) else ""
        row["difference"] = value.value - base.value
        if level == "fit":
            row["likelihood_lost"] = reference.exact - run.exact
        own, theirs = (_row(table, method) for table in (parameters, effects))
        if level != "conditional":
            row |= _parameter_columns(own)
        row |= _effect_columns(theirs)
        row |= {"seconds": run.clock.running, "compile_seconds": run.clock.compiling}
        will_do = None
        if run is reference and run.tree is not None:
            text = f"reference, unsound: {unsound}" if unsound else "reference"
        elif run.status in NO_ANSWER:
            text = f"{run.status}: {' '.join(run.messages)}"
        elif reference.status in NO_ANSWER:
            text = f"not compared: the reference {reference.status}"
        else:
            found = {"parameters": verdict.findings(own, unit)} if own.sizes["element"] else {}
            found["effects"] = verdict.findings(theirs, "sd", "effects")
            mcse = math.hypot(value.mcse, base.mcse)
            is_bound = value.kind == "lower_bound"
            found[name] = verdict.likelihood_finding(name, row["difference"], mcse, is_bound)
            limits = np.concatenate([own["shift_limit"], theirs["shift_limit"]])
            will_do, text = verdict.verdict(found, limits.max(initial=0), unit)
            if run.status not in SOUND:
                will_do, text = None, f"{run.status}, and {text}"
            if unsound:
                will_do, text = None, f"{text} (against an unsound reference)"
        rows[method] = row | {
            "status": run.status,
            "will_do": will_do or verdict.answer(text),
            "verdict": text,
            "messages": "\n".join(run.messages),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")


def why_unsound(reference: Run, name: str) -> str:
    """Why the reference is no yardstick, if it is not."""
    value = reference.likelihood
    if reference.status not in SOUND:
        return " ".join(reference.messages) or reference.status
    if value.error > INEXACT:
        return f"its own {name} is off by {value.error:.2g}"
    if np.isfinite(value.value) and np.isnan(value.error):
        return f"the error in its {name} could not be measured"
    return ""


def _row(table: xr.Dataset, method: str) -> xr.Dataset:
    """One method's elements: none, if it gave no answer."""
    if method in table["method"]:
        return table.sel({"method": method})
    return table.isel(method=0, element=slice(0))


def _parameter_columns(row: xr.Dataset) -> dict[str, Any]:
    shifts = np.abs(row["shift"].values)
    largest = verdict.extreme(shifts)
    return {
        "max_shift": largest,
        "parameter": str(row["label"].values[np.nanargmax(shifts)]) if largest > 0 else "",
        "sd_ratio": _worst_ratio(row),
    }


def _effect_columns(row: xr.Dataset) -> dict[str, float]:
    shifts = pd.Series(row["shift"].values)
    return {
        "effect_rms_shift": math.sqrt((shifts**2).mean()),
        "effect_max_shift": shifts.abs().max(),
        "effect_sd_ratio": _worst_ratio(row),
    }


def _worst_ratio(row: xr.Dataset) -> float:
    return math.exp(verdict.extreme(np.log(row["sd_ratio"].values)))
