"""The charts of a web page, as figures for Plotly. It reads some markup in any text, so all text is escaped."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from llmtop.exports.document import Chart, Plot
from llmtop.tui.text import printable

Trace = dict[str, Any]
# These can be told apart on white and on black, also without seeing red against green.
COLOUR_OF_PART = {
    "load": "#9467bd",
    "queue": "#e69f00",
    "reread": "#d55e00",
    "prefill": "#009e73",
    "stalled": "#cc79a7",
    "decode": "#3d8fd1",
    "unseen": "#8c8c8c",
}
ROW_PIXELS = 26
FRAME_PIXELS = 110  # for an axis and a legend


def label(text: str) -> str:
    return escape(printable(text), quote=False)


def bar_layout(rows: int, unit: str, mode: str) -> dict[str, Any]:
    return {
        "barmode": mode,
        "height": FRAME_PIXELS + ROW_PIXELS * rows,
        "xaxis": {"title": {"text": unit}},
        "yaxis": {"type": "category", "autorange": "reversed"},
    }


def stacked_waits(title: str, sides: Mapping[str, Mapping[str, float]], in_text: Sequence[str] = ()) -> Chart:
    """Draw a bar for each ledger, in seconds by part."""
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": part,
            "y": list(sides),
            "x": [seconds.get(part, 0) for seconds in sides.values()],
            "customdata": [seconds.get(part, 0) / (sum(seconds.values()) or 1) for seconds in sides.values()],
            "marker": {"color": colour},
            "hovertemplate": f"{part}: %{{x:,.2f}} s, %{{customdata:.0%}}<extra></extra>",
        }
        for part, colour in COLOUR_OF_PART.items()
        if any(part in seconds for seconds in sides.values())
    ]
    layout = bar_layout(len(sides) + 1, "seconds", "stack") | {"legend": {"traceorder": "normal"}}
    return Chart(title, traces, layout, in_text)


def bars(title: str, unit: str, names: Sequence[str], series: Mapping[str, Sequence[float | None]]) -> Chart:
    """Draw a row for each name, with a bar of each series. Names may repeat, so the rows go by number."""
    rows = list(range(len(names)))
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": label(name),
            "y": rows,
            "x": list(values),
            "customdata": list(map(label, names)),
            "marker": {"color": colour},
            "hovertemplate": f"%{{customdata}}: %{{x:,.3~f}} {unit}",
        }
        for (name, values), colour in zip(
            series.items(), (COLOUR_OF_PART["decode"], COLOUR_OF_PART["queue"]), strict=False
        )
        if any(values)
    ]
    layout = bar_layout(len(names) * len(series), unit, "group")
    layout["yaxis"] |= {"tickvals": rows, "ticktext": list(map(label, names))}
    return Chart(title, traces, layout)


def line_chart(plot: Plot) -> Chart:
    traces = [
        {"type": "scatter", "mode": "lines+markers", "name": label(name), "x": list(x), "y": list(y)}
        for name, (x, y) in plot.series.items()
    ]
    return Chart(
        plot.title, traces, {"xaxis": {"title": {"text": label(plot.x_label)}}, "yaxis": {"rangemode": "tozero"}}
    )
