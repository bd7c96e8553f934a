"""How a model's effects hang together, and the refusals that follow from that."""

from __future__ import annotations

from itertools import combinations
from typing import Literal

import numpy as np

from pgmm.integrators.base import Method
from pgmm.integrators.clusters.control import MAX_NODES
from pgmm.integrators.linked.pattern import MAX_INNER
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure


def design_of(structure: Structure) -> Literal["independent", "nested", "field", "crossed"]:
    if structure.is_independent:
        return "independent"
    if not structure.is_row_wise:
        return "field"
    return "nested" if structure.nesting or _is_hierarchy(structure) else "crossed"


def _is_hierarchy(structure: Structure) -> bool:
    """Whether, of any two effects in a row, one always comes with the same other."""

    def determines(a: np.ndarray, b: np.ndarray) -> bool:
        partner = np.empty(structure.effects.size, int)
        partner[a] = b
        return np.array_equal(partner[a], b)

    pairs = (pair for term in structure.terms for pair in combinations(term.effects, 2))
    # A prior that joins neighbours makes a chain, in which each effect has one successor.
    has_chain = any(term.role == "prior" and len(term.effects) > 1 for term in structure.terms)
    return not has_chain and all(determines(a, b) or determines(b, a) for a, b in pairs)


def describe_design(structure: Structure) -> str:
    """A clause that says how the effects hang together, in the user's names."""
    names, size = list(structure.effects.shapes), structure.clusters.dimension
    match design_of(structure):
        case "independent" if not names:
            return "the model has no effects"
        case "independent":
            effects = "one effect" if size == 1 else f"up to {size} effects"
            return f"the clusters of {quote(names)} are independent, with {effects} each"
        case "field" if structure.fields is None:
            return f"a sparse precision joins {quote([x.name for x in structure.priors])}"
        case "field" if fields := structure.fields:
            seen = dict.fromkeys(structure.effects.owner(i)[0] for i in fields.sources)
            return f"each row sees many elements of {quote(seen)}"
        case "nested":
            return f"{quote(names)} are nested in {'' if structure.nesting else 'over '}two levels"
        case "crossed" if len(names) > 1:
            return f"{names[-1]!r} is crossed with {quote(names[:-1])}"
    return f"the model links {size:,} elements of {names[0]!r} together"


def has_small_clusters(structure: Structure, most: int = MAX_INNER) -> bool:
    """Whether the sweep can take each cluster by itself, with at most ``most`` effects."""
    return structure.is_row_wise and structure.clusters.dimension <= most


def check_independent(method: Method, structure: Structure, most: int, instead: str) -> None:
    """Refuse a model whose clusters hold more than ``most`` effects, and say why they do."""
    if has_small_clusters(structure, most):
        return
    if structure.is_independent:
        size, names = structure.clusters.dimension, quote(list(structure.effects.shapes))
        why = f"A cluster has {size} effects in {names}, and {method!r} takes up to {most}"
    else:
        link = describe_design(structure)
        why = f"{link[0].upper()}{link[1:]}, so {method!r} has no independent clusters"
    raise StructureError(f"{why}. Use {instead}.")


def check_symbolic(method: Method, structure: Structure) -> None:
    check_independent(method, structure, max(MAX_INNER, structure.width), "the default engine")


def check_rule(method: Method, structure: Structure, nodes: int) -> None:
    """Refuse a model without independent clusters, or a product rule past the budget of nodes."""
    instead = "Collapsed() or GVA()" if structure.is_independent else "Collapsed()"
    check_independent(method, structure, MAX_INNER, instead)
    check_budget(method, nodes, structure.clusters.dimension)


def check_budget(method: Method, nodes: int, size: int) -> None:
    if nodes**size > MAX_NODES:
        raise StructureError(
            f"{method!r} needs {nodes**size:,} nodes for a cluster's {size} effects, and the "
            f"budget is {MAX_NODES:,}. Use fewer nodes, Laplace() or GVA()."
        )
