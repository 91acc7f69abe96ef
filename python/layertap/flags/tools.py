"""The flags of the commands that are not studies. Each class's docstring is its command's help."""

from collections.abc import Iterable
from dataclasses import field
from typing import Annotated, Any, Literal

from layertap_engine.config.choices import DEFAULT_MODEL, DType, Inputs, Names, PathLike
from layertap_engine.config.declare import Argument, Flag, Flags
from layertap_engine.config.flags import (
    BackendFlag,
    DeviceFlag,
    EncodingFlag,
    LayersFlag,
    MatchFlag,
    NoVectorsFlag,
    PrecisionFlag,
    RevisionFlag,
    SheetFlag,
    WordFlag,
)
from .shared import TRANSFORMS, OverwriteFlag, SpaceFlags, StoreArgument, StoreOrPath, WorkFlags
from .studies import Method

KeyMatch = Literal["exact", "casefold"]
Export = Literal["arrow", "parquet", "npz", "neurox", "bert-jsonl", "projector", "saelens"]


class InfoFlags(WorkFlags):
    """Show what a store holds, and how it was made.

    With --verify, the exit code is 1 if anything is damaged or missing. With --audit, it is 1 if the error of a layer,
    a row or a score is over the limit that the store's --precision sets.
    """

    store: Annotated[StoreOrPath, Argument("A store, or its path. For a selection, the whole store is described.")] = (
        field(kw_only=False)
    )
    verify: Annotated[bool, Flag("Read every file, and check it against its checksum.")] = False
    audit: Annotated[bool, Flag("Run a sample of the records again in float32, and measure the errors.")] = False
    model: Annotated[
        PathLike | None, Flag("For --audit: where the store's model is, if it has moved.", "ID|FOLDER")
    ] = None


class LabelFlags(WorkFlags):
    """Add the columns of a table to the rows of a store.

    \b
    layertap label dev.store senses.csv
    layertap label dev.store frequencies.tsv --on text=word --match casefold

    FILE is CSV, TSV, Excel, JSON, JSON Lines, Parquet or Arrow.
    """

    store: Annotated[StoreOrPath, Argument("A store, or its path. For a selection, only its rows are labelled.")] = (
        field(kw_only=False)
    )
    table: Annotated[
        Inputs, Argument("A file, a data frame, a dictionary of columns, or a list of dictionaries.", "FILE")
    ] = field(kw_only=False)
    on: Annotated[
        Names | None,
        Flag(
            "The keys to join on: row, text, or any columns of the rows or records. If the table names a key "
            "differently, write STORE_NAME=TABLE_NAME. By default the keys are record and, if the table has it, "
            "index.",
            "COLUMNS",
        ),
    ] = None
    match: Annotated[KeyMatch, Flag("When two texts count as the same key.")] = "exact"
    as_text: Annotated[Names, Flag("Keep this column as it is written, even if it looks like numbers.", "COLUMN")] = ()
    sheet: SheetFlag = None
    encoding: EncodingFlag = None
    overwrite: Annotated[bool, Flag("Replace earlier labels of the same name, on every row.")] = False


