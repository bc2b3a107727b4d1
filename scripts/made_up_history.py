"""Plays made-up traffic into a monitor's own summary, on a clock that the caller moves."""

import random
from collections.abc import Iterator

import numpy as np

from llmtop.engine.monitor.summary import Summary, Update
from llmtop.engine.records.descriptions import ModelInfo
from llmtop.engine.records.header import ModelLoaded, Source
from llmtop.engine.records.readings import Counters, Pace, Reading, Scheduling, ServerCounters, SystemLoad
from llmtop.engine.records.requests import Request
from llmtop.engine.records.stages import Amount, Cost, Stage, group_of
from llmtop.engine.records.steps import Span, Step
from llmtop.engine.records.waits import Booked
from llmtop.engine.servers.headers import server_header

SECOND = 10**9
UPDATE_S = 5
NAMES = ("attn_norm", "attn_q", "attn_k", "attn_v", "rope", "attn_core", "attn_out", "ffn_norm", "ffn_gate", "ffn_up")


class MadeUpServer:
    """In each second it serves some requests, one after the other, with a few passes each."""

    def __init__(self, start_s: float, name: str = "model", layers: int = 2) -> None:
        self.draws = random.Random(0)
        self.noise = np.random.default_rng(0)
        self.now_ns = 0
        self.offset_ns = int(start_s * SECOND)  # Changing it sets the wall clock.
        self.requests = 0
        source = Source(kind="probe", program="llama-server", pid=1)
        header = server_header(source, "llama.cpp", ["server", "memory", "steps", "stages", "requests"])
        self.summary = Summary("127.0.0.1:8080", header, lambda: self.now_ns + self.offset_ns)
        cost = Cost(bytes=Amount(fixed=100_000))
        self.stages = [Stage(each, group_of(each), layer, cost=cost) for layer in range(layers) for each in NAMES]
        self.summary.take(ModelLoaded(id=1, description=ModelInfo(name=name), stages=self.stages, pid=1))

    def serve_a_second(self, requests: int, passes: int, slowdown: float) -> None:
        pace = Pace()
        for place in range(requests):
            arrived_ns = at_ns = self.now_ns + place * SECOND // requests
            self.requests += 1
            for position in range(passes):
                wall_ns = int(slowdown * self.draws.uniform(0.9, 1.1) * SECOND / 5 / requests / passes)
                stage_ns = (self.noise.uniform(0.9, 1, len(self.stages)) * wall_ns / len(self.stages)).astype(np.int32)
                times = {"start_ns": at_ns, "wall_ns": wall_ns, "position": position, "run": self.requests}
                spans = [Span(self.requests, position, 1, 1, True)]
                self.summary.take(Step(phase="decode", tokens=1, stage_ns=stage_ns, model=1, spans=spans, **times))  # type: ignore[arg-type]
                at_ns += wall_ns
                pace.passes = pace.tokens = pace.passes + 1
                pace.decode_ns += wall_ns
            self.summary.take(
                Request(
                    id=self.requests,
                    model=1,
                    arrived_ns=arrived_ns,
                    started_ns=arrived_ns,
                    first_token_ns=arrived_ns + 1000,
                    ended_ns=at_ns,
                    prompt_tokens=self.draws.randrange(10, 5000),
                    generated_tokens=passes,
                    booked=Booked(decode_ns=at_ns - arrived_ns),
                    repeats=(),
                )
            )
        self.now_ns += SECOND
        is_crowded = slowdown > 1
        self.summary.take(
            Reading(
                at_ns=self.now_ns,
                since_ns=SECOND,
                model=1,
                process=Counters(rss=10**8, cpu_ns=SECOND // 2 if requests else 0),
                scheduling=Scheduling(busy_threads=1, run_ns=SECOND // 2, wait_ns=SECOND // 2 * is_crowded),
                system=SystemLoad(core_load=[1, 1], others_load=2 * is_crowded),
                server=ServerCounters(running=min(1, requests), slots=1),
                pace=pace if requests else None,
            )
        )

    def serve(self, seconds: int, requests: int = 1, passes: int = 4, slowdown: float = 1) -> Iterator[Update]:
        """Give the updates of some seconds. With a slowdown, other processes take the cores."""
        for _ in range(seconds):
            self.serve_a_second(requests, passes, slowdown)
            if self.now_ns % (UPDATE_S * SECOND) == 0:
                yield self.summary.update(self.now_ns)

    def stop(self) -> Update:
        return self.summary.update(self.now_ns, is_last=True)
