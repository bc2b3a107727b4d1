"""`bench URL`: sends loads to servers, in interleaved rounds."""

import math
import random
import time
from collections.abc import Callable, Sequence
from itertools import cycle, product, takewhile
from string import ascii_uppercase
from typing import NamedTuple

from engine.analysis.intervals import TimeRatio
from engine.bench.leaders import find_leader
from engine.bench.load.endpoint import Endpoint
from engine.bench.load.prompts import Prompts
from engine.bench.load.streaming import Job
from engine.bench.load.traffic import Level, Traffic, calibrate, send_traffic
from engine.bench.paired import gate, paired_ratio
from engine.bench.results import Benchmark, Gate, Leader, Phase
from engine.bench.server_cells import Limits, ServerCell, answered, decode_speed, first_token_speed, output_speed
from engine.machine import this_machine
from engine.progress import Progress

COMFORTABLE = Limits(ttft_ms=2000, tpot_ms=100)  # for the count of users, where no limit is stated
GOOD_SHARE = 0.95  # of the requests, at a load that a server holds
WHOLE_PROMPT_SHARE = 0.8  # of the tokens that were asked for, below which the server has cut a prompt
SECONDS_OF_ARRIVALS = 10
WARM_UP_TOKENS = 2
LEAST_GATE_ROUNDS = 3


class LoadPlan(NamedTuple):
    """What `bench URL` was asked for."""

    endpoints: Sequence[Endpoint]
    levels: Sequence[Level]
    prompt_tokens: Sequence[int]
    depths: Sequence[int]
    output_tokens: int
    requests: int | None  # in a round of one cell
    rounds: int
    warmup: int
    jobs: Sequence[Job]  # the user's own prompts, in place of made-up ones
    limits: Limits
    timeout: float
    threshold: float | None = None  # of the gate
    budget_s: float | None = None  # likewise


