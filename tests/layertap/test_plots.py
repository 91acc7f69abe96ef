"""`--plot` draws the figures that the result holds, each under its note."""

import pytest

import layertap
from reference import random_lines


@pytest.fixture
def plot(drawn, tmp_path):
    def plot(study, *arguments, **flags):
        result = study(*arguments, **flags, plot=tmp_path / "a.png", quiet=True)
        for chart in result.sheet().charts:
            assert chart.note.endswith(".")
            assert "".join(chart.note.split()) in "".join(drawn[-1][chart.title].text.split())
        return result, drawn[-1]

    return plot


def test_probe(plot, treebank):
    result, charts = plot(layertap.probe, treebank(), target="upos", layers="0,3", control="identity")
    bits, accuracy = charts.values()
    assert bits.lines == [
        [one.h_t_given_r for one in result.layers],
        [one.controls[0].h_t_given_r for one in result.layers],
        [result.h_t_given_word] * 2,
    ]
    assert (bits.ticks, bits.legend) == (["0", "3"], ["probe", "word identity", "H(T|word), by counting"])
    assert accuracy.lines[0] == [one.accuracy for one in result.layers]


def test_structural_probe(plot, treebank):
    result, charts = plot(layertap.probe, treebank(), probe="structural", layers=0, rank=4)
    assert charts["UUAS"].lines == [[result.layers[0].uuas], [result.chain_uuas] * 2]
    assert charts["Distance Spearman"].lines == [[result.layers[0].spearman]]


def test_geometry(plot, treebank):
    result, charts = plot(layertap.geometry, treebank(), layers="1-2")
    variants = result.layers, result.transformed["zscore"]
    for title, field in {
        "Anisotropy": "anisotropy",
        "IsoScore": "isoscore",
        "Self-similarity": "self_similarity",
    }.items():
        assert charts[title].lines[:2] == [[getattr(one, field) for one in layers] for layers in variants]
        assert charts[title].legend[:2] == ["raw", "z-scored"]


def test_geometry_leaves_out_what_sentences_cannot_give(plot, treebank):
    _, charts = plot(layertap.geometry, treebank(unit="sentence"), layers=1)
    assert list(charts) == ["Anisotropy", "r² without the top dimension", "IsoScore"]


def test_compare(plot, treebank):
    result, charts = plot(layertap.compare, treebank(), treebank(ablate="position", layers="2-3"))
    assert charts["By layer"].lines == [[one.cka for one in result.layers], [one.cosine for one in result.layers]]
    assert charts["Linear CKA across layers"].image == list(map(list, result.cka))
    assert charts["Linear CKA across layers"].ticks == ["2", "3"]


def test_senses(plot, treebank):
    result, charts = plot(layertap.senses, treebank(), word="fish", layers=3, clusters=2, by="upos")
    placed = list(zip(result.points, result.assigned, strict=True))
    assert charts["Layer 3"].dots == [[list(point) for point, sense in placed if sense == shown] for shown in (0, 1)]
    assert charts["Share of each sense"].ticks == ["NOUN", "VERB"]
    assert charts["Share of each sense"].lines[1] == [group.shares[1] for group in result.layers[0].groups]


def test_position(plot, treebank):
    result, charts = plot(layertap.position, treebank(sites="layer,mlp_out"), layers="0-1")
    first, second, inner = (one.accuracy for one in result.layers)
    assert charts["Accuracy"].lines[:3] == [[first, second], [None, inner], [result.chance] * 2]
    assert charts["Accuracy"].legend[:3] == ["layer", "mlp_out", "chance"]


def test_position_embeddings(plot, bert):
    result, charts = plot(layertap.position, model=bert, max_length=10)
    assert charts[bert.name].image == list(map(list, result.models[0].similarity))


def test_reordering(plot, bert):
    result, charts = plot(layertap.position, reordering=random_lines(40), model=bert, layers=1, examples=40, epochs=1)
    scores = result.layers[0].scores, *result.scratch.values()
    assert charts["Original"].lines == [*([one.original] for one in scores), [result.chance.original] * 2]
    assert charts["Original"].legend == ["frozen layer", "recurrent", "self-attention", "chance"]


def test_attention(plot, bert):
    result, charts = plot(layertap.attention, random_lines(5), model=bert, layers="2-3")
    heads = result.models[0].heads
    for title, field in {
        "Entropy in bits": "entropy",
        "Attention to the previous token": "previous",
        "Attention to the next token": "following",
    }.items():
        values = [getattr(head, field) for head in heads]
        assert charts[title].image == [values[:4], values[4:]]
        best = heads[values.index(max(values))]
        assert f"Highest: layer {best.layer}, head {best.head}, at {max(values):.3f}." in charts[title].text


def test_finetune(plot, bert, tmp_path):
    rows = [{"text": text, "long": len(text) > 20} for text in random_lines(40)]
    result, charts = plot(layertap.finetune, rows, target="long", model=bert, output=tmp_path / "tuned", epochs=2)
    assert charts["Training loss"].lines == [[epoch.loss for epoch in result.epochs]]
    assert charts["Dev scores"].lines == [[epoch.dev["accuracy"] for epoch in result.epochs]]


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("SVG", b"<?xml"), ("pdf", b"%PDF")])
def test_the_name_decides_the_format(bert, tmp_path, suffix, start):
    layertap.position(model=bert, max_length=10, plot=tmp_path / f"a.{suffix}")
    assert (tmp_path / f"a.{suffix}").read_bytes().startswith(start)
