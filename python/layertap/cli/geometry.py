"""The `geometry` and `compare` commands."""

from collections.abc import Iterable, Sequence

import layertap
from layertap.views.choices import transform_name
from layertap_engine.config.taps import place_name
from .show import ISOTROPIC, decimal, say, table


def _show_geometry(result: "layertap.Geometry") -> None:
    from layertap.studies.geometry.results import variants_of

    say(f"{result.rows:,} rows. Words seen {result.min_count} times or more: {result.words:,}")
    variants = variants_of(result)
    for name, layers in variants.items():
        _show_measures(name, layers)
    if result.words:
        say()
        rows = [(place_name(one), _words(one.most_contextual), _words(one.least_contextual)) for one in result.layers]
        table([("layer", "most context-dependent (raw self-similarity)", "least"), *rows], "><<")
    for file in result.wordsim:
        say(f"\nSpearman's rho on {file.file}, of whose {file.pairs:,} pairs {file.covered:,} occur")
        rows_by_layer = [
            [place_name(layers[0]), *(decimal(one.wordsim[file.file]) for one in layers)]
            for layers in zip(*variants.values(), strict=True)
        ]
        table([["layer", *variants], *rows_by_layer], ">" * (1 + len(variants)))


def _show_measures(name: str, layers: Sequence["layertap.LayerGeometry"]) -> None:
    most = len(layers[0].r2)
    heads = "layer", "anisotropy", "top dim (share)", "r² less 1", f"r² less {most}", "IsoScore"
    rows = [(*heads, "self-similarity", "intra-sentence", "explainable")]
    rows += [
        (
            place_name(one),
            f"{one.anisotropy:z.4f}",
            f"{one.top_dims[0].dim} ({one.top_dims[0].share:.3f})" if one.anisotropy >= ISOTROPIC else "",
            decimal(one.r2[0]),
            decimal(one.r2[-1]),
            decimal(one.isoscore),
            _adjusted(one.self_similarity, one.self_similarity_adjusted),
            _adjusted(one.intra_similarity, one.intra_similarity_adjusted),
            _adjusted(one.mev, one.mev_adjusted),
        )
        for one in layers
    ]
    say(f"\n{name}")
    table(rows, ">" * 9)


def _show_comparison(result: "layertap.Comparison") -> None:
    stores = [f"{store} ({model})" for store, model in zip(result.stores, result.models, strict=True)]
    shared = f"{result.rows:,}, {transform_name(result.transform)}"
    table([("first", stores[0]), ("second", stores[1]), ("rows", shared)], "<<")
    rows = [
        (
            place_name(one) + f" and {one.second_layer}" * (one.layer != one.second_layer),
            decimal(one.cka, 4),
            decimal(one.cosine, 4),
            _words(one.most_changed),
        )
        for one in result.layers
    ]
    say()
    table([("layer", "CKA", "cosine", "changed most (cosine)"), *rows], ">>><")
    say(f"\nCKA on {result.cka_rows:,} rows: the first's layers down, the second's across")
    across = [
        [layer, *(decimal(one, 2) for one in row)] for layer, row in zip(result.first_layers, result.cka, strict=True)
    ]
    table([["", *result.second_layers], *across], ">" * (1 + len(result.second_layers)))


def _adjusted(value: float | None, adjusted: float | None) -> str:
    return "-" if value is None else f"{decimal(value)} ({decimal(adjusted)})"


def _words(words: Iterable["layertap.WordCosine"]) -> str:
    return "  ".join(f"{word.word[:24]} {word.cosine:z.2f}" for word in words)
