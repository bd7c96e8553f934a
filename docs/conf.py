"""Sphinx's settings. The site's root is the repository, so that one link serves in both."""

import inspect

import pgmm

project = "pgmm"
release = pgmm.__version__
extensions = [
    "myst_nb",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_external_toc",
]
include_patterns = ["docs/**", "notebooks/*", "C*.md", "models/data/README.md"]
exclude_patterns = ["docs/_templates"]
external_toc_path = "docs/contents.yml"
suppress_warnings = ["etoc.toctree"]  # autosummary lists its own pages

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"

default_role = "py:obj"
templates_path = ["_templates"]
autodoc_typehints = "none"
autosummary_ignore_module_all = False
autosummary_filename_map = {  # some file systems take `Fit` and `fit` for one name
    f"pgmm.{name}": f"pgmm.{name}-class" for name in pgmm.__all__ if name[0].isupper()
}
numpydoc_show_class_members = False

# A class's page links to the methods that have an example. Its other methods are internal.
modules = [pgmm, *(found for _, found in inspect.getmembers(pgmm, inspect.ismodule))]
autosummary_context = {
    "with_example": {
        name: [
            method
            for method, function in inspect.getmembers(getattr(module, name), inspect.isfunction)
            if function.__module__.startswith("pgmm") and ">>>" in (function.__doc__ or "")
        ]
        for module in modules
        for name in getattr(module, "__all__", ())
    }
}

html_theme = "sphinx_book_theme"
html_title = f"pgmm {release}"
html_theme_options = {"use_download_button": False, "footer_content_items": []}
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_copy_source = False
