"""The `extract` and `info` commands, which both end by describing a store."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

import layertap
from layertap.cli import flags
from layertap.cli.flags import choice
from layertap.cli.show import show_json, table
from layertap.cli.startup import load_engine
from layertap.sizes import readable_size
from layertap_engine.ablations import SEEDED
from layertap_engine.options import DType, Format, Long, Pool, Special, Unit, WordRule, format_layers

if TYPE_CHECKING:
    from layertap import Info


@click.command()
@click.argument("inputs", nargs=-1, required=True, type=Path, metavar="INPUT...")
@click.option("-o", "--output", required=True, metavar="STORE", help="The folder to write.")
@flags.model
@flags.revision
@flags.layers
@click.option("--sites", default="layer", metavar="SITES", help=f"What to keep of each: all, or some of {flags.SITES}.")
@flags.ablate(f"Take something away, and keep the rows as they are: {flags.ABLATIONS}.")
@choice("--unit", Unit, "What a row stands for. A sentence is one record.")
@click.option("--spans", metavar="COLUMN", help="For --unit span: BIO tags, or {start, end, label} objects.")
@choice("--pool", Pool, "How a row's tokens become one vector. cls is for sentences. endpoints is [first; last].")
@choice("--special", Special, "[CLS] and [SEP]. drop: fed, but given no row. none: not fed.")
@choice("--word-rule", WordRule, "How raw text is split into words.")
@click.option("--words", metavar="A,B|@FILE", help="Keep only these words' rows, and run only their records.")
@flags.match
@click.option("--max-per-word", type=int, metavar="N", help="Keep a random sample of each word's occurrences.")
@flags.where
@flags.seed("For that sample, and for --ablate order and weights.")
@choice("--long", Long, "What to do with a record that is longer than the model takes.")
@flags.max_length
@flags.precision
@choice("--dtype", DType, "How vectors are stored, if not as --precision says.", optional=True)
@choice("--format", Format, "Arrow is faster. DuckDB needs Parquet.")
@flags.no_vectors
@flags.overwrite("Replace a store that is already there.")
@flags.device
@flags.backend
@flags.threads
@click.option("--part-rows", type=int, metavar="N", help="About N rows in each file. By default, about 256 MB.")
@click.option("--plan", is_flag=True, help="Only read the input, and cut it into parts for --shard.")
@click.option("--shard", metavar="I/N", help="Compute every Nth part, from part I. I counts from 0.")
@click.option("--ray", metavar="local|ADDRESS", help="Run the parts on Ray, over a shared file system.")
@flags.text_column
@flags.pair_column
@flags.reading
@flags.quiet
@flags.as_json
def extract(as_json: bool, **options: Any) -> None:
    """Run a model over a corpus, and store its hidden states.

    INPUT is a file, a folder, a glob, or - for standard input: plain text with one record on each line, CoNLL-U,
    CoNLL columns, CSV, TSV, JSON, JSON Lines, Parquet or Arrow, compressed or not. After an interruption, run the same
    command again to finish the store.
    """
    load_engine()
    (show_json if as_json else _show)(layertap.info(layertap.extract(**options)))


@click.command()
@click.argument("store")
@click.option("--verify", is_flag=True, help="Check every file against its checksum. Exits with 1 if a part is bad.")
@flags.as_json
def info(as_json: bool, **options: Any) -> None:
    """Show what a store holds, and how it was made."""
    result = layertap.info(**options)
    (show_json if as_json else _show)(result)
    if options["verify"] and not result.complete:
        parts = format_layers(sorted({*result.missing_parts, *(result.damaged_parts or ())}))
        raise layertap.LayertapError(
            f"Missing or damaged parts: {parts}. Run the same `layertap extract` to rebuild them."
        )


def _show(info: "Info") -> None:
    counts, options = info.counts, cast(dict[str, Any], info.options)
    state = "complete" if info.damaged_parts is None else "complete, and every checksum matches"
    if info.damaged_parts:
        state = f"damaged parts {format_layers(info.damaged_parts)}"
    elif info.missing_parts:
        state = f"unfinished, missing parts {format_layers(info.missing_parts)}"
    filters = [f"--{name} {_few(values)}" for name in ("words", "where") if (values := options[name])]
    vectors = "statistics only" if options["no_vectors"] else options["dtype"]
    unmeasured = "checked by each worker" if (info.device, options["precision"]) == ("cuda", "fast") else "float32"
    settings = ("pool", "special", "word_rule", "long", "max_length", "precision")
    lines = {
        "store": f"{info.path} ({state})",
        "files": f"{readable_size(info.bytes)} in {info.parts:,} {options['format']} part{'s' * (info.parts > 1)}",
        "input": _few(info.inputs),
        "model": info.model + (f" at {info.revision[:12]}" if info.revision else ""),
        "back end": f"{info.backend} on {info.device}, "
        + (f"worst layer's error {max(info.error):.1e} on a sample" if info.error else unmeasured),
        "options": " ".join(f"--{name.replace('_', '-')} {options[name]}" for name in settings),
        "ablated": _few(options["ablate"])
        + f" (seed {options['seed']})" * any(one in SEEDED for one in options["ablate"]),
        "filters": " ".join(filters),
        "no hits": _few(info.unmatched_words),
        "layers": f"{format_layers(info.layers)}, width {info.width}, {vectors}",
        "sites": "" if options["sites"] == ("layer",) else _few(options["sites"]),
        "rows": f"{info.rows:,}, one for each {options['unit']}",
        "columns": " ".join(info.columns),
        "records": f"{counts.records:,} ({counts.windowed:,} windowed, {counts.truncated:,} truncated; "
        f"{counts.blank_lines:,} blank lines and {counts.skipped:,} bad records skipped)",
        "words": f"{counts.words:,} ({counts.unknown:,} unknown, {counts.dropped:,} dropped)",
        "tokens": f"{counts.tokens:,}",
    }
    table((line for line in lines.items() if line[1]), "<<")


def _few(names: Any) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
