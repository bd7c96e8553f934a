import base64
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from arviz_plots import PlotCollection
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.cbook import is_math_text
from matplotlib.colors import to_hex

import pgmm
from pgmm.plots.canvas import figure_of, short_label

FIGURES = ["parameters", "effects", "clusters", "nodes", "cost"]
LABELS = ["<script>alert(1)</script>", r"$\bad{$", "a & b", "Zoë", "東京", "x\x01y", "_", "[1]"]


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def stored():
    return pgmm.load(Path(__file__).parents[1] / "data" / "comparison-format-1.nc")


@pytest.fixture(scope="module")
def awkward():
    rng = np.random.default_rng(3)
    cluster = np.repeat(np.arange(len(LABELS)), 8)
    arms = np.tile(["<b>$x$", "$_$</td>"], len(cluster) // 2)
    y = rng.poisson(np.exp(rng.normal(1, 1, len(LABELS))[cluster]))
    data = pd.DataFrame({"y": y, "arm": arms, "g": np.array(LABELS)[cluster]})
    return pgmm.models.glmm("y ~ arm + (1 | g)", data, "poisson")


@pytest.fixture(scope="module")
def posteriors(awkward):
    options = {"draws": 100, "random_seed": 1, "progressbar": False}
    return pgmm.compare(awkward, [pgmm.Laplace(), pgmm.AGHQ(3)], reference=pgmm.AGHQ(), **options)


def test_a_method_has_one_colour_in_every_figure(posteriors):
    seen = {}
    for name in FIGURES:
        collection = getattr(pgmm.plots, name)(posteriors)
        assert isinstance(collection, PlotCollection)
        (legend,) = figure_of(collection).legends
        for text, handle in zip(legend.texts, legend.legend_handles, strict=True):
            seen.setdefault(text.get_text(), set()).add(to_hex(handle.get_color()))
    assert all(len(colours) == 1 for colours in seen.values())
    assert seen["AGHQ"] == seen["AGHQ()"]
    assert len(seen["AGHQ()"] | seen["Laplace()"] | seen["AGHQ(nodes=3)"]) == 3


def test_the_effects_figure_draws_the_tables_numbers(stored):
    _, means, spreads = pgmm.plots.effects(stored).viz["plot"].values
    table = stored.effects()
    order = np.argsort(table.loc["AGHQ()", "mean"].values)
    for ax, column in ((means, "shift"), (spreads, "sd_ratio")):
        x, y = ax.lines[-1].get_data()
        np.testing.assert_array_equal(x, table.loc["AGHQ()", "mean"].values[order])
        np.testing.assert_array_equal(y, table.loc["Laplace()", column].values[order])


def test_each_panel_holds_its_own_parameters_density(posteriors):
    means = posteriors.parameters().loc["AGHQ()"]
    axes = pgmm.plots.parameters(posteriors).viz["plot"].values
    for ax, (label, row) in zip(axes, means.iterrows(), strict=True):
        x, density = ax.lines[0].get_data()
        assert ax.get_title().replace(r"\$", "$") == label
        assert np.average(x, weights=density) == pytest.approx(row["mean"], abs=0.15 * row["sd"])


def test_choices_are_checked(stored, awkward):
    assert pgmm.plots.parameters(stored, var_names="sd_herd").viz["plot"].size == 1
    assert pgmm.plots.clusters(stored, 2).viz["plot"].size == 2
    with pytest.raises(ValueError, match="sd_herd"):
        pgmm.plots.parameters(stored, var_names="sigma")
    bare = pgmm.compare(awkward, [pgmm.Laplace()], level="conditional", anatomy=False, draws=20)
    with pytest.raises(ValueError, match="level='fit'"):
        pgmm.plots.parameters(bare)
    with pytest.raises(ValueError, match="anatomy=True"):
        pgmm.plots.nodes(bare)


@given(st.text(st.sampled_from("$\\{_a \n"), max_size=60))
def test_no_label_is_read_as_mathematics(label):
    assert not is_math_text(short_label(label))
    assert "\n" not in short_label(label)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def drawn(self):
        """The text inside the figures."""
        images = (ElementTree.fromstring(base64.b64decode(x.partition(",")[2])) for x in self.links)
        return {text for image in images for text in image.itertext()}


@pytest.mark.parametrize("kind", ["comparison", "fit"])
def test_a_report_is_self_contained_and_keeps_labels_as_text(kind, posteriors, awkward, tmp_path):
    pgmm.plots.report(posteriors if kind == "comparison" else pgmm.fit(awkward), tmp_path / "r")
    page = Page((tmp_path / "r").read_text(encoding="utf-8"))
    assert not page.tags & {"script", "b", "link", "iframe"}
    assert len(page.links) == (len(FIGURES) if kind == "comparison" else 2)
    assert all(link.startswith("data:image/svg+xml;base64,") for link in page.links)
    assert "<b>$x$" in page.text
    assert set(LABELS[:5]) <= page.drawn()
    assert not plt.get_fignums()


def test_the_notebook_view_keeps_labels_as_text(posteriors):
    page = Page(posteriors._repr_html_())
    assert "script" not in page.tags
    assert len(re.findall("<b>", posteriors._repr_html_())) == 1
    assert all(verdict in page.text for verdict in posteriors.summary()["verdict"])
