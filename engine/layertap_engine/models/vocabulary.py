"""Build a model's tokenizer from its files, as transformers would."""

import logging
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from layertap_engine.errors import InputError, first_line
from layertap_engine.models.hub import read_json
from layertap_engine.tokenize.tokens import Tokenizer

TOKENIZER_FILES = ("added_tokens.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt")

_NORMALIZER_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_WORDPIECE_CLASSES = ("Bert", "DistilBert", "Electra")

log = logging.getLogger("layertap")


def load_tokenizer(folder: Path, name: str) -> Tokenizer:
    config = read_json(path) if (path := folder / "tokenizer_config.json").is_file() else {}
    if not any((folder / file).is_file() for file in ("tokenizer.json", "vocab.txt")):
        raise InputError(f"{name} has neither tokenizer.json nor vocab.txt. Save the tokenizer in the model's folder.")
    try:
        if (path := folder / "tokenizer.json").is_file():
            inner = tokenizers.Tokenizer.from_file(str(path))
        else:
            inner = _from_vocabulary(folder, name, config)
    except InputError:
        raise
    except Exception as error:  # tokenizers raises nothing more specific
        raise InputError(f"Cannot read the tokenizer of {name}: {first_line(error)}. Save it again.") from error
    if isinstance(inner.normalizer, normalizers.BertNormalizer):
        for setting, attribute in _NORMALIZER_SETTINGS.items():
            if setting in config:
                setattr(inner.normalizer, attribute, config[setting])
    return Tokenizer(inner)


def _from_vocabulary(folder: Path, name: str, config: dict[str, Any]) -> tokenizers.Tokenizer:
    kind = config.get("tokenizer_class") or "Bert"
    if kind.removesuffix("Fast").removesuffix("Tokenizer") not in _WORDPIECE_CLASSES:
        raise InputError(f"{name} needs {kind}, which has no tokenizer.json. Use a model that has one.")

    def token(role: str) -> str:
        entry = config.get(f"{role}_token") or f"[{role.upper()}]"
        return str(entry["content"] if isinstance(entry, dict) else entry)

    inner = tokenizers.Tokenizer(
        tokenizers.models.WordPiece.from_file(str(folder / "vocab.txt"), unk_token=token("unk"))
    )
    lowercase = config.get("do_lower_case")
    if lowercase is None:
        lowercase = not any(word.isascii() and word.isalpha() and not word.islower() for word in inner.get_vocab())
        case = "no capitals, so text is lower-cased" if lowercase else "capitals, so text keeps its case"
        log.warning("%s does not say whether it is cased. Its vocabulary has %s.", name, case)
    inner.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    sep, cls = ((token(role), inner.token_to_id(token(role))) for role in ("sep", "cls"))
    inner.post_processor = processors.BertProcessing(sep, cls)
    if (path := folder / "added_tokens.json").is_file():
        added = read_json(path)
        inner.add_tokens([word for word in sorted(added, key=added.__getitem__) if inner.token_to_id(word) is None])
    return inner
