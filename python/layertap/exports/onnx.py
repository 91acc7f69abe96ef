"""`layertap.export_onnx`: write a model as an ONNX graph whose outputs are its layers."""

from pathlib import Path

from layertap.flags.shared import within_threads
from layertap.flags.tools import ExportOnnxFlags
from layertap.output.files import local_folder, names_in
from layertap_engine.backends.onnx.graph import trace
from layertap_engine.config.declare import takes
from layertap_engine.config.layers import parse_layers, taps_of
from layertap_engine.models.loading.load import load_model
from layertap_engine.storage.locations import locate_output
from layertap_engine.system.errors import InputError, LayertapError
from layertap_engine.system.files import publish_text

_GRAPH, _WEIGHTS, _TOKENIZER = "model.onnx", "model.onnx.data", "tokenizer.json"


@takes(ExportOnnxFlags)
@within_threads
def export_onnx(flags: ExportOnnxFlags) -> Path | str:
    """Write a model's padding-free graph, weights and tokenizer into the folder `output`. Returns the graph's path."""
    place = locate_output(flags.output)
    if isinstance(place, Path) and place.exists() and not place.is_dir():
        raise InputError(f"{place} is a file, and the export is a folder. Choose another -o.")
    earlier = sorted({_GRAPH, _WEIGHTS, _TOKENIZER}.intersection(names_in(place)))
    if earlier and not flags.overwrite:
        raise InputError(f"{place / earlier[0]} exists. Choose another -o, or replace it with --overwrite.")
    loaded = load_model(flags.model, flags.revision)
    network = loaded.network_for("An ONNX export")
    graph = trace(network, taps_of(parse_layers(flags.layers, loaded.card.depth)), _WEIGHTS)
    try:
        with local_folder(place, last=_GRAPH) as folder:
            (folder / _GRAPH).unlink(missing_ok=True)  # so that a failure cannot leave an old graph with new weights
            graph.write_weights(folder / _WEIGHTS)
            publish_text(folder / _TOKENIZER, loaded.tokenizer.to_json())
            graph.write_graph(folder / _GRAPH)
    except OSError as error:
        raise LayertapError(f"Cannot write to {place}: {error.strerror}. Make room, or choose another -o.") from error
    return place / _GRAPH
