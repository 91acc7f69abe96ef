"""Recording steps, and running them with the help of idle cores."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from layertap_kernels import team
from layertap_kernels.arrays import to_float32
from layertap_kernels.program import Program, Rows
from layertap_kernels.rows import copy_rows, embed, measure_lengths, scale_and_add
from layertap_kernels.team import Run, Team, Workspace, team_of
from layertap_kernels.tiles import usable_tiles
from steps import run_step

pytestmark = pytest.mark.skipif(not usable_tiles(), reason="needs AVX2")

TABLE = np.random.default_rng(0).standard_normal((50, 64), np.float32)


class Reversals:
    """Looks up some rows, and reverses them an even number of times. Each step depends on all of the last."""

    def __init__(self, times=200):
        self.program, rows = Program(), Rows()
        self.ids, self.backwards, self.out = rows.given(np.int64), rows.given(np.int64), rows.given(np.float32, 64)
        embed(self.program, TABLE, self.ids, x := rows.buffer(64), added=False)
        for _ in range(times - 1):
            copy_rows(self.program, x, x := rows.buffer(64), sources=self.backwards)
        copy_rows(self.program, x, self.out, sources=self.backwards)
        self.row_bytes = rows.row_bytes

    def __call__(self, run, ids):
        run.bind(self.ids, ids)
        run.bind(self.backwards, np.arange(len(ids))[::-1])
        out = run.output(self.out)
        run.execute(self.program)
        return out


def test_one_recording_serves_any_number_of_rows_with_two_buffers():
    reversals, workspace = Reversals(), Workspace()
    assert reversals.row_bytes == 2 * 64 * 4
    for count in (3, 0, 1000, 1):
        ids = np.arange(count) % 50
        np.testing.assert_array_equal(reversals(Run(workspace), ids), TABLE[ids])


def test_a_buffer_is_not_reused_while_a_slice_of_it_lives():
    rows = Rows()
    part = rows.buffer(64).columns(16, 32)
    assert rows.buffer(16).address.factor == 256
    del part
    assert rows.buffer(16).address.factor == 0


def test_wrong_arrays_and_indices_are_refused():
    reversals, run = Reversals(2), Run()
    with pytest.raises(ValueError, match="_embed was given an index that is out of range"):
        reversals(run, np.array([1, 50]))
    with pytest.raises(ValueError, match="differ in shape"):
        run.bind(reversals.backwards, np.arange(3))


@pytest.mark.parametrize(("cores", "owners"), [(2, 1), (5, 1), (5, 3), (2, 4)])
def test_helpers_come_and_go_without_changing_a_result(cores, owners, monkeypatch):
    reversals, crew, helped, work = Reversals(), Team(cores), [], team._Job.work
    monkeypatch.setattr(team._Job, "work", lambda *own: helped.append(threading.current_thread().name) or work(*own))

    def check(seed):
        ids = np.random.default_rng(seed).integers(50, size=1 + seed * 37 % 900)
        with crew.owning(Workspace(), cores) as run:
            np.testing.assert_array_equal(reversals(run, ids), TABLE[ids])

    with ThreadPoolExecutor(owners) as pool:
        list(pool.map(check, range(40)))
    check(40)
    crew._helpers.shutdown()
    assert any(name.startswith("layertap-helper") for name in helped)
    assert crew._idle[0] == cores


def test_no_helper_is_sent_while_every_core_has_a_run_or_to_a_small_run():
    reversals, crew, ids = Reversals(2), Team(2), np.arange(9)
    with crew.owning(Workspace(), 1) as run:
        reversals(run, ids)
        with crew.owning(Workspace(), 2) as second:
            reversals(second, ids)
    assert not crew._helpers._threads


def run_in_a_team():
    with team_of(2).owning(Workspace(), 2) as run:
        sys.exit(not np.array_equal(Reversals(2)(run, np.arange(9)), TABLE[:9]))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_gets_a_team_of_its_own():
    with team_of(2)._lock:  # as if another thread had held it at that moment
        child = multiprocessing.get_context("fork").Process(target=run_in_a_team, daemon=True)
        child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("kind", ["float32", "float16", "bfloat16", "narrow"])
def test_embeddings_of_any_type_are_added_up(kind):
    special = {"bfloat16": (TABLE.view(np.uint32) >> 16).astype(np.uint16), "narrow": TABLE[:, :23]}
    table = special[kind] if kind in special else TABLE.astype(kind)
    out, ids = np.full((3, 128), np.nan, np.float32), np.array([4, 0, 49])
    run_step(embed, table, ids, out, added=False)
    run_step(embed, table[:2], ids, out, added=True, clip=True, cores=3)
    expected = to_float32(table)[ids] + to_float32(table)[[1, 0, 1]]
    np.testing.assert_array_equal(out, np.pad(expected, [(0, 0), (0, 128 - table.shape[1])]))


def test_scaling_adding_and_lengths_equal_numpy():
    out, lengths = np.empty_like(TABLE), np.empty(50, np.float32)
    run_step(scale_and_add, TABLE, TABLE[0], TABLE, out, cores=2)
    run_step(measure_lengths, out, lengths, cores=2)
    np.testing.assert_array_equal(out, TABLE * TABLE[0] + TABLE)
    np.testing.assert_allclose(lengths, np.linalg.norm(out, axis=1), rtol=1e-6)


def test_helpers_stop_when_the_owner_is_interrupted(monkeypatch):
    reversals, crew, calls, work = Reversals(), Team(2), [], team._work
    has_joined, is_interrupted = threading.Event(), threading.Event()

    def interrupting(*arguments):
        if threading.current_thread() is threading.main_thread():
            has_joined.wait(10)
            raise KeyboardInterrupt
        has_joined.set()
        is_interrupted.wait(10)
        calls.append(work(*arguments))
        return calls[-1]

    monkeypatch.setattr(team, "_work", interrupting)
    with pytest.raises(KeyboardInterrupt), crew.owning(Workspace(), team._LONG_RUN + 1) as run:
        reversals(run, np.arange(9))
    is_interrupted.set()
    crew._helpers.shutdown()
    assert (calls, crew._idle[0]) == ([1], 2)
