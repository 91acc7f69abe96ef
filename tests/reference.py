"""Tiny real models, and the slow, obvious way to get vectors from them with transformers."""

import functools
import random
import string

import numpy as np

from layertap_engine.config.flags import InputFlags

TEXTS = [
    "The mouse ran.",
    "Otters eat fish, and the cat's well-fed.",
    "yes",
    "Café prices rose 12% in the north",
    "the mouse clicked and the cat ran and the otters eat",
]

TREEBANK = """\
# newdoc id = river
# sent_id = one
# text = Otters don't eat.
1\tOtters\totter\tNOUN\tNNS\tNumber=Plur\t4\tnsubj\t_\t_
2-3\tdon't\t_\t_\t_\t_\t_\t_\t_\t_
2\tdo\tdo\tAUX\t_\t_\t4\taux\t_\t_
3\tn't\tnot\tPART\t_\t_\t4\tadvmod\t_\t_
4\teat\teat\tVERB\t_\t_\t0\troot\t_\tSpaceAfter=No
5\t.\t.\tPUNCT\t_\t_\t4\tpunct\t_\t_

# sent_id = two
1\tThe\tthe\tDET\t_\t_\t3\tdet\t_\t_
2\t\u00ad\t_\tX\t_\t_\t3\tdep\t_\t_
3\tmouse\tmouse\tNOUN\t_\t_\t4\tnsubj\t_\t_
4\tran\trun\tVERB\t_\t_\t0\troot\t_\t_
"""

WORDS = ["the", "mouse", "ran", "otter", "eat", "fish", "and", "cat", "well", "fed", "yes", "price", "rose", "in"]
_PIECES = string.ascii_lowercase + string.digits
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *_PIECES, *string.punctuation]
VOCABULARY += [f"##{piece}" for piece in _PIECES]


def save_tiny_bert(folder, seed=0, edit=None, head=False, **overrides):
    import torch
    import transformers

    settings = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "intermediate_size": 80,
        "max_position_embeddings": 48,
    }
    kind = transformers.BertForMaskedLM if head else transformers.BertModel
    model = kind(transformers.BertConfig(**settings | overrides))
    randomise(model, seed)
    if edit:
        with torch.no_grad():
            edit(model)
    model.save_pretrained(folder)
    transformers.BertTokenizer({token: number for number, token in enumerate(VOCABULARY)}).save_pretrained(folder)
    return folder


def randomise(model, seed=0):
    """The usual initial weights have no biases, and attend almost uniformly."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            scales = weight.ndim == 1 and name.endswith("weight")
            weight.copy_(0.2 * torch.randn(weight.shape, generator=generator) + scales)
    return model


def read_corpus(inputs, **flags):
    from layertap_engine.corpus.corpus import open_corpus

    with open_corpus(inputs, InputFlags(**flags)) as corpus:
        return list(corpus.records())


def random_lines(count, longest=12, seed=0):
    chance = random.Random(seed)
    words = [*WORDS, "otters", "xyz", ","]
    return [" ".join(chance.choices(words, k=chance.randint(1, longest))) for _ in range(count)]


@functools.cache
def load(model):
    import torch
    import transformers

    network = transformers.AutoModel.from_pretrained(model, dtype=torch.float32).eval()
    if network.config.model_type == "gemma2":  # its default attention leaves out the cap
        network.set_attn_implementation("eager")
    network = network.get_encoder() if network.config.is_encoder_decoder else network
    return transformers.AutoTokenizer.from_pretrained(model), network


def hidden_states(model, ids):
    """(layers, tokens, width), for one input alone."""
    import torch

    with torch.no_grad():
        return torch.cat(load(model)[1](torch.tensor([ids]), output_hidden_states=True).hidden_states).numpy()


def word_vectors(model, sentences, pool=np.mean):
    """(layers, words, width), for sentences given as lists of words."""
    vectors = []
    for words in sentences:
        encoding = load(model)[0](words, is_split_into_words=True)
        states = hidden_states(model, encoding.input_ids)
        for word in range(len(words)):
            tokens = [token for token, owner in enumerate(encoding.word_ids()) if owner == word]
            vectors.append(pool(states[:, tokens], axis=1) if tokens else np.zeros_like(states[:, 0]))
    return np.stack(vectors, axis=1)


def words_of(store):
    """The rows' texts, by record."""
    sentences = [[] for _ in range(len(store.records))]
    for record, text in zip(store.rows["record"].to_pylist(), store.rows["text"].to_pylist(), strict=True):
        sentences[record].append(text)
    return sentences


def all_layers(store):
    return np.stack([store.vectors(layer) for layer in store.layers])


def worst_error(found, expected):
    """The largest relative error of any layer."""
    assert found.shape == expected.shape
    return (np.linalg.norm(found - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))).max()


def worst_row_error(found, expected):
    """The largest relative error of any row of two stores, in any layer and at any site."""
    pairs = ((found.at(site), expected.at(site)) for site in found.sites)
    vectors = ((all_layers(ours), all_layers(true)) for ours, true in pairs)
    return max((np.linalg.norm(a - b, axis=2) / np.linalg.norm(b, axis=2)).max() for a, b in vectors)


def snapshot(folder):
    """Everything under a folder, to show that nothing was touched."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def random_treebank(count, seed=0):
    """CoNLL-U from a small grammar. `fish` and `rose` are nouns or verbs, so a word's tag needs its context."""
    chance, sentences = random.Random(seed), []

    def phrase(first, head, relation):
        adjectives = [(chance.choice(["well", "fed"]), "ADJ", "amod") for _ in range(chance.randint(0, 2))]
        before = [("the", "DET", "det"), *adjectives]
        noun = chance.choice(["mouse", "cat", "otters", "fish", "rose"]), "NOUN", head, relation
        return [*((form, tag, first + len(before), label) for form, tag, label in before), noun]

    for number in range(count):
        subject = phrase(1, None, "nsubj")
        verb = len(subject) + 1
        words = [*subject, (chance.choice(["ran", "eat", "fish", "rose"]), "VERB", 0, "root")]
        words += phrase(verb + 1, verb, "obj") if (transitive := chance.random() < 0.6) else []
        lines = [f"# sent_id = {seed}-{number}", f"# transitive = {transitive}"]
        for index, (form, tag, head, label) in enumerate([*words, (".", "PUNCT", verb, "punct")], 1):
            head, noise = verb if head is None else head, chance.choice("ab")
            lines.append(f"{index}\t{form}\t_\t{tag}\t{noise}\t_\t{head}\t{label}\t_\t_")
        sentences.append("\n".join(lines) + "\n\n")
    return "".join(sentences)


def assert_same_store(found, expected, *, exact=True):
    """In rows, records, vectors and statistics. Batches of other sizes may round otherwise, if not `exact`."""
    assert found.rows.equals(expected.rows)
    assert found.records.equals(expected.records)
    assert found.skipped.equals(expected.skipped)
    for layer in expected.layers:
        np.testing.assert_allclose(found.vectors(layer), expected.vectors(layer), rtol=0, atol=0 if exact else 4e-3)
        for name, value in vars(expected.stats[layer]).items():
            np.testing.assert_allclose(
                getattr(found.stats[layer], name), value, rtol=1e-5, atol=1e-6 if exact else 1e-4
            )
