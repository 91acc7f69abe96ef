"""A short test of a layertap that has no extras, on any platform. It needs neither pytest nor the network.

It starts with an empty cache, as a new user does. `test_platforms.py` holds the expected vectors to transformers.
"""

import os
import platform
import tempfile
from pathlib import Path

import numpy as np

import layertap

HERE = Path(__file__).resolve().parent
MODEL = HERE.parent / "released/cb9e66e/model"
TREEBANK = MODEL.with_name("treebank.conllu")
EXPECTED = HERE / "expected.npy"
"""(layers, words, width): the vectors that transformers gives for the treebank's words."""


def check_extraction(output, expected, limit, **flags):
    layertap.extract(TREEBANK, output, model=MODEL, layers="all", device="cpu", part_rows=60, quiet=True, **flags)
    store, info = layertap.open(output), layertap.info(output, verify=True)
    found = np.stack([store.vectors(layer) for layer in store.layers])
    assert (found.shape, info.damaged_parts) == (expected.shape, ())
    error = np.max(np.linalg.norm(found - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2)))
    print(f"extract: {output.name} on the {info.backend} back end is within {error:.1e} of transformers")
    assert error < limit
    return store


def check_statistics(store, expected):
    found = [layer.mean_norm for layer in layertap.stats(store).layers]
    np.testing.assert_allclose(found, np.linalg.norm(expected, axis=2).mean(axis=1), rtol=2e-3)
    print("stats: the mean norms are NumPy's")


def check_probe(store):
    result = layertap.probe(store, target="upos", layers=0, quiet=True)
    accuracy = result.layers[0].accuracy
    print(f"probe: the accuracy is {accuracy:.2f}, and the commonest tag gets {result.majority:.2f}")
    assert accuracy > result.majority + 0.2


def check_missing_extra(store, folder):
    try:
        layertap.report(store, folder / "report.html")
    except layertap.InputError as error:
        message = str(error)
    else:
        message = "The report was written, so the plot extra is installed."
    print(f"report: {message}")
    assert "Install layertap's plot extra" in message


def main():
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}, {layertap.__file__}")
    expected = np.load(EXPECTED)
    # Windows cannot delete the cached weights while they are mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        os.environ["LAYERTAP_CACHE"] = str(folder / "cache")
        store = check_extraction(folder / "default.store", expected, 2e-3)
        check_extraction(folder / "exact.store", expected, 1e-5, precision="exact", dtype="float32", format="parquet")
        check_statistics(store, expected)
        check_probe(store)
        check_missing_extra(store, folder)


if __name__ == "__main__":
    main()
