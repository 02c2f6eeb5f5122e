"""The manual as a site: `make docs`."""

import importlib.metadata
import re
from pathlib import Path

from sphinx.ext.napoleon import GoogleDocstring

project, release = "ppl", importlib.metadata.version("ppl-mcmc")
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme, html_title, html_show_copyright = "furo", "ppl", False
myst_heading_anchors = 3

default_role = "code"  # Docstrings quote code as Markdown does.
add_module_names = False
autoclass_content = "both"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True}

MANUAL = "\n".join(page.read_text("utf-8") for page in Path(__file__).parent.glob("*.md"))
RETURNED = {"Calibration", "Enumeration", "Estimate", "Mode", "Model", "Pairwise", "Target", "Tensor"}
"""Classes that users receive, and do not call."""


def list_arguments(app, what, name, item, options, lines):
    """Napoleon, only for a docstring with "Args:". It takes the first colon of an attribute's to end a type."""
    if "Args:" in lines:
        lines[:] = GoogleDocstring(lines).lines()


def hide_constructor(app, what, name, item, options, signature, returns):
    return ("", None) if what == "class" and name.rpartition(".")[2] in RETURNED else None


def skip_internal(app, what, name, item, skip, options):
    """Outside the plugin interface, a class shows only the members that the manual names."""
    is_plugin = app.env.docname == "api/plugin"
    return True if what == "class" and not is_plugin and not re.search(rf"[`.]{name}\b", MANUAL) else None


def setup(app):
    app.connect("autodoc-process-docstring", list_arguments)
    app.connect("autodoc-process-signature", hide_constructor)
    app.connect("autodoc-skip-member", skip_internal)
