"""llmtop's central claim: time that is spent in one stage of one layer is reported there, and nowhere else.

`--delay` spins on the clock, so a delayed stage can never take less than its delay. A busy machine can slow any stage
in some steps, but not in all of them, so the other stages are judged by their quickest step.
"""

from typing import NamedTuple

import gguf
import numpy as np
import pytest

import llmtop
from tests.helpers import run_json
from tests.oracles import needs_llama_cpp

DELAY_MS = 30
LEAK_MS = DELAY_MS / 20  # the tiny models' stages take microseconds, so this much would have come from the delay
TOKENS = 12
NS_PER_MS = 1_000_000


class Case(NamedTuple):
    family: str
    stage: str
    threads: int = 1


CASES = [
    Case("llama", "ffn_up"),  # in every layer
    Case("llama", "ffn_down", threads=2),
    Case("llama", "output"),  # in no layer, and the last stage of a pass
    Case("lfm2", "attn_q"),  # in only some layers of a hybrid model
    Case("qwen35", "ssm_out"),
]


def layers_with_weights(path, stage):
    """Returns the layers that have the stage, by the names of the file's tensors. None stands for no layer."""
    names = [tensor.name.split(".") for tensor in gguf.GGUFReader(path).tensors]
    return {int(name[1]) if name[0] == "blk" else None for name in names if name[-2:] == [stage, "weight"]}


@pytest.mark.parametrize("engine", ["numpy", pytest.param("llama.cpp", marks=needs_llama_cpp)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.family}-{case.stage}")
def test_a_planted_delay_appears_in_its_stage_and_layers_and_in_no_other(family, tmp_path, case, engine):
    model = family(case.family)
    layers = layers_with_weights(model, case.stage)
    ms_per_layer = DELAY_MS / len(layers)
    # ggml's threads spin while they wait. If two must share a core, every node of every step takes a time slice.
    threads = 1 if engine == "llama.cpp" else case.threads
    flags = "--delay", f"{case.stage}={DELAY_MS}", "-t", threads, "-n", TOKENS, "--prompt-tokens", 4
    report = run_json("profile", model, *flags, "--engine", engine, "--record", tmp_path / "run.json")

    recording = llmtop.load(tmp_path / "run.json")
    steps = [step for step in recording.steps if step.phase == "decode"]
    stage_ms = np.array([step.stage_ns for step in steps]) / NS_PER_MS  # (steps, stages)
    places = [(stage.name, stage.layer) for stage in recording.header.stages]
    least_ms = dict(zip(places, stage_ms.min(axis=0), strict=True))
    slow = {place: ms for place, ms in least_ms.items() if ms > LEAK_MS}
    assert slow.keys() == {(case.stage, layer) for layer in layers}
    assert min(slow.values()) >= ms_per_layer

    # The delay is counted once: the stages never add up to more than the step, and none of it is left outside them.
    outside_ms = np.array([step.wall_ns for step in steps]) / NS_PER_MS - stage_ms.sum(axis=1)
    assert 0 <= outside_ms.min() < LEAK_MS

    (row,) = [row for row in report["stages"] if row["min_us"] / 1000 > LEAK_MS]
    assert (row["name"], row["calls"]) == (case.stage, TOKENS * len(layers))
    assert row["ms_per_token"] >= DELAY_MS

    # A layer's row is a mean, which a busy machine can raise, so it is checked against the recorded times.
    recorded_ms = dict.fromkeys((layer for _, layer in places if layer is not None), 0)
    for (_, layer), ms in zip(places, stage_ms.mean(axis=0), strict=True):
        if layer is not None:
            recorded_ms[layer] += ms
    assert {row["layer"]: row["ms_per_token"] for row in report["decode"]["layers"]} == pytest.approx(recorded_ms)
