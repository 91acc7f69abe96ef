"""What a researcher would write without layertap. `everything.py` times each of these beside layertap's own way.

Each function takes a `Sample` of the corpus. Those that study vectors start from the store's Arrow files, which they
map into memory, and they give one layer to each core. None checks for damage, and none syncs what it writes.
"""

import json

import faiss
import numpy as np
import pandas as pd
import plotly.express
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pyarrow.fs
import pyarrow.parquet
import torch
import xxhash
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import cosine, jensenshannon
from scipy.stats import false_discovery_control
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, silhouette_score
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForTokenClassification, AutoTokenizer

from contenders import INPUTS, Setup, TransformersSorted, export_float32
from layertap_engine.system.cpus import usable_threads
from probes import one_on_each_core

BATCH_ROWS, BATCH_TOKENS = 4096, 256
MIN_TEXTS, MAX_TEXTS, PERMUTATIONS = 5, 500, 999

# Reading a store


def read(store, columns=None):
    files = pyarrow.dataset.dataset(
        store / "rows", format="arrow", filesystem=pyarrow.fs.LocalFileSystem(use_mmap=True)
    )
    return files.to_table(columns)


def layer_names(table):
    return [name for name in table.column_names if name.startswith("layer_")]


def matrix(column, dtype=np.float32):
    """Return a column of vectors as one array."""
    pieces = [chunk.flatten().to_numpy() for chunk in column.chunks]
    return np.concatenate(pieces, dtype=dtype).reshape(len(column), -1)


def each_layer(table, measure):
    return one_on_each_core(lambda name: measure(matrix(table[name])), layer_names(table))


def rows(sample):
    table = read(sample.store)
    return table.drop_columns(layer_names(table))


def vectors(sample):
    return matrix(read(sample.store, ["layer_1"])["layer_1"])


def select(sample):
    return matrix(occurrences(sample, read(sample.store, ["text", "layer_1"]))["layer_1"])


def occurrences(sample, table):
    return table.filter(pc.equal(table["text"], sample.word))


def batches(sample):
    table = read(sample.store)
    for start in range(0, len(table), BATCH_ROWS):
        yield [matrix(table[name][start : start + BATCH_ROWS]) for name in layer_names(table)]


def shuffled_batches(sample):
    """The whole layer is held in memory."""
    layer = matrix(read(sample.store)["layer_1"], np.float16)
    order = np.random.default_rng(0).permutation(len(layer))
    for start in range(0, len(order), BATCH_ROWS):
        yield torch.from_numpy(layer[order[start : start + BATCH_ROWS]]).float()


def features(sample):
    table = read(sample.store, ["layer_1", sample.target])
    return zscore(matrix(table["layer_1"])), table[sample.target].to_numpy()


def to_pandas(sample):
    return rows(sample).to_pandas().assign(layer_1=list(matrix(read(sample.store)["layer_1"])))


def with_labels(sample):
    """It checks nothing about the table, and returns only the words and their labels."""
    counts = pd.read_csv(sample.counts, keep_default_na=False)
    return read(sample.store, ["text"]).to_pandas().merge(counts, "left", on="text")


def label(sample):
    with_labels(sample)[["count"]].to_parquet(sample.output("labels.parquet"))


def verify(sample):
    """The files are hashed, and compared with nothing."""
    files = [path for path in sample.store.rglob("*") if path.is_file()]
    digests = one_on_each_core(lambda path: xxhash.xxh3_128_digest(pa.memory_map(str(path)).read_buffer()), files)
    return json.loads((sample.store / "manifest.json").read_text()), digests


def to_parquet(sample):
    pyarrow.parquet.write_table(
        read(sample.store), sample.output("all.parquet"), compression=None, use_dictionary=False
    )


def to_npz(sample):
    """It holds every layer in memory, and writes three of the other columns."""
    table = read(sample.store)
    arrays = {name: matrix(table[name], np.float16) for name in layer_names(table)}
    np.savez(sample.output("all.npz"), **arrays, **{name: table[name] for name in ("record", "index", "text")})


# Studies of a store


def anisotropy(units):
    """Return each dimension's part of the mean cosine over all pairs."""
    count = len(units)
    return (units.sum(axis=0, dtype=np.float64) ** 2 - np.einsum("ij,ij->j", units, units)) / (count * (count - 1))


def normalize(X):
    return X / np.maximum(np.sqrt(np.vecdot(X, X)), 1e-12)[:, None]


def zscore(X):
    centred = X - X.mean(axis=0)
    centred /= np.maximum(np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(X)), 1e-12)
    return centred


def stats(sample):
    """It reads every vector, where layertap reads the sums that it gathered during extraction."""
    return each_layer(read(sample.store), lambda X: anisotropy(normalize(X)))


def zscored_stats(sample):
    return each_layer(read(sample.store), lambda X: anisotropy(normalize(zscore(X))))


