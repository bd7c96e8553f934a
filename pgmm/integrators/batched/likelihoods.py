"""The likelihoods of many responses on one packed design, each at parameters of its own."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from pgmm.integrators.batched.count_tables import Table, Tabled
from pgmm.integrators.batched.free_response import Free
from pgmm.integrators.clusters import control
from pgmm.kernel.codegen.program import words
from pgmm.kernel.codegen.repeat import Call, addresses, repeat
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.rows import mode, nodes
from pgmm.kernel.rows.kernel import LOOSE, TIGHT, Kernel, program
from pgmm.kernel.rows.packs import aligned
from pgmm.kernel.rows.rules import Scheme
from pgmm.structure.structure import Structure
from pgmm.structure.terms.term import CONSTANT

# Cells are numbered from here. All clusters' totals are then past the range by which lanes are
# sorted, so that the numbers have no say in the layout.
_FIRST_CELL = 10**6
# An effect's least conditional sd, as a share of its prior one. A rule's Hessian is the noisier.
_NARROWEST, _NARROWEST_BY_RULE = 2e-3, 1.5e-2
_TOLERANCES = np.array([TIGHT, LOOSE])  # of the modes: for Laplace's method, and for a rule


class Expansions(NamedTuple):
    """Each response's log likelihood, gradient and Hessian."""

    value: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray

    def take(self, which: np.ndarray) -> Expansions:
        return Expansions(*(x[which] for x in self))

    def put(self, which: np.ndarray, other: Expansions) -> None:
        for ours, theirs in zip(self, other, strict=True):
            ours[which] = theirs

    @property
    def curvatures(self) -> np.ndarray:
        return np.abs(np.einsum("rii->ri", self.hessian))

    @property
    def is_finite(self) -> np.ndarray:
        return np.isfinite(self.value + self.gradient.sum(axis=1) + self.hessian.sum(axis=(1, 2)))


class PackedDesign:
    """The rows, packed once, and the places in them of the columns that a response decides.

    Parameters
    ----------
    structure
        That of ``free``, in the search's coordinates.
    """

    def __init__(self, free: Free, structure: Structure) -> None:
        self.free, self.structure = free, structure
        tabled = [Tabled.of(free, term) for term in structure.terms]
        self.tabled = [each for each in tabled if each]
        self.terms = [t.rest if t else x for t, x in zip(tabled, structure.terms, strict=True)]
        # Packing the cells' numbers, and then the next numbers, shows where each cell goes.
        self.kernel, other = self._numbered(_FIRST_CELL), self._numbered(_FIRST_CELL + 1)
        self.packs, self.places = self.kernel.packs, {}
        for name, data in self.packs.arguments.items():
            if name.startswith("data "):
                places = np.flatnonzero(data != other.packs.arguments[name])
                if len(places):
                    self.places[name] = places, data.ravel()[places].astype(np.intp) - _FIRST_CELL
        self.words = words(self.kernel.arguments(structure.inputs.size))
        self.weight = np.ascontiguousarray(self.packs.real)
        clusters = structure.clusters
        centres = np.zeros((1, self.packs.count, clusters.dimension))
        centres[0, clusters.of, clusters.slot] = structure.effects_start
        self.first_frames = self.kernel.frames(centres)

    def _numbered(self, first: int) -> Kernel:
        terms = []
        for term in self.terms:
            columns = list(term.columns)
            for j in (j for j in term.free if j != CONSTANT):
                columns[j] = np.arange(first, first := first + term.size, dtype=float)
            constant = 0.0 if CONSTANT in term.free else term.constant
            terms.append(replace(term, columns=tuple(columns), constant=constant))
        return Kernel.of(replace(self.structure, terms=tuple(terms)))

    @property
    def cells(self) -> int:
        """The numbers that each response adds to the memory."""
        return sum(self.packs.arguments[name].size for name in self.places)

    def load(self, responses: np.ndarray) -> Loaded:
        tables = [Table(each, responses) for each in self.tabled]
        constants = np.full(len(responses), self.packs.constants.sum())
        constants += sum(table.constants for table in tables)
        cells, data = [], {}
        for term in self.terms:
            found = self.free.columns(list(term.free.values()), responses)
            for j, values in zip(term.free, found, strict=True):
                if j == CONSTANT:
                    constants += values.sum(axis=1)
                else:
                    cells.append(values)
        joined = cells[0] if len(cells) == 1 else np.hstack([responses[:, :0], *cells])
        for name, (places, sources) in self.places.items():
            data[name] = aligned((len(responses), self.packs.arguments[name].size))
            for packed, own in zip(data[name], joined, strict=True):
                packed[:] = self.packs.arguments[name].ravel()
                packed[places] = own.take(sources)
        return Loaded(data, tables, constants)


