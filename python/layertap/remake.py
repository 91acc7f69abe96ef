"""Spell out the command that makes a store again, with some flags changed."""

import inspect
import shlex
from dataclasses import asdict

from layertap_engine.options import format_layers
from layertap_engine.store.manifest import Request

_USUAL_LENGTH = 512


def extract_command(request: Request, changes: dict[str, object]) -> str:
    """`changes` holds keywords of `extract`. None leaves one out."""
    from layertap.extraction import extract

    options, reading, files = request.options, request.reading, request.inputs
    keywords = {"model": request.model.name, "revision": request.model.revision} | asdict(options) | asdict(reading)
    keywords |= {
        "layers": "all" if len(options.layers) > request.model.depth else format_layers(options.layers),
        "sites": ",".join(options.sites),
        "words": ",".join(reading.words) or None,
        "encoding": files[0].encoding if files else None,
        "max_length": None if options.max_length == _USUAL_LENGTH else options.max_length,
        "dtype": None if (options.dtype == "float32") == (options.precision == "exact") else options.dtype,
    }
    if changes.get("unit", options.unit) != options.unit:
        keywords |= {"spans": None, "pool": None} | (
            {"where": None} if options.spans else {}
        )  # it may name a span's field
    named = [file.path for file in files if file.format != "python"]
    arguments = ["layertap", "extract", *(named if 0 < len(named) <= 3 else ["INPUT"]), "-o", "new.store"]
    defaults = inspect.signature(extract).parameters
    for name, value in (keywords | changes).items():
        if value is not None and (name in changes or value != defaults[name].default):
            for one in value if isinstance(value, tuple) else [value]:
                arguments += [f"--{name.replace('_', '-')}", *([] if one is True else [str(one)])]
    return shlex.join(arguments)
