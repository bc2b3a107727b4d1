"""Speed, latency and hotspots of the steps of one phase."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from engine.analysis.devices import device_shares
from engine.analysis.focus import in_focus
from engine.analysis.hotspots import by_label, gather, hotspots, layer_rows
from engine.analysis.results import Latency, Phase
from engine.analysis.totals import Totals, ratio
from engine.records.header import Header
from engine.records.steps import Step

PERCENTILES = (50, 95, 99)


def undisturbed(header: Header, steps: Sequence[Step]) -> Sequence[Step]:
    """Pick the steps that speeds are taken from: those that neither stepping nor tracing slowed, if there are any."""
    steps = [step for step in steps if not step.is_disturbed] or steps
    if header.engine.tracing_is_free:
        return steps
    return [step for step in steps if step.stage_ns is None] or steps


def by_run(steps: Iterable[Step]) -> list[list[Step]]:
    """Group steps by their run, in the order in which the runs began."""
    runs = defaultdict(list)
    for step in steps:
        runs[step.run].append(step)
    return list(runs.values())


def shares_passes(steps: Iterable[Step]) -> bool:
    """Whether a pass served several requests. Its `run` is then only the oldest one's id, and groups nothing."""
    return any(len(step.spans) > 1 for step in steps)


def count_runs(steps: Iterable[Step]) -> int:
    """Count the runs of llmtop's own loop, or the requests of a server, that had tokens in some steps."""
    return len({span.request for step in steps for span in step.all_spans})


def tokens_per_second(steps: Sequence[Step]) -> float | None:
    return ratio(sum(step.tokens for step in steps), sum(step.wall_ns for step in steps), 1e9)


def latency(milliseconds: Iterable[float]) -> Latency:
    """Summarize some times. Without any, each figure is None."""
    ms = sorted(milliseconds)
    if not ms:
        return Latency()
    p50, p95, p99 = (ms[math.ceil(percent * len(ms) / 100) - 1] for percent in PERCENTILES)
    # The 99th percentile of fewer than 100 samples is just their maximum.
    too_few = [f"p{percent}" for percent in PERCENTILES if len(ms) * (100 - percent) < 100]
    return Latency(
        mean=statistics.fmean(ms),
        min=ms[0],
        p50=p50,
        p95=p95,
        p99=p99,
        max=ms[-1],
        samples=len(ms),
        too_few_for=too_few,
    )


def describe_phase(
    header: Header, steps: Sequence[Step], totals: Totals, focus: str = "all", *, is_brief: bool = False
) -> Phase:
    """Work out the figures of the steps of one phase. `totals` are those of the same steps.

    A brief description has no rows for groups and layers, which take half of the time and which no finding reads.
    """
    if not steps:
        return Phase()
    timed = undisturbed(header, steps)
    runs = [speed for run in by_run(timed) if (speed := tokens_per_second(run))]
    if shares_passes(timed):
        runs = []
    own_share = totals.own_share
    forward_times = (step.wall_ns * own_share - step.sample_ns for step in timed)
    forward_ns = sum(ns for ns in forward_times if ns > 0)
    size = float(totals.bytes.sum())
    flops = float(totals.flops.sum())
    timed_tokens = sum(step.tokens for step in timed)
    speed = ratio(timed_tokens, sum(step.wall_ns for step in timed), 1e9)
    own_speed = ratio(speed, own_share) or 0
    spans = [span for step in steps for span in step.all_spans]
    groups = {} if is_brief else gather(totals, lambda s: str(s.group), lambda s: in_focus(s, focus))
    return Phase(
        tokens=sum(step.tokens for step in steps),
        generated_tokens=sum(span.kept for span in spans if span.generated),
        passes=len(steps),
        traced_tokens=totals.tokens,
        total_ms=sum(step.wall_ns for step in steps) / 1e6,
        first_position=min(span.position for span in spans),
        last_position=max(span.position + (span.tokens or 1) - 1 for span in spans),
        tok_s=speed,
        forward_tok_s=ratio(timed_tokens, forward_ns, 1e9),
        runs_tok_s=runs,
        tok_s_mean=statistics.fmean(runs) if runs else None,
        tok_s_deviation=statistics.stdev(runs) if len(runs) > 1 else None,
        latency_ms=latency(step.wall_ns / 1e6 for step in timed),
        stages=hotspots(totals, by_label(totals, focus), header.peaks),
        groups=hotspots(totals, groups, header.peaks),
        layers=[] if is_brief else layer_rows(totals, focus),
        unattributed_share=totals.unattributed_share,
        device_shares=device_shares(totals),
        bytes_per_token=ratio(size, totals.tokens),
        intensity=ratio(flops, size),
        gb_s=ratio(size * own_speed, totals.tokens, 1e-9),
        gflop_s=ratio(flops * own_speed, totals.tokens, 1e-9),
    )
