"""--lens, --steer, --ablate direction and probe --directions, against transformers with hooks and against NumPy."""

import copy
import hashlib
import json
import math

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
import transformers
from sklearn.linear_model import Ridge

import layertap
from layertap_engine.backends.native import mixed_precision
from reference import TEXTS, all_layers, random_lines, worst_error
from tiny import FAMILIES, fed_ids

BACKENDS = [("onnx", "exact", 2e-5), ("torch", "exact", 2e-5), ("auto", "fast", 2e-3)]
FINAL_NORMS = {"gpt2": "ln_f", "llama": "norm", "gemma2": "norm"}


def with_head(folder):
    loader = FAMILIES[transformers.AutoConfig.from_pretrained(folder).model_type][1]
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def causal_ids(folder, text):
    ids = fed_ids(folder, text)
    return ids[:-1] if ids[0] == 0 else ids  # no score needs the closing token


def bits_of(logits, ids):
    return (-logits.double().log_softmax(-1)[np.arange(len(ids) - 1), ids[1:]] / math.log(2)).tolist()


@pytest.mark.parametrize(("backend", "precision", "limit"), BACKENDS)
@pytest.mark.parametrize("family", FINAL_NORMS)
def test_the_lens_equals_transformers(tiny, family, backend, precision, limit):
    folder = tiny(family, gain=0.8)
    model, tokenizer = with_head(folder), transformers.AutoTokenizer.from_pretrained(folder)
    norm, cap = getattr(model.base_model, FINAL_NORMS[family]), getattr(model.config, "final_logit_softcapping", None)
    options = {"unit": "token", "score": "surprisal", "lens": True, "backend": backend, "precision": precision}
    rows = layertap.Encoder(folder, **options).encode(TEXTS).rows
    assert rows["surprisal_2"] == rows["surprisal"]
    for layer in range(3):
        expected, predicted = [], []
        for ids in (causal_ids(folder, text) for text in TEXTS):
            with torch.no_grad():
                states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[layer][0]
                logits = model.lm_head(norm(states) if layer < 2 else states)
            logits = cap * torch.tanh(logits / cap) if cap else logits
            expected += bits_of(logits, ids)
            predicted += tokenizer.convert_ids_to_tokens(logits[:-1].argmax(1))
        np.testing.assert_allclose(rows[f"surprisal_{layer}"], expected, atol=20 * limit)
        assert np.mean(np.equal(rows[f"prediction_{layer}"].to_pylist(), predicted)) >= 1 - 10 * limit


def test_a_words_lens_sums_its_tokens_and_predicts_its_first(tiny):
    options = {"score": "pll", "lens": True, "layers": "0,1", "precision": "exact"}
    rows = [{"text": "Otters eat", "prediction_1": "mine"}]
    words, tokens = (layertap.Encoder(tiny("roberta"), unit=unit, **options).encode(rows) for unit in ("word", "token"))
    assert "surprisal_2" not in words.rows.column_names
    assert words.records["input_prediction_1"].to_pylist() == ["mine"]
    first = tokens.select(word_index=0).rows
    assert len(first) > 1
    assert words.rows["surprisal_1"][0].as_py() == pytest.approx(sum(first["surprisal_1"].to_pylist()), rel=1e-5)
    assert words.rows["prediction_1"][0] == first["prediction_1"][0]


def test_the_summary_gives_the_mean_surprisal(tiny, cli, write, tmp_path):
    flags = "--model", tiny("gpt2"), "--score", "surprisal", "--special", "none"
    printed = cli("extract", write("a.txt", "\n".join(TEXTS)), "-o", tmp_path / "store", *flags).out
    bits = layertap.open(tmp_path / "store").rows["surprisal"].drop_null().to_pylist()
    assert f"{np.mean(bits):.3f} bits a row, over {len(bits)} rows" in printed


def test_the_lens_reads_repaired_states(with_sink, monkeypatch):
    monkeypatch.setattr(mixed_precision, "_LONGER_INPUTS", 0)
    lines, options = random_lines(200, longest=30, seed=5), {"score": "surprisal", "unit": "token", "lens": True}
    fast, exact = (layertap.Encoder(with_sink("gpt2"), precision=p, **options).encode(lines) for p in ("fast", "exact"))
    assert layertap.info(fast).counts.recomputed
    for layer in range(4):
        np.testing.assert_allclose(fast.rows[f"surprisal_{layer}"], exact.rows[f"surprisal_{layer}"], atol=0.03)


