"""Differences from the reference, and what they come to in plain words."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import xarray as xr

from pgmm.comparison.moments import chance_limit

# The chance that two right methods are said to differ in one of the five things compared: the
# means and sds of the parameters, those of the effects, and the likelihood.
ALARM = 0.001
# A difference below the first size is rounding, and one past the second would change an analysis.
SHIFT = (0.01, 0.1)  # in the reference's sds
RATIO = (0.01, 0.1)  # in the log of a ratio of sds
LIKELIHOOD = (0.01, 0.5)  # in log units
_BRIDGE_DRAWS = 400  # the effective number of draws that a likelihood's mcse is taken to rest on

GRADES = ("agrees", "close", "differs")


@dataclass(frozen=True)
class Finding:
    """A difference beyond Monte Carlo error. ``grade`` indexes `GRADES`."""

    grade: int
    text: str


def differences(table: xr.Dataset) -> xr.Dataset:
    """A (method, element) table with each method set against the first.

    ``shift`` is in the reference's sds. Where it has none, as for a variance at zero, the method's
    own are used. ``shift_limit`` and ``ratio_limit`` are how far chance could take ``shift`` from
    zero and ``log(sd_ratio)`` from zero, given the number of elements.
    """
    mean, sd, mcse_mean, mcse_sd, ess = (
        table[name].values for name in ("mean", "sd", "mcse_mean", "mcse_sd", "ess")
    )
    limit = chance_limit(ALARM, mean.shape[1], np.minimum(ess, ess[0]))
    with np.errstate(all="ignore"):
        spread = np.where(sd > 1e-12 * np.abs(mean), sd, np.nan)
        unit = np.nan_to_num(np.where(np.isnan(spread[0]), spread, spread[0]))
        same = np.isclose(mean, mean[0], rtol=1e-9, atol=0) & (unit == 0) | (mean == mean[0])
        found = {
            "shift": np.where(same, 0, (mean - mean[0]) / unit),
            "sd_ratio": spread / spread[0],
            "shift_limit": np.nan_to_num(limit * np.hypot(mcse_mean, mcse_mean[0]) / unit),
            "ratio_limit": np.nan_to_num(limit * np.hypot(mcse_sd / sd, mcse_sd[0] / sd[0])),
        }
        found["shift_differs"] = np.abs(found["shift"]) > np.fmax(found["shift_limit"], SHIFT[0])
        found["sd_differs"] = np.abs(np.log(found["sd_ratio"])) > np.fmax(
            found["ratio_limit"], RATIO[0]
        )
    return table.assign({name: (table["mean"].dims, x) for name, x in found.items()})


def extreme(values: np.ndarray) -> float:
    """The value that is farthest from zero, or NaN."""
    values = values[~np.isnan(values)]
    return float(values[np.abs(values).argmax()]) if len(values) else np.nan


def findings(row: xr.Dataset, unit: str, crowd: str | None = None) -> list[Finding]:
    """The worst mean and the worst sd of one method. ``crowd`` names elements that are counted."""
    labels, found = row["label"].values, []
    shifts = np.where(row["shift_differs"], row["shift"], 0)
    with np.errstate(divide="ignore"):
        ratios = np.where(row["sd_differs"], np.log(row["sd_ratio"]), 0)
    for sizes, matters in ((shifts, SHIFT[1]), (ratios, RATIO[1])):
        if not sizes.any():
            continue
        i = int(np.abs(sizes).argmax())
        size, serious = abs(sizes[i]), np.abs(sizes) > matters
        if sizes is ratios:
            text = f"the {unit} of {labels[i]} is {np.exp(sizes[i]):.3g} times the reference's"
        elif np.isinf(size):
            text = f"{labels[i]} is {row['mean'].values[i]:.3g}"
        else:
            text = f"{labels[i]} is {size:.2g} {unit} {'high' if sizes[i] > 0 else 'low'}"
        if crowd and serious.sum() > 1:
            text += f" (the worst of {serious.sum():,} {crowd} in {len(labels):,})"
        found.append(Finding(1 + bool(serious[i]), text))
    return found


def likelihood_finding(name: str, difference: float, mcse: float, is_bound: bool) -> list[Finding]:
    """``mcse`` is that of the difference."""
    size = abs(difference)
    if not size > max(LIKELIHOOD[0], chance_limit(ALARM, 1, _BRIDGE_DRAWS) * mcse):
        return []
    subject = f"the bound on {name}" if is_bound else name
    text = f"{subject} is {size:.3g} {'high' if difference > 0 else 'low'}"
    return [Finding(1 + (size > LIKELIHOOD[1]), text)]


def verdict(found: list[Finding], resolution: float, unit: str) -> str:
    """One line that starts with a word of `GRADES`.

    ``resolution`` is the largest shift that Monte Carlo error could hide.
    """
    if not found:
        if resolution < SHIFT[0]:
            return GRADES[0]
        return (
            f"{GRADES[0]}: within Monte Carlo error, which could hide up to {resolution:.2g} {unit}"
        )
    grade = max(finding.grade for finding in found)
    return f"{GRADES[grade]}: " + "; ".join(f.text for f in found if f.grade == grade)
