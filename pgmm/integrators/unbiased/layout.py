"""The steps that give the units' log densities and curvatures, with each theta's values given."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.algebra.expression import ZERO, linear, summands
from pgmm.integrators.unbiased.parts import Parts, as_table, select
from pgmm.integrators.unbiased.pattern import Pattern
from pgmm.integrators.unbiased.units import Units
from pgmm.kernel.draws.steps import DISCARD, Step, Table, clear, dots, in_turn
from pgmm.kernel.draws.tape import Tape
from pgmm.structure.tracing.arrays import evaluate


@dataclass(frozen=True)
class _Field:
    """The places of a field's ``mean``, of its ``matrix`` (source, element) and of its elements."""

    mean: np.ndarray
    matrix: np.ndarray
    elements: np.ndarray
    sources: np.ndarray


class Layout:
    """Places and steps for `kernel.draws.estimate`.

    Attributes
    ----------
    steps
        ``fixed rows`` hold no free effect, and ``inner rows`` hold an inner one. ``curvature``
        covers those and the ``outer rows``, with their derivatives.
    """

    def __init__(self, parts: Parts, units: Units) -> None:
        self.parts, self.units, self.tape = parts, units, Tape()
        self.pattern = pattern = Pattern(parts, units.is_free)
        tape, fields, held = self.tape, parts.fields, np.flatnonzero(~units.is_free)
        widths = [
            2 * len(f.sources) if fields[f] else f.size * (1 + len(f.sources)) for f in fields
        ]
        self._firsts: dict[str, int] = {}
        self.given = self._new("given", parts.input_count + sum(widths) + len(held))
        inputs, *moves, given_effects = np.split(
            self.given, np.cumsum([parts.input_count, *widths])
        )

        # What has derivatives: the free effects, the fields' elements, and the given effects.
        sizes = [pattern.size, *(field.size for field in fields), len(held)]
        self._varied = self._new("effect", sum(sizes))
        self._new("slope", sum(sizes))
        self._free, *elements, copies = np.split(self._varied, np.cumsum(sizes[:-1]))
        self.entries = self._new("entry", pattern.lower.nnz)
        self._new("scale", pattern.size)
        self._cluster_sums = self._new("cluster sum", pattern.inner.count)
        self._unit_sums = self._new("unit sum", units.count)
        effects = np.empty(len(units.is_free), int)
        effects[pattern.order], effects[held] = self._free, copies

        self._fixed_sums = self._new("fixed sum", units.count)
        tape.add(sparse.eye_array(len(held)), given_effects, copies)
        self._fields = list(map(self._place_field, fields, moves, elements, [effects] * len(moves)))
        self._has_free_fields = bool(fields) and not len(held)
        if not self._has_free_fields:
            tape.steps += self._field_values()
        before_rows = len(tape.steps)
        self._unit_of = np.zeros(len(units.is_free), np.int64)
        self.constants = np.zeros(units.count)
        self._inner: list[Table] = []
        self._outer: list[Table] = []
        for term, rows in zip(parts.terms, units.of_rows, strict=True):
            if (kept := rows >= 0).any():
                term, rows = (
                    (term, rows) if kept.all() else (term.select(*kept.nonzero()), rows[kept])
                )
                self.constants += np.bincount(rows, term.constant + 0 * rows, units.count)
                table = as_table(term, tape, inputs, np.concatenate([effects, *elements]))
                self._add_rows(table, rows)
        computed = np.arange(self._fixed_sums[0], tape.size)
        self.steps = {"fixed rows": [clear(computed), clear(copies), *tape.steps]} | self._lists()
        steps = [*tape.steps[before_rows:], *(t.step("values") for t in self._inner + self._outer)]
        self.gradient_cost = 2.0 * sum(step.cost for step in steps)
        self.gradient_cost += 1.2 * sum(f.size * len(f.sources) for f in fields)

    def _new(self, name: str, count: int) -> np.ndarray:
        self._firsts[f"first {name}"] = self.tape.size
        return self.tape.new(count)

    def _place_field(
        self, field: Any, given: np.ndarray, elements: np.ndarray, effects: np.ndarray
    ) -> _Field:
        count, sources = len(field.sources), effects[field.sources]
        if (scaled := self.parts.fields[field]) is None:
            mean, matrix = np.split(given, [field.size])
        else:
            mean = self.tape.affine(scaled.matrix, given[:count], scaled.mean)
            by_source = np.asarray(scaled.matrix).T.ravel()
            at = np.flatnonzero(by_source)
            weights = sparse.csr_array(
                (by_source[at], (at, at // field.size)), (len(by_source), count)
            )
            matrix = self.tape.affine(weights, given[count:])
        return _Field(mean, matrix.reshape(count, field.size), elements, sources)

    def _add_rows(self, table: Table, units: np.ndarray) -> None:
        inner, rank = self.pattern.inner, [e - self._varied[0] for e in table.effects]
        is_free, cluster = np.zeros(len(units), bool), np.full(len(units), -1)
        for own in rank:
            is_effect = own < self.pattern.size
            effects = self.pattern.order[own[is_effect]]
            self._unit_of[effects] = units[is_effect]
            cluster[is_effect] = np.maximum(cluster[is_effect], inner.of[effects])
            is_free |= is_effect | self._has_free_fields
        varying = linear((t, c) for t, c in summands(table.expression) if "effect" in t.kinds)
        fixed = replace(table, targets=self._fixed_sums[units])
        rest = replace(fixed, expression=table.expression - varying, effects=[])
        for part, rows in (fixed, ~is_free), (rest, is_free):
            if rows.any() and part.expression is not ZERO:
                self.tape.steps.append(select(part, rows).step("values"))
        targets = np.append(self._cluster_sums, DISCARD)[cluster]
        targets = np.where(cluster < 0, self._unit_sums[units], targets)
        moving = replace(table, expression=varying, targets=targets)
        for tables, rows in (self._inner, cluster >= 0), (self._outer, is_free & (cluster < 0)):
            if rows.any():
                tables.append(select(moving, rows))

    def _field_values(self) -> list[Step]:
        steps = []
        for f in self._fields:
            steps += [clear(f.elements), in_turn(sparse.eye_array(len(f.mean)), f.mean, f.elements)]
            steps.append(dots(f.elements, f.matrix, f.sources[:, None]))
        return steps

    def _lists(self) -> dict[str, list[Step]]:
        tables, to_slopes = self._inner + self._outer, len(self._varied)
        values = self._field_values() if self._has_free_fields else []
        first, chain = self.tape.size, list[Step]()
        if self._has_free_fields:
            self._mixed = self._mixed_pairs(tables)
            self._mixed_entries = self.tape.new(len(self._mixed))
            chain = self._to_sources(to_slopes)
        sums = np.arange(self._firsts["first slope"], self._fixed_sums[0])
        curvature = [clear(sums), clear(np.arange(first, self.tape.size)), *values]
        curvature += [table.step("curvature", to_slopes, self._entry) for table in tables]
        return {
            "curvature": curvature + chain,
            "outer rows": [
                clear(self._unit_sums),
                *values,
                *(t.step("values") for t in self._outer),
            ],
            "inner rows": [clear(self._cluster_sums), *(t.step("values") for t in self._inner)],
        }

    def _key(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.maximum(a, b) * (self._varied[-1] + 1) + np.minimum(a, b)

    def _mixed_pairs(self, tables: list[Table]) -> np.ndarray:
        """The keys of the pairs that meet in a row, of which at least one is a field's element."""
        first = self._varied[0] + self.pattern.size
        pairs = (p for table in tables for p in combinations_with_replacement(table.effects, 2))
        return np.unique(
            np.concatenate([self._key(a, b)[np.maximum(a, b) >= first] for a, b in pairs])
        )

    def _entry(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The places for the curvature between pairs of places."""
        a, b = np.broadcast_arrays(a, b)
        places, first = np.full(a.shape, DISCARD), self._varied[0]
        free = np.maximum(a, b) < first + self.pattern.size
        places[free] = self.entries[self.pattern.find(a[free] - first, b[free] - first)]
        if self._has_free_fields:
            mixed = np.searchsorted(self._mixed, self._key(a[~free], b[~free]))
            places[~free] = self._mixed_entries[mixed]
        return places

    def _to_sources(self, to_slopes: int) -> list[Step]:
        """The chain rule, from the fields' elements to the effects behind them."""
        steps, (later, earlier) = [], np.divmod(self._mixed, self._varied[-1] + 1)
        for i, f in enumerate(self._fields):
            size, start = len(f.elements), f.elements[0]
            steps.append(dots(f.sources + to_slopes, f.matrix[:, 0], start + to_slopes, size))
            own = (later >= start) & (later <= f.elements[-1])
            is_mirrored = own & (earlier >= start) & (earlier < later)
            entries = np.append(self._mixed_entries[own], self._mixed_entries[is_mirrored])
            rows = f.matrix[:, np.append(later[own], earlier[is_mirrored]) - start]
            others = np.append(earlier[own], later[is_mirrored])

            is_effect = others < self._varied[0] + self.pattern.size
            left, right = rows[:, is_effect], entries[is_effect]
            steps += self._into_factor(f.sources[:, None], others[is_effect], left, right, 1)
            for g in self._fields[: i + 1]:
                at = (others >= g.elements[0]) & (others <= g.elements[-1])
                if not at.any():
                    continue
                half = self.tape.new(len(f.sources) * len(g.elements)).reshape(len(f.sources), -1)
                steps.append(dots(half[:, others[at] - g.elements[0]], rows[:, at], entries[at]))
                if g is f:
                    j, k = np.tril_indices(len(f.sources))
                    targets = self._entry(f.sources[j], f.sources[k])
                    steps.append(dots(targets, half[j, 0], f.matrix[k, 0], size))
                else:
                    starts = half[:, :1], g.matrix[:, 0], len(g.elements)
                    steps += self._into_factor(f.sources[:, None], g.sources, *starts)
        return steps

    def _into_factor(self, a: Any, b: Any, left: Any, right: Any, length: int) -> list[Step]:
        """Add a block of inner products and its transpose, which meet on the diagonal."""
        a, b, left, right = np.broadcast_arrays(a, b, left, right)
        targets, same = self._entry(a, b), a == b
        return [
            dots(targets, left, right, length),
            dots(targets[same], left[same], right[same], length),
        ]

    def values(self, thetas: np.ndarray, effects: np.ndarray | None) -> np.ndarray:
        """What is `given` for each theta, with the ``effects`` that are not free."""
        raw, arrays = thetas @ self.parts.structure.inputs.basis.T, [self.parts.inputs(thetas)]
        for field, scaled in self.parts.fields.items():
            if scaled is None:
                maps = (field.at(each[field.parameters]) for each in raw)
                arrays.append(np.array([np.append(f.mean, f.matrix.T) for f in maps]))
            else:
                arrays.append(evaluate(scaled.moves, raw))
        return np.hstack(arrays if effects is None else [*arrays, effects[:, ~self.units.is_free]])

    def arguments(self) -> dict[str, Any]:
        pattern, arguments = self.pattern, self.pattern.arguments()
        of_effects = self._unit_of[pattern.order]
        return (
            arguments
            | self._firsts
            | {
                "size": pattern.size,
                "units": self.units.count,
                "clusters": pattern.inner.count,
                "given count": len(self.given),
                "unit of effect": of_effects,
                "unit of cluster": of_effects[arguments["cluster ends"][:-1]],
            }
        )
