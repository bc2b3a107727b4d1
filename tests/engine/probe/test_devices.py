"""llama-server on a Vulkan device in software, held against its own log."""

import re
import time
from collections import Counter
from contextlib import closing

import pytest

from llmtop.engine.probe.build import probe_library
from llmtop.engine.probe.decoding import read_records
from llmtop.engine.probe.records import Pass
from llmtop.engine.probe.ring import STEP_UNTIL, find_ring
from llmtop.engine.probe.timing import stepped_devices
from llmtop.engine.records.stamping import StampCost
from llmtop.engine.records.steps import Step
from scripts.random_models import Spec, write_model
from tests.probing import Probed, probed_llama_server
from tests.programs import PATIENCE_SECONDS, POLL_SECONDS, llama_server, vulkan_environment

LAYERS = 3
PROMPT = [1, 260, 261]
# Without a mapping, the log gives the true size of the processor's buffers too.
FLAGS = ("-c", 256, "-np", 1, "-fa", "off", "--no-warmup", "--no-mmap", "--verbose")
LOG_PRECISION = 0.011 * 2**20  # of the sum of two buffers, each in hundredths of a MiB


def log_with(server, words):
    """Returns the server's log, which llmtop passes on a little later."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while words not in server.log() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return server.log()


def logged_bytes(log, purpose):
    sizes = dict(re.findall(rf"(\S+) +{purpose} buffer size = +([\d.]+) MiB", log))
    by_device = Counter()
    for buffer, mebibytes in sizes.items():
        by_device[buffer if buffer == "Vulkan0" else "CPU"] += float(mebibytes) * 2**20
    return by_device


@pytest.mark.parametrize(
    ("flags", "experts"), [(("-ngl", 0), 0), (("-ngl", 2), 0), (("-ngl", 99), 0), (("-ngl", 99, "--cpu-moe"), 4)]
)
def test_placements_agree_with_the_log_and_devices_account_for_each_pass(tmp_path, flags, experts):
    model = write_model(tmp_path / "model.gguf", Spec(layers=LAYERS, experts=experts))
    with probed_llama_server(tmp_path, model, *FLAGS, *flags, env=vulkan_environment()) as probed:
        probed.complete(PROMPT, 12)
        log = log_with(probed.server, "eval time")
    header, steps = list(probed.recording.stretches())[-1]
    placements = {placement.device: placement for placement in header.placements}

    assigned = {int(layer): device for layer, device in re.findall(r"layer +(\d+) assigned to device (\w+)", log)}
    assert placements[assigned.pop(LAYERS)].has_head
    assert {layer: name for name, placement in placements.items() for layer in placement.layers} == assigned
    assert placements["CPU"].expert_layers == (tuple(range(LAYERS)) if experts else ())
    for name, placement in placements.items():
        assert placement.weight_bytes == pytest.approx(logged_bytes(log, "model")[name], abs=LOG_PRECISION)
        assert placement.state_bytes == pytest.approx(logged_bytes(log, "KV")[name], abs=LOG_PRECISION)

    is_offloaded = flags[1] > 0
    assert header.engine.device == ("Vulkan0" if is_offloaded else None)
    assert ("Vulkan0" in probed.report["decode"]["device_shares"]) == is_offloaded
    # A busy machine can stall a pass between its stages, but a stage that was left out is missing from every pass.
    decoding = [step for step in steps if step.phase == "decode"]
    assert 0.95 <= max(step.stage_ns.sum() / step.wall_ns for step in decoding if not step.is_stamped) <= 1
    # By its own clock, a device also works while the processor does. So with stamps only each of them fits the pass.
    for step in decoding:
        by_device = Counter()
        for stage, ns in zip(header.stages, step.stage_ns.tolist(), strict=False):
            by_device[stage.device] += ns
        assert max(by_device.values()) <= step.wall_ns
    assert probed.report["stepping"] is None

    summaries = {finding["name"]: finding["summary"] for finding in probed.report["findings"]}
    if experts:
        assert summaries["partial_offload"].startswith("The experts of 3 of 3 layers are on the processor, as")
    elif flags[1] == 2:
        assert summaries["partial_offload"].startswith("2 of 3 layers are on the processor.")
        assert {"-ngl": None} in [finding["flags"] for finding in probed.report["findings"]]
    else:
        assert "partial_offload" not in summaries
    if is_offloaded and "partial_offload" not in summaries:  # Then no operation has fallen back to the processor.
        on_the_processor = {row["name"] for row in probed.report["stages"] if row["device"] == "cpu"}
        assert on_the_processor == {"token_embd", "graph_setup", "sample", "server"}


@pytest.mark.parametrize("gpu_layers", [2, 99])
def test_timestamps_give_a_devices_stages_without_stepping_and_change_no_probability(tmp_path, gpu_layers):
    model = write_model(tmp_path / "model.gguf", Spec(layers=LAYERS, kind="Q8_0"))
    flags = (*FLAGS, "-ngl", gpu_layers)
    with (
        llama_server(model, *flags, env=vulkan_environment()) as bare,
        probed_llama_server(tmp_path, model, *flags, env=vulkan_environment()) as probed,
    ):
        answers = [side.complete(PROMPT, 60, ignore_eos=True, n_probs=3) for side in (Probed(bare, None), probed)]
    assert answers[0]["completion_probabilities"] == answers[1]["completion_probabilities"]

    report = probed.report
    assert report["stepping"] is None
    assert 0 < report["stamping"]["passes"] < 60  # The others show what stamps cost.
    on_device = [row for row in report["stages"] if row["device"] == "Vulkan0"]
    assert "device_graph" not in {row["name"] for row in on_device}
    (up,) = (row for row in on_device if row["name"].startswith("ffn_up"))
    layers = min(LAYERS, gpu_layers - 1)  # The head counts as one.
    assert up["bytes_per_token"] == pytest.approx(layers * 64 * 96 * 34 / 32, rel=0.01)
    assert any(row["parts"] == row["name"].removesuffix(" (device)").split("+") for row in on_device)  # a fused kernel
    assert len(report["decode"]["layers"]) == LAYERS


@pytest.mark.parametrize(("cost", "every"), [(0.0, 1), (0.015, 1), (0.09, 5), (0.49, 25)])
def test_costly_timestamps_go_into_so_few_passes_that_they_add_under_two_percent(cost, every):
    meter = StampCost()
    for position in range(100):
        is_stamped = position % 2 == 0
        wall_ns = round(10**6 * (1 + cost * is_stamped))
        times = {"start_ns": 0, "wall_ns": wall_ns, "stage_ns": None}
        meter.take(Step(run=1, phase="decode", position=position, tokens=1, is_stamped=is_stamped, **times))
    assert (meter.of_a_pass, meter.every) == (pytest.approx(cost), every)


def test_stepping_gives_a_devices_stages_and_changes_neither_text_nor_speed(tmp_path, tiny):
    answers = []
    for every in (0, 4):
        folder = tmp_path / str(every)
        folder.mkdir()
        options = ("--trace-every", every)
        with probed_llama_server(folder, tiny, *FLAGS, "-ngl", 99, options=options, env=vulkan_environment()) as probed:
            answers.append(probed.complete(PROMPT, 24, return_tokens=True)["tokens"])
            # Stepping begins once llmtop has the probe's ring, which a short request may not wait for.
            probed.complete(PROMPT, 60, ignore_eos=True)
            answers.append(probed.complete(PROMPT, 24, return_tokens=True, cache_prompt=False)["tokens"])
    assert len(answers[0]) == 24
    assert answers[:2] == answers[2:]

    report = probed.report
    steps = probed.recording.steps
    calm = [step for step in steps if step.phase == "decode" and not step.is_stepped]
    assert report["stepping"]["passes"] == sum(step.is_stepped for step in steps) > 0
    assert report["decode"]["tok_s"] == pytest.approx(1e9 * len(calm) / sum(step.wall_ns for step in calm))
    assert report["serving"]["itl_ms"]["samples"] == len(calm)
    rows = {row["name"]: row for row in report["stages"]}
    assert "device_graph" not in rows
    assert (rows["ffn_up"]["device"], rows["ffn_up"]["efficiency"]) == ("Vulkan0", None)
    assert rows["ffn_up"]["bytes_per_token"] == pytest.approx(2 * 64 * 96 * 34 / 32, rel=0.01)  # two layers of Q8_0
    # By its own clock, the device also works while the processor does.
    assert 0.9999 < sum(row["share"] for row in rows.values()) + report["unattributed_share"] < 1.1
    assert sum(row["share"] for row in rows.values() if row["device"] == "Vulkan0") <= 1


def test_tensors_that_are_split_among_devices_are_timed_but_never_stepped_through(tmp_path):
    model = write_model(tmp_path / "model.gguf", Spec(width=256, head_size=64, hidden=256))
    flags = ("-c", 256, "-np", 1, "-ngl", 99, "-sm", "tensor", "-fa", "on", "-fit", "off", "--no-warmup")
    environment = vulkan_environment() | {"GGML_VK_VISIBLE_DEVICES": "0,0,0,0"}  # one device, four times
    options = {"ignore_eos": True, "return_tokens": True, "cache_prompt": False}
    # Even without the probe, this backend's answer depends on the requests before it. So both servers get the same.
    with (
        llama_server(model, *flags, env=environment) as server,
        probed_llama_server(tmp_path, model, *flags, options=("--trace-every", 1), env=environment) as probed,
    ):
        deadline = time.monotonic() + PATIENCE_SECONDS
        was_refused = False
        while not was_refused:  # The last request comes after stepping has been asked for, and refused.
            was_refused = "none under -sm tensor" in probed.server.log()
            expected = Probed(server, None).complete(PROMPT, 8, **options)["tokens"]
            assert probed.complete(PROMPT, 8, **options)["tokens"] == expected
            assert time.monotonic() < deadline

    assert probed.report["stepping"] is None
    header, _ = list(probed.recording.stretches())[-1]
    (device,) = {stage.device for stage in header.stages if stage.name == "device_graph"}
    assert [placement.device for placement in header.placements] == ["CPU", device]


def test_stepping_ends_when_its_reader_falls_silent(tiny, monkeypatch):
    monkeypatch.setattr("llmtop.engine.probe.ring.STEPPING_LEASE_NS", PATIENCE_SECONDS * 10**9)
    environment = vulkan_environment() | {"LD_PRELOAD": probe_library(lambda *_: None)}
    with llama_server(tiny, *FLAGS, "-ngl", 99, env=environment) as server:

        def stepped_passes():
            Probed(server, None).complete(PROMPT, 4, ignore_eos=True)
            passes = [record for record in read_records(ring.take()) if isinstance(record, Pass)]
            assert passes
            return sum(bool(stepped_devices(one.splits)) for one in passes)

        Probed(server, None).complete(PROMPT, 4)
        with closing(find_ring(server.process.pid)) as ring:
            assert stepped_passes() == 0
            ring.step_every(1)
            assert stepped_passes() > 0
            ring.words[STEP_UNTIL] = time.monotonic_ns()  # The lease runs out now.
            assert stepped_passes() == 0
