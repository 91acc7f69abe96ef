import numpy as np
import pytest
import torch

import layertap
from layertap.features import stream
from layertap.features.sampler import Sampler, Share
from layertap.views import reader
from reference import TREEBANK


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(stream, "_WINDOW_BYTES", 4 * 32 * 256)
    monkeypatch.setattr(stream, "_MIN_RUNS_PER_PASS", 64)
    monkeypatch.setattr(reader, "_FEW_ROWS", 8)
    monkeypatch.setattr(reader, "MIN_READ_BYTES", 2 * 32 * 16)


def order(batches):
    return np.concatenate([batch.row_numbers for batch in batches]).tolist()


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000, 4097])
@pytest.mark.parametrize("run_length", [1, 7, 5000])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (3, 2)])
def test_the_shares_of_a_pass_hold_every_item_once(count, run_length, ranks, workers):
    sampler, items = Sampler(count, 5, 4, run_length), []
    for rank, worker in np.ndindex(ranks, workers):
        for window in sampler.windows(np.random.default_rng(0), Share(rank, ranks, worker, workers)):
            assert len(window.items) <= 5 * 4
            items += window.items[window.order].tolist()
    assert sorted(items) == list(range(count))


@pytest.mark.parametrize("format", ["arrow", "parquet"])
@pytest.mark.parametrize("cache", [None, "small", "large"])
def test_the_reader_returns_just_the_rows_asked_for(treebank, format, cache):
    store, rng = treebank(format=format), np.random.default_rng(0)
    vectors = store.vectors(2)
    shared = reader.VectorReader(store._view.contents, ["layer_2"], cache)
    samples = [np.sort(rng.choice(len(store), size, replace=False)) for size in (1, 5, 200, len(store), 5)]
    for rows in (*samples, np.arange(250, 400)):
        found = shared.read(rows)
        np.testing.assert_array_equal(np.concatenate([one.rows for one in found]), rows)
        np.testing.assert_array_equal(np.concatenate([one.arrays[0][one.indices] for one in found]), vectors[rows])


@pytest.mark.parametrize("format", ["arrow", "parquet"])
@pytest.mark.parametrize("where", [{}, {"upos": "NOUN"}, {"record": [3, 140]}, {"upos": "nothing"}], ids=str)
@pytest.mark.parametrize("size", [1, 50, 10_000])
def test_every_row_comes_once_with_its_own_vector(treebank, format, where, size):
    store = treebank(format=format).select(**where)
    batches, vectors = list(store.batches([1, 3], size, shuffle=True)), {one: store.vectors(one) for one in (1, 3)}
    assert sorted(row for batch in batches for row in batch.row_numbers) == list(range(len(store)))
    assert all(len(batch.row_numbers) == size for batch in batches[:-1])
    for batch in batches:
        for layer, values in vectors.items():
            np.testing.assert_array_equal(batch.vectors[layer], values[batch.row_numbers])


def test_the_order_follows_from_the_seed_and_mixes_the_store(treebank):
    store = treebank()
    first, again, other = (order(store.batches(1, 64, shuffle=True, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other
    assert abs(np.corrcoef(first, np.arange(len(first)))[0, 1]) < 0.3
    assert np.ptp(first[:64]) > len(store) / 2


@pytest.mark.parametrize("transform", ["zscore", "abtt:1"])
def test_transforms_leave_invalid_rows_at_zero(bert, write, tmp_path, transform):
    store = layertap.extract(write("a.conllu", TREEBANK), tmp_path / "s", model=bert)
    (batch,) = store.batches(2, shuffle=True, transform=transform)
    assert not store.valid.all()
    np.testing.assert_allclose(batch.vectors[2], store.vectors(2, transform=transform)[batch.row_numbers], atol=1e-5)


@pytest.mark.parametrize(("ranks", "size"), [(1, 64), (2, 7), (3, 64), (5, 1000)])
@pytest.mark.parametrize("shuffled", [True, False])
def test_ranks_share_the_rows_in_equally_many_batches(treebank, ranks, size, shuffled):
    store = treebank()
    datasets = [store.dataset(1, size, shuffle=shuffled, rank=rank, world_size=ranks) for rank in range(ranks)]
    shares = [[batch["row_numbers"].tolist() for batch in dataset] for dataset in datasets]
    assert {len(share) for share in shares} == {len(datasets[0])}
    assert max(len(batch) for share in shares for batch in share) <= size
    rows = [row for share in shares for batch in share for row in batch]
    assert (sorted(rows), rows == sorted(rows)) == (list(range(len(store))), not shuffled)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_loader_gives_every_row_once_in_each_epoch(treebank, start):
    store, orders = treebank(), []
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": start}
    loader = torch.utils.data.DataLoader(dataset := store.dataset(-1, 32), batch_size=None, **options)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        rows, vectors = map(torch.cat, zip(*((one["row_numbers"], one["layer_3"]) for one in loader), strict=True))
        assert sorted(rows.tolist()) == list(range(len(store)))
        np.testing.assert_array_equal(vectors, store.vectors(3)[rows])
        orders.append(rows.tolist())
    assert orders[0] != orders[1]


def test_a_rank_needs_its_world(treebank):
    for options in ({"rank": 1}, {"rank": 2, "world_size": 2}):
        with pytest.raises(layertap.InputError, match="counted from 0"):
            treebank().dataset(1, **options)
