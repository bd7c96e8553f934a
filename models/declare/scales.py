"""The data's locations and scales, which the default priors and the start of a search follow."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from pgmm.structure.sparsity import least_squares
from pgmm.structure.terms.whitening import ordered_root

from ..families.family import BINARY, LINKS, Family, Parameter
from ..formula.covariances import COVARIANCES
from ..formula.random_terms import Block
from .design import Design
from .moments import moments

# A model without a residual keeps one this small beside the data's own, since a normal density
# needs a positive sd. It adds one part in 1e10 to each variance.
NEGLIGIBLE = 1e-5


@dataclass(frozen=True)
class Scale:
    """The typical value of a linear predictor without its offset, and a typical change in it."""

    location: Any  # for a categorical response, one for each level but the first
    unit: float


@dataclass(frozen=True)
class Typical:
    """Rough values for a model's predictors and parameters."""

    design: Design
    family: Family
    link: str
    frequencies: np.ndarray | None

    def offset(self, part: str) -> float:
        offset = self.design.predictors[part].offset
        return 0.0 if offset is None else float(np.average(offset, weights=self.frequencies))

    @cached_property
    def mean_and_sd(self) -> tuple[float, float]:
        """Of the response: less its offset if the link is the identity, and past any hurdle."""
        y, weights, offset = self.design.response.y, self.frequencies, None
        if (
            self.link == "identity"
            and (offset := self.design.predictors["mean"].offset) is not None
        ):
            y = y - offset
        if self.family.zeros == "hurdle" and "zero" in self.design.predictors and y.any():
            y, weights = y[y != 0], None if weights is None else weights[y != 0]
        if not self.family.is_continuous:
            return float(np.average(y, weights=weights)), 1.0
        centre, root = moments(y[:, None], weights)
        return centre[0], abs(root[0, 0]) or abs(centre[0]) or 1.0

    def parameter(self, parameter: Parameter) -> float:
        return float(parameter.typical(*self.mean_and_sd))

    def predictor(self, part: str) -> Scale:
        if part == "mean":
            return self._of_mean
        if part == "dispersion":
            return Scale(np.log(self.parameter(self.family.parameters[0])) - self.offset(part), 1.0)
        zeros = np.average(self.design.response.y == 0, weights=self.frequencies)
        share = zeros if self.family.zeros == "hurdle" else zeros / 2  # the family has some too
        logit = LINKS["logit"]
        return Scale(logit.forward(np.clip(share, 0.01, 0.99)) - self.offset(part), logit.latent_sd)

    @cached_property
    def _of_mean(self) -> Scale:
        response, link, weights = self.design.response, LINKS[self.link], self.frequencies
        if self.family.has_predictor_for_each_level:
            counts = np.bincount(response.y, weights) + 0.5
            return Scale(np.log(counts[1:] / counts[0]) - self.offset("mean"), link.latent_sd)
        mean, sd = self.mean_and_sd
        if self.link == "identity":
            return Scale(mean, sd)
        total = len(response.y) if weights is None else weights.sum()
        if self.link in BINARY:
            trials = response.trials
            size = 1.0 if trials is None else np.average(trials, weights=weights) or 1.0
            edge = 0.5 / (total * size + 1)
            mean = np.clip(mean / size, edge, 1 - edge)
        elif mean <= 0:
            mean = 0.5 * sd / total
        unit = min(sd / mean, 1) / mean if self.link == "inverse" else link.latent_sd
        return Scale(link.forward(mean) - self.offset("mean"), unit)

    def negligible_sd(self) -> float:
        """Measured by the residuals of least squares, so that large fixed effects do not count."""
        linear = self.design.predictors["mean"]
        y = self.design.response.y - (0 if linear.offset is None else linear.offset)
        rest = y - linear.matrix @ least_squares(linear.matrix, y)
        return NEGLIGIBLE * (float(rest.std()) or 1.0)


def orthogonalise(mean: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R of X = QR with Q'Q = rows * I, and the coefficients that best give a constant 1.

    An aliased column gets its own size on the diagonal, so that R stays invertible.
    """
    sd, size = np.linalg.norm(spread, axis=0), len(mean)
    # These have the cross-products of X, and then of a constant, over the number of rows.
    columns = np.column_stack([np.vstack([mean, spread]), np.eye(len(spread) + 1, 1)])
    whole = ordered_root(columns, np.append(1e-10 * sd + 1e-13 * np.abs(mean), np.inf))
    root, constant = whole[:size, :size].copy(), whole[:size, size]
    is_aliased = root.diagonal() == 0
    own_sizes = np.where(sd, sd, np.where(mean, np.abs(mean), 1))
    root[is_aliased, is_aliased] = own_sizes[is_aliased]
    return root, solve_triangular(root, constant)


def effect_scales(block: Block, weights: np.ndarray | None) -> np.ndarray:
    """The size of each effect that moves the linear predictor by about 1."""
    if block.matrix is None:
        return np.ones(1)
    has_pattern = COVARIANCES[block.covariance].correlations not in ("none", "free")
    if has_pattern and set(np.unique(block.matrix)) <= {0, 1}:
        return np.ones(len(block.effects))  # each is that of one occasion
    mean, spread = moments(block.matrix, weights)
    if block.covariance == "us":
        return np.linalg.norm(np.linalg.inv(orthogonalise(mean, spread)[0]), axis=1)
    size = np.hypot(mean, np.linalg.norm(spread, axis=0))
    return 1 / np.where(size == 0, 1, size)
