"""Run a recorded program in one call of a kernel, and let idle cores help.

The thread that starts a run owns it. While the team has fewer owners than cores, helper threads join the runs. Each
step is then cut into parts, which the cores claim one at a time, and the next step begins when all parts are done. No
sum crosses from one part to another, so the bits do not depend on who helped. A helper may join or leave between any
two parts, and the owner never waits for one to arrive.
"""

import functools
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from .arrays import Ints, aligned
from .jit import kernel
from .program import PARTS_PER_CORE, SCRATCH, ZERO, Placeholder, Program, Variable
from .simd import call, pointer

_PARTS, _CLAIMED, _DONE, _FAILED = range(4)
_COUNTERS = 8
"""Each step has a cache line for its counters."""
_SPINS, _SLEEP = 8192, 50e-6
"""A core that waits for the others spins for a few hundred microseconds, and then sleeps for this many seconds."""
_NEVER_LEAVE = np.zeros(1, np.int64)
"""An owner looks at this in place of the team's count of idle cores."""
_LONG_RUN = 1000
"""A run with work for more cores than this returns to Python after each step, so that Ctrl-C can stop it."""


class Workspace:
    """Blocks of memory that one thread reuses from run to run. A new array would cost a page fault for each page."""

    def __init__(self) -> None:
        self._blocks: dict[Variable, tuple[NDArray[np.uint8], int]] = {}

    def address(self, key: Variable, size: int) -> int:
        """Return the address of the block for `key`. If that had less than `size` bytes, its contents are lost."""
        if key not in self._blocks or len(self._blocks[key][0]) < size:
            block = aligned((1 << size.bit_length(),), np.uint8)
            self._blocks[key] = block, block.ctypes.data
        return self._blocks[key][1]


class Run:
    """The arrays that some programs are run on. Up to `most_cores` of a team's cores may work on them."""

    def __init__(self, workspace: Workspace | None = None, team: "Team | None" = None, most_cores: int = 1) -> None:
        self.workspace, self.most_cores = workspace or Workspace(), most_cores
        self.values: dict[Variable, int] = {ZERO: 0}
        self.team = team or team_of(1)
        self._arrays: list[NDArray[Any]] = []

    def bind(self, placeholder: Placeholder, array: NDArray[Any]) -> None:
        """Give a placeholder of `Rows.given` its array. The first for a `Rows` fixes its number, and its buffers."""
        rows, array = placeholder.shape[0], np.ascontiguousarray(array, placeholder.dtype)
        if rows not in self.values:
            self.values[rows] = len(array)
            if rows.row_bytes:  # a block's key is its place in the run: unique here, and the same in the next run
                self.values[rows.memory] = self.workspace.address(len(self._arrays), rows.row_bytes * len(array))
        if array.shape != (self.values[rows], *placeholder.shape[1:]):
            raise ValueError("the array and its placeholder differ in shape")
        self._point_at(placeholder, array)

    def output(self, placeholder: Placeholder) -> NDArray[Any]:
        """Bind a placeholder to a new array, and return that. Its number of rows must have been fixed."""
        array = np.empty((self.values[placeholder.shape[0]], *placeholder.shape[1:]), placeholder.dtype)
        self._point_at(placeholder, array)
        return array

    def _point_at(self, placeholder: Placeholder, array: NDArray[Any]) -> None:
        self.values[placeholder.address.variable] = array.ctypes.data if len(array) else 0
        self._arrays.append(array)

    def execute(self, program: Program) -> None:
        job = _Job(program, self)
        with self.team.offering(job):
            job.work(self.workspace, _NEVER_LEAVE)
        if (failed := job.progress[:, _FAILED]).any():
            name = program.kernels[failed.argmax()].__name__
            raise ValueError(f"{name} was given an index that is out of range, or an empty span")


class _Job:
    """One execution of a program."""

    def __init__(self, program: Program, run: Run) -> None:
        self.program, self.run = program, run
        self._steps, self._words, self._variables = program.tables
        self.progress = np.zeros((len(self._steps), _COUNTERS), np.int64)
        self.cores = np.ones(1, np.int64)
        """How many cores are working on it."""
        self.is_over = False
        """Whether it has ended, or its owner has been interrupted."""

    def work(self, workspace: Workspace, idle: Ints) -> None:
        """Work until the job is over, or until `idle` falls below zero."""
        values = self.run.values | {SCRATCH: workspace.address(SCRATCH, self.program.scratch_bytes)}
        variables = np.array([values[variable] for variable in self._variables])
        arguments, step = np.empty(len(self._words), np.int64), 0
        while step < len(self._steps) and not self.is_over and idle[0] >= 0:
            steps = self._steps[: step + 1] if self.run.most_cores > _LONG_RUN else self._steps
            step = _work(steps, self._words, variables, self.progress, self.cores, idle, arguments, step)
            if step < len(steps) and idle[0] >= 0:
                time.sleep(_SLEEP)
        if step == len(self._steps):
            self.is_over = True


