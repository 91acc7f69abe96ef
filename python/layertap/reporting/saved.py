"""The results that the report can show, and how to read one back from its JSON."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from layertap.output.results import RESULT_FORMAT, SavedResult, to_json
from layertap.output.sheet import Sheet
from layertap.output.values import values_table
from layertap.studies.attention.results import Attention
from layertap.studies.change.results import WordChanges
from layertap.studies.finetune.results import Finetuned, ablation_sheet
from layertap.studies.geometry.results import Comparison, Geometry
from layertap.studies.position.results import PositionEmbeddings, PositionProbe, Reordering
from layertap.studies.probe.results import Probe, Probes, Regression, StructuralProbe
from layertap.studies.search.results import Search
from layertap.studies.senses.results import Senses
from layertap_engine.storage.locations import locate_output
from layertap_engine.storage.storage import storage_at
from layertap_engine.system.errors import InputError, first_line
from .headings import with_distinct_titles

RESULT_CLASSES: tuple[type[SavedResult], ...] = (
    Probe,
    Regression,
    Probes,
    StructuralProbe,
    Geometry,
    Comparison,
    Senses,
    WordChanges,
    Search,
    PositionProbe,
    PositionEmbeddings,
    Reordering,
    Attention,
    Finetuned,
)
_REMEDY = "Give --results a file that another command saved with -o, or printed with --json."


def sheets_of(results: Sequence[SavedResult]) -> list[Sheet]:
    """Return each result's sheet, followed by one that compares fine-tuning with and without position, if any does."""
    sheets = [result.sheet() for result in results]
    if comparison := ablation_sheet([result for result in results if isinstance(result, Finetuned)]):
        sheets.append(comparison)
    return with_distinct_titles(sheets)


def load_result(name: str) -> SavedResult:
    """Read a result from a file or a URL, and check it against its class."""
    fields = _read_json(name)
    version = fields.get("format", 1) if isinstance(fields, dict) else None
    if isinstance(version, int) and version > RESULT_FORMAT:
        raise InputError(
            f"{name} is in result format {version}, and this release reads up to {RESULT_FORMAT}. Upgrade layertap."
        )
    result_class = _class_of(fields) if version in range(1, RESULT_FORMAT + 1) else None
    if result_class is None:
        raise InputError(f"{name} is not a whole result that the report can draw. {_REMEDY}")
    try:
        result = msgspec.convert(fields, result_class)
        sheet = result.sheet()
        # This fails if the result's lists do not agree in length, or its numbers are not finite.
        to_json([sheet, *map(values_table, sheet.charts)])
    except (msgspec.ValidationError, ValueError, LookupError, OverflowError) as error:
        problem = first_line(error)
        raise InputError(f"{name} is not a whole {result_class.__name__}: {problem}. Save it again.") from error
    return result


def _read_json(name: str) -> Any:
    path = locate_output(name)
    try:
        return json.loads(path.read_bytes() if isinstance(path, Path) else storage_at(path.parent).read(path.name))
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or 'there is no such file'}. {_REMEDY}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON. {_REMEDY}") from error


def _class_of(fields: Mapping[str, object]) -> type[SavedResult] | None:
    """Return the class that the JSON names. The first release named none, so its results are told by their fields."""
    if "result" in fields:
        return next((one for one in RESULT_CLASSES if one.__name__ == fields["result"]), None)
    return next((one for one in RESULT_CLASSES if _required_fields(one) <= fields.keys()), None)


def _required_fields(result_class: Any) -> set[str]:
    return {
        field.name
        for field in dataclasses.fields(result_class)
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    }
