import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import layertap
from reference import TREEBANK, random_lines, save_tiny_bert


@pytest.fixture(scope="module", params=["arrow", "parquet"])
def store(request, bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    (folder / "a.conllu").write_text((TREEBANK + "\n") * 20)
    options = {"model": bert, "layers": "0,2,3", "precision": "exact", "part_rows": 40, "format": request.param}
    return layertap.open(layertap.extract(folder / "a.conllu", folder / "store", **options).path)


@pytest.fixture(scope="module")
def train(bert):
    return layertap.Encoder(bert, precision="exact").encode(random_lines(50))


def standardised(vectors, fitted):
    fitted = fitted.astype(np.float64)
    return (vectors - fitted.mean(axis=0)) / fitted.std(axis=0)


@pytest.mark.parametrize("size", [1, 7, 180, 1000])
def test_batches_equal_the_whole(store, size):
    batches = list(store.batches([0, -1], size))
    assert {len(batch.row_numbers) for batch in batches[:-1]} <= {size}
    assert np.concatenate([batch.row_numbers for batch in batches]).tolist() == list(range(180))
    for layer in (0, 3):
        np.testing.assert_array_equal(np.concatenate([batch.vectors[layer] for batch in batches]), store.vectors(layer))


def test_zscore_uses_valid_rows_and_leaves_the_others_zero(store):
    raw, scored = store.vectors(2), store.vectors(2, transform="zscore")
    np.testing.assert_allclose(scored[store.valid], standardised(raw[store.valid], raw[store.valid]), atol=1e-5)
    assert (~store.valid).sum() == 20
    assert not scored[~store.valid].any()


def test_zscore_with_another_stores_statistics(store, train, tmp_path):
    scored = store.vectors(2, transform="zscore", fit_on=train)[store.valid]
    np.testing.assert_allclose(scored, standardised(store.vectors(2)[store.valid], train.vectors(2)), atol=1e-5)
    with pytest.raises(layertap.InputError, match="has no layer 1"):
        train.vectors(1, transform="zscore", fit_on=store.path)
    with pytest.raises(layertap.InputError, match="another model"):
        store.vectors(2, transform="zscore", fit_on=layertap.Encoder(save_tiny_bert(tmp_path, seed=1)).encode("yes"))
    with pytest.raises(layertap.InputError, match="--transform"):
        store.vectors(2, fit_on=train)


def test_views(store):
    upos, record = np.array(store.rows["upos"].to_pylist()), store.rows["record"].to_numpy()
    view, mask = (
        store.select(upos=["NOUN", "X"]).select(sent_id="two"),
        np.isin(upos, ["NOUN", "X"]) & (record % 2 == 1),
    )
    assert view.rows == store.rows.filter(mask)
    assert view.valid.tolist() == store.valid[mask].tolist()
    np.testing.assert_array_equal(view.vectors(3, transform="zscore"), store.vectors(3, transform="zscore")[mask])
    np.testing.assert_allclose(view.stats[3].mean, store.vectors(3)[mask & store.valid].mean(axis=0), atol=1e-5)
    assert (len(store.select(feats=...)), len(store.select(feats=None)), len(store.select(head="0"))) == (20, 160, 40)
    assert store.select(upos="NONE").vectors(0).shape == (0, 32)
    with pytest.raises(layertap.InputError, match=r'no column named "pos".*upos'):
        store.select(pos="NOUN")


@pytest.mark.parametrize("transform", [None, "zscore"])
def test_stats_equal_the_mean_cosine_over_all_pairs(store, transform):
    vectors = store.vectors(3, transform=transform)[store.valid].astype(np.float64)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    first, second = np.triu_indices(len(units), 1)
    contributions = (units[first] * units[second]).mean(axis=0)
    result = layertap.stats(store, layers=-1, transform=transform, top=2)
    (layer,) = result.layers
    assert (result.rows, layer.layer) == (160, 3)
    assert layer.anisotropy == pytest.approx(contributions.sum())
    assert layer.mean_norm == pytest.approx(np.linalg.norm(vectors, axis=1).mean())
    assert [dimension.dim for dimension in layer.top_dims] == np.argsort(-contributions)[:2].tolist()
    assert layer.top_dims[0].share == pytest.approx(contributions.max() / contributions.sum())


def test_stats_where(store):
    assert layertap.stats(store, where={"upos": "NOUN"}).rows == 40
    assert layertap.stats(store.path, where=["upos=NOUN", "upos=VERB", "newdoc_id"]).rows == 40
    with pytest.raises(layertap.InputError, match="--where"):
        layertap.stats(store, where="upos=NONE")


def test_reading_one_parquet_layer_does_not_read_the_others(bert, write, tmp_path):
    store = layertap.extract(write("a.txt", "the cat"), tmp_path / "store", model=bert, format="parquet")
    expected = store.vectors(2)
    (part,) = (store.path / "rows").iterdir()
    group = pq.read_metadata(part).row_group(0)
    with part.open("r+b") as file:
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema.startswith("layer_1"):
                file.seek(column.data_page_offset)
                file.write(b"\xff" * column.total_compressed_size)
    np.testing.assert_array_equal(store.vectors(2), expected)
    with pytest.raises(layertap.InputError, match="Cannot read"):
        store.vectors(1)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of bytes read")
def test_reading_one_arrow_layer_does_not_read_the_others(bert, write, tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    store = layertap.extract(write("a.txt", "the cat\n" * 4000), tmp_path / "store", model=bert, precision="exact")
    store.vectors(0)
    before = bytes_read()
    assert len(store.vectors(2)) == len(store.rows)
    assert bytes_read() - before < 8000 * 32 * 4


def test_a_newer_format_is_refused(store, tmp_path):
    manifest = shutil.copytree(store.path, tmp_path / "copy") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(layertap.InputError, match=r"format 99.*Upgrade"):
        layertap.open(manifest.parent)


@pytest.mark.parametrize("texts", [[], [3], [["a", None]], ["\ud800"], [b"bytes"]])
def test_the_encoder_refuses_what_is_not_text(bert, texts):
    with pytest.raises(layertap.InputError):
        layertap.Encoder(bert).encode(texts)


def test_negative_layers_work_everywhere(store):
    assert store.stats[-1] is store.stats[3]
    np.testing.assert_array_equal(next(store.batches(-2, 1000)).vectors[-2], store.vectors(2))
    with pytest.raises(KeyError):
        store.stats[-3]


def test_a_store_can_be_sent_to_another_process(store):
    view = store.select(upos="NOUN")
    expected = view.vectors(2, transform="zscore"), view.stats[-1].mean
    copy = pickle.loads(pickle.dumps(view))
    np.testing.assert_equal((copy.vectors(2, transform="zscore"), copy.stats[-1].mean), expected)


def test_an_open_store_never_reads_another_in_its_place(bert, write, tmp_path, monkeypatch):
    corpus = write("a.txt", "the otters")
    monkeypatch.chdir(tmp_path)
    store = layertap.extract(corpus, "store", model=bert)
    expected = store.vectors(1)
    monkeypatch.chdir(bert)
    layertap.extract(corpus, store.path, model=bert, overwrite=True)
    np.testing.assert_array_equal(store.vectors(1), expected)
    layertap.extract(corpus, store.path, model=bert, overwrite=True, pool="max")
    with pytest.raises(layertap.InputError, match="replaced"):
        store.vectors(1)


def test_a_constant_layer_has_no_anisotropy_once_z_scored(bert):
    store = layertap.Encoder(bert, unit="sentence", pool="cls").encode(random_lines(9))
    assert layertap.stats(store, layers=0, transform="zscore").layers[0].anisotropy == 0


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("stores/format-*")), ids=lambda path: path.name)
def test_released_formats_open_whole(path):
    store = layertap.open(path)
    assert store.rows["text"].to_pylist() == ["Otters", "do", "n't", "eat", ".", "The", "\u00ad", "mouse", "ran"]
    assert store.rows["head"].to_pylist() == [4, 4, 4, 0, 4, 3, 3, 4, 0]
    assert store.records["sent_id"].to_pylist() == ["one", "two"]
    assert layertap.info(store).counts.dropped == 1
    assert layertap.info(path, verify=True).damaged_parts == ()
    expected = np.load(path.parent / "vectors.npy")
    for layer, vectors in zip(store.layers, expected, strict=True):
        np.testing.assert_allclose(store.vectors(layer), vectors, atol=5e-3)
        np.testing.assert_allclose(store.stats[layer].mean, vectors[store.valid].mean(axis=0), atol=5e-3)


