"""The inner loop of a matrix product, written in assembly for each instruction set. All give the same bits.

A tile keeps the sums of a few rows with 16 or 32 outputs in registers. An int16 step multiplies pairs of values, and
adds each pair's products into an int32. A float32 step is one fused multiply-add.

Some rows may take two steps at once, by Winograd's a1 w1 + a2 w2 = (a1 + w2)(a2 + w1) - a1 a2 - w1 w2, whose last terms
are summed beforehand. That trades a multiplication for two additions, which pays where more pipes add than multiply.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

ROW_BYTES = 768
"""From one row of a tile's left side to the next."""
PANEL = 32
"""Outputs whose weights lie together, 4 bytes each for every step."""
STEP_BYTES = 4 * PANEL

ARGUMENTS = ("a", "w", "stop", "ahead", "sums", "a_cross", "w_cross")
"""Addresses: the rows, the weights and their end, weights to prefetch, the result, and Winograd's last terms."""
_A, _W, _STOP, _AHEAD, _SUMS, _A_CROSS, _W_CROSS = (f"${{{number}}}" for number in range(len(ARGUMENTS)))

Stages = list[list[str]]
"""The instructions for one sum. Each stage needs the results of the one before."""


@dataclass(frozen=True)
class Tile:
    instructions: Literal["avx2", "avx512", "avx512-vnni"]
    rows: int
    outputs: int
    winograd: str = "-"
    """Which rows use it, as a pattern that repeats: `ww-` is two in three."""
    unroll: int = 1
    """Pairs of steps in one turn of the loop."""
    floats: bool = False

    @property
    def name(self) -> str:
        form = "" if self.winograd == "-" else "-winograd" if self.winograd == "w" else "-mixed"
        return f"{self.instructions}{form}-{self.rows}x{self.outputs}"

    @property
    def features(self) -> set[str]:
        wide = {"avx512f", "avx512bw"} if self.instructions != "avx2" else set()
        return {"avx2", "fma", *wide, *["avx512vnni"] * self.instructions.endswith("vnni")}

    @property
    def registers(self) -> list[str]:
        return [f"ymm{n}" for n in range(16)] if self.instructions == "avx2" else [f"zmm{n}" for n in range(32)]

    @property
    def broadcast(self) -> str:
        """On AVX2 the float form is a plain load. At 512 bits, Zen 4 loses a third if it feeds integer additions."""
        return "vbroadcastss" if self.floats or self.instructions == "avx2" else "vpbroadcastd"

    def for_floats(self) -> "Tile":
        return Tile("avx2", 6, 16, floats=True) if self.instructions == "avx2" else Tile("avx512", 12, 32, floats=True)


TILES = (
    Tile("avx512-vnni", 12, 32),
    Tile("avx512-vnni", 12, 32, "ww-"),
    Tile("avx512", 12, 32),
    Tile("avx512", 12, 32, "w"),
    Tile("avx2", 6, 16),
    Tile("avx2", 4, 16, "w", unroll=2),  # the weights stay in registers, for cores such as Zen 3 that loads would limit
    Tile("avx2", 2, 32, "w", unroll=4),  # for Zen 1 and 2, which have one pipe that multiplies
)


def assembly(tile: Tile, height: int, *, loads: bool = True) -> list[str]:
    """The `tile`, cut down to some rows. Without `loads` it only computes, which shows the core's peak."""
    return _Writer(tile, height, loads).write()


