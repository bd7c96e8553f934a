"""A kernel for clusters of many correlated effects.

A row's loading on an effect is a sum of covariates times entries of a covariance factor. Written
out, ``d`` effects put ``d (d + 1) / 2`` inputs into the density, and the code for their second
derivatives grows as ``d ** 4``. Here each loading becomes one predictor, whose sum is a loop.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from pgmm.algebra.calculus import Evaluator, derivative, is_affine, rebuild, substitute
from pgmm.algebra.expression import ZERO, Expr, add, linear, summands, symbol, variable
from pgmm.kernel.kernel import Kernel
from pgmm.structure.structure import Structure
from pgmm.structure.terms import Design, Term


class LoadingsKernel(Kernel):
    """It takes the structure's inputs. Its programs also get copies of them, loading by loading."""

    source: np.ndarray  # for each input of the programs, the structure's input that it holds

    @classmethod
    def of(cls, structure: Structure) -> LoadingsKernel:
        source = list(range(structure.inputs.size))
        terms = tuple(_with_predictors(term, source) for term in structure.terms)
        kernel = cls(Kernel.of(replace(structure, terms=terms)).packs)
        kernel.source = np.array(source, np.intp)
        return kernel

    def _run(self, stage: Any, inputs: np.ndarray, outputs: dict[str, int], *rest: Any) -> Any:
        outputs = outputs | {"scores": len(self.source)} if "scores" in outputs else outputs
        found = super()._run(stage, inputs[:, self.source], outputs, *rest)
        copying = np.eye(inputs.shape[1])[self.source]
        if "scores" in found:
            found["scores"] = copying.T @ found["scores"]
        if found["half hessian"].size:
            found["half hessian"] = copying.T @ found["half hessian"] @ copying
        return found


def _with_predictors(term: Term, source: list[int]) -> Term:
    """The term with its loadings as predictors. Their inputs are appended to ``source``."""
    designs, effects = list(term.designs), [symbol("effect", j) for j in range(len(term.effects))]

    def as_predictor(loading: Expr) -> Expr:
        plain = linear((part, c) for part, c in summands(loading) if _is_linear(part))
        leaves = sorted((s for s in plain.symbols if s.kind == "input"), key=lambda s: s.index)
        if len(leaves) < 2:
            return loading
        slopes = Evaluator([derivative(plain, variable(leaf)) for leaf in leaves])
        columns = slopes(lambda leaf: term.columns[leaf.index])
        matrix = np.column_stack([np.broadcast_to(column, term.size) for column in columns])
        designs.append(Design((matrix,), np.eye(len(leaves)), len(source)))
        source.extend(leaf.index for leaf in leaves)
        rest = loading - plain + substitute(plain, dict.fromkeys(map(variable, leaves), ZERO))
        return rest + symbol("predictor", len(designs) - 1)

    done: dict[Expr, Expr] = {}

    def rewrite(x: Expr) -> Expr:
        if x not in done and _is_linear_predictor(x):
            offset = substitute(x, dict.fromkeys(effects, ZERO))
            done[x] = add(offset, *(as_predictor(derivative(x, u)) * u for u in effects))
        elif x not in done:
            done[x] = rebuild(x, [rewrite(a) for a in x.args])
        return done[x]

    return replace(term, density=rewrite(term.density), designs=tuple(designs))


def _is_linear_predictor(x: Expr) -> bool:
    adds_effects = sum("effect" in part.kinds for part, _ in summands(x)) > 1
    return adds_effects and is_affine(x, "effect")


def _is_linear(x: Expr) -> bool:
    """Whether ``x`` is data times inputs."""
    return x.kinds <= {"column", "input"} and is_affine(x, "input")
