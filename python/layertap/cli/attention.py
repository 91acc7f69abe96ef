"""The `attention` command."""

import layertap
from layertap_engine.config.ablations import ablated_name
from .show import decimal, say, table


def _show(result: "layertap.Attention") -> None:
    say(f"{result.records:,} records, {result.tokens:,} tokens")
    masses = ["special", "first", "itself", "previous", "following", *["segment"] * result.paired]
    for model in result.models:
        shares = ", ".join(f"{name} {share:.0%}" for name, share in model.patterns.items())
        say(f"\n{ablated_name(model.model, model.ablate)}: {shares}\n")
        heads = ["head", *masses, "entropy", "distance", "commonest pattern"]
        table([heads, *(_row(one, masses) for one in model.heads)], ">" * (len(heads) - 1) + "<")
    if result.similarity:
        say("\nCosine between the two models' maps: layers down, heads across")
        rows: dict[int, list[str]] = {}
        for one in result.similarity:
            rows.setdefault(one.layer, [str(one.layer)]).append(decimal(one.cosine))
        numbers = list(dict.fromkeys(str(one.head) for one in result.similarity))
        table([["", *numbers], *rows.values()], ">" * (1 + len(numbers)))


def _row(head: "layertap.Head", masses: list[str]) -> list[str]:
    pattern = max(head.patterns, key=head.patterns.__getitem__)
    figures = [*(decimal(getattr(head, name)) for name in masses), decimal(head.entropy, 2), decimal(head.distance, 1)]
    return [f"{head.layer}.{head.head}", *figures, f"{pattern} {head.patterns[pattern]:.0%}"]
