"""The effects drawn back into a marginal model's posterior."""

from __future__ import annotations

import warnings
from copy import copy

import numpy as np
import pymc as pm
import xarray as xr

from pgmm.arguments import Seed
from pgmm.inference.bayes import bias, trees
from pgmm.inference.bayes.draws import Draws
from pgmm.inference.bayes.marginalize import MarginalModel
from pgmm.inference.bayes.pointwise import Pointwise
from pgmm.inference.bayes.targets import Keep, MethodTarget, extremes
from pgmm.inference.maximum.solution import MATTERS
from pgmm.integrators.base import Method
from pgmm.structure.parameter_values import encode_draws
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure

_HARMLESS = 0.02  # an error in log_marginal that changes the weight of a draw by 2%


def recover(
    marginal_model: pm.Model,
    tree: xr.DataTree,
    *,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Draw the effects from the method's conditional, once for each draw of the parameters.

    The integral is also compared with the exact one across the draws. A warning says if its error
    could have moved the posterior, and ``posterior.attrs`` holds ``messages`` and
    ``integration_error``, the largest error in ``log_marginal`` that was found.

    Parameters
    ----------
    marginal_model
        What `marginalize` returned.
    tree
        Draws of it, as ``pm.sample`` returns them. It is left as it is.

    Returns
    -------
    DataTree
        ``tree`` with the effects and their Deterministics in ``posterior``, and with the groups
        ``observed_data``, ``log_prior`` and ``log_likelihood``, as `posterior` has them.

    Examples
    --------
    >>> import arviz as az
    >>> import numpy as np
    >>> import pgmm
    >>> marginal = pgmm.marginalize(pgmm.models.cbpp())
    >>> beta, sd = np.array([[[-1.4, -1.0, -1.1, -1.6]]]), np.array([[0.65]])  # as from pm.sample
    >>> tree = az.from_dict({"posterior": {"beta": beta, "sd_herd": sd}}, dims={"beta": ["term"]})
    >>> pgmm.recover(marginal, tree, random_seed=1).posterior["u_herd"].shape
    (1, 1, 15)
    """
    if not isinstance(marginal_model, MarginalModel) or marginal_model.method is None:
        raise TypeError(
            "recover needs the model that pgmm.marginalize returned, not the original or a copy."
        )
    marginal_model.warn_if_stale()
    method, integral = marginal_model.method, marginal_model.integral
    structure, rng = integral.structure, np.random.default_rng(random_seed)
    thetas, pointwise = _thetas(structure, tree), Pointwise(structure, True, progressbar)
    given = tree["posterior"].to_dataset()
    trees.check_size(structure, len(thetas), True, pointwise.width, optional=False)
    # The integral is copied so that every call starts from the same modes.
    target = MethodTarget(copy(integral), rng, progressbar)
    error, messages = _check(method, target, thetas)
    target.settle(thetas)
    keep, shape = (
        Keep(True, pointwise.unit == "clusters"),
        (given.sizes["chain"], given.sizes["draw"]),
    )
    draws = Draws(thetas, *target.fetch(thetas, target.new_numbers(len(thetas)), keep))
    found = trees.build(structure, draws, shape, True, rng)
    trees.add_likelihood(found, pointwise, draws, rng)

    lead = {dim: given[dim] for dim in trees.LEAD}
    drawn = found["posterior"].to_dataset().assign_coords(lead)
    kept = [name for name in given if name in marginal_model.named_vars or name not in drawn]
    posterior = given.assign(drawn.drop_vars(kept, errors="ignore"))
    result = tree.copy()
    result["posterior"] = posterior.assign_attrs(
        method=repr(method), integration_error=error, messages="\n".join(messages)
    )
    result["observed_data"] = found["observed_data"].to_dataset()
    for group in {"log_likelihood", "log_prior"}.intersection(found.children):
        result[group] = found[group].to_dataset().assign_coords(lead)
    if messages:
        warnings.warn("\n".join(messages), stacklevel=2)
    return result


def _check(method: Method, target: MethodTarget, thetas: np.ndarray) -> tuple[float, list[str]]:
    """The largest error of the integral at typical and extreme draws, and what to say of it.

    The exact posterior is the sampled one reweighted by the exponential of the error, so to first
    order no mean is off by more posterior sds than the error's own sd.
    """
    integral = target.integral
    typical = bias.typical(method, integral.structure, thetas)
    gaps = bias.Gaps.at(target, np.vstack([typical, extremes(integral.structure, thetas)]))
    sizes, spread, messages = abs(gaps.values), gaps.spread(len(typical)), [*gaps.messages]
    if method.is_exact:
        if sizes.max() > max(_HARMLESS, integral.budget):
            messages.append(
                f"The marginal model's rules were not good enough: log_marginal was off by up to "
                f"{sizes.max():.2g} at the draws. Use pgmm.posterior, which refines them as it "
                "goes, or marginalize with a smaller tol."
            )
    elif missed := bias.probe(method, target, thetas, gaps.values[: len(typical)].mean()):
        messages += missed
    elif spread > MATTERS:
        messages.append(bias.varying_error(method, integral.structure, spread))
    return float((sizes + gaps.errors).max()), messages


def _thetas(structure: Structure, tree: xr.DataTree) -> np.ndarray:
    """The tree's draws as (chain and draw, parameter)."""
    if not isinstance(tree, xr.DataTree) or "posterior" not in tree.children:
        raise TypeError("tree must be a DataTree with a posterior group, as pm.sample returns.")
    given, ordered = tree["posterior"].to_dataset(), {}
    if missing := [name for name in structure.parameters.shapes if name not in given]:
        raise ValueError(f"The tree has no draws of {quote(missing)}. Sample the marginal model.")
    if not all(given.sizes.get(dim) for dim in trees.LEAD):
        raise ValueError("The tree's posterior needs the dims chain and draw, with some draws.")
    for name in structure.parameters.shapes:
        x, shape = given[name].transpose(*trees.LEAD, ...), structure.named[name].shape
        dims = structure.labels.dims(name, shape)
        if set(dims) == set(x.dims[2:]):
            x = x.transpose(..., *dims)
        if x.shape[2:] != shape:
            raise ValueError(f"The draws of {name!r} have the shape {x.shape[2:]}, not {shape}.")
        for dim, length in zip(dims, shape, strict=True):  # the tree may have been sorted
            if dim in x.indexes and x.indexes[dim].is_unique:
                order = x.indexes[dim].get_indexer(list(structure.labels.coords(dim, length)))
                x = x.isel({dim: order}) if order.min() >= 0 else x
        ordered[name] = x.variable
    thetas = encode_draws(structure, xr.Dataset(ordered)).reshape(-1, structure.parameters.size)
    if not np.isfinite(thetas).all():
        raise ValueError(f"Some draws of {quote(ordered)} are NaN, or outside their support.")
    return thetas
