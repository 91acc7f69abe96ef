import re
import runpy
import shlex
from pathlib import Path

import pytest

from layertap.cli.commands import commands

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / file if file else page).exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    for line in re.findall(r"^ *layertap ([a-z-]+ .*)", page.read_text().replace("\\\n", " "), re.M):
        name, *words = shlex.split(line, comments=True)
        if name in commands.commands and "[" not in line:
            commands.commands[name].make_context(name, [word for word in words if not re.fullmatch(r"\$\w+", word)])


def test_the_reference_is_that_of_the_code():
    for path, text in runpy.run_path(ROOT / "docs/reference/generate.py")["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is out of date. Run `make docs`."
