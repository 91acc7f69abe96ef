"""ESM-2 and ALBERT with their published weights and tokenizers, against transformers."""

import math

import numpy as np
import pytest
import torch
import transformers

import layertap
from reference import TEXTS, all_layers, hidden_states, load, worst_error

ESM, ALBERT = "facebook/esm2_t6_8M_UR50D", "albert/albert-base-v2"
PROTEINS = ["MKTVRQERLKSIVRILERSKEPVSGAQLAEELSVSRQVIVQDIAYLRSLGYNIVATPRGYVLAGG", "MK TV", "AC-D.EXUBZO", "MKjjV"]
BACKENDS = [("onnx", "exact", 2e-5), ("torch", "exact", 2e-5), ("auto", "fast", 2e-3)]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("backend", "precision", "limit"), BACKENDS)
@pytest.mark.parametrize(
    ("name", "texts"),
    [(ESM, [*PROTEINS, "MK<mask>V<mask>"]), (ALBERT, [*TEXTS, "``Ça  va?'' ½ \uff21\uff22", "a [MASK] ran"])],
)
def test_vectors_equal_transformers(pretrained, name, texts, backend, precision, limit):
    model = pretrained(name)
    inputs = load(model)[0](texts).input_ids
    store = layertap.Encoder(model, unit="token", special="keep", backend=backend, precision=precision).encode(texts)
    assert store.rows["token_id"].to_pylist() == [token for ids in inputs for token in ids]
    assert worst_error(all_layers(store), np.concatenate([hidden_states(model, ids) for ids in inputs], axis=1)) < limit


@pytest.mark.parametrize(("backend", "precision", "limit"), [*BACKENDS, ("transformers", "exact", 2e-5)])
def test_masked_vectors_and_scores_follow_token_dropout(pretrained, backend, precision, limit):
    model, texts = pretrained(ESM), ["MKTVRQERLK", "GAQ"]
    with_head, vectors, bits = transformers.AutoModelForMaskedLM.from_pretrained(model).eval(), [], []
    for ids in load(model)[0](texts).input_ids:
        for place in range(1, len(ids) - 1):
            masked = torch.tensor([[*ids[:place], 32, *ids[place + 1 :]]])
            with torch.no_grad():
                output = with_head(masked, attention_mask=torch.ones_like(masked), output_hidden_states=True)
            vectors.append(torch.cat(output.hidden_states)[1:, place])
            bits.append(-output.logits[0, place].log_softmax(0)[ids[place]] / math.log(2))
    options = {"unit": "token", "layers": "1-6", "backend": backend, "precision": precision}
    store = layertap.Encoder(model, mask=True, score="pll", **options).encode(texts)
    assert worst_error(all_layers(store), np.stack(vectors, axis=1)) < limit
    np.testing.assert_allclose(store.rows["surprisal"], bits, atol=10 * limit)


def test_a_live_esm_module_takes_its_own_tokenizer(pretrained):
    tokenizer, module = load(pretrained(ESM))
    live = layertap.Encoder(module, tokenizer=tokenizer, unit="token", precision="exact").encode(PROTEINS)
    own = layertap.Encoder(pretrained(ESM), unit="token", precision="exact").encode(PROTEINS)
    assert worst_error(all_layers(live), all_layers(own)) < 2e-5


@pytest.mark.parametrize("score", [None, "pll"])
def test_a_fasta_file_gives_a_row_for_each_residue(pretrained, write, tmp_path, score):
    model, corpus = pretrained(ESM), write("a.fasta", ">first one\nMKTV\nrqer*\n>second\nGAQ\n")
    store = layertap.extract(corpus, tmp_path / "store", model=model, score=score, precision="exact")
    expected = [hidden_states(model, ids)[:, 1:-1] for ids in load(model)[0](["MKTVRQER", "GAQ"]).input_ids]
    assert "".join(store.rows["text"].to_pylist()) == "MKTVRQERGAQ"
    assert worst_error(all_layers(store), np.concatenate(expected, axis=1)) < 2e-5


def pseudo_surprisals(module, tokenizer, text):
    ids = torch.tensor(tokenizer(text).input_ids)
    places = torch.arange(1, len(ids) - 1)
    masked = ids.repeat(len(places), 1)
    masked[places - 1, places] = tokenizer.mask_token_id
    with torch.no_grad():
        return -module(masked).logits.log_softmax(2)[places - 1, places, ids[places]].numpy() / math.log(2)


def test_alberts_scores_equal_transformers_although_its_checkpoint_has_two_biases(pretrained):
    model, text = pretrained(ALBERT), TEXTS[1]
    expected = pseudo_surprisals(transformers.AutoModelForMaskedLM.from_pretrained(model), load(model)[0], text)
    store = layertap.Encoder(model, backend="onnx", unit="token", score="pll", layers=0).encode(text)
    np.testing.assert_allclose(store.rows["surprisal"], expected, atol=1e-3)
