"""Write examples/tutorial.ipynb from docs/tutorial.md. Run it with `python docs/notebook.py`."""

import base64
import json
import re
from pathlib import Path

DOCS = Path(__file__).parent
NOTEBOOK = DOCS.parent / "examples/tutorial.ipynb"
SETUP = """\
# This notebook is generated from docs/tutorial.md. Run this cell first.
import os
import sysconfig
from pathlib import Path

from IPython.display import Image

# Work in the clone's top folder, and use the layertap command of this notebook's environment.
if Path("tutorial.ipynb").exists():
    os.chdir("..")
os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]"""

CODE_OR_FIGURE = re.compile(
    r"^```(?:sh\n(?P<shell>layertap .*?)|python\n(?P<python>.*?))\n```\n(?:\n```text\n(?P<output>.*?)```\n)?"
    r"|^!\[(?P<caption>[^]]*)\]\((?P<image>[^)]*)\)\n",
    re.M | re.S,
)
"""A text block directly after some code is that code's output. The command that installs layertap stays prose."""


def prose(text):
    text = re.sub(r"\]\((?!http|#)", "](../docs/", text.strip())
    return {"cell_type": "markdown", "metadata": {}, "source": text.splitlines(keepends=True)}


def code(source, *outputs):
    lines = source.splitlines(keepends=True)
    return {"cell_type": "code", "execution_count": None, "metadata": {}, "outputs": outputs, "source": lines}


def printed(text):
    return {"output_type": "stream", "name": "stdout", "text": text.splitlines(keepends=True)}


def figure(file, caption):
    data = {"image/png": base64.b64encode(file.read_bytes()).decode(), "text/plain": caption}
    return {"output_type": "display_data", "data": data, "metadata": {}}


def cells(page):
    """The page's own output and figure are saved in the cells, until the reader runs them."""
    start = page.index("\n## ")
    yield prose(page[:start])
    yield code(SETUP)
    for found in CODE_OR_FIGURE.finditer(page, start):
        yield prose(page[start : found.start()])
        start = found.end()
        if found["image"]:
            drawn = re.findall(r"--plot (\S+)", page[:start])[-1]
            yield code(f'Image("{drawn}")', figure(DOCS / found["image"], found["caption"]))
        else:
            source = found["python"] or re.sub(r"(?m)^layertap ", "!layertap ", found["shell"])
            yield code(source, *[printed(found["output"])] if found["output"] else [])
    yield prose(page[start:])


def notebook():
    page = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    numbered = [cell | {"id": f"cell-{number}"} for number, cell in enumerate(cells(page)) if cell["source"]]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    contents = {"cells": numbered, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(contents, indent=1, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    NOTEBOOK.write_text(notebook(), encoding="utf-8")
