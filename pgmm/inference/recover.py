"""The effects drawn back into a marginal model's posterior."""

from __future__ import annotations

import warnings
from copy import copy

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from rich.progress import Progress

from pgmm.inference import trees
from pgmm.inference.bias import MATTERS, Bias, measure
from pgmm.inference.importance import Target
from pgmm.inference.marginal import Seed
from pgmm.inference.marginalize import MarginalModel, unconstrained
from pgmm.inference.parameters import Draws
from pgmm.structure.roles import quote


def recover(
    marginal_model: pm.Model,
    tree: xr.DataTree,
    *,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Draw the effects from the method's conditional, once for each draw of the parameters.

    The integral is also compared with the exact one across the draws. A warning says if its error
    could have moved the posterior, and ``posterior.attrs`` holds ``integration_error`` and
    ``messages``.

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
        ``observed_data`` and ``log_likelihood`` (by cluster).
    """
    if not isinstance(marginal_model, MarginalModel) or marginal_model.recipe.method is None:
        raise TypeError(
            "recover needs the model that pgmm.marginalize returned, not the original or a copy."
        )
    marginal_model.warn_if_stale()
    method, integral = marginal_model.recipe.method, marginal_model.integral
    given = _posterior(marginal_model, tree)
    thetas, shape = _thetas(marginal_model, given), (given.sizes["chain"], given.sizes["draw"])
    trees.check_memory(integral.structure, len(thetas), True, True)
    with Progress(disable=not progressbar, transient=True) as progress:
        # Checking makes the rules finer, and the model's own must stay those that were sampled.
        checked = Target(copy(integral), progress)
        bias = measure(method, checked, thetas)
        store = trees.Store(checked, True, True, np.random.default_rng(random_seed))
        draws = Draws(thetas, "given", len(thetas), np.nan, np.nan, np.nan, bias, {})
        found = trees.build(store, draws, shape)

    lead = {dim: given[dim] for dim in trees.LEAD}
    drawn = found["posterior"].to_dataset().assign_coords(lead)
    messages = _messages(bias)
    attrs = {
        "method": repr(method),
        "integration_error": bias.error,
        "messages": "\n".join(messages),
    }
    posterior = given.assign(drawn.drop_vars(list(given.data_vars), errors="ignore"))
    result = tree.copy()
    result["posterior"] = posterior.assign_attrs(attrs)
    result["observed_data"] = found["observed_data"].to_dataset()
    result["log_likelihood"] = found["log_likelihood"].to_dataset().assign_coords(lead)
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return result


def _messages(bias: Bias) -> list[str]:
    coarse = (
        f"The marginal model's rules were off by more than {MATTERS / 2:g} in log_marginal at some "
        "draws, so the posterior may be biased. Use pgmm.posterior, which refines them as it goes, "
        "or marginalize with a smaller tol."
    )
    return [*bias.messages, *[coarse] * bias.refined]


def _posterior(marginal: MarginalModel, tree: xr.DataTree) -> xr.Dataset:
    if not isinstance(tree, xr.DataTree) or "posterior" not in tree.children:
        raise TypeError("tree must be a DataTree with a posterior group, as pm.sample returns.")
    given, structure = tree["posterior"].to_dataset(), marginal.integral.structure
    if missing := [name for name in structure.parameters.shapes if name not in given]:
        raise ValueError(f"The tree has no draws of {quote(missing)}. Sample the marginal model.")
    if not all(given.sizes.get(dim) for dim in trees.LEAD):
        raise ValueError("The tree's posterior needs the dims chain and draw, with some draws.")
    return given


def _thetas(marginal: MarginalModel, given: xr.Dataset) -> np.ndarray:
    """(chain and draw, parameter)."""
    structure, columns = marginal.integral.structure, []
    names = list(structure.parameters.shapes)
    for name in names:
        x, shape = given[name].transpose(*trees.LEAD, ...), structure.named[name].shape
        dims = structure.labels.dims(name, shape)
        if set(dims) == set(x.dims[2:]):
            x = x.transpose(..., *dims)
        if x.shape[2:] != shape:
            raise ValueError(f"The draws of {name!r} have the shape {x.shape[2:]}, not {shape}.")
        labels = {d: structure.labels.coords(d, n) for d, n in zip(dims, shape, strict=True)}
        # The tree may have been sorted since it was sampled.
        x = x.sel({d: v for d, v in labels.items() if d in x.indexes and x.indexes[d].is_unique})
        columns.append(x.values.reshape(-1, *shape))
    forward = pytensor.function(
        [marginal[name] for name in names], unconstrained(marginal), mode="FAST_COMPILE"
    )
    with np.errstate(all="ignore"):
        raw = np.array([forward(*point) for point in zip(*columns, strict=True)])
    if not np.isfinite(raw).all():
        name, _ = structure.parameters.owner(int(np.isfinite(raw).all(axis=0).argmin()))
        raise ValueError(f"Some draws of {name!r} are not inside its support.")
    return np.linalg.solve(structure.inputs.basis, raw.T).T
