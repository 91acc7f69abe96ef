"""What the model is given around and between a record's words: start tokens, spaces, prompts and control tokens."""

import shutil

import numpy as np
import pytest
import transformers

import layertap
from reference import TEXTS, TREEBANK, all_layers, hidden_states, load, random_lines, words_of, worst_error
from tiny import CHAT_TEMPLATE, fed_ids, ids_of

TOKENS = {"unit": "token", "special": "keep", "precision": "exact"}
FRENCH = """\
1-2\tDu\t_\t_\t_\t_\t_\t_\t_\t_
1\tDe\tde\tADP\t_\t_\t3\tcase\t_\t_
2\tle\tle\tDET\t_\t_\t3\tdet\t_\t_
3\tpain\tpain\tNOUN\t_\t_\t0\troot\t_\tSpaceAfter=No
4\t!\t!\tPUNCT\t_\t_\t3\tpunct\t_\t_
"""


def fed(model, texts, pair_column=None, **options):
    store = layertap.Encoder(model, **TOKENS | options).encode(texts, pair_column=pair_column)
    return store.rows["token_id"].to_pylist()


@pytest.fixture
def chat(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "chat")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return folder


@pytest.mark.parametrize(
    ("options", "lead"),
    [({}, [2]), ({"start_token": "<s>"}, [0]), ({"start_token": "template"}, []), ({"special": "none"}, [])],
)
def test_the_start_token_is_fed_and_has_no_row(tiny, options, lead):
    store = layertap.Encoder(tiny("gpt2"), unit="token", precision="exact", **options).encode(TEXTS[0])
    expected = hidden_states(tiny("gpt2"), lead + ids_of(tiny("gpt2"), TEXTS[0]))[:, len(lead) :]
    assert worst_error(all_layers(store), expected) < 1e-5


def test_the_summary_names_the_start_token(tiny, bert, cli, write, tmp_path):
    for name, model, token in (("a", tiny("gpt2"), "</s>"), ("b", tiny("llama"), "<s>"), ("c", bert, None)):
        said = cli("extract", write("a.txt", "yes"), "-o", tmp_path / name, "--model", model).out
        assert layertap.info(tmp_path / name).start_token == token
        assert [line.split()[-1] for line in said.splitlines() if "start token" in line] == [token] * bool(token)


def test_a_live_module_is_known_to_be_causal(tiny, bert):
    tokenizer, module = load(tiny("gpt2"))
    assert fed(module, "the cat", tokenizer=tokenizer) == fed_ids(tiny("gpt2"), "the cat")
    with pytest.raises(layertap.InputError, match="is for causal models"):
        layertap.Encoder(load(bert)[1], tokenizer=load(bert)[0], start_token="[SEP]")


def test_a_start_token_without_an_embedding_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"})
    tokenizer.save_pretrained(folder)
    with pytest.raises(layertap.InputError, match=r"no embedding for <\|endoftext\|>.*--special none"):
        layertap.Encoder(folder, score="surprisal")
    with pytest.raises(layertap.InputError, match="embeds no such token"):
        layertap.Encoder(folder, start_token="<|endoftext|>")
    assert fed(folder, "the cat", special="none") == ids_of(folder, "the cat")


