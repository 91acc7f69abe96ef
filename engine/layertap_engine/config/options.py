"""The settings that decide a store's contents, with every default filled in. The manifest records them as they are."""

from typing import Annotated, Any, Literal

import msgspec

from layertap_engine.system.errors import InputError
from .ablations import INPUT_ABLATIONS
from .choices import (
    TEMPLATE,
    Boundary,
    ControlTokens,
    DType,
    Long,
    Match,
    OnError,
    Pool,
    Precision,
    Records,
    Score,
    Special,
    Unit,
    WordRule,
)
from .layers import SCORE, Site, Tap, format_layers, taps_of

Count = Annotated[int, msgspec.Meta(ge=0)]
NOT_EMPTY = msgspec.Meta(min_length=1)
CONVENTIONS = 2
"""The version of the rules for feeding text and summing scores. `store/conventions.py` says how version 1 differs."""
_DERIVED = ("causal", "frame", "truncation_side", "conventions", "direction_hashes")
"""The fields of `Options` that no flag sets."""

ProductPrecision = Literal["fine", "float32"]
"""The two slower and more precise forms in which the native back end can compute a matrix product."""
PrecisionMix = dict[str, ProductPrecision]
"""The precision of each matrix product, by name, for which the native back end does not use its fastest form."""


def format_flag_value(name: str, value: Any) -> str:
    """Write the recorded value of a flag as a user would type it."""
    if value is None:
        return "unset"
    if isinstance(value, bool):
        return "on" if value else "off"
    if not isinstance(value, tuple):
        return str(value)
    if name == "layers":
        return format_layers(value)
    separator = " " if name == "where" else ","
    return separator.join(value) or "unset"


