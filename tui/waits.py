"""The ledger in words and in colour, for the dashboard and the reports."""

from collections.abc import Mapping

from rich.text import Text

from llmtop.engine.analysis.findings.waiting import place_of
from llmtop.engine.analysis.ledger import waits_of
from llmtop.engine.analysis.wording import in_seconds
from llmtop.engine.records.requests import Request
from llmtop.engine.stream.messages import Difference
from llmtop.tui.palette import Palette

# Each part has a glyph of its own, so that a bar can be read without colours.
GLYPH_OF_PART = {"load": "▚", "queue": "░", "reread": "▓", "prefill": "▒", "stalled": "▞", "decode": "█", "unseen": "·"}
GROUP_OF_PART = {
    "load": "norm",
    "queue": "outside",
    "reread": "sample",
    "prefill": "mlp",
    "stalled": "head",
    "decode": "attn",
    "unseen": "other",
}
WORDS_OF_PART = {
    "load": "while the model loaded",
    "queue": "in the queue",
    "reread": "reading again what the server had read before",
    "prefill": "reading its prompt",
    "stalled": "waiting for other requests' prompts",
    "decode": "generating",
    "unseen": "that llmtop could not see",
}
LEAST_NAMED_SHARE = 0.05  # of a request's time


def cells_by_part(seconds: Mapping[str, float], width: int) -> dict[str, int]:
    """Share out a bar's cells, so that they add up to its width."""
    total = sum(seconds.values())
    cells = {}
    so_far = 0.0
    for part, its_seconds in seconds.items():
        start = round(so_far / total * width)
        so_far += its_seconds
        cells[part] = round(so_far / total * width) - start
    return cells


def ledger_bar(seconds: Mapping[str, float], width: int, palette: Palette) -> Text:
    """Draw seconds by part as one bar."""
    cells = cells_by_part(seconds, width)
    return Text.assemble(
        *((GLYPH_OF_PART[part] * count, palette.group(GROUP_OF_PART[part])) for part, count in cells.items())
    )


def legend_entries(seconds: Mapping[str, float], palette: Palette) -> list[Text]:
    """Name the parts that round to a percent or more, the largest first."""
    total = sum(seconds.values())
    return [
        Text.assemble((GLYPH_OF_PART[part], palette.group(GROUP_OF_PART[part])), f" {part} {its_seconds / total:.0%}")
        for part, its_seconds in sorted(seconds.items(), key=lambda item: -item[1])
        if its_seconds >= total / 200
    ]


def why_it_took_so_long(request: Request) -> str:
    """Say where one request's time went."""
    waits = waits_of(request)
    largest = sorted(waits.by_part().items(), key=lambda item: -item[1])
    named = [
        f"{in_seconds(seconds)} {WORDS_OF_PART[part]}"
        for part, seconds in largest
        if seconds >= LEAST_NAMED_SHARE * waits.total_s
    ]
    if not named:
        return "It began and ended between two polls."
    verb = "failed after" if request.failed else "took" if request.ended_ns else "has taken"
    sentence = f"It {verb} {in_seconds(waits.total_s)}: {', '.join(named)}."
    if miss := request.miss:
        sentence += f" It missed the cache at {place_of(miss)}" + (f" ({miss.cause})." if miss.cause else ".")
    return sentence


def difference_lines(difference: Difference) -> list[str]:
    """Show the words at which a prompt differs from an earlier one, each text on one line."""
    return [
        f"Request {difference.request} differs from an earlier prompt:",
        f"  before: {' '.join(difference.earlier.split())}",
        f"  now:    {' '.join(difference.now.split())}",
    ]
