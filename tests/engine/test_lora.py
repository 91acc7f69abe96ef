"""LoRA adapters, against peft with the adapter unmerged."""

import json
import math
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import layertap
from reference import TEXTS, all_layers, worst_error
from tiny import FAMILIES, fed_ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(base, folder, family, **settings):
    """Return peft's model. Every weight that it trains has been changed."""
    model = FAMILIES[family][1].from_pretrained(base, dtype=torch.float32)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | settings)).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in adapted.parameters():
            weight.add_(0.1 * torch.randn(weight.shape, generator=generator) * weight.requires_grad)
    adapted.save_pretrained(folder)
    return adapted


def run(adapted, ids):
    with torch.no_grad():
        return adapted(input_ids=torch.tensor([ids]), output_hidden_states=True)


def encode(folder, **options):
    return layertap.Encoder(folder, unit="token", **options).encode(TEXTS)


ALL = {"target_modules": "all-linear"}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", ALL | {"use_rslora": True}),
        ("llama", ALL | {"use_dora": True}),
        ("llama", ALL | {"rank_pattern": {"up_proj": 5}, "alpha_pattern": {r"1\.self_attn\.v_proj": 20, "v_proj": 1}}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"target_modules": ["lm_head", "q_proj"]}),
        ("llama", {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
        ("qwen3", {"modules_to_save": ["lm_head"], "layers_to_transform": [1], "target_modules": ["k_proj"]}),
        ("gemma3_text", {"target_modules": ["embed_tokens", "o_proj"]}),
        ("gpt2", ALL),
        ("gpt2", {"use_dora": True, "bias": "all"}),
        ("gpt_neox", {"bias": "lora_only"}),
        ("roberta", {"target_modules": ["query", "dense"]}),
    ],
    ids=str,
)
def test_an_adapter_equals_peft(tiny, tmp_path, family, settings):
    base = tiny(family, gain=0.7)
    adapted, inputs = save_adapter(base, tmp_path, family, **settings), [fed_ids(base, text) for text in TEXTS]
    outputs = [run(adapted, ids) for ids in inputs]
    expected = np.concatenate([torch.cat(output.hidden_states) for output in outputs], axis=1)
    if "lm_head" not in str(settings):
        assert worst_error(all_layers(encode(base, special="keep", precision="exact")), expected) > 1e-2
    assert worst_error(all_layers(encode(tmp_path, special="keep", precision="exact")), expected) < 1e-5
    if family != "roberta":
        bits = []
        for ids, output in zip(inputs, outputs, strict=True):
            count = len(ids) - 1 - (ids[0] == 0)  # a closing special token has no row
            bits += (-output.logits[0].log_softmax(1)[np.arange(count), ids[1 : count + 1]] / math.log(2)).tolist()
        found = encode(tmp_path, score="surprisal", precision="exact", layers=0).rows["surprisal"]
        np.testing.assert_allclose(found, bits, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_neox", {"target_modules": ["lm_head"]}),
        ("gpt_neox", {"modules_to_save": ["lm_head"]}),
        ("distilbert", ALL | {"bias": "all"}),
        ("distilbert", {"target_modules": ["vocab_projector"]}),
        ("electra", ALL | {"bias": "all"}),
        ("electra", ALL | {"modules_to_save": ["generator_lm_head"]}),
        ("roberta", {"target_modules": ["decoder"], "bias": "lora_only"}),
        ("albert", ALL | {"modules_to_save": ["predictions"]}),
        ("esm", ALL | {"modules_to_save": ["lm_head"]}),
    ],
    ids=str,
)
def test_changes_to_the_head_reach_the_scores(tiny, tmp_path, family, settings):
    """The adapter and the checkpoint may each have another name for the head's weight or its bias."""
    base = tiny(family, gain=0.7)
    adapted, ids = save_adapter(base, tmp_path, family, **settings), fed_ids(base, TEXTS[0])
    if family == "gpt_neox":
        score, logits = "surprisal", run(adapted, ids).logits[0, :-1]
    else:
        masked = (run(adapted, [*ids[:at], 4, *ids[at + 1 :]]).logits[0, at] for at in range(1, len(ids) - 1))
        score, logits = "pll", torch.stack([*masked])
    expected = -logits.log_softmax(1)[np.arange(len(logits)), ids[1 : len(logits) + 1]] / math.log(2)
    options = {"unit": "token", "score": score, "precision": "exact", "layers": 0}
    live = {"tokenizer": transformers.AutoTokenizer.from_pretrained(base)}
    for encoder in (layertap.Encoder(tmp_path, **options), layertap.Encoder(adapted, **live, **options)):
        np.testing.assert_allclose(encoder.encode(TEXTS[0]).rows["surprisal"], expected, atol=1e-4)


