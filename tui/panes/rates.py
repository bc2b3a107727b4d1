"""The speed of a server that is watched from outside, second by second."""

import math
from collections.abc import Sequence

from rich.text import Text

from llmtop.engine.records.readings import Counted, PolledProgress, Reading, ServerCounters
from llmtop.tui.glyphs import gauge, graph, labelled
from llmtop.tui.moment import Moment
from llmtop.tui.palette import Palette
from llmtop.tui.panes.base import Pane
from llmtop.tui.text import figure, percent

LABEL_WIDTH = 15
SHARE_WIDTH = 5
READINGS_IN_A_GRAPH = 40  # at least, if it is wide enough to give each several columns


def columns_a_reading(width: int) -> int:
    return max(1, (width - LABEL_WIDTH) // READINGS_IN_A_GRAPH)


def readings_that_fit(moment: Moment, width: int) -> list[Reading]:
    count = math.ceil((width - LABEL_WIDTH) / columns_a_reading(width))
    return moment.window.stream.readings[-max(1, count) :]


def per_second(tokens: int | None, ns: int | None) -> float:
    return tokens / ns * 1e9 if tokens and ns else 0.0


def decode_rate(reading: Reading) -> float:
    """Give the speed of all slots together, from the polls if they caught the slots decoding, or else from counters."""
    server = reading.server or ServerCounters()
    if server.progress and server.progress.decode_ns:
        return per_second(server.progress.decoded_tokens, server.progress.decode_ns)
    counted = server.counted or Counted()
    is_alone = (server.running or 0) <= 1  # A server's own time is summed over its requests, so it suits only one.
    is_sparse = server.slots is not None  # llama-server's counters are seldom read, so they may cover many readings.
    ns = counted.generation_ns if (is_alone or is_sparse) and counted.generation_ns else reading.since_ns
    return per_second(counted.generated_tokens, ns)


def prefill_rates(readings: Sequence[Reading]) -> list[float]:
    """A prompt advances by whole batches, so a batch's speed also stands for the readings that waited for it."""
    rates: list[float] = []
    waits_ns: list[int] = []
    for reading in readings:
        server = reading.server or ServerCounters()
        counted = server.counted or Counted()
        progress = server.progress or PolledProgress()
        if counted.timed_prompt_tokens is not None:
            rate = per_second(counted.timed_prompt_tokens, counted.prompt_ns or reading.since_ns)
        elif counted.prompt_tokens:
            rate = per_second(counted.prompt_tokens, counted.prompt_ns or reading.since_ns)
        else:
            rate = per_second(progress.prefilled_tokens, progress.prefill_ns + sum(waits_ns))
        rates.append(rate)
        if progress.prefill_ns and not rate:
            waits_ns.append(progress.prefill_ns)
        else:
            rates[-1 - len(waits_ns) :] = [rate] * (len(waits_ns) + 1)
            waits_ns = []
    return rates


def labelled_graph(
    labels: Sequence[Text], values: Sequence[float], top: float, colour: str, size: tuple[int, int], palette: Palette
) -> list[Text]:
    """Draw a graph that fades towards its foot, with a column of labels on its left."""
    width, height = size
    lines = []
    columns = [value for value in values for _ in range(columns_a_reading(width))]
    for y, row in enumerate(graph(columns, width - LABEL_WIDTH, height, top)):
        label = labels[y] if y < len(labels) else Text()
        drawn = Text(row, palette.shade(colour, 1 - 0.6 * y / height))
        if y == height - 1:
            drawn.plain = row.replace(" ", "⣀" if height > 1 else "▁")
            for x in (x for x, cell in enumerate(row) if cell == " "):
                drawn.stylize(palette.faint, x, x + 1)
        lines.append(Text.assemble(label, " " * (LABEL_WIDTH - label.cell_len), drawn))
    return lines


def rate_graph(
    phase: str, rates: list[float], mean: float | None, size: tuple[int, int], palette: Palette
) -> list[Text]:
    """Graph one phase's speeds, beside the latest, the mean and the highest."""
    _, height = size
    colour = palette.phase(phase)
    top = max(rates, default=0)
    latest = rates[-1] if rates else 0
    now = Text.assemble((figure(latest), f"bold {colour}"), " tok/s") if latest else Text("–", palette.dim)
    labels = [Text(phase, colour), now] if height > 1 else [now]
    labels += [labelled(name, figure(rate), palette) for name, rate in (("mean", mean), ("max ", top)) if rate]
    return labelled_graph(labels, rates, top, colour, size, palette)


class Rates(Pane):
    """Shows the decode and prefill rates of each reading, and how near this machine's limit the server decodes."""

    TITLE = "Speed"
    NEEDS = ("rates",)
    TERMS = ("decode", "prefill", "tok/s", "limit")
    IS_QUICK = True

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        palette = moment.palette
        report = moment.window.judged
        readings = readings_that_fit(moment, width)
        limit = self.limit(moment, width)
        room = max(2, height - len(limit))
        prefill_height = max(1, room * 2 // 5)
        decode = [decode_rate(reading) for reading in readings]
        self.footnote = f"last {sum(reading.since_ns for reading in readings) / 1e9:.0f} s"
        return [
            *rate_graph("decode", decode, report.decode.tok_s, (width, room - prefill_height), palette),
            *rate_graph("prefill", prefill_rates(readings), report.prefill.tok_s, (width, prefill_height), palette),
            *limit,
        ]

    def limit(self, moment: Moment, width: int) -> list[Text]:
        """Give a gauge of the speed against this machine's limit, or no line if that is not known."""
        palette = moment.palette
        roof = moment.window.judged.roofline
        if not roof.efficiency:
            return []
        label = labelled("limit", f"{figure(roof.ceiling_tok_s, 'tok/s')} ", palette)
        meter = gauge(roof.efficiency, width - label.cell_len - SHARE_WIDTH, palette.accent, palette)
        return [Text.assemble(label, meter, percent(roof.efficiency).rjust(SHARE_WIDTH))]
