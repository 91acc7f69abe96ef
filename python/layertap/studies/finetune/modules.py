"""Build the torch module that is trained, and run batches through it. Importing this module needs torch.

The torch module is one of transformers' models with a task's head. Its encoder is pretrained, or under --depth new.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy

from layertap.flags.studies import FinetuneFlags
from layertap_engine.models.loading.hub import read_json
from layertap_engine.models.loading.load import ABLATED_KEY
from layertap_engine.system.errors import InputError, first_line
from layertap_engine.tokenize.tokenizer import Tokenizer
from .task import IGNORED, FinetuneTask, HeadName, ModelInput

_POSITION_TABLES = ("position_embeddings", "wpe", "relative_attention_bias")
_LOAD_OPTIONS = {"dtype": torch.float32, "trust_remote_code": False}


def make_module(
    folder: Path, task: FinetuneTask, tokenizer: Tokenizer, flags: FinetuneFlags, *, keep_positions: bool
) -> Any:
    """Load the model in `folder`, with the head that the task needs."""
    generates = task.head == "Seq2SeqLM"
    saved_config = read_json(folder / "config.json")
    if saved_config.get("model_type") == "encoder-decoder" and not generates:
        raise InputError(
            f"{flags.model} has a decoder joined to it, and can only go on to summarise. Use another model."
        )
    is_t5_encoder = saved_config.get("architectures") in (["T5ForTokenClassification"], ["T5EncoderModel"])
    if is_t5_encoder and task.head != "TokenClassification":
        raise InputError(f"{flags.model} has lost T5's decoder, which {task.name} needs. Use another model.")
    try:
        if generates:
            module = _load_with_decoder(folder, tokenizer)
        else:
            module = _load_with_head(folder, saved_config, task, flags)
    except Exception as error:  # transformers raises many kinds
        raise InputError(
            f"Cannot load {flags.model} for {task.name}. Use a family that transformers has such a head for, "
            f"such as BERT. It said: {first_line(error)[:200]}"
        ) from error

    config = module.config
    if getattr(config, "pad_token_id", None) is None:  # GPT-2 needs it to find a text's last token
        config.pad_token_id = config.eos_token_id
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id  # that is what T5 starts with
    if generates:
        module.generation_config = _greedy_generation(config, task)

    encoder_config = config.encoder if config.model_type == "encoder-decoder" else config
    vars(encoder_config).pop(ABLATED_KEY, None)
    if not keep_positions:
        setattr(encoder_config, ABLATED_KEY, ["position"])
        _zero_positions(module)
    return module


def _zero_positions(module: Any) -> None:
    """Zero and freeze the encoder's position tables, so that the checkpoint runs without them in any program."""
    for path, submodule in module.named_modules():
        names = path.split(".")
        if names[-1] in _POSITION_TABLES and "decoder" not in names:
            submodule.weight.requires_grad_(False).zero_()


def _load_with_head(folder: Path, saved_config: dict[str, Any], task: FinetuneTask, flags: FinetuneFlags) -> Any:
    """Load an encoder with the task's head. A head that was trained on other labels starts from random weights."""
    model_class = getattr(transformers, f"AutoModelFor{task.head}")
    module = model_class.from_pretrained(
        folder,
        id2label=dict(enumerate(task.classes)),
        label2id={label: number for number, label in enumerate(task.classes)},
        ignore_mismatched_sizes=True,  # this resets a head that has another number of labels
        weights_only=True,
        **_LOAD_OPTIONS,
    )
    if flags.depth:
        return _new_encoder(module, model_class, flags.depth, flags.heads)

    had_this_head = any(name.endswith(f"For{task.head}") for name in saved_config.get("architectures") or ())
    same_labels = saved_config.get("id2label") == {str(number): label for number, label in enumerate(task.classes)}
    if had_this_head and task.head.endswith("Classification") and not same_labels:
        for layer in set(module.modules()) - set(module.base_model.modules()):
            if isinstance(layer, torch.nn.Linear) and layer.out_features == len(task.classes):
                layer.reset_parameters()
    return module


def _new_encoder(pretrained: Any, model_class: Any, depth: int, heads: int | None) -> Any:
    """Return a model of `depth` blocks whose weights are all random, but for the pretrained word embeddings.

    The embeddings are frozen, so that the words of other languages stay aligned with those of the training language.
    """
    config = pretrained.config
    config.num_hidden_layers = depth
    config.num_attention_heads = heads or config.num_attention_heads
    module = model_class.from_config(config, **_LOAD_OPTIONS)
    module.set_input_embeddings(pretrained.get_input_embeddings().requires_grad_(False))
    return module


