"""What is kept of each fit, as plain arrays."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from pgmm.inference.fitted.elements import elements
from pgmm.inference.maximum.estimands import Estimands
from pgmm.inference.maximum.verdict import SEVERITY
from pgmm.inference.restricted.estimation import Estimation
from pgmm.structure.structure import Structure
from pgmm.structure.variables import Vector


class Outcomes:
    """A record for each response: ``status``, ``log_marginal`` and its ``error``, and for each
    kept element an ``estimate``, its ``se`` and its ``df``. The status is a place in `SEVERITY`.

    The parameters are kept, and the Deterministics that a summary lists. One with a value for each
    row is not.

    Attributes
    ----------
    table
        The `elements` of a summary. Their ``position`` is among those that are kept.
    positions
        Of the kept elements, along `Estimands`.
    """

    def __init__(self, structure: Structure) -> None:
        self.structure, whole, table = structure, Estimands(structure).vector, elements(structure)
        listed = {whole.owner(position)[0] for position in table["position"]}
        names = [name for name in whole.shapes if name in {*listed, *structure.parameters.shapes}]
        self.vector = Vector({name: whole.shapes[name] for name in names})
        self.positions = np.concatenate([np.arange(whole.size)[whole.slices[x]] for x in names])
        self.table = table.assign(position=np.searchsorted(self.positions, table["position"]))
        self.dtype = np.dtype(
            [("status", np.int8), ("log_marginal", float), ("error", float)]
            + [(name, float, self.vector.size) for name in ("estimate", "se", "df")]
        )

    def failed(self, count: int) -> np.ndarray:
        return np.full(count, np.array((SEVERITY.index("failed"), *[np.nan] * 5), self.dtype))

    def record(self, estimation: Estimation, log_marginal: float, error: float = np.nan) -> tuple:
        verdict, errors, at = estimation.solution.verdict, estimation.errors, self.positions
        status = SEVERITY.index(verdict.status)
        return status, log_marginal, error, verdict.values[at], errors.se[at], errors.df[at]

    def values(self, thetas: np.ndarray) -> np.ndarray:
        """The kept elements (..., element) from the model's own coordinates (..., parameter)."""
        variables = {name: self.structure.estimands[name] for name in self.vector.shapes}
        parts = self.structure.values(thetas, None, variables).values()
        return np.concatenate([x.reshape(*thetas.shape[:-1], -1) for x in parts], axis=-1)

    @cached_property
    def supports(self) -> np.ndarray:
        return Estimands(self.structure).supports[:, self.positions]
