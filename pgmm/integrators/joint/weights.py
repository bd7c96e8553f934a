"""Whether importance weights can be trusted."""

import numpy as np
from arviz_stats.base import array_stats

MAX_K = 0.7  # the Pareto k beyond which they cannot (Vehtari et al., 2024)


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of the largest weights' tail. Weights that are all but equal have none."""
    logs = np.maximum(log_weights - log_weights.max(), -700)
    if np.ptp(logs) < 0.1 or np.ptp(np.sort(logs)[-len(logs) // 50 :]) < 1e-9:
        return 0.0
    with np.errstate(all="ignore"):
        shape = array_stats.psislw(-logs)[1]  # psislw negates its input
    return float(np.nan_to_num(shape, nan=np.inf, posinf=np.inf))
