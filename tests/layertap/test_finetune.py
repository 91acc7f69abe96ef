import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import layertap
from hooked import save_tiny_gpt2
from layertap.reporting.saved import load_result
from layertap.studies.finetune.answering import SQUAD_FORMAT, AnsweringTask, answer_scores
from layertap.studies.finetune.examples import read_examples
from layertap.studies.finetune.labelled import labelled_task, span_scores
from layertap.studies.finetune.task import Splits, complete_splits
from layertap_engine.config.flags import CorpusFlags, ExtractorFlags
from layertap_engine.corpus.record import Record
from layertap_engine.models.loading.load import load_model
from layertap_engine.pipeline.extractor import Extractor
from reference import WORDS, all_layers, save_tiny_bert, snapshot, word_vectors, worst_error

READER = CorpusFlags()
QUICK = {"learning_rate": 5e-3, "batch_size": 16, "threads": 1, "quiet": True}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("small"), num_hidden_layers=1)


def read_questions(inputs, flags):
    return read_examples(inputs, flags, SQUAD_FORMAT)


def fillers(rng, count):
    return rng.choices([word for word in WORDS if word not in ("cat", "mouse")], k=count)


def who_is_first(count):
    """Both classes have the same words, so only their order tells."""
    rng = random.Random(0)
    orders = [["cat", "mouse"], ["mouse", "cat"]]
    return [{"words": orders[n % 2] + fillers(rng, 4), "first": orders[n % 2][0]} for n in range(count)]


def squad(count, length):
    rng, paragraphs = random.Random(0), []
    for _ in range(count):
        words = fillers(rng, length)
        words.insert(rng.randrange(length), "Cat mouse")
        answers = [{"text": "Cat mouse", "answer_start": (context := " ".join(words)).index("Cat")}]
        paragraphs.append({"context": context, "qas": [{"question": "the cat?", "answers": answers}]})
    return {"data": [{"paragraphs": paragraphs}]}


@pytest.mark.gpu
def test_word_order_is_learnt_on_a_gpu(small, tmp_path):
    options = {"model": small, "target": "first", "epochs": 4, "device": "cuda", **QUICK}
    assert layertap.finetune(who_is_first(400), output=tmp_path / "a", **options).test == {"accuracy": 1}


def test_word_order_is_learnt_only_with_positions_and_the_checkpoint_remembers(small, tmp_path):
    rows, options = who_is_first(400), {"target": "first", "epochs": 4, **QUICK}
    assert layertap.finetune(rows, model=small, output=tmp_path / "with", **options).test == {"accuracy": 1}
    without = layertap.finetune(rows, model=small, output=tmp_path / "without", ablate=iter(["position"]), **options)
    assert without.test["accuracy"] < 0.7
    assert load_result(tmp_path / "without/finetune.json") == without

    sentences = [row["words"] for row in rows[:3]]
    store = layertap.Encoder(tmp_path / "without", precision="exact").encode(sentences)
    assert layertap.info(store).options["ablate"] == ("position",)
    assert worst_error(all_layers(store), word_vectors(tmp_path / "without", sentences)) < 1e-5
    (table,) = layertap.position(model=tmp_path / "without").models
    assert (table.ablate, table.pair_order, table.tightness) == (("position",), 0.5, None)
    again = layertap.finetune(rows[:40], model=tmp_path / "without", output=tmp_path / "again", **options)
    assert again.ablate == load_model(tmp_path / "again").ablated == ("position",)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_the_saved_checkpoint_gives_the_reported_score_for_pairs(small, bert, tmp_path, family):
    model, rng = small if family == "bert" else save_tiny_gpt2(tmp_path / "gpt2", bert), random.Random(1)
    rows = [{"a": " ".join(fillers(rng, n % 5 + 1)), "b": rng.choice(WORDS), "y": rng.randrange(3)} for n in range(140)]
    options = {"train": rows[:60], "dev": rows[60:80], "test": rows[80:], "text_column": "a", "pair_column": "b"}
    state = torch.get_rng_state()
    result = layertap.finetune(**options, target="y", model=model, output=tmp_path / "a", **QUICK)
    assert torch.equal(state, torch.get_rng_state())
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "a")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "a")
    said = [
        saved(
            **tokenizer(row["a"], row["b"], return_tensors="pt", return_token_type_ids=family == "bert")
        ).logits.argmax()
        for row in rows[80:]
    ]
    expected = np.mean(
        [saved.config.id2label[int(one)] == str(row["y"]) for one, row in zip(said, rows[80:], strict=True)]
    )
    assert result.test["accuracy"] == pytest.approx(expected)
    assert result.best_epoch == 1 + np.argmax([epoch.dev["accuracy"] for epoch in result.epochs])


