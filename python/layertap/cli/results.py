"""Print any command's result."""

from typing import Any

from . import attention, bench, cache, extract, finetune, geometry, label, position, probe, search, senses, stats
from .show import show_json, show_path

_LAYOUTS: dict[str, Any] = {
    "Attention": attention._show,
    "Bench": bench._show,
    "Cache": cache._show,
    "Info": extract._show,
    "Finetuned": finetune._show,
    "Geometry": geometry._show_geometry,
    "Comparison": geometry._show_comparison,
    "Labelled": label._show,
    "PositionProbe": position._show_probe,
    "PositionEmbeddings": position._show_tables,
    "Reordering": position._show_reordering,
    "Probe": probe._show_bits,
    "Regression": probe._show_regression,
    "Probes": probe._show_spread,
    "StructuralProbe": probe._show_trees,
    "Search": search._show,
    "Senses": senses._show,
    "Stats": stats._show,
}


def show_result(result: Any, as_json: bool) -> None:
    if layout := _LAYOUTS.get(type(result).__name__):
        (show_json if as_json else layout)(result)
    else:
        show_path(result, as_json)
