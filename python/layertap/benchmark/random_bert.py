"""BERT-base with random weights, to measure speed where nothing can be downloaded."""

import json
import string
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

CONFIG = {
    "model_type": "bert",
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
}


def save_random_bert(folder: Path, texts: Iterable[str]) -> Path:
    """Save the model into `folder`. Its vocabulary holds the commonest words of `texts`, and spells out the rest."""
    sizes = {name: size for name, size in CONFIG.items() if isinstance(size, int)}
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(_random_weights(sizes), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "vocab.txt").write_text("\n".join(_vocabulary(texts)[: sizes["vocab_size"]]) + "\n", encoding="utf-8")
    return folder


def _random_weights(sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    width, inner = sizes["hidden_size"], sizes["intermediate_size"]
    shapes = {
        "embeddings.word_embeddings": (sizes["vocab_size"], width),
        "embeddings.position_embeddings": (sizes["max_position_embeddings"], width),
        "embeddings.token_type_embeddings": (sizes["type_vocab_size"], width),
    }
    norms = ["embeddings.LayerNorm"]
    for layer in range(sizes["num_hidden_layers"]):
        prefix = f"encoder.layer.{layer}"
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            shapes[f"{prefix}.attention.{name}"] = width, width
        shapes[f"{prefix}.intermediate.dense"] = inner, width
        shapes[f"{prefix}.output.dense"] = width, inner
        norms += [f"{prefix}.attention.output.LayerNorm", f"{prefix}.output.LayerNorm"]

    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = 0.02 * rng.standard_normal(shape, np.float32)
        if name.startswith("encoder"):
            weights[f"{name}.bias"] = np.zeros(shape[0], np.float32)
    for name in norms:
        weights[f"{name}.weight"] = np.ones(width, np.float32)
        weights[f"{name}.bias"] = np.zeros(width, np.float32)
    return weights


def _vocabulary(texts: Iterable[str]) -> list[str]:
    split = tokenizers.pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    words = Counter(word for text in texts for word, _ in split(text.lower()))
    letters = string.ascii_lowercase + string.digits + string.punctuation
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    return vocabulary + [word for word, _ in words.most_common() if len(word) > 1]
