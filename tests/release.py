"""What a release promises, as data: its public surface, some tiny stores, and each command's JSON.

`python tests/release.py tests/released/NAME` records the installed layertap. A recording is never made again.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import layertap
from layertap.cli.commands import commands
from layertap.cli.main import main
from reference import random_treebank, save_tiny_bert

STORES = {
    "arrow": "treebank.conllu --part-rows 60",
    "parquet": "treebank.conllu --format parquet --precision exact --layers -1 --pool max --where upos=NOUN",
    "token": "treebank.conllu --unit token --special keep --layers 1 --sites layer,mlp_out --ablate order --seed 2",
    "span": "entities.jsonl --unit span --spans tag --pool endpoints --on-error skip",
    "pair": "pairs.csv --pair-column second --unit sentence --pool cls --no-vectors",
    "unfinished": "treebank.conllu --part-rows 60 --shard 0/2",
}
SAVED = {
    "probe": "probe stores/arrow --target upos --layers 2 --control identity --control task --conditional --mdl",
    "structural": "probe stores/arrow --probe structural --layers 2 --rank 4",
    "geometry": "geometry stores/arrow --layers 2 --top 2 --wordsim ratings.tsv",
    "compare": "compare stores/arrow stores/arrow --layers 1-2 --top 2",
    "senses": "senses stores/arrow --word fish --layers 2 --clusters 2 --top 1 --target upos --test stores/arrow "
    "--by transitive --sentence 'the fish ran'",
    "position-probe": "position stores/arrow --layers 0",
    "position-embeddings": "position --model model --model model --max-length 10 --top 2",
    "reordering": "position --reordering treebank.conllu --model model --layers 1 --examples 20 --epochs 1",
    "attention": "attention pairs.csv --pair-column second --model model --model model --layers 1",
    "finetune": "finetune treebank.conllu --target upos --model model --epochs 1 -o tuned",
}
"""The commands whose results `report` takes."""
PRINTED = {
    "extract": "extract treebank.conllu -o new.store --model model",
    "info": "info stores/span --verify",
    "stats": "stats stores/token --sites all",
    "report": "report stores/arrow -o report.html --words fish --layers 2",
    "convert": "convert stores/arrow --to npz -o arrow.npz",
    "export-onnx": "export-onnx model -o exported",
    "bench": "bench --model model --seconds 0.1",
}


def surface():
    """Each public name, and each command, with what a caller can rely on."""
    names = {name: _describe(getattr(layertap, name)) for name in sorted({*layertap.__all__, "Vectorizer"})}
    return {"python": names, "commands": {name: _flags(command) for name, command in commands.commands.items()}}


def _describe(thing):
    if not inspect.isclass(thing):
        return {"parameters": _parameters(thing)}
    if issubclass(thing, Exception):
        return {"bases": sorted(base.__name__ for base in thing.__mro__[1:])}
    public = {name: one for name, one in vars(thing).items() if not name.startswith(("_", "set_"))}
    described = {"members": {name: _parameters(one) if inspect.isfunction(one) else [] for name, one in public.items()}}
    if dataclasses.is_dataclass(thing) or thing.__name__ in ("Encoder", "Vectorizer"):
        described["parameters"] = _parameters(thing)
    return described


def _parameters(function):
    """Each as `name`, `name=default`, or for one that is a keyword only `*name=default`."""
    return [
        "*" * (one.kind is one.KEYWORD_ONLY) + one.name + ("" if one.default is one.empty else f"={one.default!r}")
        for one in inspect.signature(function).parameters.values()
    ]


def _flags(command):
    defaults = command.make_context(command.name, [], resilient_parsing=True).params
    flags = {}
    for number, flag in enumerate(one for one in command.params if one.param_type_name == "argument"):
        flags[f"argument {number}"] = {"required": flag.required, "many": flag.nargs == -1}
    for flag in (one for one in command.params if one.param_type_name == "option"):
        described = {"required": flag.required, "many": flag.multiple, "type": flag.type.name}
        described |= {} if flag.required else {"default": repr(defaults[flag.name])}
        described |= {"choices": list(flag.type.choices)} if hasattr(flag.type, "choices") else {}
        flags |= dict.fromkeys(flag.opts, described)
    return flags


def printed(command):
    """A command's JSON, with paths from the working folder."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main([*shlex.split(command), "--json"])
    return json.loads(out.getvalue().replace(f"{Path.cwd()}/", ""))


def key_paths(value, path="$"):
    """Every place in some JSON that holds a value, and its type."""
    if isinstance(value, dict):
        return {found for key, inner in value.items() for found in key_paths(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {path, *(found for inner in value for found in key_paths(inner, f"{path}[]"))}
    return {path} if value is None else {path, f"{path}: {'text' if isinstance(value, str) else 'number'}"}


def contents(store):
    """All that a store gives through the public interface, as arrays."""
    tables = {"rows": store.rows, "records": store.records, "skipped": store.skipped}
    arrays = {name: np.array(json.dumps(table.to_pylist())) for name, table in tables.items()} | {"valid": store.valid}
    for site in store.sites:
        for layer, stats in store.at(site).stats.items():
            arrays[f"{site}_{layer} statistics"] = np.stack([stats.mean, stats.std, stats.contributions])
            if not layertap.info(store).options["no_vectors"]:
                arrays[f"{site}_{layer}"] = store.at(site).vectors(layer)
    return arrays


def record(folder):
    folder.mkdir(parents=True)
    with contextlib.chdir(folder):
        _write_inputs()
        for name in ("stores", "contents", "results"):
            Path(name).mkdir()
        for name, flags in STORES.items():
            printed(f"extract {flags} -o stores/{name} --model model --backend onnx")
            shutil.rmtree(f"stores/{name}/tmp")
            if name != "unfinished":
                np.savez_compressed(f"contents/{name}.npz", **contents(layertap.open(f"stores/{name}")))
    with tempfile.TemporaryDirectory() as copy, contextlib.chdir(shutil.copytree(folder, f"{copy}/release")):
        results = {name: printed(command) for name, command in (SAVED | PRINTED).items()}
    for name in SAVED:
        (folder / f"results/{name}.json").write_text(json.dumps(results[name]) + "\n")
    keys = {name: sorted(key_paths(result)) for name, result in results.items()}
    (folder / "surface.json").write_text(json.dumps(surface() | {"json": keys}, indent=1) + "\n")


def _write_inputs():
    save_tiny_bert(Path("model"), hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
    Path("treebank.conllu").write_text(random_treebank(24))
    Path("pairs.csv").write_text('text,second,label\nthe cat ran,"yes, it ran",1\nOtters eat,fish,0\n')
    Path("ratings.tsv").write_text("cat\tmouse\t7\ncat\tfish\t4\nran\teat\t2\nthe\trose\t0\n")
    entities = {"words": ["Otters", "eat", "rose", "fish"], "tag": ["B-ANIMAL", "O", "B-FOOD", "I-FOOD"], "year": 1990}
    Path("entities.jsonl").write_text(f"{json.dumps(entities)}\n{{broken\n{json.dumps(entities | {'year': 2020})}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
