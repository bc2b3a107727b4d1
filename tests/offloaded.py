"""Recordings of a model that is split between devices, with times chosen by hand."""

from msgspec.structs import replace

from llmtop.engine.ggml.times import copy_between
from llmtop.engine.records.descriptions import ModelInfo, Placement
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.readings import DeviceCounters, Reading
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.stages import SAMPLE, Stage
from llmtop.engine.records.steps import Span
from tests.synthetic import MS, SERVER_HEADER, server_step

MB = 10**6
STAGES = [
    SAMPLE,
    Stage("token_embd", "embedding", kernel="GET_ROWS"),
    Stage("attn_core", "attn", 0, kernel="FLASH_ATTN_EXT"),
    copy_between("CPU", "CUDA0"),
    Stage("device_graph", "other", kernel="splits and waits", device="CUDA0"),
]


def placements(host_layers=0, host_experts=0):
    """33 layers of 30 MB each, a head of 10 MB and an embedding of 500 MB. Experts are 20 MB of a layer."""
    host_mb = 30 * host_layers + 20 * host_experts
    processor = Placement(
        device="CPU",
        layers=tuple(range(host_layers)),
        expert_layers=tuple(range(host_experts)),
        weight_bytes=(500 + host_mb) * MB,
        embedding_bytes=500 * MB,
        total_bytes=16000 * MB,
    )
    card = Placement(
        device="CUDA0",
        description="Paper card",
        layers=tuple(range(host_layers, 33)),
        expert_layers=tuple(range(host_experts, 33)) if host_experts else (),
        has_head=True,
        weight_bytes=(1000 - host_mb) * MB,
        state_bytes=200 * MB,
        scratch_bytes=100 * MB,
        total_bytes=2000 * MB,
    )
    return [processor, card]


def offloaded(places, host_ms=0, copy_ms=1, flags=None, sensor=False, engine=None):
    """Passes of 100 ms: 8 to sample, 4 for the embedding, and on the card whatever the rest leaves."""
    times = [8, 4, host_ms, copy_ms, 88 - host_ms - copy_ms]
    steps = [server_step(100 * number, 100, [Span(1, number, 1, 1, True)], times) for number in range(40)]
    model = ModelLoaded(
        id=1,
        description=ModelInfo(name="paper", layers=33),
        engine=engine,
        stages=STAGES,
        placements=places,
        flags=flags or {},
    )
    card = DeviceCounters(
        name="CUDA0", used_bytes=1500 * MB, total_bytes=2000 * MB, watts=120, joules=120, clock_mhz=1500
    )
    readings = [Reading(at_ns=1000 * n * MS, since_ns=1000 * MS, devices=[card] if sensor else []) for n in range(1, 5)]
    header = replace(SERVER_HEADER, provides=(*SERVER_HEADER.provides, "server"))
    return Recording(header, steps, models=[model], readings=readings)