@pytest.fixture
def adapter(tiny, tmp_path):
    save_adapter(tiny("llama", gain=0.7), tmp_path / "adapter", "llama", **ALL)
    return tmp_path / "adapter"


def rewrite(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_an_adapter_beside_full_weights_and_on_every_back_end(tiny, adapter):
    expected = encode(adapter, precision="exact")
    assert worst_error(all_layers(encode(adapter)), all_layers(expected)) < 2e-3
    assert worst_error(all_layers(encode(adapter, backend="torch", precision="exact")), all_layers(expected)) < 1e-5
    shutil.copytree(tiny("llama", gain=0.7), adapter, dirs_exist_ok=True)
    rewrite(adapter, base_model_name_or_path="./gone")
    np.testing.assert_array_equal(all_layers(encode(adapter, precision="exact")), all_layers(expected))


def test_an_adapters_settings_are_part_of_the_models_hash(adapter, tmp_path):
    layertap.extract(TEXTS, tmp_path / "store", model=adapter)
    rewrite(adapter, lora_alpha=1)
    with pytest.raises(layertap.InputError, match="model"):
        layertap.extract(TEXTS, tmp_path / "store", model=adapter)


def test_an_adapter_on_the_hub_is_fetched_with_its_base(tiny, adapter, tmp_path, monkeypatch):
    expected, sources = all_layers(encode(adapter)), {"org/adapter": adapter, "org/base": tiny("llama", gain=0.7)}
    rewrite(adapter, base_model_name_or_path="org/base")

    def download(name, allow_patterns, **_):
        (target := tmp_path / "hub" / name / "0123").mkdir(parents=True, exist_ok=True)
        for file in (file for pattern in allow_patterns for file in sources[name].glob(pattern)):
            shutil.copy(file, target)
        return str(target)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    np.testing.assert_array_equal(all_layers(encode("org/adapter")), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"a_later_setting": True}, "a_later_setting"),
        ({"use_dora": True}, "DoRA"),
        ({"base_model_name_or_path": "./gone"}, "the adapter's base model"),
        ({"base_model_name_or_path": None}, "does not name its base"),
    ],
    ids=str,
)
def test_what_is_not_followed_is_refused(adapter, changes, message):
    rewrite(adapter, **changes)
    with pytest.raises(layertap.InputError, match=message):
        layertap.Encoder(adapter)


@pytest.mark.parametrize(("family", "message"), [("gpt2", "its base model lacks"), ("qwen3", "does not fit the shape")])
def test_another_models_adapter_is_refused(tiny, adapter, family, message):
    rewrite(adapter, base_model_name_or_path=str(tiny(family)))
    with pytest.raises(layertap.InputError, match=message):
        layertap.Encoder(adapter)


def test_an_adapter_is_never_ignored(adapter, tmp_path):
    with pytest.raises(layertap.InputError, match="has an adapter"):
        layertap.Encoder(adapter, backend="transformers")
    with pytest.raises(layertap.InputError, match="has an adapter"):
        layertap.finetune(train=[{"text": "yes", "label": 1}], model=adapter, output=tmp_path / "tuned")
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(layertap.InputError, match="no adapter_model"):
        layertap.Encoder(adapter)