class _Writer:
    def __init__(self, tile: Tile, height: int, loads: bool) -> None:
        self._tile, self._rows, self._loads = tile, range(height), loads
        self._columns = range(0, 4 * tile.outputs, 32 if tile.instructions == "avx2" else 64)  # in bytes
        free = [f"%{name}" for name in tile.registers]
        self._sums = {(row, column): free.pop() for row in self._rows for column in self._columns}
        del free[: (tile.rows - height) * len(self._columns)]
        self._pair = "w" in tile.winograd
        """Whether two steps' values are needed at once."""
        self._values = [free.pop() for _ in range(1 + self._pair)]
        held = [(step, column) for step in range(1 + self._pair) for column in self._columns]
        self._weights = {place: free.pop() for place in held} if len(free) >= len(held) + 1 + self._pair else {}
        self._spare = free

    def write(self) -> list[str]:
        steps = 2 * self._tile.unroll
        cells = [cell for step in range(0, steps, 1 + self._pair) for cell in self._step(step)]
        return [
            *(line for (row, column), total in self._sums.items() for line in self._start(row, column, total)),
            ".p2align 5",
            "1:",
            *(f"prefetcht1 {64 * step}({_AHEAD})" for step in range(steps) if self._loads),
            *self._schedule(cells),
            f"add $${4 * steps}, {_A}",
            f"add $${64 * steps}, {_AHEAD}",
            f"add $${STEP_BYTES * steps}, {_W}",
            f"cmp {_STOP}, {_W}",
            "jb 1b",
            *(f"vmovups {total}, {row * STEP_BYTES + at}({_SUMS})" for (row, at), total in self._sums.items()),
        ]

    def _is_winograd(self, row: int) -> bool:
        return self._tile.winograd[row % len(self._tile.winograd)] == "w"

    def _start(self, row: int, column: int, total: str) -> list[str]:
        if not self._is_winograd(row):
            return [f"vpsubd {total}, {total}, {total}"]
        return [
            f"{self._tile.broadcast} {4 * row}({_A_CROSS}), {total}",
            f"vpaddd {column}({_W_CROSS}), {total}, {total}",
        ]

    def _step(self, step: int) -> Iterator[Stages]:
        """One step or two, for every sum. `<0>` and `<1>` stand for spare registers."""
        places = {(later, at): f"{(step + later) * STEP_BYTES + at}({_W})" for later in (0, 1) for at in self._columns}
        loads = [f"vmovups {places[place]}, {register}" for place, register in self._weights.items()]
        for row in self._rows:
            loads += [
                f"{self._tile.broadcast} {row * ROW_BYTES + 4 * (step + later)}({_A}), {register}"
                for later, register in enumerate(self._values)
            ]
            for column in self._columns:
                total, weights = self._sums[row, column], [(places | self._weights)[later, column] for later in (0, 1)]
                if self._is_winograd(row):
                    sides = zip(self._values, reversed(weights), ("<0>", "<1>"), strict=True)
                    stages = [[f"vpaddw {w}, {a}, {spare}" for a, w, spare in sides], *self._add("<0>", "<1>", total)]
                else:
                    stages = [
                        stage for a, w in zip(self._values, weights, strict=False) for stage in self._add(a, w, total)
                    ]
                yield [loads * self._loads + stages[0], *stages[1:]]
                loads = []

    def _add(self, a: str, w: str, total: str) -> Stages:
        if self._tile.floats:
            return [[f"vfmadd231ps {w}, {a}, {total}"]]
        if self._tile.instructions.endswith("vnni"):
            return [[f"vpdpwssd {w}, {a}, {total}"]]
        return [[f"vpmaddwd {w}, {a}, <0>"], [f"vpaddd <0>, {total}, {total}"]]

    def _schedule(self, cells: list[Stages]) -> list[str]:
        """Given spare registers for it, each stage of Winograd's form trails the one before by a sum."""
        lag = int(self._tile.winograd == "w" and len(self._spare) >= 6)
        timed = []
        for number, stages in enumerate(cells):
            first, second = (self._spare * 2)[2 * (number % 3) * lag :][:2]
            for stage, lines in enumerate(stages):
                timed += [
                    (number + stage * lag, -number, one.replace("<0>", first).replace("<1>", second)) for one in lines
                ]
        return [line for _, _, line in sorted(timed, key=lambda one: one[:2])]
