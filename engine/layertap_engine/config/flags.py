"""The flags of `extract`, with a class for each section of its help. Other commands share some of them."""

from collections.abc import Iterable, Sequence
from dataclasses import field
from typing import Annotated, Any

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
from .declare import Argument, Flag, Flags, PythonOnly
from .layers import SITES, Layers, Sites

SITE_NAMES = ",".join(SITES)

# These flags also belong to commands that do not inherit the whole section.
InputsArgument = Annotated[
    Inputs,
    Argument(
        "A file, a folder or a glob, a list of those, a table, or any iterable of texts, word lists or dictionaries.",
        "INPUT...",
    ),
]
SheetFlag = Annotated[str | None, Flag("The sheet to read, if a workbook has several.", "NAME")]
EncodingFlag = Annotated[
    str | None, Flag("The encoding of a file that is not UTF-8 and has no byte order mark.", "NAME")
]
ModelFlag = Annotated[
    Any, Flag("The model, such as BERT, GPT-2 or Llama, as a Hugging Face id or a folder.", "ID|FOLDER")
]
RevisionFlag = Annotated[str | None, Flag("A branch, tag or commit of a model on the hub.", "REV")]
LayersFlag = Annotated[
    Layers, Flag("The layers to use, written as all, 0,6,12, 9-12 or -1. Layer 0 is the embedding output.", "LAYERS")
]
StartTokenFlag = Annotated[
    str | None,
    Flag(
        "The token that a causal model reads before each record. By default it is the tokenizer's start token, or "
        "its end-of-text token if it adds none. template feeds only what the tokenizer itself adds.",
        "TOKEN|template",
    ),
]
ControlTokensFlag = Annotated[
    ControlTokens,
    Flag(
        "How to read a control token that is typed in the text, such as [MASK] or <|im_start|>. feed makes it the "
        "real token, and `text` makes it ordinary text. auto feeds only the mask token, unless the text was made "
        "by the model's chat template."
    ),
]
SpacingFlag = Annotated[
    Spacing,
    Flag(
        "How a list of words is joined into a text. spaces puts a space between all words. written follows "
        "SpaceAfter=No and multiword tokens. auto uses `written` for causal models and for --score, and `spaces` "
        "otherwise."
    ),
]
MaxLengthFlag = Annotated[
    int | None, Flag("The most tokens in one input, counting special tokens. By default it is the model's limit.")
]
WordFlag = Annotated[
    str | Sequence[str], Flag("Add one word to --words, taken literally. Use it for a word such as a comma.", "WORD")
]
MatchFlag = Annotated[Match, Flag("When two spellings count as the same word. lemma needs a lemma column.")]
WhereFlag = Annotated[
    Where,
    Flag(
        "Keep only the rows where COLUMN equals VALUE. Without a VALUE, keep those that have any value.",
        "COLUMN[=VALUE]",
    ),
]
PrecisionFlag = Annotated[
    Precision,
    Flag(
        "fast allows a relative error of 2e-3 in a layer and 1e-2 in a row, and usually stores float16. exact "
        "computes and stores in float32."
    ),
]
NoVectorsFlag = Annotated[bool, Flag("Gather statistics without storing the vectors.")]
DeviceFlag = Annotated[Device, Flag("Where the model runs. auto takes a GPU if it can.", "auto|cpu|cuda[:0,1]")]
BackendFlag = Annotated[BackendName, Flag("The back end that runs the model.")]
ThreadsFlag = Annotated[int | None, Flag("The number of cores to use. By default, all that are available.")]
QuietFlag = Annotated[bool, Flag("Show no progress or notices. Warnings and errors are still shown.")]


