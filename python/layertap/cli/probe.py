"""The `probe` command."""

import layertap
from layertap_engine.config.taps import place_name
from .show import decimal, say, split_sizes, table, within


def _show_bits(result: "layertap.Probe") -> None:
    lines = {
        "probe": f"{result.probe}, for {result.target} ({result.classes} classes) from {_features(result)}",
        "examples": split_sizes(result.examples, result.folds),
        "H(T)": f"{result.h_t_test:.4f} bits; the majority label has accuracy {result.majority:.4f}",
        "H(T), pooled": f"{result.h_t:.4f} bits",
        "H(T|word)": f"{result.h_t_given_word:.4f} bits",
    }
    table(lines.items(), "<<")
    say()
    rows = [_cells(layer) for layer in result.layers]
    heads = max(rows, key=len)
    table([list(heads), *([row.get(head, "") for head in heads] for row in rows)], ">" * len(heads))
    if controls := [(place_name(one), control) for one in result.layers for control in one.controls]:
        say()
        controls.sort(key=lambda pair: [control.name for control in result.layers[0].controls].index(pair[1].name))
        cells = [
            (
                control.name,
                layer,
                f"{control.accuracy:.4f}",
                f"{control.h_t_given_r:.4f}",
                within(control.gain, control.gain_interval) if control.selectivity is None else "",
                "" if control.selectivity is None else f"{control.selectivity:.4f}",
            )
            for layer, control in controls
        ]
        last = "selectivity" if any(row[-1] for row in cells) else ""
        table([("control", "layer", "accuracy", "H(T|R)", "gain [95%]", last), *cells], "<>>>>>")


def _cells(layer: "layertap.LayerProbe") -> dict[str, str]:
    cells = {
        "layer": place_name(layer),
        "accuracy [95%]": within(layer.accuracy, layer.accuracy_interval),
        "H(T|R) [95%]": within(layer.h_t_given_r, layer.h_t_given_r_interval),
        "MI": f"{layer.mi:z.4f}",
    }
    if layer.mdl:
        cells |= {"code kbits": f"{layer.mdl.bits / 1000:,.2f}", "compression": f"{layer.mdl.compression:.2f}"}
    if layer.conditional:
        cells["beyond layer 0 [95%]"] = within(layer.conditional.gain, layer.conditional.gain_interval)
    return cells


def _features(result: "layertap.Probe | layertap.Regression") -> str:
    return f"{result.unit if result.kind == 'word' else result.kind} features"


def _show_regression(result: "layertap.Regression") -> None:
    table(
        [
            ("probe", f"ridge regression, for {result.target} from {_features(result)}"),
            ("examples", split_sizes(result.examples, result.folds)),
        ],
        "<<",
    )
    say()
    rows = [("series", "layer", "R² [95%]", "Spearman", "gain")]
    for one in result.layers:
        beyond = "" if one.beyond_layer_0 is None else f"{one.beyond_layer_0:z.4f} beyond layer 0"
        rows.append(("probe", place_name(one), within(one.r2, one.r2_interval), decimal(one.spearman, 4), beyond))
    for controls in zip(*(one.controls for one in result.layers), strict=True):
        for layer, own in zip(result.layers, controls, strict=True):
            rows.append(
                (
                    own.name,
                    place_name(layer),
                    within(own.r2, own.r2_interval),
                    decimal(own.spearman, 4),
                    f"{own.gain:z.4f}",
                )
            )
    table(rows, "<>>>>")


def _show_spread(result: "layertap.Probes") -> None:
    heads = {"accuracy": "accuracy", "h_t_given_r": "H(T|R)", "mi": "MI", "r2": "R²", "spearman": "Spearman"}
    for target in dict.fromkeys(one.target for one in result.summary):
        cells: dict[str, dict[str, dict[str, str]]] = {}
        for one in (one for one in result.summary if one.target == target and one.measure in heads):
            spread = "" if one.std is None else f" ± {one.std:.4f}"
            cells.setdefault(one.series, {}).setdefault(place_name(one), {})[heads[one.measure]] = (
                f"{one.mean:z.4f}{spread}"
            )
        rows = [(series, layer, own) for series, layers in cells.items() for layer, own in layers.items()]
        names = list(dict.fromkeys(name for _, _, own in rows for name in own))
        lines = ([series, layer, *(own.get(name, "") for name in names)] for series, layer, own in rows)
        table([[target, "layer", *names], *lines], "<>" + ">" * len(names))
        say()


def _show_trees(result: "layertap.StructuralProbe") -> None:
    lines = {
        "probe": f"structural, of rank {result.rank}",
        "sentences": split_sizes(result.sentences, result.folds),
        "baseline": f"joining each word to the next has UUAS {result.chain_uuas:.4f}",
    }
    table(lines.items(), "<<")
    say()
    rows = [
        (place_name(one), within(one.uuas, one.uuas_interval), "" if one.spearman is None else f"{one.spearman:.4f}")
        for one in result.layers
    ]
    table([("layer", "UUAS [95%]", "Spearman"), *rows], ">>>")
