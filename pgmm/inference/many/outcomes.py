"""What is kept of each fit, as plain arrays."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from pgmm.inference.estimation import Estimation
from pgmm.inference.fitted.elements import elements
from pgmm.inference.maximum.estimands import Estimands
from pgmm.inference.maximum.verdict import SEVERITY, SOUND
from pgmm.structure.structure import Structure
from pgmm.structure.variables import Vector

_TEXT = "S400"  # bytes of UTF-8


class Outcomes:
    """A record for each response: ``status``, ``log_marginal`` and its ``error``, and for each
    kept element an ``estimate``, its ``se`` and its ``df``. The status is a place in `SEVERITY`.
    A fit that is not sound keeps the start of its ``reason``.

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
            [("status", np.int8), ("log_marginal", float), ("error", float), ("reason", _TEXT)]
            + [(name, float, self.vector.size) for name in ("estimate", "se", "df")]
        )

    def failed(self, count: int, reason: str = "") -> np.ndarray:
        parts = SEVERITY.index("failed"), np.nan, np.nan, reason.encode(), np.nan, np.nan, np.nan
        return np.full(count, np.array(parts, self.dtype))

    def record(self, estimation: Estimation, is_checked: bool) -> np.ndarray:
        """Unless it ``is_checked``, the likelihood's error is not measured."""
        verdict, errors, at = estimation.solution.verdict, estimation.errors, self.positions
        value = (estimation.value.value, estimation.value.error) if is_checked else (np.nan, np.nan)
        reason = "" if verdict.status in SOUND else " ".join(estimation.messages)
        about = SEVERITY.index(verdict.status), *value, reason.encode()
        df = errors.each(errors.jacobian[at]).df
        return np.array((*about, verdict.values[at], errors.se[at], df), self.dtype)

    def values(self, thetas: np.ndarray) -> np.ndarray:
        """The kept elements (..., element) from the model's own coordinates (..., parameter)."""
        variables = {name: self.structure.estimands[name] for name in self.vector.shapes}
        parts = self.structure.values(thetas, None, variables).values()
        return np.concatenate([x.reshape(*thetas.shape[:-1], -1) for x in parts], axis=-1)

    @cached_property
    def supports(self) -> np.ndarray:
        return Estimands(self.structure).supports[:, self.positions]
