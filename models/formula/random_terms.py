"""Random terms as blocks of effects that share a covariance matrix."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from .columns import Values, coded, factor, recode, spell
from .covariances import COVARIANCES, MOST_EFFECTS
from .matrix import Coding, Layout, term_name
from .parser import Node
from .syntax import Bar, Term
from .timeline import NewLevels, Timeline
from .times import Clock


@dataclass(frozen=True)
class Block:
    """The effects of one group that share a covariance matrix.

    Effects at times have those ``steps``, and the ``typical_gap`` between two rows of a cluster.
    In new rows, an index past the fitted clusters is one of the ``new_levels``: a time that was not
    fitted, which takes the place of the first effect.
    """

    group: str
    index: np.ndarray  # (row,)
    effects: list[str]
    matrix: np.ndarray | None  # (row, effect); None for a lone intercept
    covariance: str
    is_own: np.ndarray | None = None  # (row,); under by=, whether the block reaches it
    steps: tuple[int, ...] = ()
    typical_gap: int = 1
    new_levels: NewLevels | None = None


class Members(NamedTuple):
    """Each row's cluster in a group. One that is not the group's own may name any cluster."""

    group: str
    cluster: np.ndarray
    is_own: np.ndarray | None = None


class Clusters:
    """Learns each group's clusters from the first rows, and finds them in later ones."""

    def __init__(self) -> None:
        self.labels: dict[Node, pd.Index] = {}  # of each grouping variable
        self.clusters: dict[str, pd.Index] = {}  # of each group, by its name
        self._spellings: dict[frozenset[Node], Term] = {}  # a:b and b:a are one group
        self._parts: dict[tuple[str, str, int], str] = {}  # the names of the groups of by=

    def index(self, group: Term, values: Mapping[Node, Values]) -> Members:
        """The group's name and each row's cluster, which is -1 if that was not fitted."""
        group = self._spellings.setdefault(frozenset(group), group)
        name, codes = term_name(group), []
        for variable in group:
            if values[variable].ndim > 1:
                raise ValueError(f"The group {variable.label!r} must be one column.")
            if variable in self.labels:
                codes.append(recode(factor(values[variable]), self.labels[variable]))
            else:
                own, self.labels[variable] = coded(values[variable])
                codes.append(own)
        levels = [self.labels[variable] for variable in group]
        if len(group) == 1:
            index, clusters = codes[0], self.clusters.setdefault(name, levels[0])
        else:
            pairs = pd.MultiIndex(levels, codes, verify_integrity=False)
            if name not in self.clusters:
                present = pd.MultiIndex.from_arrays(codes).unique().sort_values()
                known = [present.get_level_values(level) for level in range(len(group))]
                self.clusters[name] = pd.MultiIndex(levels, known)
            clusters = self.clusters[name]
            index = clusters.get_indexer(pairs)
        return Members(name, index.astype(np.int32))

    def check_several(self, name: str) -> None:
        if len(self.clusters[name]) < 2:
            raise ValueError(
                f"Group {name!r} has only one level, so its variance cannot be estimated. "
                "Remove the term, or use data with several clusters."
            )

    def split(self, rows: Members, by: Coding, codes: np.ndarray) -> list[Members]:
        """A group for each level of ``by``, with only the clusters that have that level."""
        assert by.levels is not None
        whole, parts = self.clusters[rows.group], []
        for code, level in enumerate(by.levels.tolist()):
            is_own, key = codes == code, (rows.group, by.label, code)
            if key not in self._parts:
                name = f"{rows.group}_{spell(level)}"
                while name in self.clusters:
                    name += f"_{by.label}"
                self._parts[key], self.clusters[name] = name, whole[np.unique(rows.cluster[is_own])]
                self.check_several(name)
            positions = np.append(self.clusters[self._parts[key]].get_indexer(whole), -1)
            index = np.where(is_own, positions[rows.cluster], 0).astype(np.int32)
            parts.append(Members(self._parts[key], index, is_own))
        return parts