class CorpusFlags(Flags, group="Reading the input"):
    text_column: Annotated[
        str | None,
        Flag("The column that holds the text. By default it is the one named words, text, tokens or sentence.", "NAME"),
    ] = None
    pair_column: Annotated[str | None, Flag("The column of the second text of a sentence pair.", "NAME")] = None
    group_by: Annotated[
        Names | None,
        Flag(
            "For a table with one word on each row: consecutive rows that agree in these columns form one record. "
            "With none, each row is a record.",
            "COLUMNS|none",
        ),
    ] = None
    columns: Annotated[
        Names | None, Flag("Name the columns of a file that has no header. Write _ to skip a column.", "A,B")
    ] = None
    sheet: SheetFlag = None
    input_format: Annotated[
        InputFormat, Flag("The format of the input. auto detects it from the file's name and first lines.")
    ] = "auto"
    encoding: EncodingFlag = None
    on_error: Annotated[
        OnError, Flag("What to do with a bad record. The store lists any records that were skipped.")
    ] = "stop"


class InputFlags(CorpusFlags, group="Reading the input"):
    """Only `extract` has these two, beside those that every reader of a corpus has."""

    records: Annotated[
        Records,
        Flag("How plain text is cut into records, which the model reads one by one. A blank line ends a paragraph."),
    ] = "line"
    labels: Annotated[
        LabelFiles,
        Flag(
            "For plain text: a file with a label for each word or each line, to store in the column NAME.", "NAME=FILE"
        ),
    ] = ()


class ModelFlags(Flags, group="Model"):
    model: ModelFlag = DEFAULT_MODEL
    tokenizer: Annotated[Any, PythonOnly("The tokenizer, if `model` is a live torch module.")] = None
    revision: RevisionFlag = None
    layers: LayersFlag = "all"
    sites: Annotated[Sites, Flag(f"Where to take vectors in each layer: all, or some of {SITE_NAMES}.", "SITES")] = (
        "layer"
    )
    ablate: Annotated[
        Ablate,
        Flag(
            "Run the model with something removed: position, order, context, weights, head-uniform:L.H, head-zero:L.H "
            "or neuron-zero:L.N. The rows stay the same. Blocks (L) count from 1, and heads (H) and neurons (N) from "
            "0. `direction:FILE` projects out the directions that `probe --directions` saved.",
            "NAME",
        ),
    ] = ()
    steer: Annotated[
        PathLike | None,
        Flag(
            "Add the directions that `probe --directions` saved to the hidden states, multiplied by SCALE.",
            "FILE[:SCALE]",
        ),
    ] = None
    seed: Annotated[int, Flag("The seed for --ablate order and weights, and for --max-per-word.", minimum=None)] = 0


class RowFlags(Flags, group="Rows"):
    unit: Annotated[
        Unit,
        Flag(
            "What each row of the store stands for. sentence is a whole record. turn is one message of a conversation."
        ),
    ] = "word"
    word_rule: Annotated[WordRule, Flag("How raw text is split into words.")] = "punctuation"
    spans: Annotated[
        str | None,
        Flag(
            "For --unit span: the column that marks the spans. It may hold BIO tags, {start, end, label} objects, or "
            "offsets such as 19:23. You may also name two columns of offsets.",
            "COLUMN|START,END",
        ),
    ] = None
    pool: Annotated[
        Pool | None,
        Flag(
            "How a row's tokens become one vector. By default it is their mean, unless --recipe sets the pooling. cls "
            "is only for sentences. endpoints concatenates the first and the last token."
        ),
    ] = None
    recipe: Annotated[
        RecipeName,
        Flag(
            "Make each record's vector with the model's sentence-transformers settings, called its recipe. auto does "
            "so for --unit sentence, if the model has a recipe and no --pool is given."
        ),
    ] = "auto"
    score: Annotated[
        Score | None,
        Flag(
            "Add a column named surprisal, in bits. surprisal is for causal models. pll is for masked models, and "
            "masks one token at a time. pll-l2r also masks the later tokens of the same word."
        ),
    ] = None
    lens: Annotated[
        bool, Flag("With --score, also give each stored layer's surprisal and top prediction, as the logit lens does.")
    ] = False
    boundary: Annotated[
        Boundary, Flag("For --score surprisal: `corrected` counts the surprisal of a space towards the word before it.")
    ] = "none"


