"""Holds the probe's stage times on a Vulkan device against those of ggml's own logger.

The logger names operations and shapes, and not stages. So both sides are summed by the kinds that both can tell,
and the shares are medians over the passes of interleaved requests.
"""

import re
import statistics
from collections import Counter
from collections.abc import Iterator

from llmtop.engine.records.recording import Recording
from llmtop.engine.records.stages import HOST, Stage
from scripts.check_gpu.rig import ALL_LAYERS, LAYERS, Rig, Row, Served

ROUNDS = 15
LARGE_SHARE = 0.05
MOST_POINTS = 3
LEAST_NAMED = 0.97
UNNAMED = ("other", "device_graph", "device_wait")


def kind_of_logged(name: str) -> str:
    if shape := re.search(r"MUL_MAT\w* q8_0 m=(\d+) n=\d+ k=(\d+)", name):
        return f"{shape[1]}×{shape[2]}"
    return "attention" if "FLASH_ATTN" in name else "norms" if "RMS_NORM" in name else "the rest"


def kind_of_stage(stage: Stage) -> str:
    if matrix := next((each for each in stage.tensors if stage.matmul and each.type == "Q8_0"), None):
        return "×".join(map(str, matrix.shape[-2:]))
    return "attention" if "flash_attn" in stage.kernel else "norms" if "rms_norm" in stage.kernel else "the rest"


def logged_times(log: str) -> Counter[str]:
    times: Counter[str] = Counter()
    for name, microseconds in re.findall(r"(?m)^(.+): \d+ x \S+ us = (\S+) us", log):
        times[kind_of_logged(name)] += round(1000 * float(microseconds))
    return times


def probed_times(recording: Recording) -> list[Counter[str]]:
    """Give the kernels' nanoseconds by kind, for each stamped pass after the first request."""
    header, steps = list(recording.stretches())[-1]
    tokens = [step for step in steps if step.phase == "decode"]
    passes = []
    for step in tokens:
        if step.is_stamped and step.run != tokens[0].run and step.stage_ns is not None:
            passes.append(Counter[str]())
            for stage, ns in zip(header.stages, step.stage_ns.tolist(), strict=False):
                if stage.device != HOST and stage.kernel not in ("copy", "waits"):
                    passes[-1][kind_of_stage(stage)] += ns
    return passes


def median_shares(runs: list[Counter[str]]) -> dict[str, float]:
    kinds = {kind for run in runs for kind in run}
    return {kind: statistics.median(run[kind] / run.total() for run in runs) for kind in kinds}


def compare(rig: Rig, model: str, gpu_layers: int) -> Iterator[Row]:
    # The processor's idle threads would spin on the cores that a device in software needs.
    command = [*rig.command(model, gpu_layers), "-t", 1]
    logged: list[Counter[str]] = []
    with (
        Served(command, rig.tokens, is_probed=False, GGML_VK_PERF_LOGGER="1") as logging,
        Served(command, rig.tokens, is_probed=True) as probed,
    ):
        for _ in range(ROUNDS):
            seen = len(logging.log)
            logging.complete()
            logged += map(logged_times, logging.log[seen:].split("Vulkan Timings:")[1:])
            probed.complete()
        recording, report = probed.finish()
    title = f"{model}, {'full' if gpu_layers == ALL_LAYERS else 'partial'} offload"
    rows = [row for row in report["stages"] if row["device"] != HOST and row["kernel"] != "copy"]
    unnamed = sum(row["share"] for row in rows if row["name"].split()[0] in UNNAMED)
    named = 1 - unnamed / sum(row["share"] for row in rows)
    result = f"{named:.1%} of the device's time is in named stages"
    yield Row(title, result, named >= LEAST_NAMED and not report["stepping"])
    ours, theirs = median_shares(probed_times(recording)), median_shares(logged)
    pairs = {kind: (100 * ours.get(kind, 0), 100 * theirs.get(kind, 0)) for kind in sorted(ours | theirs)}
    large = {kind: pair for kind, pair in pairs.items() if max(pair) >= 100 * LARGE_SHARE}
    apart = max(abs(own - other) for own, other in large.values())
    figures = ", ".join(f"{kind} {own:.1f}/{other:.1f}" for kind, (own, other) in large.items())
    yield Row(title, f"shares are within {apart:.1f} points of the logger's: {figures}", apart <= MOST_POINTS)


def against_the_logger(rig: Rig) -> Iterator[Row]:
    if not rig.is_vulkan:
        yield Row("shares", "not run: only the Vulkan backend has a logger, and timestamps")
        return
    for model in rig.models:
        for gpu_layers in (ALL_LAYERS, LAYERS // 2):
            yield from compare(rig, model, gpu_layers)
