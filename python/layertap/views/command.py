"""Spell out the command that makes a store again, with some flags changed."""

import shlex
from itertools import cycle
from pathlib import PurePath

from layertap_engine.config.declare import dashed
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import format_layers
from layertap_engine.store.manifest import Request


def extract_command(request: Request, changes: dict[str, object]) -> str:
    """`changes` holds keywords of `extract`. What depends on the model or on detection is always spelt out."""
    options, words = request.options, request.reading.words
    files = [file for file in request.inputs if file.format != "labels"]
    beside = zip(cycle(request.reading.labels), (file.path for file in request.inputs if file.format == "labels"))
    formats = {file.format for file in files} - {"python"}
    keywords = {"model": request.model.name, "revision": request.model.revision} | request.flags
    keywords |= {
        "layers": "all" if len(options.layers) > request.model.depth else format_layers(options.layers),
        "sites": ",".join(options.sites),
        "words": "@FILE" if any("," in word or word[0] == "@" for word in words) else ",".join(words) or None,
        "group_by": ",".join(request.reading.group_by) or None,
        "pool": None if options.pool == "mean" and (options.recipe or options.unit != "sentence") else options.pool,
        "spacing": None if (options.spacing == "written") == bool(options.causal or options.score) else options.spacing,
        "columns": ",".join(request.reading.columns) or None,
        "labels": tuple(f"{name}={path}" for name, path in beside),
        "input_format": formats.pop() if len(formats) == 1 else None,
        "encoding": files[0].encoding if files else None,
        "dtype": None if (options.dtype == "float32") == (options.precision == "exact") else options.dtype,
    }
    if "unit" in changes:  # whatever asks for a unit reads vectors too
        keywords |= dict.fromkeys(["no_vectors", "spans", "recipe", "boundary"])
        keywords |= {"pool": None} if options.pool in ("cls", "endpoints", "mean") else {}
        keywords |= {"where": None} if options.spans else {}  # it may name a span's field
    # A saved DatasetDict is given by its folder.
    named = list(dict.fromkeys(str(PurePath(file.path).parents[1]) if file.split else file.path for file in files))
    can_be_named = 0 < len(named) <= 3 and not any(file.format == "python" or file.path == "<stdin>" for file in files)
    arguments = ["layertap", "extract", *(named if can_be_named else ["INPUT"]), "-o", "new.store"]
    for name, value in (keywords | changes).items():
        if value is not None and (name in changes or value != ExtractFlags.declared[name].default):
            for one in value if isinstance(value, tuple) else [value]:
                arguments += [f"--{dashed(name)}", *([] if one is True else [str(one)])]
    return shlex.join(arguments)
