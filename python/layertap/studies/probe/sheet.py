"""The charts of a probe."""

from pathlib import PurePath

from layertap.output.charts import Line, Lines, Sheet, Table, cell, ticks_of
from .results import Probe, StructuralProbe


def probe_sheet(result: Probe) -> Sheet:
    layers, ticks = result.layers, ticks_of(result.layers)
    bits = [Line("probe", [one.h_t_given_r for one in layers], [one.h_t_given_r_interval for one in layers])]
    accuracy = [Line("probe", [one.accuracy for one in layers], [one.accuracy_interval for one in layers])]
    for controls in zip(*(one.controls for one in layers), strict=True):
        bits.append(Line(controls[0].name, [control.h_t_given_r for control in controls], dashed=True))
        accuracy.append(Line(controls[0].name, [control.accuracy for control in controls], dashed=True))
    note = "On the test split, with 95% intervals."
    charts = [
        Lines(
            f"H(T|R) in bits, where H(T) = {result.h_t:.2f}",
            ticks,
            bits,
            f"What is still unknown about the label. {note}",
            {"H(T|word), by counting": result.h_t_given_word},
        ),
        Lines(f"Accuracy, where the majority gets {result.majority:.2f}", ticks, accuracy, note),
    ]
    subtitle = f"{result.model}, {result.probe} probe, {result.examples.train:,} training examples"
    subtitle += "".join(
        f", {split} {PurePath(result.stores[split]).name}" for split in ("train", "test") if split in result.stores
    )
    rows = [
        [
            tick,
            *(
                f"{cell(ours.values[at])}, {cell(theirs.values[at])}"
                for ours, theirs in zip(accuracy, bits, strict=True)
            ),
        ]
        for at, tick in enumerate(ticks)
    ]
    table = Table("Accuracy, and H(T|R)", ["Layer", *(line.name for line in bits)], rows)
    return Sheet(f"Probe for {result.target}", subtitle, charts, [table])


def structure_sheet(result: StructuralProbe) -> Sheet:
    layers, ticks = result.layers, ticks_of(result.layers)
    uuas = Line("probe", [one.uuas for one in layers], [one.uuas_interval for one in layers])
    charts = [
        Lines(
            "UUAS", ticks, [uuas], "The share of arcs recovered.", {"each word joined to the next": result.chain_uuas}
        ),
        Lines("Distance Spearman", ticks, [Line("probe", [one.spearman for one in layers])], "Against the true tree."),
    ]
    return Sheet("Structural probe", f"{result.model}, rank {result.rank}", charts)
