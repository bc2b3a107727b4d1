"""Measures one command of a search."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from llmtop.engine.analysis.report_format import Finding
from llmtop.engine.bench.load.endpoint import Endpoint
from llmtop.engine.bench.load.jobs import Job
from llmtop.engine.bench.load.prompts import Prompts
from llmtop.engine.bench.load.replay import Replay, measure_costs
from llmtop.engine.bench.load.shape import Shape
from llmtop.engine.bench.load.traffic import Calibration, Level, Traffic, calibrate, send_traffic
from llmtop.engine.bench.server_cells import (
    Limits,
    answered,
    answers_per_wait,
    decode_speed,
    latencies_of,
    output_speed,
    prefill_speed,
)
from llmtop.engine.bench.tune.server import NothingAnswered, Started, TooSlow, TrialFailed, cause_of_death
from llmtop.engine.bench.tune.tuning_format import Objective
from llmtop.engine.common.errors import EngineError

T = TypeVar("T")
WARM_UP_TOKENS = 4
SECONDS_FOR_MORE_ROUNDS = 0.5  # A round that is quicker than this is repeated, since it would be mostly noise.
SPEED_OF_OBJECTIVE = {
    "decode": decode_speed,
    "prefill": prefill_speed,
    "throughput": output_speed,
    "wait": answers_per_wait,
}


class Goal(NamedTuple):
    """What is to be made faster, under which load, and within which limits."""

    objective: Objective
    level: Level
    requests: int
    prompt_tokens: int
    output_tokens: int
    depth: int = 0
    jobs: Sequence[Job] = ()  # the user's own prompts, in place of made-up ones
    limits: Limits = Limits()
    shape: Shape | None = None  # of recorded traffic, of which `level` then gives the number of users
    findings: Sequence[Finding] = ()  # on that recording


class Score(NamedTuple):
    """What one start of a server achieved."""

    value: float  # as in `Measured`
    ttft_ms: float | None  # the 95th percentile, as is the next
    tpot_ms: float | None
    is_within_limits: bool


def score_of(goal: Goal, rounds: Sequence[Traffic]) -> Score:
    """Sum up the rounds of one trial, by the measures of `bench URL`."""
    value = SPEED_OF_OBJECTIVE[goal.objective](rounds)
    if not value:
        raise TrialFailed("its answers held too few tokens to time") if answered(rounds) else NothingAnswered()
    exchanges = [exchange for traffic in rounds for exchange in traffic.exchanges]
    latencies = latencies_of(answered(rounds))
    return Score(value, latencies.ttft_ms.p95, latencies.tpot_ms.p95, goal.limits.are_held(exchanges))


def endpoint_of(server: Started) -> Endpoint:
    """Give the endpoint of a trial's server, which has one model and needs no name for it."""
    return Endpoint(server.url, model="", kind="llama-server")


def whole(traffic: Traffic, server: Started) -> Traffic:
    """Give a round that ran to its end on a server that lives, or raise the reason why it did not."""
    if traffic.was_interrupted:
        raise KeyboardInterrupt
    if server.process.poll() is not None:
        raise TrialFailed(cause_of_death(server.process, server.log))
    if traffic.was_cut_short:
        raise TooSlow
    for exchange in traffic.exchanges:
        exchange.is_direct = True
    return traffic


def count_tokens(measure: Callable[[Endpoint, float], T], server: Started, deadline: float) -> T:
    """Measure a server's tokenizer, with a few requests that must each end in half of the time."""
    timeout = max(0.1, (deadline - time.monotonic()) / 2)
    timed_out_at = time.monotonic() + timeout
    try:
        return measure(endpoint_of(server), timeout)
    except EngineError as error:
        if server.process.poll() is not None:
            raise TrialFailed(cause_of_death(server.process, server.log)) from None
        if time.monotonic() >= timed_out_at:
            raise TooSlow from None
        raise TrialFailed(str(error)) from None


class Meter:
    """Sends the same load to each trial's server."""

    def __init__(self, goal: Goal) -> None:
        self.goal = goal
        self.calibration: Calibration | None = None
        self.replay: Replay | None = None

    def send(
        self, server: Started, jobs: Prompts | Sequence[Job], level: Level, requests: int, deadline: float
    ) -> Traffic:
        """Send a round in which every request must succeed."""
        traffic = whole(send_traffic(endpoint_of(server), iter(jobs), level, requests, deadline=deadline), server)
        if failure := next((exchange.failure for exchange in traffic.exchanges if exchange.failure), None):
            raise TrialFailed(f"a request failed: {failure}")
        return traffic

    def calibrated(self, server: Started, deadline: float) -> Calibration:
        """Measure the tokenizer once."""
        self.calibration = self.calibration or count_tokens(calibrate, server, deadline)
        return self.calibration

    def shorten_answers(self, server: Started, seconds: float, deadline: float) -> None:
        """Ask for fewer tokens from now on, if this server would decode a round for longer than `seconds`."""
        goal = self.goal
        if goal.jobs or goal.shape or goal.output_tokens <= WARM_UP_TOKENS:
            return
        (exchange,) = self.send(server, Prompts(WARM_UP_TOKENS, words=0), Level(concurrency=1), 1, deadline).exchanges
        if tpot_ms := exchange.tpot_ms:
            at_once = min(goal.level.concurrency or 1, server.props.total_slots or 1)
            in_turn = math.ceil(goal.requests / at_once)
            affordable = int(1000 * seconds / (tpot_ms * in_turn))
            self.goal = goal._replace(output_tokens=min(goal.output_tokens, max(WARM_UP_TOKENS, affordable)))

    def measure(self, server: Started, deadline: float) -> Score:
        """Warm a server up, and send it the load."""
        goal = self.goal
        if goal.shape:  # Its requests may fail, since that can be what the user wants mended.
            self.replay = self.replay or Replay(goal.shape, count_tokens(measure_costs, server, deadline))
            costs = self.replay.costs  # `calibrate` sends a longer prompt, for which the context may be too small.
            self.calibration = Calibration(costs.of_the_template, costs.of_a_word)
            traffic = self.replay.send(endpoint_of(server), goal.level.concurrency or 1, deadline=deadline)
            return score_of(goal, [whole(traffic, server)])
        prompts = self.calibrated(server, deadline).prompts(goal.prompt_tokens, goal.output_tokens, goal.depth)
        # Each slot must hold the shared prefix.
        slots = min(goal.level.concurrency or 1, server.props.total_slots or 1) if goal.depth else 1
        warm_up = Prompts(WARM_UP_TOKENS, words=0, prefix=prompts.prefix)
        self.send(server, warm_up, Level(concurrency=slots), slots, deadline)
        if goal.jobs:  # A second round would find these in the cache.
            return score_of(goal, [self.send(server, goal.jobs, goal.level, len(goal.jobs), deadline)])
        rounds: list[Traffic] = []
        while sum(traffic.seconds for traffic in rounds) < SECONDS_FOR_MORE_ROUNDS:
            rounds.append(self.send(server, prompts, goal.level, goal.requests, deadline))
        return score_of(goal, rounds)
