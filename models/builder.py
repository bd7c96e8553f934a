"""Declare a formula as a plain PyMC model."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.tensor import TensorVariable

from .contents import Contents, arrays
from .declaration import declare
from .design import Encoder
from .families import choose_link
from .syntax import parse


@dataclass(frozen=True, eq=False)
class Formula:
    """What `glmm` knows about its model, kept as ``model.formula``.

    Attributes
    ----------
    text, family, link : str
    index : pandas.Index
        The index of the rows that were kept.
    predictor, mean, response : TensorVariable
        The linear predictor; the mean (for a binomial the probability, and for an ordinal response
        the probability of each level); and the response's distribution without weights.
    levels : pandas.Index or None
        The levels that the codes 0, 1, ... of an ordinal or two-level response stand for.
    clusters : dict
        For each effect's name, the name of the data that hold each row's cluster.
    """

    text: str
    family: str
    link: str
    index: pd.Index = field(repr=False)
    predictor: TensorVariable = field(repr=False)
    mean: TensorVariable = field(repr=False)
    response: TensorVariable = field(repr=False)
    levels: pd.Index | None = field(repr=False)
    clusters: dict[str, str] = field(repr=False)
    _encoder: Encoder = field(repr=False)
    _names: dict[str, str] = field(repr=False)
    _notes: tuple[str | None, ...] = field(repr=False)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """Rows that were dropped, which level is the success, and labels that may be misspelt."""
        return tuple(filter(None, (*self._notes, *self._encoder.doubts())))

    @property
    def containers(self) -> dict[str, str]:
        """The names of the ``pm.Data`` that have a value for each row, by role."""
        return dict(self._names)

    def encode(self, data: pd.DataFrame) -> dict[str, np.ndarray]:
        """The values of the model's ``pm.Data`` for new rows.

        A cluster that is absent or was not fitted gets the code -1, which the caller must handle:
        as an index it would pick the last cluster. An absent response is filled with ones.
        """
        found = arrays(self._encoder.apply(pd.DataFrame(data)))
        return {self._names[role]: values for role, values in found.items()}


def glmm(
    formula: str,
    data: pd.DataFrame,
    family: str,
    link: str | None = None,
    weights: Any = None,
    priors: Mapping[str, TensorVariable] | None = None,
) -> pm.Model:
    """Declare ``link(E[y]) = X beta + offset + Z u`` with normal effects ``u``, as a PyMC model.

    Parameters
    ----------
    formula : str
        As in lme4, such as ``"cbind(cases, size - cases) ~ period + (1 | herd)"``.
    data : DataFrame
        Incomplete rows are dropped, with a warning.
    family : str
        bernoulli, binomial, poisson, nb2, zip, gaussian, gamma or ordinal.
    link : str, optional
        For bernoulli and binomial: logit (the default), probit or cloglog.
    weights : str or array, optional
        Frequencies, or their column: each multiplies its row's log density.
    priors : dict, optional
        PyMC ``.dist()`` objects by name: ``beta``, ``sd_g``, ``corr_g`` or the family's parameter.

    Returns
    -------
    pm.Model
        Its attribute ``formula`` is a `Formula`.

    Examples
    --------
    >>> from pgmm.models import load
    >>> glmm("severe ~ time + (1 | patient)", load("toenail"), "bernoulli").free_RVs
    [beta, sd_patient, u_patient]
    """
    link = choose_link(family, link)
    syntax = parse(formula)
    if not syntax.bars:
        raise ValueError(f"The formula {formula!r} has no random term. Add one like (1 | group).")
    encoder = Encoder(syntax, family)
    design, index, dropped = encoder.learn(pd.DataFrame(data), weights)
    if dropped:
        warnings.warn(dropped, stacklevel=2)

    contents = Contents(design, encoder, link, own=priors or ())
    model, (eta, mean, response) = declare(contents, priors or {})
    model.formula = Formula(  # type: ignore[attr-defined]
        text=formula,
        family=family,
        link=link,
        index=index,
        predictor=eta,
        mean=mean,
        response=response,
        levels=design.response.levels,
        clusters=contents.clusters,
        _encoder=encoder,
        _names=contents.rows,
        _notes=(dropped, design.response.note),
    )
    return model
