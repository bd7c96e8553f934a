"""Methods that work on the joint model."""

from __future__ import annotations

from dataclasses import dataclass

from pgmm.integrators.base import Integral, Method
from pgmm.structure.structure import Structure


@dataclass(frozen=True, repr=False)
class Sampler(Method):
    """A method that draws the effects instead of summing over them, so it needs no clusters."""

    def bind(self, structure: Structure) -> Integral:
        raise ValueError(
            f"{self!r} gives no smooth likelihood of the parameters. Use {self.refuses['fit']}."
        )
