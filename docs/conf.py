"""The manual as a site: `make docs`."""

import importlib.metadata

project, release = "ppl", importlib.metadata.version("ppl-mcmc")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", "ppl", False
myst_heading_anchors = 3

default_role = "code"  # Docstrings quote code as Markdown does.
add_module_names = False
autoclass_content = "both"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True}
