"""What every program shares: the loops over packs and rows, and the way back to the inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from pgmm.algebra.calculus import derivative
from pgmm.algebra.expression import ONE, ZERO, Expr, linear, summands, symbol
from pgmm.algebra.functions import less, switch
from pgmm.kernel.codegen.writer import Array, Cell, Index, Int, Writer
from pgmm.kernel.rows.constants import number_symbol
from pgmm.kernel.rows.packs import Form, TermForm

type Average = Callable[[Sequence[Expr]], Sequence[Expr]]


def offsets_of(density: Expr) -> list[Expr]:
    """Its ``offset`` symbols, up to the last that it holds."""
    indices = [leaf.index for leaf in density.symbols if leaf.kind == "offset"]
    return [symbol("offset", j) for j in range(max(indices, default=-1) + 1)]


@dataclass(frozen=True)
class Run:
    """Inputs that reach a row through ``leaf``, each times an element of ``values``.

    They are consecutive from ``start``, unless the design is sparse and has their ``places``.
    """

    leaf: Expr
    start: Index
    width: Int | None = None  # None for a single input, which is the leaf itself
    values: Array | None = None
    places: Array | None = None

    def entry(self, column: Int) -> tuple[Index, Expr]:
        """An input, and what it is multiplied by."""
        assert self.values is not None
        place = column if self.places is None else self.places.writer.indices(self.places[column])
        return place + self.start, self.values[column]

    def each(self, writer: Writer) -> Iterator[tuple[Index, Expr]]:
        if self.width is None:
            yield self.start, ONE
        else:
            yield from map(self.entry, writer.range(self.width))


@dataclass(frozen=True)
class Row:
    """One row in each lane. Its symbols are bound; a lane may have run out of rows.

    ``first_offset`` is the place of its ``offset`` symbols, if any, in the array ``offsets``.
    """

    term: TermForm
    present: Expr
    runs: tuple[Run, ...]
    first_offset: Index = 0

    @property
    def varying(self) -> Expr:
        """The part of the density that depends on the effects."""
        return linear((t, c) for t, c in summands(self.term.density) if "effect" in t.kinds)

    def masked(self, x: Expr) -> Expr:
        return switch(self.present, x, 0)

    def curvatures(self, x: Expr) -> dict[tuple[Run, Run], Expr]:
        """The second derivatives of ``x`` in the inputs that are not zero."""
        pairs = combinations_with_replacement(self.runs, 2)
        found = {(a, b): derivative(derivative(x, a.leaf), b.leaf) for a, b in pairs}
        return {pair: value for pair, value in found.items() if value is not ZERO}


class Sweep:
    """Writes a program's loops. Use ``for _ in sweep.packs():`` round its body."""

    def __init__(self, writer: Writer, form: Form) -> None:
        self.writer, self.form = writer, form
        self.effects = [symbol("effect", j) for j in range(form.dimension)]
        self.inputs = writer.argument("inputs size")
        self._predictors = [[writer.scratch("steps") for _ in term.sparse] for term in form.terms]
        self._hessian: Array | None = None
        for i in range(form.numbers):
            writer.bind(number_symbol(i), writer.number("numbers", i))

    def packs(self, hessian: bool = False) -> Iterator[None]:
        """A loop over the parameter values and the packs, with each row's predictors computed."""
        w, size = self.writer, self.inputs
        if hessian and not self.form.is_sparse:
            self._hessian = w.scratch("inputs size", "inputs size")
            self._hessian.fill(size * size)
        for self.batch in w.range(w.argument("last batch"), w.argument("first batch")):
            start = self.batch * w.argument("inputs stride")
            for i in range(self.form.scalars):
                w.bind(symbol("input", i), w.number("inputs", start + i))
            for self.pack in w.range(w.argument("last pack"), w.argument("first pack")):
                self.shared = w.whole("shared", self.pack)
                for j in range(self.form.given):
                    value = self.lanes("given", self.form.given)[j]
                    w.bind(symbol("effect", self.form.dimension + j), value)
                self._predict(start)
                if hessian:
                    self.weight = self.lanes("weight", 1)[0]
                    # The lanes of a shared pack each hold the whole cluster's sums.
                    self.share = w.hold(self.weight * switch(w.real(self.shared), 1 / 8, 1))
                yield
        if self._hessian is not None:
            for at in w.range(size * size):
                w.set_number("half hessian", at, w.across(self._hessian[at]))

    def reached(self) -> Iterator[Int]:
        """A loop over the inputs that reach this pack. Its derivatives in any others are zero."""
        yield from map(self._reached_input, self.writer.range(self._reached_count()))

    def _reached_count(self) -> Int:
        if not self.form.is_sparse:
            return self.inputs
        first, end = (self.writer.whole("reached ends", self.pack + i) for i in range(2))
        return end - first

    def _reached_input(self, n: Int) -> Int:
        w = self.writer
        if not self.form.is_sparse:
            return n
        # Those of the given effects are counted from the end.
        return (
            w.whole("reached", w.whole("reached ends", self.pack) + n) + self.inputs
        ) % self.inputs

    def _reached_places(self, copies: int) -> Iterator[Index]:
        """The same loop, in several gradients that lie one after another."""
        for copy in self.writer.range(copies):
            for i in self.reached():
                yield self.inputs * copy + i

    def lanes(self, name: str, width: Index) -> Array:
        """This pack's part of an array of shape (batch or 1, pack, width, lane)."""
        w = self.writer
        return w.array(name).at(self.batch * w.argument(f"{name} stride") + self.pack * width)

    def _steps(self, number: int, wanted: Index = 1) -> Iterator[tuple[Int, Array]]:
        w = self.writer
        first = w.whole(f"ends {number}", self.pack)
        for step in w.range((w.whole(f"ends {number}", self.pack + 1) - first) * wanted):
            yield (
                step,
                w.array(f"data {number}").at((first + step) * w.argument(f"stride {number}")),
            )

    def _run(self, number: int, j: int, data: Array) -> Run:
        start, width, offset = (
            self.writer.argument(f"{name}{j} {number}") for name in ("start", "width", "offset")
        )
        places = data.at(offset + width) if self.form.terms[number].sparse[j] else None
        return Run(symbol("predictor", j), start, width, data.at(offset), places)

    def _predict(self, start: Int) -> None:
        w = self.writer
        for number, stores in enumerate(self._predictors):
            for step, data in self._steps(number) if stores else ():
                for j, store in enumerate(stores):
                    total = Cell(w)
                    for i, value in self._run(number, j, data).each(w):
                        total.add(w.number("inputs", start + i) * value)
                    store[step] = total.get()

    def rows(self, adapting: bool = False) -> Iterator[Row]:
        """A loop over the pack's rows, term by term.

        A frame adapts to the terms that hold effects: to the effects' prior alone, if the
        argument ``to likelihood`` is zero.
        """
        w = self.writer
        for number, term in enumerate(self.form.terms):
            if adapting and "effect" not in term.density.kinds:
                continue
            counts = w.array(f"counts {number}")[self.pack]
            wanted = w.argument("to likelihood") if adapting and not term.is_prior else 1
            used = sorted(leaf.index for leaf in term.density.symbols if leaf.kind == "input")
            for step, data in self._steps(number, wanted):
                for j in range(term.columns):
                    w.bind(symbol("column", j), data[j])
                for j, store in enumerate(self._predictors[number]):
                    w.bind(symbol("predictor", j), store[step])
                runs = [Run(symbol("input", i), i) for i in used]
                runs += [self._run(number, j, data) for j in range(len(term.sparse))]
                # Derivatives in the given effects are kept in the last inputs, which are spare.
                for j in range(-self.form.given, 0):
                    slot = self.form.dimension + self.form.given + j
                    runs.append(Run(symbol("effect", slot), self.inputs + j))
                present = less(w.real(step), counts)
                yield Row(term, present, tuple(runs), self._bind_offsets(number, step))

    def _bind_offsets(self, number: int, step: Int) -> Index:
        """Read a row's ``offset`` symbols, which unlike its columns change from call to call."""
        w, leaves = self.writer, offsets_of(self.form.terms[number].density)
        if not leaves:
            return 0
        place = (w.whole(f"ends {number}", self.pack) + step) * len(leaves)
        first = w.argument(f"first offset {number}") + place
        values = self.lanes("offsets", 0).at(first)
        self.bind(leaves, [values[j] for j in range(len(leaves))])
        return first

    def bind(self, leaves: Sequence[Expr], values: Sequence[Expr] | np.ndarray) -> None:
        for leaf, value in zip(leaves, values, strict=True):
            self.writer.bind(leaf, value)

    def gather(self, sums: Array, length: Index) -> None:
        """Complete sums over rows: in a shared pack each lane has seen only some of them."""
        with self.writer.when(self.shared):
            for i in self.writer.range(length):
                sums[i] = self.writer.across(sums[i])

    def total(
        self,
        summed: Callable[[Row], Sequence[Expr]],
        *,
        pulled: Callable[[Row], Sequence[Expr]] = lambda row: (),
        into: Array | None = None,
        curved: Callable[[Row], Expr] = lambda row: ZERO,
        average: Average = lambda values: values,
        adapting: bool = False,
    ) -> list[Expr]:
        """One pass over the rows, which does up to three things.

        Parameters
        ----------
        summed
            Expressions whose sums over each cluster's rows are returned.
        pulled, into
            Expressions whose sums' gradients in the inputs are stored, one after another.
        curved
            An expression whose sum's Hessian in the inputs is added to the program's.
        average
            Applied to all of a row's expressions, once they are differentiated.
        """
        w = self.writer
        sample = Row(self.form.terms[0], ONE, ())
        cells = [Cell(w) for _ in summed(sample)]
        gradients = len(pulled(sample))
        if into is not None:
            for at in self._reached_places(gradients):
                into[at] = 0
        for row in self.rows(adapting):
            slopes = {
                (run, i): slope
                for run in row.runs
                for i, x in enumerate(pulled(row))
                if (slope := derivative(x, run.leaf)) is not ZERO
            }
            curvatures = row.curvatures(curved(row))
            values = average([*summed(row), *slopes.values(), *curvatures.values()])
            held = iter([w.hold(row.masked(value)) for value in values])
            for cell in cells:
                cell.add(next(held))
            slopes = {key: next(held) for key in slopes}
            for run in dict.fromkeys(run for run, _ in slopes):
                for at, factor in run.each(w):
                    for i in (i for own, i in slopes if own is run):
                        into[self.inputs * i + at] += slopes[run, i] * factor  # type: ignore[index]
            self.curve({pair: next(held) for pair in curvatures})
        with w.when(self.shared):
            if into is not None:
                for at in self._reached_places(gradients):
                    into[at] = w.across(into[at])
            for cell in cells:
                cell.set(w.across(cell.get()))
        return [cell.get() for cell in cells]

    def curve(self, curvatures: dict[tuple[Run, Run], Expr]) -> None:
        """Add a row's second derivatives to the Hessian, of which one half is kept."""
        w = self.writer
        for (a, b), value in curvatures.items():
            weighted = w.hold(self.weight * value)
            if a is not b:
                for i, left in a.each(w):
                    part = w.hold(weighted * left)
                    for j, right in b.each(w):
                        self._add(i, j, part * right)
            elif a.width is None:
                self._add(a.start, a.start, 0.5 * weighted)
            else:
                for column in w.range(a.width):
                    i, left = a.entry(column)
                    part = w.hold(weighted * left)
                    self._add(i, i, 0.5 * part * left)
                    for j, right in map(a.entry, w.range(column)):
                        self._add(i, j, part * right)

    def curve_clusters(self, entry: Callable[[Int, Int], Expr]) -> None:
        """Add each cluster's own symmetric matrix to the Hessian."""
        w = self.writer
        for n in w.range(self._reached_count()):
            i = self._reached_input(n)
            for j in map(self._reached_input, w.range(n + 1)):
                half = switch(w.real(i - j), 1, 0.5)
                self._add(i, j, entry(i, j) * (half * self.share))

    def _add(self, i: Index, j: Index, x: Expr) -> None:
        if self._hessian is None:  # too large to have one for each lane
            self.writer.add_lanes("half hessian", self.inputs * i + j, x)
        else:
            self._hessian[self.inputs * i + j] += x
