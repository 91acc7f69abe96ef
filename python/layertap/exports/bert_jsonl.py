"""Export the JSON Lines that `extract_features.py` in google-research/bert writes."""

import json
from collections.abc import Sequence
from pathlib import Path

from layertap.views.choices import Combine
from layertap.views.view import View
from layertap_engine.system.errors import InputError, log
from layertap_kernels.decimals import decimal_rows
from .selected import Selected


def layers_for_bert_jsonl(
    view: View, layers: Sequence[int], combine: Combine | None, *, named: bool
) -> tuple[int, ...]:
    """Check that a view suits this format, and return the `layers` that the format can hold.

    It numbers only the blocks' outputs. So layer 0 is left out, or is an error if the user `named` it.
    """
    if (view.options.unit, view.options.special) != ("token", "keep"):
        raise InputError(
            f"--to bert-jsonl holds every token, special ones too, and {view.name} has --unit {view.options.unit} "
            f"--special {view.options.special}. Make such a store with: {view.command(unit='token', special='keep')}"
        )
    if combine:
        raise InputError("--to bert-jsonl lists each layer by itself. Leave out --combine.")
    blocks = tuple(layer for layer in layers if layer)
    if 0 in layers and (named or not blocks):
        raise InputError("--to bert-jsonl has no number for layer 0, the embeddings. Choose --layers from 1 up.")
    if 0 in layers:
        log.info("Leaving out layer 0, which this format has no number for.")
    return blocks


def write_bert_jsonl(selected: Selected, path: Path) -> None:
    whole = selected.view.whole
    texts = whole.table(["text"])["text"]
    indices = [gather.layers[0] - whole.model.depth - 1 for gather in selected.columns.values()]  # the last is -1
    layer_templates = [b'{"index": %d, "values": [%%b]}' % index for index in indices]
    token_template = b'{"token": %b, "layers": [' + b", ".join(layer_templates) + b"]}"
    with path.open("wb") as file:
        for record, rows in selected.by_record(selected.view.numbers):
            file.write(b'{"linex_index": %d, "features": [' % record)
            for number, block in enumerate(selected.blocks(rows)):
                strings = texts[block[0] : block[-1] + 1].take(block - block[0]).to_pylist()
                layers = [decimal_rows(selected.read(name, block), b",") for name in selected.columns]
                fields = zip((json.dumps(text).encode() for text in strings), *layers, strict=True)
                if number > 0:
                    file.write(b", ")
                file.write(b", ".join(token_template % values for values in fields))
            file.write(b"]}\n")
