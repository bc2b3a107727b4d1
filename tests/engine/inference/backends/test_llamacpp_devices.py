"""The llama.cpp engine on real devices, which are RPC servers on loopback.

They need a llama.cpp with the RPC backend: the installed one, or the folder that LLMTOP_TEST_RPC_BUILD names.
"""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

import llmtop
from llmtop.engine.inference.backends.llamacpp.library import load_library
from llmtop.engine.inference.backends.llamacpp.rpc import parse_servers
from llmtop.engine.inference.profiling.stepper import Stepper
from tests.helpers import refusal
from tests.oracles import needs_llama_cpp
from tests.programs import LOOPBACK, free_port

BUILD = os.environ.get("LLMTOP_TEST_RPC_BUILD")
pytestmark = pytest.mark.filterwarnings("ignore:Each node of a remote device")
RUN = {"engine": "llama.cpp", "library": BUILD, "tokens": 10, "prompt_tokens": 6, "threads": 1, "context": 256}
SERVER = """
import ctypes, socket, sys, threading, time
from llmtop.engine.inference.backends.llamacpp.library import load_library

ggml = load_library(sys.argv[2] or None).ggml
backend = ggml["ggml_backend_reg_by_name"](b"RPC")
if not backend:
    sys.exit(print("absent"))
signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_void_p)
serve = signature(ggml["ggml_backend_reg_get_proc_address"](backend, b"ggml_backend_rpc_start_server"))
processor = (ctypes.c_void_p * 1)(ggml["ggml_backend_dev_by_type"](0))
threading.Thread(target=serve, args=(sys.argv[1].encode(), None, 1, 1, processor)).start()
while socket.socket().connect_ex(("127.0.0.1", int(sys.argv[1].partition(":")[2]))):
    time.sleep(0.02)
print("ready", flush=True)
"""
LOGGED_LOAD = """
import sys
from pathlib import Path
from llmtop.engine.inference.backends import open_backend
from llmtop.engine.inference.backends.llamacpp.library import Library
from llmtop.engine.model.file import ModelFile
from llmtop.engine.common.settings import Settings

Library.log = lambda self, level, text, user: print(text.decode(errors="replace"), end="")
rpc, library, model, layers = sys.argv[1:]
settings = Settings(engine="llama.cpp", rpc=rpc, library=library or None, gpu_layers=int(layers), context=256)
open_backend(ModelFile(Path(model)), settings).close()
"""


