"""The tasks of the word-order study. Each made-up case can be solved only by the order of its words."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer

import layertap
from layertap.reporting.saved import load_result, sheets_of
from layertap.studies.finetune.choosing import Choice, choice_format
from layertap.studies.finetune.coreference import CoreferenceTask, Mention, mention_format
from layertap.studies.finetune.examples import read_examples
from layertap.studies.finetune.summaries import Document, Rouge, SelectionTask, document_format
from layertap.studies.finetune.task import Splits
from layertap.studies.finetune.training import StateFile, Trainer
from layertap_engine.config.flags import CorpusFlags
from layertap_engine.models.loading.load import load_model
from reference import WORDS, save_tiny_bert

QUICK = {"learning_rate": 5e-3, "batch_size": 16, "threads": 1, "quiet": True}


def plain(model):
    """As transformers starts a model. The usual test weights are too wild to train."""
    model.load_state_dict(type(model)(model.config).state_dict())


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    calm = {"hidden_dropout_prob": 0.02, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.1}
    return save_tiny_bert(tmp_path_factory.mktemp("small"), num_hidden_layers=1, edit=plain, **calm)


def choose(rng):
    """Each ending has a word of its own. Or without position they would tie, and rounding error would choose."""
    label, extras = rng.randrange(3), rng.sample(WORDS[8:], 3)
    endings = [f"{'cat mouse' if at == label else 'mouse cat'} {extra}" for at, extra in enumerate(extras)]
    return {"context": " ".join(rng.sample(WORDS[2:7], 4)), "endings": endings, "label": label}


def coreference(rng):
    """It is whoever comes first."""
    first, second, *rest = rng.sample(WORDS, 4)
    spans = [[0, len(first)], [len(first) + 1, len(first) + 1 + len(second)]]
    text, label = " ".join([first, second, *rest, "x"]), rng.randrange(2)
    return {"text": text, "mention": [len(text) - 1, len(text)], "candidates": spans[:: 1 - 2 * label], "label": label}


def select(rng):
    """The summary is the second sentence."""
    words = rng.sample(WORDS, 6)
    sentences = [" ".join(words[at : at + 2]) for at in (0, 2, 4)]
    return {"sentences": sentences, "summary": sentences[1]}


def summarise(rng):
    words = rng.sample(WORDS, 5)
    return {"text": " ".join(words), "summary": words[0]}


def tag(rng):
    return {"words": rng.sample(WORDS, 4), "tag": list("ABCD")}


def rows(make, count=600):
    rng = random.Random(0)
    return [make(rng) for _ in range(count)]


@pytest.mark.parametrize("make", [choose, coreference, select, summarise])
def test_a_task_is_learnt_only_with_position(small, tmp_path, make):
    options = {"task": make.__name__, "model": small, "epochs": 6, **QUICK}
    whole = layertap.finetune(rows(make), output=tmp_path / "whole", **options)
    ablated = layertap.finetune(rows(make), output=tmp_path / "ablated", ablate="position", **options)
    assert whole.test[whole.metric] > 0.95
    assert ablated.test[whole.metric] < 0.7
    assert [load_model(tmp_path / name).ablated for name in ("whole", "ablated")] == [(), ("position",)]
    assert len(layertap.Encoder(tmp_path / "ablated").encode("the cat")) == 2
    (table,) = sheets_of([load_result(tmp_path / name / "finetune.json") for name in ("ablated", "whole")])[-1].tables
    figures = [one[whole.metric] for one in (whole.test, ablated.test, whole.baseline_test)]
    assert [float(table.rows[0][at]) for at in (3, 4, 6)] == pytest.approx(figures, abs=1e-3)
    untuned = replace(ablated, ablate=(), learning_rate=1)
    assert sheets_of([untuned, whole, ablated])[-1].tables == [table]
    assert len(sheets_of([whole, replace(ablated, data="other")])) == 2


@pytest.mark.parametrize(("family", "make"), [("t5", summarise), ("mpnet", choose), ("distilbert", select)])
def test_the_saved_encoder_is_blind_to_order(tiny, tmp_path, family, make):
    options = {"task": make.__name__, "model": tiny(family), "epochs": 1, "ablate": "position", **QUICK}
    layertap.finetune(rows(make, 30), output=tmp_path / "a", **options)
    module, ids = transformers.AutoModel.from_pretrained(tmp_path / "a"), torch.tensor([[5, 6, 7, 8]])
    encoder = module.encoder if family == "t5" else module
    torch.testing.assert_close(encoder(ids)[0], encoder(ids.flip(1))[0].flip(1), atol=1e-3, rtol=1e-3)
    assert load_model(tmp_path / "a").ablated == ("position",)
    if family == "t5":
        assert module.decoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.any()


def test_a_small_tagger_keeps_the_word_embeddings_and_scores_each_file(bert, cli, write, tmp_path):
    backwards = [one | {"tag": one["tag"][::-1]} for one in rows(tag, 30)]
    files = [
        write(f"{at}.jsonl", "\n".join(map(json.dumps, own)))
        for at, own in enumerate([rows(tag), rows(tag, 10), backwards])
    ]
    flags = ["--train", files[0], "--test", files[1], "--test", files[2], "--target", "tag", "--model", bert]
    flags += ["--depth", 1, "--heads", 1, "--learning-rate", 0.01, "--batch-size", 16, "--epochs", 6]
    assert "2.jsonl" in cli("finetune", *flags, "-o", tmp_path / "a").out
    cli("finetune", *flags, "-o", tmp_path / "b", "--ablate", "position")
    whole, ablated = (load_result(tmp_path / name / "finetune.json") for name in "ab")
    assert [(one.examples, one.scores["accuracy"]) for one in whole.tests] == [(10, 1), (30, 0)]
    assert (whole.test["accuracy"], ablated.tests[0].scores["accuracy"] < 0.6) == (0.25, True)
    before, after = load_model(bert).network, load_model(tmp_path / "a").network
    assert (after.depth, after.heads) == (whole.depth, whole.heads) == (1, 1)
    np.testing.assert_array_equal(before.embeddings.words.load(), after.embeddings.words.load())
    assert len(sheets_of([whole, ablated])[-1].tables[0].rows) == 2


@pytest.mark.parametrize("killed_at", [3, 5, 12, 14])
def test_a_resumed_run_equals_an_uninterrupted_one(small, tmp_path, monkeypatch, killed_at):
    """An epoch has five steps."""
    options, step, taken = {"task": "choose", "model": small, "epochs": 3, **QUICK}, Trainer._step, []
    corpus = {"train": rows(choose, 80), "dev": rows(choose, 20), "test": rows(choose, 20)}
    whole = layertap.finetune(**corpus, output=tmp_path / "whole", **options)

    def interrupted_step(self, batch):
        taken.append(self.steps_taken)
        if len(taken) == killed_at + 1:
            raise KeyboardInterrupt
        return step(self, batch)

    monkeypatch.setattr(Trainer, "_step", interrupted_step)
    monkeypatch.setattr(StateFile, "save_if_due", StateFile.save)
    with pytest.raises(KeyboardInterrupt):
        layertap.finetune(**corpus, output=tmp_path / "a", **options)
    with pytest.raises(layertap.InputError, match="unfinished run that has other flags"):
        layertap.finetune(**corpus, output=tmp_path / "a", **options | {"seed": 1})
    resumed = layertap.finetune(**corpus, output=tmp_path / "a", **options)
    assert taken == [*range(killed_at + 1), *range(killed_at, 15)]
    assert (resumed.epochs, resumed.test) == (whole.epochs, whole.test)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("a", "whole")}) == 1
    assert [path.name for path in tmp_path.glob("a*/training*")] == []


@pytest.mark.parametrize(("epoch", "most_copies"), [(1, 3), (3, 1)])
def test_a_run_resumes_from_the_smaller_state_after_an_epoch(small, tmp_path, monkeypatch, epoch, most_copies):
    options, save = {"task": "choose", "model": small, "epochs": 3, **QUICK}, StateFile.save
    corpus = {"train": rows(choose, 80), "dev": rows(choose, 20), "test": rows(choose, 20)}
    whole = layertap.finetune(**corpus, output=tmp_path / "whole", **options)

    def save_and_stop(self):
        save(self)
        if len(self._trainer.state.epochs) == epoch:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(StateFile, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            layertap.finetune(**corpus, output=tmp_path / "a", **options)
    saved = torch.load(tmp_path / "a.partial/training.pt")
    moments = [one[name] for one in saved["optimiser"]["state"].values() for name in ("exp_avg", "exp_avg_sq")]
    distinct = {tensor.data_ptr() for tensor in [*saved["weights"], *saved["best"], *moments]}
    assert len(distinct) <= most_copies * len(saved["best"])
    resumed = layertap.finetune(**corpus, output=tmp_path / "a", **options)
    assert (resumed.epochs, resumed.test) == (whole.epochs, whole.test)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("a", "whole")}) == 1


def test_the_state_file_has_the_names_and_the_key_of_release_cb9e66e(tmp_path, monkeypatch):
    """A run that was interrupted under that release resumes only if these stay as they are."""

    def save_and_stop(self):
        self.save()
        raise KeyboardInterrupt

    release = Path(__file__).parents[1] / "released/cb9e66e"
    options = {"target": "upos", "model": release / "model", "epochs": 3, **QUICK, "batch_size": 4}
    monkeypatch.setattr(StateFile, "save_if_due", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        layertap.finetune(release / "treebank.conllu", output=tmp_path / "a", **options)
    saved = torch.load(tmp_path / "a.partial/training.pt")
    assert set(saved) == {"course", "weights", "best", "optimiser", "dropout", "key"}
    assert set(saved["course"]) == {"order", "losses", "epochs", "best_epoch"}
    assert saved["key"] == (
        "['tagging', ['ADJ', 'DET', 'NOUN', 'PUNCT', 'VERB'], [3, 4, 0.005, 0, None, None], "
        "'c0e13ac3991f58359c4dea8992054682', "
        "('ff1b48899ed76721f92fb4c1620afca5601785b358c0a56547dda2f501db126b', (), False)]"
    )


def test_rouge_equals_rouge_scores_own():
    said = ["The cats were running, well-fed.", "", "İn 2 rivers\nswim otters"]
    references = [["A cat runs well fed", "the cats were"], ["x"], ["Otters swimming in 2 rivers."]]
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    each = list(map(scorer.score_multi, references, said))
    foreign = ["Выдра ест рыбу.", "水獭吃鱼"]
    assert Rouge(foreign).mean(["выдра ест", "水獭"], [[one] for one in foreign])["rouge1"] == pytest.approx(11 / 15)
    assert Rouge(references[0]).mean(said, references) == pytest.approx(
        {kind: np.mean([one[kind].fmeasure for one in each]) for kind in each[0]}
    )


def test_candidates_keep_their_tokens_and_are_counted_as_gap_does(small):
    tokenizer, text = load_model(small).tokenizer, "yes " * 30 + "otters eat, x, cat" + " in" * 30
    truths = [(True, False), (False, True), (False, False), (True, False)]
    mentions = [Mention(text, (132, 133), ((120, 126), (135, 138)), truth) for truth in truths]
    split = CoreferenceTask(Splits(mentions, mentions, mentions), tokenizer, 18).splits.train
    window = split.inputs[0]
    words = np.array(tokenizer.strings(window.ids).to_pylist())
    assert (len(words), *(list(words[window.labels == one]) for one in (1, 0))) == (18, ["otter", "##s"], ["cat"])
    first = 9 * np.eye(2)[np.maximum(window.labels, 0)]  # two right, two wrong, and one missed
    assert split.score([first] * 4) == pytest.approx({"precision": 2 / 4, "recall": 2 / 3, "f1": 4 / 7})
    assert split.baseline == pytest.approx({"precision": 1 / 4, "recall": 1 / 3, "f1": 2 / 7})


def test_sentences_are_labelled_by_their_summary(small):
    tokenizer = load_model(small).tokenizer
    document = Document(
        ("the cat ran.", "", "otters eat fish", "yes", "price rose"), None, ("Otters eat. Prices rose.",)
    )
    task = SelectionTask(Splits([document], [document], [document]), tokenizer, 48)
    window = task.splits.train.inputs[0]
    selected = tokenizer.strings(window.ids[window.labels == 1]).to_pylist()
    assert (selected, task.baseline) == (["otter", "##s", "eat", "fish", "price", "rose"], "the first 2 sentences")


SWAG = ",video-id,sent1,sent2,ending0,ending1,label\n0,v,He sat.,The cat,ran.,fed.,1\n"
GAP = "ID\tText\tPronoun\tPronoun-offset\tA\tA-offset\tA-coref\tB\tB-offset\tB-coref\n"
GAP += "1\tAl, Bo: he\the\t8\tAl\t0\tFALSE\tBo\t4\tTRUE\n"
CHOICE, MENTION = (
    Choice("He sat.", ("The cat ran.", "The cat fed."), 1),
    Mention("Al, Bo: he", (8, 10), ((0, 2), (4, 6)), (False, True)),
)


@pytest.mark.parametrize(
    ("make_format", "name", "content", "expected"),
    [
        (choice_format, "a.csv", SWAG, CHOICE),
        (
            choice_format,
            "a.csv",
            "Title\n\nContext;Ending1;Ending2;Label\nHe sat.;The cat ran.;The cat fed.;B\n",
            CHOICE,
        ),
        (choice_format, "a.tsv", "context\tendings\tlabel\nHe sat.\t['The cat ran.', 'The cat fed.']\t1.0\n", CHOICE),
        (choice_format, "a.csv", "context,ending1,ending2,label\nHe sat.,The cat ran.,The cat fed.,2\n", CHOICE),
        (
            document_format,
            "a.csv",
            "source,text,labels\nWire,It ran. We sat.,0 1\n",
            Document(("It ran.", "We sat."), (False, True), ("We sat.",)),
        ),
        (mention_format, "a.tsv", GAP, MENTION),
        (mention_format, "a.tsv", GAP.replace("-o", " O").replace("-c", "_c"), MENTION),
        (
            mention_format,
            "a.jsonl",
            '{"text": "Al, Bo: he", "mention": [8, 10], "candidates": [[0, 2], [4, 6]], "label": [0, 1]}',
            MENTION,
        ),
        (
            document_format,
            "a.jsonl",
            '{"source": ["A b.", "C d."], "source_labels": [0, 1]}',
            Document(("A b.", "C d."), (False, True), ("C d.",)),
        ),
        (
            document_format,
            "a.csv",
            "article,highlights\nIt ran. We sat.,Sat\n",
            Document(("It ran.", "We sat."), None, ("Sat",)),
        ),
    ],
)
def test_example_formats(write, make_format, name, content, expected):
    assert read_examples(write(name, content), CorpusFlags(), make_format(None, None)) == [expected]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (SWAG.replace(".,1", ".,2"), "--task choose", "example 1, in line 2, has the label 2, and 2 endings"),
        ("He sat.,ran,fed,1\n", "--task choose", "give --columns"),
        (GAP.replace("\t8", "\t7"), "--task coreference", "has the Pronoun 'he', and ' h' at its offset"),
        (GAP.replace("TRUE", "maybe"), "--task coreference", "where true or false belongs"),
        (GAP, "", "give --task"),
        ("text,y\nw,a\n", "--task summarise", 'has no "summary"'),
        ("text,y\nw,a\n", "--task classify", "--target"),
        ("text,y\n" + "".join(f"w{n},a\n" for n in range(9)), "--task tag --target y", "Give --task classify"),
        (SWAG, "--task choose --heads 2", "--depth"),
        (SWAG, "--task choose --depth 1 --heads 5", "divides the width, 32"),
    ],
)
def test_a_mistake_names_its_remedy(cli, small, write, tmp_path, content, flags, message):
    result = cli("finetune", write("a.csv", content), "-o", tmp_path / "a", "--model", small, *flags.split())
    assert (result.code, message in result.err, list(tmp_path.glob("a.partial"))) == (2, True, []), result.err


@pytest.mark.parametrize(
    ("family", "make", "message"), [("gpt2", coreference, "is causal"), ("t5", choose, "such a head")]
)
def test_a_family_that_cannot_do_a_task_is_refused(tiny, tmp_path, family, make, message):
    with pytest.raises(layertap.InputError, match=message):
        layertap.finetune(rows(make, 30), task=make.__name__, model=tiny(family), output=tmp_path / "a")


def test_reordering_runs_on_a_translation_models_encoder(tiny):
    sentences = [" ".join(one["words"]) for one in rows(tag, 30)]
    result = layertap.position(reordering=sentences, model=tiny("t5"), examples=20, epochs=1, quiet=True)
    assert ([one.layer for one in result.layers], len(result.scratch)) == ([0, 1, 2], 2)
