"""The parameters' names: as a formula reads, and as a user may write them."""

from __future__ import annotations

import re
from collections.abc import Sequence

_SHOWN = 30  # names in a message
# C(arm, contr.sum) or relevel(arm, "b"), whose arguments may hold one more pair of brackets.
_ARGUMENT = r"""(?:[^,()"']|"[^"]*"|'[^']*'|\([^()]*\))+"""
_CODED = re.compile(rf"(?<![\w.])(?:C|relevel)\(({_ARGUMENT})(?:,{_ARGUMENT})*\)")


def split(name: str) -> tuple[str, str | None]:
    """A variable and its element's label: ``beta[arm[b]]`` is ``arm[b]`` of ``beta``."""
    found = re.fullmatch(r"([^\[]+)\[(.*)\]", name, re.DOTALL)
    return (found[1], found[2]) if found else (name, None)


def without_coding(label: str) -> str:
    """A term without the functions that only choose a factor's contrasts.

    Examples
    --------
    >>> without_coding("C(arm, contr.sum)[a]:log(dose)")
    'arm[a]:log(dose)'
    """
    while (shorter := _CODED.sub(r"\1", label)) != label:
        label = shorter
    return label


def spellings(names: Sequence[str]) -> dict[str, int]:
    """Each name in full, such as ``beta[time]``, and bare, as ``time``, where that is clear."""
    bare: dict[str, list[int]] = {}
    for i, name in enumerate(names):
        label = split(name)[1] or name
        for spelling in {label, without_coding(label)}:
            bare.setdefault(spelling, []).append(i)
    # Where the mean and another predictor share a term, the bare name is the mean's.
    chosen = {
        label: places[0]
        for label, places in bare.items()
        if (len(places) == 1 or names[places[0]].startswith("beta[")) and not _is_number(label)
    }
    return chosen | {name: i for i, name in enumerate(names)}


def with_placeholders(text: str, names: Sequence[str]) -> str:
    """The text with ``_[i]`` for each name, which may hold signs that Python's parser refuses."""
    if not (known := spellings(names)):
        return text
    longest_first = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    pattern = rf"(?<![\w.])`?({longest_first})`?(?![\w.\[(])"
    return re.sub(pattern, lambda found: f" _[{known[found[1]]}] ", text)


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(map(repr, names[:_SHOWN])) + more


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[-+\d., e]*", text) is not None and text != "e"