@dataclass(frozen=True)
class Loaded:
    """By response: the packed rows, the tables of counts, and the constant of the log density."""

    data: dict[str, np.ndarray]
    tables: list[Table]
    constants: np.ndarray


class Likelihoods:
    """Its *members* are responses, each with its own last modes and its own rule for each pack.

    Parameters
    ----------
    rules
        Those that `refine` chooses from, starting with the first. ``None`` is Laplace's method.
    """

    def __init__(
        self, design: PackedDesign, loaded: Loaded, rules: Sequence[np.ndarray] | None
    ) -> None:
        self.design, self.loaded, self.rules = design, loaded, rules
        self.structure, self.responses = design.structure, np.arange(len(loaded.constants))
        self.warm = design.first_frames.repeat(len(self.responses), axis=0)
        self.levels = np.zeros(self.warm.shape[:2], int)

    def __len__(self) -> int:
        return len(self.responses)

    def take(self, members: np.ndarray) -> Self:
        """Copies of some members, which go their own ways."""
        other = copy(self)
        other.responses, other.warm = self.responses[members], self.warm[members]
        other.levels = self.levels[members]
        return other

    def by(self, rules: Sequence[np.ndarray] | None) -> Self:
        """The same members, by other rules."""
        other = self.take(np.arange(len(self)))
        other.rules, other.levels = rules, np.zeros_like(self.levels)
        return other

    def expand(self, members: np.ndarray, thetas: np.ndarray, is_aside: bool = False) -> Expansions:
        """At a row of ``thetas`` for each. Unless it ``is_aside``, their modes are remembered.

        A rule's derivatives leave out the movement of its frames, which a good rule does not feel.
        """
        design, mapping = self.design, self.structure.inputs
        inputs, (count, size) = mapping(thetas), (len(members), mapping.size)
        scores, values = self._lanes(count, size), self._lanes(count, 1)
        half = np.zeros((count, size, size))
        entries, frames, adapt = self._adapting(members, inputs)
        entries |= {"values": addresses(values), "scores": addresses(scores)}
        entries |= {"half hessian": addresses(half), "weight": design.weight.ctypes.data}
        entries |= dict.fromkeys(("scores stride", "weight stride", "cotangents stride"), 0)
        stage = mode.laplace
        if self.rules is not None:
            scheme, unused = Scheme(self.rules, self.levels[members].ravel()), frames[0].copy()
            entries |= _scheme_words(scheme, count) | {"with hessian": 1}
            stage, entries["cotangents"] = nodes.differentiate, unused.ctypes.data
        repeat(count, adapt, (program(stage, design.kernel.form), entries))
        if not is_aside:
            is_found = np.isfinite(frames.sum(axis=(1, 2, 3)))
            self.warm[members[is_found]] = frames[is_found]

        value = (
            design.kernel.gradient(values)[:, 0] + self.loaded.constants[self.responses[members]]
        )
        gradient, hessian = design.kernel.gradient(scores), half + half.mT
        for table in self.loaded.tables:
            table.add(self.responses[members], inputs, value, gradient, hessian)
        return Expansions(value, *mapping.pull_back_each(thetas, gradient, hessian))

    def refine(self, members: np.ndarray, thetas: np.ndarray, tol: float) -> Refinement:
        """Give them rules at least as good as those that ``AGHQ(tol=tol)`` would choose there."""
        design, count, rules = self.design, len(members), self.rules
        assert rules is not None
        packs, inputs = design.packs, self.structure.inputs(thetas)
        entries, _frames, adapt = self._adapting(members, inputs)
        repeat(count, adapt)

        def evaluate(scheme: Scheme) -> np.ndarray:
            values = self._lanes(count, 1)
            own = entries | _scheme_words(scheme, count) | {"values": addresses(values)}
            needed = np.flatnonzero((scheme.levels.reshape(count, -1) >= 0).any(axis=1))
            own = {k: x[needed] if isinstance(x, np.ndarray) else x for k, x in own.items()}
            repeat(len(needed), (program(nodes.integrate, design.kernel.form), own))
            return packs.collect(values).ravel()

        pack_of = (packs.pack_of + len(packs.cluster) * np.arange(count)[:, None]).ravel()
        shares = np.repeat(
            self.loaded.constants[self.responses[members]] / packs.count, packs.count
        )
        budget = control.allowance(tol, self.structure.clusters.count)
        stacked, lowest = _Stacked(len(pack_of), pack_of, shares), 0 * self.levels[members].ravel()
        found = control.climb(evaluate, rules, stacked, 0.8 * budget * count, lowest)
        levels = np.maximum(found.levels.reshape(count, -1), self.levels[members])
        has_changed = (levels != self.levels[members]).any(axis=1)
        self.levels[members] = levels
        most = Scheme(rules, levels.max(axis=1)).counts ** (1 / design.kernel.form.dimension)
        gaps = (found.finest - found.values).reshape(count, -1).sum(axis=1)
        is_good = (most <= control.STEEP_NODES) & ~found.error.reshape(count, -1).any(axis=1)
        return Refinement(has_changed, np.where(is_good, gaps, np.nan))

    def effects(self, thetas: np.ndarray) -> np.ndarray:
        """Every member's conditional means: (member, effect)."""
        count, clusters = len(self), self.structure.clusters
        inputs = self.structure.inputs(thetas)  # which must outlive the calls that have its address
        entries, frames, adapt = self._adapting(np.arange(count), inputs)
        calls, moments, values = [adapt], frames, self._lanes(count, 1)
        if self.rules is not None:
            moments, scheme = np.zeros(frames.shape), Scheme(self.rules, self.levels.ravel())
            own = {"values": addresses(values), "moments": addresses(moments), "moments stride": 0}
            own = entries | own | _scheme_words(scheme, count)
            calls.append((program(nodes.integrate, self.design.kernel.form), own))
        repeat(count, *calls)
        return self.design.kernel.unpack(moments)[0][:, clusters.of, clusters.slot]

    @property
    def is_precise(self) -> np.ndarray:
        """False where the rows pin an effect down so far that the Hessian loses its digits."""
        scales = np.einsum("...ii->...i", self.design.kernel.unpack(self.warm)[1])
        return scales.min(axis=(1, 2)) > (_NARROWEST if self.rules is None else _NARROWEST_BY_RULE)

    def _lanes(self, count: int, width: int) -> np.ndarray:
        return np.zeros((count, self.warm.shape[1], width, LANES))

    def _adapting(
        self, members: np.ndarray, inputs: np.ndarray
    ) -> tuple[dict[str, Any], np.ndarray, Call]:
        """What every program reads; the frames; and the call that will find them."""
        design, responses = self.design, self.responses[members]
        frames = self._lanes(len(members), design.kernel.form.frame)
        entries: dict[str, Any] = {k: addresses(x, responses) for k, x in self.loaded.data.items()}
        entries |= {"inputs": addresses(inputs), "frames": addresses(frames)}
        entries |= {f"{name} stride": 0 for name in ("inputs", "frames", "start", "values")}
        tolerance = _TOLERANCES[self.rules is not None :]
        own = {"start": addresses(self.warm, members), "tolerance": tolerance.ctypes.data}
        entries = design.words | entries
        return entries, frames, (program(mode.adapt, design.kernel.form), entries | own)


class Refinement(NamedTuple):
    """``gap`` is what finer rules would still add to the total. It is NaN where none is good."""

    has_changed: np.ndarray
    gap: np.ndarray


@dataclass
class _Stacked:
    """All members' clusters, as those of one data set."""

    count: int
    pack_of: np.ndarray
    constants: np.ndarray


def _scheme_words(scheme: Scheme, count: int) -> dict[str, Any]:
    return words(scheme.arguments) | {
        "spans": addresses(scheme.arguments["spans"].reshape(count, -1))
    }
