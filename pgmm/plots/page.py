"""A result as one self-contained HTML file."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
from arviz_plots import PlotCollection

from pgmm.files import save
from pgmm.inference.fitted.means.grid import Names
from pgmm.inference.fitted.means.named import named_tables
from pgmm.inference.maximum.verdict import SOUND
from pgmm.plots import fitted, text
from pgmm.plots.canvas import figure_of
from pgmm.plots.errors import SMALLEST, clusters, cost, nodes
from pgmm.plots.estimates import effects, parameters
from pgmm.plots.text import Compared, bullets, table
from pgmm.results.storage import PathLike
from pgmm.results.summary import as_text, term_table

if TYPE_CHECKING:
    from pgmm.inference.fitted.fit import Fit

_WORST, _LISTED = 10, 5000  # effects in the table of a comparison, and in that of a fit
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 68rem;
  margin: 2rem auto; padding: 0 1rem; }}
h1 {{ font-size: 1.5rem; }}
h2 {{ font-size: 1.15rem; margin: 2.2rem 0 0.4rem; }}
table {{ display: block; overflow-x: auto; }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 0.8rem 0; }}
th, td {{ padding: 0.2rem 0.7rem; border-bottom: 1px solid #ddd; text-align: right; }}
tbody th {{ text-align: left; vertical-align: top; }}
table:not(:has(thead)) td {{ text-align: left; }}
img {{ max-width: 100%; }}
p {{ color: #555; margin: 0.3rem 0; }}
summary {{ cursor: pointer; }}
</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
"""
_KEY = (
    "A verdict is 'agrees' if no difference is beyond Monte Carlo error, and 'close' if those that "
    "are stay under 0.1 sd in a mean, 10% in an sd and 0.5 in the log likelihood."
)
_COLUMNS = "Shifts and ratios are against the reference. The worst ratio is the farthest from 1."
CAPTIONS = {
    parameters: ("Parameters", "Posterior densities, or estimates ± 2 standard errors."),
    effects: (
        "Effects",
        "The effects in order, and each method's means and sds against the reference's. A grey "
        "band shows how far Monte Carlo error alone could go.",
    ),
    clusters: (
        "The worst clusters",
        "Exact densities at the reference's parameters. Lines are Gaussian approximations, and "
        "dots are nodes or draws, sized by their weight.",
    ),
    nodes: ("Error against nodes", "At the reference's parameters. AGHQ's one node is Laplace."),
    cost: ("Error against time", "Compilation is apart. The vertical line is the reference."),
}


def figures(result: Compared) -> list[Callable[..., PlotCollection]]:
    """The functions that have something to show for this comparison.

    Where every method is exact, no cluster has an error, and no rule needs more nodes.
    """
    tables, summary = result.tables, result.summary()
    wanted: dict[Callable[..., PlotCollection], Any] = {
        parameters: tables["parameters"].sizes["element"],
        effects: tables["effects"].sizes["element"],
        clusters: "shapes" in tables and (abs(tables["shapes"]["error"]) >= SMALLEST).any(),
        nodes: "nodes" in tables and (tables["nodes"]["error"].sel(rule="AGHQ") >= SMALLEST).any(),
        cost: not summary["verdict"].iloc[1:].str.fullmatch("agrees").all(),
    }
    return [draw for draw, is_wanted in wanted.items() if is_wanted]


def report(
    result: Compared | Fit, path: PathLike, *, means: Names = None, contrasts: Names = None
) -> None:
    """Write a `Comparison` or a `Fit` as one HTML file, with no script and no outside link.

    Parameters
    ----------
    means, contrasts
        One term of a fit or a list of them, each of which gets that table. ``"arm | visit"`` is
        ``arm`` within each level of ``visit``. Means get a figure too.

    Examples
    --------
    >>> import pathlib, tempfile, pgmm
    >>> formula = "seizures ~ trt + lbase + (1 | subject)"
    >>> fit = pgmm.fit(pgmm.models.glmm(formula, pgmm.models.load("epil"), "poisson"))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pgmm.plots.report(fit, path := pathlib.Path(folder, "fit.html"), contrasts="trt")
    ...     "Contrasts of trt" in path.read_text(encoding="utf-8")
    True
    """
    if isinstance(result, Compared):
        if means or contrasts:
            raise ValueError("A comparison of methods has no means or contrasts. Report a fit.")
        title, parts = text.title(result), _comparison(result)
    else:
        criterion = "Restricted maximum" if result.reml else "Maximum"
        title, parts = (
            f"{criterion} likelihood by {result.method!r}",
            _fit(result, means, contrasts),
        )
    page = _PAGE.format(title=escape(title), body="\n".join(parts))
    save(path, page.encode())


def _comparison(result: Compared) -> Iterator[str]:
    yield _section("Verdict", _KEY) + text.verdicts_html(result) + bullets(text.remarks(result))
    yield _section("Summary", _COLUMNS) + table(text.numbers(result))
    for draw in figures(result):
        heading, caption = CAPTIONS[draw]
        yield _section(heading, caption) + _image(draw, result, heading)
        if draw is parameters:
            yield _folded("Each parameter", table(result.parameters()))
        elif draw is effects:
            found = result.effects().drop(index=result.summary().index[0], level="method")
            worst = found.sort_values("shift", key=abs, ascending=False).head(_WORST)
            yield _folded("The effects that are shifted the most", table(worst))


def _fit(fit: Fit, means: Names, contrasts: Names) -> Iterator[str]:
    yield fit._repr_html_()
    if fit.has_terms and (tests := fit.anova())["p"].notna().any():
        yield _section("Terms", tests.attrs["caption"]) + table(term_table(tests))
        caption = "The fixed effects, with 95% intervals."
        yield _section("Coefficients", caption) + _image(parameters, fit, "Coefficients")
    for title, found in named_tables(fit, means, contrasts):
        yield _section(title, found.attrs["caption"]) + table(as_text(found))
        if "mean" in found:
            yield _image(
                partial(fitted.means, terms=found.attrs["terms"], by=found.attrs["by"]), fit, title
            )
    if fit.status in SOUND and fit.facts.effects:
        caption = "The 95% intervals allow for the uncertainty of the parameters."
        yield _section("Effects", caption) + _image(effects, fit, "Effects")
        if len(found := fit.effects()) <= _LISTED:
            yield _folded("Each effect", table(found))


def _section(heading: str, caption: str) -> str:
    return f"<h2>{escape(heading)}</h2><p>{escape(caption)}</p>"


def _folded(heading: str, body: str) -> str:
    return f"<details><summary>{escape(heading)}</summary>{body}</details>"


def _image(draw: Callable[..., PlotCollection], result: Compared | Fit, name: str) -> str:
    """A figure as SVG whose text the browser sets, so that labels in any script can be read."""
    figure, buffer = figure_of(draw(result)), io.BytesIO()
    with plt.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    plt.close(figure)
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{escape(name)}" src="data:image/svg+xml;base64,{data}">'
