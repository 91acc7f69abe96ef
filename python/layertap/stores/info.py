"""`layertap.info`, which describes a store. `layertap extract` ends by printing the same description."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from layertap.flags.shared import within_threads
from layertap.flags.tools import InfoFlags
from layertap.output.results import Result
from layertap.output.sheet import Sheet
from layertap_engine.config.ablations import RANDOM_ABLATIONS
from layertap_engine.config.declare import dashed, takes
from layertap_engine.config.layers import format_layers
from layertap_engine.config.options import PrecisionMix
from layertap_engine.pipeline.audit import Audit as Audit, audit_store
from layertap_engine.storage.storage import storage_at
from layertap_engine.store.contents import JoinedContents
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.labels import LabelFile, split_labels, with_stored_labels
from layertap_engine.store.layout import PART_FOLDERS, part_files, skipped_name
from layertap_engine.system.errors import InputError, counted
from .store import Store, view_of


@dataclass(frozen=True)
class Counts:
    """Counts of what a store's finished parts hold."""

    records: int
    words: int
    tokens: int
    """This includes special tokens. A token in two overlapping windows counts once."""
    unknown: int
    """Words with an unknown token."""
    dropped: int
    """Words with no token: the tokenizer dropped them, or truncation cut them off."""
    windowed: int
    """Records that ran in several windows."""
    truncated: int
    """Records that were cut short."""
    blank_lines: int
    """Blank lines and empty rows that were passed over."""
    skipped: int
    """Bad records that were passed over."""
    typed: int = 0
    """Control tokens that were typed in the text, and fed as the real ones."""
    computed: int = 0
    """Tokens that the model computed, with every window and masked copy. Earlier stores did not count them."""
    recomputed: int = 0
    """Those of the `computed` tokens that were computed again in float32, as tokens at risk or their neighbours."""
    scored: int = 0
    """Rows that have a surprisal. Earlier stores did not count them."""
    microbits: int = 0
    """The sum of their surprisals, in millionths of a bit."""


