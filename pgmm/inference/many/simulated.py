"""Responses drawn from a model, in blocks for a `Refitter`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pgmm.inference.many.engine import Refitter
from pgmm.inference.simulate import Simulator
from pgmm.results.progress import progress
from pgmm.structure.reading import bind
from pgmm.structure.structure import Structure


def design_of(simulator: Simulator, structure: Structure) -> Structure:
    """The ``structure`` on the rows that are simulated, among which a weighted row is repeated."""
    return bind(structure.graphs, simulator.data)


def blocks(
    simulator: Simulator,
    theta: np.ndarray,
    refitter: Refitter,
    replicates: int,
    rng: np.random.Generator,
    show: bool,
) -> Iterator[np.ndarray]:
    """Arrays (replicate, row), with a progress bar."""
    size = refitter.block_size(replicates)
    with progress("Bootstrap", replicates, show) as advance:
        for first in range(0, replicates, size):
            count = min(size, replicates - first)
            yield np.array(
                [refitter.swap.flatten(simulator(theta, rng).data) for _ in range(count)]
            )
            advance(count)