def most_effects(bar: Bar) -> int | None:
    """The limit on a correlated term's effects."""
    return MOST_EFFECTS.get(COVARIANCES[bar.covariance].correlations)


def is_sparse_series(bar: Bar, times: int, clusters: int) -> bool:
    """Whether it is an ``ar1`` with one cluster, or with too many times for a dense covariance."""
    return bar.covariance == "ar1" and (clusters == 1 or times > MOST_EFFECTS["autoregressive"])


def check_times(bar: Bar, count: int) -> None:
    if count > (most := most_effects(bar) or count):
        raise ValueError(
            f"{bar.label!r} gives each cluster {count:,} effects, and the limit is {most}. "
            "ar1() and ou() take any number of times."
        )


def merge(blocks: list[Block], copies: int) -> list[Block]:
    """Join each group's uncorrelated effects in one block. ``copies`` of each effect are drawn."""
    merged: dict[tuple[str, int | None], Block] = {}
    for position, block in enumerate(blocks):
        earlier = [name for x in merged.values() if x.group == block.group for name in x.effects]
        if twice := [name for name in block.effects if name in earlier]:
            raise ValueError(
                f"Group {block.group!r} has the effect {twice[0]!r} twice. "
                "Write (0 + x | g) for a slope without an intercept."
            )
        if block.covariance != "diag" and copies * len(block.effects) > 1:
            merged[block.group, position] = block
            continue
        effects, matrix = block.effects, block.matrix
        if first := merged.get((block.group, None)):
            ones = np.ones((len(block.index), 1))
            matrix = np.hstack([ones if x.matrix is None else x.matrix for x in (first, block)])
            effects = first.effects + effects
        merged[block.group, None] = replace(
            block, effects=effects, matrix=matrix, covariance="diag"
        )
    return list(merged.values())


def block_of(bar: Bar, layout: Layout, values: Mapping[Node, np.ndarray], rows: Members) -> Block:
    matrix = layout.matrix(values, len(rows.cluster)) if any(bar.terms) else None
    effects = layout.names if any(bar.terms) else ["Intercept"]
    return Block(rows.group, rows.cluster, effects, matrix, bar.covariance, rows.is_own)


def block_of_times(
    bar: Bar, clock: Clock, times: np.ndarray, rows: Members, clusters: int, copies: int
) -> Block:
    """An effect for each fitted time."""
    fitted, steps = clock.steps(clock.times, bar.label), clock.steps(times, bar.label)
    if COVARIANCES[bar.covariance].correlations == "toeplitz" and fitted[-1] >= len(fitted):
        raise ValueError(
            f"In {bar.label!r} the times are not equally spaced, so their lags are in doubt. For "
            "equal steps, give them as a pandas Categorical whose levels all occur. Or use "
            "hetar1(), which counts the distances, or us()."
        )
    column = np.searchsorted(fitted, steps).clip(max=len(fitted) - 1)
    index, new_levels = rows.cluster, None
    if (is_new := fitted[column] != steps).any():
        if bar.covariance != "ar1" or copies > 1:
            raise ValueError(
                f"{bar.label!r} has effects only at the fitted times {clock.labels.tolist()}. For "
                "other times, predict with cluster='zero'."
            )
        every = Timeline(np.arange(clusters).repeat(len(fitted)), np.tile(fitted, clusters))
        places, new_levels = every.locate(index, steps, "corr")
        beyond = np.where(index < 0, -1, clusters + places - len(every.time))
        index, column = np.where(is_new, beyond, index), np.where(is_new, 0, column)
    own = slice(None) if rows.is_own is None else rows.is_own
    return Block(
        group=rows.group,
        index=index,
        effects=[f"{clock.label}[{spell(label)}]" for label in clock.labels.tolist()],
        matrix=np.eye(len(fitted))[column],
        covariance=bar.covariance,
        is_own=rows.is_own,
        steps=tuple(fitted.astype(int).tolist()),
        typical_gap=max(int(Timeline.of(rows.cluster[own], steps[own]).typical_gap), 1),
        new_levels=new_levels,
    )
