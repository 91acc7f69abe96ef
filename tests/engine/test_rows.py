"""Units, pooling, special tokens and windows, each against transformers run on one input at a time."""

import numpy as np
import pytest

import layertap
from reference import TEXTS, all_layers, hidden_states, load, random_lines, word_vectors, words_of, worst_error

POOLS = {
    "mean": np.mean,
    "max": np.max,
    "first": lambda states, axis: states.take(0, axis),
    "last": lambda states, axis: states.take(-1, axis),
}
LONG = [*random_lines(6, longest=70, seed=3), "the " + "x" * 90 + " cat", "yes"]


def encode(bert, texts, **options):
    return layertap.Encoder(bert, precision="exact", **options).encode(texts)


def column(store, name):
    return store.rows[name].to_pylist()


def windowed_states(bert, text, max_length, special=True):
    """Each token's states and position, from the window whose centre is nearest; then [CLS]'s and [SEP]'s states."""
    tokenizer = load(bert)[0]
    ids = tokenizer(text, add_special_tokens=False).input_ids
    lead, trail = ([tokenizer.cls_token_id], [tokenizer.sep_token_id]) if special else ([], [])
    room = max_length - len(lead + trail)
    starts = [*range(0, len(ids) - room, max(1, room // 2)), max(0, len(ids) - room)]
    runs = {start: hidden_states(bert, lead + ids[start : start + room] + trail) for start in starts}
    best = [min(starts, key=lambda start, t=t: abs(start + (room - 1) / 2 - t)) for t in range(len(ids))]
    positions = [t - start + len(lead) for t, start in enumerate(best)]
    states = np.stack([runs[start][:, position] for start, position in zip(best, positions, strict=True)], axis=1)
    return states, positions, runs[starts[0]][:, :1], runs[starts[-1]][:, -1:]


@pytest.mark.parametrize("pool", POOLS)
def test_words(bert, pool):
    store = encode(bert, TEXTS + random_lines(150), pool=pool)
    assert worst_error(all_layers(store), word_vectors(bert, words_of(store), POOLS[pool])) < 1e-5


def test_word_columns(bert):
    store = encode(bert, ["yes", "Café, otters"])
    assert store.rows.to_pydict() == {
        "record": [0, 1, 1, 1],
        "index": [0, 0, 1, 2],
        "text": ["yes", "Café", ",", "otters"],
        "start": [0, 0, 4, 6],
        "end": [3, 4, 5, 12],
        "segment": [0, 0, 0, 0],
        "position": [1, 1, 5, 6],
        "n_tokens": [1, 4, 1, 2],
    }


def test_dropped_words_keep_a_row_and_shift_nothing(bert):
    sentences = [["the", "\u00ad", "cat"], ["\u200b"], [], ["", "yes", " ", "a b", "猫"]]
    store = encode(bert, sentences)
    assert words_of(store) == sentences
    assert column(store, "n_tokens") == [1, 0, 1, 0, 0, 1, 0, 2, 1]
    assert column(store, "position") == [1, None, 2, None, None, 1, None, 2, 4]
    assert worst_error(all_layers(store), word_vectors(bert, [words for words in sentences if words])) < 1e-5
    assert store.stats[3].rows == store.valid.sum() == 5
    counts = layertap.info(store).counts
    assert (counts.records, counts.words, counts.dropped, counts.unknown) == (4, 9, 4, 1)


def test_a_token_belongs_to_every_word_that_it_overlaps(bert):
    store = encode(bert, ["a€b"])  # three words, and one unknown token
    assert column(store, "n_tokens") == [1, 1, 1]
    assert (store.vectors(3) == store.vectors(3)[0]).all()


def test_typed_control_tokens_are_text(bert):
    store = encode(bert, ["[SEP]"], unit="token")
    assert column(store, "text") == ["[", "s", "##e", "##p", "]"]


def test_special_tokens_among_words(bert):
    store = encode(bert, ["the cat", "", "yes"], special="keep")
    assert words_of(store) == [["[CLS]", "the", "cat", "[SEP]"], ["[CLS]", "[SEP]"], ["[CLS]", "yes", "[SEP]"]]
    np.testing.assert_array_equal(
        all_layers(store), all_layers(encode(bert, ["the cat", "", "yes"], special="keep", unit="token"))
    )


def test_token_columns(bert):
    store = encode(bert, ["yes", "otters eat"], unit="token", special="keep").select(record=1)
    assert column(store, "text") == ["[CLS]", "otter", "##s", "eat", "[SEP]"]
    assert column(store, "token_id") == load(bert)[0]("otters eat").input_ids
    assert column(store, "word_index") == [None, 0, 0, 1, None]
    assert column(store, "index") == column(store, "position") == [0, 1, 2, 3, 4]
    assert (column(store, "start"), column(store, "end")) == ([0, 0, 5, 7, 10], [0, 5, 6, 10, 10])


@pytest.mark.parametrize("max_length", [3, 9, 10, 48])
@pytest.mark.parametrize("special", ["drop", "keep", "none"])
def test_tokens_come_from_their_most_central_window(bert, special, max_length):
    texts = [*LONG[-4:], "a " * (max_length - 2), "a " * (max_length - 1)]
    store = encode(bert, texts, unit="token", special=special, max_length=max_length)
    expected, positions = [], []
    for text in texts:
        states, places, first, last = windowed_states(bert, text, max_length, special != "none")
        expected += [first, states, last] if special == "keep" else [states]
        positions += [0, *places, min(len(places) + 1, max_length - 1)] if special == "keep" else places
    assert worst_error(all_layers(store), np.concatenate(expected, axis=1)) < 1e-5
    assert column(store, "position") == positions


@pytest.mark.parametrize("chunk_rows", [7, 1000])
@pytest.mark.parametrize("pool", POOLS)
def test_words_that_cross_windows(bert, monkeypatch, pool, chunk_rows):
    monkeypatch.setattr("layertap_engine.pipeline.extractor.CHUNK_BYTES", chunk_rows * 4 * 32 * 4)
    monkeypatch.setattr("layertap_engine.pipeline.extractor.LONG_INPUT_BYTES", 0)
    store = encode(bert, LONG, pool=pool, max_length=16)
    states = np.concatenate([windowed_states(bert, text, 16)[0] for text in LONG], axis=1)
    lengths = [len(load(bert)[0].tokenize(word)) for word in column(store, "text")]
    expected = np.stack(
        [POOLS[pool](word, axis=1) for word in np.split(states, np.cumsum(lengths)[:-1], axis=1)], axis=1
    )
    assert column(store, "n_tokens") == lengths
    assert worst_error(all_layers(store), expected) < 1e-5
    assert store.stats[2].rows == len(lengths)
    np.testing.assert_allclose(store.stats[2].mean, expected[2].mean(axis=0), atol=1e-5)
    assert layertap.info(store).counts.windowed == sum(len(load(bert)[0].tokenize(text)) > 14 for text in LONG)


@pytest.mark.parametrize(
    ("pool", "special"), [*((pool, special) for pool in POOLS for special in ("drop", "keep", "none")), ("cls", "drop")]
)
def test_sentences(bert, pool, special):
    texts = TEXTS + LONG
    store = encode(bert, texts, unit="sentence", pool=pool, special=special)
    expected = []
    for text in texts:
        states, _, first, last = windowed_states(bert, text, 48, special != "none")
        states = np.concatenate([first, states, last], axis=1) if special == "keep" else states
        expected.append(first[:, 0] if pool == "cls" else POOLS[pool](states, axis=1))
    assert column(store, "text") == texts
    assert worst_error(all_layers(store), np.stack(expected, axis=1)) < 1e-5


@pytest.mark.parametrize("special", ["drop", "none"])
def test_blank_texts_keep_their_place(bert, special):
    store = encode(bert, ["", "yes", " "], unit="sentence", special=special)
    assert store.valid.tolist() == [False, True, False]
    assert encode(bert, [""], special=special).vectors(0).shape == (0, 32)


def test_truncation_keeps_every_word_row(bert):
    store = encode(bert, ["the otters eat fish", "yes"], long="truncate", max_length=4)
    assert column(store, "n_tokens") == [1, 1, 0, 0, 1]
    expected = word_vectors(bert, [["the", "otter"], ["yes"]])
    assert worst_error(all_layers(store)[:, store.valid], expected) < 1e-5
    assert not all_layers(store)[:, ~store.valid].any()
    counts = layertap.info(store).counts
    assert (counts.truncated, counts.windowed, counts.dropped) == (1, 0, 2)
    assert words_of(encode(bert, ["the otters eat"], unit="token", long="truncate", max_length=4)) == [["the", "otter"]]
