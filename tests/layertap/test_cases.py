"""Small inputs of kinds that break other extractors. `expected.json` says what each must give."""

import json
from pathlib import Path

import numpy as np
import pytest

import layertap
from reference import words_of

CASES = Path(__file__).parents[1] / "cases"
EXPECTED = {
    str(listing.with_name(name).relative_to(CASES)): expected
    for listing in sorted(CASES.rglob("expected.json"))
    for name, expected in json.loads(listing.read_text()).items()
}
MODEL = "sentence-transformers/all-MiniLM-L6-v2"  # it has bert-base-uncased's vocabulary and length


@pytest.mark.parametrize("name", EXPECTED)
def test_case(cli, pretrained, tmp_path, name):
    expected, path = EXPECTED[name], tmp_path / "store"
    result = cli("extract", CASES / name, "-o", path, "--model", pretrained(MODEL), *expected.get("args", []))
    if "error_names" in expected:
        error = result.err.splitlines()[-1].replace(str(CASES), "")
        assert (result.code, path.exists()) == (2, False)
        assert [name for name in expected["error_names"] if name not in error] == []
        return
    store = layertap.open(path)
    words = words_of(store)
    for name, labels in expected.get("labels", {}).items():
        assert store.rows[name].to_pylist() == [label for sentence in labels for label in sentence]
    found = {
        "words": words,
        "word_counts": list(map(len, words)),
        "n_tokens": [
            one.tolist() for one in np.split(store.rows["n_tokens"].to_numpy(), np.cumsum(list(map(len, words)))[:-1])
        ],
    }
    checked = expected.keys() - {"why", "args", "labels"}
    assert {key: found[key] for key in checked} == {key: expected[key] for key in checked}
    assert store.vectors(2).any(axis=1).tolist() == store.valid.tolist()