class ReportFlags(SpaceFlags, WorkFlags):
    """Write a web page of sense maps, geometry and saved results.

    \b
    layertap report corpus.store -o report.html --words mouse,bank --results upos.json
    layertap report -o report.html --results heads.json --results tuned/finetune.json

    The page works offline. It quotes your corpus: the sentences of the mapped words, and those in any results from
    `senses` and `search`.
    """

    store: Annotated[StoreOrPath | None, Argument("A store or its path, or None for a page of `results` alone.")] = (
        field(kw_only=False)
    )
    output: Annotated[PathLike, Flag("The page to write, such as report.html.", "FILE")] = field(kw_only=False)
    words: Annotated[
        PathLike | Iterable[str] | None,
        Flag(
            "The words whose senses are mapped. By default, some words that seem to have several senses.", "A,B|@FILE"
        ),
    ] = None
    word: WordFlag = ()
    match: MatchFlag = "casefold"
    by: Annotated[str | None, Flag("Colour the dots by this column, instead of by their clusters.", "COLUMN")] = None
    method: Annotated[Method, Flag("How to cluster, as in `senses`. linkage does not run the model.")] = "auto"
    model: Annotated[
        PathLike | None,
        Flag("The store's model, if it has moved. It is run only to find substitutes for clustering.", "ID|FOLDER"),
    ] = None
    results: Annotated[object, Flag("Add a result that another command saved with -o.", "FILE")] = ()
    transform: Annotated[Any, Flag(f"The transform to show beside the raw vectors: {TRANSFORMS}", "NAME")] = "zscore"
    figures: Annotated[PathLike | None, Flag("Also save every figure in this folder, as PNG and SVG.", "FOLDER")] = None
    seed: Annotated[int, Flag("The seed for the samples and the clustering.", minimum=0)] = 0
    overwrite: OverwriteFlag = False


class ConvertFlags(SpaceFlags, WorkFlags):
    """Write a store in the format that another tool reads.

    The formats arrow, parquet and npz write one file with every column. neurox is the HDF5 file that NeuroX and
    Hewitt's probes read. `bert-jsonl` matches the output of Google's extract_features.py. projector is for TensorBoard.
    `saelens` is SAELens's cache of activations.
    """

    store: StoreArgument = field(kw_only=False)
    output: Annotated[PathLike, Flag("The file to write. For projector and saelens, it is a folder.", "PATH")] = field(
        kw_only=False
    )
    to: Annotated[Export, Flag("The format to write.")]
    dtype: Annotated[
        DType | None,
        Flag(
            "The number type of the vectors in arrow, parquet, npz and saelens. By default it is the stored type, or "
            "float32 after a transform, a sum or a mean."
        ),
    ] = None
    context_size: Annotated[int | None, Flag("For saelens: the number of rows in each sequence. By default 128.")] = (
        None
    )
    seed: Annotated[int, Flag("For projector: the seed for sampling a store of over 100,000 rows.", minimum=0)] = 0
    overwrite: OverwriteFlag = False


class ExportOnnxFlags(WorkFlags):
    """Write a padding-free ONNX graph, with layers as its outputs."""

    model: Annotated[PathLike, Argument("A Hugging Face id, or a folder.")] = field(kw_only=False)
    output: Annotated[PathLike, Flag("The folder to write, or its URL.", "FOLDER")] = field(kw_only=False)
    revision: RevisionFlag = None
    layers: LayersFlag = "all"
    overwrite: Annotated[bool, Flag("Replace an export that is already there.")] = False


class BenchFlags(WorkFlags):
    """Measure extraction speed against the hardware's limits.

    With `--model random`, no network is needed. The disk that is measured is the one that holds TMPDIR.
    """

    model: Annotated[
        PathLike, Flag("A Hugging Face id or a folder. random is BERT-base with random weights.", "ID|FOLDER")
    ] = DEFAULT_MODEL
    revision: RevisionFlag = None
    layers: LayersFlag = "all"
    precision: PrecisionFlag = "fast"
    no_vectors: NoVectorsFlag = False
    device: DeviceFlag = "auto"
    backend: BackendFlag = "auto"
    seconds: Annotated[float, Flag("Roughly how long to measure for.", "N")] = 30


class CacheFlags(Flags):
    """Show or prune the cache of weights and compiled kernels.

    The environment variable LAYERTAP_CACHE sets the cache's folder, and LAYERTAP_CACHE_GB sets its size limit.
    """

    prune: Annotated[
        bool,
        Flag(
            "Remove the entries that this release cannot use. Then remove the least recently used ones, until the "
            "cache is within its limit."
        ),
    ] = False
    clear: Annotated[bool, Flag("Remove everything that no running job is using.")] = False