def test_a_released_store_with_sites_and_ablations_opens_whole():
    store = layertap.open(path := Path(__file__).parents[1] / "stores/sites-of-format-1")
    info = layertap.info(path, verify=True)
    assert (info.damaged_parts, info.options["ablate"], info.options["seed"]) == ((), ("order", "head-zero:1.0"), 2)
    with np.load(path.parent / "sites.npz") as expected:
        assert store.sites == tuple(expected)
        for site in store.sites:
            np.testing.assert_array_equal(store.at(site).vectors(1), expected[site])


def test_the_documented_examples_run(bert, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.conllu", "test.conllu"):
        write(name, TREEBANK)
    layertap.extract("test.conllu", "dev.store", model=bert)
    monkeypatch.setattr("layertap_engine.models.loading.load.locate", lambda name, revision: (bert, None))
    names = {"layertap": layertap}
    for page in ("python.md", "design/store.md"):
        for example in re.findall(
            r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / page).read_text(), re.S
        ):
            exec(example, names)
    assert (len(names["X"]), len(names["y"]), len(names["table"]), len(names["store"])) == (8, 8, 9, 7)
    for example in re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/features.md").read_text(), re.S
    ):
        exec(example, names)
    assert (names["X_test"].shape, names["vectors"].shape) == ((6, 64), (8, 32))


