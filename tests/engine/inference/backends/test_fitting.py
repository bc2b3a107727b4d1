import ctypes
import mmap
import re
from contextlib import closing
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import llmtop
from llmtop.engine.analysis.info import describe
from llmtop.engine.analysis.memory import projected_cache_bytes
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends import fitting, open_backend
from llmtop.engine.inference.backends.llamacpp.graphs import numpy_stages
from llmtop.engine.inference.backends.llamacpp.library import Device, Library, load_library
from llmtop.engine.machine import facts as machine
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.footprint import footprint
from llmtop.engine.model.windows import sliding_windows
from llmtop.engine.records.descriptions import Peaks
from llmtop.exports.info import one_model
from llmtop.requests import make_run_spec
from scripts.random_models import Spec, write_model
from tests.families import FAMILIES, WINDOW
from tests.helpers import run_json
from tests.oracles import needs_llama_cpp

LAYER_BYTES = 2 * 2 * 32 * 2  # of one position in a random model: keys and values, heads, size, bytes
PEAKS = Peaks(threads=1, gb_s=10, gflop_s=1, integer_gop_s=1)
SPECS = FAMILIES | {
    "lfm2 with a window": Spec("lfm2", layers=4, head_size=16, tied=True, keys=WINDOW),
    "gemma3 with a period": Spec("gemma3", layers=4, keys=WINDOW | {".attention.sliding_window_pattern": 2}),
}
WINDOWED = [name for name, spec in SPECS.items() if ".attention.sliding_window" in spec.keys and spec.layers < 10]


def logged_cache_bytes(file, settings):
    """Sum the sizes of the KV caches that llama.cpp says it has made."""
    library = load_library(None)
    lines = []
    listener = library.api.llama_log_callback(lambda _level, text, _user: lines.append(text.decode(errors="replace")))
    library.api.llama_log_set(listener, None)
    try:
        open_backend(file, settings).close()
    finally:
        library.api.llama_log_set(library.listener, None)
    return sum(map(float, re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", "".join(lines)))) * 2**20


@needs_llama_cpp
@pytest.mark.parametrize("batch", [64, 0])
@pytest.mark.parametrize("name", ["llama", *WINDOWED])
def test_the_kv_cache_is_as_large_as_llama_cpp_says(tmp_path, name, batch):
    file = ModelFile(write_model(tmp_path / "model.gguf", SPECS[name]))
    sizes = footprint(file, batch=batch)
    logged = logged_cache_bytes(file, Settings(engine="llama.cpp", context=8192, batch=batch, threads=1, trace_every=0))
    assert sizes.state_at(8192) - sizes.recurrent_bytes == pytest.approx(logged, abs=0.011 * 2**20)


@pytest.mark.parametrize("name", WINDOWED)
def test_the_header_gives_the_windows_that_the_numpy_engine_uses(tmp_path, name):
    file = ModelFile(write_model(tmp_path / "model.gguf", SPECS[name]))
    assert sliding_windows(file) == {s.layer: s.cost.window for s in numpy_stages(file) if s.cost.window}


def test_windows_count_only_on_the_engine_that_drops_old_positions(family, monkeypatch):
    file = ModelFile(family("gemma3"))
    monkeypatch.setattr(fitting, "free_memory", lambda: 50_000_000)  # One layer takes 34 MB, and there are seven.
    assert fitting.check_fit(file, Settings(engine="llama.cpp", context=131072)) is None
    with pytest.raises(InputError, match=r"--engine llama\.cpp.*--skip-memory-check"):
        fitting.check_fit(file, Settings(context=131072))
    with closing(open_backend(file, Settings(context=131072, threads=1, skip_memory_check=True))) as backend:
        assert "does not fit in memory" in backend.info.notes[0]


def test_the_flag_reaches_the_engine(tiny):
    assert run_json("profile", tiny, "-n", 1, "-t", 1, "--skip-memory-check")["settings"]["skip_memory_check"]


@pytest.mark.parametrize(
    ("gpu_layers", "gpu_free", "refusal"),
    [
        (-1, None, "in memory"),  # there is no GPU
        (1, 10**9, "in memory"),  # only the head moves
        (2, 10**9, None),
        (2, 40_000_000, None),
        (3, 40_000_000, "on Card"),
        (-1, 40_000_000, "on Card"),
    ],
)
def test_gpu_layers_move_their_share_of_the_demand(tiny, monkeypatch, gpu_layers, gpu_free, refusal):
    monkeypatch.setattr(fitting, "free_memory", lambda: 50_000_000)  # Each of the two layers takes 34 MB.
    monkeypatch.setattr(fitting, "gpu_for", lambda _: gpu_free and Device("Card", 10**9, gpu_free))
    monkeypatch.setattr(fitting, "is_unified", lambda _: False)
    settings = Settings(engine="llama.cpp", context=131072, gpu_layers=gpu_layers)
    if refusal:
        with pytest.raises(InputError, match=f"does not fit {refusal}"):
            fitting.check_fit(ModelFile(tiny), settings)
    else:
        assert fitting.check_fit(ModelFile(tiny), settings) is None


def test_layers_on_apples_gpu_take_main_memory_too(tiny, monkeypatch):
    monkeypatch.setattr(fitting, "free_memory", lambda: 50_000_000)  # Each of the two layers takes 34 MB.
    monkeypatch.setattr(fitting, "gpu_for", lambda _: Device("Apple M1", 10**9, 10**9))
    monkeypatch.setattr(machine.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(machine.platform, "machine", lambda: "arm64")
    with pytest.raises(InputError, match="does not fit in memory"):
        fitting.check_fit(ModelFile(tiny), Settings(engine="llama.cpp", context=131072, gpu_layers=-1))


@pytest.mark.parametrize(("room", "layers"), [(0, 0), (10**6, 1), (40 * 10**6, 2), (80 * 10**6, 3)])
def test_auto_takes_the_most_layers_that_fit(tiny, monkeypatch, room, layers):
    card = Device("Card", 1 << 32, (1 << 30) + room)  # Each of the two layers takes 34 MB, and the head next to none.
    monkeypatch.setattr(fitting, "gpu_for", lambda _: card)
    settings = make_run_spec(tiny, {"engine": "llama.cpp", "context": 131072, "gpu_layers": "auto"}).settings
    assert fitting.choose_gpu_layers(ModelFile(tiny), settings) == layers


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        (["CPU", "Iris", "RTX"], Device("RTX", 8, 4)),
        (["CPU", "Iris"], Device("Iris", 16, 8)),
        (["RTX", "Iris", "RTX"], Device("RTX, RTX", 16, 8, cards=2)),
        (["CPU", "Iris", "RPC0"], Device("RPC0, Iris", 20, 10, cards=2)),
        (["CPU"], None),
    ],
)
def test_an_integrated_gpu_counts_only_without_a_discrete_one(present, expected):
    def memory(name, free, total):
        size = {"Iris": 16, "RTX": 8, "RPC0": 4}[name]
        ctypes.cast(total, ctypes.POINTER(ctypes.c_size_t))[0] = size
        ctypes.cast(free, ctypes.POINTER(ctypes.c_size_t))[0] = size // 2

    library = Library.__new__(Library)
    library.ggml = {
        "ggml_backend_dev_count": lambda: len(present),
        "ggml_backend_dev_get": present.__getitem__,
        "ggml_backend_dev_type": {"CPU": 0, "RTX": 1, "RPC0": 1, "Iris": 2}.get,
        "ggml_backend_dev_description": str.encode,
        "ggml_backend_dev_name": str.encode,
        "ggml_backend_dev_memory": memory,
    }
    assert library.gpu() == expected


def test_cached_files_are_free_memory_on_macos(monkeypatch):
    pages = {"vm.page_free_count": 100, "vm.page_pageable_external_count": 5000, "vm.page_purgeable_count": 30}
    monkeypatch.setattr(machine.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=900 * mmap.PAGESIZE))
    monkeypatch.setattr(machine, "sysctl_count", pages.get)
    assert machine.free_memory() == 5130 * mmap.PAGESIZE


