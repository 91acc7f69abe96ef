"""`layertap.report`, which puts sense maps, geometry and saved results into one HTML file."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from layertap.analysis.groups import Groups
from layertap.analysis.spaces import Space, layers_of, raw_spaces, transformed
from layertap.analysis.workers import workers
from layertap.flags.tools import ReportFlags
from layertap.output.drawing import draw, require_matplotlib
from layertap.output.files import check_output
from layertap.output.results import SavedResult
from layertap.output.sheet import Sheet, layer_names
from layertap.stores.store import Store, view_of
from layertap.studies.geometry.geometry import fingerprint_of, geometry
from layertap.studies.geometry.results import Geometry
from layertap.studies.senses.results import MAP_NOTE
from layertap.views.choices import transform_name, transform_or_none
from layertap.views.selection import words_in_order
from layertap.views.transforms import TransformSpec
from layertap.views.vocabulary import Vocabulary
from layertap_engine.config.choices import as_list
from layertap_engine.config.declare import takes
from layertap_engine.config.layers import place_name
from layertap_engine.storage.locations import Location, locate_output
from layertap_engine.system.errors import InputError
from .headings import file_stem, with_distinct_titles
from .page import plotly_script, write_page
from .saved import RESULT_CLASSES, load_result, sheets_of

_FIGURE_FORMATS = (".png", ".svg")


@takes(ReportFlags)
def report(flags: ReportFlags) -> Path | str:
    """Write one HTML page that works offline, and return its path. `results` also takes what functions returned."""
    path = check_output(flags.output, "-o", [".html", ".htm"], overwrite=flags.overwrite)
    plotly_script()  # Fail before any work if Plotly is missing.
    results = [_as_result(given) for given in as_list(flags.results)]
    transforms = [TransformSpec.parse(flags.transform).name] if transform_or_none(flags.transform) else []
    if flags.store is not None:
        _report_on_store(path, results, transforms, flags)
        return path
    if not results or flags.changed(["words", "word", "by", "where", "fit_on", "method", "model"]):
        raise InputError("Give a STORE, or else only --results.")
    sheets = sheets_of(results)
    figure_files = _figure_files(flags, [sheet.title for sheet in sheets if sheet.charts])
    write_page(path, "Results", [], sheets)
    _draw_figures(sheets, figure_files)
    return path


def _report_on_store(path: Location, results: list[SavedResult], transforms: list[str], flags: ReportFlags) -> None:
    """Write a page with the store's sense maps and geometry, followed by the results."""
    from . import colouring, sense_maps  # They import SciPy, which a page of results alone does not need.

    # Check every flag before the slow work starts.
    assert flags.store is not None
    view = view_of(flags.store, flags.where)
    view.require_vectors()
    raw = raw_spaces(view, flags)
    wanted = words_in_order(flags.words, flags.word)
    vocabulary = Vocabulary(view, flags.match, wanted if wanted or view.options.unit == "sentence" else None)
    words = sense_maps.choose_words(vocabulary, wanted, raw[-1], flags.seed)
    if flags.by:
        Groups.of(view, view.numbers, flags.by, "by")  # This raises if the column cannot be used.
        if unused := flags.changed(["method", "model"]):
            raise InputError(f"--{unused[0]} is for clustering, and --by colours the dots instead. Leave one out.")
    measured = _reusable_geometry(results, fingerprint_of(view, flags.fit_on), transforms, raw)
    result_sheets = sheets_of([result for result in results if result is not measured])
    titles = [f"senses of {word}" for word in words]
    titles += ["geometry", *(sheet.title for sheet in result_sheets if sheet.charts)]
    figure_files = _figure_files(flags, titles)

    colourings = colouring.colourings_of(words, vocabulary, raw[-1], flags)
    variants = [raw, *(transformed(raw, name, flags.fit_on) for name in transforms)]
    if measured is None:
        shared = {name: getattr(flags, name) for name in ("combine", "fit_on", "match", "seed", "threads", "quiet")}
        sites = [space.site for space in raw]
        measured = geometry(Store(view), layers=layers_of(raw), sites=sites, transform=transforms, **shared)
    with workers(f"Mapping {', '.join(words) or 'no word'}", len(variants) * len(raw) * len(words), flags) as pool:
        tick = pool.ticker("maps")
        maps = pool.run([partial(sense_maps.sense_map, one, vocabulary, variants, tick) for one in colourings])

    sheets = with_distinct_titles([measured.sheet(), *result_sheets])
    layers = layer_names(raw)
    variant_names = ["raw", *map(transform_name, transforms)]
    senses = {
        "note": MAP_NOTE,
        "layers": layers,
        "variants": variant_names,
        "anisotropy": _anisotropy(measured, transforms, raw),
        "maps": [sense_maps.map_data(one, number) for number, one in enumerate(maps, 1)],
    }
    title = view.contents.path.name if view.contents.path else "A store in memory"
    facts = [view.model.name, f"{len(view):,} {view.options.unit} rows", f"width {view.width}"]
    write_page(path, title, facts, sheets, senses if maps else None)
    map_sheets = [sense_maps.map_sheet(one, layers, variant_names, view.model.name) for one in maps]
    _draw_figures([*map_sheets, *sheets], figure_files)


def _as_result(given: object) -> SavedResult:
    """Load a result from its file, or check one that a function returned."""
    if isinstance(given, str | os.PathLike):
        return load_result(os.fspath(given))
    if not isinstance(given, RESULT_CLASSES):
        known = ", ".join(one.__name__ for one in RESULT_CLASSES)
        raise InputError(f"The report cannot draw a {type(given).__name__}. Give a file, or one of: {known}.")
    return given


def _reusable_geometry(
    results: Sequence[SavedResult], fingerprint: str, transforms: Sequence[str], raw: Sequence[Space]
) -> Geometry | None:
    """Return a geometry among the results that already holds everything that the page would measure."""
    for result in results:
        if isinstance(result, Geometry) and result.fingerprint == fingerprint:
            has_the_layers = set(layer_names(raw)) <= set(layer_names(result.layers))
            if has_the_layers and set(transforms) <= result.transformed.keys():
                return result
    return None


def _anisotropy(measured: Geometry, transforms: Sequence[str], spaces: Sequence[Space]) -> list[list[float]]:
    """Return the anisotropy of each layer: first a list for the raw vectors, and then one for each transform."""
    variants = measured.layers, *(measured.transformed[name] for name in transforms)
    by_layer = [{place_name(layer): layer.anisotropy for layer in variant} for variant in variants]
    return [[variant[space.name] for space in spaces] for variant in by_layer]


def _figure_files(flags: ReportFlags, titles: Sequence[str]) -> list[list[Location]]:
    """Return the files that `--figures` will write for each title, after checking that they can be written."""
    if flags.figures is None:
        return []
    require_matplotlib()
    folder = locate_output(flags.figures)
    files = []
    for number, title in enumerate(titles, 1):
        paths = [folder / (file_stem(number, title) + suffix) for suffix in _FIGURE_FORMATS]
        files.append([check_output(path, "--figures", overwrite=flags.overwrite) for path in paths])
    return files


def _draw_figures(sheets: Sequence[Sheet], figure_files: Sequence[Sequence[Location]]) -> None:
    """Draw each sheet that has charts. `figure_files` is empty without `--figures`, and then nothing is drawn."""
    with_charts = [sheet for sheet in sheets if sheet.charts]
    for sheet, files in zip(with_charts, figure_files, strict=False):
        for file in files:
            draw(sheet, file)
