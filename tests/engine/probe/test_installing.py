"""The probe as a file that users put into their services: beside another copy, in use, and on older systems."""

import os
import platform
import re
import shlex
import shutil
import stat
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from llmtop.engine.probe.build import FLAGS, compile_probe, find_compiler, probe_library
from llmtop.engine.records.steps import Step
from tests.attaching import Watching, complete
from tests.helpers import run
from tests.probing import Probed, llmtop_run, until_interrupted
from tests.programs import find_llama_cpp, llama_server, ollama_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The probe needs Linux.")
RELEASED_SOURCES = Path(__file__).parents[2] / "data" / "released-probe.tar.gz"  # It knows nothing of other copies.
ORDERS = ["$LD_PRELOAD:{}", "{}:$LD_PRELOAD"]


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Two more probes, under names that do not give them away."""
    folder = tmp_path_factory.mktemp("copies")
    with tarfile.open(RELEASED_SOURCES) as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    command = [*find_compiler(), *FLAGS, *folder.glob("*.c"), "-o", folder / "released.so", "-ldl", "-lpthread"]
    subprocess.run(command, check=True)
    shutil.copy(probe_library(), folder / "present.so")
    return folder


def run_with_copy(folder, order, copy):
    """Returns the words before a command that gets the probe of `llmtop run`, and another before or after it."""
    script = f'export LD_PRELOAD={order.format(shlex.quote(str(copy)))}; exec "$@"'
    return (*llmtop_run(folder), "sh", "-c", script, "sh")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("copy", ["released.so", "present.so"])
def test_with_two_probes_llama_server_is_counted_once(copy, order, copies, tiny, tmp_path):
    started = llama_server(tiny, prefix=run_with_copy(tmp_path, order, copies / copy))
    with until_interrupted(started, tmp_path) as probed:
        complete(probed.server, 12)
    assert [(each.prompt_tokens, each.generated_tokens) for each in probed.requests] == [(4, 12)]
    assert probed.report["passes"] == {"total": 12, "attributed": 12, "dropped": 0}


@pytest.mark.parametrize("order", ORDERS)
def test_with_two_probes_ollama_answers(order, copies, tiny, tmp_path):
    started = ollama_server(prefix=run_with_copy(tmp_path, order, copies / "released.so"))
    with until_interrupted(started, tmp_path) as probed:
        probed.server.create("tiny", tiny, num_thread=1, num_ctx=256, temperature=0)
        body = {"model": "tiny", "prompt": "a b c d", "raw": True, "stream": False, "options": {"num_predict": 10}}
        answer = probed.server.json("/api/generate", body)
    counts = [(each.prompt_tokens, each.generated_tokens) for each in probed.requests]
    assert counts == [(answer["prompt_eval_count"], answer["eval_count"])]


def test_installing_over_a_probe_in_use_leaves_its_server_alone(tiny, tmp_path):
    path = tmp_path / "llmtop-probe.so"
    command = [sys.executable, "-m", "llmtop", "run", "--install-probe", tmp_path]
    assert subprocess.check_output(command, text=True, umask=0o077) == f"LD_PRELOAD={path}\n"
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    with llama_server(tiny, env={"LD_PRELOAD": path}) as server:
        complete(server, 3)
        in_use = path.stat().st_ino
        run("run", "--install-probe", tmp_path)
        assert path.stat().st_ino != in_use
        watching = Watching(server.process.pid)
        assert complete(server, 5)["predicted_n"] == 5
        assert len(watching.finish().of_type(Step)) == 5
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("name", "cause"), [("missing", "No such file"), ("a b", "space or colon")])
def test_a_bad_folder_gets_one_line(name, cause, tmp_path):
    (line,) = run("run", "--install-probe", tmp_path / name, code=2).stderr.splitlines()
    assert cause in line


def test_the_cache_knows_the_compiler_and_its_version(tmp_path, monkeypatch):
    compiler = tmp_path / "cc"
    real = shlex.join(find_compiler())
    monkeypatch.setenv("LLMTOP_CACHE", str(tmp_path))
    monkeypatch.setenv("CC", str(compiler))
    paths = []
    for version in (1, 1, 2):
        compiler.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo {version} || exec {real} "$@" -O0')
        compiler.chmod(0o755)
        paths.append(probe_library())
    assert paths[0] == paths[1] != paths[2]


def old_glibc():
    """Returns the folder of glibc 2.28's libraries."""
    folder = os.environ.get("LLMTOP_TEST_OLD_GLIBC")
    if not folder:
        give_up = pytest.fail if os.environ.get("LLMTOP_TEST_REQUIRE_PROGRAMS") else pytest.skip
        give_up("Set LLMTOP_TEST_OLD_GLIBC to lib64 of conda-forge's sysroot 2.28.")
    return Path(folder)


@pytest.fixture(scope="module", params=["cc -march=native", "ziglang"])
def built(request, tmp_path_factory):
    """The probe from a compiler whose default is this very processor."""
    compiler = request.param
    if compiler == "ziglang":
        pytest.importorskip("ziglang")
        compiler = shlex.join([sys.executable, "-m", "ziglang", "cc"])
    path = tmp_path_factory.mktemp("built") / "llmtop-probe.so"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", compiler)
        patch.setenv("ZIG_GLOBAL_CACHE_DIR", str(Path(os.environ["LLMTOP_CACHE"]) / "zig"))
        compile_probe(path)
    return path


def test_it_times_llama_bench_on_glibc_2_28(built, tiny, tmp_path):
    loader = [old_glibc() / "ld-2.28.so", "--library-path", old_glibc()]
    bench = [find_llama_cpp("llama-bench"), "-m", tiny, "-t", "1", "-p", "8", "-n", "0", "-r", "3", "--no-warmup"]
    command = [*llmtop_run(tmp_path), "env", "LD_BIND_NOW=1", f"LD_PRELOAD={built}", *loader, *bench]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert Probed(None, tmp_path).report["prefill"]["tokens"] == 3 * 8


@pytest.mark.skipif(platform.machine() != "x86_64", reason="These are the names of x86's instructions.")
def test_it_has_no_instruction_that_the_first_x86_64_lacks(built):
    listing = subprocess.check_output(["objdump", "--disassemble", "--no-show-raw-insn", built], text=True)
    names = set(re.findall(r"^ +[0-9a-f]+:\t(\w+)", listing, re.MULTILINE))
    assert "mov" in names
    newer = re.compile(r"v.*|.*(?:shlx|shrx|sarx|rorx|mulx|andn$|lzcnt|popcnt|movbe|pshufb|pinsr[bdq]|pextr[bdq])")
    assert not list(filter(newer.match, names))
