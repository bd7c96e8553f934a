"""The scales on which a formula's means can be given, and what each makes of a ratio."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from pgmm.inference.fitted.link import INVERSES, Link, find_link
from pgmm.inference.fitted.new_data import Data
from pgmm.inference.fitted.ratios import log_slope, ratio_of_means, ratio_on_link, where
from pgmm.models import Formula, formula_of
from pgmm.models.families.family import LINKS
from pgmm.structure.responses.predictors import values_behind
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure


@dataclass(frozen=True)
class Response:
    """A formula's response, as marginal means see it."""

    structure: Structure
    formula: Formula
    graphs: Link

    @classmethod
    def of(cls, structure: Structure) -> Response:
        if (formula := formula_of(structure.model)) is None:
            raise ValueError(
                "Marginal means need the terms of a formula. For a model written by hand, use "
                "predict() on the rows that you want, and derived() for other functions."
            )
        return cls(structure, formula, find_link(structure))

    @property
    def has_levels(self) -> bool:
        return self.formula.family in ("ordinal", "categorical")

    @property
    def is_linear(self) -> bool:
        return self.graphs.predictor is self.graphs.mean

    @property
    def is_shifted(self) -> bool:
        """Whether the log of the mean is the linear predictor plus a constant."""
        is_plain = self.formula.zero is None and "dispersion" not in self.parts("response")
        return self.formula.family in ("lognormal", "weibull") and is_plain

    @property
    def has_one_link(self) -> bool:
        """Whether the mean is the inverse link of the linear predictor, or a multiple of that."""
        own = responses(self.structure)[self.graphs.name]
        return self.is_shifted or (own.mean is own.location and not self.has_levels)

    def parts(self, scale: str) -> list[str]:
        """The predictors that move the means."""
        structure, behind = self.structure, set(values_behind(self.graphs.mean))
        is_moved = any(
            structure.graphs.value(rv) in behind and "_dispersion" in str(rv.name)
            for rv in structure.roles.parameters
        )
        return ["mean"] if scale == "predictor" else ["mean", "zero", *["dispersion"] * is_moved]

    def is_predictor(self, scale: str, cluster: str, over: str) -> bool:
        """Whether these means are averages of the linear predictor, whatever the response is."""
        if scale == "predictor" and cluster == "population" and not self.is_linear:
            raise ValueError(
                "The linear predictor is that of one cluster, and says nothing of the population's "
                "mean. Use scale='link' for that, or cluster='zero'."
            )
        is_latent = self.formula.family == "ordinal" and cluster == "zero" and over != "data"
        return scale == "predictor" or (scale == "link" and is_latent)

    @property
    def link_scale(self) -> str | None:
        """The other name of the link's scale, if it has one."""
        if self.formula.transform or self.has_levels or self.is_shifted:
            return None
        return "response" if self.is_linear else self.formula.link

    def data(self, count: int) -> Data:
        """The model's data for so many rows, where only their number matters."""
        arrays, model = (
            self.formula.encode(self.formula.first_row.take([0] * count)),
            self.structure.model,
        )
        return self.structure.data | {model[name]: values for name, values in arrays.items()}

    def levels(self, scale: str) -> pd.Index | None:
        """The labels of the means that each cell has."""
        levels, is_ordinal = self.formula.levels, self.formula.family == "ordinal"
        if levels is None or not self.has_levels or (is_ordinal and scale == "predictor"):
            return None
        if is_ordinal and scale == "link":
            return levels[:-1].rename("above")
        return (levels[1:] if scale in ("link", "predictor") else levels).rename("level")

    @np.errstate(all="ignore")
    def free(self, mean: np.ndarray) -> np.ndarray:
        """The mean on a scale without bounds."""
        return logit(mean) if self.has_levels else LINKS[self.formula.link].forward(mean)

    @np.errstate(all="ignore")
    def back(self, free: np.ndarray) -> np.ndarray:
        """From there to the original response."""
        return self._undone(expit(free) if self.has_levels else INVERSES[self.formula.link](free))

    def _undone(self, mean: np.ndarray) -> np.ndarray:
        return self.formula.transform.undo(mean) if self.formula.transform else mean

    @np.errstate(all="ignore")
    def link(self, mean: np.ndarray, free: np.ndarray, thetas: np.ndarray) -> np.ndarray:
        """The value of the linear predictor that would give this mean."""
        if self.formula.family == "categorical":
            return np.log(mean[..., 1:] / mean[..., :1])
        if self.formula.family == "ordinal":
            return -LINKS[self.formula.link].forward(mean.cumsum(axis=-1)[..., :-1])
        if not self.is_shifted:
            return free
        data, zero = self.data(1), np.zeros(1)
        shifts = [np.log(self.graphs.inverse(self.structure, data, x, zero)) for x in thetas]
        return free - np.reshape(shifts, (-1, 1, 1))

    @np.errstate(all="ignore")
    def on_scale(self, scale: str, mean: np.ndarray) -> np.ndarray:
        """The original response's mean, or its log or its logit."""
        mean = self._undone(mean)
        if scale == "response":
            return mean
        is_share = self.graphs.is_probability or self.formula.link == "identity"
        if (mean[0] < 0).any() or (scale == "logit" and (not is_share or (mean[0] > 1).any())):
            needs = "positive means" if scale == "log" else "means that are proportions"
            raise ValueError(
                f"scale={scale!r} needs {needs}, and those of {self.name!r} are not. Use "
                "scale='response' for their differences."
            )
        return np.log(mean) if scale == "log" else logit(mean)

    @property
    def name(self) -> str:
        """The original response."""
        transform = self.formula.transform
        return transform.original if transform else self.graphs.name

    def ratio(self, scale: str) -> tuple[str, float]:
        """The name of the ratio that a difference stands for, and its log for a difference of 1."""
        if scale == "log":
            return ratio_of_means(self.formula), 1.0
        if scale == "logit":
            return "odds ratio", 1.0
        if scale != "response" and (found := ratio_on_link(self.formula)):
            is_of_means = scale == "link" and self.formula.link == "log" and not self.has_one_link
            return (ratio_of_means(self.formula), 1.0) if is_of_means else found
        place = "the response scale" if scale == "response" else where(self.formula)
        odds = ", or scale='logit' for odds ratios" if self.graphs.is_probability else ""
        raise ValueError(
            f"A difference on {place} is not the "
            f"log of any ratio. Use scale='log' for ratios of the means{odds}."
        )

    def quantity(self, scale: str) -> str:
        """What a mean on this scale is, in words."""
        formula, written, name = self.formula, self.graphs.name, self.name
        if scale == "predictor" or (scale == "link" and self.is_shifted):
            kind = "latent mean" if formula.family == "ordinal" else "linear predictor"
            return f"{kind} of {written}"
        if scale == "link" and formula.family == "categorical":
            return f"log odds of each level of {name} against the first"
        if scale == "link" and formula.family == "ordinal":
            return f"chance of exceeding each level of {name}, on the {formula.link} scale"
        mean = f"mean of {written}"
        if self.graphs.is_probability and formula.family not in ("beta", "ordered_beta"):
            mean = f"probability of {'each level of ' * self.has_levels}{written}"
        if scale == "link":
            return mean if self.is_linear else f"{formula.link} of the {mean}"
        if formula.transform:
            back = f"{mean}, transformed back to {name}"
            mean = f"geometric mean of {name}" if log_slope(formula) else back
        return mean if scale == "response" else f"{scale} of the {mean}"
