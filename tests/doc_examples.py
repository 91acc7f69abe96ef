"""Run the examples of a page of the docs as they stand.

They run in a folder that has a small stand-in for each file, store and hub model that they name.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import transformers

import layertap
from chat_models import save_chat_model
from layertap.cli.commands import commands
from reference import random_lines, random_treebank, save_tiny_bert
from tiny import save_tiny

ROOT = Path(__file__).parents[1]
BERT = "google-bert/bert-base-uncased"
MULTILINGUAL, GPT2 = "google-bert/bert-base-multilingual-cased", "openai-community/gpt2"
PARSED_ONLY = re.compile(r"s3://|--device cuda|--reordering|INPUT\.\.\.")
"""These commands need a cluster or a GPU, or take minutes, or are a synopsis. Their flags are still checked."""
REPRODUCTIONS = "results"
"""The page whose commands take hours on public corpora. They are parsed only, too."""
WALKTHROUGHS = re.compile(r"tutorial|guides/.*|reference/coming-from")
"""The pages that a reader follows from top to bottom. Each step works on the files that the earlier ones left."""

DEEP = {"README", "ablations", "exports", "search", "searching", "senses", "statistics"}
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
    "searching": ["dev"],
    "statistics": ["dev", "train", "test"],
    "store": ["dev"],
    "design/store": ["dev"],
}
"""The stores that a page takes to be there already."""
COMMANDS_ASSUMED = {
    "exports": ["convert dev.store --to npz -o dev.npz", "convert dev.store --to neurox -o dev.hdf5"],
    **dict.fromkeys(
        ["search", "searching"], ("extract few.conllu -o inside.store --sites neurons --layers 6 --model wide",)
    ),
    "senses": ["extract crane.train.jsonl -o test.store --where sense --precision exact"],
}
"""What else a page's prose asks the reader to run first."""


def save_stand_ins(folder):
    save_models(folder)
    write_corpora(folder)
    shutil.copytree(ROOT / "examples", folder / "examples")
    with contextlib.chdir(folder):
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
    save_tiny_bert(folder / MULTILINGUAL, **sizes | {"num_hidden_layers": 1})
    save_tiny(folder / GPT2, "gpt2")
    save_tiny(folder / "FacebookAI/roberta-base", "roberta")
    steps = [modules.Transformer(str(folder / BERT)), modules.Pooling(16, "mean")]
    encoder = folder / "sentence-transformers/all-MiniLM-L6-v2"
    SentenceTransformer(modules=steps, device="cpu").save(str(encoder), create_model_card=False)


def save_own_models(page):
    """Save the stand-ins that are too deep for every page to use, or that only one page needs."""
    if page in DEEP or page == "guides/treebank":
        shutil.rmtree(name := BERT if page in DEEP else MULTILINGUAL)
        shutil.copytree("deep", name)
    elif page == "attention":
        shutil.copytree(BERT, "tuned")
    elif page == "guides/reading-times":
        shutil.rmtree(GPT2)
        save_tiny(Path(GPT2), "gpt2", n_layer=12, n_embd=16, n_inner=24)
    elif page == "guides/chat":
        sizes = {"num_hidden_layers": 30, "hidden_size": 16, "intermediate_size": 24}
        save_chat_model(
            Path("HuggingFaceTB/SmolLM2-135M-Instruct"),
            lambda family, **settings: save_tiny(Path("chat"), family, **settings | sizes),
            "phi",
        )
    elif page == "reference/coming-from":
        folder = save_tiny(Path("distilbert/distilgpt2"), "gpt2")
        transformers.AutoTokenizer.from_pretrained(folder, bos_token="</s>", eos_token="</s>").save_pretrained(folder)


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
    for name, text in (files | public_corpora(lines)).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def public_corpora(lines):
    """The files of the repositories that the guides clone."""
    files = {}
    for seed, split in enumerate(["train", "dev", "test"]):
        lines_of_words = [line.split("\t") for line in treebank(20, seed).split("\n")]
        for at, cells in enumerate(lines_of_words):
            cells[5:6] = [f"Case={'Nom' if at % 3 else 'Acc'}" for _ in cells[5:6]]
        files[f"UD_Marathi-UFAL/mr_ufal-ud-{split}.conllu"] = "\n".join(map("\t".join, lines_of_words))
    stories = [" ".join(lines[start : start + 4]).split() for start in range(0, 40, 4)]
    words = [(word, zone, item) for item, story in enumerate(stories, 1) for zone, word in enumerate(story, 1)]
    rows = [f"{word}\t{zone}\t{item}" for word, zone, item in words]
    times = [f"{row}\t{300.25 + 9 * len(row) + at % 7}" for at, row in enumerate(rows)]
    folder = "naturalstories/naturalstories_RTS"
    files[f"{folder}/all_stories.tok"] = "\n".join(["word\tzone\titem", *rows])
    files[f"{folder}/processed_wordinfo.tsv"] = "\n".join(["word\tzone\titem\tmeanItemRT", *sorted(times)])
    return files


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


def commands_in(script, variables):
    """The arguments of each layertap command in a shell script. `variables` are filled in, and gain those it sets."""
    for line in script.replace("\\\n", " ").splitlines():
        line = re.sub(r"\$(\w+)", lambda found: variables.get(found[1], found[1]), line)
        if assigned := re.match(r'\s*(\w+)=(?:"(.*?)"|(\S+)$)', line):
            variables[assigned[1]] = assigned[2] or assigned[3]
        elif line.split()[:1] == ["layertap"] and not {"--help", "--version"} & set(line.split()):
            yield shlex.split(line, comments=True)[1:]


def as_slurm_runs(script, every_task):
    """A job array's script, repeated for each of its tasks or only for the first. Other scripts stay as they are."""
    array = re.search(r"#SBATCH --array=0-(\d+)", script)
    tasks = range(int(array[1]) + 1 if array and every_task else 1)
    return "".join(script.replace("$SLURM_ARRAY_TASK_ID", str(task)) for task in tasks)


def run_examples(page, examples, stand_ins, folder, cli):
    with contextlib.chdir(shutil.copytree(stand_ins, folder / "work", copy_function=os.link)):
        save_own_models(page)
        for name in STORES_ASSUMED.get(page, []):
            shutil.copytree("deep.store" if page in DEEP else "shallow.store", f"{name}.store")
        for command in COMMANDS_ASSUMED.get(page, []):
            assert cli(*command.split()).code == 0
        walkthrough = WALKTHROUGHS.fullmatch(page)
        names, variables, written = {} if walkthrough else names_assumed(page), {}, set()
        for language, code in examples:
            if language == "python":
                if page != REPRODUCTIONS:
                    exec(code, names)
                continue
            script = re.sub(r"\[(--\S+) [^]]*\]", r"\1 0", code)  # early releases fenced a synopsis as a script
            for name, *arguments in commands_in(as_slurm_runs(script, walkthrough), variables):
                given = commands.commands[name].make_context(name, arguments.copy()).params
                if not walkthrough and (page == REPRODUCTIONS or PARSED_ONLY.search(" ".join(arguments))):
                    continue
                if not walkthrough and name == "extract" and given["output"] in written:
                    shutil.rmtree(given["output"])  # a later example uses the name again
                written.add(given.get("output"))
                result = cli(name, *arguments)
                assert result.code == 0, f"layertap {name} {shlex.join(arguments)}\n{result.err}"
