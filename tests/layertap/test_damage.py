"""A damaged store is never taken for a whole one, and what its message advises repairs it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import layertap
from reference import random_lines, save_tiny_bert

LINES = [json.dumps(line) for line in random_lines(40)]
STORES = Path(__file__).parents[1] / "stores"


@pytest.fixture
def extract(cli, bert, write, tmp_path):
    """Makes `store`, of several parts and with a skipped record, and is then that command."""
    corpus = write("a.jsonl", "\n".join([*LINES, "{broken"]))
    command = "extract", corpus, "-o", tmp_path / "store", "--model", bert, "--part-rows", 70, "--on-error", "skip"
    assert cli(*command).code == 0
    shutil.copytree(tmp_path / "store", tmp_path / "whole")
    return lambda *more: cli(*command, *more)


@pytest.fixture
def store(extract, tmp_path):
    return tmp_path / "store"


def assert_is_whole(cli, store):
    assert cli("info", store, "--verify").code == 0
    np.testing.assert_array_equal(layertap.open(store).vectors(2), layertap.open(store.with_name("whole")).vectors(2))


def edit_manifest(store, change):
    manifest = json.loads((store / "manifest.json").read_text())
    change(manifest)
    (store / "manifest.json").write_text(json.dumps(manifest))


MANIFEST_DAMAGE = {
    "last part": lambda store: edit_manifest(store, lambda fields: fields["parts"].pop()),
    "first part": lambda store: edit_manifest(store, lambda fields: fields["parts"].pop(0)),
    "an option": lambda store: edit_manifest(store, lambda fields: fields["options"].update(pool="max")),
    "no checksum": lambda store: edit_manifest(store, lambda fields: fields.pop("xxh3_128")),
    "cut short": lambda store: (store / "manifest.json").write_bytes((store / "manifest.json").read_bytes()[:200]),
    "empty": lambda store: (store / "manifest.json").write_bytes(b""),
    "gone": lambda store: (store / "manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", MANIFEST_DAMAGE)
def test_a_damaged_manifest(cli, extract, store, damage):
    MANIFEST_DAMAGE[damage](store)
    with pytest.raises(layertap.InputError, match="is damaged"):
        layertap.open(store)
    for refusal, code in ((cli("info", store, "--verify"), 1), (extract(), 2)):
        assert (refusal.code, "is damaged" in refusal.err, "--overwrite" in refusal.err) == (code, True, True)
    assert (store / "rows/part-00000000.arrow").exists()
    assert extract("--overwrite").code == 0
    assert_is_whole(cli, store)


def test_a_manifest_may_be_indented_otherwise(cli, store):
    edit_manifest(store, lambda fields: None)
    assert_is_whole(cli, store)


@pytest.mark.parametrize("part", [0, -1])
def test_format_1_is_held_to_its_files(tmp_path, part):
    edit_manifest(
        store := shutil.copytree(STORES / "format-1-arrow", tmp_path / "a"), lambda one: one["parts"].pop(part)
    )
    with pytest.raises(layertap.InputError, match="parts that it does not list"):
        layertap.open(store)


def test_parts_that_changed_places(cli, extract, store):
    for folder in ("rows", "stats", "records", "done"):
        first, second, *_ = sorted((store / folder).iterdir())
        first.rename(aside := store / "aside")
        second.rename(first)
        aside.rename(second)
    assert layertap.info(store, verify=True).damaged_parts == (0, 1)
    with pytest.raises(layertap.InputError, match="unfinished"):
        layertap.open(store)
    assert extract().code == 0
    assert_is_whole(cli, store)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text(file.read_text().replace("41", "14"))])
def test_a_damaged_list_of_skipped_records(cli, extract, store, damage):
    damage(store / "skipped.jsonl")
    verdict = cli("info", store, "--verify")
    assert (verdict.code, "skipped.jsonl" in verdict.err) == (1, True)
    assert extract().code == 0
    assert_is_whole(cli, store)


@pytest.mark.parametrize("to", ["npz", "parquet", "projector"])
def test_zeroed_bytes_are_not_exported(cli, extract, store, tmp_path, to):
    with (store / "rows/part-00000001.arrow").open("r+b") as file:
        file.seek(-3000, 2)
        file.write(bytes(500))
    command = "convert", store, "--to", to, "-o", (output := tmp_path / f"out.{to}"), "--layers", 3
    assert ("part-00000001.arrow: it is damaged" in cli(*command).err, output.exists()) == (True, False)
    assert (extract().code, cli(*command).code) == (0, 0)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A store of one part, in each format, whose layers each take several pages."""
    folder, lines = tmp_path_factory.mktemp("wide"), random_lines(150)
    model = save_tiny_bert(folder / "model", hidden_size=128)
    return {name: layertap.extract(lines, folder / name, model=model, format=name) for name in ("arrow", "parquet")}


def with_a_layer_zeroed(store, path):
    """Some of the middle of layer 2."""
    (file,), middle = shutil.copytree(store.path, path).glob("rows/*"), store.vectors(2)[len(store) // 2]
    content = file.read_bytes()
    at = content.index(middle.astype(np.float16).tobytes())
    file.write_bytes(content[:at] + bytes(100) + content[at + 100 :])
    return layertap.open(path)


READERS = {
    "vectors": lambda store, layer: store.vectors(layer),
    "shuffled": lambda store, layer: list(store.batches(layer, shuffle=True)),
    "one example": lambda store, layer: store.features(layer, target="n_tokens").dataset()[len(store) // 2],
    "probe": lambda store, layer: layertap.probe(store, target="n_tokens", layers=layer, folds=1),
    "search": lambda store, layer: layertap.search(store, row=0, layers=layer),
    "stats": lambda store, layer: layertap.stats(store, layers=layer, transform="center"),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_every_reader_notices_damage_in_its_own_layers_alone(wide, tmp_path, format, reader):
    store = with_a_layer_zeroed(wide[format], tmp_path / "store")
    READERS[reader](store, 0)
    with pytest.raises(layertap.InputError, match=r"fails its checksum.*to repair it"):
        READERS[reader](store, 2)


def test_a_part_of_an_earlier_release_is_checked_whole(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "released/cb9e66e/stores/grown", tmp_path / "store")
    store = layertap.open(path)
    file, first = path / "rows/part-00000000.arrow", store.vectors(2)[0].astype(np.float16).tobytes()
    file.write_bytes(file.read_bytes().replace(first, bytes(len(first))))
    with pytest.raises(layertap.InputError, match="fails its checksum"):
        layertap.open(path).vectors(2)


@pytest.mark.parametrize(("folder", "read"), [("stats", "stats"), ("records", "records"), ("checks", "rows")])
def test_the_smaller_files_are_checked_too(wide, tmp_path, folder, read):
    (file,) = (path := shutil.copytree(wide["arrow"].path, tmp_path / "store")).glob(f"{folder}/*")
    content = bytearray(file.read_bytes())
    content[0 if folder == "checks" else len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(layertap.InputError, match="fails its checksum"):
        getattr(layertap.open(path), read)
    assert layertap.info(path, verify=True).damaged_parts == (0,)


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_no_damage_to_a_files_description_gets_past(wide, tmp_path, format):
    (file,) = (path := shutil.copytree(wide[format].path, tmp_path / "store")).glob("rows/*")
    content = file.read_bytes()
    for at in range(8, 1200, 23) if format == "arrow" else range(len(content) - 4000, len(content), 53):
        file.write_bytes(content[:at] + bytes([content[at] ^ 0xD5]) + content[at + 1 :])
        with pytest.raises(layertap.InputError, match="to repair it"):
            layertap.open(path).vectors(2)
