"""Build a model's tokenizer from its files, as transformers would."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from layertap_engine.system.errors import InputError, first_line, log, require
from layertap_engine.tokenize.prompts import ChatTemplate
from layertap_engine.tokenize.tokenizer import Tokenizer
from .hub import CHAT_TEMPLATE, SENTENCEPIECE_FILES, VOCABULARY_FILES, read_optional

_NORMALIZER_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_ROLES = {
    "bos": ("<s>", "<|endoftext|>"),
    "eos": ("</s>", "<|endoftext|>"),
    "mask": ("[MASK]", "<mask>"),
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]",),
}
"""The usual spellings of each special token, for when the files do not name it."""
_PYTHON_TOKENIZERS = {
    "bartpho",
    "bertjapanese",
    "bertweet",
    "byt5",
    "flaubert",
    "phobert",
    "rocbert",
    "roformer",
    "xlm",
}
"""These tokenizers split or clean text in Python, so a tokenizer.json cannot describe them."""
_TOKEN_SETTINGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in (*VOCABULARY_FILES, *SENTENCEPIECE_FILES))


def load_tokenizer(folder: Path, name: str, family: str | None, model_config: dict[str, Any]) -> tuple[Tokenizer, bool]:
    """Return the tokenizer of a model, and the value of `ModelCard.respaced`.

    `family` is None if the model runs in transformers, which then loads the tokenizer too. Otherwise the tokenizer is
    built without transformers, unless its files are of another kind, such as a SentencePiece file alone.
    """
    config = read_optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= read_optional(folder / "special_tokens_map.json")
    present = {entry.name for entry in folder.iterdir()}
    if not has_vocabulary(folder):
        raise InputError(f"{name} has no tokenizer.json or vocabulary. Save the tokenizer in the model's folder.")
    named = str(config.get("tokenizer_class") or model_config.get("tokenizer_class") or family)
    kind = named.lower().removesuffix("fast").removesuffix("tokenizer").replace("-", "")
    respaced = False
    try:
        if family and "tokenizer.json" in present and kind not in _PYTHON_TOKENIZERS:
            inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            respaced = _update_space_handling(inner, family, kind, config)
        elif family and "vocab.txt" in present and kind in ("bert", "distilbert", "electra"):
            inner = _wordpiece_tokenizer(folder, name, config)
        elif "vocab.txt" in present and kind == "esm":
            vocabulary, end = (folder / "vocab.txt").read_text("utf-8").split(), config.get("eos_token", "<eos>")
            inner = _residue_tokenizer(vocabulary, end and _content(end))
        elif family and {"vocab.json", "merges.txt"} <= present and kind in ("gpt2", "roberta"):
            inner = _bpe_tokenizer(folder)
        else:
            transformers = require("transformers", f"{name} has a tokenizer that layertap cannot build itself")
            return copy_tokenizer(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)), False
        if kind in ("pretrained", "tokenizersbackend"):  # with no class of its own, its tokenizer.json decides this
            config.pop("add_prefix_space", None)
        _configure(inner, folder, config)
        roles = {role: _token_for(inner, config, role) for role in _ROLES}
        if "tokenizer.json" not in present and kind != "esm":
            inner.post_processor = _post_processor(inner, kind, roles, config)
        file = folder / CHAT_TEMPLATE
        template = file.read_text("utf-8") if file.is_file() else config.get("chat_template")
        return Tokenizer(inner, roles, _chat_template(template, config)), respaced
    except InputError:
        raise
    except Exception as error:  # tokenizers raises nothing more specific
        remedy = (
            f"{named} cannot say where its tokens lie in the text. Use a model with another tokenizer"
            if kind in _PYTHON_TOKENIZERS
            else f"{first_line(error)}. Save it again"
        )
        raise InputError(f"Cannot read the tokenizer of {name}: {remedy}.") from error


def copy_tokenizer(tokenizer: Any) -> Tokenizer:
    """Copy a tokenizer from the transformers or the tokenizers library. The original is left as it was."""
    inner = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if type(tokenizer).__name__ == "EsmTokenizer":
        inner = _residue_tokenizer(tokenizer.all_tokens, tokenizer.eos_token)
        inner.add_tokens([token for _, token in sorted(tokenizer.added_tokens_decoder.items())])
    if not isinstance(inner, tokenizers.Tokenizer):
        raise InputError(
            f"A {type(tokenizer).__name__} does not say where its tokens lie in the text, so words cannot be aligned. "
            "Use a model whose tokenizer is one of the tokenizers library."
        )
    inner, given = tokenizers.Tokenizer.from_str(inner.to_str()), getattr(tokenizer, "special_tokens_map", {})
    chat = _chat_template(getattr(tokenizer, "chat_template", None), given)
    return Tokenizer(inner, {role: _token_for(inner, given, role) for role in _ROLES}, chat)


def _chat_template(given: Any, config: dict[str, Any]) -> ChatTemplate | None:
    """Return the chat template, if there is one. Of several named templates, the default one is used."""
    named = {one["name"]: one["template"] for one in given} if isinstance(given, list) else given
    tokens = {f"{role}_token": _content(entry) for role in _ROLES if (entry := config.get(f"{role}_token"))}
    source = named.get("default") if isinstance(named, dict) else named
    return ChatTemplate(source, tokens) if source and isinstance(source, str) else None


def _update_space_handling(inner: tokenizers.Tokenizer, family: str, kind: str, config: dict[str, Any]) -> bool:
    """Change how an older tokenizer.json treats spaces, as transformers does. Returns `ModelCard.respaced`."""
    prefixed, splitter = config.get("add_prefix_space") is not False, inner.pre_tokenizer
    if kind == "t5":
        inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    elif kind in ("xlmroberta", "camembert"):
        marker = pre_tokenizers.Metaspace(prepend_scheme="always" if prefixed else "never")
        inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marker])
        inner.normalizer = _character_map(inner.normalizer)
        return isinstance(splitter, pre_tokenizers.Metaspace)
    elif kind == "llama" and getattr(inner.model, "byte_fallback", False):
        if family == "mistral":  # transformers ignores the class that such a model names, and follows the file
            return not isinstance(splitter, pre_tokenizers.Metaspace)
        scheme = "never" if not prefixed else "always" if config.get("legacy") else "first"
        inner.normalizer, inner.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return False


def _character_map(normalizer: Any) -> Any:
    """Return SentencePiece's table of characters, which is the only step of the normalizer that transformers keeps."""
    steps = list(normalizer) if isinstance(normalizer, normalizers.Sequence) else [normalizer]
    return next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)


