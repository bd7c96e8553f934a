"""A proposal for the parameters that learns skewness, heavy tails and funnels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy import optimize, special
from scipy.linalg import solve_triangular

_FREEDOM = 4  # of the Student t that guards all directions at once
_LEADERS = 8  # the most, and so few parameters all lead
_REACH = 6.0  # standard deviations beyond which a coordinate stops bending the later ones
_RIDGE = 0.5  # the precision of each coefficient's prior, in effective draws
_STEPS = 40
# The noise is wider than the fit asks. With a guard g, that costs about 2 * _SLACK * g**2 in
# efficiency, and keeps the largest weights near the centre.
_SLACK = 0.8
_SPARE_SHARE = 0.1  # of the draws, which the parts of a mixture get in equal numbers
_FEWEST_TO_FIT = 20  # effective draws
_NEAREST = 8  # images of a proposal that count in its density


class Source(Protocol):
    """A density of ``theta`` that can be drawn from and fitted, as `Proposal` is."""

    def draw(self, size: int, guard: float, rng: np.random.Generator) -> np.ndarray: ...
    def log_density(self, thetas: np.ndarray, guard: float) -> np.ndarray: ...
    def fit(self, thetas: np.ndarray, weights: np.ndarray, log_source: np.ndarray) -> Source: ...


@dataclass(frozen=True)
class Proposal:
    """A triangular map of nearly Gaussian noise.

    ``theta[order] = mean + root @ z``. Each coordinate of ``z`` is its noise, raised to one power
    on the left and another on the right, with a location and a log scale that depend on the
    coordinates before it. The first ``leaders``, such as log sds, have a nonlinear say.

    Attributes
    ----------
    coefficients
        (feature, coordinate): the locations', the log scales', then the two log powers.
    """

    order: np.ndarray
    mean: np.ndarray
    root: np.ndarray
    leaders: int
    coefficients: np.ndarray

    @classmethod
    def gaussian(cls, mean: np.ndarray, root: np.ndarray, leading: np.ndarray) -> Proposal:
        """The map of a Gaussian with the covariance ``root @ root.T``."""
        order = np.argsort(~leading, kind="stable")
        leaders = len(mean) if len(mean) <= _LEADERS else min(int(leading.sum()), _LEADERS)
        upper = np.linalg.qr(root[order].T, mode="r")
        coefficients = np.zeros((len(mean) + 3 * leaders + 4, len(mean)))
        return cls(order, mean[order], upper.T * np.sign(upper.diagonal()), leaders, coefficients)

    def draw(self, size: int, guard: float, rng: np.random.Generator) -> np.ndarray:
        """(size, parameter). The share ``guard`` of the noise has heavy tails.

        Half of that is Student's t, and half is Cauchy in one coordinate.
        """
        noise, chance = rng.standard_normal((size, len(self.mean))), rng.random(size)
        every, one = chance < guard / 2, np.flatnonzero(chance > 1 - guard / 2)
        noise[every] /= np.sqrt(rng.chisquare(_FREEDOM, (every.sum(), 1)) / _FREEDOM)
        noise[one, rng.integers(len(self.mean), size=len(one))] = rng.standard_cauchy(len(one))
        noise *= self._width(guard)
        locations, scales, powers = self._split(self.coefficients)
        power = np.exp(np.where(noise < 0, *powers))
        shaped = np.sign(noise) * np.expm1(power * np.log1p(abs(noise))) / power
        z, k = np.zeros_like(noise), self.leaders
        for j in range(k + 1):  # the leaders one by one, then all the others, which are linear
            at = slice(j, j + 1 if j < k else None)
            of_location, of_scale = self._features(z)
            free = of_location @ locations[:, at] + np.exp(of_scale @ scales[:, at]) * shaped[:, at]
            links = np.eye(free.shape[1]) - locations[: len(self.mean)][at, at]
            z[:, at] = free @ np.linalg.inv(links)
        return (self.mean + z @ self.root.T)[:, np.argsort(self.order)]

    def log_density(self, thetas: np.ndarray, guard: float) -> np.ndarray:
        z, d = self._whiten(thetas), len(self.mean)
        noise, volume, *_ = self._invert(self.coefficients, z, *self._features(z))
        noise, volume = noise / self._width(guard), volume + d * np.log(self._width(guard))
        square, half = (noise**2).sum(axis=1), _FREEDOM / 2
        student = special.gammaln(half + d / 2) - special.gammaln(half) - d / 2 * np.log(half)
        student = student - (half + d / 2) * np.log1p(square / _FREEDOM)
        rest = np.maximum(square[:, None] - noise**2, 0)
        cauchy = special.logsumexp(-rest / 2 - np.log1p(noise**2), axis=1)
        heavy = np.logaddexp(student, cauchy + np.log(np.sqrt(2 / np.pi) / d))
        mixed = np.logaddexp(np.log1p(-guard) - square / 2, np.log(guard / 2) + heavy)
        return mixed - d / 2 * np.log(2 * np.pi) - volume - np.log(self.root.diagonal()).sum()

    def fit(self, thetas: np.ndarray, weights: np.ndarray, log_source: np.ndarray) -> Proposal:
        """The map closest to a weighted sample that came from the density ``log_source``.

        It minimises the Kullback-Leibler divergence between the ``weights`` and those that the
        map would have as a target. Unlike moments, that has no noise where the map can be exact.
        """
        z = self._whiten(thetas)
        of_location, of_scale = self._features(z)
        free, ridge = self._free(), _RIDGE * (weights @ weights)
        sizes = np.r_[weights @ of_location**2, weights @ of_scale**2, 1, 1]
        unit = np.broadcast_to(np.maximum(sizes, 1)[:, None] ** -0.5, free.shape)[free]

        def fill(x: np.ndarray) -> np.ndarray:
            coefficients = np.zeros(free.shape)
            coefficients[free] = x * unit
            return coefficients

        def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
            noise, volume, r, scale, power, logs = self._invert(fill(x), z, of_location, of_scale)
            log_ratios = -(noise**2).sum(axis=1) / 2 - volume - log_source
            top = log_ratios.max()
            own = np.exp(log_ratios - top)
            value = top + np.log(own.sum()) - weights @ log_ratios + ridge * (x @ x) / 2
            pull = (own / own.sum() - weights)[:, None]
            by_logs = pull * (1 - power - abs(noise) * (1 + abs(noise)))
            by_size = by_logs / (1 + power * abs(r))
            by_power = by_size * abs(r) - (by_logs + pull * power) * logs
            gradient = [
                -of_location.T @ (by_size * np.sign(r) / scale),
                -of_scale.T @ (by_size * abs(r) + pull),
                (by_power * (r < 0)).sum(axis=0),
                (by_power * (r >= 0)).sum(axis=0),
            ]
            return value, np.vstack(gradient)[free] * unit + ridge * x

        # A power below 1/2 would all but cut a tail off, on the word of a few draws.
        lowest = np.full(free.shape, -np.inf)
        lowest[-2:] = -np.log(2)
        with np.errstate(all="ignore"):
            found = optimize.minimize(
                loss,
                self.coefficients[free] / unit,
                jac=True,
                method="L-BFGS-B",
                bounds=optimize.Bounds(lowest[free]),
                options={"maxfun": _STEPS, "ftol": 1e-6, "gtol": 2e-3},
            )
        return replace(self, coefficients=fill(found.x)) if np.isfinite(found.fun) else self

    def _width(self, guard: float) -> float:
        return 1 + min(guard, 0.2) * (_SLACK / len(self.mean)) ** 0.5

    def _whiten(self, thetas: np.ndarray) -> np.ndarray:
        offsets = (thetas[:, self.order] - self.mean).T
        return solve_triangular(self.root, offsets, lower=True, check_finite=False).T

    def _features(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        near = _REACH * np.tanh(z[:, : self.leaders] / _REACH)
        ones, bend = np.ones((len(z), 1)), np.sqrt(1 + near**2) - 1
        return np.hstack([z, ones, bend]), np.hstack([ones, near, bend])

    def _free(self) -> np.ndarray:
        """The coefficients that keep the map triangular."""
        d, leaders = len(self.mean), np.arange(self.leaders)
        source = np.r_[np.arange(d), -1, leaders, -1, leaders, leaders, -1, -1]
        return source[:, None] < np.arange(d)

    def _split(self, coefficients: np.ndarray) -> list[np.ndarray]:
        return np.split(coefficients, [len(self.mean) + 1 + self.leaders, -2])

    def _invert(
        self, coefficients: np.ndarray, z: np.ndarray, of_location: np.ndarray, of_scale: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The noise behind ``z``, the map's log Jacobian there, and the steps between them."""
        locations, scales, powers = self._split(coefficients)
        log_scale = of_scale @ scales
        scale = np.exp(log_scale)
        shaped = (z - of_location @ locations) / scale
        power = np.where(shaped < 0, *np.exp(powers))
        logs = np.log1p(power * abs(shaped)) / power
        volume = (log_scale + (power - 1) * logs).sum(axis=1)
        return np.sign(shaped) * np.expm1(logs), volume, shaped, scale, power, logs