def _load_with_decoder(folder: Path, tokenizer: Tokenizer) -> Any:
    """Load a model with its own decoder. If it has none, add a copy of it with cross-attention (Rothe et al. 2020)."""
    if transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, weights_only=True, **_LOAD_OPTIONS)
    module = transformers.EncoderDecoderModel.from_encoder_decoder_pretrained(
        str(folder), str(folder), encoder_dtype=torch.float32, decoder_dtype=torch.float32
    )
    special_ids = tokenizer([""], special=True).ids.tolist()
    config = module.config
    config.decoder_start_token_id = special_ids[0]
    config.eos_token_id = special_ids[-1]
    config.pad_token_id = config.encoder.pad_token_id
    vars(config.decoder).pop(ABLATED_KEY, None)
    return module


def _greedy_generation(config: Any, task: FinetuneTask) -> Any:
    """Return the settings for greedy decoding, up to the length of the longest training summary."""
    return transformers.GenerationConfig(  # type: ignore[no-untyped-call]
        decoder_start_token_id=config.decoder_start_token_id,
        eos_token_id=config.eos_token_id,
        pad_token_id=config.pad_token_id,
        max_new_tokens=max(len(one.labels) for one in task.splits.train.inputs),
        no_repeat_ngram_size=3,
    )


@dataclass(frozen=True)
class BatchRunner:
    """Pads a batch and runs it through a module, in the way that its kind of head needs."""

    module: Any
    head: HeadName

    def loss(self, batch: Sequence[ModelInput]) -> Any:
        labels = [one.labels for one in batch]
        if self.head == "Seq2SeqLM":
            # transformers warns that its encoder-decoder models computed their loss differently until 2021.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                return self.module(**self._tensors(batch), labels=self._padded(labels, IGNORED), use_cache=False).loss
        logits = self._logits(batch)
        if self.head == "TokenClassification":  # cross_entropy wants the classes on axis 1
            return cross_entropy(logits.transpose(1, 2), self._padded(labels, IGNORED))
        return cross_entropy(logits, torch.from_numpy(np.array(labels)).to(logits.device))

    def predict(self, batch: Sequence[ModelInput]) -> Any:
        """Return each input's logits, or the tokens that are generated from it, for `EncodedSplit.score`."""
        outputs = self.module.generate(**self._tensors(batch)) if self.head == "Seq2SeqLM" else self._logits(batch)
        return outputs.cpu().numpy()

    def _logits(self, batch: Sequence[ModelInput]) -> Any:
        """Return (inputs, classes or endings), (inputs, tokens, classes), or for answers (inputs, tokens, 2)."""
        tensors = self._tensors(batch)
        if self.head == "MultipleChoice":
            # Each ending is run as a question with one choice, so that examples may differ in their number of endings.
            logits = self.module(**{name: values[:, None] for name, values in tensors.items()}).logits[:, 0]
            by_example = logits.split([1 + len(one.cuts) for one in batch])
            return torch.nn.utils.rnn.pad_sequence(by_example, batch_first=True, padding_value=-math.inf)
        output = self.module(**tensors)
        if self.head == "QuestionAnswering":
            logits = torch.stack([output.start_logits, output.end_logits], dim=2)
            return logits.masked_fill(tensors["attention_mask"][:, :, None] == 0, -math.inf)
        return output.logits

    def _tensors(self, batch: Sequence[ModelInput]) -> dict[str, Any]:
        """Return the module's keyword arguments, with a row for each sequence."""
        config = self.module.config
        ids = [sequence for one in batch for sequence in np.split(one.ids, one.cuts)]
        masks = [np.ones(max(1, len(sequence)), np.int64) for sequence in ids]  # an empty one attends to a pad
        tensors = {"input_ids": self._padded(ids, config.pad_token_id or 0), "attention_mask": self._padded(masks, 0)}
        if getattr(config, "type_vocab_size", 0) > 1:
            types = [sequence for one in batch for sequence in np.split(one.types, one.cuts)]
            tensors["token_type_ids"] = self._padded(types, 0)
        return tensors

    def _padded(self, rows: Sequence[Any], padding: int) -> Any:
        matrix = np.full((len(rows), max(1, *map(len, rows))), padding, np.int64)
        for padded, values in zip(matrix, rows, strict=True):
            padded[: len(values)] = values
        return torch.from_numpy(matrix).to(self.module.device)