def _configure(inner: tokenizers.Tokenizer, folder: Path, config: dict[str, Any]) -> None:
    """Apply tokenizer_config.json and the added tokens. As in transformers, they override tokenizer.json."""
    if isinstance(inner.normalizer, normalizers.BertNormalizer):
        for setting, attribute in _NORMALIZER_SETTINGS.items():
            if setting in config:
                setattr(inner.normalizer, attribute, config[setting])
    if isinstance(inner.pre_tokenizer, pre_tokenizers.ByteLevel) and config.get("add_prefix_space") is not None:
        inner.pre_tokenizer.add_prefix_space = config["add_prefix_space"]
    added = {number: {"content": word} for word, number in read_optional(folder / "added_tokens.json").items()}
    added |= {int(number): token for number, token in (config.get("added_tokens_decoder") or {}).items()}
    known = {token.content for token in inner.get_added_tokens_decoder().values()}
    for _, token in sorted(added.items()):
        if token["content"] not in known:
            inner.add_tokens([tokenizers.AddedToken(**{key: token[key] for key in _TOKEN_SETTINGS if key in token})])
    marked = {token.content for token in inner.get_added_tokens_decoder().values() if token.special}
    named: list[str | None] = [_content(entry) for role in _ROLES if (entry := config.get(f"{role}_token"))]
    if not marked:  # a bare vocabulary does not say which tokens are special
        named += [*(_token_for(inner, config, role) for role in _ROLES), "<s>", "</s>", "<pad>", "<mask>"]
    for extra in (config.get(key) or () for key in ("additional_special_tokens", "extra_special_tokens")):
        named += map(_content, extra.values() if isinstance(extra, dict) else extra)
    inner.add_special_tokens([one for one in named if one and one not in marked and inner.token_to_id(one) is not None])


def _token_for(inner: tokenizers.Tokenizer, config: dict[str, Any], role: str) -> str | None:
    """Return the special token for a role: the one that the config names, or else a usual one in the vocabulary."""
    usual = (token for token in _ROLES[role] if inner.token_to_id(token) is not None)
    return _content(entry) if (entry := config.get(f"{role}_token")) else next(usual, None)


def _content(entry: object) -> str:
    return str(entry["content"] if isinstance(entry, dict) else entry)


def _post_processor(
    inner: tokenizers.Tokenizer, kind: str, roles: dict[str, str | None], config: dict[str, Any]
) -> Any:
    """Return the step that puts special tokens around a text, for a tokenizer that has no tokenizer.json."""
    ids = {role: (token, inner.token_to_id(token)) for role, token in roles.items() if token}
    if kind == "roberta":
        return processors.RobertaProcessing(ids["sep"], ids["cls"], add_prefix_space=False)
    if kind != "gpt2":
        return processors.BertProcessing(ids["sep"], ids["cls"])
    before, after = ([ids[role]] if config.get(f"add_{role}_token") and role in ids else [] for role in ("bos", "eos"))
    first = [f"{item}:0" for item in (*dict(before), "$A", *dict(after))]
    second = [f"{item}:1" for item in (*dict(before), "$B", *dict(after))]
    return processors.TemplateProcessing(first, first + second, list(dict(before + after).items()))


def _wordpiece_tokenizer(folder: Path, name: str, config: dict[str, Any]) -> tokenizers.Tokenizer:
    model = tokenizers.models.WordPiece.from_file(
        str(folder / "vocab.txt"), unk_token=_content(config.get("unk_token") or "[UNK]")
    )
    inner = tokenizers.Tokenizer(model)
    lowercase = config.get("do_lower_case")
    if lowercase is None:
        lowercase = not any(word.isascii() and word.isalpha() and not word.islower() for word in inner.get_vocab())
        case = "no capitals, so text is lower-cased" if lowercase else "capitals, so text keeps its case"
        log.warning("%s does not say whether it is cased. Its vocabulary has %s.", name, case)
    inner.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return inner


def _residue_tokenizer(vocabulary: list[str], end: str | None) -> tokenizers.Tokenizer:
    """Build ESM's tokenizer. Each residue is a token, and so is each run of unknown characters.

    `end` is the token that follows a sequence. The Nucleotide Transformer has none.
    """
    ids = {token: number for number, token in enumerate(vocabulary)}
    special = [token for token in vocabulary if token.startswith("<")]
    residues = sorted(set(vocabulary) - set(special), key=len, reverse=True)
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="<unk>"))
    each_residue = pre_tokenizers.Split(tokenizers.Regex("|".join(map(re.escape, residues))), "isolated")
    inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), each_residue])
    ends = [end] if end else []
    single, used = ["<cls>", "$A", *ends], [(token, ids[token]) for token in ("<cls>", *ends)]
    inner.post_processor = processors.TemplateProcessing(single, [*single, "$B", *ends], used)
    inner.add_special_tokens(special)
    return inner


def _bpe_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    )
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return inner
