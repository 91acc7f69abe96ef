import json

import numpy as np
import pytest

import layertap
from hooked import hooked, save_tiny_gpt2
from layertap.reporting.saved import load_result
from layertap.studies.attention.profile import InputProfiler
from layertap.studies.attention.results import PATTERNS
from layertap_engine.models.network import SelfAttention
from reference import TEXTS, load, save_tiny_bert
from tiny import NEWER, fed_ids, ids_of

PAIRS = [
    {"text": first, "other": second}
    for first, second in zip(TEXTS, ["yes", "the cat ran", "a b", "in", "fish"], strict=True)
]


def maps_of(model, ablate=()):
    encodings = [load(model)[0](pair["text"], pair["other"]) for pair in PAIRS]
    if "gpt2" in str(model):  # it reads a pair as one text, with no separator between the two
        pairs, encodings = encodings, [load(model)[0](f"{pair['text']} {pair['other']}") for pair in PAIRS]
        for one, pair in zip(encodings, pairs, strict=True):
            one["token_type_ids"] = pair.token_type_ids[1:]
    types = [one.token_type_ids if "gpt2" not in str(model) else None for one in encodings]
    return encodings, [
        hooked(model, one.input_ids, ablate, own)["attention"] for one, own in zip(encodings, types, strict=True)
    ]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize("ablate", [(), ("position", "head-uniform:2.1", "head-zero:1.0")])
def test_maps_and_measures_equal_transformers(bert, tmp_path, family, ablate):
    model = bert if family == "bert" else save_tiny_gpt2(tmp_path / "gpt2", bert)
    options = {"records": [0, 4], "maps": tmp_path / "a.npz", "layers": "2-3", "ablate": ablate, "quiet": True}
    result = layertap.attention(PAIRS, pair_column="other", model=model, **options)
    encodings, maps = maps_of(model, ablate)
    saved = np.load(tmp_path / "a.npz")
    assert set(saved) == {"layers", "attention_0", "tokens_0", "attention_4", "tokens_4"}
    assert (saved["tokens_4"].tolist(), saved["layers"].tolist()) == (encodings[4].tokens(), [2, 3])
    assert np.linalg.norm(saved["attention_4"] - maps[4][1:]) < 1e-5 * np.linalg.norm(maps[4][1:])
    for head in result.models[0].heads:
        totals = np.zeros(8)
        for encoding, own in zip(
            encodings, (one[head.layer - 1, head.head].astype(float) for one in maps), strict=True
        ):
            places, types = np.arange(len(own)), np.array(encoding.token_type_ids)
            totals += [
                own[:, np.array(encoding.encodings[0].special_tokens_mask, bool)].sum(),
                own[:, 0].sum(),
                *(np.trace(own, offset) for offset in (0, -1, 1)),
                own[types == types[:, None]].sum(),
                -(own[own > 0] @ np.log2(own[own > 0])),
                (own * abs(places - places[:, None])).sum(),
            ]
        names = "special", "first", "itself", "previous", "following", "segment", "entropy", "distance"
        assert [getattr(head, name) for name in names] == pytest.approx(totals / result.tokens, abs=2e-5)
        assert sum(head.patterns.values()) == pytest.approx(1)


@pytest.mark.parametrize("family", NEWER)
@pytest.mark.parametrize("ablate", [(), ("position", "head-zero:1.0")])
def test_maps_follow_windows_rotations_and_biases(tiny, tmp_path, family, ablate):
    layertap.attention(TEXTS, model=tiny(family), records=[1], maps=tmp_path / "a.npz", ablate=ablate, quiet=True)
    found, expected = (
        np.load(tmp_path / "a.npz")["attention_1"],
        hooked(tiny(family), fed_ids(tiny(family), TEXTS[1]), ablate)["attention"],
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("family", ["t5", "mpnet", "modernbert"])
def test_a_uniform_head_has_no_bias_and_keeps_its_window(tiny, tmp_path, family):
    layertap.attention(
        TEXTS, model=tiny(family), records=[1], maps=tmp_path / "a.npz", ablate="head-uniform:2.1", quiet=True
    )
    maps = np.load(tmp_path / "a.npz")["attention_1"]
    places = np.arange(maps.shape[-1])
    seen = abs(places - places[:, None]) <= (3 if family == "modernbert" else 99)
    np.testing.assert_allclose(maps[1, 1], seen / seen.sum(axis=1, keepdims=True), atol=1e-6)
    np.testing.assert_allclose(maps[0], hooked(tiny(family), ids_of(tiny(family), TEXTS[1]))["attention"][0], atol=1e-5)


def test_each_pattern_is_told_from_the_others():
    places = np.arange(20)
    special, segments = np.isin(places, [0, 9, 19]), (places > 9).astype(int)
    vertical, diagonal = np.tile(special, (20, 1)) / 3, np.roll(np.eye(20), 1, axis=1)
    block = (segments == segments[:, None]) & ~special
    examples = [vertical, diagonal, (vertical + diagonal) / 2, block, np.ones((20, 20))]
    query = np.hstack([np.log(one + 1e-6) for one in examples]).astype(np.float32) * 20**0.5
    key = np.tile(np.eye(20, dtype=np.float32), 5)
    found = InputProfiler(special, segments).profile(query, key, SelfAttention.plain(100, 5, causal=False))[2]
    assert [PATTERNS[at] for at in found] == list(PATTERNS)
    for causal in (False, True):  # uniform attention has no pattern, however short the input
        profiler = InputProfiler(np.array([True, False, True]), np.zeros(3, int))
        assert (
            PATTERNS[profiler.profile(*np.zeros((2, 3, 4), np.float32), SelfAttention.plain(4, 1, causal=causal))[2][0]]
            == "heterogeneous"
        )


def test_two_checkpoints_are_compared_head_by_head(bert, tmp_path, cli, write):
    def edit(model):
        model.encoder.layer[2].attention.self.query.weight[8:16] *= -1

    other = save_tiny_bert(tmp_path / "other", edit=edit)
    corpus = write("a.jsonl", "\n".join(map(json.dumps, PAIRS)))
    flags = (
        "--pair-column",
        "other",
        "--model",
        bert,
        "--model",
        other,
        "-o",
        tmp_path / "a.json",
    )
    assert "Cosine between the two models' maps" in cli("attention", corpus, *flags).out
    changed = {
        (one.layer, one.head): one.cosine for one in load_result(tmp_path / "a.json").similarity if one.cosine < 0.9999
    }
    ours, theirs = ([own[2, 1].ravel() for own in maps_of(model)[1]] for model in (bert, other))
    expected = np.mean([a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(ours, theirs, strict=True)])
    assert changed == {(3, 1): pytest.approx(expected, abs=1e-5)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--records 1", "Give both"),
        ("--records 7 --maps a.npz", "no record 7"),
        ("--records x --maps a.npz", "Cannot read --records"),
        ("--layers 0", "have no heads"),
        ("--ablate context", "nothing to attend to"),
    ],
)
def test_a_mistake_names_its_remedy(cli, bert, write, monkeypatch, flags, message):
    monkeypatch.chdir(folder := write("a.txt", "yes\nthe cat").parent)
    result = cli("attention", "a.txt", "--model", bert, *flags.split())
    assert (result.code, message in result.err, [path.name for path in folder.iterdir()]) == (2, True, ["a.txt"])
