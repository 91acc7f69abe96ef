"""Write the report's HTML file: its data, the scripts in assets/ that show the data, and Plotly."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template

from layertap.output.axes import Axis, bands_of, path_of, value_limits
from layertap.output.files import writing
from layertap.output.results import to_json
from layertap.output.sheet import Chart, Heatmap, LineChart, Scatter, Sheet
from layertap.output.styles import Style, legend_of, styles_of
from layertap.output.values import values_table
from layertap_engine.storage.locations import Location
from layertap_engine.system.errors import require
from .headings import file_stem

_SCRIPTS = ("elements", "tables", "legend", "charts", "saving", "sheets", "map_view", "map_tip", "sense_map", "page")


def plotly_script() -> str:
    script: str = require("plotly.offline", "The report draws with Plotly", "plot").get_plotlyjs()
    return script


def write_page(
    path: Location,
    title: str,
    facts: Sequence[str],
    sheets: Sequence[Sheet],
    senses: Mapping[str, object] | None = None,
) -> None:
    """Write a page with a section for the sense maps, if `senses` holds any, and a section for each sheet.

    Users' text reaches the page only as JSON, which the scripts insert as text. The page's content security policy
    lets only the two scripts run, by their hashes, and lets nothing load.
    """
    sections = [_section_data(sheet, number) for number, sheet in enumerate(sheets, 1)]
    data = {"title": title, "facts": facts, "senses": senses, "sheets": sections}
    assets = resources.files(__package__) / "assets"
    own_script = "\n".join((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    scripts = {"plotly": plotly_script(), "script": own_script}
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts.values())
    page = Template((assets / "page.html").read_text("utf-8")).substitute(
        scripts,
        allowed=" ".join(f"'sha256-{digest}'" for digest in digests),
        style=(assets / "page.css").read_text("utf-8"),
        data=to_json(data).replace("<", "\\u003c"),
    )
    with writing(path) as draft:
        draft.write_bytes(page.encode())


def _section_data(sheet: Sheet, number: int) -> dict[str, object]:
    styles = styles_of(sheet.charts)
    stem = file_stem(number, sheet.title)
    charts = [
        _chart_data(chart, own_styles) | {"file": f"{stem}-{file_stem(place, chart.title)}"}
        for place, (chart, own_styles) in enumerate(zip(sheet.charts, styles, strict=True), 1)
    ]
    facts = list(sheet.facts.items())
    return vars(sheet) | {"facts": facts, "charts": charts, "legend": legend_of(styles)}


def _chart_data(chart: Chart, styles: Sequence[Style]) -> dict[str, object]:
    """Return the chart's fields, and all that a saved figure would work out from them."""
    data = vars(chart) | {"styles": styles, "table": values_table(chart)}
    match chart:
        case LineChart():
            axis = Axis.to_scale(chart.ticks)
            lines = [{"path": path_of(line, axis), "bands": bands_of(line, axis)} for line in chart.lines]
            levels = list(chart.levels.values())
            return data | {"lines": lines, "levels": levels, "x_axis": axis, "y_limits": value_limits(chart)}
        case Heatmap():
            return data | {"x_axis": Axis.evenly_spaced(chart.x_ticks), "y_axis": Axis.evenly_spaced(chart.y_ticks)}
        case Scatter():
            return data
