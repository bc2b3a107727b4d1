"""The slots, the queue and the prompt cache of a server that is watched from outside."""

from rich.text import Text

from llmtop.engine.analysis.polled import correct_by_counters
from llmtop.engine.analysis.serving import serving
from llmtop.engine.records.readings import ServerCounters
from llmtop.engine.records.recording import Recording
from llmtop.tui.glyphs import gauge, graph, labelled
from llmtop.tui.moment import Moment
from llmtop.tui.palette import Palette
from llmtop.tui.panes.base import Pane
from llmtop.tui.text import figure, percent


def meter(name: str, value: str, share: float | None, width: int, colour: str, palette: Palette) -> Text:
    """Lay out a named figure. It has a gauge if it is a share of something."""
    label = labelled(f"{name:<9}", f"{value:<8}", palette)
    return label if share is None else Text.assemble(label, gauge(share, width - label.cell_len, colour, palette))


def load_lines(server: ServerCounters, width: int, palette: Palette) -> list[Text]:
    """Lay out as much as the server tells of its slots, its queue and its KV cache."""
    lines = []
    if server.running is not None and server.slots:
        share = server.running / server.slots
        lines.append(meter("slots", f"{server.running} of {server.slots}", share, width, palette.accent, palette))
    elif server.running is not None:
        lines.append(meter("running", f"{server.running:,}", None, width, palette.accent, palette))
    elif server.slots:
        lines.append(meter("slots", f"{server.slots:,}", None, width, palette.accent, palette))
    if server.queued is not None:
        share = server.queued / max(1, server.queued + (server.running or 0))
        lines.append(meter("queued", f"{server.queued:,}", share, width, palette.warm, palette))
    elif server.connections is not None:
        lines.append(meter("clients", f"{server.connections:,}", None, width, palette.accent, palette))
    if server.cache_use is not None:
        lines.append(meter("KV cache", percent(server.cache_use), server.cache_use, width, palette.accent, palette))
    return lines


def total_lines(stream: Recording, width: int, palette: Palette) -> list[Text]:
    """Lay out what the server has done over the readings that the history holds."""
    lines = []
    served = serving(stream, with_steps=False)
    correct_by_counters(served, stream.readings)
    shares = (
        ("cached", served.cached_tokens, served.prompt_tokens),
        ("drafts", served.accepted_tokens, served.drafted_tokens),
    )
    for name, part, whole in shares:
        if whole and part is not None:
            lines.append(meter(name, percent(part / whole), part / whole, width, palette.accent, palette))
    totals = (
        ("requests", served.requests and f"{served.requests:,}"),
        ("output", served.generated_tokens and f"{served.generated_tokens:,} tokens"),
        ("TTFT", served.ttft_ms.mean and f"{figure(served.ttft_ms.mean, 'ms')} mean"),
        ("TPOT", served.tpot_ms.mean and f"{figure(served.tpot_ms.mean, 'ms')} mean"),
    )
    lines += [meter(name, str(value), None, width, palette.accent, palette) for name, value in totals if value]
    return lines


def requests_in_hand(server: ServerCounters) -> int:
    """Count the running and the queued requests. Where there are none to be seen, the clients stand in."""
    requests = (server.running or 0) + (server.queued or 0)
    return requests or server.connections or 0


class Traffic(Pane):
    """Shows the present load, and totals over the readings that the history holds. What is not known has no line."""

    TITLE = "Serving"
    NEEDS = ("polled",)
    TERMS = ("slot", "queued", "clients", "KV cache", "cached", "drafts", "output tokens", "TTFT", "TPOT")
    IS_QUICK = True

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        palette = moment.palette
        stream = moment.window.stream
        servers = [reading.server for reading in stream.readings if reading.server]
        lines = load_lines(servers[-1], width, palette) if servers else []
        lines += total_lines(stream, width, palette)
        if not lines:
            return self.say("The server tells nothing of its load.")
        if height <= len(lines):
            return lines
        load = [requests_in_hand(server) for server in servers]
        top = max([*load[-width:], *(each.slots or 1 for each in servers[-1:])], default=1)
        rows = graph(load, width, height - len(lines), top)
        return [*lines, *(Text(row, palette.shade(palette.accent, 0.6)) for row in rows)]
