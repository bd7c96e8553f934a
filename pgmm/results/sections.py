"""The parameters as a reader meets them: in sections, and named as in the formula."""

from __future__ import annotations

import pandas as pd

from pgmm.results.facts import Facts
from pgmm.results.names import split, without_coding

MEAN, CUTPOINTS, ZERO, DISPERSION = "Mean", "Cutpoints", "Zero part", "Dispersion"
VARIANCES, OTHERS = "Variances", "Other parameters"
SECTIONS = (MEAN, CUTPOINTS, ZERO, DISPERSION, VARIANCES, OTHERS)
_BY_ROLE = {"fixed": MEAN, "random": VARIANCES, "other": OTHERS}
_COEFFICIENTS = {"beta": MEAN, "beta_zero": ZERO, "beta_dispersion": DISPERSION}
_OF_FAMILIES = {"sigma": VARIANCES, "psi": ZERO, "cutpoints": CUTPOINTS}


def sections(facts: Facts) -> pd.DataFrame:
    """The ``section`` and the ``label`` of each parameter, in the order of the sections."""
    is_formula = "Formula" in facts.heading
    rows = [_placed(str(name), role, is_formula) for name, role in facts.table["role"].items()]
    table = pd.DataFrame(rows, facts.table.index, ["section", "label"])
    # Two codings of one factor would otherwise look alike.
    table["label"] = table["label"].mask(table.duplicated(keep=False), table.index.to_series())
    return table.sort_values("section", key=lambda x: x.map(SECTIONS.index), kind="stable")


def _placed(name: str, role: str, is_formula: bool) -> tuple[str, str]:
    variable, label = split(name)
    if not is_formula:
        is_named = variable == "beta" and label and not label.replace(", ", "").isdigit()
        return _BY_ROLE[role], str(label) if is_named else name
    if variable in (*_COEFFICIENTS, "cutpoints"):
        return (_COEFFICIENTS | _OF_FAMILIES)[variable], without_coding(str(label))
    if role == "fixed":  # a smooth's straight part
        part = next((x for x in ("beta_zero", "beta_dispersion") if variable.startswith(x)), "beta")
        return _COEFFICIENTS[part], name.removeprefix(f"{part}_")
    section = VARIANCES if role == "random" else _OF_FAMILIES.get(variable, DISPERSION)
    return section, without_coding(name)
