"""The choice of the estimator and of the errors, which is made once for a fit."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, get_args

from pgmm.arguments import check_choice
from pgmm.inference.errors.sandwich import NO_CLUSTERS
from pgmm.inference.restricted.maximum import check_restrictable
from pgmm.integrators.base import Method
from pgmm.integrators.gaussian.normal_form import is_linear_gaussian
from pgmm.structure.errors import StructureError
from pgmm.structure.structure import Structure

Ddf = Literal[
    "small-sample",
    "kenward-roger",
    "kenward-roger-observed",
    "satterthwaite",
    "between-within",
    "asymptotic",
]
_FOR_LINEAR_MODELS = ("kenward-roger", "kenward-roger-observed")


@dataclass(frozen=True)
class Options:
    """The arguments of `pgmm.fit`, as they were given."""

    reml: bool | None = None
    ddf: Ddf | None = None
    robust: bool = False

    def __post_init__(self) -> None:
        check_choice("reml", self.reml, (None, True, False))
        check_choice("ddf", self.ddf, (None, *get_args(Ddf)))
        check_choice("robust", self.robust, (True, False))
        object.__setattr__(self, "reml", None if self.reml is None else bool(self.reml))
        object.__setattr__(self, "robust", bool(self.robust))
        if self.robust and self.ddf in _FOR_LINEAR_MODELS:
            raise ValueError(
                f"Robust errors have degrees of freedom of their own, so ddf={self.ddf!r} does not "
                "apply to them. Leave ddf= out, or pass robust=False."
            )

    def overridden(self, ddf: Ddf | None, robust: bool | None) -> Options:
        """With what one table asks for."""
        if ddf is None and not (robust and self.ddf in _FOR_LINEAR_MODELS):
            ddf = self.ddf
        return replace(self, ddf=ddf, robust=self.robust if robust is None else robust)

    def rule(self, is_linear: bool) -> Ddf:
        """The ``ddf`` in force. A linear model's small-sample test is Kenward and Roger's own."""
        ddf = self.ddf or ("asymptotic" if self.reml is False else "small-sample")
        if self.robust:
            return "small-sample" if ddf == "satterthwaite" else ddf
        is_own = is_linear and self.reml is not False and ddf == "small-sample"
        return "kenward-roger" if is_own else ddf

    def check(self, structure: Structure, method: Method) -> None:
        """Refuse what does not apply, before any work is done."""
        is_linear = structure.derived(is_linear_gaussian)
        if self.robust and not (method.has_likelihood and structure.clusters.count > 1):
            raise StructureError(NO_CLUSTERS)
        if self.reml or self.rule(is_linear) == "satterthwaite":
            check_restrictable(method, structure)
        if self.ddf in _FOR_LINEAR_MODELS and not is_linear:
            raise ValueError(
                f"ddf={self.ddf!r} is for linear Gaussian models. Leave it out: the default is the "
                "same adjustment, of this model's working linear model."
            )
        if self.ddf in _FOR_LINEAR_MODELS and self.reml is False:
            raise ValueError("Kenward and Roger's adjustment needs a restricted fit: reml=True.")