def test_tags_are_learnt_and_scored_as_spans(small, cli, write, tmp_path):
    rng, tags = random.Random(0), {"cat": "B-PET", "mouse": "I-PET"}
    sentences = [[*fillers(rng, rng.randint(1, 4)), "cat", "mouse", *fillers(rng, 3)] for _ in range(200)]
    corpus = write(
        "a.conll", "\n\n".join("\n".join(f"{word}\t{tags.get(word, 'O')}" for word in one) for one in sentences)
    )
    flags = "--target", "tag", "--model", small, "--learning-rate", 0.01, "--epochs", 6
    assert "precision" in cli("finetune", corpus, "-o", tmp_path / "a", *flags).out
    result = load_result(tmp_path / "a/finetune.json")
    assert (result.task, result.metric, result.test["f1"]) == ("tagging", "f1", 1)


def test_every_word_of_a_long_record_is_tagged_once(small):
    words = ["the", "otters", "\u00ad", "cat"] * 9
    record = Record(words, labels={"tag": ["A", "B", "A", "C"] * 9})
    extractor = Extractor.of(ExtractorFlags(model=small, max_length=10))
    task = labelled_task(Splits([record], [record], [record]), "tag", extractor.model.tokenizer, extractor.options)
    windows, vocabulary = task.splits.train.inputs, extractor.model.tokenizer
    tagged = [
        (token, task.classes[label])
        for one in windows
        for token, label in zip(vocabulary.strings(one.ids).to_pylist(), one.labels, strict=True)
        if label >= 0
    ]
    assert tagged == [("the", "A"), ("otter", "B"), ("cat", "C")] * 9
    assert task.splits.train.score([np.eye(3)[np.maximum(one.labels, 0)] for one in windows]) == {"accuracy": 1}


def test_spans_are_scored_as_conlleval_does():
    said, truth = ["B-X", "I-X", "O", "I-Y", "I-Y", "B-X"], ["B-X", "I-X", "O", "B-Y", "B-Y", "O"]
    assert span_scores(said, truth, [6]) == pytest.approx({"f1": 1 / 3, "precision": 1 / 3, "recall": 1 / 3})
    assert span_scores(said, truth, [4, 2])["recall"] == 1  # a span ends with its record


def test_answers_are_scored_as_squad_does():
    assert answer_scores("The  Broncos!", ["Denver Broncos", "broncos"]) == (1, 1)
    assert answer_scores("Denver Broncos team", ["the Broncos"]) == (0.5, 0)
    assert [answer_scores(said, []) for said in ("", "Broncos")] == [(1, 1), (0, 0)]


def test_answers_keep_their_places_in_windows(small, write):
    questions = read_questions(write("a.json", json.dumps(squad(20, 40))), READER)
    tokenizer = load_model(small).tokenizer
    split = AnsweringTask(Splits(questions, questions, questions), tokenizer, 16).splits.train
    answers = {
        " ".join(tokenizer.strings(one.ids[one.labels[0] : one.labels[1] + 1]).to_pylist()) for one in split.inputs
    }
    assert (answers, max(len(one.ids) for one in split.inputs)) == ({"[CLS]", "cat mouse"}, 16)
    assert split.score([np.eye(len(one.ids))[:, one.labels] for one in split.inputs]) == {"f1": 1, "exact_match": 1}


def test_answers_are_learnt_from_nested_and_flat_files(small, write, tmp_path):
    nested = squad(200, 8)
    flat = [
        {
            "question": "the cat?",
            "context": one["context"],
            "answers": {"text": ["Cat mouse"], "answer_start": [one["context"].index("Cat")]},
        }
        for one in squad(20, 9)["data"][0]["paragraphs"]
    ]
    files = {"train": write("a.json", json.dumps(nested)), "test": write("b.jsonl", "\n".join(map(json.dumps, flat)))}
    result = layertap.finetune(**files, model=small, output=tmp_path / "a", epochs=5, **QUICK)
    assert (result.task, result.examples.test) == ("answering", 20)
    assert result.test["f1"] > 0.9


