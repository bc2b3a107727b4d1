"""Judges whether a server's clients waited longer or less, for the same work."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llmtop.engine.analysis.diff.diff_format import PhaseChange, WaitChange
from llmtop.engine.analysis.diff.sampling import cut_into_pieces, ns_per_token, times_of_polls
from llmtop.engine.analysis.intervals import TimeRatio, margin_of_difference, margin_of_mean, student_t
from llmtop.engine.analysis.ledger import Ledger, as_waits, client_waits, crowding, seconds_of
from llmtop.engine.analysis.report import Analysis
from llmtop.engine.records.requests import Request

ALIKE = 1.2  # the largest ratio of two lengths, or of two numbers of clients, that counts as the same traffic
FEW_TOKENS = 16  # Lengths that differ by no more are alike, whatever their ratio.
FEW_REQUESTS = 4  # Fewer than these borrow the scatter of the other side.
USUAL_PROMPT_COST = 0.1  # of a prompt's token, against a generated one


class Felt(NamedTuple):
    """The traffic of one side, and its wait. Lengths and seconds are for each request that was answered."""

    requests: int
    has_failures: bool
    prompt_tokens: float
    new_tokens: float  # of the prompt, that the server had never computed
    generated_tokens: float
    most_at_once: int
    seconds: dict[str, float]  # by the ledger's part
    timed: Sequence[Request]

    @property
    def wait_s(self) -> float:
        return sum(self.seconds.values())


def felt_on(side: Analysis) -> Felt | None:
    """Give None where the clients' wait, or their number of requests, was not seen."""
    served = side.report.serving
    clients = client_waits(side.stream.readings)
    count = served.requests or (clients.streams if clients else 0)
    if not side.report.waits or not side.report.waits.total_s or not count:
        return None
    ledger = Ledger(side.stream)
    answered = max(1, count - (served.failed or 0))
    prompt_tokens = served.prompt_tokens or 0
    new_tokens = prompt_tokens - (served.cached_tokens or 0) - ledger.sums.reread_tokens.total()
    timed = [request for request in ledger.requests if request.started_ns is not None and request.ended_ns]
    by_readings = side.report.symptoms.most_clients if side.report.symptoms else 0
    return Felt(
        requests=count,
        has_failures=bool(served.failed),
        prompt_tokens=prompt_tokens / count,
        new_tokens=max(0, new_tokens) / count,
        generated_tokens=(served.generated_tokens or 0) / answered,
        most_at_once=crowding(timed, 1)[1] if timed and not ledger.has_late_arrivals else by_readings,
        seconds={part: seconds / answered for part, seconds in ledger.seconds.items()},
        timed=timed,
    )


def are_alike(a: float, b: float, least_difference: float = FEW_TOKENS) -> bool:
    return abs(a - b) <= least_difference or max(a, b) <= ALIKE * min(a, b)


def have_like_requests(a: Felt, b: Felt) -> bool:
    """A client that stops trimming its history sends longer prompts, with as many new tokens. That is like traffic."""
    if a.has_failures or b.has_failures:  # Those were cut short, so their lengths say nothing of what was asked.
        return are_alike(a.requests, b.requests, 0)
    has_like_prompts = are_alike(a.prompt_tokens, b.prompt_tokens) or are_alike(a.new_tokens, b.new_tokens)
    return has_like_prompts and are_alike(a.generated_tokens, b.generated_tokens, FEW_TOKENS / 4)


def work_of(request: Request, prompt_cost: float) -> float:
    """Give what a request asks for, in generated tokens."""
    reread = request.miss.reread_tokens if request.miss else 0
    new_tokens = max(0, (request.prompt_tokens or 0) - (request.cached_tokens or 0) - reread)
    return max(1, prompt_cost * new_tokens + request.generated_tokens)


def scatter_of(side: Felt, prompt_cost: float) -> list[float]:
    """Give how far each request's wait lies from that which its work would explain, as a share of the mean wait."""
    waits = [sum(seconds_of(request).values()) for request in side.timed]
    works = [work_of(request, prompt_cost) for request in side.timed]
    if not sum(waits):
        return []
    per_work = sum(waits) / sum(works)
    mean_wait = statistics.fmean(waits)
    return [(wait - per_work * work) / mean_wait for wait, work in zip(waits, works, strict=True)]


