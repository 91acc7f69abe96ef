"""The table of the families that layertap's own forward pass can run, by the `model_type` in config.json."""

from collections.abc import Callable, Sequence
from pathlib import Path

from layertap_engine.models.network import Network
from .albert import read_albert
from .bert import read_bert, read_distilbert, read_electra, read_roberta
from .config import Config, Unsupported, expect
from .esm import read_esm
from .gemma import read_gemma2, read_gemma3, read_multimodal_gemma3
from .gpt2 import read_gpt2
from .llama import read_llama, read_mistral, read_qwen
from .modernbert import read_modernbert
from .mpnet import read_mpnet
from .neox import read_neox
from .olmo2 import read_olmo2
from .t5 import read_t5

FAMILIES = "a model of the BERT, ModernBERT, MPNet, ESM-2, T5, GPT-2, GPT-NeoX, Llama or Gemma kind"
"""How error messages describe the supported families."""

_BERTS: dict[str, Callable[[Config, Sequence[Path]], Network]] = {
    "albert": read_albert,
    "bert": read_bert,
    "camembert": read_roberta,
    "distilbert": read_distilbert,
    "electra": read_electra,
    "mpnet": read_mpnet,
    "roberta": read_roberta,
    "xlm-roberta": read_roberta,
}
_LLAMAS = {
    "gemma2": read_gemma2,
    "gemma3": read_multimodal_gemma3,
    "gemma3_text": read_gemma3,
    "llama": read_llama,
    "mistral": read_mistral,
    "olmo2": read_olmo2,
    "qwen2": read_qwen,
    "qwen3": read_qwen,
}
_OTHERS = {"esm": read_esm, "gpt2": read_gpt2, "gpt_neox": read_neox, "modernbert": read_modernbert, "t5": read_t5}
_READERS = _BERTS | _LLAMAS | _OTHERS


def read_network(family: str, config: Config, files: Sequence[Path]) -> Network:
    """Read a model with its family's reader. Raises `Unsupported` if only transformers can run it."""
    if family not in _READERS:
        raise Unsupported("model_type", family)
    expect(config, per_layer_config={}, quantization_config={})
    return _READERS[family](config, files)


def ignored_setting(family: str, config: Config) -> str | None:
    """Return a setting that should change the arithmetic, but that both transformers and our readers would ignore."""
    try:
        if family in _BERTS or str(config.get("position_embedding_type")).startswith("relative_key"):
            expect(config, position_embedding_type="absolute")
        if family in _LLAMAS or family == "modernbert":
            expect(config, rope_interleaved=False, partial_rotary_factor=1)
            for key in ("rope_parameters", "rope_scaling"):
                expect(config[key] if isinstance(config.get(key), dict) else {}, partial_rotary_factor=1)
    except Unsupported as setting:
        return str(setting)
    return None
