"""Sphinx reads from the repository's root, so that links to the tutorials also work unbuilt."""

project = html_title = "pyro_gpprior"
root_doc = "docs/index"
include_patterns = ["docs/**.md", "tutorials/*.ipynb"]

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"

autodoc_default_options = {"members": True, "undoc-members": True, "special-members": "__call__"}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
default_role = "literal"

html_theme = "furo"
html_show_copyright = False
html_copy_source = False