def margins_of_traffic(a: Felt, b: Felt, prompt_cost: float) -> Iterator[float]:
    """Give how far each side's wait for a unit of work might differ with other requests of the same clients.

    A very slow server answers few requests, which say little of their scatter. It is then taken to be at least the
    other side's.
    """
    scatters = [scatter_of(side, prompt_cost) for side in (a, b)]
    freedom = sum(len(scatter) - 1 for scatter in scatters)
    for scatter in scatters:
        if len(scatter) >= FEW_REQUESTS or not all(scatters) or freedom < 1:
            yield margin_of_mean(scatter)
        else:
            deviation = max(statistics.stdev(each) for each in scatters if len(each) > 1)
            yield student_t(min(freedom, FEW_REQUESTS - 1)) * deviation / math.sqrt(len(scatter))


def log_paces(side: Analysis) -> list[float]:
    """Give the logarithm of a pass's time in some pieces of the decoding. Their scatter is the machine's noise."""
    steps = [step for step in side.steps["decode"] if not step.is_disturbed]
    usual_size = statistics.mode(step.tokens for step in steps) if steps else 0
    usual = [step for step in steps if step.tokens == usual_size]
    times = [ns_per_token(piece) for piece in cut_into_pieces(usual)] or times_of_polls(side).get("decode", [])
    return [math.log(time) for time in times if time]


def traffic_in_words(side: Felt) -> str:
    lengths = f"{side.prompt_tokens:,.0f} prompt and {side.generated_tokens:,.0f} generated tokens"
    return f"{side.requests:,} requests of {lengths}, up to {max(1, side.most_at_once)} at once"


def judge_wait(a: Analysis, b: Analysis, threshold: float, drift: float) -> tuple[PhaseChange, WaitChange] | None:
    """Compare the wait of a request. With like traffic, only the machine's noise and drift make that uncertain.

    With other lengths, each side's wait is divided by its work, and the scatter among requests counts too.
    """
    felt_a, felt_b = felt_on(a), felt_on(b)
    if felt_a is None or felt_b is None:
        return None
    ratio = felt_b.wait_s / felt_a.wait_s
    noise = margin_of_difference(log_paces(a), log_paces(b))
    margins = [math.log1p(drift), math.log1p(drift) if math.isinf(noise) else noise]
    has_like_requests = have_like_requests(felt_a, felt_b)
    if not has_like_requests:
        prefill, decode = a.report.prefill.tok_s, a.report.decode.tok_s
        cost = decode / prefill if prefill and decode else USUAL_PROMPT_COST
        work_a, work_b = (max(1, cost * side.new_tokens + side.generated_tokens) for side in (felt_a, felt_b))
        ratio *= work_a / work_b
        margins += margins_of_traffic(felt_a, felt_b, cost)
    times = TimeRatio(ratio, math.hypot(*margins))
    verdict = times.verdict(threshold)
    clients_a, clients_b = max(1, felt_a.most_at_once), max(1, felt_b.most_at_once)
    has_like_crowds = are_alike(clients_a, clients_b, 0)
    if not has_like_crowds and verdict != ("faster" if clients_b > clients_a else "slower"):
        verdict = "inconclusive"  # The number of clients alone could explain it.
    names_a, names_b = ([finding.name for finding in side.report.findings] for side in (a, b))
    phase = PhaseChange(
        name="wait",
        ratio=ratio,
        interval=times.interval,
        most_ratio=times.interval[1] if times.interval else None,
        smallest_detectable_change=times.smallest_detectable_change(threshold),
        verdict=verdict,
    )
    return phase, WaitChange(
        a=as_waits(felt_a.seconds),
        b=as_waits(felt_b.seconds),
        is_same_traffic=has_like_requests and has_like_crowds,
        traffic=(traffic_in_words(felt_a), traffic_in_words(felt_b)),
        findings_that_went=[name for name in names_a if name not in names_b],
        findings_that_came=[name for name in names_b if name not in names_a],
    )
