"""A report as a web page: its answer, then its charts, and then the rest."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from msgspec.structs import replace

from llmtop.engine import __version__
from llmtop.engine.analysis.ledger import clock_time, seconds_of
from llmtop.engine.analysis.report_format import Phase, Report
from llmtop.engine.analysis.serving import latest_of_each
from llmtop.engine.common.redaction import shareable
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.exports import profile
from llmtop.exports.charts import COLOUR_OF_PART, Trace, bar_layout, label
from llmtop.exports.document import Chart, Document, Folded, Lines, with_text_changed
from llmtop.exports.flamegraph import Frame, frames
from llmtop.exports.summary import summary
from llmtop.tui.palette import DARK

MOST_REQUESTS = 25_000  # on the time axis. Of more, the slowest are drawn.
MANY_REQUESTS = 2000  # from which their marks are small
SHOWN_STAGES = 15
INCIDENT_COLOUR = "#d62728"


def wall_time(moment: str) -> str:
    """Give a time in ISO 8601 without its zone, so that every reader sees the server's own clock."""
    return datetime.fromisoformat(moment).replace(tzinfo=None).isoformat(" ", "milliseconds")


def details_of(request: Request, seconds: dict[str, float]) -> str:
    parts = ", ".join(f"{part} {took:.2f}" for part, took in seconds.items() if took >= 0.005)
    tokens = f"{request.prompt_tokens or '?'} in, {request.cached_tokens or 0} cached, {request.generated_tokens} out"
    miss = (
        f"<br>missed the cache at token {request.miss.position}: {request.miss.cause or 'cause unseen'}"
        if request.miss
        else ""
    )
    return f"{parts}<br>{tokens}{miss}{'<br>failed' if request.failed else ''}"


def timeline(report: Report, recording: Recording) -> Chart:
    """Draw each request at its arrival, as high as its wait and in the colour of its largest part."""
    header = recording.header
    summed = [request for sums in recording.earlier.requests.values() for request in sums.ledger.slowest]
    timed = [(request, seconds_of(request)) for request in (*summed, *latest_of_each(recording.requests))]
    timed = sorted(timed, key=lambda pair: -sum(pair[1].values()))[:MOST_REQUESTS] if clock_time(header, 0) else []
    by_part: defaultdict[str, Trace] = defaultdict(lambda: {"x": [], "y": [], "text": []})
    for request, seconds in timed:
        points = by_part[max(seconds, key=lambda part: seconds[part])]
        points["x"].append(wall_time(clock_time(header, request.arrived_ns)))
        points["y"].append(round(sum(seconds.values()), 3))
        points["text"].append(details_of(request, seconds))
    style = {"type": "scatter", "mode": "markers", "hovertemplate": "%{x}: %{y} s<br>%{text}<extra></extra>"}
    size = 3 if len(timed) > MANY_REQUESTS else 8
    traces = [
        style | by_part[part] | {"name": f"mostly {part}", "marker": {"color": colour, "size": size}}
        for part, colour in COLOUR_OF_PART.items()
        if part in by_part
    ]
    top = max((sum(seconds.values()) for _, seconds in timed), default=1)
    for number, incident in enumerate(each for each in report.incidents if each.start):
        start, end = wall_time(incident.start), wall_time(incident.end)
        words = f"{incident.slowdown:.1f} times slower: {incident.finding or 'no cause was seen'}"
        area = {"x": [start, start, end, end, start], "y": [0, top, top, 0, 0], "fill": "toself", "opacity": 0.3}
        looks = {"mode": "lines", "line": {"color": INCIDENT_COLOUR}, "text": label(words), "hoverinfo": "text"}
        traces.insert(0, area | looks | {"name": "incident", "legendgroup": "incident", "showlegend": number == 0})
    title = (
        "Requests"
        if len(timed) >= report.serving.requests
        else f"{len(timed):,} of {report.serving.requests:,} requests"
    )
    layout = {"xaxis": {"type": "date"}, "yaxis": {"title": {"text": "wait in s"}, "rangemode": "tozero"}}
    return Chart(title, traces, layout | {"showlegend": True})


def stages(name: str, phase: Phase) -> Chart:
    rows = phase.stages[:SHOWN_STAGES]
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": [label(row.name) for row in rows],
        "x": [row.ms_per_token for row in rows],
        "customdata": [f"{row.share:.1%} of the time, {row.group}, on {label(row.device)}" for row in rows],
        "marker": {"color": [DARK.group(row.group) for row in rows]},
        "hovertemplate": "%{y}: %{x:.3~f} ms<br>%{customdata}<extra></extra>",
    }
    return Chart(f"Stages of {name}", [trace] if rows else [], bar_layout(len(rows), "ms a token", "group"))


def layers(phase: Phase) -> Chart:
    rows = phase.layers
    trace = {
        "type": "bar",
        "x": [row.layer for row in rows],
        "y": [row.ms_per_token for row in rows],
        "customdata": [row.deviation for row in rows],
        "marker": {"color": [COLOUR_OF_PART["reread" if row.outlier else "decode"] for row in rows]},
        "hovertemplate": "layer %{x}: %{y:.3~f} ms, %{customdata:+.0%} from the median<extra></extra>",
    }
    layout = {"xaxis": {"title": {"text": "layer"}}, "yaxis": {"title": {"text": "ms a token"}}, "height": 260}
    return Chart("Layers of decode", [trace] if rows else [], layout)


def boxes(path: str, name: str, frame: Frame) -> Iterator[tuple[str, str, str, float, str]]:
    """Give each box's id, its parent's, its name, the milliseconds that none of its children has, and its colour."""
    own_ns = max(0, frame.ns - sum(child.ns for child in frame.children.values()))
    yield path, path.rpartition("/")[0], label(name), round(own_ns / 1e6, 4), frame.colour
    for number, (child_name, child) in enumerate(frame.children.items()):
        if child.ns:
            yield from boxes(f"{path}/{number}", child_name, child)


def flame_graph(report: Report, recording: Recording) -> Chart:
    root = frames(report, recording)
    ids, parents, names, values, colours = zip(*boxes("0", "all", root), strict=True)
    trace = {
        "type": "icicle",
        "ids": ids,
        "parents": parents,
        "labels": names,
        "values": values,
        "marker": {"colors": colours, "line": {"width": 0.3}},
        "tiling": {"orientation": "v", "flip": "y"},
        "hovertemplate": "%{currentPath}%{label}: %{percentRoot:.1%}<extra></extra>",
    }
    return Chart("Flame graph, in which a click zooms in", [trace] if root.ns else [], {"height": 280})


def document(report: Report, recording: Recording) -> Document:
    """Lay out a page to share: it has no home folder and no secret."""
    report = replace(report, source=replace(report.source, url=None))
    if report.source.kind == "own":
        answer = summary(report, full=True)
        rest = profile.own_details(report)
    else:
        answer = [*profile.server_answer(report), timeline(report, recording)]
        rest = [*profile.server_figures(report), *profile.server_details(report)]
        rest.append(profile.notes(report, rest))
    charts = [stages(name, phase) for name, phase in reversed(report.measured_phases().items())]
    charts += [layers(report.decode), flame_graph(report, recording)]
    closing = Lines("", [f"Written by llmtop {__version__}."])
    parts = [*answer, profile.assertions(report), *charts, Folded(profile.REST, rest), closing]
    return with_text_changed(parts, shareable)
