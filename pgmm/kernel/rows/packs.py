"""Lay the rows out for the sweep.

Clusters of like size and shape go into packs of eight, one to a lane, and a pack's rows are stored
step by step: the first row of each cluster, then the second, and so on. So the same instruction
serves eight clusters, in the rows' densities and in each cluster's own algebra alike. A large
cluster has a pack to itself, with its rows dealt to all lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.algebra.calculus import substitute
from pgmm.algebra.expression import Expr, symbol
from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.kernel.codegen.program import fingerprint
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.rows.constants import Numbers
from pgmm.structure.sparsity import Entries
from pgmm.structure.terms.term import Design, Term
from pgmm.threads import by_chunks

LARGE = 256  # rows from which a cluster has its own pack
_CELLS = 100_000  # packed at once, so that they stay in the cache

type Part = tuple[Term, np.ndarray, Expr]  # rows, their clusters, and their density by slots
type _Reach = tuple[np.ndarray, np.ndarray]  # packs, and inputs that reach them; they broadcast


@dataclass(frozen=True)
class TermForm:
    """A term without its data. Its ``effect`` symbols are numbered by slot."""

    density: Expr
    columns: int
    sparse: tuple[bool, ...]  # for each design
    is_prior: bool


@dataclass(frozen=True)
class Form:
    """All that the generated code depends on.

    The first ``dimension`` slots are integrated out. The next ``given`` have known values.
    """

    dimension: int
    given: int
    scalars: int
    terms: tuple[TermForm, ...]
    numbers: int = 0  # the ``number`` symbols, whose values are given with the data

    @cached_property
    def identity(self) -> str:
        counts = [(t.columns, t.sparse, t.is_prior) for t in self.terms]
        densities = fingerprint(t.density for t in self.terms)
        return f"{self.dimension} {self.given} {self.scalars} {counts} {densities}"

    @cached_property
    def is_sparse(self) -> bool:
        return any(any(term.sparse) for term in self.terms)

    @property
    def frame(self) -> int:
        """The numbers in a frame: a centre, then a lower triangular scale, row by row."""
        return self.dimension * (self.dimension + 3) // 2


def aligned(shape: tuple[int, ...]) -> np.ndarray:
    """An empty array that starts on a cache line, so that no vector straddles two."""
    memory = np.empty(math.prod(shape) + LANES)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + math.prod(shape)].reshape(shape)


class Packs:
    """The rows of ``count`` clusters, packed.

    Parameters
    ----------
    terms, owners
        The terms, and the cluster of each of their rows.
    slots
        Each effect's slot in its cluster.
    filled
        (cluster, dimension): which slots hold an effect. The others get a standard normal, which
        integrates to one.

    Attributes
    ----------
    cluster : (pack, lane)
        The cluster in each lane. Spare lanes repeat one.
    constants : (cluster,)
        The part of each cluster's log density that depends on the data alone.
    arguments
        What the generated code reads.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        owners: Sequence[np.ndarray],
        slots: np.ndarray,
        filled: np.ndarray,
        scalars: int,
        given: int = 0,
    ) -> None:
        self.count, dimension = filled.shape
        parts = [p for pair in zip(terms, owners, strict=True) for p in _by_slots(*pair, slots)]
        for slot in np.flatnonzero(~filled.all(axis=0)):
            empty = np.flatnonzero(~filled[:, slot])
            density = -0.5 * symbol("effect", int(slot)) ** 2 - HALF_LOG_2PI
            parts.append((Term("", "prior", len(empty), density), empty, density))
        parts = _merged(parts)
        counts = [np.bincount(owner, minlength=self.count) for _, owner, _ in parts]
        self.constants = np.zeros(self.count)
        for (term, owner, _), rows in zip(parts, counts, strict=True):
            varies = isinstance(term.constant, np.ndarray)
            self.constants += (
                np.bincount(owner, term.constant, self.count) if varies else term.constant * rows
            )
        # The sum of a cluster's responses tells much of its shape, and so of the rule it needs.
        term, owner, _ = max(parts, key=lambda part: part[0].size * bool(part[0].columns))
        totals = np.bincount(owner, term.columns[0], self.count) if term.columns else self.constants
        self._assign_lanes(np.sum(counts, axis=0), totals)
        self.arguments: dict[str, Any] = {"shared": self._shared.astype(np.int64), "steps": 1}
        self.work = np.zeros(len(self.cluster))  # steps in each pack
        forms: list[TermForm] = []
        numbers, reached = Numbers(), list[_Reach]()
        for (term, owner, density), rows in zip(parts, counts, strict=True):
            if density.op != "constant":
                reached += self._pack(len(forms), term, owner, rows)
                is_prior = term.role == "prior"
                general = numbers.taken_from(density)
                is_sparse = tuple(design.is_sparse for design in term.designs)
                forms.append(TermForm(general, len(term.columns), is_sparse, is_prior))
            else:
                self.constants += density.value * rows
        self.arguments["numbers"] = numbers.values
        self.form = Form(dimension, given, scalars, tuple(forms), len(numbers.values))
        if self.form.is_sparse:
            self._list_reached([*reached, (self._each_pack, np.arange(-given, scalars))])

    @property
    def _each_pack(self) -> np.ndarray:
        return np.arange(len(self.cluster))[:, None]

    def _list_reached(self, reached: list[_Reach]) -> None:
        """For each pack, the inputs that reach any of its rows."""
        pairs = [np.reshape(np.broadcast_arrays(*pair), (2, -1)) for pair in reached]
        packs, inputs = np.hstack(pairs).astype(np.int64)
        lowest = inputs.min()
        table = sparse.coo_array((np.ones(len(packs), bool), (packs, inputs - lowest)))
        table.resize(len(self.cluster), table.shape[1])
        table = table.tocsr()  # which merges the repeats
        self.arguments["reached"] = table.indices.astype(np.int64) + lowest
        self.arguments["reached ends"] = table.indptr.astype(np.int64)

    def _assign_lanes(self, sizes: np.ndarray, totals: np.ndarray) -> None:
        large = sizes >= (LARGE if self.count >= LANES else 2 * LANES)
        small = np.flatnonzero(~large)
        for key in (np.nan_to_num(totals).clip(-3e4, 3e4), -sizes):  # short integers sort fastest
            small = small[np.argsort(key[small].astype(np.int16), kind="stable")]
        spare = -len(small) % LANES
        lanes = [np.repeat(np.flatnonzero(large), LANES), small, np.repeat(small[-1:], spare)]
        self.cluster = np.concatenate(lanes).reshape(-1, LANES)
        self._shared = np.arange(len(self.cluster)) < large.sum()
        self.real = np.ones(self.cluster.shape)  # zero in the spare lanes
        self.real[-1, LANES - spare :] = 0
        self._lane = np.empty(self.count, np.intp)
        self._lane[self.cluster.ravel()[::-1]] = np.arange(self.cluster.size)[::-1]
        self.pack_of = self._lane // LANES  # by cluster
        self.once = np.zeros(self.cluster.shape)  # one in a single lane of each cluster
        self.once.flat[self._lane] = 1

    def _pack(self, number: int, term: Term, owner: np.ndarray, rows: np.ndarray) -> list[_Reach]:
        shared, lane = self._shared[:, None], np.arange(LANES)
        counts = np.where(
            shared, (rows[self.cluster] - lane + LANES - 1) // LANES, rows[self.cluster]
        )
        if "offset" in term.density.kinds and term.role != "prior":
            # A spare lane's offsets are all zero, where an ordinal response has no density.
            counts = np.where(self.real, counts, 0)
        steps = counts.max(axis=1)
        ends = np.concatenate([[0], np.cumsum(steps)])
        stored = list(map(_stored, term.designs))
        offsets = np.cumsum([len(term.columns), *(each.width for each in stored)])
        packs = np.repeat(np.arange(len(steps), dtype=np.int32), steps)
        data = aligned((ends[-1], offsets[-1], LANES))
        if data.size:
            # A counting sort of the rows by cluster.
            at = np.arange(term.size, dtype=np.int32)
            marks = sparse.coo_array(
                (np.ones(term.size, bool), (owner, at)), (self.count, term.size)
            )
            order = marks.tocsr().indices
            first = (np.cumsum(rows) - rows)[self.cluster] + shared * lane

            def fill(at: slice) -> None:
                block, pack = data[at], packs[at]
                step = (np.arange(at.start, at.start + len(pack)) - ends[pack])[:, None]
                chosen = order.take(
                    first[pack] + step * np.where(shared[pack], LANES, 1), mode="clip"
                )
                for j, column in enumerate(term.columns):
                    block[:, j] = column.take(chosen)
                for design, offset in zip(stored, offsets, strict=False):
                    values = design.rows(chosen.ravel()).reshape(len(pack), LANES, design.width)
                    block[:, offset : offset + design.width] = values.transpose(0, 2, 1)

            by_chunks(fill, len(data), max(128, _CELLS // data[0].size))
        own = {"data": data, "ends": ends, "counts": counts.astype(float), "stride": offsets[-1]}
        reached: list[_Reach] = []
        for j, design in enumerate(term.designs):
            if design.is_sparse:
                width = stored[j].width // 2
                places = data[:, offsets[j] + width : offsets[j + 1]]
                reached.append((packs[:, None, None], design.start + places))
            else:
                width = design.width
                reached.append((self._each_pack, design.start + np.arange(width)))
            own |= {f"offset{j}": offsets[j], f"start{j}": design.start, f"width{j}": width}
        self.arguments |= {f"{name} {number}": value for name, value in own.items()}
        self.arguments["steps"] = max(self.arguments["steps"], steps.max())
        self.work += steps
        return reached

    def spread(self, values: np.ndarray) -> np.ndarray:
        """(..., cluster, n) as (..., pack, n, lane)."""
        return np.ascontiguousarray(np.swapaxes(values[..., self.cluster, :], -1, -2), float)

    def collect(self, lanes: np.ndarray) -> np.ndarray:
        """(..., pack, n, lane) as (..., cluster, n)."""
        *batch, packs, width, _ = lanes.shape
        flat = np.swapaxes(lanes, -1, -2).reshape(*batch, packs * LANES, width)
        return flat.take(self._lane, axis=-2)


def _stored(design: Design) -> Design:
    """The columns that are packed. For a sparse design, its `Entries`."""
    if not design.is_sparse:
        return design
    entries = Entries.of(design.matrix)
    return Design(tuple(entries), np.eye(2 * entries.values.shape[1]))


def _merged(parts: list[Part]) -> list[Part]:
    """One part for all that share their code, as the variables declared in a loop do."""
    groups: dict[Any, list[Part]] = {}
    for part in parts:
        term, _, density = part
        places = tuple((design.start, design.width, design.is_sparse) for design in term.designs)
        groups.setdefault((density, term.role, len(term.columns), places), []).append(part)

    def merge(group: list[Part]) -> Part:
        terms = [term for term, _, _ in group]
        designs = map(Design.stacked, zip(*(term.designs for term in terms), strict=True))
        whole = replace(
            terms[0],
            size=sum(term.size for term in terms),
            columns=tuple(map(np.concatenate, zip(*(term.columns for term in terms), strict=True))),
            designs=tuple(designs),
            constant=np.concatenate([np.broadcast_to(term.constant, term.size) for term in terms]),
        )
        return whole, np.concatenate([owner for _, owner, _ in group]), group[0][2]

    return [group[0] if len(group) == 1 else merge(group) for group in groups.values()]


def _by_slots(term: Term, owner: np.ndarray, slots: np.ndarray) -> Iterator[Part]:
    """A term's rows in groups that use the same slots, each with its density in those slots."""
    base = int(slots.max(initial=0)) + 1
    patterns = np.zeros(1, int)
    for effects in term.effects if base > 1 else ():
        patterns = patterns * base + slots[effects]
    mixed = patterns.min() != patterns.max()
    for pattern in np.unique(patterns) if mixed else patterns[:1]:
        rows = np.flatnonzero(patterns == pattern) if mixed else None
        part = term if rows is None else term.select(rows)
        names = {
            symbol("effect", j): symbol("effect", int(slots[e[0]]))
            for j, e in enumerate(part.effects)
        }
        yield part, owner if rows is None else owner[rows], substitute(term.density, names)