@dataclass(frozen=True)
class Info(Result):
    path: str | None
    complete: bool
    model: str
    revision: str | None
    backend: str
    device: str
    """Either "cpu" or "cuda"."""
    error: tuple[float, ...] | None
    """Each layer's error on a sample. This is None in float32, or if a run for GPUs was planned without one."""
    inputs: tuple[str, ...]
    rows: int
    """The number of rows that are planned, whether they are finished or not."""
    layers: tuple[int, ...]
    width: int
    """The width of the vectors at the first site. `options` lists the sites."""
    columns: tuple[str, ...]
    """The rows' columns, apart from the vectors. This is empty until the first part is finished."""
    options: dict[str, object]
    """The other keywords of `extract` that decided the contents."""
    counts: Counts
    parts: int
    missing_parts: tuple[int, ...]
    damaged_parts: tuple[int, ...] | None
    """The parts whose files no longer match their checksums, or None without `verify`."""
    unmatched_words: tuple[str, ...]
    """The words given to `--words` that never occur."""
    bytes: int
    """The size on disk."""
    mix: PrecisionMix | None = None
    """On the native back end, the matrix products that needed more precision than its fastest form has."""
    audit: Audit | None = None
    damaged_files: tuple[str, ...] = ()
    """The damaged files that belong to no part: lists of skipped records, and labels. Only `verify` finds them."""
    unfinished_append: tuple[str, ...] = ()
    """The inputs of an unfinished append. All other fields describe the store without that append."""
    start_token: str | None = None
    """The token that a causal model read before each record."""
    chat_template: str | None = None
    """The SHA-256 of the chat template, if the records are conversations."""

    def sheet(self) -> Sheet:
        from rich import filesize  # Importing this module should not import rich.

        counts = self.counts
        options: Mapping[str, Any] = self.options
        appending = _first_few(self.unfinished_append)
        ablated = _first_few(options["ablate"])
        if any(ablation in RANDOM_ABLATIONS for ablation in options["ablate"]):
            ablated += f" (seed {options['seed']})"
        vectors = "statistics only" if options["no_vectors"] else options["dtype"]
        typed = f" ({counts.typed:,} typed control tokens)" if counts.typed else ""
        facts = {
            "store": f"{self.path or 'in memory'} ({_describe_state(self)})",
            "files": f"{filesize.decimal(self.bytes)} in {counted(self.parts, options['format'] + ' part')}",
            "input": _first_few(self.inputs),
            "appending": f"{appending} (unfinished, and not counted here)" if appending else "",
            "model": f"{self.model} at {self.revision[:12]}" if self.revision else self.model,
            "back end": f"{self.backend} on {self.device}, {_describe_error(self)}",
            "precision": _describe_mix(self),
            "recomputed": _describe_recomputed(self),
            "options": _describe_options(options),
            "start token": self.start_token or "",
            "chat template": f"the model's, with the hash {self.chat_template[:8]}" if self.chat_template else "",
            "prompt": repr(options["prompt"]) if options.get("prompt") else "",
            "ablated": ablated,
            "steered": options.get("steer") or "",
            "filters": " ".join(
                f"--{name} {_first_few(options[name])}" for name in ("words", "where") if options[name]
            ),
            "no hits": _first_few(self.unmatched_words),
            "layers": f"{format_layers(self.layers)}, width {self.width}, {vectors}",
            "sites": "" if options["sites"] == ("layer",) else _first_few(options["sites"]),
            "rows": f"{self.rows:,}, one for each {options['unit']}",
            "columns": " ".join(self.columns),
            "records": f"{counts.records:,} ({counts.windowed:,} windowed, {counts.truncated:,} truncated; "
            f"{counts.blank_lines:,} blank lines and {counts.skipped:,} bad records skipped)",
            "words": f"{counts.words:,} ({counts.unknown:,} unknown, {counts.dropped:,} dropped)",
            "tokens": f"{counts.tokens:,}{typed}",
        }
        if len(self.missing_parts) == self.parts:  # these are counted as the parts are computed
            facts |= dict.fromkeys(["records", "words", "tokens"], "")
        if counts.scored:
            facts["surprisal"] = f"{counts.microbits / counts.scored / 1e6:.3f} bits a row, over {counts.scored:,} rows"
        if (audit := self.audit) and audit.error is not None:
            facts["audit"] = (
                f"worst layer's error {audit.error:.1e} on {audit.rows:,} rows; of single rows, "
                f"99% within {audit.row_error_p99:.1e} and all within {audit.row_error_max:.1e}"
            )
        if audit and audit.score_error_max is not None:
            facts["score audit"] = f"all of {audit.rows:,} rows within {audit.score_error_max:.1e} bits a token"
        return Sheet("Store", facts)


def _describe_state(store: Info) -> str:
    if store.damaged_parts:
        return f"damaged parts {format_layers(store.damaged_parts)}"
    if store.damaged_files:
        return f"damaged {store.damaged_files[0]}"
    if store.missing_parts:
        return f"unfinished, missing parts {format_layers(store.missing_parts)}"
    return "complete" if store.damaged_parts is None else "complete, and every checksum matches"


def _describe_error(store: Info) -> str:
    if store.error:
        return f"worst layer's error {max(store.error):.1e} on a sample"
    return "checked by each worker" if (store.device, store.options["precision"]) == ("cuda", "fast") else "float32"


def _describe_recomputed(store: Info) -> str:
    counts = store.counts
    if not counts.computed or _describe_error(store) == "float32":
        return ""
    return f"{counts.recomputed / counts.computed:.2%} of the tokens, in float32"


def _describe_mix(store: Info) -> str:
    """Say how many matrix products need more precision than the native back end's fastest form has."""
    if not store.mix:
        return ""
    # Every block has four products. A store does not record how many lie outside the blocks, as in a scoring head.
    only_blocks = not store.options["score"] and all(name.startswith(("attn_", "mlp_")) for name in store.mix)
    total = f" of the blocks' {4 * max(store.layers)}" if only_blocks else ""
    counts = Counter(store.mix.values())
    forms = {"float32": counts["float32"], "fine int16": counts["fine"]}
    (form, count), *others = [(form, count) for form, count in forms.items() if count]
    noun = "product" if count == 1 and not total else "products"
    text = f"{count}{total} matrix {noun} {'runs' if count == 1 else 'run'} in {form}"
    return text + "".join(f", and {count} in {form}" for form, count in others)


