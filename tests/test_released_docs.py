"""A program that follows a release's docs keeps working, so the examples of those docs are run as they stand.

They run in a folder that has a small stand-in for each file, store and hub model that they name.
"""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import transformers

import layertap
from layertap.cli.commands import commands
from reference import random_lines, random_treebank, save_tiny_bert
from tiny import save_tiny

RELEASED = Path(__file__).with_name("released")
PAGES = {
    f"{file.parent.name}-{page}": (page, examples)
    for file in sorted(RELEASED.glob("*/examples.json"))
    for page, examples in json.loads(file.read_text()).items()
}
BERT = "google-bert/bert-base-uncased"
PARSED_ONLY = re.compile(r"s3://|--device cuda|--reordering|INPUT\.\.\.")
"""These commands need a cluster or a GPU, or take minutes, or are a synopsis. Their flags are still checked."""
REPRODUCTIONS = "results"
"""The page whose commands take hours on public corpora. They are parsed only, too."""

DEEP = {"README", "ablations", "exports", "search", "senses", "statistics"}
"""The pages that name a high layer. For the others, two blocks stand in for BERT's twelve."""
STORES_ASSUMED = {
    "ablations": ["dev"],
    "exports": ["dev", "train"],
    "features": ["train", "test"],
    "geometry": ["dev", "before", "after"],
    "growing": ["dev", "news", "web"],
    "probing": ["dev", "test"],
    "report": ["dev"],
    "search": ["dev"],
    "statistics": ["dev", "train", "test"],
    "store": ["dev"],
}
"""The stores that a page takes to be there already."""
COMMANDS_ASSUMED = {
    "exports": ["convert dev.store --to npz -o dev.npz", "convert dev.store --to neurox -o dev.hdf5"],
    "search": ["extract few.conllu -o inside.store --sites neurons --layers 6 --model wide"],
    "senses": ["extract crane.train.jsonl -o test.store --where sense --precision exact"],
}
"""What else a page's prose asks the reader to run first."""


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    save_models(folder)
    write_corpora(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        layertap.extract("dev.conllu", "shallow.store", quiet=True)
        layertap.extract("dev.conllu", "deep.store", model="deep", quiet=True)
    return folder


def save_models(folder):
    """A model's folder is found before the hub is asked, so a folder with a hub id's name stands in for that model."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 24}
    save_tiny_bert(folder / BERT, head=True, **sizes)
    save_tiny_bert(folder / "deep", **sizes | {"num_hidden_layers": 12})
    save_tiny_bert(folder / "wide", **sizes | {"num_hidden_layers": 6, "intermediate_size": 2048})
    save_tiny_bert(folder / "google-bert/bert-base-multilingual-cased", **sizes | {"num_hidden_layers": 1})
    save_tiny(folder / "openai-community/gpt2", "gpt2")
    save_tiny(folder / "FacebookAI/roberta-base", "roberta")
    steps = [modules.Transformer(str(folder / BERT)), modules.Pooling(16, "mean")]
    encoder = folder / "sentence-transformers/all-MiniLM-L6-v2"
    SentenceTransformer(modules=steps, device="cpu").save(str(encoder), create_model_card=False)


def treebank(sentences, seed):
    """A random treebank with lemmas, and with the words that the examples look for."""
    text = random_treebank(sentences, seed).replace("\twell\t", "\tright\t").replace("\teat\t", "\tlike\t")
    return re.sub(r"(?m)^(\d+)\t(\S+)\t_", r"\1\t\2\t\2", text)


def write_corpora(folder):
    lines = [f"the mouse {' '.join(line.split()[:3])} bank" for line in random_lines(60)]
    entities = [{"words": ["the", "cat", word], "spans": [[0, 2, "A"], [2, 3, "B"], [1, 2, "C"]]} for word in lines]
    cranes = [
        {"words": ["crane", *line.split()], "sense": [at % 2, *[None] * len(line.split())]}
        for at, line in enumerate(lines)
    ]
    treebanks = "train", "dev", "test", "more", "en_ewt-ud-dev", "en", "fr", "zh"
    files = {f"{name}.conllu": treebank(200 if name == "dev" else 50, seed) for seed, name in enumerate(treebanks)}
    files |= dict.fromkeys(["corpus.txt", "corpus/a.txt", "wiki/a.txt", "stories.txt", "pairs.txt"], "\n".join(lines))
    files |= {
        "few.conllu": random_treebank(3),
        "pairs.csv": "text,second\nthe cat ran,it ran\nOtters eat,fish\n",
        "reviews.csv": "text,label\n" + "".join(f'"{line}",{"ab"[at % 2]}\n' for at, line in enumerate(lines)),
        "wnut17train.conll": "the\tO\ncat\tB-animal\n\nOtters\tB-animal\neat\tO\n",
        "SimLex-999.txt": "cat\tmouse\t7\ncat\tfish\t4\nran\teat\t2\nthe\trose\t0\n",
        "frequencies.csv": "word,count\nthe,9\ncat,2\n",
        "train.word": "the cat\nOtters eat\n",
        "train.label": "DET NOUN\nNOUN VERB\n",
        "genres.txt": "news\nweb\n",
        "past_present.txt": "tr\tPAST\tthe cat ran\nte\tPRES\tOtters eat\n",
        "sts-dev.csv": "the cat ran,it ran,4.5\nOtters eat,fish,1.0\n",
        "SICK_train.txt": "sentence_A\tsentence_B\nthe cat ran\tit ran\n",
        "train.jsonl": "\n".join(map(json.dumps, entities)),
        "roles.csv": "record,first,second,role\n" + "".join(f"{at},1,0,ARG0\n{at},1,2,ARG1\n" for at in range(60)),
        "crane.train.jsonl": "\n".join(map(json.dumps, cranes)),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def names_assumed(page):
    """The variables that a page's Python takes to be there already."""
    names = {"layertap": layertap}
    if page == "growing":
        store = layertap.open("news.store")
        names |= {
            "store": store,
            "array": np.arange(len(store)),
            "frame": pd.DataFrame({"lemma": ["cat"], "rank": [1]}),
        }
    if page == "models":
        names["module"] = transformers.AutoModel.from_pretrained(BERT)
        names["tokenizer"] = transformers.AutoTokenizer.from_pretrained(BERT)
    return names


def commands_in(script):
    """The arguments of each layertap command in a shell script, with the variables that it sets filled in."""
    variables = {"SLURM_ARRAY_TASK_ID": "0"}
    for line in script.replace("\\\n", " ").splitlines():
        line = re.sub(r"\$(\w+)", lambda found: variables.get(found[1], found[1]), line)
        if assigned := re.match(r'\s*(\w+)="(.*?)"', line):
            variables[assigned[1]] = assigned[2]
        elif line.split()[:1] == ["layertap"]:
            yield shlex.split(re.sub(r"\[(--\S+) [^]]*\]", r"\1 0", line), comments=True)[1:]


@pytest.mark.parametrize(("page", "examples"), PAGES.values(), ids=PAGES)
def test_the_examples_run(stand_ins, cli, tmp_path, monkeypatch, page, examples):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work", copy_function=os.link))
    if page in DEEP:
        shutil.rmtree(BERT)
        shutil.copytree("deep", BERT)
    for name in STORES_ASSUMED.get(page, []):
        shutil.copytree("deep.store" if page in DEEP else "shallow.store", f"{name}.store")
    if page == "attention":
        shutil.copytree(BERT, "tuned")
    for command in COMMANDS_ASSUMED.get(page, []):
        assert cli(*command.split()).code == 0
    names, written = names_assumed(page), set()
    for language, code in examples:
        if language == "python" and page != REPRODUCTIONS:
            exec(code, names)
        for name, *arguments in commands_in(code) if language == "sh" else ():
            given = commands.commands[name].make_context(name, arguments.copy()).params
            if page == REPRODUCTIONS or PARSED_ONLY.search(" ".join(arguments)):
                continue
            if name == "extract" and given["output"] in written:  # a later example uses the name again
                shutil.rmtree(given["output"])
            written.add(given.get("output"))
            result = cli(name, *arguments)
            assert result.code == 0, f"layertap {name} {shlex.join(arguments)}\n{result.err}"
