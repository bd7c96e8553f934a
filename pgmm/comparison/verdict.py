"""Differences from the reference, and what they come to in plain words."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter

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

# Whether a method will do, by the first word of its verdict.
ANSWERS = {"agrees": "yes", "close": "yes", "differs": "no", "reference": ""}


@dataclass(frozen=True)
class Finding:
    """A difference beyond Monte Carlo error, as a multiple of one that would change an analysis."""

    size: float
    text: str


_size = attrgetter("size")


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
            text += f", the worst of {serious.sum():,} {crowd}"
        found.append(Finding(size / matters, text))
    return found


def likelihood_finding(name: str, difference: float, mcse: float, is_bound: bool) -> list[Finding]:
    """``mcse`` is that of the difference."""
    size = abs(difference)
    if not size > max(LIKELIHOOD[0], chance_limit(ALARM, 1, _BRIDGE_DRAWS) * mcse):
        return []
    subject = f"the bound on {name}" if is_bound else name
    text = f"{subject} is {size:.3g} {'high' if difference > 0 else 'low'}"
    return [Finding(size / LIKELIHOOD[1], text)]


def verdict(found: Mapping[str, list[Finding]], resolution: float, unit: str) -> tuple[str, str]:
    """Whether the method will do; and ``agrees``, ``close`` or ``differs``, with the one reason.

    Parameters
    ----------
    found
        The findings on the things compared, in the order in which a reader cares for them.
    resolution
        The largest shift that Monte Carlo error could hide.
    """
    worst = {name: max(each, key=_size) for name, each in found.items() if each}
    for place, name in enumerate(found):
        if name in worst and worst[name].size > 1:
            will_do = f"for the {' and '.join(list(found)[:place])}" if place else "no"
            return will_do, f"differs: {worst[name].text}"
    if worst:
        return "yes", f"close: at worst, {max(worst.values(), key=_size).text}"
    if resolution < SHIFT[0]:
        return "yes", "agrees"
    return "yes", f"agrees: within Monte Carlo error, which could hide {resolution:.2g} {unit}"


def answer(text: str) -> str:
    """Whether a method will do, as far as its verdict's first word says."""
    if "unsound reference" in text or text.startswith("not compared"):
        return "cannot tell"
    return ANSWERS.get(text.partition(":")[0], "no")
