"""Conversations are fed as `apply_chat_template` feeds them, and their vectors and scores are those of transformers."""

import functools
import pickle
import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import given, settings, strategies as st
from sklearn.base import clone
from sklearn.compose import make_column_transformer

import layertap
from chat_models import CHATS, EVERY_TOKEN, STYLES, assert_fed_as_in_transformers, chat, column, template_ids
from reference import TREEBANK, all_layers, hidden_states, load, random_lines, save_tiny_bert, worst_error

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def encoder(chat_model):
    return functools.cache(
        lambda style, **options: layertap.Encoder(chat_model(style), **{"precision": "exact"} | options)
    )


def message_tokens(model, messages):
    """The places of each message's tokens, found from transformers' offsets. No message may be in the template too."""
    text = load(model)[0].apply_chat_template(messages, tokenize=False)
    offsets = load(model)[0](text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    spans = ((text.index(core), text.index(core) + len(core)) for core in (one["content"].strip() for one in messages))
    return [[at for at, (one, other) in enumerate(offsets) if one < end and start < other] for start, end in spans]


@pytest.mark.parametrize("generation_prompt", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_ids_and_vectors_are_those_of_transformers(chat_model, encoder, style, generation_prompt):
    store = encoder(style, **EVERY_TOKEN, generation_prompt=generation_prompt).encode(CHATS)
    assert_fed_as_in_transformers(chat_model(style), store, CHATS, add_generation_prompt=generation_prompt)


def test_smollm(pretrained, tmp_path):
    model = pretrained(SMOL)
    store = layertap.Encoder(model, **EVERY_TOKEN, generation_prompt=True).encode(CHATS)
    assert_fed_as_in_transformers(model, store, CHATS, add_generation_prompt=True)
    replies = store.select(role="assistant", record=0)
    assert load(model)[0].decode(column(replies, "token_id")) == "In holts."
    file = Path(__file__).parents[1] / "cases/defaults/messages.jsonl"
    turns = layertap.extract(file, tmp_path / "a", model=model, unit="turn", precision="exact", quiet=True)
    assert worst_error(all_layers(turns)[:, 1:], all_layers(replies).mean(axis=1, keepdims=True)) < 1e-5


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=40)
@given(
    st.lists(
        st.lists(st.sampled_from([*"a. \n水\u0301", "user", "yes", "<|"]), max_size=6).map("".join),
        min_size=1,
        max_size=5,
    )
)
def test_any_messages_give_the_same_ids_and_words(chat_model, encoder, style, contents):
    messages = chat(*contents)
    tokens = encoder(style, **EVERY_TOKEN).encode([messages])
    assert column(tokens, "token_id") == template_ids(chat_model(style), messages)
    words = encoder(style).encode([messages])
    alone = encoder(style).encode(contents)
    assert (column(words, "text"), column(words, "turn")) == (column(alone, "text"), column(alone, "record"))
    assert all(column(words, "n_tokens"))
    with_special = encoder(style, special="keep").encode([messages])
    assert column(with_special, "position") == sorted(column(with_special, "position"))


@pytest.mark.parametrize("style", STYLES)
def test_turns_and_sentences_pool_only_what_was_said(chat_model, encoder, style):
    chats = [chat(" Where do otters sleep?\n", "In holts.", "Why?", system="Be brief."), chat("the mouse")]
    states = [hidden_states(chat_model(style), template_ids(chat_model(style), one)) for one in chats]
    places = [message_tokens(chat_model(style), one) for one in chats]

    def check(expected, **options):
        store = encoder(style, **options).encode(chats)
        assert worst_error(all_layers(store), np.stack(expected, axis=1)) < 1e-5
        return store

    by_turn = [own[:, tokens] for own, turns in zip(states, places, strict=True) for tokens in turns]
    turns = check([one.mean(axis=1) for one in by_turn], unit="turn")
    assert column(turns, "text") == [message["content"] for one in chats for message in one]
    assert column(turns, "role") == ["system", "user", "assistant", "user", "user"]
    assert column(turns, "turn") == column(turns, "index") == [0, 1, 2, 3, 0]
    check([one[:, -1] for one in by_turn], unit="turn", pool="last", special="keep")
    said = [own[:, np.concatenate(turns)] for own, turns in zip(states, places, strict=True)]
    check([one.mean(axis=1) for one in said], unit="sentence")
    check([one.max(axis=1) for one in said], unit="sentence", pool="max")
    check([np.hstack([one[:, 0], one[:, -1]]) for one in said], unit="sentence", pool="endpoints")
    check([one[:, -1] for one in states], unit="sentence", pool="last", special="keep")
    tokens = check([token for one in said for token in one.transpose(1, 0, 2)], unit="token")
    assert column(tokens, "turn") == [turn for one in places for turn, own in enumerate(one) for _ in own]


@pytest.mark.parametrize("style", STYLES)
def test_scores_are_those_of_the_messages_and_add_up(chat_model, encoder, style):
    messages = chat("Where do  otters\n\nsleep? ", "In holts.", system="Be brief.")
    ids = torch.tensor(template_ids(chat_model(style), messages))
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(chat_model(style))(ids[None]).logits[0]
    bits = np.append(0, torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none") / np.log(2))
    expected = [bits[tokens].sum() for tokens in message_tokens(chat_model(style), messages)]
    for unit in ("turn", "word", "token"):
        rows = encoder(style, unit=unit, score="surprisal").encode([messages]).rows
        np.testing.assert_allclose(np.bincount(rows["turn"], rows["surprisal"]), expected, rtol=1e-4)
    whole = encoder(style, unit="sentence", score="surprisal").encode([messages])
    np.testing.assert_allclose(column(whole, "surprisal"), sum(expected), rtol=1e-4)


@pytest.mark.parametrize("style", STYLES)
def test_a_typed_control_token_stays_text(chat_model, encoder, style):
    control = STYLES[style][2][-1]
    typed, plain = chat(f"a {control} b", "yes"), chat("a b", "yes")
    tokenizer = load(chat_model(style))[0]
    store = encoder(style, **EVERY_TOKEN).encode([typed])
    rows = store.rows.to_pylist()
    template = encoder(style, **EVERY_TOKEN).encode([plain]).rows.to_pylist()
    assert [row["text"] for row in rows if not row["role"]] == [row["text"] for row in template if not row["role"]]
    said = [row["token_id"] for row in rows if row["turn"] == 0]
    assert tokenizer.convert_tokens_to_ids(control) not in said
    assert control in "".join(tokenizer.convert_ids_to_tokens(said))
    fed = encoder(style, **EVERY_TOKEN, control_tokens="feed").encode([typed])
    assert column(fed, "token_id") == template_ids(chat_model(style), typed)


def test_reasoning_is_followed_where_the_template_keeps_it(chat_model, encoder):
    thought = "<think>\nOtters swim.\n</think>\n\nIn holts."
    chats = [
        chat("Where?", thought),
        [*chat("Where?"), {"role": "assistant", "content": "No", "reasoning_content": "a"}],
    ]
    assert_fed_as_in_transformers(chat_model("qwen"), encoder("qwen", **EVERY_TOKEN).encode(chats), chats)
    with pytest.raises(
        layertap.InputError, match="Item 0 has a message that the model's chat template rewrites: turn 1"
    ):
        encoder("qwen").encode([chat("Where?", thought, "Why?")])


@pytest.mark.parametrize("style", ["llama", "qwen"])
def test_long_conversations(chat_model, encoder, style):
    messages = chat(*random_lines(6, longest=12))
    ids = template_ids(chat_model(style), messages)
    cut = encoder(style, **EVERY_TOKEN, max_length=40, long="truncate").encode([messages])
    assert_fed_as_in_transformers(chat_model(style), cut, [messages], truncation=True, max_length=40)
    assert column(encoder(style, unit="turn", max_length=40, long="truncate").encode([messages]), "n_tokens")[-1] == 0
    windowed = encoder(style, **EVERY_TOKEN, max_length=40).encode([messages])
    assert column(windowed, "token_id") == ids
    assert worst_error(all_layers(windowed)[:, :40], all_layers(cut)) < 1e-5
    last_window = hidden_states(chat_model(style), [ids[0], *ids[-39:]])
    assert worst_error(all_layers(windowed)[:, -1:], last_window[:, -1:]) < 1e-5
    turns = encoder(style, unit="turn", max_length=40).encode([messages])
    means = np.stack([all_layers(windowed.select(turn=turn)).mean(axis=1) for turn in range(6)], axis=1)
    assert worst_error(all_layers(turns), means) < 1e-5
    with pytest.raises(layertap.InputError, match=f"has {len(ids)} tokens"):
        encoder(style, max_length=40, long="error").encode([messages])


def test_chat_makes_a_text_a_users_message(encoder, chat_model, write, tmp_path):
    lines = ["the mouse ran", " Élks hid. "]
    options = {"model": chat_model("llama"), "precision": "exact", "chat": True}
    store = layertap.extract(write("a.txt", "\n".join(lines)), tmp_path / "a", **options)
    expected = encoder("llama").encode([chat(line) for line in lines])
    assert store.rows.equals(expected.rows)
    assert worst_error(all_layers(store), all_layers(expected)) < 1e-5
    treebank = layertap.extract(write("a.conllu", TREEBANK), tmp_path / "b", **options | EVERY_TOKEN)
    assert_fed_as_in_transformers(chat_model("llama"), treebank, list(map(chat, treebank.records["text"].to_pylist())))
    assert {"upos", "role"} <= {*treebank.rows.column_names}
    spans = encoder("llama", chat=True, unit="span", spans="at").encode([{"text": lines[0], "at": "4:9"}])
    assert worst_error(all_layers(spans), all_layers(expected)[:, 1:2]) < 1e-5
    rendered = load(chat_model("llama"))[0].apply_chat_template(chat("a"), tokenize=False)
    with pytest.raises(layertap.InputError, match="a second time"):
        encoder("llama", chat=True).encode(rendered)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for one in messages if one.role != 'system' %}{{ one.content }}{% endfor %}", "drops: turn 0"),
        ("{% for one in messages %}{{ one.content | upper }}{% endfor %}", "rewrites: turn 0"),
        ("{% for one in messages %}{{ one.content | replace('mouse', 'cat') }}{% endfor %}", "rewrites: turn 1"),
        ("{% for one in messages %}{{ one.content }}{% endfor %}{{ messages[1].content }}", "repeats: turn 1"),
        ("{% for one in messages | reverse %}{{ one.content }}{% endfor %}", "moves: turn 0"),
        ("{{ raise_exception('No system role.') }}", "roles system, user, and .* fails: No system role. Change"),
        ("{{ messages.__class__.__mro__ }}", "fails"),
    ],
)
def test_a_template_that_does_not_feed_the_messages_is_refused(with_template, template, message):
    with pytest.raises(layertap.InputError, match=message):
        layertap.Encoder(with_template(template), control_tokens="text").encode([chat("the mouse", system="yes")])


