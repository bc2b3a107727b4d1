"""`bench URL`: sends loads to servers, in interleaved rounds."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from itertools import cycle, product
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from llmtop.engine.analysis.report import build_report
from llmtop.engine.bench.benchmark_format import Benchmark, ServerView
from llmtop.engine.bench.experiment import Experiment, in_random_order
from llmtop.engine.bench.load.endpoint import Endpoint
from llmtop.engine.bench.load.jobs import Job
from llmtop.engine.bench.load.prompts import Prompts
from llmtop.engine.bench.load.replay import Replay, measure_costs
from llmtop.engine.bench.load.shape import Shape
from llmtop.engine.bench.load.traffic import Level, calibrate, send_traffic
from llmtop.engine.bench.server_capacity import capacities
from llmtop.engine.bench.server_cells import Limits, ServerCell, output_speed
from llmtop.engine.bench.server_comparison import grouped_by_load, is_gate_decided, judge, server_leaders, speed_ratio
from llmtop.engine.bench.server_warnings import warnings_about
from llmtop.engine.bench.watched import watched
from llmtop.engine.common.errors import EngineError
from llmtop.engine.common.progress import Progress
from llmtop.engine.machine.facts import this_machine
from llmtop.engine.watch.attach import AttachSpec

LEAST_REQUESTS = 8
REQUESTS_PER_CLIENT = 4
SECONDS_OF_ARRIVALS = 10
WARM_UP_TOKENS = 2


class LoadPlan(NamedTuple):
    """What `bench URL` was asked for."""

    endpoints: Sequence[Endpoint]
    levels: Sequence[Level]
    prompt_tokens: Sequence[int]
    depths: Sequence[int]
    output_tokens: int
    requests: int | None  # in a round of one cell
    experiment: Experiment
    warmup: int
    jobs: Sequence[Job]  # the user's own prompts, in place of made-up ones
    limits: Limits
    timeout: float
    threshold: float | None = None  # of the gate
    budget_s: float = 0  # after which no round is added
    shape: Shape | None = None  # of recorded traffic, which is sent in place of made-up prompts
    record: Path | None = None  # The server is watched, and this is its recording.

    @property
    def rounds(self) -> int:
        """The rounds among which the load is shared out."""
        return max(self.experiment)


def requests_for(level: Level, plan: LoadPlan) -> int:
    """Give the number of requests in one round of a cell.

    By default each client sends a few, and an open loop lasts about ten seconds. Several rounds each send half of that.
    The user's own prompts are shared out among the rounds and the levels.
    """
    if plan.requests:
        return plan.requests
    if plan.jobs:
        return max(1, len(plan.jobs) // (plan.rounds * len(plan.levels)), level.concurrency or 1)
    requests = max(
        LEAST_REQUESTS,
        REQUESTS_PER_CLIENT * (level.concurrency or 0),
        math.ceil((level.rate or 0) * SECONDS_OF_ARRIVALS),
    )
    return requests if plan.rounds == 1 else requests // 2


def make_cells(plan: LoadPlan, progress: Progress, warnings: list[str]) -> list[ServerCell]:
    """Measure each server's tokenizer, and make a cell for each of its loads."""
    cells = []
    for letter, endpoint in zip(ascii_uppercase, plan.endpoints, strict=False):
        if plan.shape:
            progress(f"Measuring the prompts of {endpoint.url}", 0, 0)
            replay = Replay(plan.shape, measure_costs(endpoint, plan.timeout))
            for level in plan.levels:
                requests = len(plan.shape.played) * (level.concurrency or 1)
                cells.append(ServerCell(letter, endpoint, level, 0, None, requests, iter(()), replay=replay))
            continue
        if plan.jobs:
            jobs = cycle(plan.jobs)
            for level in plan.levels:
                cells.append(
                    ServerCell(
                        letter,
                        endpoint,
                        level,
                        depth=0,
                        prompt_tokens=None,
                        requests=requests_for(level, plan),
                        jobs=jobs,
                    )
                )
            continue
        progress(f"Measuring the prompts of {endpoint.url}", 0, 0)
        calibration = calibrate(endpoint, plan.timeout)
        if not calibration.is_measured:
            warnings.append(f"{endpoint.url} counts no prompt's tokens, so its prompts have that many words instead.")
        if min(plan.prompt_tokens) < calibration.overhead_tokens:
            least = f"about {calibration.overhead_tokens:.0f} tokens with its chat template"
            warnings.append(f"The shortest prompt for {endpoint.url} has {least}, so shorter ones were not sent.")
        for depth, length in product(plan.depths, plan.prompt_tokens):
            prompts = calibration.prompts(length, plan.output_tokens, depth)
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
        prompts = Prompts(WARM_UP_TOKENS, words=0, prefix=cell.prefix)
        if send_traffic(cell.endpoint, prompts, Level(clients), times * clients, plan.timeout).was_interrupted:
            raise KeyboardInterrupt


