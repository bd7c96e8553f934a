"""Read a PyMC model into a `Structure`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pgmm.algebra.calculus import substitute
from pgmm.algebra.expression import ONE, Expr, symbol, variable
from pgmm.algebra.functions import switch
from pgmm.arguments import Effects
from pgmm.structure.checks import data as checks
from pgmm.structure.checks.agreement import check_agreement
from pgmm.structure.checks.guessed_effects import check_guess
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.entry import Model, as_pymc
from pgmm.structure.pymc.graphs import Graphs, Standard
from pgmm.structure.pymc.precisions import Structured
from pgmm.structure.pymc.roles import is_ordered, quote
from pgmm.structure.structure import Structure
from pgmm.structure.terms.builder import TermBuilder
from pgmm.structure.terms.hidden_intercept import hidden_intercept
from pgmm.structure.terms.loadings import linear_parameters
from pgmm.structure.tracing.arrays import (
    Arrays,
    Rows,
    Traced,
    Untraceable,
    columns,
    has_effects,
    is_data,
    objects,
)
from pgmm.structure.tracing.cutting import (
    CuttingTracer,
    effect_columns,
    has_general_field,
    is_too_wide,
    split_quadratic,
)
from pgmm.structure.tracing.summands import split_sum
from pgmm.structure.tracing.tracer import BadIndex, Guard, Tracer
from pgmm.structure.variables import Labels, Vector

MAX_COEFFICIENTS = 5000
MAX_PARAMETERS = MAX_COEFFICIENTS + 250  # with room for those of the covariances
MAX_FORMS = 200  # different expressions among the rows, each of which is compiled


def read(model: Model, effects: Effects = None) -> Structure:
    """Find the effects, the parameters and each row's log density, with the present data."""
    model = as_pymc(model)
    structure = bind(Graphs(model, effects))
    if effects is None and getattr(model, "formula", None) is None:  # a formula leaves no doubt
        check_guess(structure)
    check_agreement(structure)
    return structure


def bind(
    graphs: Graphs,
    data: Mapping[Variable, np.ndarray] | None = None,
    free: Mapping[Variable, Rows] | None = None,
) -> Structure:
    """The structure of graphs that were read before, with ``data`` in place of their own.

    The keys of ``data`` are ``pm.Data`` containers, or the value variables of observed variables.
    Those that are ``free`` are traced as `terms.FreeColumn`, and their values are not checked.
    """
    roles, model, data = graphs.roles, graphs.model, graphs.data | dict(data or {})
    with _explained(graphs, "The initial point"):
        numbers = Tracer(data)
        start = {rv: np.asarray(numbers(graph), float) for rv, graph in graphs.start.items()}
    parameters = Vector({rv.name: start[rv].shape for rv in roles.parameters})
    effects = Vector({rv.name: start[rv].shape for rv in roles.effects})
    if parameters.size > MAX_PARAMETERS:
        largest = max(roles.parameters, key=lambda rv: start[rv].size)
        raise StructureError(
            f"The model has {parameters.size:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            f"If {largest.name!r} holds random effects, name it in effects=."
        )
    raw = np.concatenate([np.zeros(0), *(start[rv].ravel() for rv in roles.parameters)])
    is_untransformed = np.ones(parameters.size, bool)
    arrays, known = Arrays(), dict[Variable, Any](data) | dict(free or {})
    for rv in roles.parameters:
        at = parameters.slices[rv.name]
        is_untransformed[at] = model.rvs_to_transforms[rv] is None
        symbols = [symbol("theta", i) for i in range(at.start, at.stop)]
        known[graphs.value(rv)] = objects(symbols, start[rv].shape)
    effects_start, is_standard = np.zeros(effects.size), np.ones(effects.size, bool)
    for rv, form in graphs.standard.items():
        at = effects.slices[rv.name]
        known[graphs.value(rv)] = form.value
        known[form.variable] = Rows(
            start[rv].shape, (arrays.column("effect", np.arange(at.start, at.stop)),)
        )
        is_standard[at] = form.is_standard
        if form.variable is form.value:
            effects_start[at] = start[rv].ravel()

    builder = TermBuilder(is_untransformed, effects, is_standard)
    densities = [
        *(
            (x.name, "likelihood", g)
            for x, g in zip(roles.likelihood, graphs.likelihood, strict=True)
        ),
        *((rv.name, "prior", _by_rows(form)) for rv, form in graphs.standard.items()),
    ]
    tracer = partial(CuttingTracer, known, arrays, raw, effects)
    for rv, form in graphs.standard.items():
        if form.structured:
            with _explained(graphs, repr(rv.name)):
                _add_prior(builder, rv.name, form.structured, Tracer(known, arrays, raw))
    for name, role, graph in densities:
        with _explained(graphs, repr(name)):
            # A wide row may yet split into pairs of neighbours, which is cheaper than a field.
            parts = _parts(CuttingTracer(known, arrays, raw), name, role, graph)
            if any(is_too_wide(part.density, effects) for part in parts):
                parts = _parts(tracer(), name, role, graph)
            # Several narrow smooths add up to a field, unless each is known for a basis.
            if role == "likelihood" and any(has_general_field(part.density) for part in parts):
                tracer = partial(tracer, has_narrow_bases=True)
                parts = _parts(tracer(), name, role, graph)
            for part in parts:
                if is_too_wide(part.density, effects):
                    raise Untraceable(f"joins {len(effect_columns(part.density))} of them")
                builder.add(name, *part)
    try:
        found = builder.finish()
        firsts = [
            parameters.slices[rv.name].start for rv in roles.parameters if is_ordered(model, rv)
        ]
        intercept = hidden_intercept(found.terms, found.inputs, firsts, raw, effects_start)
        found = found if intercept is None else builder.finish(intercept=intercept)
    except FloatingPointError:
        raise checks.bad_data(graphs, data) from None
    if (forms := len({term.density for term in found.terms})) > MAX_FORMS:
        raise StructureError(
            f"The likelihood is written as {forms} different expressions, and the limit is "
            f"{MAX_FORMS}. Declare it on whole arrays, with an index, in place of a loop."
        )
    if found.fields and not effects.size:
        raise StructureError(
            "The model has no effects, and its likelihood is no function of single rows. "
            "Use posterior(model)."
        )
    # A predictor may be linear in the log of a parameter, as a negative binomial's is in alpha's.
    for rv in roles.parameters:
        is_coefficient = found.is_coefficient[at := parameters.slices[rv.name]]
        if is_coefficient.any() and not is_untransformed[at].all():
            natural = arrays.rows(Tracer(known, arrays, raw)(graphs.named[rv.name]))
            linear = set.intersection(*map(linear_parameters, natural.pieces))
            is_coefficient &= np.isin(np.arange(at.start, at.stop), list(linear))
    structure = Structure(
        graphs=graphs,
        data=data,
        labels=Labels(model),
        parameters=parameters,
        effects=effects,
        is_untransformed=is_untransformed,
        is_standard=is_standard,
        start=np.linalg.solve(found.inputs.basis, raw),
        effects_start=effects_start,
        tracer=tracer,
        **vars(found),
    )
    if not free:
        checks.check_data(structure)
    return structure


