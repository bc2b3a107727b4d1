"""A document as one HTML file that needs no network. Plotly draws its charts, and travels in it, compressed."""

import base64
import gzip
from collections.abc import Iterator
from importlib import resources

import jinja2
import msgspec

from llmtop.exports.charts import line_chart
from llmtop.exports.document import Chart, Document, Folded, Plot
from llmtop.exports.plain import has_content
from llmtop.tui.text import printable

TEMPLATE = "page.html"


def compressed(data: bytes) -> str:
    """Make text that the page's script unpacks. Nothing in it can end its element, whatever it holds."""
    return base64.b64encode(gzip.compress(data, compresslevel=6, mtime=0)).decode()


def shown_parts(document: Document) -> Document:
    """Leave out the empty parts, and turn each plot into a chart."""
    parts: Document = []
    for part in document:
        if isinstance(part, Plot):
            part = line_chart(part)
        if isinstance(part, Folded):
            part = Folded(part.title, shown_parts(part.parts))
        if part.traces if isinstance(part, Chart) else has_content(part):
            parts.append(part)
    return parts


def has_charts(parts: Document) -> bool:
    return any(isinstance(part, Chart) or (isinstance(part, Folded) and has_charts(part.parts)) for part in parts)


def as_html(document: Document) -> Iterator[str]:
    parts = shown_parts(document)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "text": printable,
        "kind": lambda part: type(part).__name__,
        "figure": lambda chart: compressed(msgspec.json.encode({"data": chart.traces, "layout": chart.layout})),
    }
    library = resources.files("plotly") / "package_data" / "plotly.min.js"
    template = environment.from_string((resources.files(__package__) / TEMPLATE).read_text("utf-8"))
    return template.generate(parts=parts, plotly=compressed(library.read_bytes()) if has_charts(parts) else None)
