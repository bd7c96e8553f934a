"""Declare a formula as a plain PyMC model."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.tensor import TensorVariable

from pgmm.frames import as_frame

from .declare.contents import Contents, PlacedTerm, arrays, new_levels, tagged
from .declare.covariates import Covariates
from .declare.declaration import declare
from .declare.design import Encoder
from .declare.fixed_terms import FixedPart
from .declare.no_residual import check_without_residual
from .families.family import FAMILIES, choose_family
from .families.weights import check_variances, choose_meaning
from .formula.functions import evaluate
from .formula.known import KnownCovariance, known_covariances
from .formula.parser import Node
from .formula.syntax import Syntax, function_of, parse
from .formula.timeline import NewLevels
from .formula.transforms import Transform, find_transform
from .terms.smooths import Smooth


@dataclass(frozen=True, eq=False)
class Formula:
    """What `glmm` knows about its model, kept as ``model.formula``.

    Attributes
    ----------
    text, family, link : str
    zero, dispersion : str or None
        The formulas of the other predictors.
    weights_are : str or None
        "frequency", "precision" or "trials"; or "variances" for known ones.
    index : pandas.Index
        The index of the rows that were kept.
    predictor, mean, response : TensorVariable
        The linear predictor; the mean (for a binomial the probability, and for an ordinal response
        the probability of each level); and the response's distribution without weights.
    levels : pandas.Index or None
        The levels that the codes 0, 1, ... of an ordinal or two-level response stand for.
    clusters : dict
        For each effect's name, the name of the data that hold each row's cluster.
    terms : tuple
        The smooths, fields and series, in the formula's order.

    Examples
    --------
    >>> import pgmm
    >>> data = pgmm.models.load("epil")
    >>> model = pgmm.models.glmm("seizures ~ trt + (1 | subject)", data, "nbinom2")
    >>> model.formula.family, model.formula.link
    ('nb2', 'log')
    """

    text: str
    family: str
    link: str
    zero: str | None
    dispersion: str | None
    weights_are: str | None
    index: pd.Index = field(repr=False)
    predictor: TensorVariable = field(repr=False)
    mean: TensorVariable = field(repr=False)
    response: TensorVariable = field(repr=False)
    levels: pd.Index | None = field(repr=False)
    clusters: dict[str, str] = field(repr=False)
    terms: tuple[PlacedTerm, ...] = field(repr=False)
    _encoder: Encoder = field(repr=False)
    _names: dict[str, str] = field(repr=False)
    _notes: tuple[str | None, ...] = field(repr=False)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """Rows that were dropped, which level is the success, and labels that may be misspelt."""
        return tuple(filter(None, (*self._notes, *self._encoder.doubts())))

    @property
    def known(self) -> dict[str, KnownCovariance]:
        """The known covariances, by the name of the effects that have them."""
        known = self._encoder.groups.known
        by_index = {self._names.get(f"index_{group}"): each for group, each in known.items()}
        return {name: by_index[index] for name, index in self.clusters.items() if index in by_index}

    @property
    def shared(self) -> tuple[str, ...]:
        """The names of the effects that are part of the mean, as a smooth's are."""
        return tuple(each.effects for each in self.terms if each.is_in_mean)

    @property
    def has_smooths(self) -> bool:
        return any(isinstance(each.term, Smooth) for each in self.terms)

    @property
    def containers(self) -> dict[str, str]:
        """The names of the ``pm.Data`` that have a value for each row, by role."""
        return dict(self._names)

    @cached_property
    def fixed(self) -> dict[str, FixedPart]:
        """The fixed terms of each predictor that has coefficients, by their name."""
        return {
            tagged("beta", part): FixedPart(self._encoder, part, self._names)
            for part in self._encoder.syntax.predictors
            if tagged("X", part) in self._names
        }

    @cached_property
    def covariates(self) -> Covariates:
        """The fitted covariates, from which reference grids are made."""
        return Covariates(self._encoder)

    @property
    def response_label(self) -> str:
        """The response as the formula writes it."""
        return self._encoder.syntax.response.label

    @cached_property
    def transform(self) -> Transform | None:
        """The function that the formula applies to its response, if it can be undone."""
        return find_transform(self._encoder.syntax.response, self._encoder.state)

    @property
    def computes_response(self) -> bool:
        """Whether the response is a number that the formula computes, as ``log(y)`` is."""
        is_one_number = self.levels is None and not self._encoder.family.has_trials
        function = function_of(self._encoder.syntax.response)
        return is_one_number and function not in (None, "Surv", "cbind")

    def as_written(self, values: np.ndarray) -> np.ndarray:
        """What the formula makes of other values of its response's column, as by ``log(y)``."""
        response = self._encoder.syntax.response
        name, *others = Syntax.columns([response])
        if others:
            raise ValueError(
                f"The response {response.label!r} reads several columns, so it is not clear which "
                "one the new values stand for. Compute it as a column."
            )
        return np.asarray(evaluate(response, {name: np.asarray(values, float)}, {}), float)

    @property
    def is_kept(self) -> np.ndarray:
        """Which rows of the data were fitted."""
        return self._encoder.is_kept

    @property
    def lack_only_response(self) -> int:
        """How many rows were dropped only because their response is missing."""
        return self._encoder.lack_only_response

    @property
    def heading(self) -> dict[str, str]:
        """The lines that describe the model above a summary."""
        is_known = self.weights_are == "variances"
        lines = {
            "Formula": self.text,
            "Zero": self.zero,
            "Dispersion": self.dispersion,
            "Family": f"{self.family} ({self.link} link)",
            "Weights": None if is_known else self.weights_are,
            "Residual": "known variances" if is_known else None,
        }
        return {name: text for name, text in lines.items() if text}

    @property
    def first_row(self) -> pd.DataFrame:
        """A row that can be predicted: the first that was fitted."""
        return self._encoder.first_row

    def of_rows(self, is_kept: np.ndarray) -> "Formula":
        """The record of the same model, with only some of the fitted rows."""
        terms = tuple(replace(each, term=each.term.of_rows(is_kept)) for each in self.terms)
        return replace(self, index=self.index[is_kept], terms=terms)

    def is_complete(
        self, data: pd.DataFrame, with_groups: bool = False, with_slopes: bool = True
    ) -> np.ndarray:
        """Which new rows have a value for each fixed term, and if asked each group and slope."""
        variables = self.covariates.fixed + (self.covariates.random if with_slopes else [])
        return self._encoder.is_complete(data, variables, with_groups)

    def encode(
        self, data: pd.DataFrame, given: Mapping[Node, np.ndarray] | None = None
    ) -> dict[str, np.ndarray]:
        """The values of the model's ``pm.Data`` for new rows.

        A cluster that is absent or was not fitted gets the code -1, which the caller must handle:
        as an index it would pick the last cluster. An absent response is filled with ones.
        ``given`` has the values of variables that are not to be read from the rows.
        """
        return self.encode_with_levels(data, given)[0]

    def encode_with_levels(
        self, data: pd.DataFrame, given: Mapping[Node, np.ndarray] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, NewLevels]]:
        """Also, by the name of their effects, the new places and times that the codes go on to."""
        design = self._encoder.apply(as_frame(data), given or {})
        found = {self._names[role]: x for role, x in arrays(design, self.weights_are).items()}
        return found, new_levels(design, self.terms)