def test_stats_combine_layers(treebank):
    store = treebank()
    (combined,) = layertap.stats(store, layers="1-2", combine="sum", where="upos=NOUN").layers
    nouns = store.select(upos="NOUN")
    norms = np.linalg.norm(nouns.vectors(1) + nouns.vectors(2), axis=1)
    assert (combined.layer, combined.mean_norm) == ("sum(1-2)", pytest.approx(norms.mean()))


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [
        (r'"rows": \d+', '"rows": "5"', "parts[0].rows"),
        (r'"rows": \d+', '"rows": -5', "parts[0].rows"),
        (r'"layers": \[.*?\]', '"layers": "all"', "options.layers"),
        (r'"layers": \[.*?\]', '"layers": []', "options.layers"),
        (r'"layers": \[.*?\]', '"layers": [99]', "options.layers"),
        (r'"unit": "word"', '"unit": "clause"', "options.unit"),
        (r'"unit": "word"', '"unit": "span"', "--spans"),
        (r'"unit": "word"', '"unit": "word", "later": true', "unknown field `later`"),
        (r'"format": 2', '"format": "2"', "format"),
        (r'"format": 2', '"format": 0', "format"),
        (r'"backend": "\w+",', "", "`backend`"),
    ],
)
def test_an_edited_manifest_is_refused_by_its_field(store, cli, tmp_path, old, new, place):
    manifest = shutil.copytree(store.path, tmp_path / "copy") / "manifest.json"
    manifest.write_text(re.sub(old, new, manifest.read_text(), count=1, flags=re.S))
    result = cli("info", manifest.parent)
    assert (result.code, place in result.err, "Restore it" in result.err) == (2, True, True)


@pytest.mark.parametrize("edit", [{"counts": {"rows": "5"}}, {"files": {}}, {"files": {"../rows": 1}}])
def test_a_part_with_an_edited_marker_is_missing(store, tmp_path, edit):
    marker = shutil.copytree(store.path, tmp_path / "copy") / "done/part-00000000.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | edit))
    assert layertap.info(tmp_path / "copy").missing_parts == (0,)


def test_a_later_release_opens_an_earlier_format(store, monkeypatch):
    monkeypatch.setattr("layertap_engine.store.state.FORMAT_VERSION", 99)
    assert layertap.open(store.path).rows == store.rows
