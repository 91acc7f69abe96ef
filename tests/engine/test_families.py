"""Every family against transformers, with random weights and a tiny tokenizer of the right kind."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, strategies as st
from tokenizers import Tokenizer

import layertap
from layertap_engine.backends.onnx.backend import import_runtime
from reference import TEXTS, all_layers, hidden_states, load, random_lines, randomise, words_of, worst_error
from tiny import CONTROL, FAMILIES, FAST, NEWER, fed_ids, ids_of


def encode(model, texts=TEXTS, **options):
    return layertap.Encoder(model, unit="token", special="keep", **options).encode(texts)


def expected_states(folder, texts=TEXTS, ids=fed_ids):
    return np.concatenate([hidden_states(folder, ids(folder, text)) for text in texts], axis=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_sharded_models_with_heads_equal_transformers(tiny, family, caplog):
    folder, expected = tiny(family), expected_states(tiny(family))
    assert len(list(folder.glob("*.safetensors"))) > 1
    exact, fast = encode(folder, precision="exact"), encode(folder)
    assert worst_error(all_layers(exact), expected) < 1e-5
    assert worst_error(all_layers(fast), expected) < 2e-3
    assert worst_error(all_layers(encode(folder, layers=1, precision="exact")), expected[1:2]) < 1e-5
    assert layertap.info(exact).backend == ("onnx" if family in FAST else "transformers")
    assert ("transformers back end" in caplog.text) == (family not in FAST)


LONG = [" ".join(random_lines(90)), *TEXTS]
LINEAR = {"rope_type": "linear", "factor": 8.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def rewritten(source, folder, **changes):
    """With those keys of its config.json changed, or else removed."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    return folder


@pytest.mark.parametrize("family", NEWER)
@pytest.mark.parametrize(("backend", "limit"), [("native", 2e-3), ("onnx", 1e-5), ("torch", 1e-5)])
def test_long_and_short_inputs_together(tiny, family, backend, limit):
    """The long one spans several of every back end's blocks."""
    folder = tiny(family, max_position_embeddings=2000, gain=0.6)
    store = encode(folder, LONG, backend=backend, precision="fast" if backend == "native" else "exact")
    assert max(store.rows["position"].to_pylist()) > 530
    assert worst_error(all_layers(store), expected_states(folder, LONG)) < limit


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"is_causal": False}),
        ("llama", {"is_causal": False}),
        ("mistral", {"is_causal": False}),
        ("mistral", {"sliding_window": None}),
        ("llama", {"rope_parameters": ..., "rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("llama", {"rope_parameters": ..., "rope_scaling": {"type": "dynamic", "factor": 3.0}}),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 100, "original_max_position_embeddings": 32}}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 25}}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 2, "attention_factor": 1.5}}),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen2", {"layer_types": ..., "max_window_layers": 0}),
        ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "relu"}),
        ("gpt_neox", {"rope_parameters": ..., "rotary_emb_base": 30, "rotary_pct": 1.0}),
        ("modernbert", {"rope_parameters": ..., "global_rope_theta": 9, "local_rope_theta": 3}),
        ("modernbert", {"layer_types": ..., "global_attn_every_n_layers": 1, "hidden_activation": "silu"}),
        ("t5", {"relative_attention_max_distance": 20}),
        ("gemma2", {"attn_logit_softcapping": None, "layer_types": ...}),
        ("gemma3_text", {"layer_types": ..., "sliding_window_pattern": 2}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"rope_parameters": ..., "rope_local_base_freq": 7, "rope_theta": 30, "rope_scaling": LINEAR}),
        ("esm", {"token_dropout": False}),
        ("t5", {"dense_act_fn": "gelu_new"}),
    ],
)
def test_settings_that_change_the_arithmetic_are_followed(tiny, tmp_path, family, changes):
    folder = rewritten(tiny(family), tmp_path, **changes)
    exact = encode(folder, precision="exact")
    expected = expected_states(folder, ids=fed_ids if changes.get("is_causal", True) else ids_of)
    assert layertap.info(exact).backend == "onnx"
    assert worst_error(all_layers(exact), expected) < 1e-5
    assert worst_error(all_layers(encode(folder)), expected) < 2e-3


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
        ("modernbert", {"attention_bias": True, "mlp_bias": True, "norm_bias": True}),
        ("gpt_neox", {"attention_bias": False}),
        ("albert", {"num_hidden_groups": 2, "num_hidden_layers": 5, "embedding_size": 32}),
        ("gemma2", {"attention_bias": True}),
        ("olmo2", {"attention_bias": True}),
        ("t5", {"feed_forward_proj": "gated-gelu", "relative_attention_num_buckets": 8}),
    ],
)
def test_optional_weights(tiny, family, settings):
    folder = tiny(family, **settings)
    for options, limit in (({"precision": "exact"}, 1e-5), ({}, 2e-3)):
        assert worst_error(all_layers(encode(folder, **options)), expected_states(folder)) < limit


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("llama", "hidden_act", "mish"),
        (
            "llama",
            "rope_scaling",
            {"rope_type": "longrope", "factor": 2.0, **dict.fromkeys(["short_factor", "long_factor"], (2, 3, 4, 5))},
        ),
    ],
)
def test_a_setting_that_only_transformers_has_is_left_to_it(tiny, tmp_path, family, key, value, caplog):
    folder = rewritten(tiny(family), tmp_path, **{key: value})
    assert worst_error(all_layers(encode(folder, precision="exact")), expected_states(folder)) < 1e-5
    assert f"transformers back end ({key[:4]}" in caplog.text


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("roberta", {"position_embedding_type": "relative_key", "hidden_act": "mish"}),
        ("rembert", {"position_embedding_type": "relative_key_query"}),
        ("llama", {"rope_interleaved": True}),
        ("llama", {"partial_rotary_factor": 0.5}),
    ],
)
def test_a_setting_that_transformers_would_pass_over_is_refused(tiny, tmp_path, family, changes):
    folder, key = rewritten(tiny(family), tmp_path, **changes), next(iter(changes))
    with pytest.raises(layertap.InputError, match=key):
        layertap.Encoder(folder)
    with pytest.raises(layertap.InputError, match=key):
        layertap.Encoder(load(folder)[1], tokenizer=load(folder)[0])


