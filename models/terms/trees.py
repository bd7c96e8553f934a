"""The covariance of Brownian motion along a phylogeny."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pgmm.precision import Innovations, Regressions

from ..formula.known import KnownCovariance

MOST_NODES = 2_000_000
NEGLIGIBLE = 1e-10  # a branch's length beside the tree's height
_TOKEN = re.compile(
    r"""\s* (?: \[[^\]]*\] | '(?P<quoted>(?:[^']|'')*)' | "(?P<double>[^"]*)"
    | (?P<word>[^\s(),:;\[\]'"](?:[^\n(),:;\[\]]*[^\s(),:;\[\]])?) | (?P<sign>\S) )""",
    re.VERBOSE,
)


@dataclass
class _Node:
    parent: int
    label: str | None = None
    length: float | None = None
    is_tip: bool = True


def tree(newick: str) -> KnownCovariance:
    """The covariance of a phylogeny, for ``glmm(..., covariance={"species": ...})``.

    Two species covary by the length of the path that they share from the root, over the tree's
    height. The inner nodes get effects too, which are the ancestors' states.

    Parameters
    ----------
    newick
        The text of one tree, with branch lengths. ``Homo_sapiens`` also finds ``Homo sapiens``.

    Examples
    --------
    >>> tree("((human:1, chimp:1):3, mouse:4);").labels.tolist()
    ['human', 'chimp', 'mouse', 'node 1']
    """
    if not isinstance(newick, str) or "(" not in newick:
        raise ValueError(
            "tree() takes the Newick text, such as '((a:1, b:1):1, c:2);'. For a file, pass "
            "pathlib.Path(name).read_text()."
        )
    if (size := newick.count(",") + newick.count("(")) > MOST_NODES:
        raise ValueError(f"The tree has {size:,} nodes, and the limit is {MOST_NODES:,}. Prune it.")
    nodes = _read(newick.removeprefix("\ufeff"))
    names, lengths = _names(nodes), _lengths(nodes)
    depths = np.zeros(len(nodes))
    for i, node in enumerate(nodes[1:], 1):
        depths[i] = depths[node.parent] + lengths[i]
    # A branch of no length joins its two ends in one level. The root has none.
    is_level, holder = lengths > NEGLIGIBLE * depths.max(), np.arange(len(nodes))
    for i in np.flatnonzero(~is_level)[1:]:
        holder[i] = holder[nodes[i].parent]
    tips = [i for i, node in enumerate(nodes) if node.is_tip]
    if at_root := [names[i] for i in tips if holder[i] == 0]:
        raise ValueError(
            f"The tip {at_root[0]!r} is at the tree's root, so it would have no effect."
        )
    named_after: dict[int, int] = {}  # tips come first, and name the levels that they are in
    for i in [*tips, *np.flatnonzero(is_level)]:
        named_after.setdefault(holder[i], i)
    kept, level = np.array(list(named_after)), np.full(len(nodes), -1)
    level[kept] = np.arange(len(kept))
    level = level[holder]
    parents = level[[[nodes[i].parent] for i in kept]]
    precision = Innovations(parents, Regressions(1, lengths[kept] / depths.max()), np.argsort(kept))
    exact = {name: int(at) for name, at in zip(names, level, strict=True) if at >= 0}
    aliases = {name.replace(*pair): at for pair in ("_ ", " _") for name, at in exact.items()}
    labels = pd.Index([names[i] for i in named_after.values()])
    return KnownCovariance("tree", labels, precision, aliases | exact)


def _read(text: str) -> list[_Node]:
    """The nodes, with each parent before its children."""
    nodes, here, before = [_Node(-1)], 0, "("
    for token in _TOKEN.finditer(text.rstrip()):
        sign, word, node = token["sign"], token["word"], nodes[here]
        label = word or token["double"] or (token["quoted"] or "").replace("''", "'")
        if not (sign or label):  # a comment
            continue
        if before == ";":
            raise _unreadable(text, token, "it goes on after the ';' that ends one tree")
        if before == ":":
            node.length = _length(text, token)
        elif sign == "(" and before in "(,":
            node.is_tip = False
            nodes.append(_Node(here))
            here = len(nodes) - 1
        elif sign == "," and here:
            nodes.append(_Node(node.parent))
            here = len(nodes) - 1
        elif sign == ")" and here:
            here = node.parent
        elif label and before in "(,)":
            node.label = label
        elif not ((sign == ":" and node.length is None) or (sign == ";" and not here)):
            raise _unreadable(text, token, "a bracket, a comma or a quote is missing or too many")
        before = sign or "word"
    if here:
        raise ValueError("Cannot read the tree: its text ends before all its brackets are closed.")
    return nodes


def _length(text: str, token: re.Match) -> float:
    try:
        length = float(token["word"] or "")
    except ValueError:
        length = np.nan
    if not 0 <= length < np.inf:
        raise _unreadable(text, token, "a branch's length must be a number, and not negative")
    return length


def _unreadable(text: str, token: re.Match, why: str) -> ValueError:
    near = text[max(token.start() - 25, 0) : token.end() + 5][-60:]
    return ValueError(f"Cannot read the tree as Newick text near {near!r}: {why}.")


def _names(nodes: list[_Node]) -> list[str]:
    """A tip's label; and an inner node's, unless that is a measure of support or is repeated."""
    tips = Counter(node.label for node in nodes if node.is_tip)
    if None in tips:
        raise ValueError("The tree has a tip without a label.")
    if twice := [label for label, count in tips.items() if count > 1]:
        raise ValueError(f"The tree has the tip {twice[0]!r} twice.")
    counts, names, inner = Counter(node.label for node in nodes), [], -1
    for node in nodes:
        inner += not node.is_tip
        name = node.label or ""
        if not (node.is_tip or (counts[name] == 1 and re.search(r"[^\d\W]", name))):
            name = f"node {inner}"
            while name in counts:
                name += "'"
        names.append(name)
    return names


def _lengths(nodes: list[_Node]) -> np.ndarray:
    """The root's own branch, which all species share, is left to the intercept."""
    if lacking := [node for node in nodes[1:] if node.length is None]:
        example = next((f", such as that of {x.label!r}" for x in lacking if x.is_tip), "")
        raise ValueError(
            f"{len(lacking):,} of the tree's branches have no length{example}. Give each one, as "
            "R's ape::compute.brlen does."
        )
    return np.array([0, *(node.length for node in nodes[1:])], float)
