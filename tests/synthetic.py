"""Recordings with times chosen by hand, so that every figure can be worked out on paper."""

import numpy as np
from msgspec.structs import replace

from engine.records.descriptions import EngineInfo, Machine, ModelInfo, Peaks
from engine.records.header import Header
from engine.records.readings import Counters
from engine.records.recording import Recording
from engine.records.stages import SAMPLE, Amount, Cost, Stage, TensorInfo
from engine.records.steps import Candidate, Step
from engine.records.writer import Recorder
from engine.settings import Settings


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


def save(path, made):
    recorder = Recorder(path, made.header)
    for step in made.steps:
        recorder.add(step)
    recorder.close()
    return path