def test_no_text_is_in_two_splits():
    splits = complete_splits(list(range(200)), None, None, lambda item: item // 4, seed=0)
    assert list(map(len, splits)) == [160, 20, 20]
    assert sum(len({item // 4 for item in split}) for split in splits) == 50


def test_only_a_checkpoint_of_ours_is_replaced_and_an_interruption_keeps_the_best(small, tmp_path, monkeypatch):
    options = {"target": "first", "model": small, "epochs": 2, **QUICK}
    before = snapshot(small)
    with pytest.raises(layertap.InputError, match="finetune did not make it"):
        layertap.finetune(who_is_first(30), output=small, overwrite=True, **options)
    assert snapshot(small) == before
    first = layertap.finetune(who_is_first(30), output=tmp_path / "a", **options)
    (tmp_path / "a/notes.txt").write_text("mine")
    with pytest.raises(layertap.InputError, match="--overwrite"):
        layertap.finetune(who_is_first(30), output=tmp_path / "a", **options)
    before = snapshot(tmp_path / "a")
    with monkeypatch.context() as patch:
        patch.setattr(
            "layertap.studies.finetune.training.log", SimpleNamespace(info=lambda *_: 1 / 0)
        )  # it is called after each epoch
        with pytest.raises(ZeroDivisionError):
            layertap.finetune(who_is_first(30), output=tmp_path / "a", overwrite=True, **options)
    assert (snapshot(tmp_path / "a"), load_model(tmp_path / "a.partial").card.depth) == (before, 1)
    assert layertap.finetune(who_is_first(30), output=tmp_path / "a", overwrite=True, **options) == first
    assert (snapshot(tmp_path / "a"), (tmp_path / "a.partial").exists()) == (before, False)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("text,y\n" + "".join(f"w{n},a\n" for n in range(9)), "--target y", "Training has 1 values"),
        ("text,y\n" + "".join(f"w{n},0.5\n" for n in range(9)), "--target y", "predicts classes"),
        ("text,y\n" + "".join(f"w{n},a\n" for n in range(9)), "--target z", "Choose a --target from: y"),
        ("text,y\nw,a\n", "--target y", "too few to split"),
        ("text,y\nw,a\n", "", "name the labels' column with --target"),
        ("text,y\nw,a\n", "--target y --ablate order", "only position"),
    ],
)
def test_a_mistake_names_its_remedy(cli, small, write, tmp_path, content, flags, message):
    result = cli("finetune", write("a.csv", content), "-o", tmp_path / "a", "--model", small, *flags.split())
    assert (result.code, message in result.err, (tmp_path / "a").exists()) == (2, True, False)


def test_a_bad_question_is_named_or_skipped(write):
    rows = [
        {"id": f"q{start}", "question": "?", "context": "the cat", "answers": [{"text": "cat", "answer_start": start}]}
        for start in (4, 2, None)
    ]
    with pytest.raises(layertap.InputError, match=r"question 2 \(id q2\) has the answer 'cat', and 'e c'"):
        read_questions(rows, READER)
    folder = write("a.jsonl", "\n".join(map(json.dumps, rows))).parent
    assert [one.answers for one in read_questions(folder, READER.but(on_error="skip"))] == [((4, "cat"),)]


def test_training_goes_on_from_a_draft_and_other_labels_get_a_new_head(small, tmp_path):
    def head(folder):
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder).classifier.weight

    rows, options = [row | {"other": row["first"].upper()} for row in who_is_first(30)], QUICK | {"epochs": 1}
    layertap.finetune(rows, target="first", model=small, output=(draft := tmp_path / "a.partial"), **options)
    (draft / "unfinished").touch()
    before, options = head(draft).clone(), options | {"learning_rate": 1e-12}
    layertap.finetune(rows, target="first", model=draft, output=tmp_path / "a", overwrite=True, **options)
    layertap.finetune(rows, target="other", model=tmp_path / "a", output=tmp_path / "b", **options)
    assert load_model(tmp_path / "a").tokenizer.to_json() == load_model(small).tokenizer.to_json()
    assert [torch.allclose(head(tmp_path / name), before) for name in "ab"] == [True, False]


def test_the_cpu_leaves_cuda_alone(bert, tmp_path, monkeypatch):
    """As on a machine whose driver is too old for its torch."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in ("get_rng_state", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, lambda *given: pytest.fail("CUDA was touched"))
    corpus = [{"text": f"the cat {number}", "label": number % 2} for number in range(40)]
    result = layertap.finetune(corpus, output=tmp_path / "m", model=bert, target="label", epochs=1, device="cpu")
    assert len(result.epochs) == 1
