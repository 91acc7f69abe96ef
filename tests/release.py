"""What a release promises, as data: its docs' examples, some tiny stores, saved results and pickles.

`python tests/release.py tests/released/NAME` records the installed layertap. A recording is never made again.
"""

import contextlib
import dataclasses
import io
import json
import pickle
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import layertap
from layertap.cli.main import main
from reference import TREEBANK, random_treebank, save_tiny_bert
from tiny import save_tiny

STORES = {
    "arrow": "treebank.conllu --part-rows 60",
    "parquet": "treebank.conllu --format parquet --precision exact --layers -1 --pool max --where upos=NOUN",
    "token": "treebank.conllu --unit token --special keep --layers 1 --sites layer,mlp_out --ablate order --seed 2",
    "span": "entities.jsonl --unit span --spans tag --pool endpoints --on-error skip",
    "pair": "pairs.csv --pair-column second --unit sentence --pool cls --no-vectors",
    "unfinished": "treebank.conllu --part-rows 60 --shard 0/2",
    "grown": "treebank.conllu --layers 2",
    "labelled": "treebank.conllu --layers 2",
    "causal": "written.conllu --model causal",
    "causal-scored": "written.conllu --model causal --score surprisal --boundary corrected",
    "causal-windowed": "written.conllu --model causal --max-length 8 --layers 2",
    "causal-pair": "pairs.csv --pair-column second --model causal --layers 2",
    "causal-unfinished": "written.conllu --model causal --part-rows 8 --shard 0/2",
    "pseudo": "written.conllu --model masked --score pll-l2r --layers 0",
    "plural": "written.conllu --where feats=Number=Plur --layers 2",
    "mean": "written.conllu --model encoder --unit sentence",
    "recipe": "written.conllu --model encoder --recipe sentence-transformers",
}
"""Their model is `model`, unless they name another. An earlier recording has only some of them."""
THEN = {
    "grown": "extract written.conllu -o stores/grown --append",
    "labelled": "label stores/labelled sizes.csv --on word",
}
VECTORIZERS = {
    "plain": {"model": "model"},
    "causal": {"model": "causal", "pool": "last"},
    "mean": {"model": "encoder"},
    "recipe": {"model": "encoder", "recipe": "sentence-transformers"},
}
VECTORIZED = ["The mouse ran.", "the [MASK] ran", "the cat ran and the otters eat fish and the mouse ran"]
SAVED = {
    "probe": "probe stores/arrow --target upos --layers 2 --control identity --control task --conditional --mdl",
    "regression": "probe stores/labelled --target size --layers 2 --control identity",
    "seeds": "probe stores/arrow --target upos --layers 2 --seeds 2",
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


def printed(command):
    """A command's JSON, with paths from the working folder."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main([*shlex.split(command), "--json"])
    return json.loads(out.getvalue().replace(f"{Path.cwd()}/", ""))


def extraction(name):
    """The command that makes one of the `STORES`."""
    return f"extract {STORES[name]} -o stores/{name}" + " --model model" * ("--model" not in STORES[name])


def results_in_python():
    """What a program may have pickled."""
    return {
        "probe": layertap.probe("stores/arrow", target="upos", layers=2, control="identity", mdl=True),
        "regression": layertap.probe("stores/labelled", target="size", layers=2),
        "seeds": layertap.probe("stores/arrow", target="upos", layers=2, seeds=2),
        "structural": layertap.probe("stores/arrow", probe="structural", layers=2, rank=4),
        "stats": layertap.stats("stores/arrow", layers=2, top=2),
        "geometry": layertap.geometry("stores/arrow", layers=2, top=2),
        "compare": layertap.compare("stores/arrow", "stores/arrow", layers=2, top=2),
        "senses": layertap.senses("stores/arrow", word="fish", layers=2, clusters=2, top=1),
        "search": layertap.search("stores/causal", word="eat", sentence="Cats eat.", layers=2, top=3),
        "position": layertap.position("stores/arrow", layers=0),
        "attention": layertap.attention("pairs.csv", model="model", layers=1),
        "info": dataclasses.replace(layertap.info("stores/causal-scored"), path=None),
    }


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


def examples_in(root):
    """The shell and Python examples of each page of the user docs, in their order, by the page's path in docs/."""
    docs = root / "docs"
    pages = {"README": root / "README.md"}
    pages |= {page.relative_to(docs).with_suffix("").as_posix(): page for page in sorted(docs.rglob("*.md"))}
    del pages["development"]
    found = {
        name: re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"))
        for name, page in pages.items()
    }
    return {page: examples for page, examples in found.items() if examples}


def record(folder):
    folder.mkdir(parents=True)
    (folder / "examples.json").write_text(json.dumps(examples_in(Path(__file__).parents[1]), indent=1) + "\n")
    with contextlib.chdir(folder):
        _write_inputs()
        for name in ("stores", "contents", "results", "pickles"):
            Path(name).mkdir()
        for name in STORES:
            printed(f"{extraction(name)} --backend onnx")
            if name in THEN:
                printed(THEN[name])
            shutil.rmtree(f"stores/{name}/tmp")
            if not name.endswith("unfinished"):
                np.savez_compressed(f"contents/{name}.npz", **contents(layertap.open(f"stores/{name}")))
        vectorizers = {name: layertap.Vectorizer(**own, precision="exact") for name, own in VECTORIZERS.items()}
        vectorized = {name: (one, one.transform(VECTORIZED).tolist()) for name, one in vectorizers.items()}
        Path("pickles/vectorizers.pickle").write_bytes(pickle.dumps(vectorized))
    with tempfile.TemporaryDirectory() as copy, contextlib.chdir(shutil.copytree(folder, f"{copy}/release")):
        results = {name: printed(command) for name, command in SAVED.items()}
        pickled = {name: (one, dataclasses.asdict(one)) for name, one in results_in_python().items()}
        as_text = pickle.dumps(pickled, protocol=0).replace(f"{Path.cwd()}/".encode(), b"")
        (folder / "pickles/results.pickle").write_bytes(as_text)
    for name in SAVED:
        (folder / f"results/{name}.json").write_text(json.dumps(results[name]) + "\n")


def _write_inputs():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    save_tiny_bert(Path("model"), **sizes)
    save_tiny_bert(Path("masked"), head=True, **sizes | {"num_hidden_layers": 1})
    save_tiny(Path("causal"), "gpt2", n_embd=16, n_inner=24)
    steps = [modules.Transformer("model", max_seq_length=10), modules.Pooling(16, "cls"), modules.Normalize()]
    SentenceTransformer(modules=steps, device="cpu").save("encoder", create_model_card=False)
    Path("written.conllu").write_text(TREEBANK + "\n" + random_treebank(2))
    Path("sizes.csv").write_text("word,size\nthe,0.5\ncat,4.5\nmouse,0.25\notters,9.5\nfish,1.5\nrose,0.75\n")
    Path("treebank.conllu").write_text(random_treebank(24))
    Path("pairs.csv").write_text('text,second,label\nthe cat ran,"yes, it ran",1\nOtters eat,fish,0\n')
    Path("ratings.tsv").write_text("cat\tmouse\t7\ncat\tfish\t4\nran\teat\t2\nthe\trose\t0\n")
    entities = {"words": ["Otters", "eat", "rose", "fish"], "tag": ["B-ANIMAL", "O", "B-FOOD", "I-FOOD"], "year": 1990}
    Path("entities.jsonl").write_text(f"{json.dumps(entities)}\n{{broken\n{json.dumps(entities | {'year': 2020})}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
