import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import layertap
from hooked import SITES, hooked, save_tiny_gpt2
from layertap_kernels.tiles import usable_tiles
from reference import TEXTS, load, worst_error
from tiny import NEWER, fed_ids

BACKENDS = [("onnx", "exact", 1e-5), ("torch", "exact", 1e-5), ("native", "fast", 2e-3)]


@pytest.fixture(scope="module")
def models(bert, tmp_path_factory):
    return {"bert": bert, "gpt2": save_tiny_gpt2(tmp_path_factory.mktemp("gpt2"), bert)}


@pytest.fixture(scope="module")
def store(treebank):
    return treebank(60, sites="all")


def assert_matches(store, expected, limit):
    for site in SITES:
        found = store.at(site)
        assert worst_error(np.stack([found.vectors(layer) for layer in found.layers]), expected[site]) < limit, site


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize(("backend", "precision", "limit"), BACKENDS)
@pytest.mark.parametrize("ablate", [(), ("position", "head-uniform:1.2", "head-zero:2.0", "head-zero:3.3")])
def test_sites_and_ablations_equal_transformers_with_hooks(models, family, backend, precision, limit, ablate):
    if backend == "native" and not usable_tiles():
        pytest.skip("needs AVX2")
    options = {"backend": backend, "precision": precision, "unit": "token", "special": "keep"}
    store = layertap.Encoder(models[family], sites="all", ablate=ablate, **options).encode(TEXTS)
    each = [hooked(models[family], load(models[family])[0](text).input_ids, ablate) for text in TEXTS]
    assert_matches(store, {site: np.hstack([one[site] for one in each]) for site in SITES}, limit)
    assert (layertap.info(store).backend, layertap.info(store).options["ablate"]) == (backend, ablate)


@pytest.mark.parametrize("family", NEWER)
@pytest.mark.parametrize(("backend", "precision", "limit"), BACKENDS)
@pytest.mark.parametrize("ablate", [(), ("position", "head-uniform:1.2", "head-zero:2.0")])
def test_so_do_those_of_the_newer_families(tiny, family, backend, precision, limit, ablate):
    if backend == "native" and not usable_tiles():
        pytest.skip("needs AVX2")
    options = {"backend": backend, "precision": precision, "unit": "token", "special": "keep"}
    store = layertap.Encoder(tiny(family), sites="all", ablate=ablate, **options).encode(TEXTS)
    each = [hooked(tiny(family), fed_ids(tiny(family), text), ablate) for text in TEXTS]
    assert_matches(store, {site: np.hstack([one[site] for one in each]) for site in SITES}, limit)


@pytest.mark.parametrize("family", NEWER)
def test_random_weights_are_the_same_on_every_back_end(tiny, family):
    options = {"ablate": "weights", "seed": 1, "layers": 2, "unit": "sentence", "pool": "last"}
    fast, exact = (
        layertap.Encoder(tiny(family), precision=own, **options).encode(TEXTS).vectors(2) for own in ("fast", "exact")
    )
    trained = layertap.Encoder(tiny(family), **options | {"ablate": ()}).encode(TEXTS).vectors(2)
    assert worst_error(fast[None], exact[None]) < 2e-3 < 0.5 < worst_error(fast[None], trained[None])


def test_what_needs_a_table_of_positions_is_refused(tiny, tmp_path):
    with pytest.raises(layertap.InputError, match="no position embeddings"):
        layertap.position(model=tiny("llama"))
    with pytest.raises(layertap.InputError, match="positions inside its attention"):
        layertap.finetune(
            [{"text": "a", "y": 1}], target="y", model=tiny("modernbert"), output=tmp_path / "a", ablate="position"
        )


def test_a_pretrained_model_keeps_the_limit_at_every_site(pretrained):
    model = pretrained("sentence-transformers/all-MiniLM-L6-v2")
    store = layertap.Encoder(model, sites="all", unit="token", special="keep").encode(TEXTS)
    each = [hooked(model, load(model)[0](text).input_ids) for text in TEXTS]
    assert_matches(store, {site: np.hstack([one[site] for one in each]) for site in SITES}, 2e-3)


def test_other_sites_leave_the_layers_as_they_are(store, treebank):
    np.testing.assert_array_equal(store.vectors(3), treebank(60).vectors(3))
    assert store.rows.equals(treebank(60).rows)
    assert (store.sites, store.at("neurons").layers, store.at("neurons").width) == (SITES, (1, 2, 3), 80)


