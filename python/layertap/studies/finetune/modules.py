"""Make the module that is trained: a task's head, on a pretrained encoder or on a small new one."""

from pathlib import Path
from typing import Any

import torch
import transformers

from layertap.flags.studies import FinetuneFlags
from layertap_engine.models.loading.hub import read_json
from layertap_engine.models.loading.load import ABLATED_KEY
from layertap_engine.system.errors import InputError, first_line
from layertap_engine.tokenize.tokenizer import Tokenizer
from .task import Task

_POSITION_TABLES = "position_embeddings", "wpe", "relative_attention_bias"
_SAFELY = {"dtype": torch.float32, "trust_remote_code": False}


def make_module(folder: Path, task: Task, tokenizer: Tokenizer, flags: FinetuneFlags, *, positioned: bool) -> Any:
    writes, saved = task.head == "Seq2SeqLM", read_json(folder / "config.json")
    if saved.get("model_type") == "encoder-decoder" and not writes:
        raise InputError(
            f"{flags.model} has a decoder joined to it, and can only go on to summarise. Use another model."
        )
    if saved.get("architectures") in (["T5ForTokenClassification"], ["T5EncoderModel"]) and "Token" not in task.head:
        raise InputError(f"{flags.model} has lost T5's decoder, which {task.name} needs. Use another model.")
    try:
        module = _with_decoder(folder, tokenizer) if writes else _with_head(folder, saved, task, flags)
    except Exception as error:  # transformers raises many kinds
        raise InputError(
            f"Cannot load {flags.model} for {task.name}. Use a family that transformers has such a head for, "
            f"such as BERT. It said: {first_line(error)[:200]}"
        ) from error
    config = module.config
    if getattr(config, "pad_token_id", None) is None:  # GPT-2 finds a text's last token by it
        config.pad_token_id = config.eos_token_id
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:  # as in T5
        config.decoder_start_token_id = config.pad_token_id
    if writes:
        module.generation_config = _greedy(config, task)
    config = config.encoder if config.model_type == "encoder-decoder" else config
    vars(config).pop(ABLATED_KEY, None)
    if not positioned:
        setattr(config, ABLATED_KEY, ["position"])
        _take_positions(module)
    return module


def _take_positions(module: Any) -> None:
    """The encoder's tables are zero and frozen, so the checkpoint runs without them in any program."""
    for path, part in module.named_modules():
        if (steps := path.split("."))[-1] in _POSITION_TABLES and "decoder" not in steps:
            part.weight.requires_grad_(False).zero_()


def _with_head(folder: Path, saved: dict[str, Any], task: Task, flags: FinetuneFlags) -> Any:
    labels, kind = dict(enumerate(task.classes)), getattr(transformers, f"AutoModelFor{task.head}")
    naming = {"id2label": labels, "label2id": {label: number for number, label in labels.items()}}
    # A head for another number of labels starts anew.
    module = kind.from_pretrained(folder, **naming, **_SAFELY, ignore_mismatched_sizes=True, weights_only=True)
    if flags.depth:
        return _small_copy(module, kind, flags.depth, flags.heads)
    trained = any(name.endswith(f"For{task.head}") for name in saved.get("architectures") or ())
    is_labelled = task.head.endswith("Classification")
    if trained and is_labelled and saved.get("id2label") != {str(number): label for number, label in labels.items()}:
        for part in set(module.modules()) - set(module.base_model.modules()):
            if isinstance(part, torch.nn.Linear) and part.out_features == len(labels):
                part.reset_parameters()  # it has as many labels, but others
    return module


def _small_copy(module: Any, kind: Any, depth: int, heads: int | None) -> Any:
    """All is drawn anew but the word embeddings. Those are frozen, so that other languages stay where they were."""
    config = module.config
    config.num_hidden_layers, config.num_attention_heads = depth, heads or config.num_attention_heads
    small = kind.from_config(config, **_SAFELY)
    small.set_input_embeddings(module.get_input_embeddings().requires_grad_(False))
    return small


def _with_decoder(folder: Path, tokenizer: Tokenizer) -> Any:
    """The model's own, or else a second copy of the encoder that gains cross-attention (Rothe et al. 2020)."""
    if transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).is_encoder_decoder:
        module = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, **_SAFELY, weights_only=True)
    else:
        sides = {f"{side}_dtype": torch.float32 for side in ("encoder", "decoder")}
        module = transformers.EncoderDecoderModel.from_encoder_decoder_pretrained(str(folder), str(folder), **sides)
        ends, config = tokenizer([""], special=True).ids.tolist(), module.config
        config.decoder_start_token_id, config.eos_token_id = ends[0], ends[-1]
        config.pad_token_id = config.encoder.pad_token_id
        vars(config.decoder).pop(ABLATED_KEY, None)
    return module


def _greedy(config: Any, task: Task) -> Any:
    return transformers.GenerationConfig(  # type: ignore[no-untyped-call]
        **{name: getattr(config, name) for name in ("decoder_start_token_id", "eos_token_id", "pad_token_id")},
        max_new_tokens=max(len(window.labels) for window in task.splits[0].windows),
        no_repeat_ngram_size=3,
    )
