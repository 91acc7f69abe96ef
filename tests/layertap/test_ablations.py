import json
import random

import numpy as np
import pytest
import safetensors.numpy
import transformers

import layertap
from reference import all_layers, hidden_states, load, random_lines, word_vectors, worst_error

SENTENCES = [["the", "otters", "eat", "\u00ad", "fish", "don't", "12%"], ["yes"], ["mice", "and", "the", "cat", "ran"]]
EXACT = {"precision": "exact"}


def in_fed_order(store, record):
    """A record's row numbers, by their place in the model's input."""
    rows = np.flatnonzero(np.equal(store.rows["record"], record) & store.valid)
    return rows[np.argsort(np.asarray(store.rows["position"].take(rows)))]


@pytest.mark.parametrize(("precision", "limit"), [("exact", 1e-5), ("fast", 2e-3)])
def test_without_positions_a_shuffle_only_permutes_the_vectors(pretrained, precision, limit):
    words, order = (
        ["the", "hungry", "otters", "unexpectedly", "caught", "a", "mouse", "."],
        random.Random(0).sample(range(8), 8),
    )
    errors = {}
    for ablate in ("position", ()):
        encoder = layertap.Encoder(
            pretrained("sentence-transformers/all-MiniLM-L6-v2"), ablate=ablate, precision=precision
        )
        plain, shuffled = (all_layers(encoder.encode([own])) for own in (words, [words[at] for at in order]))
        errors[ablate] = worst_error(shuffled, plain[:, order])
    assert errors["position"] < limit < 0.1 < errors[()]


def test_order_runs_the_shuffled_words_and_keeps_the_rows(bert):
    store = layertap.Encoder(bert, ablate="order", seed=3, **EXACT).encode(SENTENCES)
    plain = layertap.Encoder(bert, **EXACT).encode(SENTENCES)
    assert store.rows.drop("position").equals(plain.rows.drop("position"))
    rows = [in_fed_order(store, record) for record in range(3)]
    fed = [store.rows["text"].take(own).to_pylist() for own in rows]
    assert fed[0] != [word for word in SENTENCES[0] if word != "\u00ad"]
    assert worst_error(all_layers(store)[:, np.concatenate(rows)], word_vectors(bert, fed)) < 1e-5
    sentences = layertap.Encoder(bert, ablate="order", seed=3, unit="sentence", pool="last", **EXACT).encode(SENTENCES)
    expected = layertap.Encoder(bert, unit="sentence", pool="last", **EXACT).encode(fed)
    assert worst_error(all_layers(sentences), all_layers(expected)) < 1e-5


def test_a_shuffle_depends_on_the_seed_and_the_record_alone(bert, tmp_path):
    def positions(name, **options):
        store = layertap.extract(lines, tmp_path / name, model=bert, ablate="order", layers=1, quiet=True, **options)
        return store.select(text="mouse").rows["position"].to_pylist()

    lines = random_lines(80)
    assert positions("a") == positions("b", words="mouse", part_rows=5) != positions("c", seed=1)
    manifest = json.loads((tmp_path / "c/manifest.json").read_text())
    assert (manifest["options"]["ablate"], manifest["options"]["seed"]) == (["order"], 1)
    with pytest.raises(layertap.InputError, match=r"--ablate order \(now unset\)"):
        layertap.extract(lines, tmp_path / "a", model=bert, layers=1)


def test_every_order_is_as_likely(bert):
    store = layertap.Encoder(bert, ablate="order", layers=0).encode(["the cat ran"] * 1200)
    counts = np.unique(np.asarray(store.rows["position"]).reshape(-1, 3), axis=0, return_counts=True)[1]
    assert len(counts) == 6
    assert counts.min() > 160


def test_a_pair_is_shuffled_within_each_text_and_across_windows(bert):
    rows = [{"text": "the cat ran and " * 9, "other": "fish eat otters well " * 9}]
    options = {"unit": "token", "special": "keep", "layers": 0, **EXACT}
    plain, shuffled = (
        layertap.Encoder(bert, ablate=["position", *more], **options).encode(rows, pair_column="other")
        for more in ([], ["order"])
    )
    np.testing.assert_allclose(shuffled.vectors(0), plain.vectors(0), atol=1e-5)  # its own token, and its own segment
    assert shuffled.rows["position"] != plain.rows["position"]


