"""How much each cluster decides of the coefficients."""

from __future__ import annotations

import numpy as np
import pandas as pd

from pgmm.inference.errors.errors import Axes
from pgmm.inference.errors.sandwich import leverages
from pgmm.inference.errors.small_sample import tested_coefficients
from pgmm.inference.estimation import Estimation
from pgmm.results.facts import Estimates
from pgmm.results.names import split
from pgmm.results.table import Table, captioned
from pgmm.structure.errors import StructureError

MAX_CELLS = 100_000_000  # clusters times the square of the number of coefficients
_WHOLE = 1 - 1e-4  # a leverage at which a cluster alone determines a contrast


def influence(estimation: Estimation, estimates: Estimates) -> Table:
    """By one Newton step from the estimates, with the variances held.

    A cluster has the score ``s`` and the share ``P`` of the information. In units in which the
    information is the identity, the estimates move by ``(1 - P)^-1 s`` when it is left out.
    """
    solution, structure = estimation.solution, estimation.solution.structure
    if structure.clusters.count < 2 or not solution.method.has_likelihood:
        raise StructureError(
            "influence() needs a likelihood and several independent clusters. Crossed effects, "
            "smooths, a model without effects, PQL and MQL have none. Fit again without the "
            "cluster in question, and set the fits side by side with pgmm.table()."
        )
    split_axes = Axes.of(solution, tested_coefficients(solution), estimation.reml)
    axes = split_axes.in_theta(solution)[: len(split_axes.coefficients)]
    if structure.cluster_count * len(axes) ** 2 > MAX_CELLS:
        raise ValueError(
            f"The influence of {structure.cluster_count:,} clusters on {len(axes):,} coefficients "
            "is too much to hold. Make a factor with many levels a group."
        )
    shares = leverages(solution.integral, solution.theta, axes)
    scores = solution.integral.scores(solution.theta) @ axes.T
    scores -= shares @ scores.sum(axis=0)  # which is not quite zero at restricted estimates
    values, vectors = np.linalg.eigh(shares)
    is_alone = values > _WHOLE
    moves = np.matvec(
        vectors, np.vecmat(scores, vectors) * ~is_alone / (1 - values.clip(max=_WHOLE))
    )

    fixed = estimates.table[estimates.is_fixed]
    loadings = solution.verdict.jacobian[fixed["position"].to_numpy(int)] @ axes.T
    with np.errstate(invalid="ignore"):
        units = loadings.T / np.linalg.norm(loadings, axis=1)  # (axis, coefficient)
    along = (vectors.mT @ units) ** 2  # (cluster, its own axis, coefficient)
    is_lost = np.vecmat(1.0 * is_alone, along) > 1 - _WHOLE
    names = [split(name)[1] if name.startswith("beta[") else name for name in fixed.index]
    columns = {
        "cooks_distance": (moves**2).sum(axis=1) / max(len(axes), 1),
        "leverage": values.sum(axis=1),
    }
    for title, each in (
        ("leverage", np.vecmat(values, along)),
        ("dfbetas", np.where(is_lost, np.nan, moves @ units)),
    ):
        columns |= {f"{title}[{name}]": x for name, x in zip(names, each.T, strict=True)}
    dim, labels = structure.cluster_labels
    caption = (
        f"The influence of each level of {dim} on the coefficients. A leverage is its share of the "
        "information on one. dfbetas is how far it moves that estimate, in standard errors."
    )
    return captioned(
        pd.DataFrame(columns, pd.Index(labels, name=dim, tupleize_cols=False)), caption
    )
