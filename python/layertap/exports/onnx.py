"""`layertap.export_onnx`."""

from pathlib import Path

from layertap_engine.backends.onnx.graph import trace
from layertap_engine.config.choices import PathLike
from layertap_engine.config.declare import takes
from layertap_engine.config.layers import Layers, parse_layers
from layertap_engine.config.taps import taps_of
from layertap_engine.models.loading.load import load_model
from layertap_engine.system.errors import InputError, LayertapError
from layertap_engine.system.publish import publish_text
from .flags import ExportOnnxFlags

_GRAPH, _WEIGHTS, _TOKENIZER = "model.onnx", "model.onnx.data", "tokenizer.json"


@takes(ExportOnnxFlags)
def export_onnx(
    model: PathLike,
    output: PathLike,
    *,
    revision: str | None = ExportOnnxFlags.revision,
    layers: Layers = ExportOnnxFlags.layers,
    overwrite: bool = ExportOnnxFlags.overwrite,
) -> Path:
    """Write a model's padding-free graph, weights and tokenizer into the folder `output`. Returns the graph's path."""
    folder = Path(output).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and the export is a folder. Choose another -o.")
    for name in (_GRAPH, _WEIGHTS, _TOKENIZER):
        if (folder / name).exists() and not overwrite:
            raise InputError(f"{folder / name} exists. Choose another -o, or replace it with --overwrite.")
    loaded = load_model(model, revision)
    graph = trace(loaded.network_for("An ONNX export"), taps_of(parse_layers(layers, loaded.card.depth)), _WEIGHTS)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _GRAPH).unlink(missing_ok=True)  # an old graph must never meet new weights
        graph.write_weights(folder / _WEIGHTS)
        publish_text(folder / _TOKENIZER, loaded.tokenizer.to_json())
        graph.write_graph(folder / _GRAPH)
    except OSError as error:
        raise LayertapError(f"Cannot write to {folder}: {error.strerror}. Make room, or choose another -o.") from error
    return folder / _GRAPH
