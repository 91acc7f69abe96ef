"""Read a model's recipe: the files in which sentence-transformers says how to make one vector for a text."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from layertap_engine.config.choices import Long, Pool
from layertap_engine.config.options import Frame
from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.model import Model
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats
from .hub import CHAT_TEMPLATE, WEIGHT_FILES, fetch, fingerprint, read_json, read_optional, weight_files

Step = Callable[[Floats], Floats]

_POOLS: dict[str, Pool] = {"cls": "cls", "mean": "mean", "max": "max", "lasttoken": "last"}
_ACTIVATIONS: dict[str, Step] = {"Identity": lambda x: x, "Tanh": np.tanh, "ReLU": lambda x: x.clip(0)}
_RESULT = "sentence_embedding"
_GENERAL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
"""The transformer's own settings are in the first of these files that is not empty."""

# The keys that each file may have. layertap either follows each of them, or knows that it changes no vector.
_GENERAL_KEYS = {"prompts", "default_prompt_name", "truncate_dim", "model_type", "similarity_fn_name"}
_GENERAL_KEYS |= {"__version__", "requirements"}
_STEP_KEYS = {
    "Pooling": {"embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt"},
    "Dense": {"in_features", "out_features", "bias", "activation_function"},
    "Normalize": set[str](),
    "Dropout": {"dropout"},
}
_TRANSFORMER_KEYS = {"max_seq_length", "do_lower_case", "modality_config", "processing_kwargs", "unpad_inputs"}
_TRANSFORMER_KEYS |= {
    "tokenizer_args",
    "processor_kwargs",
    "model_args",
    "model_kwargs",
    "config_args",
    "config_kwargs",
}
_CALL_KEYS = {"max_length", "truncation", "add_special_tokens", "padding", "padding_side", "pad_to_multiple_of"}
_REQUIRED_VALUES = {
    "transformer_task": "feature-extraction",
    "method": "forward",
    "method_output_name": "last_hidden_state",
    "use_residual": False,
    "restore_suffix": True,
    "backend": "torch",
}
"""These keys are accepted only with these values."""


class _NotComputed(Exception):
    """Raised for a part of a recipe that layertap does not compute. The message names that part."""


@dataclass(frozen=True)
class Inputs:
    """How the recipe turns a text into tokens."""

    max_length: int
    long: Long
    truncation_side: Literal["right", "left"]
    lowercase: bool
    special: bool
    """Whether the tokenizer adds its special tokens."""
    chat: Mapping[str, Any] | None
    """The keyword arguments for `ChatTemplate.frame`, if each text is fed as a user's message."""


@dataclass(frozen=True)
class SentenceRecipe:
    """A recipe: how to tokenize a text, how to pool its last layer, and what to do with the result."""

    inputs: Inputs
    default_prompt: str
    pool: Pool
    pools_prompt: bool
    """Whether the prompt's tokens are pooled along with the text's."""
    steps: tuple[Step, ...]
    """The steps that follow the pooling, such as dense layers and normalisation."""
    width: int | None
    """The width of the result, if a step sets it."""
    hash: str
    """A digest of the recipe's files."""

    def apply(self, rows: Floats) -> Floats:
        for step in self.steps:
            rows = step(rows)
        return np.ascontiguousarray(rows, np.float32)

    def frame(self, model: Model, prompt: str | None) -> Frame | None:
        """Return what is fed around each text, or None if nothing is. In a chat, the prompt is the system message."""
        if self.inputs.chat is None or not model.tokenizer.chat:
            return Frame(prompt or "", bare=not self.inputs.special) if prompt or not self.inputs.special else None
        try:
            return model.tokenizer.chat.frame(prompt, **self.inputs.chat)
        except InputError as error:
            raise InputError(
                f"The recipe of {model.card.name} makes chats, and {error}. Give --recipe none."
            ) from error


def has_recipe(model: Model) -> bool:
    """Return whether the model is a sentence encoder. The library also saves rerankers and sparse encoders."""
    if not (model.folder and (model.folder / "modules.json").is_file()):
        return False
    _fetch(model, [_GENERAL_FILE, *_TRANSFORMER_FILES])
    return read_optional(model.folder / _GENERAL_FILE).get("model_type") in (None, "SentenceTransformer")