def _describe_options(options: Mapping[str, Any]) -> str:
    """Spell the options as flags: always the main ones, and the others only where they change something."""
    names = ["pool", "special", "word_rule", "long", "max_length", "precision"]
    for name in ("recipe", "score", "boundary", "spacing", "control_tokens"):
        if options.get(name) not in (None, "none", "spaces", "text", "auto"):  # An older pickle lacks some of them.
            names.append(name)
    if options.get("context") is not None:
        names.append("context")
    flags = [f"--{dashed(name)} {options[name]}" for name in names]
    flags += [f"--{dashed(name)}" for name in ("mask", "lens", "chat", "generation_prompt") if options.get(name)]
    return " ".join(flags)


def _first_few(names: Sequence[str]) -> str:
    listed = ", ".join(names[:5])
    return f"{listed} and {len(names) - 5:,} more" if len(names) > 5 else listed


@takes(InfoFlags)
@within_threads
def info(flags: InfoFlags) -> Info:
    """Return what a store holds, and how it was made. The store need not be finished."""
    if flags.model and not flags.audit:
        raise InputError("--model is for running --audit. Add that, or leave this out.")
    if isinstance(flags.store, Store | list | tuple):
        with_labels = view_of(flags.store).contents
    else:
        with_labels = with_stored_labels(StoreFolder.open(storage_at(flags.store)))
    contents, labels = split_labels(with_labels)
    if isinstance(contents, JoinedContents):
        raise InputError(f"info describes one store, and {contents.name} are several. Ask for each by itself.")
    manifest = contents.manifest
    missing, damaged, damaged_files = [], [], []
    size = 0
    schema_part = 0  # the part that the names of the columns are read from
    appending: tuple[str, ...] = ()
    if isinstance(contents, StoreFolder):
        missing = contents.missing_parts()
        schema_part = contents.widest_part
        if flags.verify:
            damaged = sorted({*contents.damaged_parts(), *contents.damaged_records(missing)})
            damaged_files = list(map(skipped_name, contents.damaged_skips()))
            damaged_files += [one.name for one in labels if isinstance(one, LabelFile) and not one.is_intact]
        appending = tuple(file.path for file in contents.pending.manifest.inputs) if contents.pending else ()
        size = sum(sum(part_files(contents.storage, folder).values()) for folder in PART_FOLDERS)
    counts = contents.counts()
    counts["blank_lines"] = manifest.blank_lines
    counts["skipped"] = manifest.skipped
    vectors = manifest.columns
    columns: tuple[str, ...] = ()
    if schema_part not in missing + damaged:
        schema = contents.schema if damaged_files else with_labels.schema
        columns = tuple(name for name in schema.names if name not in vectors)
    audit = None
    if flags.audit:
        finished = sorted(set(range(len(manifest.parts))) - set(missing))
        audit = audit_store(contents, finished, flags.model, flags.threads)
    return Info(
        path=None if contents.path is None else str(contents.path),
        complete=not (missing or damaged or damaged_files),
        model=manifest.model.name,
        revision=manifest.model.revision,
        backend=manifest.backend,
        device=manifest.device,
        error=manifest.error,
        inputs=tuple(file.path for file in manifest.inputs),
        rows=manifest.rows,
        layers=manifest.options.layers,
        width=next(iter(vectors.values())),
        columns=columns,
        options={name: value for name, value in manifest.flags.items() if name != "layers"},
        counts=Counts(**{field.name: counts[field.name] for field in fields(Counts)}),
        parts=len(manifest.parts),
        missing_parts=tuple(missing),
        damaged_parts=tuple(damaged) if flags.verify else None,
        unmatched_words=manifest.unmatched_words,
        bytes=size,
        mix=manifest.mix,
        audit=audit,
        damaged_files=tuple(damaged_files),
        unfinished_append=appending,
        start_token=manifest.start_token,
        chat_template=manifest.chat_template,
    )
