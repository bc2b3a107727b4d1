"""The findings about offloading, on records whose figures are known."""

import pytest
from msgspec.structs import replace

from llmtop.engine.analysis.report import build_report
from llmtop.engine.records.descriptions import EngineInfo, ModelInfo
from llmtop.engine.records.header import ModelLoaded, Source
from llmtop.engine.records.readings import Counters, Reading, Scheduling
from llmtop.engine.records.recording import Recording
from llmtop.engine.servers.headers import server_header
from tests.offloaded import offloaded, placements


def findings(made):
    return {finding.name: finding for finding in build_report(made).findings}


def test_full_offload_is_healthy_however_large_the_embedding():
    assert not findings(offloaded(placements()))


def test_layers_on_the_processor():
    found = findings(offloaded(placements(host_layers=4), host_ms=61))
    assert list(found) == ["partial_offload"]
    summary = "4 of 33 layers are on the processor. They hold 12% of the weights and take 61% of each token."
    assert found["partial_offload"].summary == summary
    assert "-ngl" in found["partial_offload"].advice


def test_own_engine_gets_its_own_options():
    made = offloaded(placements(host_layers=1), host_ms=20)
    made.header = replace(made.header, source=Source())
    finding = findings(made)["partial_offload"]
    assert finding.summary.startswith("1 of 33 layers is on the processor. It holds 3%")
    assert "--gpu-layers all" in finding.advice and "-ngl" not in finding.advice


def test_experts_kept_on_purpose():
    found = findings(offloaded(placements(host_experts=10), host_ms=40, flags={"--n-cpu-moe": "10"}))
    assert list(found) == ["partial_offload"]
    summary = found["partial_offload"].summary
    assert summary.startswith("The experts of 10 of 33 layers are on the processor, as --n-cpu-moe asks. They hold 20%")


def test_fallback_names_the_operation():
    found = findings(offloaded(placements(), host_ms=50))
    assert list(found) == ["cpu_fallback"]
    assert "50% of each token" in found["cpu_fallback"].summary
    assert found["cpu_fallback"].evidence == "These stages ran on it: attn_core (FLASH_ATTN_EXT)."


def test_slow_copies():
    found = findings(offloaded(placements(), copy_ms=30))
    assert list(found) == ["slow_copies"]
    assert "30%" in found["slow_copies"].summary and "CPU→CUDA0 30.00 ms" in found["slow_copies"].evidence


@pytest.mark.parametrize(("host_ms", "fires"), [(61, True), (5, False)])
def test_a_slow_build_counts_if_the_processor_does(host_ms, fires):
    engine = EngineInfo(name="llama.cpp", device="CUDA0", missing_instructions=("AVX2",))
    assert ("slow_build" in findings(offloaded(placements(host_layers=4), host_ms, engine=engine))) == fires


@pytest.mark.parametrize(("threads", "fires"), [(1, False), (8, True)])
def test_a_drivers_threads_are_not_blamed_on_the_flag(threads, fires):
    made = offloaded(placements(), engine=EngineInfo(name="llama.cpp", device="CUDA0"))
    made.header = replace(made.header, settings=replace(made.header.settings, threads=threads))
    for reading in made.readings:
        reading.process = Counters(cpu_ns=2 * 10**9)
        reading.scheduling = Scheduling(busy_threads=3, run_ns=2 * 10**9, wait_ns=10**9, allowed_cores=2)
    assert ("too_many_threads" in findings(made)) == fires


@pytest.mark.parametrize(("size_vram", "summaries"), [(6, ["25% of the model's memory is on the processor."]), (8, [])])
def test_ollama_from_outside(size_vram, summaries):
    engine = EngineInfo(name="Ollama", device="GPU", device_bytes=size_vram * 10**9, loaded_bytes=8 * 10**9)
    header = server_header(Source(kind="server", program="Ollama"), "Ollama", ["server"], [])
    model = ModelLoaded(id=1, description=ModelInfo(name="paper"), engine=engine)
    found = findings(Recording(header, [], models=[model], readings=[Reading(at_ns=1, model=1)]))
    assert [finding.summary for finding in found.values()] == summaries
    assert all("num_ctx" in finding.advice for finding in found.values())
