"""Look for further modes, where a cluster's density is not known to be log-concave."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import logsumexp

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.kernel.rows.kernel import LOOSE, Kernel

NEGLIGIBLE = 23.0  # a mode this far below the highest, in log mass, is ignored
_STARTS = (-30.0, -3.0, -1.0, 1.0, 3.0, 30.0)  # along each axis, in the effects' own sds


def find_other_modes(
    kernel: Kernel,
    inputs: np.ndarray,
    frames: np.ndarray,
    rules: Sequence[np.ndarray],
    **options: Any,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Search again from many starts.

    Returns the frames of the heaviest modes; for each pack, the lowest level whose rule takes in
    the other modes too; and for each cluster, the log mass of those that no rule takes in.
    """
    packs, d = kernel.packs, kernel.form.dimension
    offsets = np.multiply.outer(_STARTS, np.eye(d)).reshape(-1, 1, d)
    _, scales = kernel.unpack(frames)
    unit = np.maximum(1, np.nan_to_num(np.linalg.norm(scales, axis=-1)))
    starts = kernel.frames(offsets * unit)
    found = np.concatenate([frames, kernel.adapt(inputs, starts, LOOSE, **options)])
    (masses,) = kernel.integrate(inputs, found, kernel.hermite(1), **options)
    masses[0] += 1e-3  # the present mode stays, unless another is clearly heavier
    best, each = masses.argmax(axis=0), np.arange(packs.count)
    centres, scales = kernel.unpack(np.nan_to_num(found))
    frames = np.take_along_axis(found, best[packs.cluster][None, :, None, :], axis=0)

    lowest, missed = np.zeros(len(packs.cluster), int), np.zeros(packs.count)
    with np.errstate(invalid="ignore"):
        weights = masses - masses[best, each]
    inverse = np.linalg.pinv(scales[best, each])
    places = np.einsum("cij,bcj->bci", inverse, centres - centres[best, each])
    apart = (weights > -NEGLIGIBLE) & (np.linalg.norm(places, axis=-1) > 0.1)
    for start, cluster in zip(*np.nonzero(apart), strict=True):
        pack, width = packs.pack_of[cluster], inverse[cluster] @ scales[start, cluster]
        while not _takes_in(rules[lowest[pack]], places[start, cluster], width):
            if lowest[pack] == len(rules) - 1:
                missed[cluster] = max(missed[cluster], np.logaddexp(0, weights[start, cluster]))
                break
            lowest[pack] += 1
    return frames, lowest, missed


def _takes_in(rule: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> bool:
    """Whether a rule integrates the normal density with this centre and scale to about one."""
    d = len(centre)
    z = np.linalg.solve(scale, (rule[:, :d] - centre).T)
    log_density = -0.5 * (z**2).sum(axis=0) - d * HALF_LOG_2PI - np.linalg.slogdet(scale)[1]
    return bool(abs(logsumexp(rule[:, d] + log_density)) < 1e-3)
