"""Write out the command that makes a store again with some flags changed, for error messages to suggest."""

import shlex
from itertools import cycle
from pathlib import PurePath

from layertap_engine.config.declare import dashed
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import format_layers
from layertap_engine.store.manifest import Request


def extract_command(request: Request, changes: dict[str, object]) -> str:
    """Return the `layertap extract` command for a `request`, with the `changes`, which are keywords of `extract`."""
    options, keywords = request.options, _keywords(request)
    if "unit" in changes:  # drop the flags that belong to the old unit; whatever asks for a unit needs vectors too
        keywords |= dict.fromkeys(["no_vectors", "spans", "recipe", "boundary"])
        if options.pool in ("cls", "endpoints", "mean"):
            keywords["pool"] = None
        if options.spans:  # --where may name a field of the spans
            keywords["where"] = None
    arguments = ["layertap", "extract", *_inputs(request), "-o", "new.store"]
    for name, value in (keywords | changes).items():
        if value is None or (name not in changes and value == ExtractFlags.declared[name].default):
            continue
        for item in value if isinstance(value, tuple) else [value]:
            arguments.append(f"--{dashed(name)}")
            if item is not True:
                arguments.append(str(item))
    return shlex.join(arguments)


def _keywords(request: Request) -> dict[str, object]:
    """Return the keywords of `extract` that give this request, with None for those that can be left out.

    A value that was detected in the input, or that depends on the model, is always given.
    """
    options, reading = request.options, request.reading
    files = [file for file in request.inputs if file.format != "labels"]
    label_paths = [file.path for file in request.inputs if file.format == "labels"]
    formats = {file.format for file in files} - {"python"}
    words_need_a_file = any("," in word or word[0] == "@" for word in reading.words)
    is_default_pool = options.pool == "mean" and (options.recipe or options.unit != "sentence")
    is_default_spacing = (options.spacing == "written") == bool(options.causal or options.score)
    is_default_dtype = (options.dtype == "float32") == (options.precision == "exact")
    return {
        "model": request.model.name,
        "revision": request.model.revision,
        **request.flags,
        "layers": "all" if len(options.layers) > request.model.depth else format_layers(options.layers),
        "sites": ",".join(options.sites),
        "words": "@FILE" if words_need_a_file else ",".join(reading.words) or None,
        "group_by": ",".join(reading.group_by) or None,
        "pool": None if is_default_pool else options.pool,
        "spacing": None if is_default_spacing else options.spacing,
        "columns": ",".join(reading.columns) or None,
        "labels": tuple(f"{name}={path}" for name, path in zip(cycle(reading.labels), label_paths)),
        "input_format": formats.pop() if len(formats) == 1 else None,
        "encoding": files[0].encoding if files else None,
        "dtype": None if is_default_dtype else options.dtype,
    }


def _inputs(request: Request) -> list[str]:
    """Return the paths of the inputs, or the placeholder INPUT if there are many or they were not files."""
    files = [file for file in request.inputs if file.format != "labels"]
    # A saved DatasetDict is given by its folder.
    paths = list(dict.fromkeys(str(PurePath(file.path).parents[1]) if file.split else file.path for file in files))
    are_files = not any(file.format == "python" or file.path == "<stdin>" for file in files)
    return paths if are_files and 0 < len(paths) <= 3 else ["INPUT"]