@pytest.mark.parametrize(
    ("family", "words", "head"),
    [
        ("gpt2", "transformer.wte.weight", "lm_head.weight"),
        ("llama", "model.embed_tokens.weight", "lm_head.weight"),
        ("roberta", "roberta.embeddings.word_embeddings.weight", "lm_head.decoder.weight"),
        ("modernbert", "model.embeddings.tok_embeddings.weight", "decoder.weight"),
    ],
)
def test_tied_embeddings_that_are_saved_as_the_head(tiny, tmp_path, family, words, head):
    weights = {}
    for file in tiny(family).iterdir():
        if file.suffix == ".safetensors":
            weights |= safetensors.torch.load_file(file)
        elif "index" not in file.name:
            shutil.copy(file, tmp_path)
    weights[head] = weights.pop(words)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    assert worst_error(all_layers(encode(tmp_path, precision="exact")), expected_states(tiny(family))) < 1e-5


def test_t5_is_stored_as_float32_and_a_store_in_float16_goes_on(tiny, tmp_path):
    assert layertap.info(encode(tiny("t5"))).options["dtype"] == "float32"
    layertap.extract(TEXTS, tmp_path, model=tiny("t5"), backend="transformers", dtype="float16", plan=True)
    info = layertap.info(layertap.extract(TEXTS, tmp_path, model=tiny("t5")))
    assert (info.complete, info.backend, info.options["dtype"]) == (True, "transformers", "float16")


