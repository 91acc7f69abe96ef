"""What decides a store's contents, once every flag has been settled. A manifest records these as they are."""

from typing import Annotated, Any, Literal

import msgspec

from layertap_engine.system.errors import InputError
from .ablations import OF_THE_INPUT
from .choices import (
    Boundary,
    ControlTokens,
    DType,
    Long,
    Match,
    OnError,
    Pool,
    Precision,
    RecipeName,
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
_ADDED = {"recipe": None, "mask": False, "score": None, "boundary": "none", "control_tokens": "text"}


def without_unused(fields: dict[str, Any]) -> dict[str, Any]:
    """Leave out the options that came after the first release, where they have their defaults."""
    return {
        name: value for name, value in fields.items() if name not in _ADDED or (value or None) != (_ADDED[name] or None)
    }


def shown(name: str, value: Any) -> str:
    """A recorded flag's value, as it would be typed."""
    if isinstance(value, tuple):
        return format_layers(value) if name == "layers" else (" " if name == "where" else ",").join(value) or "unset"
    return "unset" if value is None else ("on" if value else "off") if isinstance(value, bool) else str(value)


class Recorded(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A part of the store format. A new field needs a default, or stores written earlier stop opening.

    A field that this release does not know is refused, since it may change what the vectors mean.
    """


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
    recipe: RecipeName | None = None
    mask: bool = False
    score: Score | None = None
    boundary: Boundary = "none"
    control_tokens: ControlTokens = "text"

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
        if not self.taps:
            raise InputError(f"--sites {self.sites[0]} is inside a block, and layer 0 has none. Choose other --layers.")

    @property
    def taps(self) -> tuple[Tap, ...]:
        """One for each vector column, in their order."""
        return taps_of(self.layers, self.sites)

    @property
    def is_scoring(self) -> bool:
        return self.taps[0].site == SCORE

    def for_scoring(self, depth: int) -> "Options":
        """Those of the back end that runs the head."""
        plain: dict[str, Any] = {"unit": "token", "spans": None, "pool": "mean", "boundary": "none", "mask": False}
        plain |= {"recipe": None, "special": "none" if self.special == "none" else "drop", "no_vectors": True}
        return msgspec.structs.replace(self, layers=(depth,), sites=(SCORE,), dtype="float32", **plain)

    def __repr__(self) -> str:
        """Saved results hold a hash of this, so it must stay what it was."""
        shown = without_unused(msgspec.structs.asdict(self))
        return f"Options({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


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


Rung = Literal["fine", "float32"]
Mix = dict[str, Rung]
"""The products that the native back end computes more finely than in its fastest form, by name."""