def test_the_vectorizer_takes_conversations(chat_model):
    model, texts = chat_model("llama"), ["the mouse ran", "yes"]

    def assert_last_tokens(found, chats):
        ids = [template_ids(model, one, add_generation_prompt=True) for one in chats]
        np.testing.assert_allclose(found, [hidden_states(model, one)[-1, -1] for one in ids], atol=1e-4)

    vectorizer = layertap.Vectorizer(model, generation_prompt=True, pool="last", special="keep", precision="exact")
    assert_last_tokens(vectorizer.transform(CHATS), CHATS)
    assert len(vectorizer.get_feature_names_out()) == 32
    single_messages = list(map(chat, texts))
    assert_last_tokens(vectorizer.transform(np.array(single_messages)), single_messages)
    table = pd.DataFrame({"dialogue": CHATS})
    assert_last_tokens(vectorizer.transform(table.to_numpy()), CHATS)
    assert_last_tokens(make_column_transformer((vectorizer, "dialogue")).fit_transform(table), CHATS)
    for_texts = pickle.loads(pickle.dumps(clone(vectorizer).set_params(chat=True)))
    assert_last_tokens(for_texts.transform(texts), single_messages)


def test_a_live_module_follows_its_tokenizers_template(chat_model):
    tokenizer, module = load(chat_model("gemma"))
    store = layertap.Encoder(module, tokenizer=tokenizer, **EVERY_TOKEN).encode(CHATS)
    assert_fed_as_in_transformers(chat_model("gemma"), store, CHATS)


