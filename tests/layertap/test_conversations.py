"""Conversations are fed as `apply_chat_template` feeds them, and their rows are those of the messages."""

import functools
import json
import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from hypothesis import given, settings, strategies as st

import layertap
from chat_models import STYLES, save_chat_model
from reference import TREEBANK, all_layers, hidden_states, load, random_lines, worst_error

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EVERY_TOKEN = {"unit": "token", "special": "keep", "precision": "exact"}


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": one} for number, one in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system is not None else turns


CHATS = [
    chat("Where do otters sleep?", "In holts."),
    chat("user", "assistant", "user", system="The mouse  ran.\n\nIt hid."),
    chat("\n the cat \n", " yes.\n", "", "Élks 水 ran"),
    chat(" \n", "well-fed", system=""),
    chat("the mouse"),
]


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    return functools.cache(lambda style: save_chat_model(tmp_path_factory.mktemp(style), tiny, style))


@pytest.fixture(scope="module")
def encoder(models):
    return functools.cache(lambda style, **options: layertap.Encoder(models(style), **{"precision": "exact"} | options))


@pytest.fixture
def with_template(models, tmp_path):
    def copy(template):
        folder = shutil.copytree(models("qwen"), tmp_path / "model", dirs_exist_ok=True)
        (folder / "chat_template.jinja").write_text(template)
        return folder

    return copy


@pytest.fixture
def extract(models, write, tmp_path):
    def run(records, name="a", **options):
        file = write(f"{name}.jsonl", "".join(json.dumps(one) + "\n" for one in records))
        defaults = {"model": models("qwen"), "precision": "exact", "quiet": True, "output": tmp_path / name}
        return layertap.extract(file, **defaults | options)

    return run


def template_ids(model, messages, **settings):
    return load(model)[0].apply_chat_template(messages, return_dict=True, **settings)["input_ids"]


