"""Says how many users a server holds, from the cells of a load test."""

from collections.abc import Sequence
from itertools import takewhile

from llmtop.engine.bench.load.traffic import Level
from llmtop.engine.bench.server_cells import GOOD_SHARE, Limits, ServerCell

COMFORTABLE = Limits(ttft_ms=2000, tpot_ms=100, are_assumed=True)  # for the count of users, where no limit is stated


def load_in_words(level: Level) -> str:
    """Give a load for a sentence, such as `4 users at a time`."""
    if level.concurrency:
        return f"{level.concurrency} {'user' if level.concurrency == 1 else 'users'} at a time"
    return f"{level.rate:g} {'request' if level.rate == 1 else 'requests'} a second"


def rule_in_words(limits: Limits) -> str:
    """Say what it takes to hold a load."""
    bounds = []
    if limits.ttft_ms:
        bounds.append(f"TTFT ≤ {limits.ttft_ms:,g} ms")
    if limits.tpot_ms:
        bounds.append(f"TPOT ≤ {limits.tpot_ms:,g} ms")
    return f"{' and '.join(bounds)} for {GOOD_SHARE:.0%} of the requests"


def capacity(cells: Sequence[ServerCell], stated: Limits, name: str) -> str | None:
    """Say how many users one server holds, at one length of prompt.

    A load that Ctrl-C cut short does not count, because its slowest requests are the ones that were lost.
    """
    limits = COMFORTABLE if stated == Limits() else stated
    measured = [cell for cell in cells if cell.whole_rounds]
    measured.sort(key=lambda cell: cell.level.concurrency or cell.level.rate or 0)
    if not measured:
        return None
    loads = [load_in_words(cell.level) for cell in measured]
    held = len(list(takewhile(lambda cell: limits.are_held(cell.exchanges), measured)))
    rule = rule_in_words(limits)
    if held == 0:
        return f"{name} does not hold {loads[0]} ({rule})."
    if held == len(loads):
        return f"{name} holds at least {loads[-1]} ({rule})."
    return f"{name} holds {loads[held - 1]}, but not {loads[held]} ({rule})."


def capacities(cells: Sequence[ServerCell], limits: Limits, servers: int) -> list[str]:
    """Give a sentence for each server and each size of prompt."""
    series: dict[tuple[str, int, int | None], list[ServerCell]] = {}
    for cell in cells:
        series.setdefault((cell.server, cell.depth, cell.prompt_tokens), []).append(cell)
    sentences = []
    for (letter, depth, length), alike in series.items():
        name = f"Server {letter}" if servers > 1 else "The server"
        if len(series) > servers:
            name += f", with prompts of {length} tokens at depth {depth},"
        if sentence := capacity(alike, limits, name):
            sentences.append(sentence)
    return sentences
