"""The probe as a C library: how it is built, what it writes, and what it does in a process that it does not know."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from llmtop.engine.common.errors import InputError
from llmtop.engine.probe import decoding, ring
from llmtop.engine.probe.build import SOURCES, compile_probe, find_compiler, probe_library
from llmtop.engine.probe.records import Pass, Remark
from tests.probing import Probed, llmtop_run
from tests.programs import find_llama_cpp, llama_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The probe needs Linux.")


def compile_c(source, target, *flags):
    subprocess.run([*find_compiler(), f"-I{SOURCES}", source, "-o", target, *flags], check=True)
    return target


def compile_text(text, target, *flags):
    source = target.with_suffix(".c")
    source.write_text(text)
    return compile_c(source, target, *flags)


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_threads_forks_and_bad_readers_under_a_sanitizer(sanitizer, tmp_path):
    prefix = Path(find_llama_cpp("llama-server")).parent.parent
    backend = next(prefix.glob("*/libggml-cpu.so"), None) or pytest.skip("This ggml has no libggml-cpu.so.")
    flags = (f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g")
    probe = tmp_path / "probe.so"
    compile_probe(probe, flags)
    libraries = (probe, backend, backend.with_name("libggml-base.so"), f"-Wl,-rpath,{backend.parent}", "-lpthread")
    driver = compile_c(
        Path(__file__).with_name("driver.c"), tmp_path / "driver", *flags, "-Wl,--no-as-needed", *libraries
    )
    result = subprocess.run([driver], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_c_and_python_agree_on_the_layouts(tmp_path):
    sizes = {
        "record_head": decoding.RECORD_HEAD,
        "context_record": decoding.CONTEXT,
        "graph_record": decoding.GRAPH,
        "tensor_record": decoding.TENSOR,
        "span": decoding.SPAN,
        "batch_record": decoding.BATCH,
        "batch_end_record": decoding.BATCH_END,
        "pass_record": decoding.PASS,
        "split": decoding.SPLIT,
        "transfer_record": decoding.TRANSFER,
        "device_record": decoding.DEVICE,
        "sample_record": decoding.SAMPLE,
        "prompt_record": decoding.PROMPT,
    }
    expected = {f"sizeof(struct {name})": layout.size for name, layout in sizes.items()}
    for word in ("written", "dropped_passes", "read", "epoch", "step_every", "step_until", "text_until", "stamp_every"):
        expected[f"offsetof(struct ring_head, {word})"] = 8 * getattr(ring, word.upper())
    expected |= {"RING_MAGIC": ring.MAGIC, "RING_CAPACITY": ring.CAPACITY, "RING_HEAD_BYTES": ring.HEAD_BYTES}
    expected |= {"SPARE_BYTES": ring.SPARE_BYTES, "RECORD_KERNELS": max(decoding.READERS)}
    prints = "".join(f'printf("%llu ", (unsigned long long)({value}));' for value in expected)
    text = f'#include <stddef.h>\n#include <stdio.h>\n#include "records.h"\nint main(void) {{{prints}}}'
    printed = subprocess.check_output([compile_text(text, tmp_path / "layouts")]).split()
    assert dict(zip(expected, map(int, printed), strict=True)) == expected


def start_with_probe(script):
    """Runs Python code with the probe inside. The process then lives until its input is closed."""
    command = [sys.executable, "-c", f"import ctypes\n{script}\nprint(flush=True)\nopen(0).read()"]
    environment = os.environ | {"LD_PRELOAD": str(probe_library())}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_it_is_inert_without_ggml_and_calls_no_null_pointer():
    with start_with_probe("print(ctypes.CDLL(None).ggml_graph_compute(None, None), end='')") as process:
        assert process.stdout.readline() == "-1\n"
        assert len(list(Path(f"/proc/{process.pid}/task").iterdir())) == 1
        assert {link.name for link in Path(f"/proc/{process.pid}/fd").iterdir()} == {"0", "1", "2"}


# Every function that the probe looks for exists, but its tensors are all zeros.
ANOTHER_LAYOUT = "static char zeros[4096];" + "".join(
    f"void *ggml_{name}(void) {{ return zeros; }}"
    for name in (
        *("graph_n_nodes", "graph_nodes", "op_name", "op_desc", "type_name", "nbytes", "backend_name", "init", "free"),
        *("backend_synchronize", "backend_buffer_name", "backend_buffer_get_usage", "backend_buffer_get_size"),
        *("backend_buffer_is_host", "new_tensor_2d", "mul_mat", "transpose", "set_output", "get_name", "get_data"),
        *("new_graph_custom", "build_forward_expand"),
    )
)


@pytest.mark.parametrize("functions", ["", ANOTHER_LAYOUT], ids=["missing functions", "another layout"])
def test_an_unknown_ggml_is_left_alone_and_named(functions, tmp_path):
    text = functions + "int ggml_graph_compute(void *graph, void *plan) { return 42; }"
    stub = compile_text(text, tmp_path / "libggml.so", "-shared", "-fPIC")
    script = f"ctypes.CDLL({str(stub)!r}); print(ctypes.CDLL(None).ggml_graph_compute(None, None), end='')"
    with start_with_probe(script) as process:
        assert process.stdout.readline() == "42\n"
        found = ring.find_ring(process.pid)
        (remark,) = decoding.read_records(found.take())
        assert "does not know this version of ggml" in remark.text
        (link,) = (each for each in Path(f"/proc/{process.pid}/fd").iterdir() if "memfd" in str(each.readlink()))
        assert stat.S_IMODE(link.stat().st_mode) == 0o600
        found.close()


def test_no_compiler_gets_one_line(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(InputError, match=r"^The probe needs a C compiler\. [^\n]+$"):
        find_compiler()


def test_a_program_with_ggml_inside_gets_one_line_and_the_outside_view(tmp_path):
    text = '#include <stdlib.h>\nint main(void) { return getenv("GGML_SCHED_DEBUG") || getenv("LLMTOP_PROBE_SOCKET"); }'
    program = compile_text(text, tmp_path / "static-server")
    result = subprocess.run([*llmtop_run(tmp_path), program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("links ggml statically") == 1
    assert (tmp_path / "report.json").exists()


@pytest.mark.skipif(not shutil.which("c++"), reason="There is no C++ compiler.")
def test_an_exception_passes_through_a_hook(tmp_path):
    declaration = 'extern "C" int ggml_graph_compute(void *, void *)'
    (tmp_path / "ggml.cpp").write_text(declaration + " { throw 42; }")
    catcher = "; int main() { try { ggml_graph_compute(0, 0); } catch (int thrown) { return thrown; } }"
    (tmp_path / "main.cpp").write_text(declaration + catcher)
    subprocess.run(["c++", "-shared", "-fPIC", "ggml.cpp", "-o", "libggml.so"], cwd=tmp_path, check=True)
    subprocess.run(["c++", "main.cpp", tmp_path / "libggml.so", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"], env={"LD_PRELOAD": str(probe_library())}).returncode == 42


ANOTHER_PLAN = """
static char zeros[256];
void *ggml_backend_graph_plan_create(void) { return zeros; }
void ggml_backend_graph_plan_free(void) {}
"""
# Only the probe asks for batches of two tokens. It gets them with their first two arrays swapped.
ANOTHER_BATCH = """
#define _GNU_SOURCE
#include <dlfcn.h>
struct batch { int count; void *tokens, *embeddings, *rest[4]; };
struct batch llama_batch_init(int count, int width, int sequences) {
    struct batch (*original)(int, int, int) = dlsym(RTLD_NEXT, "llama_batch_init");
    return original(count, count == 2 ? 4 - width : width, sequences);
}
"""


@pytest.mark.parametrize(
    ("text", "said"),
    [(ANOTHER_PLAN, "only whole passes"), (ANOTHER_BATCH, "requests are inferred")],
    ids=["plan", "batch"],
)
def test_another_plan_or_batch_makes_it_do_less(text, said, tiny, tmp_path):
    prefix = Path(find_llama_cpp("llama-server")).parent.parent
    if text == ANOTHER_BATCH and b"llama_batch_ext_add" in next(prefix.glob("*/libllama.so")).read_bytes():
        pytest.skip("This llama-server passes its batches in another struct.")
    stub = compile_text(text, tmp_path / "stub.so", "-shared", "-fPIC", "-ldl")
    with llama_server(tiny, "-np", 1, env={"LD_PRELOAD": f"{probe_library()}:{stub}"}) as server:
        answer = Probed(server, tmp_path).complete([260, 261, 262], 5, ignore_eos=True)
        found = ring.find_ring(server.process.pid)
        written = list(decoding.read_records(found.take()))
        found.close()
    assert answer["timings"]["predicted_n"] == 5
    remarks = [record.text for record in written if isinstance(record, Remark)]
    assert len(remarks) == 1 and said in remarks[0]
    assert [record.tokens for record in written if isinstance(record, Pass)][-5:] == [3, 1, 1, 1, 1]
