"""The `extract` and `info` commands, which both end by describing a store."""

from collections import Counter
from typing import Any, cast

import layertap
from layertap_engine.config.ablations import SEEDED
from layertap_engine.config.layers import format_layers
from .show import table


def _show(info: "layertap.Info") -> None:
    from rich import filesize

    counts, options = info.counts, cast(dict[str, Any], info.options)
    state = "complete" if info.damaged_parts is None else "complete, and every checksum matches"
    if info.damaged_parts:
        state = f"damaged parts {format_layers(info.damaged_parts)}"
    elif info.damaged_files:
        state = f"damaged {info.damaged_files[0]}"
    elif info.missing_parts:
        state = f"unfinished, missing parts {format_layers(info.missing_parts)}"
    filters = [f"--{name} {_few(values)}" for name in ("words", "where") if (values := options[name])]
    vectors = "statistics only" if options["no_vectors"] else options["dtype"]
    unmeasured = "checked by each worker" if (info.device, options["precision"]) == ("cuda", "fast") else "float32"
    settings: tuple[str, ...] = ("pool", "special", "word_rule", "long", "max_length", "precision")
    later = "recipe", "score", "boundary", "spacing", "control_tokens"
    settings += tuple(name for name in later if options[name] not in (None, "none", "spaces", "text", "auto"))
    lines = {
        "store": f"{info.path} ({state})",
        "files": f"{filesize.decimal(info.bytes)} in {info.parts:,} {options['format']} part{'s' * (info.parts > 1)}",
        "input": _few(info.inputs),
        "appending": _few(info.unfinished_append)
        + " (unfinished, and not counted here)" * bool(info.unfinished_append),
        "model": info.model + (f" at {info.revision[:12]}" if info.revision else ""),
        "back end": f"{info.backend} on {info.device}, "
        + (f"worst layer's error {max(info.error):.1e} on a sample" if info.error else unmeasured),
        "products": ", ".join(f"{n} on the {rung} rung" for rung, n in Counter((info.mix or {}).values()).items()),
        "options": " ".join(f"--{name.replace('_', '-')} {options[name]}" for name in settings)
        + " --mask" * options["mask"],
        "start token": info.start_token,
        "prompt": options["prompt"] and repr(options["prompt"]),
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
        "tokens": f"{counts.tokens:,}" + f" ({counts.typed:,} typed control tokens)" * bool(counts.typed),
    }
    if audit := info.audit:
        lines["audit"] = (
            f"worst layer's error {audit.error:.1e} on {audit.rows:,} rows; of single rows, "
            f"99% within {audit.row_error_p99:.1e} and all within {audit.row_error_max:.1e}"
        )
    table((line for line in lines.items() if line[1]), "<<")


def _few(names: Any) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
