"""The words that say what a table of means holds."""

from __future__ import annotations

from pgmm.inference.fitted.expectation import CLUSTERS
from pgmm.inference.fitted.means.grid import Grid
from pgmm.inference.fitted.means.scales import Response
from pgmm.results.ratios import plural
from pgmm.results.table import listed


def which(grid: Grid, cluster: str | None) -> str:
    """For which cluster, averaged over what, and with what held."""
    averaged = listed(grid.averaged)
    if grid.over == "data":
        averaged = "the fitted rows" + (f" and the values of {averaged}" if averaged else "")
    elif averaged:
        averaged += " with equal weights" if grid.over == "grid" else " in proportion to the data"
    values = (f"{x:.4g}" if isinstance(x, float) else x for x in grid.held.values())
    held = listed([f"{name} = {x}" for name, x in zip(grid.held, values, strict=True)])
    parts = [
        CLUSTERS.get(cluster or ""),
        averaged and f"averaged over {averaged}",
        held and f"at {held}",
    ]
    return "".join(f", {part}" for part in parts if part)


def ratios(ratio: str, response: Response, scale: str) -> str:
    """As in "odds ratios of cure"."""
    is_part = scale == "predictor" and response.formula.zero
    return f"{plural(ratio)} of {response.name}" + (" apart from its zero part" if is_part else "")


def adjustment(adjust: str, count: int) -> str:
    if count == 1:
        return ""
    if adjust == "none":
        return "not adjusted for the number of comparisons"
    return f"adjusted for {count} comparisons by {adjust.capitalize()}'s method"


def letters(prob: float) -> str:
    return f"means that share a letter do not differ by Tukey's test at {1 - prob:.3g}"
