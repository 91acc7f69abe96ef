"""Threads are started only where work can overlap, and then there is enough work for every core."""

import threading

import numpy as np
import pytest

import layertap
from layertap_engine.corpus import block
from layertap_engine.pipeline.chunk import Chunk
from layertap_engine.pipeline.compute import BACKLOG


@pytest.fixture
def started_threads(monkeypatch):
    """The names of the threads that are started from now on."""
    names, start = [], threading.Thread.start

    def note_and_start(thread):
        names.append(thread.name)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", note_and_start)
    return names


def test_one_batch_runs_on_the_calling_thread_and_gives_the_same_vectors(bert, started_threads):
    encoder = layertap.Encoder(bert, threads=2)
    started_threads.clear()
    alone = encoder.encode("the mouse ran").vectors(-1)
    assert not {name.partition("_")[0] for name in started_threads} & {"layertap-model", "layertap-tokenize"}
    among_many = encoder.encode(["the mouse ran", *(f"a mouse ran {number}" for number in range(4000))]).vectors(-1)
    assert {name.partition("_")[0] for name in started_threads} >= {"layertap-model", "layertap-tokenize"}
    np.testing.assert_allclose(alone, among_many[:3], atol=1e-3)


def test_the_callers_autocast_does_not_reach_the_model(bert):
    torch = pytest.importorskip("torch")
    encoder = layertap.Encoder(bert, backend="transformers", dtype="float32")
    expected = encoder.encode("the mouse ran").vectors(-1)
    with torch.autocast("cpu"):
        np.testing.assert_array_equal(encoder.encode("the mouse ran").vectors(-1), expected)


def test_one_part_has_the_whole_backlog(bert, tmp_path, monkeypatch):
    events, start, finish = [], Chunk.start, Chunk.finish
    monkeypatch.setattr(block, "BLOCK_CHARACTERS", 1)  # each record is then a chunk of one batch
    monkeypatch.setattr(Chunk, "start", lambda *arguments: events.append("start") or start(*arguments))
    monkeypatch.setattr(Chunk, "finish", lambda chunk: events.append("finish") or finish(chunk))
    layertap.extract([{"text": "the mouse ran"}] * 60, tmp_path / "store", model=bert, threads=16)
    assert events.index("finish") == 1 + BACKLOG * 16
