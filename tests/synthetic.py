"""Recordings with times chosen by hand, so that every figure can be worked out on paper."""

import numpy as np
from msgspec.structs import replace

from llmtop.engine.analysis.findings.case import Case
from llmtop.engine.analysis.ledger import Ledger
from llmtop.engine.analysis.symptoms import symptoms_of_own_loop
from llmtop.engine.common.settings import Settings
from llmtop.engine.records.descriptions import EngineInfo, Machine, ModelInfo, Peaks
from llmtop.engine.records.header import Header, ModelLoaded, Source
from llmtop.engine.records.readings import Counters, Reading, SystemLoad
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.stages import SAMPLE, Amount, Cost, Stage, TensorInfo
from llmtop.engine.records.steps import Candidate, Span, Step, phase_of
from llmtop.engine.records.writer import Recorder


def product(name, group, layer, megabytes):
    size = megabytes * 1_000_000
    cost = Cost(Amount(size), Amount(per_token=2 * size))
    return Stage(
        name, group, layer, matmul=True, tensors=(TensorInfo(name, (1000, 1000), "Q8_0"),), cost=cost, kernel="vector"
    )


def layer(number):
    core = Stage("attn_core", "attn", number, cost=Cost(Amount(per_position=1000), Amount(per_position=4000)))
    return [product("attn_q", "attn", number, 10), core, product("ffn_up", "mlp", number, 25)]


HEADER = Header(
    model=ModelInfo(name="paper", weight_bytes=90_000_000, types={"Q8_0": 90_000_000}, layers=2),
    engine=EngineInfo(name="numpy"),
    settings=Settings(threads=2, context=4096, batch=128),
    machine=Machine(processor="none", cores=2, cache_bytes=1_000_000),
    peaks=Peaks(threads=2, gb_s=12.0, gflop_s=100.0, integer_gop_s=400.0),
    stages=[SAMPLE, *layer(0), *layer(1), product("output", "head", None, 20)],
)
# For each call. A token takes 10 ms, of which 0.1 ms is in no stage.
MILLISECONDS = {"sample": 0.1, "attn_q": 1.0, "attn_core": 0.4, "ffn_up": 2.5, "output": 2.0}


def recording(runs=5, tokens=20, times=None, scale=1.0, noise=0.0, seed=0, header=HEADER, extras=None, **changed):
    random, steps, clock = np.random.default_rng(seed), [], 0
    base = np.array([(MILLISECONDS | (times or {}))[stage.name] for stage in header.stages]) * 1e6 * scale
    for run in range(runs):
        drift = 1 + noise * random.standard_normal()
        for number in range(tokens + 1):
            ns = (
                (base * drift * (1 + noise * random.standard_normal(len(base))) * (1 if number else 4))
                .round()
                .astype(np.int64)
            )
            ns[0] *= bool(number)
            step = Step(
                run=run, phase="decode" if number else "prefill", start_ns=clock, wall_ns=int(ns.sum() + 1e5 * scale),
                position=7 + number if number else 0, tokens=1 if number else 8, stage_ns=ns, sample_ns=int(ns[0]),
                counters=Counters(200_000_000, 250_000_000, 1_000_000, 2_000_000, 1, 0, 0, 0),
            )  # fmt: skip
            if number:
                step.token, step.text, step.logit, step.log_sum_exp, step.entropy = 5, f" w{number}", 2.0, 2.5, 1.0
                step.top = [Candidate(5, step.text, 2.0), Candidate(6, " other", 1.0)]
            steps.append(replace(step, **extras or {}))
            clock += step.wall_ns
    return Recording(replace(header, **changed), steps)


def with_slower_phase(original, phase, factor):
    """Returns a copy of a recording in which every time of one phase is a whole number of times as long."""
    steps = []
    for step in original.steps:
        if step.phase == phase:
            stage_ns = step.stage_ns.astype(np.int64) * factor
            step = replace(step, wall_ns=step.wall_ns * factor, sample_ns=step.sample_ns * factor, stage_ns=stage_ns)
        steps.append(step)
    return Recording(original.header, steps)


MS = 1_000_000
SERVER_HEADER = replace(
    HEADER,
    model=ModelInfo(name="llama-server"),
    engine=EngineInfo(name="llama.cpp"),
    stages=[],
    source=Source(kind="probe", program="llama-server", pid=4321),
    provides=("steps", "stages", "memory", "requests"),
)


def server_step(start_ms, wall_ms, spans, stage_ms, model=1):
    return Step(
        run=spans[0].request,
        phase=phase_of(spans),
        start_ns=start_ms * MS,
        wall_ns=wall_ms * MS,
        position=min(span.position for span in spans),
        tokens=sum(span.tokens for span in spans),
        stage_ns=None if stage_ms is None else (np.array(stage_ms) * MS).astype(np.int64),
        model=model,
        spans=spans,
    )


def served():
    """Two requests that overlap, in passes of 10 ms, and then 40 passes of a draft model."""
    times = [MILLISECONDS[stage.name] for stage in HEADER.stages]
    passes = [[Span(1, 0, 8, 1, False)]]
    for number in range(15):
        spans = [Span(1, 8 + number, 1, 1, True)]
        if number == 9:
            spans.append(Span(2, 4, 6, 1, False))
        elif number > 9:
            spans.append(Span(2, number, 1, 1, True))
        passes.append(spans)
    steps = [server_step(10 * number, 10, spans, times) for number, spans in enumerate(passes)]
    steps += [server_step(160 + number, 1, [Span(2, number, 1, 1, True)], [0.9], model=2) for number in range(40)]
    models = [
        ModelLoaded(id=1, description=HEADER.model, stages=HEADER.stages, flags={"--parallel": "2"}),
        ModelLoaded(id=2, role="draft", description=ModelInfo(name="slip"), stages=HEADER.stages[-1:]),
    ]
    first = Request(id=1, model=1, slot=0, arrived_ns=0, first_token_ns=10 * MS, ended_ns=160 * MS)
    second = Request(id=2, model=1, slot=1, arrived_ns=100 * MS, first_token_ns=110 * MS, ended_ns=160 * MS)
    requests = [
        replace(first, prompt_tokens=8, cached_tokens=0, generated_tokens=16),
        replace(second, prompt_tokens=10, cached_tokens=4, generated_tokens=6),
    ]
    load = SystemLoad(free_bytes=10**9, core_load=[1, 1], others_load=0)
    readings = [Reading(at_ns=50 * n * MS, process=Counters(rss=(200 + n) * 10**6), system=load) for n in range(5)]
    return Recording(SERVER_HEADER, steps, models=models, requests=requests, readings=readings)


def save(path, made):
    recorder = Recorder(path, made.header)
    for record in made.records():
        recorder.add(record)
    recorder.close()
    return path


def own_case(report, **changes):
    """What the rules about the machine judge, for a report of llmtop's own loop."""
    report = replace(report, **changes)
    return Case(report, symptoms_of_own_loop(report), Ledger(Recording(HEADER, [])))