def message_tokens(model, messages):
    """The places of each message's tokens, found from transformers' offsets. No message may be in the template too."""
    text = load(model)[0].apply_chat_template(messages, tokenize=False)
    offsets = load(model)[0](text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    spans = ((text.index(core), text.index(core) + len(core)) for core in (one["content"].strip() for one in messages))
    return [[at for at, (one, other) in enumerate(offsets) if one < end and start < other] for start, end in spans]


def column(store, name):
    return store.rows[name].to_pylist()


def assert_fed_as_in_transformers(model, store, chats, **settings):
    ids = [template_ids(model, one, **settings) for one in chats]
    assert column(store, "token_id") == [token for one in ids for token in one]
    assert worst_error(all_layers(store), np.hstack([hidden_states(model, one) for one in ids])) < 1e-5


@pytest.mark.parametrize("generation_prompt", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_ids_and_vectors_are_those_of_transformers(models, encoder, style, generation_prompt):
    store = encoder(style, **EVERY_TOKEN, generation_prompt=generation_prompt).encode(CHATS)
    assert_fed_as_in_transformers(models(style), store, CHATS, add_generation_prompt=generation_prompt)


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
def test_any_messages_give_the_same_ids_and_words(models, encoder, style, contents):
    messages = chat(*contents)
    tokens = encoder(style, **EVERY_TOKEN).encode([messages])
    assert column(tokens, "token_id") == template_ids(models(style), messages)
    words = encoder(style).encode([messages])
    alone = encoder(style).encode(contents)
    assert (column(words, "text"), column(words, "turn")) == (column(alone, "text"), column(alone, "record"))
    assert all(column(words, "n_tokens"))
    with_special = encoder(style, special="keep").encode([messages])
    assert column(with_special, "position") == sorted(column(with_special, "position"))


@pytest.mark.parametrize("style", STYLES)
def test_turns_and_sentences_pool_only_what_was_said(models, encoder, style):
    chats = [chat(" Where do otters sleep?\n", "In holts.", "Why?", system="Be brief."), chat("the mouse")]
    states = [hidden_states(models(style), template_ids(models(style), one)) for one in chats]
    places = [message_tokens(models(style), one) for one in chats]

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
def test_scores_are_those_of_the_messages_and_add_up(models, encoder, style):
    messages = chat("Where do  otters\n\nsleep? ", "In holts.", system="Be brief.")
    ids = torch.tensor(template_ids(models(style), messages))
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(models(style))(ids[None]).logits[0]
    bits = np.append(0, torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none") / np.log(2))
    expected = [bits[tokens].sum() for tokens in message_tokens(models(style), messages)]
    for unit in ("turn", "word", "token"):
        rows = encoder(style, unit=unit, score="surprisal").encode([messages]).rows
        np.testing.assert_allclose(np.bincount(rows["turn"], rows["surprisal"]), expected, rtol=1e-4)
    whole = encoder(style, unit="sentence", score="surprisal").encode([messages])
    np.testing.assert_allclose(column(whole, "surprisal"), sum(expected), rtol=1e-4)


@pytest.mark.parametrize("style", STYLES)
def test_a_typed_control_token_stays_text(models, encoder, style):
    control = STYLES[style][2][-1]
    typed, plain = chat(f"a {control} b", "yes"), chat("a b", "yes")
    tokenizer = load(models(style))[0]
    store = encoder(style, **EVERY_TOKEN).encode([typed])
    rows = store.rows.to_pylist()
    template = encoder(style, **EVERY_TOKEN).encode([plain]).rows.to_pylist()
    assert [row["text"] for row in rows if not row["role"]] == [row["text"] for row in template if not row["role"]]
    said = [row["token_id"] for row in rows if row["turn"] == 0]
    assert tokenizer.convert_tokens_to_ids(control) not in said
    assert control in "".join(tokenizer.convert_ids_to_tokens(said))
    fed = encoder(style, **EVERY_TOKEN, control_tokens="feed").encode([typed])
    assert column(fed, "token_id") == template_ids(models(style), typed)


def test_reasoning_is_followed_where_the_template_keeps_it(models, encoder):
    thought = "<think>\nOtters swim.\n</think>\n\nIn holts."
    chats = [
        chat("Where?", thought),
        [*chat("Where?"), {"role": "assistant", "content": "No", "reasoning_content": "a"}],
    ]
    assert_fed_as_in_transformers(models("qwen"), encoder("qwen", **EVERY_TOKEN).encode(chats), chats)
    with pytest.raises(
        layertap.InputError, match="Item 0 has a message that the model's chat template rewrites: turn 1"
    ):
        encoder("qwen").encode([chat("Where?", thought, "Why?")])


@pytest.mark.parametrize("style", ["llama", "qwen"])
def test_long_conversations(models, encoder, style):
    messages = chat(*random_lines(6, longest=12))
    ids = template_ids(models(style), messages)
    cut = encoder(style, **EVERY_TOKEN, max_length=40, long="truncate").encode([messages])
    assert_fed_as_in_transformers(models(style), cut, [messages], truncation=True, max_length=40)
    assert column(encoder(style, unit="turn", max_length=40, long="truncate").encode([messages]), "n_tokens")[-1] == 0
    windowed = encoder(style, **EVERY_TOKEN, max_length=40).encode([messages])
    assert column(windowed, "token_id") == ids
    assert worst_error(all_layers(windowed)[:, :40], all_layers(cut)) < 1e-5
    last_window = hidden_states(models(style), [ids[0], *ids[-39:]])
    assert worst_error(all_layers(windowed)[:, -1:], last_window[:, -1:]) < 1e-5
    turns = encoder(style, unit="turn", max_length=40).encode([messages])
    means = np.stack([all_layers(windowed.select(turn=turn)).mean(axis=1) for turn in range(6)], axis=1)
    assert worst_error(all_layers(turns), means) < 1e-5
    with pytest.raises(layertap.InputError, match=f"has {len(ids)} tokens"):
        encoder(style, max_length=40, long="error").encode([messages])


@pytest.mark.parametrize("unit", ["word", "token", "turn"])
@pytest.mark.parametrize("special", ["drop", "keep"])
def test_where_keeps_what_select_does(extract, unit, special):
    records = [{"messages": one} for one in CHATS]
    whole = extract(records, unit=unit, special=special)
    for number, (where, conditions) in enumerate(
        [("role=assistant", {"role": "assistant"}), (["turn=0", "role=system"], {"turn": 0, "role": "system"})]
    ):
        kept, expected = (
            extract(records, f"b{number}", unit=unit, special=special, where=where),
            whole.select(**conditions),
        )
        assert kept.rows.equals(expected.rows)
        assert worst_error(all_layers(kept), all_layers(expected)) < 1e-5


def test_filters_on_words_and_messages_combine(extract):
    records = [{"messages": chat("the mouse ran", "a mouse hid", "the cat", "no")}, {"messages": chat("mouse")}]
    assert column(extract(records, words="mouse", where="role=assistant"), "index") == [4]
    assert column(extract(records, "b", words="mouse", unit="turn"), "turn") == [0, 1, 0]
    assert column(extract(records, "c", words="the", unit="turn", where="turn=2"), "text") == ["the cat"]
    assert column(extract(records, "d", where="role=assistant", unit="sentence"), "record") == [0]


def test_every_spelling_and_format_gives_the_same_store(encoder, extract, models, write, tmp_path):
    records = [{"messages": one, "label": str(number)} for number, one in enumerate(CHATS)]
    expected = extract(records, unit="turn")
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    sharegpt = [[{"from": names[one["role"]], "value": one["content"]} for one in messages] for messages in CHATS]
    parts = [
        [one | {"content": [{"type": "text", "text": one["content"][:2]}, one["content"][2:]]} for one in messages]
        for messages in CHATS
    ]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    pd.DataFrame(records).to_csv(tmp_path / "a.csv", index=False)
    inputs = [
        write("a.json", json.dumps([{"id": "x", "conversations": one} for one in sharegpt], indent=1)),
        write("bare.jsonl", "\n".join(map(json.dumps, CHATS))),
        write("bare.json", json.dumps(CHATS)),
        tmp_path / "a.parquet",
        tmp_path / "a.csv",
        pd.read_parquet(tmp_path / "a.parquet"),
        [{"chosen": one} for one in parts],
    ]
    for number, one in enumerate(inputs):
        named = {"text_column": "messages"} if number == 4 else {}
        store = layertap.extract(
            one, tmp_path / str(number), model=models("qwen"), unit="turn", precision="exact", **named
        )
        assert store.rows.equals(expected.rows)
        np.testing.assert_array_equal(all_layers(store), all_layers(expected))


def test_other_fields_stay_columns_and_can_be_probed(extract):
    records = [
        {
            "messages": [*chat(line), {"role": "assistant", "content": answer, "turn": "x", "rating": 5}],
            "turn": 7,
            "label": answer,
        }
        for line, answer in zip(random_lines(120, longest=4), ["yes", "no"] * 60, strict=True)
    ]
    store = extract(records, unit="turn", where="rating=5")
    assert store.rows.select(["role", "turn", "input_turn", "rating"]).to_pylist()[0] == {
        "role": "assistant",
        "turn": 1,
        "input_turn": "x",
        "rating": 5,
    }
    assert store.records.column_names == ["record", "text", "source", "line", "input_turn", "label"]
    for one in (store, extract(records, "b", unit="sentence", pool="last")):
        assert layertap.probe(one, target="label", layers=0).layers[0].accuracy == 1


def test_chat_makes_a_text_a_users_message(encoder, models, write, tmp_path):
    lines = ["the mouse ran", " Élks hid. "]
    options = {"model": models("llama"), "precision": "exact", "chat": True}
    store = layertap.extract(write("a.txt", "\n".join(lines)), tmp_path / "a", **options)
    expected = encoder("llama").encode([chat(line) for line in lines])
    assert store.rows.equals(expected.rows)
    assert worst_error(all_layers(store), all_layers(expected)) < 1e-5
    treebank = layertap.extract(write("a.conllu", TREEBANK), tmp_path / "b", **options | EVERY_TOKEN)
    assert_fed_as_in_transformers(models("llama"), treebank, list(map(chat, treebank.records["text"].to_pylist())))
    assert {"upos", "role"} <= {*treebank.rows.column_names}
    spans = encoder("llama", chat=True, unit="span", spans="at").encode([{"text": lines[0], "at": "4:9"}])
    assert worst_error(all_layers(spans), all_layers(expected)[:, 1:2]) < 1e-5
    rendered = load(models("llama"))[0].apply_chat_template(chat("a"), tokenize=False)
    with pytest.raises(layertap.InputError, match="a second time"):
        encoder("llama", chat=True).encode(rendered)


def test_two_models_rows_line_up(extract, models):
    records = [{"messages": one} for one in CHATS]
    hashes = {
        json.loads((one.path / "manifest.json").read_text())["rows_hash"]
        for one in (extract(records), extract(records, "b", model=models("gemma")))
    }
    assert len(hashes) == 1


@pytest.mark.parametrize("file_format", ["arrow", "parquet"])
def test_resuming_appending_and_auditing(extract, with_template, tmp_path, file_format):
    model = with_template(STYLES["qwen"][1])
    records = [{"messages": chat(*random_lines(3, seed=seed, longest=6))} for seed in range(12)]
    options = {"model": model, "precision": "fast", "special": "keep", "score": "surprisal", "format": file_format}
    whole = extract(records, "whole", part_rows=100, **options)
    extract(records, part_rows=100, shard="0/2", **options)
    resumed = extract(records, **options)
    assert resumed.rows.equals(whole.rows)
    np.testing.assert_array_equal(all_layers(resumed), all_layers(whole))
    grown = extract([{"messages": CHATS[1]}], "more", output=tmp_path / "a", append=True, **options)
    assert grown.select(record=12, role="system").rows["text"][0].as_py() == "The"
    info = layertap.info(tmp_path / "a", audit=True)
    assert not info.audit.faults
    assert (info.start_token, len(info.chat_template)) == (None, 64)
    with pytest.raises(layertap.InputError, match="not of one kind"):
        extract([{"text": "yes"}], "plain", output=tmp_path / "a", append=True, **options)
    with pytest.raises(layertap.InputError, match="--chat, or the chat template"):
        layertap.open([tmp_path / "a", extract([{"text": "yes"}], "plain", **options).path])
    with_template(STYLES["qwen"][1] + " ")
    with pytest.raises(layertap.InputError, match=r"chat template of .* has changed"):
        extract([{"messages": CHATS[0]}], "last", output=tmp_path / "a", append=True, **options)


def test_search_quotes_one_message_and_feeds_a_sentence_as_one(extract):
    records = [{"messages": chat("the mouse ran", "a mouse hid")}]
    hits = layertap.search(extract(records), sentence="the mouse ran", word="mouse", layers=-1, top=20).layers[0].hits
    assert (hits[0].context, hits[0].score) == ("the [mouse] ran", pytest.approx(1))
    assert "a [mouse] hid" in [hit.context for hit in hits]
    hits = layertap.search(extract(records, "b", unit="turn"), sentence="the mouse ran", layers=-1).layers[0].hits
    assert (hits[0].context, hits[0].score) == ("[the mouse ran]", pytest.approx(1))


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


BAD = [
    ({"messages": []}, "has no messages"),
    ({"messages": "hello"}, "in place of messages"),
    ({"text2": "a"}, 'has no field "messages"'),
    ({"messages": chat("a"), "tools": [{"name": "f"}]}, "does not follow tools"),
    ({"messages": [*chat("a"), {"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "in turn 1, a tool's call"),
    ({"messages": [{"from": "observation", "value": "a"}]}, "a tool's call or result"),
    ({"messages": [{"from": "Ann", "value": "a"}]}, "a message from 'Ann'"),
    ({"messages": [*chat("a"), {"content": "a"}]}, "has no role"),
    ({"messages": chat(None)}, 'nothing as its "content"'),
    ({"messages": chat([{"type": "image", "url": "a.png"}])}, "a part of the type 'image'"),
    ({"messages": chat("a") * 2}, "Roles must alternate"),
]


def test_a_bad_conversation_is_named_or_skipped(extract, models):
    good = {"messages": CHATS[0], "tools": None}
    with pytest.raises(layertap.InputError, match=r"a.jsonl, line 2 has no messages"):
        extract([good, BAD[0][0]])
    store = extract([good, *(record for record, _ in BAD), good], model=models("gemma"), on_error="skip")
    assert store.records["record"].to_pylist() == [0, len(BAD) + 1]
    for reason, (_, expected) in zip(store.skipped["reason"].to_pylist(), BAD, strict=True):
        assert expected in reason


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        (CHATS, {"special": "none"}, "cannot follow --special none"),
        (CHATS, {"prompt": "Say: "}, "cannot follow --prompt"),
        (CHATS, {"ablate": "order"}, "cannot follow --ablate order"),
        (CHATS, {"score": "surprisal", "boundary": "corrected"}, "cannot follow --boundary"),
        (CHATS, {"unit": "span", "spans": "at"}, "--spans cannot point into messages"),
        (["a"], {"unit": "turn"}, "--unit turn is for conversations"),
        (["a"], {"generation_prompt": True}, "--generation-prompt is for conversations"),
        ([{"text": "a", "b": "b"}], {"chat": True, "pair_column": "b"}, "no pairs"),
        (["a", CHATS[0]], {}, "line 2 and the records before it are not of one kind"),
        (CHATS[0], {}, "has one message in each record"),
        ([{"chosen": CHATS[0], "rejected": CHATS[1]}], {}, "chosen and rejected. Choose one"),
    ],
)
def test_what_does_not_go_with_conversations_is_refused(extract, records, options, message):
    with pytest.raises(layertap.InputError, match=message):
        extract(records, **options)


def test_a_model_without_a_template_and_other_commands_are_refused(extract, tiny, models):
    with pytest.raises(layertap.InputError, match=r"^A conversation is fed .* this model has none"):
        extract(CHATS, model=tiny("gpt2"), on_error="skip")
    with pytest.raises(layertap.InputError, match="only extract reads"):
        layertap.attention(CHATS, model=models("qwen"))


def test_a_live_module_follows_its_tokenizers_template(models):
    tokenizer, module = load(models("gemma"))
    store = layertap.Encoder(module, tokenizer=tokenizer, **EVERY_TOKEN).encode(CHATS)
    assert_fed_as_in_transformers(models("gemma"), store, CHATS)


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


def test_a_null_field_of_a_message_is_not_given_to_the_template(with_template, extract):
    model = with_template("{% for one in messages %}{{ 'name' in one }}: {{ one.content }}</s>{% endfor %}")
    store = extract([[one | {"name": None} for one in CHATS[0]]], model=model, **EVERY_TOKEN)
    assert column(store, "token_id") == template_ids(model, CHATS[0])


def test_a_text_that_begins_like_a_conversation_by_chance_stays_text(extract):
    texts = ["yes", json.dumps(CHATS[0]), "no"]
    assert column(extract([{"text": one} for one in texts], unit="sentence"), "text") == texts


def test_an_unusual_role_gets_one_warning(encoder, caplog):
    assert column(encoder("qwen").encode([[{"role": "User", "content": "yes"}]] * 2), "role") == ["User"] * 2
    assert caplog.text.count("The role 'User' is fed as it is") == 1


def test_fields_that_are_not_fed_get_a_warning(extract, caplog):
    assert column(extract([{"text": "yes", "messages": CHATS[0]}], quiet=False), "text") == ["yes"]
    extract([{"system": "Be brief.", "messages": CHATS[0]}], "b", quiet=False)
    assert "add --text-column messages" in caplog.text
    assert '"system" is kept as a column, and is not fed' in caplog.text