def test_a_store_may_hold_one_site_alone(treebank, store):
    alone = treebank(60, sites="neurons", layers="0,2", format="parquet", pool="endpoints")
    assert pq.read_schema(next((alone.path / "rows").iterdir())).names[-1] == "neurons_2"
    assert (alone.layers, alone.vectors(2).shape, alone.stats[2].mean.shape) == ((2,), (len(store), 160), (160,))


def test_statistics_and_transforms_are_those_of_the_site(store, cli):
    result = json.loads(cli("stats", store.path, "--sites", "neurons,layer", "--layers", "0-1", "--json").out)
    assert [(one["site"], one["layer"]) for one in result["layers"]] == [("layer", 0), ("layer", 1), ("neurons", 1)]
    neurons = store.select(upos="NOUN").at("neurons")
    everything = store.at("neurons").vectors(1)
    assert result["layers"][2]["mean_norm"] == pytest.approx(np.linalg.norm(everything, axis=1).mean(), rel=1e-3)
    expected = (neurons.vectors(1) - everything.mean(axis=0)) / everything.std(axis=0)
    np.testing.assert_allclose(neurons.vectors(1, transform="zscore", fit_on=store), expected, atol=5e-3)
    assert "neurons 1" in cli("stats", store.path, "--sites", "all").out


def test_a_probe_reads_each_site(store, treebank, tmp_path):
    options = {"target": "upos", "layers": 2, "quiet": True}
    both = layertap.probe(store, sites="layer,neurons", conditional=True, predictions=tmp_path / "a.parquet", **options)
    alone = [layertap.probe(own, **options).layers[0] for own in (treebank(60), treebank(60, sites="neurons"))]
    assert [(one.site, one.h_t_given_r) for one in both.layers] == [(one.site, one.h_t_given_r) for one in alone]
    assert pq.read_table(tmp_path / "a.parquet")["site"].unique().to_pylist() == ["layer", "neurons"]


def test_exports_name_their_sites(store, tmp_path):
    layertap.convert(store, tmp_path / "a.npz", to="npz", sites="mlp_out,neurons", layers="0,3", quiet=True)
    arrays = np.load(tmp_path / "a.npz")
    for site in ("mlp_out", "neurons"):
        np.testing.assert_array_equal(arrays[f"{site}_3"], store.at(site).vectors(3))
    with pytest.raises(layertap.InputError, match="one stack of layers"):
        layertap.convert(store, tmp_path / "a.hdf5", to="neurox", sites="all")


def test_every_study_takes_sites(store):
    options = {"sites": "attn_out,neurons", "layers": 3, "quiet": True}
    expected = [one.anisotropy for one in layertap.stats(store, sites="attn_out,neurons", layers=3).layers]
    assert [one.anisotropy for one in layertap.geometry(store, **options).layers] == pytest.approx(expected, abs=1e-4)
    assert layertap.compare(store, store, **options).first_layers == ("attn_out 3", "neurons 3")
    found = layertap.senses(store, word="fish", target="upos", test=store, sentence="the fish", **options)
    assert [one.site for one in found.layers] == ["attn_out", "neurons"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sites heads", "Write all, or some of"),
        ("--sites neurons --layers 0", "layer 0 has none"),
        ("--sites neurons --backend transformers", "gives only layers"),
    ],
)
def test_a_site_that_cannot_be_had_is_refused(cli, bert, write, tmp_path, flags, message):
    result = cli("extract", write("a.txt", "yes"), "-o", tmp_path / "a", "--model", bert, *flags.split())
    assert (result.code, message in result.err) == (2, True)


def test_a_missing_site_names_the_command_that_makes_it(cli, treebank):
    assert "--sites layer,neurons" in cli("stats", treebank(60).path, "--sites", "neurons").err


def test_a_control_with_a_pinned_layer_keeps_the_site(store):
    options = {"target": "upos", "layers": 2, "sites": "neurons", "quiet": True}
    (layer,) = layertap.probe(store, control=f"store:{store.path}@2", **options).layers
    assert layer.controls[0].gain == 0


def test_layer_0_alone_has_one_site(bert):
    assert layertap.Encoder(bert, layers=0, sites="all").encode("yes").sites == ("layer",)
