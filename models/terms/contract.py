"""What a penalised term is: a design, a penalty, and the design of new rows.

A formula's ``s(age)`` or ``matern(x, y)`` adds this to its linear predictor::

    unpenalised @ beta + design @ u

The penalty is the normal distribution of the effects ``u``. A kind of term is a function in
`kinds.LEARNERS`, which takes the call and the fitted rows and gives `PenalisedTerm` objects.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
from pytensor.tensor import TensorVariable

from ..formula.functions import constant
from ..formula.matrix import Coding
from ..formula.parser import Node
from ..formula.syntax import TermCall
from ..formula.timeline import NewLevels
from ..formula.times import Clock


@dataclass(frozen=True)
class TermRows:
    """What a term reads of some rows.

    Attributes
    ----------
    values, codings
        Each variable's numbers, or for a factor the codes of the levels in its coding.
    group, clusters, cluster
        For a call with a group: its name, its fitted labels, and each row's position among them,
        which is -1 in a new cluster.
    frequencies
        How many times each row counts, if not once.
    clocks
        Those of the variables that are times.
    """

    values: Mapping[Node, np.ndarray]
    codings: Mapping[Node, Coding]
    group: str | None = None
    clusters: pd.Index | None = None
    cluster: np.ndarray | None = None
    frequencies: np.ndarray | None = None
    clocks: Mapping[Node, Clock] = field(default_factory=dict)

    def numbers(self, variable: Node, call: TermCall) -> np.ndarray:
        """One column of numbers."""
        coding = self.codings[variable]
        if coding.levels is not None or coding.width:
            raise ValueError(f"In {call.label!r}, {variable.label!r} must be a column of numbers.")
        return np.asarray(self.values[variable], float)


@dataclass(frozen=True)
class TermDesign:
    """A term's arrays for some rows.

    With an ``index`` alone, a row gets ``u[index]``; with a ``matrix`` alone, ``matrix @ u``; and
    with both, the product of its row of the matrix with ``u[index]``.

    An index of -1 is a new cluster, which has nothing in common with the fitted ones. Levels that
    were not fitted but depend on those that were, such as new places, are numbered after them, and
    ``new_levels`` says how they depend.
    """

    index: np.ndarray | None = None  # (row,)
    matrix: np.ndarray | None = None  # (row, column)
    unpenalised: np.ndarray | None = None  # (row, coefficient)
    new_levels: NewLevels | None = None


class Scope(Protocol):
    """Where a penalty declares its variables. Each ``key`` is named ``{key}_{term's name}``."""

    @property
    def name(self) -> str:
        """That of the effects."""

    @property
    def dims(self) -> tuple[str, ...]:
        """Those of the effects: the term's levels, then its columns, as far as it has them."""

    def constant(self, key: str) -> TensorVariable:
        """One of the term's ``constants``."""

    def sd(self) -> TensorVariable:
        """The parameter "sd": a number, or a vector if the term has ``sd_labels``."""

    def parameter(
        self, key: str, default: Callable[[str], TensorVariable], outside: tuple[float, ...] = ()
    ) -> TensorVariable:
        """Any other: with the user's prior, which has no density ``outside``, or the default."""


# It declares the effects. The graph is kept for all models with an equal penalty, so a penalty is
# a function or a frozen dataclass, and reads its arrays from the scope.
type Penalty = Callable[[Scope], TensorVariable]


@dataclass(frozen=True, eq=False, kw_only=True)
class PenalisedTerm(ABC):
    """A term, once it has learnt its knots or its places from the fitted rows.

    Attributes
    ----------
    label, name
        As it is printed, such as ``s(age)``, and the end of its variables' names, ``s_age``.
    levels, columns, unpenalised
        The labels of what its design's ``index``, ``matrix`` and ``unpenalised`` run over. An
        index without ``levels`` runs over the clusters.
    sd_labels, sd_scale
        Those of its sds if it has several, and the sd that moves the predictor by about 1.
    group
        The name of the clusters that own the effects.
    holds_data
        Whether the penalty has arrays of its own, so that its graph serves no other model.
    """

    label: str
    name: str
    penalty: Penalty
    constants: Mapping[str, Any] = field(default_factory=dict)
    levels: Sequence = ()
    columns: Sequence = ()
    unpenalised: Sequence[str] = ()
    sd_labels: Sequence[str] = ()
    sd_scale: float | np.ndarray = 1.0
    group: str | None = None
    holds_data: bool = False

    @abstractmethod
    def design(self, rows: TermRows) -> TermDesign:
        """The arrays of any rows."""

    def of_rows(self, is_kept: np.ndarray) -> Self:
        """The same term, if it remembers only some of the fitted rows."""
        return self


# A call gives one term, or one for each level of its ``by``, with the design of the fitted rows.
type Learner = Callable[[TermCall, TermRows], list[tuple[PenalisedTerm, TermDesign]]]


def settings_of(call: TermCall, known: Collection[str]) -> dict[str, Any]:
    """The values of a call's settings, which must be among the ``known`` ones."""
    for key, _ in call.settings:
        if key not in known:
            takes = ", ".join(f"{x}=" for x in [*known, "by"])
            raise ValueError(f"{call.label!r} has {key}=, but {call.function}() takes {takes}.")
    return {key: constant(value, call.label) for key, value in call.settings}
