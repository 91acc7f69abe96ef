"""Merge a LoRA adapter, as peft saves it, into each of a checkpoint's tensors as that tensor is read."""

import json
import math
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats
from .network import Tensor

ADAPTER = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_FOLLOWED = {"peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora"}
_SHOWN_BY_THE_WEIGHTS = {"r", "rank_pattern", "bias", "modules_to_save", "fan_in_fan_out", "ensure_weight_tying"}
_SHOWN_BY_THE_WEIGHTS |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_WITHOUT_EFFECT = {"auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version"}
_WITHOUT_EFFECT |= {"lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base model's weights as they are."""

_WRAPPERS = "base_model model language_model transformer gpt_neox bert roberta distilbert electra mpnet albert esm"
_WRAPPED = re.compile(rf"^(({'|'.join(_WRAPPERS.split())})\.)*")
_KEY = re.compile(r"(.*)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?")
_TASK_HEADS = "classifier pre_classifier score qa_outputs pooler"
_TOKEN_HEADS = "lm_head embed_out decoder cls head predictions vocab_projector generator_lm_head"
_OPTIONAL = re.compile(rf"({'|'.join(_TASK_HEADS.split() + _TOKEN_HEADS.split())})\b")
"""The modules of heads, which an adapter may have although the checkpoint has not."""
_IMAGES = re.compile(r"vision_tower|multi_modal_projector")
_STORED_TRANSPOSED = re.compile(r"\.(c_attn|c_proj|c_fc)$")
"""GPT-2 has a row for each input, where others have one for each output."""


def _plain_name(name: str) -> str:
    """Drop the prefixes that depend on the class that a model was saved from."""
    return _WRAPPED.sub("", name)


class Adapter:
    """The changes that an adapter makes, by the plain name of the module or the tensor that each applies to."""

    def __init__(self, folder: Path, tensors: Iterable[Tensor], checkpoint_names: Collection[str]) -> None:
        self._folder, self._config = folder, _read_config(folder)
        self._factors: dict[str, dict[str, Tensor]] = {}
        self._replacements: dict[str, Tensor] = {}
        """Whole tensors that were trained too: biases, and `modules_to_save`."""
        known = set(map(_plain_name, checkpoint_names))
        for tensor in tensors:
            if match := _KEY.fullmatch(tensor.name):
                self._factors.setdefault(_plain_name(match[1]), {})[match[2]] = tensor
                target = f"{_plain_name(match[1])}.weight"
            else:
                target = _plain_name(tensor.name.replace(".base_layer.", "."))
                self._replacements[target] = tensor
            if target not in known and not (_OPTIONAL.match(target) or _IMAGES.match(target)):
                raise self._misfit(f"changes {target}, which its base model lacks")

    def _misfit(self, fault: str) -> InputError:
        return InputError(f"The adapter in {self._folder} {fault}. Check base_model_name_or_path in its {ADAPTER}.")

    def changes(self, name: str) -> bool:
        """Return whether the adapter replaces the tensor called `name`, or adds to it."""
        plain = _plain_name(name)
        return plain in self._replacements or plain.removesuffix(".weight") in self._factors

    def applied(self, name: str, base: Tensor) -> Tensor:
        """Return the tensor called `name`, given the checkpoint's. That has another name if two weights are tied."""
        plain = _plain_name(name)
        if whole := self._replacements.get(plain):
            if whole.shape != base.shape:
                raise InputError(
                    f"The adapter in {self._folder} resizes {plain} from {base.shape} to {whole.shape}, as added "
                    "tokens do. Merge it with peft's merge_and_unload, and save the result."
                )
            base = whole
        module, _, leaf = plain.rpartition(".")
        if leaf != "weight" or module not in self._factors:
            return base
        return self._merged(module, base)

    def _merged(self, module: str, base: Tensor) -> Tensor:
        factors = self._factors[module]
        is_embedding = "lora_embedding_A" in factors
        down, up = (factors.get(f"lora_{'embedding_' * is_embedding}{letter}") for letter in "AB")
        is_transposed = is_embedding or bool(_STORED_TRANSPOSED.search(module))
        shape = base.shape[::-1] if is_transposed else base.shape
        if not (down and up) or (up.shape[0], down.shape[1]) != shape or up.shape[1] != down.shape[0]:
            raise self._misfit(f"does not fit the shape of {module}")
        magnitudes = factors.get("lora_magnitude_vector")
        if bool(magnitudes) != bool(self._config.get("use_dora")) or (magnitudes and is_embedding):
            raise InputError(
                f"layertap cannot follow the DoRA weights of {module} in {self._folder}. "
                "Merge the adapter with peft's merge_and_unload, and save the result."
            )
        rank = down.shape[0]
        scale = np.float32(self._alpha(down.name) / (math.sqrt(rank) if self._config.get("use_rslora") else rank))

        def read() -> Floats:
            merged = base.load()
            by_output = merged.T if is_transposed else merged
            by_output += (up.load() * scale) @ down.load()
            if magnitudes:
                by_output *= magnitudes.load().reshape(-1, 1) / np.linalg.norm(by_output, axis=1, keepdims=True)
            return merged

        return Tensor(f"{module}+lora", base.shape, read)

    def _alpha(self, key: str) -> float:
        """Return the alpha for one of the adapter's keys. As in peft, the first pattern that ends its path decides."""
        path = _KEY.sub(r"\1", key).removeprefix("base_model.model.")
        patterns = self._config.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
        return float(next(matching, self._config.get("lora_alpha", 8)))


def _read_config(folder: Path) -> dict[str, Any]:
    """Read the adapter's settings, and refuse any that is set and may change the arithmetic in an unknown way."""
    config: dict[str, Any] = json.loads((folder / ADAPTER).read_bytes())
    known = _FOLLOWED | _SHOWN_BY_THE_WEIGHTS | _WITHOUT_EFFECT | {"init_lora_weights"}
    refused = [key for key, value in config.items() if value and key not in known]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.insert(0, "init_lora_weights")
    if config.get("peft_type") != "LORA":
        refused.insert(0, "peft_type")
    if refused:
        raise InputError(
            f"The adapter in {folder} has {refused[0]}: {json.dumps(config.get(refused[0])):.60}, which layertap "
            "does not follow. Merge it with peft's merge_and_unload, or give the live module in Python."
        )
    return config
