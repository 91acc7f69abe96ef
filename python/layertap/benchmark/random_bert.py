"""BERT-base with random weights, to measure speed where nothing can be downloaded."""

import json
import string
from collections import Counter
from collections.abc import Iterable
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
    """Its vocabulary holds the commonest words of `texts`, and spells out the rest."""
    sizes = {name: size for name, size in CONFIG.items() if isinstance(size, int)}
    width, inner = sizes["hidden_size"], sizes["intermediate_size"]
    tables = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    linears = dict.fromkeys(["self.query", "self.key", "self.value", "output.dense"], (width, width))
    block = {f"attention.{name}": shape for name, shape in linears.items()}
    block |= {"intermediate.dense": (inner, width), "output.dense": (width, inner)}
    shapes = {f"embeddings.{name}_embeddings": (sizes[size], width) for name, size in tables.items()}
    norms = ["embeddings.LayerNorm"]
    for prefix in (f"encoder.layer.{layer}" for layer in range(sizes["num_hidden_layers"])):
        shapes |= {f"{prefix}.{name}": shape for name, shape in block.items()}
        norms += [f"{prefix}.attention.output.LayerNorm", f"{prefix}.output.LayerNorm"]
    chance = np.random.default_rng(0)
    weights = {f"{name}.weight": 0.02 * chance.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": np.zeros(shape[0], np.float32) for name, shape in shapes.items() if "encoder" in name}
    for name in norms:
        weights |= {f"{name}.weight": np.ones(width, np.float32), f"{name}.bias": np.zeros(width, np.float32)}

    split = tokenizers.pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    words = Counter(word for text in texts for word, _ in split(text.lower()))
    letters = string.ascii_lowercase + string.digits + string.punctuation
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    vocabulary += [word for word, _ in words.most_common() if len(word) > 1]
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "vocab.txt").write_text("\n".join(vocabulary[: sizes["vocab_size"]]) + "\n", encoding="utf-8")
    return folder