class Team:
    """Keeps count of the cores that have no run of their own, and sends them to help.

    Ctrl-C may strike an owner at any point. So the counts are always made afresh, from sets that forget what is gone.
    """

    def __init__(self, cores: int) -> None:
        self.cores = cores
        self._idle = np.array([cores], np.int64)
        """The cores that are neither owners nor helpers. Helpers leave while it is below zero."""
        self._runs: weakref.WeakSet[Run] = weakref.WeakSet()
        self._jobs: weakref.WeakSet[_Job] = weakref.WeakSet()
        self._helping: dict[object, _Job] = {}
        """The job of each helper that has been sent, by a key that the helper knows."""
        self._lock = threading.Lock()
        self._helpers = ThreadPoolExecutor(max(1, cores - 1), "layertap-helper")
        self._own = threading.local()

    @contextmanager
    def owning(self, workspace: Workspace, most_cores: int) -> Iterator[Run]:
        """Count this thread as busy for as long as the block lasts, and give it a run that others may help with."""
        run = Run(workspace, self, most_cores)
        try:
            self._change(self._runs.add, run)
            yield run
        finally:
            self._change(self._runs.discard, run)

    @contextmanager
    def offering(self, job: _Job) -> Iterator[None]:
        """Let idle cores join a job for as long as the block lasts, also those that become idle meanwhile."""
        try:
            self._change(self._jobs.add, job)
            yield
        finally:
            job.is_over = True

    def _change(self, change: Callable[[Any], object], member: object) -> None:
        """Make a change to one of the sets, and then send each idle core to the job that has the fewest."""
        with self._lock:
            change(member)
            while True:
                self._idle[0] = self.cores - len(self._runs) - len(self._helping)
                helpers = Counter(self._helping.values())
                jobs = [job for job in self._jobs if not job.is_over]
                for job in jobs:
                    job.cores[0] = 1 + helpers[job]
                wanting = [job for job in jobs if 1 + helpers[job] < job.run.most_cores]
                if self._idle[0] <= 0 or not wanting:
                    return
                key, job = object(), min(wanting, key=helpers.__getitem__)
                try:
                    self._helpers.submit(self._help, key, job)
                except RuntimeError:  # no thread can start while Python exits, and the owner needs none
                    return
                self._helping[key] = job

    def _help(self, key: object, job: _Job) -> None:
        try:
            job.work(vars(self._own).setdefault("workspace", Workspace()), self._idle)
        finally:
            self._change(lambda own: self._helping.pop(own, None), key)


team_of = functools.cache(Team)
"""Return this process's team of so many cores. All its models share the team, or each would claim every core."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=team_of.cache_clear)  # a forked child has none of the helpers' threads


@kernel
def _work(
    steps: Ints, words: Ints, variables: Ints, progress: Ints, cores: Ints, idle: Ints, arguments: Ints, first: int
) -> int:
    """Work on the steps from `first` on. Returns the step at which this core stopped, to sleep or to leave."""
    for step in range(first, len(steps)):
        code, start, stop = steps[step, 0], steps[step, 1], steps[step, 2]
        for i in range(start, stop):
            arguments[i - start] = words[i, 0] + variables[words[i, 1]] + words[i, 2] * variables[words[i, 3]]
        helpers = _read(pointer(cores, (0,))) - 1
        parts = _set_once(pointer(progress, (step, _PARTS)), (helpers + 1) * PARTS_PER_CORE if helpers else 1)
        while _read(pointer(progress, (step, _CLAIMED))) < parts:
            if _read(pointer(idle, (0,))) < 0:
                return step
            part = _increment(pointer(progress, (step, _CLAIMED)))
            if part < parts:
                arguments[0], arguments[1] = part, parts
                if _call(code, pointer(arguments, (0,))):
                    progress[step, _FAILED] = 1
                _increment(pointer(progress, (step, _DONE)))
        spins = 0
        while _read(pointer(progress, (step, _DONE))) < parts:
            spins += 1
            if spins > _SPINS:
                return step
            _pause(spins)
    return len(steps)


_WORD = ir.IntType(64)


def _instruction(emit: Any) -> Any:
    """Turn `emit(builder, *integers)` into a function for kernels, which takes one or two integers and returns one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *arguments)

    word = types.int64
    typers = [
        lambda context, a: (word(word), generate),
        lambda context, a, b: (word(word, word), generate),
    ]
    return intrinsic(typers[emit.__code__.co_argcount - 2])


@_instruction
def _read(builder: Any, address: Any) -> Any:
    """Read a counter that other threads change."""
    return builder.load_atomic(builder.inttoptr(address, _WORD.as_pointer()), "acquire", 8)


@_instruction
def _increment(builder: Any, address: Any) -> Any:
    """Add one to a counter, and return what it was before."""
    return builder.atomic_rmw("add", builder.inttoptr(address, _WORD.as_pointer()), _WORD(1), "seq_cst")


@_instruction
def _set_once(builder: Any, address: Any, value: Any) -> Any:
    """Set a counter unless another thread has, and return its value."""
    swap = builder.cmpxchg(builder.inttoptr(address, _WORD.as_pointer()), _WORD(0), value, "seq_cst", "seq_cst")
    return builder.select(builder.extract_value(swap, 1), value, builder.extract_value(swap, 0))


@_instruction
def _pause(builder: Any, count: Any) -> Any:
    """Tell the processor that this is a waiting loop. Numba cannot type a function that takes nothing."""
    call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    return count


@_instruction
def _call(builder: Any, code: Any, arguments: Any) -> Any:
    """Call a step's code, and return its status."""
    function = builder.inttoptr(code, ir.FunctionType(ir.IntType(32), [_WORD]).as_pointer())
    return builder.zext(builder.call(function, [arguments]), _WORD)
