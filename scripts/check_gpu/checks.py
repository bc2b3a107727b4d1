"""The checks of a GPU, other than that of the stages' shares."""

import json
import random
import re
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator

from llmtop.engine.machine.facts import default_threads
from llmtop.engine.meters.devices import list_gpus
from scripts.check_gpu.rig import LAYERS, Rig, Row, Served
from scripts.judge_proofs import llmtop_json
from scripts.served_cost import cost_with_interval

COST_SECONDS = 40
MOST_COST = 0.02
TUNE_SECONDS = 60
VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
MEMORY_TOLERANCE = 0.05  # of a card's capacity, since the vendors' tools leave out what the driver reserves


def answers_and_cost(rig: Rig) -> Iterator[Row]:
    """Alternate short requests between a bare server and a probed one."""
    with (
        Served(rig.command(), rig.tokens, is_probed=False) as bare,
        Served(rig.command(), rig.tokens, is_probed=True) as probed,
    ):
        answers = [side.complete(n_probs=5)["completion_probabilities"] for side in (bare, probed)]
        yield Row("answers", f"{len(answers[0])} tokens and their probabilities, bit for bit", answers[0] == answers[1])
        ratios = []
        deadline = time.monotonic() + COST_SECONDS
        while time.monotonic() < deadline:
            speeds = {side: side.speed() for side in random.sample([bare, probed], 2)}
            ratios.append(speeds[probed] / speeds[bare])
        _, report = probed.finish()
    cost, margin = cost_with_interval(ratios)
    yield Row("the probe's cost", f"{cost:.1%} ± {margin:.1%} in {len(ratios)} turns", cost - margin < MOST_COST)
    if stamping := report["stamping"]:
        yield Row("timestamps, by the report", json.dumps(stamping))
    yield Row("verdict", report["verdict"])


def validation_layers(rig: Rig) -> Iterator[Row]:
    """Vulkan's layers may complain of ggml. With the probe they must complain of nothing more."""
    complaints = []
    variables = {"VK_INSTANCE_LAYERS": VALIDATION_LAYER, "VK_LOADER_DEBUG": "layer"}
    for is_probed in (False, True) if rig.is_vulkan else ():
        with Served(rig.command(), rig.tokens, is_probed=is_probed, **variables) as side:
            side.complete(prompt=list(range(260, 300)))
            side.stop()
            if re.search(f"Insert instance layer.*{VALIDATION_LAYER}", side.log):
                complaints.append(set(re.findall(r"(?:VUID|SYNC|UNASSIGNED)-[\w-]+", side.log)))
    if len(complaints) < 2:
        yield Row("validation layers", "not run: they are not installed, or this is no Vulkan device")
        return
    new = sorted(complaints[1] - complaints[0])
    yield Row("validation layers", f"{len(complaints[0])} complaints without the probe; new: {new or 'none'}", not new)


def vendors_memory() -> list[tuple[int, int]]:
    """Give each card's capacity and its bytes in use, by its vendor's tool."""
    if shutil.which("nvidia-smi"):
        words = ["nvidia-smi", "--query-gpu=memory.total,memory.used", "--format=csv,noheader,nounits"]
        lines = re.findall(r"(\d+), (\d+)", subprocess.check_output(words, text=True))
        return [(int(total) << 20, int(used) << 20) for total, used in lines]
    if shutil.which("rocm-smi"):
        cards = json.loads(subprocess.check_output(["rocm-smi", "--showmeminfo", "vram", "--json"])).values()
        return [(int(card["VRAM Total Memory (B)"]), int(card["VRAM Total Used Memory (B)"])) for card in cards]
    return []


def sensors(rig: Rig) -> Iterator[Row]:
    with Served(rig.command(), rig.tokens, is_probed=False):
        gpus, references = list_gpus(), sorted(vendors_memory())
    if not references:
        yield Row("sensors", f"not compared: there is no nvidia-smi or rocm-smi. llmtop reads {len(gpus)} cards")
        return
    gpus = sorted(gpus, key=lambda gpu: (gpu.total_bytes or 0, gpu.used_bytes or 0))
    for gpu, (total, used) in zip(gpus, references, strict=True):
        apart = max(abs((gpu.total_bytes or 0) - total), abs((gpu.used_bytes or 0) - used))
        result = f"{gpu.used_bytes} of {gpu.total_bytes} bytes, and {used} of {total} by the vendor's tool"
        result += f"; {gpu.watts} W, {gpu.clock_mhz} MHz, rated {gpu.rated_gb_s} GB/s"
        yield Row(f"sensors of {gpu.description}", result, apart <= MEMORY_TOLERANCE * total)


def partial_offload(rig: Rig) -> Iterator[Row]:
    """The finding must appear, and its flag must end it."""

    def observe(gpu_layers: object) -> tuple[float, list[dict[str, dict[str, str]]]]:
        with Served(rig.command("dense", gpu_layers), rig.tokens, is_probed=True) as side:
            tok_s = statistics.median(side.speed() for _ in range(9))
            return tok_s, [each for each in side.finish()[1]["findings"] if each["name"] == "partial_offload"]

    before, findings = observe(LAYERS // 2)
    if not findings or "-ngl" not in findings[0]["flags"]:
        yield Row("partial offload", f"no advice on -ngl: {findings}", is_met=False)
        return
    advised = findings[0]["flags"]["-ngl"]
    after, left = observe(advised)
    yield Row(
        "partial offload", f"-ngl {advised or 'left out'}, as advised, gives {after / before:.2f}× the speed", not left
    )


def tune_layers(rig: Rig) -> Iterator[Row]:
    """On a real GPU, more layers must win. A device in software is slower than the processor that it runs on."""
    load = ["--prompt-tokens", 8, "-n", rig.tokens, "--budget", TUNE_SECONDS]
    tuning = llmtop_json("tune", "--for", "decode", *load, "--format", "json", "--", *rig.command("dense", 2))
    tried = sorted({trial["changes"]["-ngl"] for trial in tuning["trials"] if "-ngl" in trial["changes"]})
    result = f"from -ngl 2 it tried {tried}, and says {tuning['verdict']}: {tuning['changes']}"
    yield Row("tune", result, bool(tried) if rig.is_software else "-ngl" in tuning["changes"])


def scaling(rig: Rig) -> Iterator[Row]:
    cores = default_threads()
    threads = sorted({cores, *(1 << power for power in range(cores.bit_length()))})
    words = ["-t", ",".join(map(str, threads)), "--prompt-tokens", 128, "-n", 32, "--runs", 3, "--format", "json"]
    results = llmtop_json("bench", rig.models["dense"], *words)["results"]
    for figure in ("decode_tok_s", "prefill_tok_s"):
        speeds = ", ".join(f"{row[figure]:,.0f} on {count}" for count, row in zip(threads, results, strict=True))
        yield Row(f"the numpy engine's {figure}, by threads", speeds)