def probe(sample, target=None):
    """It has the settings that `probes.py` found best. It tunes nothing on a dev split, and gives no intervals."""
    target = target or sample.target
    table = read(sample.store, ["record", target, "layer_1", "layer_2"])
    table = table.filter(pc.is_valid(table[target]))
    y, tenth = pd.factorize(table[target].to_pandas())[0], table["record"].to_numpy() % 10
    train = tenth > 1
    test = (tenth == 0) & np.isin(y, y[train])

    def loss(X):
        X = StandardScaler(copy=False).fit(X[train]).transform(X)
        model = LogisticRegression(C=0.01, tol=3e-4, max_iter=1000).fit(X[train], y[train])
        return log_loss(y[test], model.predict_proba(X[test]), labels=model.classes_)

    return each_layer(table, loss)


def position(sample):
    return probe(sample, "position")


def group_sums(keys):
    """Return a sparse matrix that sums the rows of each group, and the groups' sizes."""
    groups = pd.factorize(keys)[0]
    sums = sparse.csr_array((np.ones(len(groups), np.float32), (groups, np.arange(len(groups)))))
    return sums, np.bincount(groups)


def geometry(sample):
    """It takes every measure but r², raw and z-scored."""
    table = read(sample.store)
    by_word, counts = group_sums(table["text"].to_pandas().str.casefold())
    by_word, counts = by_word[counts >= 5], counts[counts >= 5]
    by_record, lengths = group_sums(table["record"].to_numpy())
    samples = [found[:64] for found in np.split(by_word.indices, by_word.indptr[1:-1])[:256]]

    def measure(X):
        units, centred = normalize(X), X - X.mean(axis=0)
        covariance = centred.T @ centred
        ratio = np.trace(covariance) ** 2 / np.vdot(covariance, covariance)
        within_words = (np.square(by_word @ units).sum(axis=1) - counts) / (counts * (counts - 1))
        within_records = np.vecdot(by_record @ units, normalize(by_record @ X)) / lengths
        spectra = [np.linalg.eigvalsh(X[found] @ X[found].T) for found in samples]
        explainable = np.mean([values[-1] / values.sum() for values in spectra])
        return anisotropy(units), ratio, within_words.mean(), within_records.mean(), explainable

    return each_layer(table, lambda X: (measure(X), measure(zscore(X))))


def compare(sample):
    """It gives CKA by layer and across layers, and the mean cosine, but not the words that changed most."""
    first, second = read(sample.store), read(sample.ablated)
    chosen = np.random.default_rng(0).permutation(len(first))[:10_000]

    def cka(x, y):
        return np.linalg.norm(x.T @ y) ** 2 / (np.linalg.norm(x.T @ x) * np.linalg.norm(y.T @ y))

    def by_layer(name):
        x, y = matrix(first[name]), matrix(second[name])
        cosine = np.vecdot(normalize(x), normalize(y)).mean()
        x -= x.mean(axis=0)
        y -= y.mean(axis=0)
        return cka(x, y), cosine, x[chosen], y[chosen]

    _, _, xs, ys = zip(*one_on_each_core(by_layer, layer_names(first)), strict=True)
    own = one_on_each_core(lambda x: np.linalg.norm(x.T @ x), xs + ys)
    across = one_on_each_core(lambda x: [np.linalg.norm(x.T @ y) ** 2 for y in ys], xs)
    return across / np.outer(own[: len(xs)], own[len(xs) :])


def clusters(X):
    """Cut the tree of average linkage where the silhouette is best."""
    distances = np.maximum(1 - (units := normalize(X)) @ units.T, 0)
    np.fill_diagonal(distances, 0)
    tree = linkage(distances[np.triu_indices(len(X), 1)], "average")
    splits = [fcluster(tree, count, "maxclust") for count in range(2, min(9, len(X)))]
    return max(splits, key=lambda labels: silhouette_score(distances, labels, metric="precomputed"))


def plane(X):
    return PCA(2, svd_solver="randomized").fit_transform(normalize(X))


def senses(sample):
    """It clusters and maps each layer, and quotes no sentences."""
    return each_layer(occurrences(sample, read(sample.store)), lambda X: (clusters(X), plane(X)))


