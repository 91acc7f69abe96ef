"""Conversations are read from every format, filtered and stored, and those that cannot be fed are refused."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import layertap
from chat_models import CHATS, STYLES, chat, column
from reference import all_layers, random_lines, worst_error


@pytest.fixture
def extract(chat_model, write, tmp_path):
    def run(records, name="a", **options):
        file = write(f"{name}.jsonl", "".join(json.dumps(one) + "\n" for one in records))
        defaults = {"model": chat_model("qwen"), "precision": "exact", "quiet": True, "output": tmp_path / name}
        return layertap.extract(file, **defaults | options)

    return run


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


def test_every_spelling_and_format_gives_the_same_store(extract, chat_model, write, tmp_path):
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
            one, tmp_path / str(number), model=chat_model("qwen"), unit="turn", precision="exact", **named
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


def test_two_models_rows_line_up(extract, chat_model):
    records = [{"messages": one} for one in CHATS]
    hashes = {
        json.loads((one.path / "manifest.json").read_text())["rows_hash"]
        for one in (extract(records), extract(records, "b", model=chat_model("gemma")))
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


def test_a_bad_conversation_is_named_or_skipped(extract, chat_model):
    good = {"messages": CHATS[0], "tools": None}
    with pytest.raises(layertap.InputError, match=r"a.jsonl, line 2 has no messages"):
        extract([good, BAD[0][0]])
    store = extract([good, *(record for record, _ in BAD), good], model=chat_model("gemma"), on_error="skip")
    assert store.records["record"].to_pylist() == [0, len(BAD) + 1]
    for reason, (_, expected) in zip(store.skipped["reason"].to_pylist(), BAD, strict=True):
        assert expected in reason


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        (CHATS, {"special": "none"}, "cannot follow --special none"),
        (CHATS, {"start_token": "<s>"}, "cannot follow --start-token"),
        (["a"], {"start_token": "</s>", "chat": True}, "cannot follow --start-token"),  # the model's default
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


def test_a_model_without_a_template_and_other_commands_are_refused(extract, tiny, chat_model):
    with pytest.raises(layertap.InputError, match=r"^A conversation is fed .* this model has none"):
        extract(CHATS, model=tiny("gpt2"), on_error="skip")
    with pytest.raises(layertap.InputError, match="only extract reads"):
        layertap.attention(CHATS, model=chat_model("qwen"))


def test_a_text_that_begins_like_a_conversation_by_chance_stays_text(extract):
    texts = ["yes", json.dumps(CHATS[0]), "no"]
    assert column(extract([{"text": one} for one in texts], unit="sentence"), "text") == texts


def test_an_unusual_role_gets_one_warning(extract, caplog):
    assert column(extract([[{"role": "User", "content": "yes"}]] * 2), "role") == ["User"] * 2
    assert caplog.text.count("The role 'User' is fed as it is") == 1


def test_fields_that_are_not_fed_get_a_warning(extract, caplog):
    assert column(extract([{"text": "yes", "messages": CHATS[0]}], quiet=False), "text") == ["yes"]
    extract([{"system": "Be brief.", "messages": CHATS[0]}], "b", quiet=False)
    assert "add --text-column messages" in caplog.text
    assert '"system" is kept as a column, and is not fed' in caplog.text


@pytest.mark.parametrize(
    ("unit", "special", "is_warned"), [("sentence", "drop", True), ("turn", "keep", True), ("sentence", "keep", False)]
)
def test_a_generation_prompt_that_changes_no_row_gets_a_warning(extract, caplog, unit, special, is_warned):
    options = {"unit": unit, "special": special, "pool": "last"}
    plain, prompted = extract(CHATS, **options), extract(CHATS, "b", generation_prompt=True, **options)
    assert np.allclose(all_layers(plain), all_layers(prompted), atol=1e-4) == is_warned
    assert ("No row includes the tokens that --generation-prompt adds" in caplog.text) == is_warned