def named_prompts(model: Model) -> dict[str, str]:
    """Return the prompts of the model's recipe by name. A model without a recipe has none."""
    if not (model.folder and has_recipe(model)):
        return {}
    prompts = read_optional(model.folder / _GENERAL_FILE).get("prompts")
    return {name: str(text or "") for name, text in prompts.items()} if isinstance(prompts, dict) else {}


def read_recipe(model: Model) -> SentenceRecipe:
    name, folder = model.card.name, model.folder
    if not (folder and has_recipe(model)):
        raise InputError(
            f"{name} has no modules.json of a sentence encoder, where sentence-transformers keeps a recipe. "
            "Leave out --recipe, and choose --unit sentence and a --pool."
        )
    try:
        return _read(model, folder)
    except _NotComputed as part:
        raise InputError(
            f"The recipe of {name} has {part}, which layertap does not compute. "
            "For plainly pooled vectors, give --recipe none and a --pool."
        ) from None
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read the recipe of {name}: {error!r:.80}. Save it again with sentence-transformers."
        ) from error


def _fetch(model: Model, files: list[str]) -> None:
    """Download any of these files that a hub model's folder lacks."""
    if model.card.revision and model.folder and not all((model.folder / file).exists() for file in files):
        fetch(model.card.name, model.card.revision, files)


def _read(model: Model, folder: Path) -> SentenceRecipe:
    listed = read_json(folder / "modules.json", list)
    if foreign := [one["type"] for one in listed if not one["type"].startswith("sentence_transformers.")]:
        raise _NotComputed(f"the step {foreign[0]}")
    modules = [(one["type"].rpartition(".")[2], one["path"]) for one in listed]
    if [kind for kind, _ in modules[:2]] != ["Transformer", "Pooling"] or modules[0][1]:
        raise _NotComputed(f"the steps {', '.join(kind for kind, _ in modules)}")
    _fetch(model, [f"{path}/{file}" for _, path in modules[1:] for file in ("config.json", "model.safetensors")])
    general = _checked(read_optional(folder / _GENERAL_FILE), _GENERAL_KEYS)
    pooling = read_json(folder / modules[1][1] / "config.json")
    _checked(pooling, {*_STEP_KEYS["Pooling"], *(key for key in pooling if key.startswith("pooling_mode_"))})
    if len(modes := _pooling_modes(pooling)) != 1 or modes[0] not in _POOLS:
        raise _NotComputed(f"the pooling {' and '.join(modes)}")
    steps, width = _steps(model, folder, modules[2:])
    if (kept := general.get("truncate_dim")) and kept < (width or model.card.width):
        width = int(kept)
        steps.append(lambda x: x[:, :kept])
    names = ["modules.json", _GENERAL_FILE, CHAT_TEMPLATE, *_TRANSFORMER_FILES]
    names += [f"{path}/{file}" for _, path in modules[1:] for file in ("config.json", *WEIGHT_FILES)]
    return SentenceRecipe(
        inputs=_inputs(model, folder),
        default_prompt=(general.get("prompts") or {}).get(general.get("default_prompt_name")) or "",
        pool="first" if modes == ["cls"] and (model.causal or not model.tokenizer.lead) else _POOLS[modes[0]],
        pools_prompt=pooling.get("include_prompt", True),
        steps=tuple(steps),
        width=width,
        hash=fingerprint(folder / name for name in names if (folder / name).is_file()),
    )


def _checked(config: Mapping[str, Any] | None, keys: Collection[str], **only: object) -> dict[str, Any]:
    """Return the settings that are not null.

    Raises `_NotComputed` unless each is one of the `keys`, or has the value that `only` or `_REQUIRED_VALUES` gives it.
    """
    for key, value in (config or {}).items():
        if key not in keys and value not in (None, (_REQUIRED_VALUES | only).get(key)):
            raise _NotComputed(f"the setting {key}: {value!r:.60}")
    return {key: value for key, value in (config or {}).items() if value is not None}