@pytest.mark.parametrize("family", ["modernbert", "t5", "qwen3"])
def test_the_export_runs_by_itself(tiny, tmp_path, family):
    session = import_runtime().InferenceSession(layertap.export_onnx(tiny(family), tmp_path))
    ids = np.array(ids_of(tiny(family), TEXTS[1]))
    inputs = {"input_ids": ids, "position_ids": np.arange(len(ids)), "token_type_ids": 0 * ids}
    found = session.run(None, inputs | {"offsets": np.array([0, len(ids)])})
    assert worst_error(np.stack(found), expected_states(tiny(family), TEXTS[1:2], ids_of)) < 1e-5


@pytest.mark.parametrize(("family", "length"), [("roberta", 48), ("mpnet", 48), ("gpt2", 50), ("llama", 50)])
def test_windows_use_every_position_and_no_more(tiny, family, length):
    store = encode(tiny(family), ["cat " * 99])
    assert max(store.rows["position"].to_pylist()) == length - 1


@pytest.mark.parametrize("family", ["roberta", "distilbert"])
def test_pairs_for_models_without_segments(tiny, family):
    folder = tiny(family)
    store = layertap.Encoder(folder, unit="token", special="keep").encode(
        [{"a": "the cat", "b": "yes"}], pair_column="b"
    )
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("the cat", "yes").ids
    assert store.rows["token_id"].to_pylist() == ids
    assert worst_error(all_layers(store), hidden_states(folder, ids)) < 2e-3


@pytest.fixture(scope="module", params=["distilbert", "roberta", "gpt2", "xlm-roberta"])
def encoder(request, tiny):
    return layertap.Encoder(tiny(request.param), layers=0, max_length=12, precision="exact")


def test_a_typed_control_token_is_text(encoder):
    tokenizer = encoder._extractor.model.tokenizer
    for text in [*CONTROL, "\uff1cs\uff1e"]:
        pieces = tokenizer.strings(tokenizer([f"a {text} b"], special=False).ids)
        assert len(pieces) > 3 or not text.isascii()
        assert not {"<s>", "</s>", "<pad>", "<mask>"} & set(pieces)


@given(st.lists(st.text(), min_size=1, max_size=4), st.lists(st.text(), max_size=6))
def test_every_word_of_any_text_has_one_row(encoder, texts, words):
    store = encoder.encode([*texts, words])
    sources = [*texts, " ".join(words)]
    for row in store.rows.to_pylist():
        assert sources[row["record"]][row["start"] : row["end"]] == row["text"]
    *found, given_words = words_of(store)
    assert given_words == words
    for text, own in zip(texts, found, strict=True):
        assert "".join("".join(own).split()) == "".join(text.split())
    assert store.vectors(0).any(axis=1).tolist() == store.valid.tolist()
    tokens = encoder._extractor.model.tokenizer(sources, special=False)
    for row in store.rows.to_pylist():
        own = slice(*tokens.offsets[row["record"] : row["record"] + 2])
        overlapping = np.minimum(tokens.ends[own], row["end"]) > np.maximum(tokens.starts[own], row["start"])
        assert row["n_tokens"] >= overlapping.sum()
        assert (row["n_tokens"] > 0) == overlapping.any()


def test_an_old_checkpoint_with_pickled_weights_and_no_tokenizer_json(tiny, tmp_path):
    folder = tiny("roberta")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(tmp_path))
    torch.save(load(folder)[1].state_dict(), tmp_path / "pytorch_model.bin")
    np.testing.assert_array_equal(all_layers(encode(tmp_path)), all_layers(encode(folder)))


