"""Which results can be drawn, and how a saved one is read back."""

import dataclasses
import json
import math
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from layertap.attending.results import Attention
from layertap.finetuning.results import Finetuned
from layertap.meanings.results import Senses
from layertap.measuring.results import Comparison, Geometry
from layertap.ordering.results import PositionEmbeddings, PositionProbe, Reordering
from layertap.probing.results import Probe, StructuralProbe
from layertap.reporting.attention_sheet import attention_sheet
from layertap.reporting.charts import Sheet
from layertap.reporting.finetune_sheet import finetune_sheet
from layertap.reporting.geometry_sheets import comparison_sheet, geometry_sheet
from layertap.reporting.position_sheets import embeddings_sheet, position_sheet, reordering_sheet
from layertap.reporting.probe_sheets import probe_sheet, structure_sheet
from layertap.reporting.senses_sheet import senses_sheet
from layertap_engine.errors import InputError

SHEETS: dict[type, Callable[[Any], Sheet]] = {
    Probe: probe_sheet,
    StructuralProbe: structure_sheet,
    Geometry: geometry_sheet,
    Comparison: comparison_sheet,
    Senses: senses_sheet,
    PositionProbe: position_sheet,
    PositionEmbeddings: embeddings_sheet,
    Reordering: reordering_sheet,
    Attention: attention_sheet,
    Finetuned: finetune_sheet,
}
"""A field that is added to one of these needs a default, or results that were saved earlier stop loading."""


def sheet_of(result: object) -> Sheet:
    return SHEETS[type(result)](result)


def load_result(name: str) -> object:
    remedy = "Give --results a file that another command saved with -o, or printed with --json."
    try:
        fields = json.loads(Path(name).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON. {remedy}") from error
    for kind in SHEETS:
        try:
            sheet_of(result := _typed(fields, kind))
        except (TypeError, ValueError, LookupError, OverflowError):
            continue
        return result
    raise InputError(f"{name} is not a whole result that the report can draw. {remedy}")


def _typed(value: Any, hint: Any) -> Any:
    """JSON as the type that `hint` names. Raises if it does not fit."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        for option in arguments:
            try:
                return _typed(value, option)
            except TypeError:
                continue
    elif dataclasses.is_dataclass(hint) and isinstance(hint, type) and isinstance(value, dict):
        hints = typing.get_type_hints(hint)
        return hint(**{name: _typed(own, hints[name]) for name, own in value.items() if name in hints})
    elif origin is dict and isinstance(value, dict):
        return {name: _typed(own, arguments[1]) for name, own in value.items()}
    elif origin is tuple and isinstance(value, list):
        each = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return tuple(_typed(*pair) for pair in zip(value, each, strict=True))
    elif hint is float:
        if type(value) in (int, float) and math.isfinite(value):
            return value
    elif value in arguments if origin is Literal else type(value) is hint:
        return value
    raise TypeError(hint)
