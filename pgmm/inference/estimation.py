"""The one way from a model that has been read to its estimates, with their errors.

`pgmm.fit`, `pgmm.fit_many`, the bootstrap and the studies all call `estimate`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pgmm.inference.errors import small_sample
from pgmm.inference.errors.between_within import between_within, with_series_as_clusters
from pgmm.inference.errors.errors import Axes, Errors, asymptotic
from pgmm.inference.errors.options import Ddf, Options
from pgmm.inference.errors.sandwich import sandwich
from pgmm.inference.errors.satterthwaite import satterthwaite
from pgmm.inference.marginal import highest_value
from pgmm.inference.maximum.field_error import FieldError, field_error
from pgmm.inference.maximum.solution import Solution, against_exact, solve
from pgmm.inference.restricted.coefficients import absorbed
from pgmm.inference.restricted.maximum import restricted, restricted_only
from pgmm.integrators.base import Integral, Method
from pgmm.integrators.choice import has_exact
from pgmm.integrators.gaussian.equations.integral import has_equations
from pgmm.integrators.gaussian.kenward_roger import has_linear_terms
from pgmm.integrators.gaussian.linear_model import is_linear_gaussian
from pgmm.models import formula_of
from pgmm.results.estimate import Estimate
from pgmm.structure.bounded_coefficients import is_within_bounds, without_bounds
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure
from pgmm.structure.terms.dense_products import chain

_MANY_ROWS = 20_000  # from which the restricted maximum is the best start for the unrestricted one
_NO_ERRORS = (
    "There is no standard error for {}: the fixed terms leave no clusters from which to estimate "
    "the variance between clusters. That takes more clusters than cluster-level coefficients."
)
_NO_RESTRICTED = (
    "ddf='satterthwaite' gives no errors here, because the restricted likelihood has no maximum. "
    "Leave ddf= out: the default test needs none."
)

type Unbound = Callable[[Structure], Structure | None]


def estimate(
    structure: Structure,
    method: Method,
    options: Options,
    *,
    start: np.ndarray | None = None,
    is_checked: bool = True,
    without_bounds: Unbound = without_bounds,
) -> Estimation:
    """A hard fit is a result: see its ``status`` and ``messages``.

    Parameters
    ----------
    is_checked
        Whether an approximation is checked against the exact likelihood, which can be dear.
    without_bounds
        For a structure with other data bound, gives the same with no bounds on its coefficients.
    """
    options.check(structure, method)
    # The expected information of such a model takes a solve for each row, and so has a limit.
    if options in (Options(), Options(reml=True)) and has_equations(structure):
        options = replace(options, ddf="kenward-roger-observed")
    # The tests treat a coefficient as free, whatever bounds its prior sets.
    if options.reml is not False and (unbounded := without_bounds(structure)):
        found = estimate(unbounded, method, options, is_checked=is_checked)
        values = found.solution.estimands.vector.split(found.solution.verdict.values)
        if is_within_bounds(structure, values):
            return found
    found = _estimate(structure, method, options, start, is_checked)
    while priors := found.field_error.finer:
        finer, theta = replace(structure, priors=priors), found.solution.theta
        found = _estimate(finer, method, options, theta, is_checked, is_peak_known=True)
    return found


def _estimate(
    structure: Structure,
    method: Method,
    options: Options,
    start: np.ndarray | None,
    is_checked: bool,
    is_peak_known: bool = False,
) -> Estimation:
    peak = start if is_peak_known else None
    if uses_reml(options, structure) and (only := restricted_only(structure, method, peak)):
        return Estimation(only, None, options)
    solution = solve(structure, method, start)
    if not is_checked:
        return Estimation.of(solution, options)
    checked, exact = against_exact(solution)
    remarks = [x for x in checked.verdict.messages if x not in solution.verdict.messages]
    return Estimation.checked(checked, exact, options, *remarks)


def uses_reml(options: Options, structure: Structure) -> bool:
    """By default for a linear model, and for smooths, which maximum likelihood makes too flat."""
    if options.reml is not None:
        return options.reml
    formula = formula_of(structure.model)
    return structure.derived(is_linear_gaussian) or bool(formula and formula.has_smooths)


@dataclass(frozen=True)
class Estimation:
    """The ``solution`` gives the estimates. It is the `unrestricted` one unless they are REML.

    Attributes
    ----------
    known_value
        The maximum of the unrestricted likelihood, if its error has been measured.
    remarks
        Messages on the likelihood, beside those on the solution.
    """

    solution: Solution
    known_unrestricted: Solution | None
    options: Options
    known_value: Estimate | None = None
    remarks: tuple[str, ...] = ()
    known_errors: dict[tuple[str, bool], Errors] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, unrestricted: Solution, options: Options) -> Estimation:
        structure = unrestricted.structure
        has_one = unrestricted.method.has_likelihood or structure.derived(is_linear_gaussian)
        is_reml = has_one and uses_reml(options, structure) and unrestricted.is_usable
        return cls(restricted(unrestricted) if is_reml else unrestricted, unrestricted, options)

    @classmethod
    def checked(
        cls, unrestricted: Solution, exact: Integral, options: Options, *remarks: str
    ) -> Estimation:
        """With the likelihood's error measured by the ``exact`` integral."""
        verdict, value = unrestricted.verdict, highest_value(unrestricted, exact)
        warnings = value.messages if unrestricted.is_sound or verdict.status == "failed" else ()
        # Where no quadrature applies, a message only says that Laplace's error is uncertain.
        if warnings and unrestricted.is_sound and has_exact(unrestricted.structure):
            failed = replace(verdict, jacobian=np.nan * verdict.jacobian, status="failed")
            unrestricted = replace(unrestricted, verdict=failed)
        found = cls.of(unrestricted, options)
        return replace(found, known_value=value, remarks=(*remarks, *warnings))

    @property
    def reml(self) -> bool:
        return self.solution is not self.known_unrestricted

    @cached_property
    def unrestricted(self) -> Solution:
        """A linear model's estimates do not need it, so it is found when it is first asked for."""
        own = self.solution
        is_near = own.structure.rows > _MANY_ROWS and own.verdict.status == "converged"
        start = own.theta if is_near else None
        return self.known_unrestricted or solve(own.structure, own.method, start)

    @cached_property
    def restricted(self) -> Solution:
        """Any other model's default errors do not need it either."""
        return self.solution if self.reml else restricted(self.solution)

    @cached_property
    def value(self) -> Estimate:
        """The maximum of the unrestricted likelihood."""
        found = self.known_value or highest_value(self.unrestricted)
        return replace(found, error=found.error + self.field_error.size)

    @cached_property
    def field_error(self) -> FieldError:
        return field_error(self.solution)

    @property
    def log_restricted(self) -> float:
        """The restricted maximum. NaN if there is none, or the fit was to do without."""
        has_one = self.solution.method.has_likelihood and self.options.reml is not False
        is_due = self.reml or (self.solution.is_usable and (has_one or self.ddf == "satterthwaite"))
        return self.restricted.optimum.value if is_due and self.restricted.is_usable else np.nan

    @property
    def is_linear(self) -> bool:
        return self.solution.structure.derived(is_linear_gaussian)

    @property
    def ddf(self) -> Ddf:
        return self.options.rule(self.is_linear)

    @property
    def errors(self) -> Errors:
        """Those that were chosen with the fit."""
        return self.errors_by()

    @property
    def messages(self) -> tuple[str, ...]:
        solution, found = self.solution, [*self.solution.verdict.messages, *self.remarks]
        found += self.field_error.messages
        is_lost = np.isnan(self.errors.se) & ~np.isnan(solution.verdict.jacobian).any(axis=1)
        if is_lost.any() and self.ddf == "satterthwaite" and not self.restricted.is_usable:
            found.append(_NO_RESTRICTED)
        elif is_lost.any() and solution.is_usable:
            names = [solution.estimands.name(int(i)) for i in np.flatnonzero(is_lost)[:8]]
            found.append(_NO_ERRORS.format(quote(names)))
        return tuple(dict.fromkeys(found))

    def errors_by(self, ddf: Ddf | None = None, robust: bool | None = None) -> Errors:
        """By another rule. What is left out is as it was chosen with the fit."""
        options, structure = self.options.overridden(ddf, robust), self.solution.structure
        if (key := (options.rule(self.is_linear), options.robust)) not in self.known_errors:
            options.check(structure, self.solution.method)
            self.known_errors[key] = (self._robust if options.robust else self._modelled)(key[0])
        return self.known_errors[key]

    def unrestricted_covariance(self, positions: np.ndarray) -> np.ndarray:
        """Of some of the `Estimands`, by maximum likelihood."""
        jacobian = self.unrestricted.verdict.jacobian[positions]
        return chain(jacobian, self.unrestricted.covariance, jacobian.T)

    def _modelled(self, ddf: Ddf) -> Errors:
        """The errors that hold if the model is right."""
        solution = self.solution
        if ddf == "asymptotic":
            return self._plain[0]
        if not solution.is_usable:
            return self._without_errors
        if ddf == "between-within":
            return self._counted(self._plain[0])
        # Where a variance has no restricted estimate, it has no observed information either.
        if ddf in ("small-sample", "kenward-roger") or absorbed(solution.space.structure):
            return small_sample.small_sample(solution, self.reml)
        if ddf == "satterthwaite":
            is_found = self.restricted.is_usable
            return satterthwaite(self.restricted, solution) if is_found else self._without_errors
        if not has_linear_terms(solution.structure):
            raise StructureError(
                "ddf='kenward-roger-observed' needs a model with a closed form, and this one's "
                "effects are too many or too linked. Leave ddf= out."
            )
        return small_sample.observed(solution)

    def _robust(self, ddf: Ddf) -> Errors:
        solution, (plain, size) = self.solution, self._plain
        if not np.isfinite(solution.optimum.value):
            return self._without_errors
        found = sandwich(solution.integral, plain, None if ddf == "asymptotic" else size)
        return self._counted(found) if ddf == "between-within" else found

    @property
    def coefficient_axes(self) -> np.ndarray:
        """The errors in ``theta`` that the coefficients would have if all else were known."""
        return self._axes.in_theta(self.solution)[: len(self._axes.coefficients)]

    @cached_property
    def _axes(self) -> Axes:
        return small_sample.tested_axes(self.solution, self.reml)

    @property
    def _plain(self) -> tuple[Errors, int]:
        """The inverse information, and the number of its axes that are the coefficients'."""
        return asymptotic(self.solution, self._axes), len(self._axes.coefficients)

    @property
    def _without_errors(self) -> Errors:
        plain = self._plain[0]
        return replace(plain, name="none", jacobian=np.nan * plain.jacobian)

    def _counted(self, errors: Errors) -> Errors:
        found = self.solution.maximum
        counted = with_series_as_clusters(found.integral.structure)
        working = small_sample.working_model(found, self._axes, counted)
        name = "cluster-robust, between-within" if "robust" in errors.name else "between-within"
        return replace(errors, name=name, wald=between_within(working, errors.wald.covariance))