def _by_rows(form: Standard) -> Variable:
    """The part of an effect's log density that no precision holds."""
    return form.structured.remainder if form.structured else form.log_density


def _add_prior(builder: TermBuilder, name: str, found: Structured, tracer: Tracer) -> None:
    scalars = [tracer(x) for x in found.parameters]
    if any(map(has_effects, scalars)):
        raise Untraceable("has a precision that depends on them")
    places = builder.effects.split(np.arange(builder.effects.size))[name]
    effects = np.moveaxis(places, found.axis, 0).reshape(found.precision.rank, -1)
    builder.add_prior(
        name, found.precision, effects, [tracer.arrays.small(x).item() for x in scalars]
    )


class _Part(NamedTuple):
    role: str
    density: Expr
    size: int
    positions: np.ndarray | None


def _parts(tracer: Tracer, name: str, role: str, graph: Variable) -> list[_Part]:
    """A log density and its checks, as groups of rows that share an expression."""
    summands = [(role, summand) for summand in split_sum(tracer, graph)]
    for guard in tracer.guards:
        summands += [("check", penalty) for penalty in _penalties(tracer.arrays, guard, name)]
    tracer.known.clear()
    parts = []
    for kind, summand in summands:
        rows = tracer.arrays.rows(summand)
        for i, piece in enumerate(rows.pieces):
            positions = None if rows.which is None else rows.positions(i)
            size = rows.size if positions is None else len(positions)
            parts += [_Part(kind, x, size, positions) for x in split_quadratic(piece)]
    return parts


def _penalties(arrays: Arrays, guard: Guard, name: str) -> Iterator[Traced]:
    """A check as a log density of 0 or minus infinity. Most hold by construction, and vanish."""
    if is_data(guard.holds):
        if not np.all(guard.holds):
            raise ValueError(f"The data of {name!r} fail PyMC's check: {guard.message}.")
        return

    def penalty(holds: Expr) -> Expr:
        return switch(holds, 0, -math.inf)

    rows = arrays.rows(guard.holds)
    if not all(map(_always, rows.pieces)):
        yield arrays.map(penalty, rows)


def _always(condition: Expr) -> bool:
    """Whether it holds for every combination of parameters that a row chooses."""
    chosen = columns(condition)
    if not chosen or any(column.kind != "choice" for column in chosen):
        return condition is ONE
    sizes = [len(column.coefficients) for column in chosen]
    codes = np.unique(np.ravel_multi_index([column.array for column in chosen], sizes))
    return all(
        substitute(
            condition, {variable(c): c.coefficients[i] for c, i in zip(chosen, at, strict=True)}
        )
        is ONE
        for at in zip(*np.unravel_index(codes, sizes), strict=True)
    )


@contextmanager
def _explained(graphs: Graphs, subject: str) -> Iterator[None]:
    try:
        yield
    except BadIndex as error:
        raise checks.bad_index(graphs, *error.args) from None
    except ValueError as error:
        if "broadcast" not in str(error):
            raise
        raise checks.bad_shapes(graphs, subject) from error
    except Untraceable as error:
        raise StructureError(
            f"The effects {quote(graphs.roles.effects)} cannot be integrated out: {subject} "
            f"{error}, and not linearly. Use posterior(model, NUTS()), or name fewer variables in "
            "effects=."
        ) from None