def test_each_token_of_a_long_record_has_the_most_left_context_of_its_windows(tiny):
    folder, text = tiny("gpt2"), " ".join(random_lines(6))
    ids, expected = ids_of(folder, text), []
    for at in range(len(ids)):  # windows of 10 tokens after the start token, 5 apart
        first = min(max(0, -(-(at - 9) // 5)) * 5, len(ids) - 10)
        expected.append(hidden_states(folder, [2, *ids[first : at + 1]])[:, -1])
    store = layertap.Encoder(folder, unit="token", max_length=11, precision="exact").encode(text)
    assert worst_error(all_layers(store), np.stack(expected, axis=1)) < 1e-5


@pytest.mark.parametrize(
    ("first", "second", "whole"),
    [
        ("the cat", "ran", "the cat ran"),
        ("the cat ", "ran", "the cat ran"),
        ("the cat", " ran", "the cat ran"),
        ("the cat", ", yes", "the cat, yes"),
        ("the cat", "'s fish", "the cat's fish"),
        ("a well-", "fed cat", "a well-fed cat"),
        ("5 €", "and more", "5 € and more"),
        ('" no "', '" yes "', '" no " " yes "'),
        ("the pre-", "and post", "the pre- and post"),
        ("rose $", "5", "rose $5"),
        ("水獭", "游泳", "水獭游泳"),
        ("", "ran", "ran"),
    ],
)
def test_a_causal_model_reads_a_pair_as_one_text(tiny, first, second, whole):
    rows = [{"text": first, "next": second}]
    assert fed(tiny("gpt2"), rows, "next") == fed_ids(tiny("gpt2"), whole)
    words = layertap.Encoder(tiny("gpt2")).encode(rows, pair_column="next").rows.to_pylist()
    assert all((first, second)[one["segment"]][one["start"] : one["end"]] == one["text"] for one in words)
    assert all(one["n_tokens"] for one in words)


@pytest.mark.parametrize("format_", ["a.conllu", "a.conllup"])
def test_a_causal_model_reads_a_treebank_as_it_was_written(tiny, bert, write, tmp_path, format_):
    header = "# global.columns = ID FORM LEMMA UPOS XPOS FEATS HEAD DEPREL DEPS MISC\n" * format_.endswith("p")
    file = write(format_, f"{header}{TREEBANK}\n{FRENCH}")
    causal, masked = (layertap.extract(file, tmp_path / one.name, model=one) for one in (tiny("gpt2"), bert))
    assert causal.records["text"].to_pylist()[::2] == ["Otters don't eat.", "Du pain!"]
    assert masked.records["text"].to_pylist()[::2] == ["Otters do n't eat .", "De le pain !"]
    assert words_of(causal) == words_of(masked)
    np.testing.assert_array_equal(causal.vectors(2)[-4], causal.vectors(2)[-3])
    assert len(layertap.compare(causal, masked, layers=2).layers) == 1
    asked = layertap.extract(file, tmp_path / "asked", model=bert, spacing="written")
    assert asked.records["text"] == causal.records["text"]


@pytest.mark.parametrize("family", ["gpt2", "roberta"])
def test_a_prompt_is_fed_and_has_no_rows(tiny, family):
    store = layertap.Encoder(tiny(family), prompt="the cat:", precision="exact").encode("fish ran")
    whole = layertap.Encoder(tiny(family), precision="exact").encode("the cat: fish ran")
    assert (store.records["text"].to_pylist(), store.rows["start"].to_pylist()) == (["fish ran"], [0, 5])
    assert worst_error(all_layers(store), all_layers(whole)[:, -2:]) < 1e-6


def test_every_window_has_the_prompt(tiny):
    folder, text = tiny("gpt2"), " ".join(random_lines(6))
    store = layertap.Encoder(folder, prompt="the cat ", unit="token", max_length=13, precision="exact").encode(text)
    prompt, ids = fed_ids(folder, "the cat"), ids_of(folder, f" {text}")
    assert (
        worst_error(all_layers(store)[:, -1:], hidden_states(folder, prompt + ids[len(prompt) - 13 :])[:, -1:]) < 1e-5
    )


def test_only_a_chat_has_its_control_tokens_fed(chat):
    templated = transformers.AutoTokenizer.from_pretrained(chat).apply_chat_template(
        [{"role": "user", "content": "the cat"}], tokenize=False
    )
    assert fed(chat, templated) == ids_of(chat, templated)
    assert words_of(layertap.Encoder(chat).encode(templated)) == [["<s>", "user", "the", "cat", "</s>"]]
    for text, options in (("a </s> ends it", {}), (templated, {"control_tokens": "text"})):
        assert not {0, 2} & {*fed(chat, text, **options)[1:]}
    assert fed(chat, ["yes", templated, "yes"]) == [*fed(chat, "yes"), *fed(chat, templated), *fed(chat, "yes")]


def test_a_reply_that_is_a_pairs_second_text_has_its_control_tokens(chat):
    rows = [{"text": "<s>user\nyes</s>\n<s>assistant\n", "reply": "the cat</s>"}]
    assert fed(chat, rows, "reply") == ids_of(chat, "".join(rows[0].values()))
    assert layertap.Encoder(chat).encode(rows, pair_column="reply").rows["text"][-1].as_py() == "</s>"


def test_a_typed_mask_is_fed_and_a_typed_separator_is_not(bert):
    assert [fed(bert, "a [MASK] [SEP]").count(one) for one in (4, 3)] == [1, 1]
    assert [fed(bert, "a [MASK] [SEP]", control_tokens="feed").count(one) for one in (4, 3)] == [1, 2]
    assert 4 not in fed(bert, "a [MASK]", control_tokens="text")
