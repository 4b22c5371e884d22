"""Assembles the report's template, style, scripts and data into one HTML file."""

import base64
import hashlib
import json
from importlib.resources import files
from string import Template
from typing import Any

from embedding_assets.report.cards import Cards


def render(data: dict[str, Any], cards: Cards) -> bytes:
    """Return the report as one HTML page, which is not allowed to load anything else.

    The data is embedded as JSON, and the script only ever inserts it as text.
    """
    names = "page.html", "page.css", "elements.js", "marks.js", "clusters.js", "page.js"
    template, style, *scripts = (files(__package__).joinpath(n).read_text("utf-8") for n in names)
    script = "\n".join(scripts)
    everything = data | {"cards": cards.cards, "images": cards.images}
    text = json.dumps(everything, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    page = Template(template).substitute(
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=text.replace("<", "\\u003c"),
    )
    return page.encode(errors="replace")
