"""The flags of `extract`. Other commands borrow from them."""

from collections.abc import Iterable, Sequence
from typing import Any

from .ablations import Ablate
from .choices import (
    DEFAULT_MODEL,
    BackendName,
    Boundary,
    ControlTokens,
    Device,
    DType,
    Format,
    InputFormat,
    Inputs,
    LabelFiles,
    Long,
    Match,
    Names,
    OnError,
    PathLike,
    Pool,
    Precision,
    RecipeName,
    Records,
    Score,
    Spacing,
    Special,
    Unit,
    Where,
    WordRule,
)
from .declare import Flags, argument, flag
from .layers import Layers
from .taps import SITES, Sites

SITE_NAMES = ",".join(SITES)


class CorpusFlags(Flags):
    text_column: str | None = flag(
        None, "The text's column. By default, one called words, text, tokens or sentence.", "NAME"
    )
    pair_column: str | None = flag(None, "The second text of a sentence pair.", "NAME")
    group_by: Names | None = flag(
        None,
        "For a table with one word on each row: runs of rows that agree in these columns are one record. With none, "
        "each row is a record.",
        "COLUMNS|none",
    )
    columns: Names | None = flag(None, "Name the columns of a file that has no header. _ skips one.", "A,B")
    sheet: str | None = flag(None, "Which sheet of a workbook, if it has several.", "NAME")
    input_format: InputFormat = flag("auto", "auto goes by the file's name and first lines.")
    encoding: str | None = flag(None, "For input that is not UTF-8 and has no byte order mark.", "NAME")
    on_error: OnError = flag("stop", "What to do with a bad record. A store lists those that were skipped.")


class ExtractFlags(CorpusFlags, marked=True):
    inputs: Inputs = argument(
        "A file, a folder or a glob, a list of those, a table, or any iterable of texts, word lists or dictionaries."
    )
    output: PathLike = flag(None, "The folder to write, or its URL.", "STORE", required=True)
    model: Any = flag(DEFAULT_MODEL, "A Hugging Face id, or a folder.", "ID|FOLDER")
    tokenizer: Any = argument("With this, `model` is a live torch module.")
    revision: str | None = flag(None, "A branch, tag or commit of a hub model.", "REV")
    layers: Layers = flag("all", "all, 0,6,12, 9-12 or -1. Layer 0 is the embedding output.", "LAYERS")
    sites: Sites = flag("layer", f"What to keep of each: all, or some of {SITE_NAMES}.", "SITES")
    ablate: Ablate = flag(
        (),
        "Take something away, and keep the rows as they are: position, order, context, weights, head-uniform:L.H, "
        "head-zero:L.H or neuron-zero:L.N (blocks from 1, heads and neurons from 0).",
        "NAME",
    )
    unit: Unit = flag("word", "What a row stands for. A sentence is one record.")
    spans: str | None = flag(
        None,
        "For --unit span: BIO tags, {start, end, label} objects, offsets such as 19:23, or two columns of offsets.",
        "COLUMN|START,END",
    )
    pool: Pool | None = flag(
        None,
        "How a row's tokens become one vector: by default their mean, or as the recipe says. cls is for sentences. "
        "endpoints is [first; last].",
    )
    special: Special = flag("drop", "[CLS], [SEP] and the start token. drop: fed, but given no row. none: not fed.")
    start_token: str | None = flag(
        None,
        "What a causal model reads before each record. By default the token that its tokenizer adds, or else its "
        "end-of-text token. template feeds only what the tokenizer adds.",
        "TOKEN|template",
    )
    recipe: RecipeName = flag(
        "auto",
        "Make each record's vector as sentence-transformers does. auto does so for --unit sentence, if the model has "
        "a recipe and no --pool is given.",
    )
    prompt: str | None = flag(
        None,
        "One of the recipe's prompts, or a text, to feed before each record. It gets no rows.",
        "NAME|TEXT",
        may_be_empty=True,
    )
    mask: bool = flag(False, "Take each row's vector with its own tokens replaced by the mask token.")
    score: Score | None = flag(
        None,
        "Add the column surprisal, in bits. surprisal is for causal models. pll masks one token at a time, and pll-l2r "
        "also the rest of its word.",
    )
    boundary: Boundary = flag("none", "corrected counts a space with the word before it, for --score surprisal.")
    control_tokens: ControlTokens = flag(
        "auto",
        "Whether a typed [MASK] or [SEP] is the real token. auto feeds the mask token, and every control token of a "
        "text that the model's chat template made.",
    )
    spacing: Spacing = flag(
        "auto",
        "How given words are joined. written follows SpaceAfter=No and multiword tokens. auto is written for causal "
        "models and for scores, and otherwise spaces.",
    )
    records: Records = flag("line", "What a record is, in plain text. A blank line ends a paragraph.")
    labels: LabelFiles = flag(
        (), "A file beside plain text, with a label for each word or one for each line.", "NAME=FILE"
    )
    word_rule: WordRule = flag("punctuation", "How raw text is split into words.")
    words: PathLike | Iterable[str] | None = flag(
        None, "Keep only these words' rows, and run only their records.", "A,B|@FILE"
    )
    word: str | Sequence[str] = flag((), "One more for --words, as it is, even a comma.", "WORD")
    match: Match = flag("casefold", "When two spellings are one word. lemma needs a lemma column.")
    max_per_word: int | None = flag(None, "Keep a random sample of each word's occurrences.")
    where: Where = flag((), "Only rows with this label or value.", "COLUMN[=VALUE]")
    seed: int = flag(
        0, "For whatever is drawn at random: a sample of words, or --ablate order and weights.", least=None
    )
    long: Long = flag("window", "What to do with a record that is longer than the model takes.")
    max_length: int | None = flag(None, "Tokens in one input, special ones too. At most the model's.")
    precision: Precision = flag("fast", "fast: within 2e-3 of float32, stored as float16. exact: float32 throughout.")
    dtype: DType | None = flag(None, "How vectors are stored, if not as --precision says.")
    format: Format = flag("arrow", "Arrow is faster. DuckDB needs Parquet.")
    no_vectors: bool = flag(False, "Gather statistics without storing the vectors.")
    overwrite: bool = flag(False, "Replace a store that is already there.")
    append: bool = flag(False, "Add the input to the store that is there, with that store's model and options.")
    device: Device = flag("auto", "auto takes a GPU if it can.", "auto|cpu|cuda[:0,1]")
    backend: BackendName = flag("auto", "What runs the model.")
    threads: int | None = flag(None, "How many cores to use. By default, all that are available.")
    part_rows: int | None = flag(None, "About so many rows in each file. By default, about 256 MB.")
    plan: bool = flag(False, "Only read the input, and cut it into parts for --shard.")
    shard: str | tuple[int, int] | None = flag(None, "Compute every Nth part, from part I. I counts from 0.", "I/N")
    ray: str | None = flag(None, "Run the parts on Ray, into shared or object storage.", "local|ADDRESS")
    quiet: bool = flag(False, "Show no progress.")
