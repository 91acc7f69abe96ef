"""The `convert` and `export-onnx` commands."""

from typing import Any

import click

import layertap
from layertap.exports.flags import ConvertFlags, ExportOnnxFlags
from .flags import command
from .show import show_path


@command(ConvertFlags)
@click.argument("store")
def convert(as_json: bool, **options: Any) -> None:
    """Write a store in the format that another tool reads.

    arrow, parquet and npz are one file with every column. neurox is the HDF5 of NeuroX and of Hewitt's probes.
    bert-jsonl is that of Google's extract_features.py. projector is for TensorBoard, and saelens is SAELens's
    cache of activations.
    """
    show_path(layertap.convert(**options), as_json)


@command(ExportOnnxFlags, "export-onnx")
@click.argument("model")
def export_onnx(as_json: bool, **options: Any) -> None:
    """Write a padding-free ONNX graph, with layers as its outputs."""
    show_path(layertap.export_onnx(**options), as_json)
