"""With ``dispersion="~ 0"``, some random term must give each row an effect of its own."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from .design import Design, Encoder, Linear


def check_without_residual(design: Design, encoder: Encoder, link: str, index: pd.Index) -> None:
    if (encoder.family_name, link) != ("gaussian", "identity") or encoder.weights_are:
        raise ValueError(
            "dispersion='~ 0' is for the gaussian family with its identity link and no weights."
        )
    has_own, nearest, detail = np.zeros(len(index), bool), 1, ""
    for group, effects, levels, slopes in _terms(design.predictors["mean"], len(index)):
        rows = np.flatnonzero(slopes.any(axis=1))  # under by=, those of one level
        if (repeat := _first_dependent_row(levels[rows], slopes[rows])) is None:
            has_own[rows] = True
        elif effects > nearest:
            nearest, cause = effects, "has that time twice, or too few effects"
            cause = f"its {group!r} {cause}" if group else "another row is at its place or time"
            detail = f" Row {index[rows[repeat]]} has none: {cause}."
    if not has_own.all():
        raise ValueError(
            "dispersion='~ 0' leaves no residual, so a random term must give each row an effect of "
            f"its own, as us(0 + time | subject) does with a factor time.{detail}"
        )


def _terms(linear: Linear, rows: int) -> Iterator[tuple[str | None, int, np.ndarray, np.ndarray]]:
    """Each term's group, the effects of a cluster, and each row's level and covariates."""
    ones = np.ones((rows, 1))
    for block in linear.blocks:
        slopes = ones if block.matrix is None else block.matrix
        slopes = slopes if block.is_own is None else slopes * block.is_own[:, None]
        yield block.group, len(block.effects), block.index, slopes
    for learnt, design in linear.terms:
        if design.index is not None and len(learnt.term.levels):
            slopes = ones if design.matrix is None else design.matrix.reshape(rows, -1)
            yield learnt.term.group, len(learnt.term.levels), design.index, slopes


def _first_dependent_row(clusters: np.ndarray, slopes: np.ndarray) -> int | None:
    """The last row of a cluster whose rows of ``slopes`` are not linearly independent."""
    order, sizes = np.argsort(clusters, kind="stable"), np.bincount(clusters)
    starts = sizes.cumsum() - sizes
    for size in np.unique(sizes[sizes > 1]):
        rows = order[starts[sizes == size, None] + np.arange(size)]  # (cluster, row)
        if size > slopes.shape[1]:
            return int(rows[0, -1])
        if (short := np.linalg.matrix_rank(slopes[rows]) < size).any():
            return int(rows[short.argmax(), -1])
    return None