def save(path, **vectors):
    safetensors.numpy.save_file({name: np.asarray(one, np.float32) for name, one in vectors.items()}, path)
    return path


@pytest.mark.parametrize(("backend", "precision", "limit"), BACKENDS)
def test_steering_and_ablation_equal_transformers_with_hooks(tiny, tmp_path, backend, precision, limit):
    folder, vectors = tiny("llama", gain=0.8), np.random.default_rng(0).standard_normal((4, 32), np.float32)
    removed, added = dict(zip((0, 1), vectors[:2], strict=True)), dict(zip((1, 2), vectors[2:], strict=True))
    model, states = copy.deepcopy(with_head(folder)), [[], [], []]

    def edit(layer, x):
        if layer in removed:
            unit = torch.tensor(removed[layer] / np.linalg.norm(removed[layer]))
            x = x - (x @ unit)[..., None] * unit
        x = x - 0.5 * torch.tensor(added.get(layer, 0.0))
        states[layer].append(x[0, 1:].numpy())
        return x

    for layer, part in enumerate((model.model.embed_tokens, model.model.layers[0], model.model.norm)):
        part.register_forward_hook(lambda _, given, out, layer=layer: edit(layer, out))
    expected = []
    for ids in (causal_ids(folder, text) for text in TEXTS):
        with torch.no_grad():
            expected += bits_of(model(torch.tensor([ids])).logits[0], ids)
    files = [
        save(tmp_path / name, **{f"layer_{layer}": one for layer, one in chosen.items()})
        for name, chosen in (("Removed.safetensors", removed), ("added.safetensors", added))
    ]
    options = {"ablate": f"direction:{files[0]}", "steer": f"{files[1]}:-0.5", "backend": backend}
    store = layertap.Encoder(folder, unit="token", score="surprisal", precision=precision, **options).encode(TEXTS)
    assert worst_error(all_layers(store), np.stack(list(map(np.concatenate, states)))) < limit
    np.testing.assert_allclose(store.rows["surprisal"], expected, atol=20 * limit)


def test_a_store_records_its_directions_and_notices_a_change(bert, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    file = save(tmp_path / "d.safetensors", layer_1=np.ones(32))
    store = layertap.extract(TEXTS, "store", model=bert, steer="d.safetensors:2")
    options = json.loads((store.path / "manifest.json").read_text())["options"]
    assert options["direction_hashes"] == [hashlib.sha256(file.read_bytes()).hexdigest()]
    assert f"{file}:2.0" in cli("info", "store").out
    assert not layertap.info("store", audit=True).audit.faults
    save(file, layer_1=-np.ones(32))
    other = layertap.extract(TEXTS, "other", model=bert, steer="d.safetensors:2")
    assert not np.allclose(other.vectors(1), store.vectors(1), atol=1)
    for call in (
        lambda: layertap.info("store", audit=True),
        lambda: layertap.extract(["yes"], "store", append=True),
        lambda: layertap.extract(TEXTS, "store", model=bert, steer="d.safetensors:2"),
        lambda: layertap.open(["store", "other"]),
    ):
        with pytest.raises(layertap.InputError, match="directions"):
            call()


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ({"layer_4": np.ones(32)}, "layer_0 to layer_3"),
        ({"weight": np.ones(32)}, "layer_0 to layer_3"),
        ({"layer_1": np.ones(31)}, "32 wide"),
        ({"layer_1": np.zeros(32)}, "no direction"),
        ({"layer_1": np.full(32, np.nan)}, "NaN"),
        ({}, "no vectors"),
        (b"text", "not a safetensors file"),
        (None, "Cannot read"),
    ],
)
def test_bad_directions_are_refused(bert, tmp_path, vectors, message):
    file = tmp_path / "d.safetensors"
    if vectors is not None:
        file.write_bytes(vectors) if isinstance(vectors, bytes) else save(file, **vectors)
    with pytest.raises(layertap.InputError, match=message):
        layertap.Encoder(bert, ablate=f"direction:{file}")


