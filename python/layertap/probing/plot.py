"""Draw a probe's results by layer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from layertap.outputs import writing
from layertap.probing.results import Interval, Probe, StructuralProbe
from layertap_engine.extras import require

SUFFIXES = (".png", ".svg", ".pdf")


def figure_class() -> Any:
    """pyplot is never imported, so no window opens and the caller's figures are left alone."""
    return require("matplotlib.figure", "--plot draws a figure", "plot").Figure


def save_plot(path: Path, result: Probe | StructuralProbe) -> None:
    figure = figure_class()(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    title = _draw_bits(left, right, result) if isinstance(result, Probe) else _draw_trees(left, right, result)
    figure.suptitle(f"{result.model}: {title}", parse_math=False)
    for axes in (left, right):
        axes.set_xticks(range(len(result.layers)), [str(layer.layer) for layer in result.layers])
        axes.set_xlabel("layer")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        for text in axes.legend(frameon=False, fontsize="small").get_texts():
            text.set_parse_math(False)
    with writing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)


def _draw_bits(left: Any, right: Any, result: Probe) -> str:
    layers = result.layers
    _line(left, "probe", [one.h_t_given_r for one in layers], [one.h_t_given_r_interval for one in layers])
    _line(right, "probe", [one.accuracy for one in layers], [one.accuracy_interval for one in layers])
    for controls in zip(*(one.controls for one in layers), strict=True):
        _line(left, controls[0].name, [control.h_t_given_r for control in controls])
        _line(right, controls[0].name, [control.accuracy for control in controls])
    left.axhline(result.h_t_given_word, color="grey", linestyle=":", label="H(T|word), by counting")
    left.set_ylabel(f"H(T|R) in bits, where H(T) = {result.h_t:.2f}")
    right.set_ylabel(f"accuracy, where the majority gets {result.majority:.2f}")
    return f"{result.probe} probe for {result.target}"


def _draw_trees(left: Any, right: Any, result: StructuralProbe) -> str:
    _line(left, "probe", [one.uuas for one in result.layers], [one.uuas_interval for one in result.layers])
    left.axhline(result.chain_uuas, color="grey", linestyle=":", label="each word joined to the next")
    _line(right, "probe", [one.spearman for one in result.layers])
    left.set_ylabel("UUAS")
    right.set_ylabel("distance Spearman")
    return f"structural probe of rank {result.rank}"


def _line(axes: Any, name: str, values: Sequence[float | None], intervals: Sequence[Interval] = ()) -> None:
    (line,) = axes.plot(values, "o-" if name == "probe" else "s--", markersize=4, label=name)
    if len(intervals) > 1:
        axes.fill_between(range(len(values)), *zip(*intervals, strict=True), color=line.get_color(), alpha=0.2, lw=0)
    elif intervals:
        axes.vlines(0, *intervals[0], color=line.get_color())
