"""Read how sentence-transformers turns a model's last layer into a sentence's vector."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from layertap_engine.config.choices import Pool
from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.model import Model
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats
from .hub import fetch, read_json, read_optional, weight_files

_POOLS: dict[str, Pool] = {"cls": "cls", "mean": "mean", "max": "max", "lasttoken": "last"}
_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: x.clip(0),
}
_RESULT = "sentence_embedding"


@dataclass(frozen=True)
class SentenceRecipe:
    pool: Pool
    max_length: int
    lowercase: bool
    steps: tuple[Callable[[Floats], Floats], ...]
    """After the pooling."""
    width: int | None
    """Of the result, if a step sets it."""

    def apply(self, rows: Floats) -> Floats:
        for step in self.steps:
            rows = step(rows)
        return np.ascontiguousarray(rows, np.float32)


def has_recipe(model: Model) -> bool:
    return bool(model.folder and (model.folder / "modules.json").is_file())


def read_recipe(model: Model) -> SentenceRecipe:
    name, folder = model.card.name, model.folder
    if not (folder and has_recipe(model)):
        raise InputError(
            f"{name} has no modules.json, where sentence-transformers keeps a recipe. "
            "Leave out --recipe, and choose --unit sentence and a --pool."
        )
    try:
        return _read(model, folder)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read the recipe of {name}: {error!r:.80}. Save it again with sentence-transformers."
        ) from error


def _read(model: Model, folder: Path) -> SentenceRecipe:
    def unsupported(what: str) -> InputError:
        return InputError(
            f"The recipe of {model.card.name} has {what}, which layertap does not compute. Leave out --recipe."
        )

    modules = [
        (module["type"].rpartition(".")[2], module["path"]) for module in read_json(folder / "modules.json", list)
    ]
    if [kind for kind, _ in modules[:2]] != ["Transformer", "Pooling"] or modules[0][1]:
        raise unsupported(f"the steps {', '.join(kind for kind, _ in modules)}")
    if model.card.revision:
        parts = [f"{path}/{file}" for _, path in modules[1:] for file in ("config.json", "model.safetensors")]
        fetch(
            model.card.name,
            model.card.revision,
            ["sentence_bert_config.json", "config_sentence_transformers.json", *parts],
        )
    general = read_optional(folder / "config_sentence_transformers.json")
    if (general.get("prompts") or {}).get(general.get("default_prompt_name")):
        raise unsupported("a prompt before every text")
    if len(modes := _modes(read_json(folder / modules[1][1] / "config.json"))) != 1 or modes[0] not in _POOLS:
        raise unsupported(f"the pooling {' and '.join(modes)}")

    steps, width = list[Callable[[Floats], Floats]](), None
    for kind, path in modules[2:]:
        config = read_optional(folder / path / "config.json")
        activation = config.get("activation_function", "Tanh").rpartition(".")[2]
        plain = not config.get("use_residual") and {
            config.get(f"module_{end}_name") or _RESULT for end in ("input", "output")
        } == {_RESULT}
        if kind == "Dense" and plain and activation in _ACTIVATIONS:
            if model.card.revision and not (folder / path / "model.safetensors").exists():
                fetch(model.card.name, model.card.revision, [f"{path}/pytorch_model.bin"])
            inputs, width = width or model.card.width, int(config["out_features"])
            steps += [_dense(folder / path, width, inputs, bias=config.get("bias", True)), _ACTIVATIONS[activation]]
        elif kind == "Normalize" and plain:
            steps.append(lambda x: x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-12))
        elif kind != "Dropout":
            raise unsupported(
                f"a {kind} step of its own kind" if kind in ("Dense", "Normalize") else f"the step {kind}"
            )
    if (kept := general.get("truncate_dim")) and kept < (width or model.card.width):
        width = int(kept)
        steps.append(lambda x: x[:, :kept])
    own = read_optional(folder / "sentence_bert_config.json")
    length = own.get("max_seq_length") or read_optional(folder / "tokenizer_config.json").get("model_max_length")
    pool = "first" if modes == ["cls"] and not model.tokenizer.lead else _POOLS[modes[0]]
    return SentenceRecipe(pool, int(length or model.max_length), bool(own.get("do_lower_case")), tuple(steps), width)


def _modes(config: dict[str, Any]) -> list[str]:
    """Older files have a flag for each."""
    older = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    modes = (
        config.get("pooling_mode") or [mode.removesuffix("_tokens").removesuffix("_token") for mode in older] or "mean"
    )
    return [modes] if isinstance(modes, str) else list(modes)


def _dense(folder: Path, outputs: int, inputs: int, *, bias: bool) -> Callable[[Floats], Floats]:
    """In float64, so that a row's result does not depend on its batch."""
    w = Checkpoint(weight_files(folder), "linear.weight").linear("linear", outputs, inputs, bias=bias)
    weight, shift = w.weight.load().T.astype(np.float64), w.bias.load() if w.bias else 0
    return lambda x: np.asarray(x @ weight + shift, np.float32)