@pytest.mark.parametrize(
    ("name", "positions_read"),
    [("llama", 2 * 32768), ("gemma3", 32768 + 6 * 9)],
)
def test_the_ceiling_counts_the_cache_that_a_token_reads(family, name, positions_read):
    info = describe(ModelFile(family(name)), 32768, "f16", 10**9, PEAKS)
    assert info.ceiling_tok_s == pytest.approx(10e9 / (info.bytes_per_token + positions_read * LAYER_BYTES))
    assert info.empty_ceiling_tok_s == pytest.approx(10e9 / info.bytes_per_token)


def test_layers_that_share_a_cache_read_it_too(family):
    own, shared = (
        describe(ModelFile(family(name)), 1000, "f16", 10**9, PEAKS)
        for name in ("gemma4", "gemma4 with shared caches and layer embeddings")
    )
    assert shared.state_bytes_read == own.state_bytes_read == 2 * 1000 * LAYER_BYTES + 2 * 9 * LAYER_BYTES // 2
    assert 2 * shared.kv_bytes_at_context == own.kv_bytes_at_context


@pytest.mark.parametrize(("extra", "is_past"), [(0, False), (1, True)])
def test_info_says_when_the_context_is_past_the_trained_one(tiny, extra, is_past):
    file = ModelFile(tiny)
    info = describe(file, file.size(".context_length") + extra, "f16", 10**9, None)
    assert info.past_trained_context == is_past
    assert ("is past that" in str(one_model(info))) == is_past


def test_the_dashboards_projection_follows_the_engine(family, tmp_path):
    llmtop.profile(family("gemma3"), tokens=1, threads=1, batch=128, record=tmp_path / "run.json")
    header = llmtop.load(tmp_path / "run.json").header
    assert projected_cache_bytes(header, 8192) == 7 * 8192 * LAYER_BYTES
    header = replace(header, engine=replace(header.engine, name="llama.cpp"))
    assert projected_cache_bytes(header, 8192) == (8192 + 6 * 256) * LAYER_BYTES
