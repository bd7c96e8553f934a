"""Whether Markov chains have mixed, quickly and fairly for thousands of variables."""

import numpy as np
from arviz_stats.base import array_stats
from scipy import fft, stats

SUSPECTS = 6
ESS_PER_CHAIN = 100


def effective_size(x: np.ndarray) -> np.ndarray:
    """Split-chain effective size of the mean of ``x``, of shape (..., chain, draw).

    This is Geyer's initial monotone sequence, over all leading axes at once; ArviZ loops.
    """
    n = x.shape[-1] // 2
    x = np.concatenate([x[..., :n], x[..., -n:]], axis=-2)
    means = x.mean(axis=-1, keepdims=True)
    length = fft.next_fast_len(2 * n, real=True)
    power = (abs(fft.rfft(x - means, length)) ** 2).mean(axis=-2)
    covariance = fft.irfft(power, length)[..., : n - n % 2] / n
    between = means.var(axis=-2, ddof=1)
    rho = (covariance + between) / (covariance[..., :1] + between + np.finfo(float).tiny)
    pairs = np.minimum.accumulate(rho[..., ::2] + rho[..., 1::2], axis=-1)
    total = n * x.shape[-2]
    return total / np.maximum(2 * pairs.clip(0).sum(axis=-1) - 1, 1 / np.log10(total))


def mixing(draws: dict[str, np.ndarray]) -> tuple[float, float, list[str]]:
    """The largest R-hat and smallest bulk effective size, as ArviZ has them, and any complaints.

    Arrays have the shape (chain, draw, ...). Of a long one only the worst elements by a quick
    screen go to ArviZ.
    """
    chains, length = next(iter(draws.values())).shape[:2]
    if length < 8:
        return np.nan, np.nan, [f"{length} draws a chain are too few to check. Raise draws."]
    flat = {name: x.reshape(chains, length, -1).transpose(2, 0, 1) for name, x in draws.items()}
    suspects = {name: x[_suspects(x)] for name, x in flat.items() if len(x)}
    names = [name for name, x in suspects.items() for _ in x]
    x = np.concatenate(list(suspects.values()))
    halves = x if chains > 1 else x[..., : length // 2 * 2].reshape(len(x), 2, -1)
    with np.errstate(all="ignore"):  # A chain that never moved has no variance.
        r_hat = np.nan_to_num(array_stats.rhat(halves), nan=np.inf, posinf=np.inf)
        ess = np.where(np.ptp(x, axis=(1, 2)) > 0, array_stats.ess(x, method="bulk"), 1)
    enough = ESS_PER_CHAIN * chains
    # In chains that have mixed, (R-hat^2 - 1) * ess is about chi-squared. The usual limit of 1.01
    # is widened to what the largest of this many would reach by chance.
    parts = 2 * halves.shape[1]
    chance = stats.chi2.isf(0.01 / sum(map(len, flat.values())), parts - 1) * parts / (parts - 1)
    worth = np.maximum(np.minimum(ess, effective_size(_spread(x))), enough)
    excess = r_hat - np.maximum(1.01, np.sqrt(1 + chance / worth))
    messages = []
    if excess.max() > 0:
        worst = excess.argmax()
        messages.append(
            f"The chains disagree about '{names[worst]}' (R-hat {r_hat[worst]:.3f}), "
            "so the draws cannot be trusted. Raise tune and draws."
        )
    if ess.min() < enough:
        messages.append(
            f"The effective size of '{names[ess.argmin()]}' is only {ess.min():.0f}, "
            f"where {enough} are needed. Raise draws."
        )
    return float(r_hat.max()), float(ess.min()), messages


def _suspects(x: np.ndarray) -> np.ndarray:
    """Indices of the (element, chain, draw) array's worst elements in location or spread."""
    if len(x) <= 4 * SUSPECTS:
        return np.arange(len(x))
    scores = []
    for chunk in np.array_split(x, 1 + len(x) // 100):
        chunk = np.ascontiguousarray(chunk)
        both = np.array([chunk, _spread(chunk)])
        halves = both[..., : x.shape[2] // 2 * 2].reshape(2, len(chunk), 2 * x.shape[1], -1)
        between = halves.mean(axis=-1).var(axis=-1) / (both.var(axis=(2, 3)) + 1e-300)
        scores.append([effective_size(chunk), *-between])
    return np.unique(np.concatenate(scores, axis=1).argsort(axis=1)[:, :SUSPECTS])


def _spread(x: np.ndarray) -> np.ndarray:
    return abs(x - x.mean(axis=(-2, -1), keepdims=True))
