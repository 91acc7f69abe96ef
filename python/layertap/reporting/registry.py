"""Which results can be drawn, and how a saved one is read back."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from layertap.output.charts import Sheet
from layertap.output.serialise import RESULT_FORMAT, to_json
from layertap.studies.attention.results import Attention
from layertap.studies.attention.sheet import attention_sheet
from layertap.studies.finetune.results import Finetuned
from layertap.studies.finetune.sheet import finetune_sheet, position_sheets
from layertap.studies.geometry.results import Comparison, Geometry
from layertap.studies.geometry.sheet import comparison_sheet, geometry_sheet
from layertap.studies.position.results import PositionEmbeddings, PositionProbe, Reordering
from layertap.studies.position.sheet import embeddings_sheet, position_sheet, reordering_sheet
from layertap.studies.probe.results import Probe, Probes, Regression, StructuralProbe
from layertap.studies.probe.sheet import probe_sheet, structure_sheet
from layertap.studies.search.results import Search
from layertap.studies.search.sheet import search_sheet
from layertap.studies.senses.results import Senses
from layertap.studies.senses.sheet import senses_sheet
from layertap_engine.storage.choose import storage_at
from layertap_engine.storage.locations import locate_output
from layertap_engine.system.errors import InputError, first_line

SHEETS: dict[type, Callable[[Any], Sheet]] = {
    Probe: probe_sheet,
    Regression: probe_sheet,
    Probes: probe_sheet,
    StructuralProbe: structure_sheet,
    Geometry: geometry_sheet,
    Comparison: comparison_sheet,
    Senses: senses_sheet,
    Search: search_sheet,
    PositionProbe: position_sheet,
    PositionEmbeddings: embeddings_sheet,
    Reordering: reordering_sheet,
    Attention: attention_sheet,
    Finetuned: finetune_sheet,
}


def sheet_of(result: object) -> Sheet:
    return SHEETS[type(result)](result)


def sheets_of(results: Sequence[object]) -> list[Sheet]:
    """Each one's own, and then those that compare them."""
    return [*map(sheet_of, results), *position_sheets([one for one in results if isinstance(one, Finetuned)])]


def load_result(name: str) -> object:
    remedy = "Give --results a file that another command saved with -o, or printed with --json."
    place = locate_output(name)
    try:
        fields = json.loads(
            place.read_bytes() if isinstance(place, Path) else storage_at(place.parent).read(place.name)
        )
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or 'there is no such file'}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON. {remedy}") from error
    version = fields.get("format", 1) if isinstance(fields, dict) else None
    if isinstance(version, int) and version > RESULT_FORMAT:
        raise InputError(
            f"{name} is in result format {version}, and this release reads up to {RESULT_FORMAT}. Upgrade layertap."
        )
    if not (kind := version in range(1, RESULT_FORMAT + 1) and _kind_of(fields)):
        raise InputError(f"{name} is not a whole result that the report can draw. {remedy}")
    try:
        to_json(sheet_of(result := msgspec.convert(fields, kind)))  # its lists must agree, and its numbers be finite
    except (msgspec.ValidationError, ValueError, LookupError, OverflowError) as error:
        raise InputError(f"{name} is not a whole {kind.__name__}: {first_line(error)}. Save it again.") from error
    return result


def _kind_of(fields: Mapping[str, object]) -> Any:
    """The first release did not name the class, so there its fields tell."""
    for kind in SHEETS:
        # A field has no default if both of those are MISSING.
        required = {field.name for field in dataclasses.fields(kind) if field.default is field.default_factory}
        if fields["result"] == kind.__name__ if "result" in fields else required <= fields.keys():
            return kind
    return None