def change(sample):
    """It gives a word to each core. It finds no copies, has no baseline, and never stops a test early."""
    table = read(sample.store)
    layer = matrix(table[layer_names(table)[-1]], np.float16)
    records = table["record"].to_numpy()

    def measure(found):
        own, texts = np.unique(records[found], return_inverse=True)
        rng = np.random.default_rng(0)
        early, late = (rng.permutation(np.flatnonzero(own % 2 == period))[:MAX_TEXTS] for period in (0, 1))
        m, n = len(early), len(late)
        if min(m, n) < MIN_TEXTS:
            return None
        averaging = sparse.csr_array((1 / np.bincount(texts)[texts], (texts, np.arange(len(found)))), dtype=np.float32)
        X = averaging[np.append(early, late)] @ normalize(layer[found].astype(np.float32))
        products = X @ X.T
        np.fill_diagonal(products, 0)
        is_early = np.tile(np.arange(m + n) < m, (PERMUTATIONS + 1, 1)).astype(np.float32)
        is_early[1:] = rng.permuted(is_early[1:], axis=1)
        with_early = is_early @ products
        within_early = np.vecdot(with_early, is_early)
        between = with_early.sum(axis=1) - within_early
        within_late = products.sum() - within_early - 2 * between
        scores = (within_early / (m * (m - 1)) + within_late / (n * (n - 1))) / 2 - between / (m * n)
        clustered = rng.permutation(m + n)[:MAX_TEXTS]
        labels = clusters(X[clustered])
        shares = [np.bincount(labels[(clustered < m) == side], minlength=9) for side in (True, False)]
        distances = 1 - between[0] / (m * n), cosine(X[:m].mean(axis=0), X[m:].mean(axis=0)), jensenshannon(*shares, 2)
        return scores[0], np.mean(scores >= scores[0]), *distances

    by_word = table.select(["text"]).to_pandas().groupby("text").indices.values()
    results = list(filter(None, one_on_each_core(measure, [rows for rows in by_word if len(rows) >= 2 * MIN_TEXTS])))
    return sorted(results, reverse=True), false_discovery_control([p for _, p, *_ in results])


def report(sample):
    """It maps the raw layers only, and quotes no sentences."""
    found = occurrences(sample, read(sample.store))
    colours = clusters(matrix(found[layer_names(found)[-1]])).astype(str)
    frames = [
        pd.DataFrame(points, columns=["x", "y"]).assign(layer=layer, cluster=colours)
        for layer, points in enumerate(each_layer(found, plane))
    ]
    dots = plotly.express.scatter(pd.concat(frames), "x", "y", "cluster", animation_frame="layer")
    lines = plotly.express.line([raw[0].sum() for raw, _ in geometry(sample)])
    sample.output("page.html").write_text(dots.to_html() + lines.to_html(include_plotlyjs=False))


def search(sample):
    """It finds the rows, and quotes no sentences."""

    def nearest(X):
        faiss.normalize_L2(X)
        return faiss.knn(X[:1], X, 11, faiss.METRIC_INNER_PRODUCT)

    return each_layer(read(sample.store), nearest)


# Running a model


def sorted_loop(model):
    return TransformersSorted(Setup(model, usable_threads(), BATCH_TOKENS, stock_onnx=""))


def extract(sample):
    sorted_loop(sample.model).run(sample.text, sample.output(""))


def attention(sample):
    """It takes six of the eight measures, and names no patterns."""
    loop = sorted_loop(sample.model)
    loop.model.set_attn_implementation("eager")

    def measure(batch):
        torch.set_num_threads(1)
        ids, mask = (torch.from_numpy(batch[name]) for name in INPUTS)
        gaps = torch.arange(ids.shape[1]) - torch.arange(ids.shape[1])[:, None]
        weights = torch.stack([gaps == 0, gaps == -1, gaps == 1, gaps == gaps[:, :1], gaps.abs()]).float()
        with torch.inference_mode():
            maps = torch.stack(loop.model(ids, mask, output_attentions=True).attentions) * mask[:, None, :, None]
            return torch.einsum("lhij,mij->lhm", maps.sum(dim=1), weights), torch.special.entr(maps).sum((1, 3, 4))

    ids = loop.tokenizer(sample.lines).input_ids
    groups = loop.group([len(one) for one in ids])
    padded = [loop.tokenizer.pad({"input_ids": [ids[n] for n in group]}, return_tensors="np") for group in groups]
    return one_on_each_core(measure, padded)


def finetune(sample):
    """It trains a tagger for one epoch, on batches of like length, and keeps no state to resume from."""
    torch.set_num_threads(usable_threads())
    frame = read(sample.store, ["record", "text", sample.target]).to_pandas()
    frame["label"], names = pd.factorize(frame[sample.target])
    sentences = [(list(one.text), list(one.label)) for _, one in frame.groupby("record")]
    tokenizer = AutoTokenizer.from_pretrained(sample.model)
    model = AutoModelForTokenClassification.from_pretrained(sample.model, num_labels=len(names)).train()
    optimiser = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)

    def batches_of(some):
        some = sorted(some, key=lambda one: len(tokenizer.tokenize(" ".join(one[0]))))
        for start in range(0, len(some), 32):
            words, tags = zip(*some[start : start + 32], strict=True)
            batch = tokenizer(list(words), is_split_into_words=True, padding=True, return_tensors="pt")
            labels = [[-100 if word is None else own[word] for word in batch.word_ids(n)] for n, own in enumerate(tags)]
            yield {**batch, "labels": torch.tensor(labels)}

    held_out = len(sentences) // 5
    for batch in batches_of(sentences[held_out:]):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
    model.eval().save_pretrained(sample.output("tuned"))
    with torch.inference_mode():
        return [model(**batch).logits.argmax(dim=2) == batch["labels"] for batch in batches_of(sentences[:held_out])]


def export_onnx(sample):
    export_float32(sample.model, sample.output("model.onnx"))