@pytest.fixture(scope="module")
def labelled(bert):
    """Two targets that layer 2 holds linearly, and a third class."""
    store = layertap.Encoder(bert, precision="exact").encode(random_lines(600))
    truth = np.random.default_rng(0).standard_normal(32)
    values = store.vectors(2) @ truth
    labels = {"size": values, "side": np.where(values > np.median(values), "yes", "no")}
    splits = np.where(
        np.asarray(store.rows["record"]) % 5 < 3,
        "train",
        np.array(["dev", "test"])[np.asarray(store.rows["record"]) % 2],
    )
    return store.with_labels(**labels, three=np.arange(len(store)) % 3, split=splits), truth


def found_direction(store, tmp_path, **flags):
    result = layertap.probe(store, layers=2, split_by="split", directions=tmp_path / "d.safetensors", **flags)
    return safetensors.numpy.load_file(tmp_path / "d.safetensors")["layer_2"], result


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def test_the_difference_of_means_equals_numpy(labelled, tmp_path):
    store = labelled[0]
    yes, no = (store.select(side=side, split="train").vectors(2).mean(axis=0) for side in ("yes", "no"))
    found, _ = found_direction(store, tmp_path, target="side", direction="means")
    np.testing.assert_allclose(found, yes - no, atol=1e-5)
    with safetensors.safe_open(tmp_path / "d.safetensors", "np") as file:
        assert (file.metadata()["from"], file.metadata()["to"]) == ("no", "yes")


@pytest.mark.parametrize("kind", ["means", "probe"])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (2, 10), (-2, -1)])
def test_a_direction_between_two_numbers_points_to_the_higher(labelled, tmp_path, kind, low, high):
    store = labelled[0].with_labels(rating=np.where(np.asarray(labelled[0].rows["side"]) == "yes", high, low))
    found, _ = found_direction(store, tmp_path, target="rating", direction=kind)
    yes, no = (store.select(side=side, split="train").vectors(2).mean(axis=0) for side in ("yes", "no"))
    assert (yes - no) @ found == pytest.approx(found @ found, rel=1e-4)
    with safetensors.safe_open(tmp_path / "d.safetensors", "np") as file:
        assert (file.metadata()["from"], file.metadata()["to"]) == (str(low), str(high))


def test_a_classifiers_direction_sorts_the_raw_vectors_as_the_probe_does(labelled, tmp_path):
    store = labelled[0]
    found, result = found_direction(store, tmp_path, target="side")
    test = store.select(split="test")
    along, is_yes = test.vectors(2) @ found, np.asarray(test.rows["side"]) == "yes"
    best = max(np.mean((along > threshold) == is_yes) for threshold in along)
    assert best >= result.layers[0].accuracy > 0.9
    yes, no = (store.select(side=side, split="train").vectors(2).mean(axis=0) for side in ("yes", "no"))
    assert (yes - no) @ found == pytest.approx(found @ found, rel=1e-4)


def test_a_regressions_direction_equals_scikit_learn(labelled, tmp_path):
    train = labelled[0].select(split="train")
    found, result = found_direction(labelled[0], tmp_path, target="size")
    x = train.vectors(2).astype(np.float64)
    ridge = Ridge(result.layers[0].alpha).fit(x / x.std(axis=0), np.asarray(train.rows["size"]))
    assert cosine(found, ridge.coef_ / x.std(axis=0)) > 0.999


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"target": "three"}, "3 classes"),
        ({"target": "side", "transform": "whiten"}, "without --transform"),
        ({"target": ["side", "size"]}, "one target"),
        ({"target": "side", "probe": "mlp"}, "does not use --directions"),
    ],
)
def test_a_probe_without_one_direction_is_refused(labelled, tmp_path, flags, message):
    with pytest.raises(layertap.InputError, match=message):
        found_direction(labelled[0], tmp_path, **flags)


def test_directions_from_another_model_get_a_warning(bert, tmp_path, caplog):
    vectors = {"layer_1": np.ones(transformers.AutoConfig.from_pretrained(bert).hidden_size, np.float32)}
    for source in (str(bert), "someone/other"):
        safetensors.numpy.save_file(vectors, tmp_path / "d.safetensors", {"model": source})
        layertap.Encoder(bert, steer=tmp_path / "d.safetensors")
        assert ("were found in" in caplog.text) == (source == "someone/other")