def requests_for(level: Level, plan: LoadPlan) -> int:
    """By default each client sends a few, and an open loop lasts about ten seconds. Several rounds each send half."""
    if plan.requests:
        return plan.requests
    if plan.jobs:
        return max(1, len(plan.jobs) // (plan.rounds * len(plan.levels)), level.concurrency or 1)
    requests = max(8, 4 * (level.concurrency or 0), math.ceil((level.rate or 0) * SECONDS_OF_ARRIVALS))
    return requests if plan.rounds == 1 else requests // 2


def make_cells(plan: LoadPlan, progress: Progress, warnings: list[str]) -> list[ServerCell]:
    """Measure each server's tokenizer, and make a cell for each of its loads."""
    cells = []
    for letter, endpoint in zip(ascii_uppercase, plan.endpoints, strict=False):
        if plan.jobs:
            jobs = cycle(plan.jobs)
            for level in plan.levels:
                cells.append(ServerCell(letter, endpoint, level, 0, None, requests_for(level, plan), jobs))
            continue
        progress(f"Measuring the prompts of {endpoint.url}", 0, 0)
        ruler = calibrate(endpoint, plan.timeout)
        if min(plan.prompt_tokens) < ruler.tokens_of_none:
            least = f"about {ruler.tokens_of_none:.0f} tokens with its chat template"
            warnings.append(f"The shortest prompt for {endpoint.url} has {least}, so shorter ones were not sent.")
        for depth, length in product(plan.depths, plan.prompt_tokens):
            prompts = ruler.prompts(length, plan.output_tokens, depth)
            for level in plan.levels:
                requests = requests_for(level, plan)
                cells.append(ServerCell(letter, endpoint, level, depth, length, requests, prompts, prompts.prefix))
    return cells


def warm_up(cell: ServerCell, plan: LoadPlan) -> None:
    """Each client first puts the shared prefix into a slot's cache. Another cell may have pushed it out."""
    if cell.prefix:
        clients = cell.level.concurrency or 1
        times = max(1, plan.warmup)
    else:
        clients = 1
        times = 0 if cell.rounds else plan.warmup
    if times:
        prompts = Prompts(WARM_UP_TOKENS, 0, cell.prefix)
        if send_traffic(cell.endpoint, prompts, Level(clients), times * clients, plan.timeout).was_interrupted:
            raise KeyboardInterrupt


def run_rounds(cells: list[ServerCell], plan: LoadPlan, progress: Progress) -> None:
    """Each round sends every load to the servers one after the other, in random order."""
    total = plan.rounds * sum(cell.requests for cell in cells)
    done = 0
    began_at = time.monotonic()

    def count(_exchange: object) -> None:
        nonlocal done
        done += 1
        progress("Sending requests", done, total)

    for number in range(plan.rounds):
        is_over_budget = plan.budget_s is not None and time.monotonic() - began_at > plan.budget_s
        if is_over_budget and number >= LEAST_GATE_ROUNDS:
            return
        for load in dict.fromkeys(cell.load for cell in cells):
            alike = [cell for cell in cells if cell.load == load]
            for cell in random.sample(alike, len(alike)):
                warm_up(cell, plan)
                cell.rounds.append(
                    send_traffic(cell.endpoint, cell.jobs, cell.level, cell.requests, plan.timeout, count)
                )
                if cell.rounds[-1].was_interrupted:
                    raise KeyboardInterrupt


def speed_ratio(
    above: ServerCell, below: ServerCell, speed: Callable[[list[Traffic]], float | None]
) -> TimeRatio | None:
    """Give one cell's speed ÷ another's, with each round as a pair."""
    speeds_above = [speed([traffic]) for traffic in above.whole_rounds]
    speeds_below = [speed([traffic]) for traffic in below.whole_rounds]
    return paired_ratio(speeds_above, speeds_below)


def worst_gate(
    pairs: list[list[ServerCell]], speed: Callable[[list[Traffic]], float | None], threshold: float
) -> Gate | None:
    """Judge B against A at each load, and give the verdict that is worst for B."""
    gates = []
    for a, b in pairs:
        if times := speed_ratio(a, b, speed):
            gates.append(gate(times, threshold, "rounds of requests", min(len(a.whole_rounds), len(b.whole_rounds))))
    return max(gates, key=lambda each: (each.verdict == "slower", each.ratio), default=None)


def load_in_words(level: Level) -> str:
    if level.concurrency:
        return f"{level.concurrency} {'user' if level.concurrency == 1 else 'users'} at a time"
    return f"{level.rate:g} {'request' if level.rate == 1 else 'requests'} a second"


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
    held = len(list(takewhile(lambda cell: (cell.good_share(limits) or 0) >= GOOD_SHARE, measured)))
    bounds = [f"{what} ≤ {ms:,g} ms" for what, ms in (("TTFT", limits.ttft_ms), ("TPOT", limits.tpot_ms)) if ms]
    rule = f"{' and '.join(bounds)} for {GOOD_SHARE:.0%} of the requests"
    if held == 0:
        return f"{name} does not hold {loads[0]} ({rule})."
    if held == len(loads):
        return f"{name} holds at least {loads[-1]} ({rule})."
    return f"{name} holds {loads[held - 1]}, but not {loads[held]} ({rule})."


def capacities(cells: Sequence[ServerCell], plan: LoadPlan) -> list[str]:
    """Give a sentence for each server and each size of prompt."""
    series: dict[tuple[str, int, int | None], list[ServerCell]] = {}
    for cell in cells:
        series.setdefault((cell.server, cell.depth, cell.prompt_tokens), []).append(cell)
    sentences = []
    for (letter, depth, length), alike in series.items():
        name = f"Server {letter}" if len(plan.endpoints) > 1 else "The server"
        if len(series) > len(plan.endpoints):
            name += f", with prompts of {length} tokens at depth {depth},"
        if sentence := capacity(alike, plan.limits, name):
            sentences.append(sentence)
    return sentences


def doubts(cells: Sequence[ServerCell], plan: LoadPlan) -> list[str]:
    """Say what makes the figures less than they seem."""
    warnings = []
    if any(traffic.client_was_the_limit for cell in cells for traffic in cell.rounds):
        warnings.append(
            "The client was itself a limit: llmtop took some chunks late. Run it on a machine with a free core."
        )
    for cell in cells:
        good = answered(cell.rounds)
        if not plan.jobs and any((each.output_tokens or 0) < plan.output_tokens for each in good):
            warnings.append(f"{cell.endpoint.url} ended some answers before {plan.output_tokens:,} tokens.")
        if cell.depth and any(each.cached_tokens is not None and each.cached_tokens < cell.depth / 2 for each in good):
            warnings.append(f"{cell.endpoint.url} did not have the shared prefix in its cache for every request.")
        asked = cell.depth + (cell.prompt_tokens or 0)
        if any(0 < (each.prompt_tokens or 0) < WHOLE_PROMPT_SHARE * asked for each in good):
            warnings.append(f"{cell.endpoint.url} cut prompts of {asked:,} tokens short. Give it a larger context.")
        # A server that is given twice gets each prompt twice.
        twins = {each.server for each in cells if each.endpoint == cell.endpoint}
        sent = sum(len(each.exchanges) for each in cells if each.server == cell.server)
        if plan.jobs and (sent > len(plan.jobs) or len(twins) > 1):
            warnings.append("Your prompts were sent more than once, so they may have come from the server's cache.")
    return list(dict.fromkeys(warnings))


def server_leaders(cells: Sequence[ServerCell]) -> list[Leader]:
    """Find the server with the best TPOT, and the one with the best TTFT, under each load."""
    measures: dict[Phase, Callable[[list[Traffic]], float | None]] = {
        "decode": decode_speed,
        "prefill": first_token_speed,
    }
    found = []
    for load in dict.fromkeys(cell.load for cell in cells):
        rounds = {place: cell.whole_rounds for place, cell in enumerate(cells) if cell.load == load}
        for phase, speed in measures.items():
            speeds = {place: [speed([traffic]) for traffic in own] for place, own in rounds.items()}
            if leader := find_leader(phase, speeds):
                found.append(leader)
    return found


def run_load_test(plan: LoadPlan, progress: Progress) -> Benchmark:
    """Measure every cell. Ctrl-C keeps the requests that had ended."""
    warnings: list[str] = []
    cells = make_cells(plan, progress, warnings)
    benchmark = Benchmark(results=[], machine=this_machine())
    try:
        run_rounds(cells, plan, progress)
    except KeyboardInterrupt:
        benchmark.interrupted = True
    by_load = [[cell for cell in cells if cell.load == load] for load in dict.fromkeys(cell.load for cell in cells)]
    for cell in cells:
        result = cell.result(plan.limits)
        first = next(alike[0] for alike in by_load if alike[0].load == cell.load)
        if cell is not first and (compared := speed_ratio(cell, first, output_speed)):
            result.ratio = compared.ratio
            result.ratio_interval = compared.interval
        benchmark.results.append(result)
    benchmark.capacity = capacities(cells, plan)
    benchmark.recommendation = " ".join(benchmark.capacity) or None
    benchmark.warnings = warnings + doubts(cells, plan)
    if plan.threshold is not None:
        judge(benchmark, by_load, plan.threshold)
    else:
        benchmark.leaders = server_leaders(cells)
    return benchmark


def has_failed(cell: ServerCell) -> bool:
    return any(exchange.failure for exchange in cell.exchanges)


def judge(benchmark: Benchmark, pairs: list[list[ServerCell]], threshold: float) -> None:
    """B fails if it decodes slower or answers later at any load, or fails requests where A fails none."""
    benchmark.gate = worst_gate(pairs, decode_speed, threshold) or worst_gate(pairs, output_speed, threshold)
    benchmark.prefill_gate = worst_gate(pairs, first_token_speed, threshold)
    if benchmark.gate is None:
        return
    benchmark.failed_requests = any(has_failed(b) and not has_failed(a) for a, b in pairs)
    is_prefill_slower = benchmark.prefill_gate is not None and benchmark.prefill_gate.verdict == "slower"
    benchmark.verdict = "slower" if is_prefill_slower or benchmark.failed_requests else benchmark.gate.verdict
