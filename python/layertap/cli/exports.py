"""The `convert` and `export-onnx` commands."""

from typing import Any, get_args

import click

import layertap
from layertap.cli import flags
from layertap.cli.flags import choice
from layertap.cli.show import show_path
from layertap_engine.options import DType, Export


@click.command()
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


@click.command("export-onnx")
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="FOLDER", help="The folder to write.")
@flags.revision
@flags.layers
@flags.overwrite("Replace an export that is already there.")
@flags.as_json
def export_onnx(as_json: bool, **options: Any) -> None:
    """Write a padding-free ONNX graph, with layers as its outputs."""
    show_path(layertap.export_onnx(**options), as_json)
