"""Sphinx builds the manual, and makes its reference from the docstrings and the help."""

import bpfast

project, release = "bpfast", bpfast.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]
default_role = "code"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
html_theme_options = {"page_width": "1100px"}
napoleon_use_ivar = True  # Otherwise an attribute is indexed twice.