def test_pickled_weights_of_eight_bits_are_refused(tiny, tmp_path):
    shutil.copytree(tiny("qwen3"), tmp_path, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    weights = load(tiny("qwen3"))[1].state_dict()
    torch.save({name: one.to(torch.float8_e4m3fn) for name, one in weights.items()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(layertap.InputError, match="quantised"):
        layertap.Encoder(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("t5", {"relative_attention_max_distance": 8}),
        ("llama", {"rope_parameters": {"rope_theta": None}}),
        ("llama", {"num_key_value_heads": 3}),
    ],
)
def test_settings_that_make_no_sense(tiny, tmp_path, family, changes):
    with pytest.raises(layertap.InputError, match="make no sense"):
        layertap.Encoder(rewritten(tiny(family), tmp_path, **changes))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("family", ["roberta", "rembert", "own code"])
def test_a_models_code_is_never_run(tiny, tmp_path, family):
    source = tiny("rembert" if family == "own code" else family)
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_bytes((source / name).read_bytes())
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(tmp_path / "ran"), protocol=2))
    if family == "own code":
        (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        auto_map = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    with pytest.raises(layertap.InputError):
        layertap.Encoder(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_missing_weight_is_an_error_on_the_transformers_back_end_too(tiny, tmp_path):
    weights = load(tiny("rembert"))[1].state_dict()
    del weights["encoder.embedding_hidden_mapping_in.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_bytes((tiny("rembert") / name).read_bytes())
    with pytest.raises(layertap.InputError, match=r"lacks the weight encoder\.embedding_hidden"):
        layertap.Encoder(tmp_path)


def test_a_live_module_runs_with_its_hooks_and_is_left_as_found(bert, tmp_path):
    tokenizer = copy.deepcopy(load(bert)[0])
    tokenizer.backend_tokenizer.enable_truncation(3)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(bert).train()
    module.bert.embeddings.eval()
    plain = layertap.extract(TEXTS, tmp_path / "store", model=module, tokenizer=tokenizer, precision="exact")
    assert worst_error(all_layers(plain), all_layers(layertap.Encoder(bert, precision="exact").encode(TEXTS))) < 1e-5
    module.bert.encoder.layer[1].output.register_forward_hook(lambda part, inputs, output: output * 2)

    def state():
        parts = [(part.training, list(part._forward_hooks), sorted(vars(part))) for part in module.modules()]
        return parts, tokenizer.backend_tokenizer.to_str(), module.config.to_dict(), torch.get_num_threads()

    before = state()
    hooked = layertap.Encoder(module, tokenizer=tokenizer, precision="exact").encode(TEXTS)
    assert state() == before
    np.testing.assert_allclose(hooked.vectors(2), 2 * plain.vectors(2), atol=1e-5)
    with pytest.raises(layertap.InputError, match="hooks"):
        layertap.extract(TEXTS, tmp_path / "store", model=module, tokenizer=tokenizer, precision="exact")
    with pytest.raises(layertap.InputError, match="tokenizer="):
        layertap.Encoder(module)


def test_the_text_model_of_a_multimodal_gemma(tiny, tmp_path):
    text = transformers.AutoConfig.from_pretrained(tiny("gemma3_text"))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    randomise(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny("gemma3_text")).save_pretrained(tmp_path)
    store = encode(tmp_path, precision="exact", score="surprisal")
    assert layertap.info(store).backend == "onnx"
    assert worst_error(all_layers(store), expected_states(tmp_path)) < 1e-5


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_states_that_outgrow_float16_are_stored_as_float32(tiny, tmp_path, backend):
    model = copy.deepcopy(load(tiny("gemma3_text"))[1])
    model.layers[0].post_feedforward_layernorm.weight.data[3] = 1e5
    model.save_pretrained(tmp_path)
    load(tiny("gemma3_text"))[0].save_pretrained(tmp_path)
    chosen = [layertap.info(encode(tmp_path, backend=backend, layers=layers)).options["dtype"] for layers in ("all", 2)]
    assert chosen == ["float32", "float16"]
    assert worst_error(all_layers(encode(tmp_path, backend=backend)), expected_states(tmp_path)) < 2e-3


def test_a_model_with_its_own_code_runs_as_a_standard_one_only_when_asked(tiny, tmp_path):
    folder = rewritten(tiny("qwen2"), tmp_path, auto_map={"AutoModel": "own.BidirectionalModel"})
    with pytest.raises(layertap.InputError, match=r"its own code.*--backend transformers"):
        layertap.Encoder(folder)
    found = all_layers(encode(folder, backend="transformers", precision="exact"))
    assert worst_error(found, expected_states(tiny("qwen2"))) < 1e-5
