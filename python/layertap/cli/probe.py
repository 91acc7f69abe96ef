"""The `probe` command."""

from typing import Any

import click

import layertap
from layertap.studies.probe.flags import ProbeFlags
from layertap_engine.config.taps import place_name
from .flags import command
from .show import show_json, split_sizes, table, within


@command(ProbeFlags)
@click.argument("store", required=False)
def probe(as_json: bool, **options: Any) -> None:
    """Measure, in bits, what each layer says about a label.

    \b
    layertap probe --train train.store --dev dev.store --test test.store --target upos --control identity
    layertap probe treebank.store --target deprel --probe mlp --layers 8

    One STORE is split by record. Features are always standardised, on the training split alone.
    """
    result = layertap.probe(**options)
    if as_json:
        show_json(result)
    elif isinstance(result, layertap.Probe):
        _show_bits(result)
    else:
        _show_trees(result)


def _show_bits(result: "layertap.Probe") -> None:
    lines = {
        "probe": f"{result.probe}, for {result.target} ({result.classes} classes) from {result.kind} features",
        "examples": split_sizes(result.examples),
        "H(T)": f"{result.h_t:.4f} bits; the majority label has accuracy {result.majority:.4f}",
        "H(T|word)": f"{result.h_t_given_word:.4f} bits",
    }
    table(lines.items(), "<<")
    click.echo()
    rows = [_cells(layer) for layer in result.layers]
    heads = max(rows, key=len)
    table([list(heads), *([row.get(head, "") for head in heads] for row in rows)], ">" * len(heads))
    if controls := [(place_name(one), control) for one in result.layers for control in one.controls]:
        click.echo()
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


def _show_trees(result: "layertap.StructuralProbe") -> None:
    lines = {
        "probe": f"structural, of rank {result.rank}",
        "sentences": split_sizes(result.sentences),
        "baseline": f"joining each word to the next has UUAS {result.chain_uuas:.4f}",
    }
    table(lines.items(), "<<")
    click.echo()
    rows = [
        (place_name(one), within(one.uuas, one.uuas_interval), "" if one.spearman is None else f"{one.spearman:.4f}")
        for one in result.layers
    ]
    table([("layer", "UUAS [95%]", "Spearman"), *rows], ">>>")
