import re
import runpy
from pathlib import Path

import pytest

from doc_examples import as_slurm_runs, commands_in
from layertap.cli.commands import commands

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere_and_commands_parse(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / file if file else page).exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    variables = {}
    for language, code in re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", page.read_text()):
        if language != "text":  # that fence is for output, and for a synopsis
            for name, *arguments in commands_in(as_slurm_runs(code, every_task=False), variables):
                commands.commands[name].make_context(name, arguments)


def test_the_reference_is_that_of_the_code():
    for path, text in runpy.run_path(ROOT / "docs/reference/generate.py")["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is out of date. Run `make docs`."


def test_the_notebook_is_the_tutorial():
    script = runpy.run_path(ROOT / "docs/notebook.py")
    saved = script["NOTEBOOK"].read_text(encoding="utf-8")
    assert saved == script["notebook"](), "tutorial.ipynb is out of date. Run `make docs`."