@contextmanager
def rpc_server():
    address = f"{LOOPBACK}:{free_port()}"
    command = [sys.executable, "-c", SERVER, address, BUILD or ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            state = next(line for line in process.stdout if line.endswith(("ready\n", "absent\n")))
            if state == "absent\n":
                pytest.skip("This llama.cpp has no RPC backend. Set LLMTOP_TEST_RPC_BUILD to one that has.")
            yield address
        finally:
            process.kill()


@pytest.fixture(scope="module")
def servers():
    with ExitStack() as stack:
        yield [stack.enter_context(rpc_server()) for _ in range(2)]


def record(model, folder, **options):
    report = llmtop.profile(model, record=folder / "run.json", **RUN | options)
    recording = llmtop.load(folder / "run.json")
    header = recording.header
    for step in recording.steps:
        header = header.after(step)
    return report, header, [step for step in recording.steps if step.phase == "decode"]


def timed_stages(header, step):
    return {
        (stage.name, stage.layer, stage.device) for stage, ns in zip(header.stages, step.stage_ns, strict=False) if ns
    }


@needs_llama_cpp
def test_every_pass_is_timed_by_device_and_one_in_n_by_stage(tiny, tmp_path, servers):
    report, header, steps = record(tiny, tmp_path, rpc=servers[0], gpu_layers=2, trace_every=4)
    assert "devices" in header.provides
    assert [number for number, step in enumerate(steps) if step.is_stepped] == [1, 5, 9]
    for step in steps:
        timed = timed_stages(header, step)
        assert step.is_disturbed == step.is_stepped
        assert {("ffn_up", 0, "cpu"), ("copy CPU→RPC0", None, "RPC0")} <= timed
        assert (("ffn_up", 1, "RPC0") in timed) == step.is_stepped
        assert (("device_graph", None, "RPC0") in timed) != step.is_stepped
        assert sum(step.stage_ns) <= step.wall_ns
    clean = [step.wall_ns for step in steps if not step.is_stepped]
    assert report.decode.tok_s == pytest.approx(1e9 * len(clean) / sum(clean))


@needs_llama_cpp
def test_two_servers_each_have_their_time_and_change_no_token(tiny, tmp_path, servers):
    _, header, steps = record(tiny, tmp_path, rpc=",".join(servers), gpu_layers="all")
    assert {("device_graph", None, "RPC0"), ("device_graph", None, "RPC1")} <= timed_stages(header, steps[0])
    (tmp_path / "run.json").unlink()
    _, _, on_host = record(tiny, tmp_path)
    assert [step.token for step in steps] == [step.token for step in on_host]


@needs_llama_cpp
@pytest.mark.parametrize("gpu_layers", [2, 3])
def test_placements_agree_with_llama_cpps_log(tiny, tmp_path, servers, gpu_layers):
    _, header, _ = record(tiny, tmp_path, rpc=servers[0], gpu_layers=gpu_layers)
    command = [sys.executable, "-c", LOGGED_LOAD, servers[0], BUILD or "", str(tiny), str(gpu_layers)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    placements = {placement.device: placement for placement in header.placements}
    assigned = dict(re.findall(r"layer +([01]) assigned to device (\w+)", log))
    assert {str(layer): name for name, placed in placements.items() for layer in placed.layers} == assigned
    remote = placements["RPC0"]
    assert remote.description == servers[0]
    assert remote.has_head
    for kind, size in {"model": remote.weight_bytes, "KV": remote.state_bytes, "compute": remote.scratch_bytes}.items():
        (logged,) = re.findall(rf"RPC0\S* {kind} buffer size = +([\d.]+) MiB", log)
        assert size / 2**20 == pytest.approx(float(logged), abs=0.0051), kind


@needs_llama_cpp
def test_an_idle_device_is_named(tiny, servers):
    with pytest.warns(UserWarning, match=f"No layer is on {servers[0]}. Use --gpu-layers all"):
        llmtop.profile(tiny, rpc=servers[0], gpu_layers=0, **RUN)


@needs_llama_cpp
def test_a_server_that_cannot_be_used_gets_one_line(tiny):
    has_rpc = load_library(None).ggml["ggml_backend_reg_by_name"](b"RPC")
    line = refusal("profile", tiny, "--engine", "llama.cpp", "--rpc", f"{LOOPBACK}:{free_port()}")
    assert ("No RPC server" if has_rpc else "-DGGML_RPC=ON") in line


@pytest.mark.parametrize("servers", ["box", "box:", ":1", "box:0", "box:65536", "box:1,", "box:x"])
def test_a_malformed_address_is_refused(servers):
    with pytest.raises(llmtop.InputError, match="HOST:PORT"):
        parse_servers(servers)


def test_on_cuda_stepping_disturbs_the_next_two_passes():
    backend = SimpleNamespace(
        info=SimpleNamespace(device="Card"),
        settings=SimpleNamespace(trace_every=8),
        stages=[SimpleNamespace(device="CUDA0")],
    )
    stepper = Stepper(backend, SimpleNamespace(file=SimpleNamespace(vocabulary_size=32)), top=1, origin_ns=0)
    steps = [SimpleNamespace() for _ in range(5)]
    for number, step in enumerate(steps):
        stepper.mark_stepping(step, is_stepped=number == 1)
    assert [step.is_disturbed for step in steps] == [False, True, True, True, False]
