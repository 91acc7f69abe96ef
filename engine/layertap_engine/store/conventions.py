"""How a store's text was fed to the model and scored, so that stores which differ in that are never mixed.

Conventions 1 fed a causal model no start token of layertap's, joined its pairs without a space, and took a long
record's tokens from the middle of their windows. Their options say so, and such a store can still grow. They also
summed scores, matched features and read two kinds of tokenizer in ways that this release does not repeat.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from layertap_engine.config.choices import TEMPLATE
from layertap_engine.config.names import find_name
from layertap_engine.config.options import CONVENTIONS, Frame, Options
from layertap_engine.corpus.features import FEATURE_COLUMNS
from layertap_engine.corpus.spacing import MISC
from .contents import Contents
from .manifest import Manifest

OPTIONS = ("start_token", "spacing", "control_tokens", "prompt", "causal", "frame", "truncation_side", "conventions")
"""The options that are compared here, where they matter, and not as they stand."""
_TOKENIZER = "the tokenizer's handling of spaces"


@dataclass(frozen=True)
class Conventions:
    settings: Mapping[str, object]
    """By the name that a message gives each. One that changes nothing in the store is left out."""

    @classmethod
    def of(cls, contents: Contents, options: Options | None = None, *, typed: bool | None = None) -> "Conventions":
        """Those of a store, or those that it would have under other `options`, which may feed `typed` tokens."""
        manifest, counts = contents.manifest, contents.counts()
        options, block = options or manifest.options, next(contents.records([0]))
        frame = options.frame or Frame()
        release = "this release" if options.conventions == CONVENTIONS else "an earlier release"
        settings: dict[str, object] = {"--start-token": options.start_token or TEMPLATE}
        settings["--prompt, or the recipe's chat template"] = repr(f"{frame.before}...{frame.after}")
        if find_name(MISC, block["words"].type.value_type.names):
            settings["--spacing"] = options.spacing
        if options.control_tokens != "auto" or (counts["typed"] if typed is None else typed):
            settings["--control-tokens"] = "text" if options.control_tokens == "text" else "feed"
        if counts["windowed"]:
            settings["the window that a long record's tokens come from"] = "first" if options.causal else "most central"
        if counts["truncated"]:
            settings["the side that is truncated"] = options.truncation_side
        if "text_pair" in block.schema.names:
            settings["the joining of pairs"] = "as one text" if options.causal else "by the tokenizer"
        if manifest.model.respaced or manifest.options.conventions < CONVENTIONS:  # an older card does not say
            settings[_TOKENIZER] = release if manifest.model.respaced else "an earlier release"
        return cls(settings | dict.fromkeys(_changed_rules(manifest), release))

    def conflicts(self, other: "Conventions") -> Iterator[str]:
        for name, ours in self.settings.items():
            if ours != (theirs := other.settings.get(name, ours)):
                yield f"{name} ({ours} and {theirs})"


def unrepeatable(manifest: Manifest, *, respaced: bool) -> str | None:
    """What keeps this release from adding rows like a store's own. `respaced` is that of the model's card."""
    if manifest.options.conventions == CONVENTIONS:
        return None
    return _TOKENIZER if respaced else next(_changed_rules(manifest), None)


def _changed_rules(manifest: Manifest) -> Iterator[str]:
    """Those that bear on this store, whichever conventions it has."""
    options = manifest.options
    if options.score and (options.score != "pll" or options.unit in ("word", "span")):
        yield "the rules for --score"
    if any("=" in clause and find_name(clause.partition("=")[0], FEATURE_COLUMNS) for clause in manifest.reading.where):
        yield "the matching of features by --where"