def test_context_runs_each_word_alone(bert):
    store = layertap.Encoder(bert, ablate="context", special="keep", **EXACT).encode(SENTENCES)
    words = [word for sentence in SENTENCES for word in sentence]
    special = np.char.startswith(store.rows["text"].to_pylist(), "[")
    assert worst_error(all_layers(store)[:, ~special], word_vectors(bert, [[word] for word in words])) < 1e-5
    assert worst_error(all_layers(store)[:, special][:, :2], hidden_states(bert, load(bert)[0]("").input_ids)) < 1e-5


@pytest.mark.parametrize("ablate", ["order", "context"])
@pytest.mark.parametrize("pool", ["mean", "max", "endpoints"])
def test_a_span_pools_its_own_tokens_wherever_they_went(bert, ablate, pool):
    rows = [{"words": SENTENCES[0], "spans": [[1, 5], [5, 7]]}]
    options = {"ablate": ablate, "layers": 2, **EXACT}
    spans = layertap.Encoder(bert, unit="span", spans="spans", pool=pool, **options).encode(rows).vectors(2)
    tokens = layertap.Encoder(bert, unit="token", **options).encode(rows)
    for span, (first, stop) in zip(spans, rows[0]["spans"], strict=True):
        own = tokens.select(word_index=range(first, stop)).vectors(2)
        pooled = {"mean": own.mean(axis=0), "max": own.max(axis=0), "endpoints": own[[0, -1]].ravel()}
        np.testing.assert_allclose(span, pooled[pool], atol=1e-5)


def test_random_weights_equal_transformers_with_those_weights(bert, tmp_path):
    network = layertap.Encoder(bert, ablate="weights", seed=5)._extractor.running.network
    tensors = network.tables + [one for block in network.blocks for w in block.linears for one in (w.weight, w.bias)]
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(tmp_path)
    transformers.AutoConfig.from_pretrained(bert).save_pretrained(tmp_path)
    safetensors.numpy.save_file({one.name.split("[")[0]: one.load() for one in tensors}, tmp_path / "model.safetensors")
    stores = [layertap.Encoder(bert, ablate="weights", seed=seed, **EXACT).encode(SENTENCES) for seed in (5, 6)]
    assert worst_error(all_layers(stores[0]), word_vectors(tmp_path, SENTENCES)) < 1e-5
    assert worst_error(*map(all_layers, stores)) > 1
    assert network.blocks[0].query.weight.load().std() == pytest.approx(0.02, rel=0.1)
    with pytest.raises(layertap.InputError, match="another model"):
        stores[0].vectors(1, transform="zscore", fit_on=stores[1])


def test_an_ablated_store_is_a_control_also_across_corpora(treebank):
    controls = ",".join(str(treebank(*corpus, ablate="context").path) for corpus in ((150, 0), (40, 1)))
    options = {"target": "upos", "layers": 2, "quiet": True}
    (layer,) = layertap.probe(train=treebank(), test=treebank(40, 1), control=f"store:{controls}", **options).layers
    direct = layertap.probe(train=treebank(ablate="context"), test=treebank(40, 1, ablate="context"), **options)
    assert layer.controls[0].h_t_given_r == pytest.approx(direct.layers[0].h_t_given_r)
    assert layer.controls[0].accuracy < layer.accuracy  # `fish` and `rose` need their context


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ablate heads", "Choose from"),
        ("--ablate head-zero:0.1", "block from 1 to 3"),
        ("--ablate head-uniform:1.4", "head from 0 to 3"),
        ("--ablate order,context", "no order to shuffle"),
        ("--ablate context --unit sentence --pool cls", "Choose another --pool"),
        ("--ablate position --backend transformers", "own back ends"),
    ],
)
def test_an_ablation_that_cannot_be_done_is_refused(cli, bert, write, tmp_path, flags, message):
    result = cli("extract", write("a.txt", "yes"), "-o", tmp_path / "a", "--model", bert, *flags.split())
    assert (result.code, message in result.err) == (2, True)


def test_sentences_that_are_encoded_one_by_one_are_not_shuffled_alike(bert):
    encoder = layertap.Encoder(bert, ablate="order", layers=0)
    orders = {
        str(encoder.encode(f"the cat and the {word} ran").rows["position"]) for word in ("mouse", "fish", "otter")
    }
    assert len(orders) == 3
