"""Print results to standard output."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from layertap.serialise import to_json
from layertap.sizes import readable_size
from layertap_engine.ablations import SEEDED
from layertap_engine.options import format_layers, transform_name
from layertap_engine.taps import place_name

if TYPE_CHECKING:
    from layertap import Bench, Info, Sizes, Stats

ISOTROPIC = 0.005


def show_json(result: Any) -> None:
    click.echo(to_json(result))


def show_path(path: Path, as_json: bool) -> None:
    click.echo(json.dumps({"path": str(path)}) if as_json else path)


def show_info(info: "Info") -> None:
    counts, options = info.counts, cast(dict[str, Any], info.options)
    state = "complete" if info.damaged_parts is None else "complete, and every checksum matches"
    if info.damaged_parts:
        state = f"damaged parts {format_layers(info.damaged_parts)}"
    elif info.missing_parts:
        state = f"unfinished, missing parts {format_layers(info.missing_parts)}"
    filters = [f"--{name} {_few(values)}" for name in ("words", "where") if (values := options[name])]
    vectors = "statistics only" if options["no_vectors"] else options["dtype"]
    unmeasured = "checked by each worker" if (info.device, options["precision"]) == ("cuda", "fast") else "float32"
    settings = ("pool", "special", "word_rule", "long", "max_length", "precision")
    lines = {
        "store": f"{info.path} ({state})",
        "files": f"{readable_size(info.bytes)} in {info.parts:,} {options['format']} part{'s' * (info.parts > 1)}",
        "input": _few(info.inputs),
        "model": info.model + (f" at {info.revision[:12]}" if info.revision else ""),
        "back end": f"{info.backend} on {info.device}, "
        + (f"worst layer's error {max(info.error):.1e} on a sample" if info.error else unmeasured),
        "options": " ".join(f"--{name.replace('_', '-')} {options[name]}" for name in settings),
        "ablated": _few(options["ablate"])
        + f" (seed {options['seed']})" * any(one in SEEDED for one in options["ablate"]),
        "filters": " ".join(filters),
        "no hits": _few(info.unmatched_words),
        "layers": f"{format_layers(info.layers)}, width {info.width}, {vectors}",
        "sites": "" if options["sites"] == ("layer",) else _few(options["sites"]),
        "rows": f"{info.rows:,}, one for each {options['unit']}",
        "columns": " ".join(info.columns),
        "records": f"{counts.records:,} ({counts.windowed:,} windowed, {counts.truncated:,} truncated; "
        f"{counts.blank_lines:,} blank lines and {counts.skipped:,} bad records skipped)",
        "words": f"{counts.words:,} ({counts.unknown:,} unknown, {counts.dropped:,} dropped)",
        "tokens": f"{counts.tokens:,}",
    }
    table((line for line in lines.items() if line[1]), "<<")


def show_stats(stats: "Stats") -> None:
    click.echo(f"{stats.rows:,} rows, {transform_name(stats.transform)}\n")
    rows = [("layer", "anisotropy", "mean norm", "top dimensions (share of the anisotropy)")]
    for layer in stats.layers:
        top = "  ".join(f"{dimension.dim:>4} ({dimension.share:.3f})" for dimension in layer.top_dims)
        shares = top if layer.anisotropy >= ISOTROPIC else "none: there is no anisotropy to share"
        rows.append((place_name(layer), f"{layer.anisotropy:z.4f}", f"{layer.mean_norm:.2f}", shares))
    table(rows, ">>><")


def show_bench(bench: "Bench") -> None:
    lines = {
        "model": f"{bench.model}, {bench.backend} back end, ready in {bench.startup_seconds:.1f} s",
        "processor": f"{bench.processor}, {bench.threads} thread{'s' * (bench.threads > 1)}",
        "GPU": bench.gpu or "",
        "GEMM": f"{bench.gemm_gflops:,.1f} GFLOP/s",
        "copy": f"{bench.copy_gb_per_second:.1f} GB/s to the host" if bench.copy_gb_per_second else "",
        "disk": f"{bench.disk_gb_per_second:.2f} GB/s",
    }
    table((line for line in lines.items() if line[1]), "<<")
    click.echo()
    rows = [("workload", "tokens/s", "GFLOP/s", "of GEMM", "GB/s", "of copy or disk")]
    for one in bench.workloads:
        output = f"{one.gb_per_second:.3f}", "" if one.of_output is None else f"{one.of_output:.0%}"
        rows.append((one.name, f"{one.tokens_per_second:,.0f}", f"{one.gflops:,.1f}", f"{one.of_gemm:.0%}", *output))
    table(rows, "<>>>>>")


def decimal(value: float | None, places: int = 3) -> str:
    return "-" if value is None else f"{value:z.{places}f}"


def split_sizes(sizes: "Sizes") -> str:
    return f"{sizes.train:,} train, {sizes.dev:,} dev, {sizes.test:,} test"


def within(value: float, interval: tuple[float, float]) -> str:
    return f"{value:z.4f} [{interval[0]:z.3f}, {interval[1]:z.3f}]"


def printable(text: str) -> str:
    """Corpus text, without the characters that a terminal would obey."""
    return re.sub("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]", " ", text)


def _few(names: Any) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def table(rows: Iterable[Sequence[str]], alignments: str) -> None:
    """Cells are never wrapped or cut, so that a table survives a narrow terminal and a pipe."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{align}{width}}" for cell, align, width in zip(row, alignments, widths, strict=True))
        click.echo("  ".join(cells).rstrip())