@dataclass(frozen=True)
class Mixture:
    """Proposals for separate regions, which get these ``shares`` of the draws."""

    parts: tuple[Source, ...]
    shares: np.ndarray

    def draw(self, size: int, guard: float, rng: np.random.Generator) -> np.ndarray:
        pairs = zip(self.parts, rng.multinomial(size, self.shares), strict=True)
        return rng.permutation(np.vstack([part.draw(n, guard, rng) for part, n in pairs if n]))

    def _log_parts(self, thetas: np.ndarray, guard: float) -> np.ndarray:
        densities = np.array([part.log_density(thetas, guard) for part in self.parts])
        return densities + np.log(self.shares)[:, None]

    def log_density(self, thetas: np.ndarray, guard: float) -> np.ndarray:
        return np.logaddexp.reduce(self._log_parts(thetas, guard))

    def fit(self, thetas: np.ndarray, weights: np.ndarray, log_source: np.ndarray) -> Mixture:
        """A step of the EM algorithm: each part is fitted to the draws that it explains."""
        each = weights * np.nan_to_num(special.softmax(self._log_parts(thetas, 0.1), axis=0))
        parts = tuple(
            part.fit(thetas, own / own.sum(), log_source)
            if own.sum() ** 2 > _FEWEST_TO_FIT * (own @ own) + 1e-12
            else part
            for part, own in zip(self.parts, each, strict=True)
        )
        return Mixture(parts, with_floor(each.sum(axis=1)))


