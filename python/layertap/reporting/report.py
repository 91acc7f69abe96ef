"""`layertap.report`."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from layertap.analysis.groups import Groups
from layertap.analysis.spaces import Space, layers_of, raw_spaces, transformed
from layertap.analysis.workers import workers
from layertap.flags.tools import ReportFlags
from layertap.output.charts import PALETTE, Sheet, ticks_of
from layertap.output.drawing import draw, figure_class
from layertap.output.files import check_output, writing
from layertap.stores.store import Store, view_of
from layertap.studies.geometry.geometry import fingerprint_of, geometry
from layertap.studies.geometry.results import Geometry
from layertap.views.choices import transform_name, unless_none
from layertap.views.selection import words_in_order
from layertap.views.transforms import TransformSpec
from layertap.views.vocabulary import Vocabulary
from layertap_engine.config.choices import PathLike, as_list
from layertap_engine.config.declare import takes
from layertap_engine.config.taps import place_name
from layertap_engine.storage.locations import Location, locate_output
from layertap_engine.system.errors import InputError
from .page import plotly_script, render_page
from .registry import SHEETS, load_result, sheets_of

_FIGURE_FORMATS = (".png", ".svg")


@takes(ReportFlags)
def report(flags: ReportFlags) -> Path | str:
    """Write one HTML page that works offline, and return its path. `results` also takes what functions returned."""
    path, seed = check_output(flags.output, "-o", [".html", ".htm"], overwrite=flags.overwrite), flags.seed
    plotly_script()
    given = _load(flags.results)
    asked = [TransformSpec.parse(flags.transform).name] if unless_none(flags.transform) else []
    if flags.store is None:
        if not given or flags.words or flags.word or flags.by or flags.where or flags.fit_on is not None:
            raise InputError("Give a STORE, or else only --results.")
        sheets = sheets_of(given)
        names = _figure_names(flags.figures, [sheet.title for sheet in sheets], overwrite=flags.overwrite)
        return _write(path, {"title": "Results", "facts": [], "maps": [], "sheets": sheets}, sheets, names)
    from . import sense_maps  # it imports scikit-learn, which a page of results does without

    view = view_of(flags.store, flags.where)
    view.require_vectors()
    raw, wanted = raw_spaces(view, flags), words_in_order(flags.words, flags.word)
    vocabulary = Vocabulary(view, flags.match, wanted if wanted or view.options.unit == "sentence" else None)
    mapped = sense_maps.settle_words(vocabulary, wanted, raw[-1], seed)
    if flags.by:
        Groups.of(view, view.numbers, flags.by, "by")
    measured = _saved_geometry(given, fingerprint_of(view, flags.fit_on), asked, raw)
    given = [one for one in given if one is not measured]
    titles = [*(f"senses of {one}" for one in mapped), "geometry", *(sheet.title for sheet in sheets_of(given))]
    names = _figure_names(flags.figures, titles, overwrite=flags.overwrite)

    variants = [raw, *(transformed(raw, name, flags.fit_on) for name in asked)]
    shared = {name: getattr(flags, name) for name in ("combine", "fit_on", "match", "seed", "threads", "quiet")}
    measured = measured or geometry(
        Store(view), layers=layers_of(raw), sites=[space.site for space in raw], transform=asked, **shared
    )
    total = len(variants) * len(raw) * len(mapped)
    with workers(f"Mapping {', '.join(mapped) or 'no word'}", total, flags) as pool:
        maps = pool.run(
            [
                partial(sense_maps.sense_map, one, vocabulary, variants, flags.by, seed, pool.ticker("maps"))
                for one in mapped
            ]
        )

    maps, sheets = sense_maps.with_shared_colours(maps), sheets_of([measured, *given])
    ticks, variant_names = ticks_of(raw), ["raw", *map(transform_name, asked)]
    data = {
        "title": view.contents.path.name if view.contents.path else "A store in memory",
        "facts": [view.model.name, f"{len(view):,} {view.options.unit} rows", f"width {view.width}"],
        "layers": ticks,
        "variants": variant_names,
        "anisotropy": _anisotropy(measured, asked, raw),
        "coloured": f"Colours show {flags.by}." if flags.by else f"Colours are the clusters of raw layer {ticks[-1]}.",
        "maps": maps,
        "sheets": sheets,
    }
    return _write(
        path,
        data,
        [*(sense_maps.map_sheet(one, ticks, variant_names, view.model.name) for one in maps), *sheets],
        names,
    )


def _write(
    path: Location, data: Mapping[str, object], drawn: Sequence[Sheet], names: Sequence[Sequence[Location]]
) -> Location:
    """The page, and the figures that have `names`."""
    with writing(path) as draft:
        draft.write_bytes(render_page({"palette": PALETTE, **data}).encode())
    for sheet, files in zip(drawn, names, strict=False):
        for file in files:
            draw(sheet, file)
    return path


def _load(results: object) -> list[object]:
    loaded = []
    for one in as_list(results):
        loaded.append(load_result(os.fspath(one)) if isinstance(one, str | os.PathLike) else one)
        if type(loaded[-1]) not in SHEETS:
            known = ", ".join(kind.__name__ for kind in SHEETS)
            raise InputError(f"The report cannot draw a {type(one).__name__}. Give a file, or one of: {known}.")
    return loaded


def _saved_geometry(
    given: Sequence[object], fingerprint: str, transforms: Sequence[str], raw: Sequence[Space]
) -> Geometry | None:
    """One that holds all that the page would measure."""
    alike = (one for one in given if isinstance(one, Geometry) and one.fingerprint == fingerprint)
    whole = (one for one in alike if {*ticks_of(raw)} <= {*ticks_of(one.layers)})
    return next((one for one in whole if {*transforms} <= one.transformed.keys()), None)


def _figure_names(folder: PathLike | None, titles: Sequence[str], *, overwrite: bool) -> list[list[Location]]:
    """The files of each figure."""
    if folder is None:
        return []
    figure_class()
    stems = [
        "-".join([f"{place:02}", *re.findall(r"\w+", title.lower()[:50])]) for place, title in enumerate(titles, 1)
    ]
    return [
        [
            check_output(locate_output(folder) / (stem + suffix), "--figures", overwrite=overwrite)
            for suffix in _FIGURE_FORMATS
        ]
        for stem in stems
    ]


def _anisotropy(measured: Geometry, transforms: Sequence[str], spaces: Sequence[Space]) -> list[list[float]]:
    """Raw and transformed, by layer."""
    variants = measured.layers, *(measured.transformed[name] for name in transforms)
    by_layer = [{place_name(one): one.anisotropy for one in variant} for variant in variants]
    return [[variant[space.name] for space in spaces] for variant in by_layer]