class Recorded(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of every type that a store records. A new field needs a default, or older stores stop opening.

    A field that this release does not know is refused, since it may change what the vectors mean.
    """


class Frame(Recorded, frozen=True):
    """The text that is fed around each record: a prompt, or what a chat template adds."""

    before: str = ""
    after: str = ""
    trims: bool = False
    """Whether the record loses the white space at its ends."""
    bare: bool = False
    """Whether the tokenizer's own special tokens are left out."""
    unpooled: Count = 0
    """The number of tokens at the start of the input that are left out of a sentence's vector."""


class Options(Recorded, frozen=True):
    """The settings by which records are turned into rows."""

    layers: Annotated[tuple[Count, ...], NOT_EMPTY]
    unit: Unit
    pool: Pool
    special: Special
    word_rule: WordRule
    long: Long
    max_length: Count
    precision: Precision
    dtype: DType
    no_vectors: bool
    spans: str | None = None
    sites: Annotated[tuple[Site, ...], NOT_EMPTY] = ("layer",)
    ablate: tuple[str, ...] = ()
    seed: int = 0
    """The seed for random ablations. It is 0 if there are none."""
    recipe: Literal["sentence-transformers"] | None = None
    mask: bool = False
    score: Score | None = None
    lens: bool = False
    steer: str | None = None
    boundary: Boundary = "none"
    control_tokens: ControlTokens = "text"
    start_token: str | None = None
    """The token that is fed before each record in place of the tokenizer's own. None keeps the tokenizer's."""
    spacing: Literal["written", "spaces"] = "spaces"
    prompt: str | None = None
    chat: bool = False
    generation_prompt: bool = False
    context: Count | None = None
    # No flag sets the rest. They follow from the model and its recipe.
    causal: bool = False
    """If true, a pair is fed as one text, and each token of a long record comes from the first window that has it."""
    frame: Frame | None = None
    truncation_side: Literal["right", "left"] = "right"
    conventions: Count = 1
    direction_hashes: tuple[str, ...] = ()
    """The SHA-256 of the file that is ablated, and then of the one that steers."""

    def __post_init__(self) -> None:
        if self.unit == "span" and not self.spans:
            raise InputError("--unit span needs to know the spans. Name a column of BIO tags or objects with --spans.")
        if self.spans and self.unit != "span":
            raise InputError("--spans names the spans that get a row each. Add --unit span.")
        if self.pool == "cls" and self.unit != "sentence":
            raise InputError("--pool cls gives one vector for a whole record. Add --unit sentence.")
        if self.pool == "cls" and self.special == "none":
            raise InputError("--pool cls reads a special token, and --special none leaves it out. Drop one of the two.")
        if self.pool == "cls" and "context" in self.ablate:
            raise InputError(
                "--ablate context runs each word alone, so --pool cls would see none. Choose another --pool."
            )
        if self.mask and self.unit == "sentence":
            raise InputError("--mask would hide the whole sentence. Choose --unit word, span or token.")
        if self.mask and self.unit == "turn":
            raise InputError("--mask would hide the whole message. Choose --unit word or token.")
        if self.boundary != "none" and (self.score != "surprisal" or self.unit not in ("word", "span")):
            raise InputError(
                "--boundary corrects the surprisal of words. Add --score surprisal, with --unit word or span."
            )
        if self.lens and not self.score:
            raise InputError("--lens scores the text from each layer. Add --score.")
        moved = sorted(set(self.ablate).intersection(INPUT_ABLATIONS))
        if (self.mask or self.score) and moved:
            flag = "--mask" if self.mask else "--score"
            raise InputError(
                f"{flag} needs the words in their context, and --ablate {moved[0]} moves them. Drop one of the two."
            )
        if self.context is not None and self.unit == "sentence":
            raise InputError(
                "--context limits what comes before a row, and nothing precedes a whole record. Choose another --unit."
            )
        if self.context is not None and moved:
            raise InputError(
                f"--context keeps the tokens before a row, and --ablate {moved[0]} moves them. Drop one of the two."
            )
        if self.frame and "context" in self.ablate:
            raise InputError("--ablate context runs each word alone, and a prompt is context. Drop one of the two.")
        if not self.taps:
            raise InputError(f"--sites {self.sites[0]} is inside a block, and layer 0 has none. Choose other --layers.")

    @property
    def taps(self) -> tuple[Tap, ...]:
        """The tap of each vector column, in the order of the columns."""
        return taps_of(self.layers, self.sites)

    @property
    def interventions(self) -> tuple[str, ...]:
        """The ablations, and the steering if there is any."""
        return (*self.ablate, f"steer:{self.steer}") if self.steer else self.ablate

    @property
    def flags(self) -> dict[str, Any]:
        """The fields that are keywords of `extract`."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if name not in _DERIVED}

    @property
    def derived(self) -> dict[str, Any]:
        """The fields that no flag sets, because they follow from the model and its recipe."""
        return {name: getattr(self, name) for name in _DERIVED}

    @property
    def explicit_flags(self) -> dict[str, Any]:
        """The keywords that make `extract` arrive at these options again, whatever its defaults are.

        In the options, None means "nothing". In a call it would ask for the default, so it is replaced here.
        """
        absent = {"start_token": TEMPLATE, "recipe": "none", "prompt": ""}
        return self.flags | {name: getattr(self, name) or value for name, value in absent.items()}

    @property
    def is_scoring(self) -> bool:
        return self.taps[0].site == SCORE

    @property
    def keeps_single_rows(self) -> bool:
        """Whether the back end's vectors or scores are kept for each row, and not only as statistics."""
        return self.is_scoring or not self.no_vectors

    def without_scores(self) -> "Options":
        """Return the options that give the same vectors, and no scores."""
        return msgspec.structs.replace(self, score=None, lens=False, boundary="none")

    def for_scoring(self, depth: int) -> "Options":
        """Return the options for the second back end that `--score` needs, which runs the language-model head."""
        return msgspec.structs.replace(
            self,
            layers=tuple(sorted({depth, *self.layers})) if self.lens else (depth,),
            sites=(SCORE,),
            unit="token",
            spans=None,
            pool="mean",
            special="none" if self.special == "none" else "drop",
            boundary="none",
            mask=False,
            recipe=None,
            dtype="float32",
            no_vectors=True,
        )


class Reading(Recorded, frozen=True):
    """The settings that choose which of the input's fields, records and words are used."""

    text_column: str | None = None
    pair_column: str | None = None
    on_error: OnError = "stop"
    words: tuple[str, ...] = ()
    match: Match = "casefold"
    max_per_word: int | None = None
    where: tuple[str, ...] = ()
    seed: int = 0
    columns: tuple[str, ...] = ()
    sheet: str | None = None
    records: Records = "line"
    labels: tuple[str, ...] = ()
    """The names of the columns that `--labels` adds."""
    group_by: tuple[str, ...] = ()
