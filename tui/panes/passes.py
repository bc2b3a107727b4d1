"""The passes of one request, as the rows of a table."""

from collections.abc import Sequence

from rich.text import Text

from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import Span, Step
from llmtop.tui.glyphs import bar, fit
from llmtop.tui.moment import Moment
from llmtop.tui.palette import Palette
from llmtop.tui.text import figure, printable

FIGURES_WIDTH = 30
LEAST_WIDTH_FOR_BARS = 70


def passes_of(request: Request, moment: Moment) -> list[Step]:
    """Find the remembered passes from a request's first to its last, with those between that it had to wait for."""
    steps = (entry.step for entry in (*moment.window.everything, *moment.ahead))
    since = [step for step in steps if step.model == request.model and step.at_ns >= request.arrived_ns]
    own = [place for place, step in enumerate(since) if any(span.request == request.id for span in step.spans)]
    return since[own[0] : own[-1] + 1] if own else []


def span_phase(span: Span) -> str:
    """Name what a pass did for one request."""
    return "decode" if span.generated else "prefill"


def request_name(span: Span) -> str:
    """Name the request of a span as the table of requests does."""
    return "#?" if span.request is None else f"#{span.request}"


def company(step: Step, request: int, palette: Palette) -> Text:
    """Say what else was in a pass. Prompts come first, since they are what slows it."""
    others = [span for span in step.spans if span.request != request]
    parts = [
        Text(f"{request_name(span)} prefill {span.tokens:,}", palette.phase("prefill"))
        for span in others
        if not span.generated
    ]
    if decoding := [request_name(span) for span in others if span.generated]:
        parts.append(Text(" ".join(decoding), palette.phase("decode")))
    return Text(" ").join(parts) if parts else Text("nothing", palette.dim)


def pass_table(request: Request, steps: Sequence[Step], longest_ns: int, width: int, palette: Palette) -> list[Text]:
    """Give a heading and a row for each step. The first column is left free for the cursor."""
    bar_width = (width - FIGURES_WIDTH) // 3 if width >= LEAST_WIDTH_FOR_BARS else 0
    lines = [Text(f"{'at s':>7} {'phase':<8}{'tok':>5}{'ms':>7}  {'':<{bar_width}}with", palette.dim)]
    for step in steps:
        colour = palette.phase(step.phase)
        kept = [span.kept for span in step.spans if span.request == request.id]
        tokens = Text(f"{sum(kept):>5}") if kept else Text("waits", palette.warm)
        line = Text.assemble(
            f"{max(0, step.start_ns - request.arrived_ns) / 1e9:>6.2f} ",
            (fit(printable(step.phase), 8), colour),
            tokens,
            f"{figure(step.wall_ns / 1e6):>7}  ",
            (fit(bar(step.wall_ns / longest_ns, bar_width - 1), bar_width), palette.shade(colour, 0.7)),
            company(step, request.id, palette),
        )
        line.truncate(max(1, width - 1), overflow="ellipsis")
        lines.append(line)
    return lines
