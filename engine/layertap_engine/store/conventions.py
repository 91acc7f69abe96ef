"""Compare how the text of two stores was fed to the model and scored, so that stores which differ are never mixed.

The rules have a version, `Options.conventions`. Version 1 differs from the present one in two ways:

- It gave a causal model no start token of ours, joined its pairs without a space, and took each token of a long record
  from the middle of a window. A store's options record all this, so such a store can still grow.
- It summed scores, matched features and read two kinds of tokenizer in ways that this release cannot repeat.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from layertap_engine.config.choices import TEMPLATE, find_name
from layertap_engine.config.options import CONVENTIONS, Frame, Options
from layertap_engine.corpus.cells import FEATURE_COLUMNS
from layertap_engine.corpus.spacing import MISC
from .contents import Contents
from .manifest import Manifest

CONVENTION_OPTIONS = (
    "start_token",
    "spacing",
    "control_tokens",
    "prompt",
    "chat",
    "generation_prompt",
    "context",
    "causal",
    "frame",
    "truncation_side",
    "conventions",
)
"""The options that `Conventions` compares. Two stores may differ in one of them if it affects none of their rows."""
_TOKENIZER_RULE = "the tokenizer's handling of spaces"


@dataclass(frozen=True)
class Conventions:
    """The settings that affected how one store's text was fed and scored."""

    settings: Mapping[str, object]
    """Each setting's value, under the name that messages give it. Settings that affect no row are left out."""

    @classmethod
    def of(cls, contents: Contents, options: Options | None = None, *, typed: bool | None = None) -> "Conventions":
        """Return a store's conventions, or those that it would have under other `options`.

        `typed` says whether those other options would feed any control token that is typed in the text.
        """
        manifest = contents.manifest
        counts = contents.counts()
        first_block = next(contents.records([0]))
        options = options or manifest.options
        frame = options.frame or Frame()
        if typed is None:
            typed = counts["typed"] > 0
        release = "this release" if options.conventions == CONVENTIONS else "an earlier release"

        settings: dict[str, object] = {"--chat, or the chat template": (manifest.chat_template or "none")[:8]}
        if not manifest.chat_template:
            settings["--start-token"] = options.start_token or TEMPLATE
        elif options.special == "keep" or not options.causal:
            settings["--generation-prompt"] = "on" if options.generation_prompt else "off"
        settings["--prompt, or the recipe's chat template"] = repr(f"{frame.before}...{frame.after}")
        settings["--context"] = "unset" if options.context is None else options.context
        if find_name(MISC, first_block["words"].type.value_type.names):
            settings["--spacing"] = options.spacing
        if options.control_tokens != "auto" or typed:
            settings["--control-tokens"] = "text" if options.control_tokens == "text" else "feed"
        if counts["windowed"]:
            settings["the window that a long record's tokens come from"] = "first" if options.causal else "most central"
        if counts["truncated"]:
            settings["the side that is truncated"] = options.truncation_side
        if "text_pair" in first_block.schema.names:
            settings["the joining of pairs"] = "as one text" if options.causal else "by the tokenizer"
        if manifest.model.respaced:
            settings[_TOKENIZER_RULE] = release
        elif manifest.options.conventions < CONVENTIONS:  # version 1 did not record whether the tokenizer is affected
            settings[_TOKENIZER_RULE] = "an earlier release"
        return cls(settings | dict.fromkeys(_changed_rules(manifest), release))

    def conflicts(self, other: "Conventions") -> Iterator[str]:
        """Describe each setting that affects both stores and differs between them."""
        for name, ours in self.settings.items():
            theirs = other.settings.get(name, ours)
            if ours != theirs:
                yield f"{name} ({ours} and {theirs})"


def unrepeatable_rule(manifest: Manifest, *, respaced: bool) -> str | None:
    """Name an old rule that keeps this release from adding rows like the store's own, or return None if there is none.

    `respaced` comes from the model's card, and says whether version 1 read its tokenizer differently.
    """
    if manifest.options.conventions == CONVENTIONS:
        return None
    return _TOKENIZER_RULE if respaced else next(_changed_rules(manifest), None)


def can_repeat_scores(options: Options) -> bool:
    """Return whether this release would give the scores that a store with these options has."""
    return options.conventions == CONVENTIONS or not _has_changed_scores(options)


def _has_changed_scores(options: Options) -> bool:
    return bool(options.score and (options.score != "pll" or options.unit in ("word", "span")))


def _changed_rules(manifest: Manifest) -> Iterator[str]:
    """Name the rules that have changed since version 1 and that affect this store, whichever version made it."""
    options = manifest.options
    if _has_changed_scores(options):
        yield "the rules for --score"
    if any("=" in clause and find_name(clause.partition("=")[0], FEATURE_COLUMNS) for clause in manifest.reading.where):
        yield "the matching of features by --where"
