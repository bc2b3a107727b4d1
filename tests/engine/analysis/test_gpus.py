"""Devices' rows, and the findings that rest on their sensors."""

from types import SimpleNamespace

import pytest

from llmtop.engine.analysis.devices import Sample, device_rows
from llmtop.engine.analysis.findings.gpus import find_gpu_faults
from llmtop.engine.analysis.offload import RESERVE_BYTES, fit_on
from llmtop.engine.analysis.totals import Totals
from llmtop.engine.records.descriptions import EngineInfo, Placement
from llmtop.engine.records.header import Source
from llmtop.engine.records.readings import DeviceCounters
from llmtop.engine.servers.ollama import Resident
from llmtop.engine.watch.readings import add_ollama_sizes

GB = 10**9
SLOW = {"process_bytes": GB, "clock_mhz": 600, "max_clock_mhz": 2000}


def found(engine="llama.cpp", placements=(), device_bytes=None, **fields):
    gpu = DeviceCounters(**{"name": "GPU0", "total_bytes": 8 * GB, "used_bytes": GB, **fields})
    report = SimpleNamespace(
        engine=engine,
        engine_info=EngineInfo(name=engine, device_bytes=device_bytes),
        flags={},
        spellings=(),
        source=Source(),
        decode=SimpleNamespace(tokens=9),
        devices=device_rows(Totals([], []), placements, [Sample(gpu, True)] * 3, 9),
    )
    return [finding.name for finding in find_gpu_faults(report) if finding]


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"process_bytes": 0}, ["gpu_unused"]),
        ({"process_bytes": GB, "placements": [Placement(device="CPU", layers=(0,))]}, ["gpu_unused"]),
        ({"process_bytes": 0, "placements": [Placement(device="RPC0", layers=(0,))]}, []),
        ({"process_bytes": 0, "engine": "numpy"}, []),
        ({"process_bytes": 0, "is_integrated": True}, []),
        ({"process_bytes": 0, "description": "llvmpipe (LLVM 15)"}, []),
        ({"process_bytes": None}, []),
        ({"process_bytes": GB // 4, "device_bytes": 0}, ["gpu_unused"]),  # a CUDA build at -ngl 0
        ({"process_bytes": 7 * GB, "used_bytes": 8 * GB, "spilled_bytes": 2 * GB}, ["vram_spill"]),
        ({"process_bytes": GB, "spilled_bytes": 2 * GB}, []),
        ({**SLOW, "throttle_reasons": ("heat",)}, ["throttled"]),
        ({**SLOW, "throttle_reasons": ("power cap",)}, []),
    ],
)
def test_each_finding_needs_its_evidence(fields, names):
    assert found(**fields) == names


def test_a_sensor_joins_its_placement_and_idle_energy_is_left_out():
    counters = DeviceCounters(name="GPU0", description="AMD GPU", process_bytes=GB, joules=6)
    samples = [Sample(counters, True), Sample(counters, False)]
    (row,) = device_rows(Totals([], []), [Placement(device="Vulkan0", weight_bytes=GB)], samples, 3)
    assert (row.name, row.weights_mb, row.process_mb, row.joules_per_token) == ("Vulkan0", 1000, 1000, 2)


def test_ollama_s_sizes_stand_in_for_sensors():
    devices = []
    add_ollama_sizes(devices, Resident("tiny", size=10, size_vram=7))
    assert [(each.name, each.process_bytes) for each in devices] == [("CPU", 3), ("GPU", 7)]


def test_a_card_keeps_one_row_when_it_gets_its_cuda_name():
    samples = [DeviceCounters(name="GPU1"), DeviceCounters(name="CUDA0", former_name="GPU1")]
    rows = device_rows(Totals([], []), [], [Sample(each, True) for each in samples], 1)
    assert [row.name for row in rows] == ["CUDA0"]


@pytest.mark.parametrize(("room", "layers", "on_cpu"), [(49, 0, None), (160, 2, 2), (269, 2, 1), (270, 3, 0)])
def test_the_head_is_placed_first_and_experts_leave_from_the_first_layer(room, layers, on_cpu):
    sizes = {"token_embd.weight": 50}
    for layer in range(2):
        sizes |= {f"blk.{layer}.attn_q.weight": 20, f"blk.{layer}.ffn_up_exps.weight": 80}
    tensors = {name: SimpleNamespace(data=SimpleNamespace(nbytes=size)) for name, size in sizes.items()}
    file = SimpleNamespace(tensors=tensors, running_tensors=lambda: tensors)
    fit = fit_on(DeviceCounters(name="GPU0", total_bytes=RESERVE_BYTES + room), file, [10, 10])
    assert (fit.layers, fit.cpu_expert_layers) == (layers, on_cpu)
