"""Put the report's data, its script and plotly.js into one HTML file."""

import base64
import hashlib
from importlib.resources import files
from string import Template

from layertap.output.serialise import to_json
from layertap_engine.system.extras import require

_SCRIPTS = ("elements.js", "charts.js", "sense_map.js", "page.js")


def plotly_script() -> str:
    script: str = require("plotly.offline", "The report draws with Plotly", "plot").get_plotlyjs()
    return script


def render_page(data: object) -> str:
    """Text reaches the page only as JSON, which the script sets as text. The policy lets nothing else run or load."""
    assets = files(__package__) / "assets"
    scripts = {"plotly": plotly_script(), "script": "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)}
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts.values())
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        scripts,
        allowed=" ".join(f"'sha256-{digest}'" for digest in digests),
        style=(assets / "page.css").read_text("utf-8"),
        data=to_json(data).replace("<", "\\u003c"),
    )
