"""`layertap.extract`."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from layertap.output.progress import extraction_progress
from layertap.stores.store import Store
from layertap.views.selection import where_clauses, words_in_order
from layertap.views.view import View
from layertap_engine.config.ablations import Ablate
from layertap_engine.config.choices import (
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
    column_names,
    label_files,
)
from layertap_engine.config.declare import takes
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import Layers
from layertap_engine.config.options import Reading
from layertap_engine.config.taps import Sites
from layertap_engine.corpus.readers.columns import grouping
from layertap_engine.pipeline.fill import fill_store
from layertap_engine.store.label_files import with_stored_labels


@takes(ExtractFlags)
def extract(
    inputs: Inputs,
    output: PathLike,
    *,
    model: PathLike | Any = ExtractFlags.model,
    tokenizer: Any = None,
    revision: str | None = ExtractFlags.revision,
    layers: Layers = ExtractFlags.layers,
    sites: Sites = ExtractFlags.sites,
    ablate: Ablate = ExtractFlags.ablate,
    unit: Unit = ExtractFlags.unit,
    spans: str | None = ExtractFlags.spans,
    pool: Pool | None = ExtractFlags.pool,
    special: Special = ExtractFlags.special,
    start_token: str | None = ExtractFlags.start_token,
    recipe: RecipeName = ExtractFlags.recipe,
    prompt: str | None = ExtractFlags.prompt,
    mask: bool = ExtractFlags.mask,
    score: Score | None = ExtractFlags.score,
    boundary: Boundary = ExtractFlags.boundary,
    control_tokens: ControlTokens = ExtractFlags.control_tokens,
    spacing: Spacing = ExtractFlags.spacing,
    word_rule: WordRule = ExtractFlags.word_rule,
    words: PathLike | Iterable[str] | None = ExtractFlags.words,
    word: str | Sequence[str] = ExtractFlags.word,
    match: Match = ExtractFlags.match,
    max_per_word: int | None = ExtractFlags.max_per_word,
    where: Where = ExtractFlags.where,
    seed: int = ExtractFlags.seed,
    long: Long = ExtractFlags.long,
    max_length: int | None = ExtractFlags.max_length,
    precision: Precision = ExtractFlags.precision,
    dtype: DType | None = ExtractFlags.dtype,
    format: Format = ExtractFlags.format,
    no_vectors: bool = ExtractFlags.no_vectors,
    overwrite: bool = ExtractFlags.overwrite,
    append: bool = ExtractFlags.append,
    device: Device = ExtractFlags.device,
    backend: BackendName = ExtractFlags.backend,
    threads: int | None = ExtractFlags.threads,
    part_rows: int | None = ExtractFlags.part_rows,
    plan: bool = ExtractFlags.plan,
    shard: str | tuple[int, int] | None = ExtractFlags.shard,
    ray: str | None = ExtractFlags.ray,
    text_column: str | None = ExtractFlags.text_column,
    pair_column: str | None = ExtractFlags.pair_column,
    group_by: Names | None = ExtractFlags.group_by,
    columns: Names | None = ExtractFlags.columns,
    sheet: str | None = ExtractFlags.sheet,
    records: Records = ExtractFlags.records,
    labels: LabelFiles = ExtractFlags.labels,
    input_format: InputFormat = ExtractFlags.input_format,
    encoding: str | None = ExtractFlags.encoding,
    on_error: OnError = ExtractFlags.on_error,
    quiet: bool = ExtractFlags.quiet,
) -> Store:
    """Run a model over a corpus, write the store `output`, and open it.

    If `output` already holds a store of the same inputs, model and options, only its missing or damaged parts are
    computed. After `plan` or one `shard`, the store may be unfinished: `info` describes it, but it cannot be read.
    With `append`, the keywords that are left out are the store's own.
    """
    flags = ExtractFlags.of(locals())
    filters = (
        tuple(sorted(words_in_order(words, flags.word))),
        flags.match,
        flags.max_per_word,
        where_clauses(flags.where),
    )
    layout = column_names(flags.columns), flags.sheet, flags.records, tuple(label_files(flags.labels))
    reading = Reading(
        flags.text_column,
        flags.pair_column,
        flags.on_error,
        *filters,
        flags.seed,
        *layout,
        grouping(flags.group_by) or column_names(flags.group_by),
    )
    return Store(View(with_stored_labels(fill_store(flags, reading, partial(extraction_progress, quiet=quiet)))))
