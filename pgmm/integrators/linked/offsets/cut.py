"""Cut a row's log density where it stops being linear in the outer effects and the coefficients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pgmm.algebra.calculus import derivative, rebuild, substitute
from pgmm.algebra.expression import (
    Expr,
    Symbol,
    factors,
    intercept,
    linear,
    summands,
    symbol,
    variable,
)
from pgmm.structure.terms.term import Design, Term


def by_kinds(term: Term, is_inner: np.ndarray) -> list[Term]:
    """The term in parts, in each of which every slot is wholly inner or wholly outer."""
    for kind in (is_inner[effects] for effects in term.effects):
        if kind.any() and not kind.all():
            halves = (term.select(np.flatnonzero(rows)) for rows in (kind, ~kind))
            return [part for half in halves for part in by_kinds(half, is_inner)]
    return [term]


def leaves(x: Expr, *kinds: str) -> list[Symbol]:
    """The symbols of these kinds, in a fixed order."""
    found = (leaf for leaf in x.symbols if leaf.kind in kinds)
    return sorted(found, key=lambda leaf: (leaf.kind, leaf.index))


def _is_predictor(x: Expr) -> bool:
    return x.op == "symbol" and x.value.kind == "predictor"


@dataclass(frozen=True)
class Slot:
    """An outer effect in one of a term's offsets: its index in each row, and its ``loading``."""

    offset: int
    effects: np.ndarray
    loading: Expr


class Cut:
    """A term's ``density`` in ``offset`` symbols, and the ``offsets`` that those stand for."""

    def __init__(self, term: Term, is_inner: np.ndarray) -> None:
        self.term, effects = term, leaves(term.density, "effect")
        self._outer = {leaf for leaf in effects if not is_inner[term.effects[leaf.index][0]]}
        self.offsets: dict[Expr, Expr] = {}
        self._done: dict[Expr, Expr] = {}
        self.density = self._cut(term.density)

    def _is_linear(self, x: Expr) -> bool:
        """Whether ``x`` is a sum of outer effects, each times something that holds no effect."""
        if x.op == "sum":
            return not intercept(x) and all(map(self._is_linear, x.args))
        if x.op == "product":
            varying = [(base, power) for base, power in factors(x) if "effect" in base.kinds]
            return len(varying) == 1 and varying[0][1] == 1 and self._is_linear(varying[0][0])
        return x.op == "symbol" and x.value in self._outer

    def _cut(self, x: Expr) -> Expr:
        if not x.symbols & self._outer and "predictor" not in x.kinds:
            return x
        if x not in self._done:
            self._done[x] = self._cut_anew(x)
        return self._done[x]

    def _cut_anew(self, x: Expr) -> Expr:
        group = [(t, c) for t, c in summands(x) if self._is_linear(t) or _is_predictor(t)]
        # A lone multiple of a sum is left, as that sum is likely to be an offset elsewhere.
        is_multiple = len(group) == 1 and any(
            a.op == "sum" and a.symbols & self._outer for a in group[0][0].args
        )
        if group and not is_multiple:
            unit = group[0][1]
            meaning = linear((t, c / unit) for t, c in group)
            offset = self.offsets.setdefault(meaning, symbol("offset", len(self.offsets)))
            return unit * offset + self._cut(x - linear(group))
        # A predictor that multiplies an effect is that effect's loading, and stays with it.
        has_loading = x.op == "product" and any(
            a.op == "symbol" and a.value.kind == "effect" for a in x.args
        )
        return rebuild(x, [a if has_loading and _is_predictor(a) else self._cut(a) for a in x.args])

    def slots(self) -> Iterator[Slot]:
        for k, offset in enumerate(self.offsets):
            for leaf in leaves(offset, "effect"):
                yield Slot(k, self.term.effects[leaf.index], derivative(offset, variable(leaf)))

    def designs(self) -> Iterator[tuple[int, float, Design]]:
        """Each design that is added to an offset, with the offset's number and its multiple."""
        for k, offset in enumerate(self.offsets):
            for part, weight in summands(offset):
                if _is_predictor(part):
                    yield k, weight, self.term.designs[part.value.index]


@dataclass(frozen=True)
class KernelTerms:
    """The cut densities with only what they read, so that other random terms share their programs.

    Each has its rows' numbers as a last column. ``inputs`` are the structure's that the kernel
    takes, of which the first ``scalars`` are ``input`` symbols.
    """

    terms: list[Term]
    inputs: np.ndarray
    scalars: int

    @classmethod
    def of(cls, cuts: Sequence[Cut], rows: Sequence[np.ndarray]) -> KernelTerms:
        scalars = list(dict.fromkeys(leaf for cut in cuts for leaf in leaves(cut.density, "input")))
        inputs, terms = [leaf.index for leaf in scalars], []
        for cut, numbers in zip(cuts, rows, strict=True):
            term, density = cut.term, cut.density
            kept = [leaves(density, kind) for kind in ("effect", "column", "predictor")]
            names = {
                variable(leaf): variable(replace(leaf, index=j))
                for symbols in (*kept, scalars)
                for j, leaf in enumerate(symbols)
            }
            designs = []
            for design in (term.designs[leaf.index] for leaf in kept[2]):
                designs.append(replace(design, start=len(inputs)))
                inputs += range(design.start, design.start + design.width)
            terms.append(
                replace(
                    term,
                    density=substitute(density, names),
                    effects=tuple(term.effects[leaf.index] for leaf in kept[0]),
                    columns=(*(term.columns[leaf.index] for leaf in kept[1]), numbers),
                    designs=tuple(designs),
                )
            )
        return cls(terms, np.array(inputs, int), len(scalars))
