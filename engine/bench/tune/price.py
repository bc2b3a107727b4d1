"""Measures what a winner may cost besides its gain: the first token of a cold prompt, decode, and memory."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from llmtop.engine.bench.load.traffic import Level
from llmtop.engine.bench.tune.measuring import Meter
from llmtop.engine.bench.tune.server import Started
from llmtop.engine.bench.tune.tuning_format import Price
from llmtop.engine.meters.devices import DeviceMeter
from llmtop.engine.servers.meters import ServerMeters

COLD_PROMPT_TOKENS = (128, 2048)  # the shortest and the longest
COLD_PROMPT_SHARE = 0.01  # of the budget, that the user's command may take for it
ANSWER_TOKENS = 24
LEAST_LOSS = 1.05


class Sample(NamedTuple):
    """The figures of one start of a server. In each, more is worse."""

    cold_ttft_ms: float | None
    tpot_ms: float | None
    peak_memory_mb: float | None


def cold_prompt_tokens(prefill_tok_s: float | None, budget_s: float, context: int) -> int:
    """Choose a prompt that is as long as the budget and the context allow."""
    shortest, longest = COLD_PROMPT_TOKENS
    affordable = round((prefill_tok_s or 0) * budget_s * COLD_PROMPT_SHARE)
    return min(max(shortest, min(longest, affordable)), (context or 2 * longest) // 2)


def peak_memory_mb(pid: int) -> float | None:
    """Give the largest size that a server's processes have had, and add what they hold on GPUs."""
    total = 0
    with suppress(psutil.Error):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            meters = ServerMeters()
            meters.follow(process.pid)
            counters, _ = meters.sample(is_busy=False)
            total += (counters.peak_rss or counters.rss or 0) if counters else 0
            devices = DeviceMeter(process.pid).sample(is_busy=False)
            total += sum(device.process_bytes or 0 for device in devices if device.name != "CPU")
    return total / 1e6 or None


def take_sample(meter: Meter, server: Started, prompt_tokens: int, deadline: float) -> Sample:
    """Send one cold prompt to a server that has had its load, so that its memory is at its peak."""
    prompts = meter.calibrated(server, deadline).prompts(prompt_tokens, ANSWER_TOKENS)
    (exchange,) = meter.send(server, prompts, Level(concurrency=1), 1, deadline).exchanges
    return Sample(exchange.ttft_ms, exchange.tpot_ms, peak_memory_mb(server.process.pid))


def prices_of(original: Sequence[Sample], winner: Sequence[Sample]) -> list[Price]:
    """Compare the medians. A figure got worse only if it did so in every pair."""
    prices = []
    for name in Sample._fields:
        pairs = [(getattr(before, name), getattr(after, name)) for before, after in zip(original, winner, strict=False)]
        if pairs := [(before, after) for before, after in pairs if before and after]:
            baseline, best = (statistics.median(side) for side in zip(*pairs, strict=True))
            is_worse = best > LEAST_LOSS * baseline and all(after > before for before, after in pairs)
            prices.append(Price(name=name, baseline=baseline, winner=best, is_worse=is_worse))
    return prices
