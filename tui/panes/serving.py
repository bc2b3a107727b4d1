"""A server's load, latency and throughput, as its clients see them."""

from rich.text import Text

from llmtop.engine.analysis.report_format import Latency
from llmtop.engine.analysis.wording import counted
from llmtop.tui.glyphs import gauge, graph, labelled, those_that_fit
from llmtop.tui.moment import Moment
from llmtop.tui.palette import Palette
from llmtop.tui.panes.base import Pane
from llmtop.tui.text import figure, number, percent

LABEL_WIDTH = 7


def latency_line(name: str, ms: Latency, width: int, palette: Palette) -> Text:
    parts = [labelled(f"{name:<{LABEL_WIDTH}}p50", figure(ms.p50, "ms"), palette)]
    if ms.samples:
        parts += [labelled("p95", figure(ms.p95), palette), labelled("max", figure(ms.max), palette)]
    return those_that_fit(parts, width)


def share_line(name: str, part: int | None, whole: int | None, width: int, palette: Palette) -> Text:
    share = part / whole if whole and part is not None else None
    label = labelled(f"{name:<{LABEL_WIDTH - 1}}", f"{percent(share):<5}", palette)
    return Text.assemble(label, gauge(share, width - label.cell_len, palette.accent, palette))


class Serving(Pane):
    """Sums up the requests that the history holds."""

    TITLE = "Serving"
    NEEDS = ("requests",)
    TERMS = ("queued", "output tokens", "TTFT", "TPOT", "p50, p95, p99", "cached", "drafts")
    IS_QUICK = True

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        palette = moment.palette
        stream = moment.window.stream
        served = moment.window.served
        counters = [reading.server for reading in stream.readings if reading.server]
        running = counters[-1].running if counters else None
        queued = counters[-1].queued if counters else None
        load = [labelled("running", number(running, 0), palette)]
        if queued is not None:
            load.append(labelled("queued", number(queued, 0), palette))
        output = Text.assemble(
            (f"{'output':<{LABEL_WIDTH}}", palette.dim),
            (figure(served.output_tok_s, "tok/s"), f"bold {palette.accent}"),
        )
        lines = [
            those_that_fit(load, width),
            output,
            latency_line("TTFT", served.ttft_ms, width, palette),
            latency_line("TPOT", served.tpot_ms, width, palette),
            share_line("cached", served.cached_tokens, served.prompt_tokens, width, palette),
        ]
        if served.drafted_tokens:
            lines.append(share_line("drafts", served.accepted_tokens, served.drafted_tokens, width, palette))
        if len(lines) > height:
            lines[:2] = [those_that_fit([output, *load], width, " ")]
        self.footnote = f"last {counted(served.requests, 'request')}" if served.requests else ""
        if height <= len(lines) + 1:
            return lines
        rows = graph([counter.running or 0 for counter in counters], width, height - len(lines))
        return [*(Text(row, palette.shade(palette.phase("decode"), 0.7)) for row in rows), *lines]
