"""What decides a store's contents, once every flag has been settled. A manifest records these as they are."""

from typing import Annotated, Any, Literal

import msgspec

from layertap_engine.system.errors import InputError
from .ablations import OF_THE_INPUT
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
from .layers import format_layers
from .taps import SCORE, Site, Tap, taps_of

Count = Annotated[int, msgspec.Meta(ge=0)]
NOT_EMPTY = msgspec.Meta(min_length=1)
CONVENTIONS = 2
"""The rules by which this release feeds text and sums scores. `store/conventions.py` says how those of 1 differ."""
_DERIVED = ("causal", "frame", "truncation_side", "conventions")
"""The fields of `Options` that no flag sets."""


def shown(name: str, value: Any) -> str:
    """A recorded flag's value, as it would be typed."""
    if isinstance(value, tuple):
        return format_layers(value) if name == "layers" else (" " if name == "where" else ",").join(value) or "unset"
    return "unset" if value is None else ("on" if value else "off") if isinstance(value, bool) else str(value)


class Recorded(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A part of the store format. A new field needs a default, or stores written earlier stop opening.

    A field that this release does not know is refused, since it may change what the vectors mean.
    """


class Frame(Recorded, frozen=True):
    """The text that is fed around each record: a prompt, or a chat template's."""

    before: str = ""
    after: str = ""
    trims: bool = False
    """Whether the record loses the white space at its ends."""
    bare: bool = False
    """Whether the tokenizer's own special tokens are left out."""
    unpooled: Count = 0
    """How many of the input's first tokens a sentence's vector leaves out."""


class Options(Recorded, frozen=True):
    """How records become rows."""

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
    """For the ablations that draw lots. Otherwise 0."""
    recipe: Literal["sentence-transformers"] | None = None
    mask: bool = False
    score: Score | None = None
    boundary: Boundary = "none"
    control_tokens: ControlTokens = "text"
    start_token: str | None = None
    """Fed before each record, in place of what the tokenizer's template puts there. None leaves that as it is."""
    spacing: Literal["written", "spaces"] = "spaces"
    prompt: str | None = None
    # No flag sets the rest. They follow from the model and its recipe.
    causal: bool = False
    """Whether a pair is one running text, and a long record's tokens come from the first window that has them."""
    frame: Frame | None = None
    truncation_side: Literal["right", "left"] = "right"
    conventions: Count = 1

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
        if self.boundary != "none" and (self.score != "surprisal" or self.unit not in ("word", "span")):
            raise InputError(
                "--boundary corrects the surprisal of words. Add --score surprisal, with --unit word or span."
            )
        if (self.mask or self.score) and (moved := sorted({*self.ablate} & {*OF_THE_INPUT})):
            flag = "--mask" if self.mask else "--score"
            raise InputError(
                f"{flag} needs the words in their context, and --ablate {moved[0]} moves them. Drop one of the two."
            )
        if self.frame and "context" in self.ablate:
            raise InputError("--ablate context runs each word alone, and a prompt is context. Drop one of the two.")
        if not self.taps:
            raise InputError(f"--sites {self.sites[0]} is inside a block, and layer 0 has none. Choose other --layers.")

    @property
    def taps(self) -> tuple[Tap, ...]:
        """One for each vector column, in their order."""
        return taps_of(self.layers, self.sites)

    @property
    def flags(self) -> dict[str, Any]:
        """Those of its fields that are keywords of `extract`."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if name not in _DERIVED}

    @property
    def derived(self) -> dict[str, Any]:
        """The other fields."""
        return {name: getattr(self, name) for name in _DERIVED}

    @property
    def spelt_out(self) -> dict[str, Any]:
        """Its `flags`, with a value in place of each None that `extract` would replace by a default."""
        absent = {"start_token": TEMPLATE, "recipe": "none", "prompt": ""}
        return self.flags | {name: getattr(self, name) or value for name, value in absent.items()}

    @property
    def is_scoring(self) -> bool:
        return self.taps[0].site == SCORE

    def for_scoring(self, depth: int) -> "Options":
        """Those of the back end that runs the head."""
        plain: dict[str, Any] = {"unit": "token", "spans": None, "pool": "mean", "boundary": "none", "mask": False}
        plain |= {"recipe": None, "special": "none" if self.special == "none" else "drop", "no_vectors": True}
        return msgspec.structs.replace(self, layers=(depth,), sites=(SCORE,), dtype="float32", **plain)


class Reading(Recorded, frozen=True):
    """Which of the input's fields, records and words are used."""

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
    """The names of the parallel files' columns."""
    group_by: tuple[str, ...] = ()


Rung = Literal["fine", "float32"]
Mix = dict[str, Rung]
"""The products that the native back end computes more finely than in its fastest form, by name."""
