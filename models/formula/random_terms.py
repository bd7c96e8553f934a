"""Random terms as blocks of effects that share a covariance matrix."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .columns import Values, coded, factor, recode, spell
from .covariances import AUTOREGRESSIVE, COVARIANCES
from .matrix import Coding, Layout, term_name
from .parser import Node
from .syntax import Bar, Term

MAX_CORRELATED = 20  # effects in a term with a free covariance, which has 210 parameters
MAX_PATTERNED = 40  # effects in a term whose correlations have one parameter


@dataclass(frozen=True)
class Block:
    """The effects of one group that share a covariance matrix."""

    group: str
    index: np.ndarray  # (row,)
    effects: list[str]
    matrix: np.ndarray | None  # (row, effect); None for a lone intercept
    covariance: str


class Clusters:
    """Learns each group's clusters from the first rows, and finds them in later ones."""

    def __init__(self) -> None:
        self.labels: dict[Node, pd.Index] = {}  # of each grouping variable
        self.clusters: dict[str, pd.Index] = {}  # of each group, by its name
        self._spellings: dict[frozenset[Node], Term] = {}  # a:b and b:a are one group

    def index(self, group: Term, values: Mapping[Node, Values]) -> tuple[str, np.ndarray]:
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
        if len(clusters) < 2:
            raise ValueError(
                f"Group {name!r} has only one level, so its variance cannot be estimated. "
                "Remove the term, or use data with several clusters."
            )
        return name, index.astype(np.int32)


def most_effects(bar: Bar) -> int | None:
    """The limit on a correlated term's effects."""
    covariance = COVARIANCES[bar.covariance]
    if not covariance.is_correlated:
        return None
    return MAX_PATTERNED if covariance.pattern else MAX_CORRELATED


def check_times(bar: Bar, codings: Mapping[Node, Coding]) -> None:
    """An autoregression runs along the levels of one factor, so they must be in order."""
    if COVARIANCES[bar.covariance].pattern is not AUTOREGRESSIVE:
        return
    variables = [variable for term in bar.terms for variable in term]
    levels = codings[variables[0]].levels if variables else None
    if levels is None or len(bar.terms) > 1 or len(variables) > 1:
        time = variables[0].label if variables else "time"
        time = f"factor({time})" if levels is None else time
        raise ValueError(
            f"{bar.label!r} needs one factor for the times and no intercept. Write "
            f"{bar.covariance}(0 + {time} | {term_name(bar.group)})."
        )
    names = list(map(spell, levels.tolist()))
    parts = [re.fullmatch(r"(\D*)(\d+)(\D*)", name) for name in names]
    is_numbered = all(parts) and len({part.group(1, 3) for part in parts if part}) == 1
    numbers = [int(part[2]) for part in parts if part]
    if is_numbered and names == sorted(names) and numbers != sorted(numbers):
        raise ValueError(
            f"In {bar.label!r} the times are in the order {', '.join(names)}, as text is sorted. "
            "Give them as numbers inside factor(), or as a pandas Categorical in their order."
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
        merged[block.group, None] = Block(block.group, block.index, effects, matrix, "diag")
    return list(merged.values())


def block_of(
    bar: Bar, layout: Layout, values: Mapping[Node, np.ndarray], group: str, index: np.ndarray
) -> Block:
    if not any(bar.terms):
        return Block(group, index, ["Intercept"], None, bar.covariance)
    matrix = layout.matrix(values, len(index))
    return Block(group, index, layout.names, matrix, bar.covariance)
