"""Which linear algebra serves a pattern."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.integrators.linked.factors.dense import Dense
from pgmm.integrators.linked.factors.elimination import Factorise
from pgmm.integrators.linked.factors.lanczos import Probed, Rough
from pgmm.integrators.linked.factors.sparse import Ordered, banded_work
from pgmm.integrators.linked.factors.supernodal import Supernodal
from pgmm.integrators.linked.pattern import Pattern

MAX_DENSE = 4000  # outer effects in a block, which then takes 128 MB and about a second
MAX_WORK = 4e9  # multiplications in one sparse factorisation
SMALL = 200  # a block that is dense whatever its pattern
# A routine saves the cost of Python's calls, which is most of a pass up to this size of a block and
# this many links. Past them, LAPACK and the kernel's threads save more.
ROUTINE_BLOCK, _ROUTINE_LINKS = 160, 100_000
COSTLY = 1000  # a dense block that takes longer than conjugate gradients do
_FILLED = 50  # entries for each effect, beyond which a sparse factor is not worth trying
_DENSE_GAIN = 30  # about how many multiplications LAPACK does in the time of a sparse one


@dataclass(frozen=True)
class Algebra:
    """The ``best`` factor, and a ``quick`` one for searches, which may be the same."""

    best: Factorise
    quick: Factorise


def largest_block(pattern: Pattern) -> int:
    return int(np.bincount(pattern.block).max())


def choose_algebra(pattern: Pattern) -> Algebra:
    largest = largest_block(pattern)
    if largest > SMALL and pattern.link_pairs + len(pattern.row) < _FILLED * pattern.size:
        dense_work = (np.bincount(pattern.block) ** 3.0).sum() / 6
        if banded_work(pattern) < min(MAX_WORK, dense_work / _DENSE_GAIN):
            return Algebra(ordered := Ordered.by_degree(pattern), ordered)
    if pattern.has_priors and largest > COSTLY:  # whose smooth fields defeat conjugate gradients
        return Algebra(supernodal := Supernodal(pattern), supernodal)
    if pattern.has_fields and largest <= MAX_DENSE:  # iteration gains nothing on a full matrix
        return Algebra(Dense, Dense)
    if largest <= ROUTINE_BLOCK and len(pattern.link_cluster) <= _ROUTINE_LINKS:
        return Algebra(ordered := pattern.derived(Ordered.naturally), ordered)
    best = Dense if largest <= MAX_DENSE else Probed
    return Algebra(best, Dense if largest <= COSTLY else Rough)


def describe_factor(pattern: Pattern, factorise: Factorise) -> str:
    """A factor in words, with the size that decided it."""
    effects = f"{largest_block(pattern):,} linked effect{'s' * (largest_block(pattern) > 1)}"
    if factorise in (Probed, Rough):
        return f"conjugate gradients and a random log determinant, as {effects} cannot be factored"
    is_sparse = isinstance(factorise, Ordered | Supernodal) and largest_block(pattern) > SMALL
    return f"a {'sparse' if is_sparse else 'dense'} Cholesky factor of {effects}"


def factor_for_draws(pattern: Pattern) -> Factorise:
    """LAPACK is the quicker for many draws at once, unless a large block has a sparse factor."""
    best = pattern.derived(choose_algebra).best
    return best if isinstance(best, Ordered) and largest_block(pattern) > COSTLY else Dense


def is_direct(pattern: Pattern) -> bool:
    """Whether an exact factor takes no longer than conjugate gradients do."""
    return (
        isinstance(pattern.derived(choose_algebra).best, Ordered)
        or largest_block(pattern) <= COSTLY
    )


def sparse_order(pattern: Pattern, has_draws: bool = False) -> Ordered | None:
    """A factor for a routine, if that can take the pattern. Its draws are `factor_for_draws`'s."""
    if pattern.has_fields or pattern.has_priors or not is_direct(pattern):
        return None
    best = factor_for_draws(pattern) if has_draws else pattern.derived(choose_algebra).best
    return best if isinstance(best, Ordered) else pattern.derived(Ordered.naturally)
