"""``ou(time | g)`` and a long ``ar1``: each effect depends on the one before it alone."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from pgmm.precision.innovations import Innovations, Regressions

from ..families.priors import step_correlation
from ..formula.columns import spell
from ..formula.syntax import TermCall
from ..formula.timeline import DECAYS, Timeline
from .contract import PenalisedTerm, TermDesign, TermRows, settings_of
from .correlated import Correlated, range_prior


@dataclass(frozen=True, eq=False, kw_only=True)
class Series(PenalisedTerm):
    """An effect for each time of each cluster. Under ``by=``, it has the rows of one ``level``."""

    call: TermCall
    level: int | None
    timeline: Timeline

    def design(self, rows: TermRows) -> TermDesign:
        cluster, time = _clusters_and_times(self.call, rows)
        if self.call.by is None:
            index, new_levels = self.timeline.locate(cluster, time, _parameter(self.call))
            return TermDesign(index, new_levels=new_levels)
        index, is_own = np.zeros(len(time), int), rows.values[self.call.by] == self.level
        own = cluster[is_own], time[is_own]
        index[is_own], new_levels = self.timeline.locate(*own, _parameter(self.call))
        return TermDesign(index, is_own.astype(float), new_levels=new_levels)


def learn_series(call: TermCall, rows: TermRows) -> list[tuple[PenalisedTerm, TermDesign]]:
    settings_of(call, ())
    if len(call.variables) != 1:
        raise ValueError(f"{call.label!r} needs one time, as in ou(day | subject).")
    if call.by is None:
        terms = [_learn(call, rows, None)]
    else:
        levels = rows.codings[call.by].levels
        assert levels is not None
        terms = [
            replace(term, name=f"{term.name}_{label}", label=f"{call.label}: {label}")
            for code, label in enumerate(map(spell, levels.tolist()))
            for term in [_learn(call, rows, code)]
        ]
    return [(term, term.design(rows)) for term in terms]


def _learn(call: TermCall, rows: TermRows, level: int | None) -> Series:
    cluster, time = _clusters_and_times(call, rows)
    own = slice(None) if call.by is None else rows.values[call.by] == level
    timeline, parameter = Timeline.of(cluster[own], time[own]), _parameter(call)
    if not timeline.follows.any():
        raise ValueError(
            f"In {call.label!r} no cluster has two different times, so their correlation cannot "
            "be estimated."
        )
    if parameter == "corr":
        prior = partial(step_correlation, typical_gap=int(timeline.typical_gap))
    else:
        spans = np.bincount(timeline.cluster[timeline.follows], timeline.gaps)
        prior = partial(range_prior, shortest=timeline.typical_gap, longest=spans.max())
    parents = np.where(timeline.follows, np.arange(len(timeline.time)) - 1, -1)[:, None]
    precision = Innovations(parents, partial(_regressions, timeline, parameter))
    return Series(
        label=call.label,
        name=rows.group or call.function,
        penalty=Correlated(precision, parameter, prior),
        levels=_labels(call, rows, timeline),
        group=rows.group,
        holds_data=True,
        call=call,
        level=level,
        timeline=timeline,
    )


def _parameter(call: TermCall) -> str:
    return "corr" if call.function == "ar1" else "range"


def _clusters_and_times(call: TermCall, rows: TermRows) -> tuple[np.ndarray, np.ndarray]:
    (variable,) = call.variables
    time = rows.values[variable]
    if call.function == "ar1":
        time = rows.clocks[variable].steps(time, call.label)
    return np.zeros(len(time), int) if rows.cluster is None else rows.cluster, time


def _regressions(timeline: Timeline, parameter: str, value: float) -> Regressions:
    weights, slopes = np.zeros((2, len(timeline.time)))
    weights[timeline.follows], slopes[timeline.follows] = DECAYS[parameter](timeline.gaps, value)
    variances, variance_slopes = 1 - weights**2, -2 * weights * slopes
    return Regressions(weights[:, None], variances, slopes[None, :, None], variance_slopes[None])


def _labels(call: TermCall, rows: TermRows, timeline: Timeline) -> list[str]:
    """Such as "s01:14"."""
    clock = rows.clocks[call.variables[0]]
    fitted = clock.steps(clock.times, call.label) if call.function == "ar1" else clock.times
    times = _spelt(clock.labels)[np.searchsorted(fitted, timeline.time)]
    if rows.clusters is not None:
        times = _spelt(rows.clusters)[timeline.cluster] + ":" + times
    return times.tolist()


def _spelt(labels: pd.Index) -> np.ndarray:
    parts = (x if isinstance(x, tuple) else (x,) for x in labels.tolist())
    return np.array([":".join(map(spell, each)) for each in parts], object)
