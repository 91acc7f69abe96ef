import json
import random

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression

import layertap
from layertap.reporting.saved import load_result
from layertap.studies.position import embeddings
from layertap.studies.position.pointer import SCRATCH_ENCODERS, WIDTH, Pointer
from layertap.studies.position.reordering import make_moves, sample_sentences
from layertap_engine.corpus.record import Record
from reference import WORDS, load, save_tiny_bert


def test_position_is_read_from_a_layer_unless_it_was_taken_away(bert, cli, tmp_path):
    rng = random.Random(0)
    lines = [" ".join(rng.choices(WORDS, k=8)) for _ in range(150)]
    plain = layertap.extract(lines, tmp_path / "a", model=bert, layers="0-1", sites="layer,neurons", quiet=True)
    result = json.loads(cli("position", plain.path, "--json").out)
    assert [(one["site"], one["layer"]) for one in result["layers"]] == [("layer", 0), ("layer", 1), ("neurons", 1)]
    assert (result["layers"][0]["accuracy"], result["chance"], result["majority"]) == (1, 1 / 8, 1 / 8)
    blind = layertap.position(layertap.Encoder(bert, layers=0, ablate="position").encode(lines), quiet=True)
    assert blind.layers[0].accuracy < 0.25
    assert blind.ablate == ("position",)


def test_position_embeddings_are_measured_as_scikit_learn_would(bert, cli, tmp_path):
    def wind(model):
        angles = torch.arange(48)[:, None] / torch.arange(20, 36)
        model.embeddings.position_embeddings.weight.copy_(torch.cat([angles.sin(), angles.cos()], dim=1))

    smooth = save_tiny_bert(tmp_path / "smooth", edit=wind)
    flags = "--top", 2, "--max-length", 30, "-o", tmp_path / "a.json"
    assert "neighbours in common" in cli("position", "--model", bert, "--model", smooth, *flags).out
    result = load_result(tmp_path / "a.json")
    table = load(bert)[1].embeddings.position_embeddings.weight.detach().numpy()[:30].astype(float)
    places, errors, right = np.arange(30), [], []
    for held in embeddings._folds(30, 5, seed=0):
        errors += list(abs(LinearRegression().fit(table[~held], places[~held]).predict(table[held]) - places[held]))
    for held in embeddings._folds(30, 1, seed=0):
        train, test = ((own[:, None] - own)[np.tril_indices(len(own), -1)] for own in (table[~held], table[held]))
        classifier = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-8)  # it sees each pair both ways round
        right += list(classifier.fit(np.vstack([train, -train]), np.repeat([1, 0], len(train))).predict(test))
    random_table, smooth_table = result.models
    assert (random_table.mae, random_table.pair_order) == pytest.approx((np.mean(errors), np.mean(right)), rel=1e-4)
    units = table / np.linalg.norm(table, axis=1, keepdims=True)
    np.testing.assert_allclose(random_table.similarity, units @ units.T, atol=6e-4)
    assert random_table.tightness == pytest.approx(((units @ units.T).sum() - 30) / (30 * 29), abs=1e-6)
    assert (smooth_table.pair_order, set(smooth_table.neighbours[7])) == (1, {6, 8})
    shared = [len({*a} & {*b}) / 2 for a, b in zip(random_table.neighbours, smooth_table.neighbours, strict=True)]
    assert result.overlaps[0].overlap == pytest.approx(np.mean(shared))


def test_a_move_can_be_undone_from_its_labels_and_splits_share_no_sentence():
    rng = random.Random(0)
    records = [Record(rng.sample(WORDS, rng.randint(2, 9))) for _ in range(100)]
    splits = sample_sentences(records * 2, 40, seed=0)
    assert (list(map(len, splits)), len({one for split in splits for one in split})) == ([32, 4, 4], 40)
    for sentence, move in zip(splits[0] * 3, make_moves(splits[0], 96, np.random.default_rng(0)), strict=True):
        words = list(move.words)
        words.insert(move.original, words.pop(move.insert))
        assert tuple(words) == sentence != move.words


@pytest.mark.parametrize("kind", SCRATCH_ENCODERS)
def test_padding_does_not_reach_an_encoder(kind):
    network, words = Pointer(WIDTH, SCRATCH_ENCODERS[kind](9)), torch.tensor([[1, 2, 3, 8, 8], [4, 5, 6, 7, 1]])
    batched, alone = network(words, words == 8), network(words[:1, :3], words[:1, :3] == 8)
    torch.testing.assert_close(batched[0, :3], alone[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_moved_word_is_found_only_with_positions(bert, cli, write, tmp_path, monkeypatch, device):
    monkeypatch.setattr("layertap.studies.position.reordering._SCRATCH_EPOCH_FACTOR", 1)
    rng = random.Random(0)
    lines = [" ".join(rng.choice(WORDS[2 * slot : 2 * slot + 2]) for slot in range(6)) for _ in range(300)]
    flags = "--model", bert, "--layers", 0, "--examples", 1000, "--epochs", 5, "-o", tmp_path / "a.json"
    shown = cli("position", "--reordering", write("a.txt", "\n".join(lines)), *flags, "--device", device)
    result = load_result(tmp_path / "a.json")
    assert "recurrent, from scratch" in shown.out
    assert (result.chance.insert, result.chance.both) == pytest.approx((1 / 6, 1 / 20))
    assert min(result.layers[0].scores.original, *(own.both for own in result.scratch.values())) > 0.7
    monkeypatch.setattr("layertap.studies.position.reordering.SCRATCH_ENCODERS", {})
    blind = layertap.position(reordering=lines, model=bert, layers=0, examples=1000, epochs=5, ablate="position")
    assert blind.layers[0].scores.original < 0.45


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give a STORE"),
        ("{store} --model {bert}", "no use for --model"),
        ("--model {bert} --epochs 2", "no use for --epochs"),
        ("--model {bert} --max-length 49", "from 10 to 48"),
        ("{store} --where index=0", "all have one position"),
        ("--reordering {text} --model {bert}", "needs 10"),
    ],
)
def test_a_mistake_names_its_remedy(cli, bert, treebank, write, flags, message):
    result = cli("position", *flags.format(store=treebank().path, bert=bert, text=write("a.txt", "yes")).split())
    assert (result.code, message in result.err) == (2, True)