def _inputs(model: Model, folder: Path) -> Inputs:
    body = next(filter(None, (read_optional(folder / name) for name in _TRANSFORMER_FILES)), {})
    body = _checked(body, _TRANSFORMER_KEYS, module_output_name="token_embeddings")
    for name in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        _checked(body.get(name), {"trust_remote_code"})
    loading = {"trust_remote_code", "model_max_length", "truncation_side", "padding_side"}
    given = _checked(body.get("tokenizer_args", body.get("processor_kwargs")), loading)
    saved = read_optional(folder / "tokenizer_config.json")
    calls = _checked(body.get("processing_kwargs"), {"common", "text", "chat_template", "audio", "image", "video"})
    call = _checked(calls.get("text", {}) | calls.get("common", {}), _CALL_KEYS)
    chat = None
    modalities = body.get("modality_config") or {"text": {}}
    modality = _checked(modalities["message" if "message" in modalities else "text"], {"format"})
    if "message" in modalities:
        if not model.tokenizer.chat:
            raise _NotComputed("chats without a chat template")
        variables = calls.get("chat_template") or {}
        used = {key for key in variables if key in model.tokenizer.chat.source} | {"add_generation_prompt"}
        chat = {key: value for key, value in _checked(variables, used | _CALL_KEYS).items() if key in used}
        chat["structured"] = modality.get("format") == "structured"
        call |= {key: value for key, value in variables.items() if key in _CALL_KEYS}
    truncation = call.get("truncation", True)
    if truncation not in (True, "longest_first", False, "do_not_truncate"):
        raise _NotComputed(f"the truncation {truncation}")
    truncates = truncation in (True, "longest_first")
    lengths = call.get("max_length"), given.get("model_max_length"), body.get("max_seq_length")
    length = next(filter(None, [*lengths, saved.get("model_max_length")]), None) if truncates else None
    side = given.get("truncation_side") or saved.get("truncation_side") or _saved_truncation_side(folder)
    return Inputs(
        max_length=min(int(length or model.max_length), model.max_length),
        long="truncate" if truncates else "error",
        truncation_side="left" if side.lower() == "left" else "right",
        lowercase=bool(body.get("do_lower_case")),
        special=call.get("add_special_tokens", True),
        chat=chat,
    )


class _TokenizerFile(msgspec.Struct):
    """The one field that is needed from a tokenizer.json, which can be large."""

    truncation: dict[str, Any] | None = None


def _saved_truncation_side(folder: Path) -> str:
    file = folder / "tokenizer.json"
    truncation = msgspec.json.decode(file.read_bytes(), type=_TokenizerFile).truncation if file.is_file() else None
    return str((truncation or {}).get("direction", "right"))


def _steps(model: Model, folder: Path, modules: list[tuple[str, str]]) -> tuple[list[Step], int | None]:
    """Return the steps that follow the pooling, and the width of their result if one of them sets it."""
    steps, width = list[Step](), None
    for kind, path in modules:
        if kind not in ("Dense", "Normalize", "Dropout"):
            raise _NotComputed(f"the step {kind}")
        ends = {"module_input_name": _RESULT, "module_output_name": _RESULT}
        config = _checked(read_optional(folder / path / "config.json"), _STEP_KEYS[kind], **ends)
        if kind == "Normalize":
            steps.append(lambda x: x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-12))
        elif kind == "Dense":
            if (activation := config.get("activation_function", "Tanh").rpartition(".")[2]) not in _ACTIVATIONS:
                raise _NotComputed(f"the activation {activation}")
            if not (folder / path / "model.safetensors").exists():
                _fetch(model, [f"{path}/pytorch_model.bin"])
            inputs, width = width or model.card.width, int(config["out_features"])
            steps += [_dense(folder / path, width, inputs, bias=config.get("bias", True)), _ACTIVATIONS[activation]]
    return steps, width


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    """Return the poolings that a config asks for. Older files have a flag for each, and newer ones a name or a list."""
    older = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    older = [mode.removesuffix("_tokens").removesuffix("_token") for mode in older]
    modes = config.get("pooling_mode") or older or "mean"
    return [modes] if isinstance(modes, str) else list(modes)


def _dense(folder: Path, outputs: int, inputs: int, *, bias: bool) -> Step:
    """Load a dense layer. It multiplies in float64, so that a row's result does not depend on its batch."""
    w = Checkpoint(weight_files(folder), "linear.weight").linear("linear", outputs, inputs, bias=bias)
    weight, shift = w.weight.load().T.astype(np.float64), w.bias.load() if w.bias else 0
    return lambda x: np.asarray(x @ weight + shift, np.float32)
