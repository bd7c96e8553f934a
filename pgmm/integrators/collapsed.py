"""The exact likelihood of effects that do not fall into small independent clusters."""

from __future__ import annotations

from dataclasses import dataclass

from pgmm.arguments import check_count
from pgmm.integrators import plan
from pgmm.integrators.base import Integral, Integrator
from pgmm.integrators.linked.factors.dense import Dense
from pgmm.integrators.linked.factors.selection import MAX_DENSE, factor_for_draws, largest_block
from pgmm.integrators.linked.offsets.fields import check_fields
from pgmm.integrators.linked.pattern import split_pattern
from pgmm.structure.errors import StructureError
from pgmm.structure.structure import Structure

MAX_DRAWS = 100_000
MAX_DRAWN = 50_000_000  # draws times outer effects, of which a few copies are kept
_FEWEST_DRAWS = 4  # two pairs, from which an error can be measured


@dataclass(frozen=True, repr=False)
class Collapsed(Integrator):
    """Quadrature for the effects that form independent clusters given the rest, and Laplace's
    method with importance sampling for the rest.

    The draws are fixed, so a result repeats. Its ``mcse`` is their Monte Carlo error.

    Parameters
    ----------
    draws
        The number of draws, which come in opposite pairs. Zero leaves out the sampling. By default
        there are enough for an error of about 0.01, as far as the size of the data allows, and
        none where their weights are too uneven to average.

    Examples
    --------
    >>> Collapsed(draws=0)
    Collapsed(draws=0)
    """

    draws: int | None = None

    def __post_init__(self) -> None:
        if self.draws is None or (self.draws == 0 and not isinstance(self.draws, bool)):
            return
        check_count("draws", self.draws, MAX_DRAWS)
        if self.draws < _FEWEST_DRAWS:
            raise ValueError(f"draws must be 0, or at least {_FEWEST_DRAWS}, not {self.draws}.")

    @property
    def is_exact(self) -> bool:
        return self.draws is None

    def check(self, structure: Structure) -> None:
        check_fields(self, structure)
        if not self.draws or structure.is_independent:
            return
        pattern = structure.derived(split_pattern)
        if self.draws * pattern.size > MAX_DRAWN:
            raise StructureError(
                f"{self!r} would hold {self.draws * pattern.size:,} draws of single effects, and "
                f"the limit is {MAX_DRAWN:,}. Use fewer draws, or Collapsed()."
            )
        if (size := largest_block(pattern)) > MAX_DENSE and factor_for_draws(pattern) is Dense:
            raise StructureError(
                f"{self!r} would draw {size:,} linked effects at once, and without a sparse "
                f"factor the limit is {MAX_DENSE:,}. Use Collapsed(), which then takes no draws."
            )

    def bind(self, structure: Structure) -> Integral:
        self.check(structure)
        return plan.collapsed(structure, self.draws)
