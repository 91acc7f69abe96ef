"""The tutorial, the how-to guides and the comparison with other libraries work when followed from top to bottom."""

import re

import pytest

from doc_examples import ROOT, WALKTHROUGHS, run_examples
from release import examples_in

PAGES = {page: examples for page, examples in examples_in(ROOT).items() if WALKTHROUGHS.fullmatch(page)}
RUN = re.compile(r'layertap .*|\w+=".*"|#.*|')
NOT_RUN = re.compile(r"(pip install|git clone|sbatch|tensorboard) .*")
"""These need a network or a cluster, or start a server."""


@pytest.mark.parametrize("page", PAGES)
def test_a_reader_can_follow_the_page(stand_ins, cli, tmp_path, page):
    scripts = "".join(code for language, code in PAGES[page] if language == "sh").replace("\\\n", " ")
    assert [line for line in scripts.splitlines() if not RUN.fullmatch(line) and not NOT_RUN.fullmatch(line)] == []
    run_examples(page, PAGES[page], stand_ins, tmp_path, cli)


def test_a_recording_has_the_pages_in_subfolders():
    """Two pages are called senses.md, so a page is named by its path."""
    recorded = examples_in(ROOT)
    guides = {f"guides/{page.stem}" for page in (ROOT / "docs/guides").glob("*.md")}
    assert {"README", "senses", "design/store", *guides} <= set(recorded)
    assert set(PAGES) == {"tutorial", "reference/coming-from", *guides}