def test_a_template_that_writes_the_date_gets_a_warning(with_template, caplog):
    model = with_template("{{ strftime_now('%Y %f') }}\n" + STYLES["qwen"][1])
    store = layertap.Encoder(model, **EVERY_TOKEN).encode(CHATS)
    assert "".join(column(store, "text")).startswith(str(date.today().year))
    assert "today's date" in caplog.text


def test_a_control_token_without_an_embedding_is_refused(with_template):
    model = with_template("<|far|>" + STYLES["qwen"][1])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([*(f"<|unused {number}|>" for number in range(200)), "<|far|>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    with pytest.raises(layertap.InputError, match=r"writes <\|far\|>, and the model has no embedding"):
        layertap.Encoder(model).encode(CHATS)


def test_a_null_field_of_a_message_is_not_given_to_the_template(with_template):
    model = with_template("{% for one in messages %}{{ 'name' in one }}: {{ one.content }}</s>{% endfor %}")
    store = layertap.Encoder(model, **EVERY_TOKEN).encode([[one | {"name": None} for one in CHATS[0]]])
    assert column(store, "token_id") == template_ids(model, CHATS[0])


@pytest.fixture(scope="module", params=["bert", "roberta"])
def masked_model(request, tiny, tmp_path_factory):
    """A masked model that has a chat template."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "bert":
        save_tiny_bert(folder, head=True, max_position_embeddings=120)
    else:
        shutil.copytree(tiny("roberta", max_position_embeddings=120), folder, dirs_exist_ok=True)
    turns = "{% for one in messages %}{{ one.role[0] }}:\n{{ one.content }}{{ sep_token }}{% endfor %}"
    roles = {"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>"} if request.param == "roberta" else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template="{{ cls_token }}" + turns, **roles)
    tokenizer.save_pretrained(folder)
    return folder


def with_masks(model, ids, places):
    return [load(model)[0].mask_token_id if place in places else one for place, one in enumerate(ids)]


@pytest.mark.parametrize("score", ["pll", "pll-l2r"])
def test_a_masked_models_scores_are_those_of_transformers(masked_model, score):
    chats = [chat("Where do otters sleep?", "In holts.", system="Be brief."), chat("the mouse")]
    tokenizer, module = load(masked_model)[0], transformers.AutoModelForMaskedLM.from_pretrained(masked_model)
    by_turn = []
    for messages in chats:
        encoding = tokenizer(tokenizer.apply_chat_template(messages, tokenize=False), add_special_tokens=False)
        ids, words = encoding.input_ids, encoding.word_ids()
        for places in message_tokens(masked_model, messages):
            by_turn.append([])
            for at in places:
                rest_of_word = [place for place in places if place >= at and words[place] == words[at]]
                masked = with_masks(masked_model, ids, rest_of_word if score == "pll-l2r" else [at])
                with torch.no_grad():
                    logits = module(torch.tensor([masked])).logits[0, at]
                by_turn[-1].append(-logits.log_softmax(0)[ids[at]].item() / np.log(2))

    def scores(unit):
        return layertap.Encoder(masked_model, unit=unit, score=score, precision="exact").encode(chats).rows

    sums, words = list(map(sum, by_turn)), scores("word")
    np.testing.assert_allclose(scores("token")["surprisal"], np.concatenate(by_turn), rtol=1e-4)
    np.testing.assert_allclose(scores("turn")["surprisal"], sums, rtol=1e-4)
    np.testing.assert_allclose(scores("sentence")["surprisal"], [sum(sums[:3]), sums[3]], rtol=1e-4)
    turns = 3 * np.asarray(words["record"]) + np.asarray(words["turn"])
    np.testing.assert_allclose(np.bincount(turns, words["surprisal"]), sums, rtol=1e-4)


@pytest.mark.parametrize("max_length", [100, 16])
def test_a_masked_word_is_seen_in_its_conversation_or_its_window(masked_model, max_length):
    messages = chat("Where do otters sleep?", "In holts")
    ids = template_ids(masked_model, messages)
    words = layertap.Encoder(masked_model, mask=True, max_length=max_length, precision="exact").encode([messages])
    first, *_, last = words.rows.to_pylist()
    windows = ids[:max_length], [ids[0], *ids[1:][1 - max_length :]]
    for number, row, window in zip((0, -1), (first, last), windows, strict=True):
        places = range(row["position"], row["position"] + row["n_tokens"])
        spelt = "".join(load(masked_model)[0].convert_ids_to_tokens([window[place] for place in places]))
        assert spelt.replace("##", "").lstrip("Ġ").lower() == row["text"].lower()
        expected = hidden_states(masked_model, with_masks(masked_model, window, places))[:, places].mean(axis=1)
        assert worst_error(all_layers(words)[:, [number]], expected[:, None]) < 1e-5


def test_a_typed_mask_token_is_fed_as_in_a_plain_text(masked_model):
    tokenizer = load(masked_model)[0]
    chats = [chat(f"the {tokenizer.mask_token} ran", "yes")]
    assert_fed_as_in_transformers(masked_model, layertap.Encoder(masked_model, **EVERY_TOKEN).encode(chats), chats)
    as_text = layertap.Encoder(masked_model, **EVERY_TOKEN, control_tokens="text").encode(chats)
    assert tokenizer.mask_token_id not in column(as_text, "token_id")
    with_separator = layertap.Encoder(masked_model, unit="token").encode([chat(f"a {tokenizer.sep_token} b")])
    assert tokenizer.sep_token_id not in column(with_separator, "token_id")
