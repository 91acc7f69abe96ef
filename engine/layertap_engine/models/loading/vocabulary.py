"""Build a model's tokenizer from its files, as transformers would."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from layertap_engine.system.errors import InputError, first_line, log
from layertap_engine.system.extras import require
from layertap_engine.tokenize.tokenizer import Tokenizer
from .hub import SENTENCEPIECE_FILES, read_json

_NORMALIZER_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_ROLES = ("bos", "cls", "eos", "mask", "pad", "sep", "unk")


def load_tokenizer(folder: Path, name: str, family: str | None) -> Tokenizer:
    """For a `family` that runs without torch, so does its tokenizer, unless it has only a SentencePiece file."""
    config = read_json(path) if (path := folder / "tokenizer_config.json").is_file() else {}
    present = {entry.name for entry in folder.iterdir()}
    if not present & {"tokenizer.json", "vocab.txt", "vocab.json", *SENTENCEPIECE_FILES}:
        raise InputError(f"{name} has no tokenizer.json or vocabulary. Save the tokenizer in the model's folder.")
    kind = str(config.get("tokenizer_class") or family).lower().removesuffix("fast").removesuffix("tokenizer")
    try:
        if family and "tokenizer.json" in present:
            inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        elif family and "vocab.txt" in present and kind in ("bert", "distilbert", "electra"):
            inner = _word_pieces(folder, name, config)
        elif family and {"vocab.json", "merges.txt"} <= present and kind in ("gpt2", "roberta"):
            inner = _byte_pairs(folder, wrapped=kind == "roberta")
        else:
            transformers = require("transformers", f"{name} has a tokenizer that layertap cannot build itself")
            return copy_tokenizer(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
        _configure(inner, folder, config)
        return Tokenizer(inner)
    except InputError:
        raise
    except Exception as error:  # tokenizers raises nothing more specific
        raise InputError(f"Cannot read the tokenizer of {name}: {first_line(error)}. Save it again.") from error


def copy_tokenizer(tokenizer: Any) -> Tokenizer:
    """From one of transformers' or of tokenizers', which is left as it was."""
    inner = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(inner, tokenizers.Tokenizer):
        raise InputError(
            f"A {type(tokenizer).__name__} does not say where its tokens lie in the text, so words cannot be aligned. "
            "Use a tokenizer that has a tokenizer.json."
        )
    return Tokenizer(tokenizers.Tokenizer.from_str(inner.to_str()))


def _configure(inner: tokenizers.Tokenizer, folder: Path, config: dict[str, Any]) -> None:
    """Where tokenizer_config.json and tokenizer.json disagree, transformers follows the first."""
    if isinstance(inner.normalizer, normalizers.BertNormalizer):
        for setting, attribute in _NORMALIZER_SETTINGS.items():
            if setting in config:
                setattr(inner.normalizer, attribute, config[setting])
    if isinstance(inner.pre_tokenizer, pre_tokenizers.ByteLevel) and config.get("add_prefix_space") is not None:
        inner.pre_tokenizer.add_prefix_space = config["add_prefix_space"]
    added = read_json(path) if (path := folder / "added_tokens.json").is_file() else {}
    inner.add_tokens([word for word in sorted(added, key=added.__getitem__) if inner.token_to_id(word) is None])
    named = [_token(config, role) for role in _ROLES] + ["<s>", "</s>", "<pad>", "<mask>", "<|endoftext|>"]
    named += [one for one in config.get("additional_special_tokens") or () if isinstance(one, str)]
    marked = {token.content for token in inner.get_added_tokens_decoder().values() if token.special}
    inner.add_special_tokens([one for one in named if one not in marked and inner.token_to_id(one) is not None])


def _token(config: dict[str, Any], role: str) -> str:
    entry = config.get(f"{role}_token") or f"[{role.upper()}]"
    return str(entry["content"] if isinstance(entry, dict) else entry)


def _word_pieces(folder: Path, name: str, config: dict[str, Any]) -> tokenizers.Tokenizer:
    model = tokenizers.models.WordPiece.from_file(str(folder / "vocab.txt"), unk_token=_token(config, "unk"))
    inner = tokenizers.Tokenizer(model)
    lowercase = config.get("do_lower_case")
    if lowercase is None:
        lowercase = not any(word.isascii() and word.isalpha() and not word.islower() for word in inner.get_vocab())
        case = "no capitals, so text is lower-cased" if lowercase else "capitals, so text keeps its case"
        log.warning("%s does not say whether it is cased. Its vocabulary has %s.", name, case)
    inner.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    sep, cls = ((token, inner.token_to_id(token)) for token in (_token(config, "sep"), _token(config, "cls")))
    inner.post_processor = processors.BertProcessing(sep, cls)
    return inner


def _byte_pairs(folder: Path, *, wrapped: bool) -> tokenizers.Tokenizer:
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    )
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if wrapped:
        sep, cls = ((token, inner.token_to_id(token)) for token in ("</s>", "<s>"))
        inner.post_processor = processors.RobertaProcessing(sep, cls, add_prefix_space=False)
    return inner