def run_rounds(cells: list[ServerCell], plan: LoadPlan, progress: Progress) -> None:
    """Each round sends every load to the servers one after the other, in random order."""
    total = plan.rounds * sum(cell.requests for cell in cells)
    done = 0

    def count(_exchange: object) -> None:
        nonlocal done
        done += 1
        progress("Sending requests", done, total)

    for _ in plan.experiment.rounds(
        lambda: is_gate_decided(cells, plan.experiment, plan.threshold or 0), plan.budget_s
    ):
        for alike in grouped_by_load(cells):
            for cell in in_random_order(alike):
                if cell.replay:  # Measuring its prompts has warmed the server up.
                    traffic = cell.replay.send(cell.endpoint, cell.level.concurrency or 1, plan.timeout, count)
                else:
                    warm_up(cell, plan)
                    traffic = send_traffic(cell.endpoint, cell.jobs, cell.level, cell.requests, plan.timeout, count)
                cell.rounds.append(traffic)
                if traffic.was_interrupted:
                    raise KeyboardInterrupt


def hand_back_models(plan: LoadPlan, warnings: list[str]) -> None:
    """Note the context with which each of Ollama's models ran, and leave the model as it was found."""
    for endpoint in plan.endpoints:
        if loan := endpoint.loan:
            with closing(loan.api) as api:
                api.renew_deadline()
                with suppress(EngineError):
                    endpoint.context = api.loaded_model(endpoint.model).context_length
                warnings += loan.hand_back()


@contextmanager
def explained(benchmark: Benchmark, plan: LoadPlan, warnings: list[str]) -> Iterator[None]:
    """Watch and record the server for as long as the block lasts, and then say why its clients waited."""
    (endpoint,) = plan.endpoints
    with watched(AttachSpec(endpoint.url, endpoint.key, plan.record)) as session:
        yield
    if session.error:
        warnings.append(f"The server could not be watched: {session.error}")
    if session.header:
        report = build_report(session.recording())
        benchmark.server = ServerView(verdict=report.verdict or "", waits=report.waits, findings=report.findings)
        warnings += [notice for notice in session.notices if notice not in session.header.engine.notes]


def run_load_test(plan: LoadPlan, progress: Progress) -> Benchmark:
    """Measure every cell. Ctrl-C keeps the requests that had ended."""
    warnings = list(plan.shape.notes) if plan.shape else []
    benchmark = Benchmark(results=[], machine=this_machine())
    try:
        cells = make_cells(plan, progress, warnings)
        with explained(benchmark, plan, warnings) if plan.record else nullcontext():
            try:
                run_rounds(cells, plan, progress)
            except KeyboardInterrupt:
                benchmark.interrupted = True
    finally:
        hand_back_models(plan, warnings)
    for cell in cells:
        result = cell.result(plan.limits)
        first = next(other for other in cells if other.load == cell.load)
        if cell is not first and (compared := speed_ratio(cell, first, output_speed, plan.experiment)):
            result.ratio = compared.ratio
            result.ratio_interval = compared.interval
        benchmark.results.append(result)
    benchmark.capacity = capacities(cells, plan.limits, servers=len(plan.endpoints))
    benchmark.recommendation = " ".join(benchmark.capacity) or None
    warnings += warnings_about(cells, plan.jobs, plan.output_tokens)
    benchmark.warnings = list(dict.fromkeys(warnings))
    if plan.threshold is not None:
        judge(benchmark, grouped_by_load(cells), plan.experiment, plan.threshold)
    else:
        benchmark.leaders = server_leaders(cells, plan.experiment)
    return benchmark
