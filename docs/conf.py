"""The manual as a site: `make docs`."""

import importlib.metadata
import re
from pathlib import Path

from sphinx.ext.napoleon import GoogleDocstring

project, release = "ppl", importlib.metadata.version("ppl-mcmc")
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme, html_title, html_show_copyright = "furo", "ppl", False
html_static_path, html_css_files = ["style"], ["wide.css"]
myst_heading_anchors = 3

default_role = "code"  # Docstrings quote code as Markdown does.
add_module_names = False
autoclass_content = "both"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True}

MANUAL = "\n".join(page.read_text("utf-8") for page in Path(__file__).parent.glob("*.md"))
RETURNED = {
    "Calibration",
    "Enumeration",
    "Estimate",
    "Field",
    "Mode",
    "Model",
    "Pairwise",
    "Target",
    "Tensor",
}
"""Classes that users receive, and do not call."""


def tidy_docstring(app, what, name, item, options, lines):
    if what == "module" and not name.startswith("ppl.plugin"):  # These are written for developers.
        lines.clear()
    elif (
        "Args:" in lines
    ):  # Elsewhere Napoleon would take the first colon of an attribute's text to end a type.
        lines[:] = GoogleDocstring(lines).lines()


def hide_constructor(app, what, name, item, options, signature, returns):
    return ("", None) if what == "class" and name.rpartition(".")[2] in RETURNED else None


def skip_internal(app, what, name, item, skip, options):
    """Outside the plugin interface, a class shows only the members that the manual names."""
    is_plugin = app.env.docname == "api/plugin"
    return True if what == "class" and not is_plugin and not re.search(rf"[`.]{name}\b", MANUAL) else None


def setup(app):
    app.connect("autodoc-process-docstring", tidy_docstring)
    app.connect("autodoc-process-signature", hide_constructor)
    app.connect("autodoc-skip-member", skip_internal)