class Patched(Mixture):
    """A proposal, and a small part that stays where the first was too thin."""

    def fit(self, thetas: np.ndarray, weights: np.ndarray, log_source: np.ndarray) -> Patched:
        main, patch = self.parts
        return Patched((main.fit(thetas, weights, log_source), patch), self.shares)


@dataclass(frozen=True)
class Mirrored:
    """A proposal with its images under maps of ``theta`` that the likelihood cannot see.

    An sd that may have either sign gives the posterior such twin modes, and so do the components
    of a mixture. The prior may favour some of them, so each image has its own share of the draws.

    Only the few images nearest to a point count in its density. So a draw that strays from its own
    image, past those, is dropped: it is NaN, and has no weight.

    Attributes
    ----------
    images
        (image, parameter, parameter): linear maps that keep volumes, with the identity first.
    """

    proposal: Proposal
    images: np.ndarray
    shares: np.ndarray

    def draw(self, size: int, guard: float, rng: np.random.Generator) -> np.ndarray:
        chosen = rng.choice(len(self.images), size, p=self.shares)
        thetas = np.matvec(self.images[chosen], self.proposal.draw(size, guard, rng))
        return np.where((self._nearest(thetas) == chosen).any(axis=0)[:, None], thetas, np.nan)

    def log_density(self, thetas: np.ndarray, guard: float) -> np.ndarray:
        nearest = self._nearest(thetas)
        parts = [self.proposal.log_density(self._back(thetas, at), guard) for at in nearest]
        return np.logaddexp.reduce(parts + np.log(self.shares)[nearest])

    def fit(self, thetas: np.ndarray, weights: np.ndarray, log_source: np.ndarray) -> Mirrored:
        """Fit to the draws, each taken back from the image that is densest there."""
        nearest = self._nearest(thetas)
        parts = [self.proposal.log_density(self._back(thetas, at), 0.5) for at in nearest]
        own, count = nearest[np.argmax(parts, axis=0), range(len(thetas))], len(self.images)
        trust = 1 / (1 + _FEWEST_TO_FIT * count * (weights @ weights))
        shares = trust * with_floor(np.bincount(own, weights, count)) + (1 - trust) * self.shares
        folded = self._back(thetas, own), weights, log_source - np.log(shares[own])
        return replace(self, proposal=self.proposal.fit(*folded), shares=shares)

    def _back(self, thetas: np.ndarray, images: np.ndarray) -> np.ndarray:
        return np.matvec(np.linalg.inv(self.images)[images], thetas)

    def _nearest(self, thetas: np.ndarray) -> np.ndarray:
        """(rank, point): the images that count."""
        if len(self.images) <= _NEAREST:
            return np.indices((len(self.images), len(thetas)))[0]
        back = np.argsort(self.proposal.order)
        mean, root = self.proposal.mean[back], self.proposal.root[back]
        squares = squared_distances(thetas, self.images @ mean, self.images @ root)
        return np.argpartition(squares, _NEAREST, axis=1)[:, :_NEAREST].T


def squared_distances(thetas: np.ndarray, means: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """(point, Gaussian), in sds."""
    pairs = zip(means, np.linalg.inv(roots), strict=True)
    whitened = ((thetas - mean) @ inverse.T for mean, inverse in pairs)
    return np.column_stack([np.vecdot(z, z) for z in whitened])


class Nothing:
    """The proposal for a model without parameters."""

    def draw(self, size: int, guard: float, rng: np.random.Generator) -> np.ndarray:
        return np.zeros((size, 0))

    def log_density(self, thetas: np.ndarray, guard: float) -> np.ndarray:
        return np.zeros(len(thetas))

    def fit(self, thetas: np.ndarray, weights: np.ndarray, log_source: np.ndarray) -> Nothing:
        return self


def with_floor(masses: np.ndarray) -> np.ndarray:
    """Shares of the draws in proportion to the masses, but with a few for even the lightest."""
    shares = masses / masses.sum() + _SPARE_SHARE / len(masses)
    return shares / shares.sum()
