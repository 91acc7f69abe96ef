"""The commands. Each passes its flags to the function of the same name, and shows the result."""

from pathlib import Path
from typing import Any, get_args

import click

import layertap
from layertap.cli import flags
from layertap.cli.attention import attention
from layertap.cli.finetune import finetune
from layertap.cli.flags import choice
from layertap.cli.geometry import compare, geometry
from layertap.cli.position import position
from layertap.cli.probe import probe
from layertap.cli.senses import senses
from layertap.cli.show import show_bench, show_info, show_json, show_path, show_stats
from layertap.cli.startup import load_engine
from layertap_engine.options import (
    DType,
    Export,
    Format,
    Long,
    Pool,
    Special,
    Unit,
    WordRule,
    format_layers,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110})
@click.version_option(package_name="layertap")
def commands() -> None:
    """Every layer of a BERT-like model, one row per word, in Arrow or Parquet.

    \b
    layertap extract treebank.conllu -o treebank.store
    layertap stats treebank.store
    layertap probe treebank.store --target upos
    layertap report treebank.store -o report.html
    """


@commands.command()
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
    (show_json if as_json else show_info)(layertap.info(layertap.extract(**options)))


@commands.command()
@click.argument("store")
@click.option("--verify", is_flag=True, help="Check every file against its checksum. Exits with 1 if a part is bad.")
@flags.as_json
def info(as_json: bool, **options: Any) -> None:
    """Show what a store holds, and how it was made."""
    result = layertap.info(**options)
    (show_json if as_json else show_info)(result)
    if options["verify"] and not result.complete:
        parts = format_layers(sorted({*result.missing_parts, *(result.damaged_parts or ())}))
        raise layertap.LayertapError(
            f"Missing or damaged parts: {parts}. Run the same `layertap extract` to rebuild them."
        )


@commands.command()
@click.argument("store")
@flags.layers
@flags.sites
@flags.combine
@flags.where
@flags.transform
@flags.fit_on
@flags.top(3, "How many dimensions to list.")
@flags.as_json
def stats(as_json: bool, **options: Any) -> None:
    """Show each layer's anisotropy and rogue dimensions.

    Anisotropy is the mean cosine over all pairs of rows. A dimension's share is its part of that mean.
    """
    (show_json if as_json else show_stats)(layertap.stats(**options))


for study in (probe, geometry, senses, compare, position, attention, finetune):
    commands.add_command(study)


@commands.command()
@click.argument("store")
@click.option("-o", "--output", required=True, metavar="FILE", help="The page to write, such as report.html.")
@click.option("--words", metavar="A,B|@FILE", help="Map these words' senses. By default, some that have several.")
@flags.match
@click.option("--by", metavar="COLUMN", help="Colour the dots by this column, and not by their clusters.")
@click.option("--results", multiple=True, metavar="FILE", help="Add what another command saved with -o. Repeatable.")
@flags.layers
@flags.sites
@flags.combine
@flags.where
@click.option("--transform", default="zscore", metavar="NAME", help=f"Shown beside the raw vectors: {flags.TRANSFORMS}")
@flags.fit_on
@click.option("--figures", metavar="FOLDER", help="Also save every figure there, as PNG and SVG.")
@flags.seed("For the samples and the clusters.")
@flags.threads
@flags.overwrite("Replace files that are already there.")
@flags.quiet
@flags.as_json
def report(as_json: bool, **options: Any) -> None:
    """Write one web page with sense maps, the geometry and saved results.

    \b
    layertap report corpus.store -o report.html --words mouse,bank --results upos.json

    The page works offline. It quotes the sentences of the words that it maps.
    """
    show_path(layertap.report(**options), as_json)


@commands.command()
@click.argument("store")
@click.option("--to", required=True, type=click.Choice(get_args(Export), case_sensitive=False), help="The format.")
@click.option("-o", "--output", required=True, metavar="PATH", help="The file to write, or the projector's folder.")
@flags.layers
@flags.sites
@flags.combine
@flags.where
@flags.transform
@flags.fit_on
@choice("--dtype", DType, "For arrow, parquet and npz. By default as stored, or float32 once computed.", optional=True)
@flags.seed("For the projector's sample, if there are over 100,000 rows.")
@flags.overwrite("Replace what is already there.")
@flags.quiet
@flags.as_json
def convert(as_json: bool, **options: Any) -> None:
    """Write a store in the format that another tool reads.

    arrow, parquet and npz are one file with every column. neurox is the HDF5 of NeuroX and of Hewitt's probes.
    bert-jsonl is that of Google's extract_features.py. projector is for TensorBoard.
    """
    show_path(layertap.convert(**options), as_json)


@commands.command("export-onnx")
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="FOLDER", help="The folder to write.")
@flags.revision
@flags.layers
@flags.overwrite("Replace an export that is already there.")
@flags.as_json
def export_onnx(as_json: bool, **options: Any) -> None:
    """Write a padding-free ONNX graph, with layers as its outputs."""
    show_path(layertap.export_onnx(**options), as_json)


@commands.command()
@flags.model
@flags.revision
@flags.layers
@flags.precision
@flags.no_vectors
@flags.device
@flags.backend
@flags.threads
@click.option("--seconds", default=30.0, metavar="N", help="About how long to measure for.")
@flags.as_json
def bench(as_json: bool, **options: Any) -> None:
    """Measure extraction speed, beside the device's matrix product rate and the disk's.

    --model random is BERT-base with random weights, and needs no network. TMPDIR says which disk is measured.
    """
    (show_json if as_json else show_bench)(layertap.bench(**options))
