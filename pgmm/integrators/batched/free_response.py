"""A model whose response is a symbol, so that one set of terms serves every response."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmm.algebra.calculus import Evaluator
from pgmm.algebra.expression import Expr
from pgmm.structure.structure import Structure


@dataclass(frozen=True)
class Free:
    """A ``structure`` in which only the terms' ``free`` columns depend on the response.

    It holds for any response that is nowhere below the ``floor`` of its row.
    """

    structure: Structure
    spans: dict[Any, slice]  # the rows of the response that each symbol stands for
    floor: np.ndarray

    def columns(self, expressions: list[Expr], responses: np.ndarray) -> list[np.ndarray]:
        """Each (response, row) from the ``responses`` (response, row)."""

        def lookup(leaf: Any) -> np.ndarray:
            return responses[:, self.spans[leaf]] if leaf in self.spans else leaf.array

        return Evaluator(expressions)(lookup)
