"""Sphinx's settings for `make docs`. The pages are plain Markdown, so that they also read well in the repository."""

import re
from pathlib import Path

project = html_title = "layertap"
extensions = ["myst_parser"]
myst_heading_anchors = 4
html_theme = "furo"
html_copy_source = html_show_copyright = html_use_index = False
html_static_path, html_css_files = ["site.css"], ["site.css"]
smartquotes = False  # it would turn the dashes of a flag into a long one

CHANGELOG = Path(__file__).parents[1] / "CHANGELOG.md"


def menus_of(index):
    """Make a section of the sidebar from each table of pages in index.md, under that table's heading."""
    for heading, body in re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", index, re.M):
        if pages := re.findall(r"^\| \[(.*?)\]\((.*?)\.md\)", body, re.M):
            entries = "".join(f"{title} <{page}>\n" for title, page in pages)
            yield f"\n```{{toctree}}\n:hidden:\n:caption: {heading}\n{entries}```\n"


def prepare(app, name, source):
    """Add the sidebar, and bring in the changelog, which lies outside this folder."""
    if name == "search":
        raise ValueError("Sphinx writes its own search.html over such a page. Give search.md another name.")
    text = source[0].replace("../CHANGELOG.md", "changelog.md")
    if name == "index":
        text += "".join(menus_of(text))
    elif name == "changelog":
        text = CHANGELOG.read_text(encoding="utf-8").replace("](docs/", "](")
    source[0] = text


def setup(app):
    app.connect("source-read", prepare)
