"""Speed, latency and hotspots of the steps of one phase."""

import math
import statistics
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

from llmtop.engine.analysis.devices import device_shares
from llmtop.engine.analysis.focus import in_focus
from llmtop.engine.analysis.hotspots import by_label, gather, hotspots, layer_rows
from llmtop.engine.analysis.report_format import Latency, Phase, Stamping, Stepping
from llmtop.engine.analysis.totals import Totals, ratio
from llmtop.engine.records.header import Header
from llmtop.engine.records.stamping import StampCost
from llmtop.engine.records.steps import Span, Step
from llmtop.engine.records.sums import PassSums, Times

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


def last_position(span: Span) -> int:
    return span.position + (span.tokens or 1) - 1


def tokens_per_second(steps: Sequence[Step]) -> float | None:
    return ratio(sum(step.tokens for step in steps), sum(step.wall_ns for step in steps), 1e9)


def latency(milliseconds: Iterable[float], earlier: Iterable[Times] = ()) -> Latency:
    """Summarize some times, together with earlier ones. Without any, each figure is None."""
    ms = list(milliseconds)
    earlier = [times for times in earlier if times.counts]
    counts = Counter(ms)
    for times in earlier:
        counts.update(times.counts)
    if not counts:
        return Latency()
    samples = counts.total()
    values = sorted(counts)
    ranks = list(accumulate(counts[value] for value in values))
    least = min(ms + [times.least for times in earlier])
    most = max(ms + [times.most for times in earlier])
    ranked = (values[bisect_left(ranks, math.ceil(percent * samples / 100))] for percent in PERCENTILES)
    p50, p95, p99 = (min(max(least, value), most) for value in ranked)  # Earlier times were rounded.
    return Latency(
        mean=math.fsum(ms + [times.total for times in earlier]) / samples,
        min=least,
        p50=p50,
        p95=p95,
        p99=p99,
        max=most,
        samples=samples,
        # The 99th percentile of fewer than 100 samples is just their maximum.
        too_few_for=[f"p{percent}" for percent in PERCENTILES if samples * (100 - percent) < 100],
    )


def timed_passes(
    header: Header, steps: Sequence[Step], earlier: Sequence[PassSums]
) -> tuple[Sequence[Step], Sequence[PassSums]]:
    """Pick the steps and the earlier passes that speeds are taken from. Only stepping disturbs a server's passes."""
    if any(not sums.is_disturbed for sums in earlier) or any(not step.is_disturbed for step in steps):
        steps = [step for step in steps if not step.is_disturbed]
        earlier = [sums for sums in earlier if not sums.is_disturbed]
    return undisturbed(header, steps), earlier


def describe_phase(
    header: Header,
    steps: Sequence[Step],
    totals: Totals,
    focus: str = "all",
    *,
    earlier: Sequence[PassSums] = (),
    is_brief: bool = False,
) -> Phase:
    """Work out the figures of the steps of one phase, and of its earlier passes. `totals` are those of the same.

    A brief description has no rows for groups and layers, which take half of the time and which no finding reads.
    """
    if not steps and not earlier:
        return Phase()
    timed_steps, timed_earlier = timed_passes(header, steps, earlier)
    runs = [speed for run in by_run(timed_steps) if (speed := tokens_per_second(run))]
    if earlier or shares_passes(timed_steps):
        runs = []
    every: list[Step | PassSums] = [*steps, *earlier]
    timed: list[Step | PassSums] = [*timed_steps, *timed_earlier]
    own_share = totals.own_share
    forward_times = (each.wall_ns * own_share - each.sample_ns for each in timed)
    forward_ns = sum(ns for ns in forward_times if ns > 0)
    size = float(totals.bytes.sum())
    flops = float(totals.flops.sum())
    timed_tokens = sum(each.tokens for each in timed)
    speed = ratio(timed_tokens, sum(each.wall_ns for each in timed), 1e9)
    own_speed = ratio(speed, own_share) or 0
    spans = [span for step in steps for span in step.all_spans]
    first_positions = [span.position for span in spans] + [sums.first_position for sums in earlier]
    last_positions = [last_position(span) for span in spans] + [sums.last_position for sums in earlier]
    generated = [span.kept for span in spans if span.generated] + [sums.generated_tokens for sums in earlier]
    groups = {} if is_brief else gather(totals, lambda s: str(s.group), lambda s: in_focus(s, focus))
    return Phase(
        tokens=sum(each.tokens for each in every),
        generated_tokens=sum(generated),
        passes=len(steps) + sum(sums.passes for sums in earlier),
        traced_tokens=totals.tokens,
        total_ms=sum(each.wall_ns for each in every) / 1e6,
        first_position=min(first_positions),
        last_position=max(last_positions),
        tok_s=speed,
        forward_tok_s=ratio(timed_tokens, forward_ns, 1e9),
        runs_tok_s=runs,
        tok_s_mean=statistics.fmean(runs) if runs else None,
        tok_s_deviation=statistics.stdev(runs) if len(runs) > 1 else None,
        latency_ms=latency((step.wall_ns / 1e6 for step in timed_steps), (sums.pass_ms for sums in timed_earlier)),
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


def describe_stepping(steps: Sequence[Step]) -> Stepping | None:
    """Hold each disturbed pass against the median undisturbed one of its phase and size, where there is one."""
    disturbed = [step for step in steps if step.is_disturbed]
    if not disturbed:
        return None
    alike: dict[tuple[str, int], list[int]] = {}
    for step in steps:
        if not step.is_disturbed:
            alike.setdefault((step.phase, step.tokens), []).append(step.wall_ns)
    medians = {kind: statistics.median(times) for kind, times in alike.items()}
    pairs = [(step, usual_ns) for step in disturbed if (usual_ns := medians.get((step.phase, step.tokens)))]
    slowdowns = [step.wall_ns / usual_ns for step, usual_ns in pairs if step.is_stepped]
    added_ns = max(0, sum(step.wall_ns - usual_ns for step, usual_ns in pairs))
    return Stepping(
        passes=len([step for step in steps if step.is_stepped]),
        disturbed_passes=len(disturbed),
        times_slower=statistics.median(slowdowns) if slowdowns else None,
        share_of_time=added_ns / sum(step.wall_ns for step in steps) if pairs else None,
    )


def describe_stamping(steps: Sequence[Step]) -> Stamping | None:
    """Hold the passes with a device's timestamps against their neighbours without."""
    passes = len([step for step in steps if step.is_stamped])
    if not passes:
        return None
    cost = StampCost(remembered=None)
    for step in steps:
        cost.take(step)
    decode = [step for step in steps if step.phase == "decode"]
    share = len([step for step in decode if step.is_stamped]) / max(1, len(decode))
    of_a_pass = cost.of_a_pass
    share_of_time = None if of_a_pass is None else max(0, of_a_pass) * share
    return Stamping(passes=passes, cost_of_a_pass=of_a_pass, share_of_time=share_of_time)


def stepping_notes(steps_by_phase: dict[str, list[Step]]) -> list[str]:
    """Say how the stages on devices were had, and which speeds could not be kept clear of stepping."""
    stepped = len([step for steps in steps_by_phase.values() for step in steps if step.is_stepped])
    if not stepped:
        return []
    slowed = [name for name, steps in steps_by_phase.items() if steps and all(step.is_disturbed for step in steps)]
    notes = [f"Stepping disturbed every {name} pass, so that speed includes its cost." for name in slowed]
    if len(slowed) < len([steps for steps in steps_by_phase.values() if steps]):
        notes.append(
            f"A device's time comes from undisturbed passes, and is divided among its stages as in {stepped:,} stepped."
        )
    return notes
