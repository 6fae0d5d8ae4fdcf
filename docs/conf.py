project = "torchops"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = "torchops"
html_show_copyright = False
myst_heading_anchors = 3
autodoc_typehints = "none"  # the Args sections say in words what the long unions say in types
autodoc_inherit_docstrings = False