class TokenFlags(Flags, group="What the model reads"):
    special: Annotated[
        Special,
        Flag(
            "What to do with special tokens, such as the start token, [CLS] and [SEP]. drop feeds them to the model "
            "but gives them no rows. keep gives them rows too. none does not feed them."
        ),
    ] = "drop"
    start_token: StartTokenFlag = None
    prompt: Annotated[
        str | None,
        Flag(
            "A text to feed before each record, or the name of a prompt in the model's recipe. The prompt gets no "
            "rows.",
            "NAME|TEXT",
            may_be_empty=True,
        ),
    ] = None
    chat: Annotated[bool, Flag("Feed each plain text as a user's message, through the model's chat template.")] = False
    generation_prompt: Annotated[
        bool, Flag("End each conversation with the tokens that open a reply in the chat template.")
    ] = False
    mask: Annotated[
        bool, Flag("For a masked model: take each row's vector with its own tokens replaced by the mask token.")
    ] = False
    control_tokens: ControlTokensFlag = "auto"
    spacing: SpacingFlag = "auto"
    long: Annotated[Long, Flag("What to do with a record that is longer than the model's input.")] = "window"
    max_length: MaxLengthFlag = None
    context: Annotated[
        int | None,
        Flag("For a causal model: let each row see the start token and just this many tokens before it.", minimum=0),
    ] = None


class FilterFlags(Flags, group="Keeping only some rows"):
    words: Annotated[
        PathLike | Iterable[str] | None,
        Flag(
            "Keep only the rows of these words, and run the model only on the records that contain them.", "A,B|@FILE"
        ),
    ] = None
    word: WordFlag = ()
    match: MatchFlag = "casefold"
    max_per_word: Annotated[int | None, Flag("Keep a random sample of this many occurrences of each word.")] = None
    where: WhereFlag = ()


class HardwareFlags(Flags, group="Precision and hardware"):
    precision: PrecisionFlag = "fast"
    dtype: Annotated[DType | None, Flag("The type in which vectors are stored. By default --precision decides.")] = None
    device: DeviceFlag = "auto"
    backend: BackendFlag = "auto"
    threads: ThreadsFlag = None


class ClusterFlags(Flags, group="Several machines"):
    plan: Annotated[bool, Flag("Only read the input and cut it into parts, for --shard to compute.")] = False
    shard: Annotated[
        str | tuple[int, int] | None, Flag("Compute every Nth part, beginning with part I. I counts from 0.", "I/N")
    ] = None
    ray: Annotated[
        str | None, Flag("Compute the parts with Ray. The store must be in shared or object storage.", "local|ADDRESS")
    ] = None


class ExtractorFlags(ModelFlags, RowFlags, TokenFlags, HardwareFlags):
    """All that is needed to run a model, wherever the text comes from and the rows go."""

    no_vectors: NoVectorsFlag = False


class ExtractFlags(InputFlags, ExtractorFlags, FilterFlags, ClusterFlags):
    """Run a model over a corpus, and store its hidden states.

    The result is a store: a folder that by default has a row for each word, with a vector for each layer. The model may
    be masked, like BERT, or causal, like Llama. After an interruption, run the same command again to finish the store.

    INPUT is a file, a folder, a glob, or - for standard input. It can be plain or tagged text, CoNLL-U, CoNLL columns,
    a vertical file, bracketed trees, FASTA, CSV, TSV, Excel, JSON, JSON Lines, Parquet, Arrow or a saved dataset,
    compressed or not. Each text in it is called a record. A field named messages is read as a conversation.
    """

    inputs: InputsArgument = field(kw_only=False)
    output: Annotated[PathLike, Flag("The folder to write, or its URL.", "STORE")] = field(kw_only=False)
    overwrite: Annotated[bool, Flag("Replace a store that is already there.")] = False
    append: Annotated[bool, Flag("Add the input to the existing store, with that store's model and options.")] = False
    format: Annotated[Format, Flag("The format of the store's files. Arrow is faster. DuckDB needs Parquet.")] = "arrow"
    part_rows: Annotated[
        int | None, Flag("Roughly how many rows go in each file. By default, as many as fill 256 MB.")
    ] = None
    quiet: QuietFlag = False