def formula_of(model: pm.Model) -> Formula | None:
    """The record of a model that `glmm` declared.

    Examples
    --------
    >>> import pgmm
    >>> print(pgmm.models.formula_of(pgmm.models.cbpp()))
    None
    """
    found = getattr(model, "formula", None)
    return found if isinstance(found, Formula) else None


def glmm(
    formula: str,
    data: pd.DataFrame,
    family: str,
    link: str | None = None,
    weights: Any = None,
    priors: Mapping[str, TensorVariable] | None = None,
    *,
    zero: str | None = None,
    dispersion: str | None = None,
    weights_are: Literal["frequency", "precision"] | None = None,
    covariance: Mapping[str, pd.DataFrame | KnownCovariance] | None = None,
    variances: Any = None,
) -> pm.Model:
    """Declare ``link(E[y]) = X beta + offset + Z u`` with normal effects ``u``, as a PyMC model.

    Parameters
    ----------
    formula : str
        As in lme4, such as ``"cbind(cases, size - cases) ~ period + (1 | herd)"``, and with
        mgcv's smooths, such as ``s(age)``.
    data : DataFrame
        Incomplete rows are dropped, with a warning.
    family : str
        bernoulli, binomial, betabinomial, poisson, nb1, nb2, zip, hurdle_poisson, hurdle_nb2,
        truncated_poisson, truncated_nb2, gaussian, student, gamma, hurdle_gamma, lognormal,
        weibull, tweedie, beta, ordered_beta, ordinal or categorical; or R's name for one, such as
        ``"nbinom2"``.
    link : str, optional
        Another than the family's default, such as probit or cloglog.
    weights : str or array, optional
        Or their column. For a discrete response, frequencies or the trials of a proportion.
    priors : dict, optional
        PyMC ``.dist()`` objects by name: ``beta``, ``sd_g``, ``corr_g`` or the family's parameter.
    zero : str, optional
        Such as ``"~ x"``: the logit of the probability of a structural zero, or of a hurdle's.
    dispersion : str, optional
        The log of the family's own parameter. ``"~ 0"`` leaves a Gaussian model no residual.
    weights_are : {"frequency", "precision"}, optional
        Needed with the weights of a continuous response. A frequency multiplies its row's log
        density, and a precision divides its variance.
    covariance : dict, optional
        For a group, the known covariance between its levels: a DataFrame with their labels on both
        axes, or a `pedigree`, a `tree` or `neighbours`. Levels without rows get effects too.
    variances : str or array, optional
        Or their column. The known variance of each row of a Gaussian response, which then has no
        other residual, as in a meta-analysis.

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
    family, link = choose_family(family, link)
    data = as_frame(data)
    family, syntax = _parse(formula, data, family, zero, dispersion)
    if variances is not None:
        check_variances(family, weights, dispersion)
    meaning = choose_meaning(family, weights, weights_are)
    if variances is not None:
        weights, meaning = variances, "variances"
    known = {} if covariance is None else known_covariances(covariance, syntax)
    encoder = Encoder(syntax, family, meaning, known)
    design, index, dropped = encoder.learn(data, weights)
    if "dispersion" in syntax.predictors and syntax.predictors["dispersion"].is_empty:
        check_without_residual(design, encoder, link, index)
    if "zero" in syntax.predictors and design.response.limit is not None:
        raise ValueError("A censored response, Surv(time, event), cannot have zero=.")
    for note in filter(None, (*dropped, *encoder.groups.notes)):
        warnings.warn(note, stacklevel=2)

    contents = Contents(design, encoder, link, own=priors or ())
    model, (eta, mean, response) = declare(contents, priors or {})
    model.formula = Formula(
        text=formula,
        family=family,
        link=link,
        zero=(zero or "~ 1") if "zero" in syntax.predictors else None,
        dispersion=dispersion,
        weights_are=encoder.weights_are,
        index=index,
        predictor=eta,
        mean=mean,
        response=response,
        levels=design.response.levels,
        clusters=contents.clusters,
        terms=tuple(contents.terms),
        _encoder=encoder,
        _names=contents.rows,
        _notes=(*dropped, *encoder.groups.notes, design.response.note),
    )
    return model


def _parse(
    formula: str, data: pd.DataFrame, family: str, zero: str | None, dispersion: str | None
) -> tuple[str, Syntax]:
    """The family and the formulas, checked against each other."""
    for name, text in (("formula", formula), ("zero", zero), ("dispersion", dispersion)):
        if not isinstance(text, str) and (text is not None or name == "formula"):
            raise TypeError(f"{name} must be a text with '~' in it, not {text!r}.")
    if zero is None and FAMILIES[family].needs_zero:
        zero = "~ 1"
    columns = tuple(name for name in data.columns if isinstance(name, str))
    factors = tuple(x for x, dtype in data.dtypes.items() if x in columns and dtype.kind == "O")
    syntax = parse(formula, columns, zero, dispersion, factors)
    if syntax.predictors["mean"].is_empty:
        raise ValueError(f"The formula {formula!r} has no terms. Write '~ 1' for an intercept.")
    if zero is not None and syntax.predictors["zero"].is_empty:  # as glmmTMB's default, ~ 0
        if FAMILIES[family].needs_zero or family == "zip":
            raise ValueError(
                f"The {family} family has a probability of zero, so zero= needs terms."
            )
        return _parse(formula, data, family, None, dispersion)
    if zero is not None and family == "zip":  # zero= takes the place of its constant psi
        family = "poisson"
    if zero is not None and not FAMILIES[family].zeros:
        takers = ", ".join(name for name, each in FAMILIES.items() if each.zeros)
        raise ValueError(f"The {family} family takes no zero=. These do: {takers}.")
    if dispersion is not None and not FAMILIES[family].has_dispersion:
        takers = ", ".join(name for name, each in FAMILIES.items() if each.has_dispersion)
        raise ValueError(f"The {family} family has no dispersion to model. These do: {takers}.")
    return family, syntax
