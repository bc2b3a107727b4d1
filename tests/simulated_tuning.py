"""Runs `tune` on a simulated server, whose speeds are given and whose time is counted."""

import math
import random
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from llmtop.engine.bench import experiment
from llmtop.engine.bench.load.traffic import Level
from llmtop.engine.bench.tune import axes, runner, search, usage
from llmtop.engine.bench.tune.measuring import Goal, Meter, Score
from llmtop.engine.bench.tune.plan import TuningPlan
from llmtop.engine.bench.tune.price import Sample
from llmtop.engine.bench.tune.server import TooSlow
from llmtop.engine.common.progress import silent
from llmtop.engine.servers.llama_server import Defaults, Props

HELP = """-t, --threads N  a
--port PORT  b
-c, --ctx-size N  c
-fa, --flash-attn  d
-ctk TYPE  e
--api-key KEY  f
-np, --parallel N  g"""
COMMAND = ("server", "-c", "512", "-t", "16")
ANSWER = {1: -0.5, 2: -1.5}


class Noise:
    """A shared machine. Each run scatters, some stall to half speed, and the speed drifts in a slow wave."""

    def __init__(self, seed, scatter, stalls=0.05, drift=0.1):
        self.random = random.Random(seed)
        self.scatter = scatter
        self.stalls = stalls
        self.drift = drift
        self.period_s = self.random.uniform(60, 240)
        self.phase = self.random.uniform(0, math.tau)

    def __call__(self, now):
        """Gives the factor on the speed of a run that starts now."""
        wave = self.drift * math.sin(self.phase + math.tau * now / self.period_s)
        stall = 0.5 if self.random.random() < self.stalls else 1
        return stall * math.exp(wave + self.random.gauss(0, self.scatter))


def report_with(findings):
    """Gives as much of a profile as the search reads."""
    return SimpleNamespace(
        findings=[SimpleNamespace(name=name, summary=name) for name in findings],
        settings=SimpleNamespace(threads=None, flash_attention=None),
        model=SimpleNamespace(layers=None, experts=None),
        symptoms=None,
        prefill=SimpleNamespace(tok_s=None),
        measured_phases=dict,
    )


def tune(
    speed_of, *, command=COMMAND, budget=300, tried=None, kept=(), answer_of=lambda _: ANSWER, slowest=0,
    clients=1, findings=(), noise=lambda _: 1, objective="decode", seconds_of=lambda _: 2,
    price_of=lambda _: Sample(100, 10, 500),
):  # fmt: skip
    """Tunes a server whose speed is `speed_of(its flags as a line)`. Without noise, a run takes 2 s by default."""
    clock = SimpleNamespace(now=0.0)

    @contextmanager
    def trial_server(flags, words, *_):
        slots = int(flags.value_in(words, "-np") or 1)
        context = Defaults(n_ctx=int(flags.value_in(words, "-c")) // slots)
        props = Props("b1", total_slots=slots, default_generation_settings=context)
        yield SimpleNamespace(line=" ".join(words), url="", props=props)

    def measure(_, server, deadline):
        factor = noise(clock.now)
        seconds = seconds_of(server.line) / factor
        if clock.now + seconds > deadline:
            clock.now = deadline
            raise TooSlow
        clock.now += seconds
        speed = speed_of(server.line) * factor
        return Score(speed, None, None, is_within_limits=speed >= slowest)

    session = SimpleNamespace(header=True, recording=lambda: findings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Meter, "measure", measure)
        patch.setattr(usage, "output_of", lambda _: HELP)
        patch.setattr("llmtop.engine.bench.tune.plan.find_servers", list)
        patch.setattr(axes, "thread_counts", lambda: [4, 2])
        patch.setattr(experiment, "random", random.Random(0))
        patch.setattr(runner, "time", SimpleNamespace(monotonic=lambda: clock.now))
        patch.setattr(runner, "trial_server", trial_server)
        patch.setattr(runner, "ask_for_answers", lambda server, _: [answer_of(server.line)])
        patch.setattr(runner, "take_sample", lambda _, server, *__: price_of(server.line))
        patch.setattr(runner, "probe_variables", lambda *_: {})
        patch.setattr(runner, "watched", lambda _: nullcontext(session))
        patch.setattr(runner, "build_report", report_with)
        goal = Goal(objective, Level(concurrency=clients), requests=clients, prompt_tokens=8, output_tokens=4)
        return search.tune(TuningPlan(command, goal, budget, tried or {}, kept), silent)
