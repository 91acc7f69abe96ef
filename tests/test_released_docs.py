"""A program that follows a release's docs keeps working, so the examples of those docs are run as they stand."""

import json
from pathlib import Path

import pytest

from doc_examples import run_examples

RELEASED = Path(__file__).with_name("released")
PAGES = {
    f"{file.parent.name}-{page}": (page, examples)
    for file in sorted(RELEASED.glob("*/examples.json"))
    for page, examples in json.loads(file.read_text()).items()
}


@pytest.mark.parametrize(("page", "examples"), PAGES.values(), ids=PAGES)
def test_the_examples_run(stand_ins, cli, tmp_path, page, examples):
    run_examples(page, examples, stand_ins, tmp_path, cli)
