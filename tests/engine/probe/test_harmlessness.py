"""Whatever becomes of llmtop, the program that it started goes on, or is stopped in good order."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from llmtop.engine.servers.program import Program, is_alive
from tests.probing import Probed, llmtop_run
from tests.programs import PATIENCE_SECONDS, find_llama_cpp, llama_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The probe needs Linux.")
PROMPT = list(range(260, 280))


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


def child_named(pid, word):
    return next((child for child in psutil.Process(pid).children() if word in child.name()), None)


def assert_answers(probed):
    assert probed.complete(PROMPT, 20, ignore_eos=True)["timings"]["predicted_n"] == 20


@pytest.mark.parametrize("first", ["main", "worker"])
def test_the_server_answers_while_llmtop_is_stopped_and_after_it_is_killed(first, tiny, tmp_path):
    with llama_server(tiny, prefix=llmtop_run(tmp_path)) as server:
        main = psutil.Process(server.process.pid)
        program = child_named(main.pid, "llama-server")
        (worker,) = set(main.children()) - {program}
        try:
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for victim in (main, worker) if first == "main" else (worker, main):
                    with suppress(psutil.NoSuchProcess):
                        victim.send_signal(number)
                    assert_answers(Probed(server, tmp_path))
        finally:
            program.kill()


def test_llmtop_outlives_its_worker_and_so_does_the_server(tiny, tmp_path):
    with llama_server(tiny, prefix=llmtop_run(tmp_path)) as server:
        program = child_named(server.process.pid, "llama-server")
        (worker,) = set(psutil.Process(server.process.pid).children()) - {program}
        worker.kill()
        wait_for(lambda: "runs on, unwatched" in server.log())
        assert_answers(Probed(server, tmp_path))
    assert not is_alive(program)


def test_the_server_answers_when_no_file_can_grow(tiny, tmp_path):
    with llama_server(tiny, prefix=llmtop_run(tmp_path)) as server:
        main = psutil.Process(server.process.pid)
        for process in (main, *main.children()):
            process.rlimit(psutil.RLIMIT_FSIZE, (1, 1))
        for _ in range(5):
            assert_answers(Probed(server, tmp_path))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_just_as_the_program_starts_is_a_normal_end(number, tmp_path):
    with subprocess.Popen([*llmtop_run(tmp_path), "sleep", "600"], stdin=subprocess.DEVNULL) as main:
        wait_for(lambda: child_named(main.pid, "sleep"))
        children = psutil.Process(main.pid).children()
        main.send_signal(number)
        assert main.wait(PATIENCE_SECONDS) == 0
    assert not any(map(is_alive, children))
    assert Probed(None, tmp_path).report["passes"]["total"] == 0


@pytest.mark.parametrize(
    ("ending", "options", "code"), [("exit 0", (), 0), ("exit 7", (), 3), ("wait", ("--duration", "1"), 0)]
)
def test_each_end_has_its_code_and_leaves_no_orphan(ending, options, code, tmp_path):
    script = f"sleep 600 & echo $! > orphan; {ending}"
    result = subprocess.run([*llmtop_run(tmp_path, *options), "sh", "-c", script], cwd=tmp_path, capture_output=True)
    assert result.returncode == code, result.stderr
    assert (tmp_path / "report.json").exists() == (code == 0)
    with suppress(psutil.NoSuchProcess):
        assert not is_alive(psutil.Process(int((tmp_path / "orphan").read_text())))


def test_reading_the_log_does_not_move_where_the_program_writes(tmp_path):
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    program = Program(["sh", "-c", 'echo first; read line < "$0"; echo second', str(gate)], {}, has_input=False)
    with gate.open("w"):
        program.log.seek(0)  # as just before a read
    program.process.wait()
    assert program.last_lines() == ["first", "second"]


@pytest.mark.parametrize("prompt", ["a confidential question", "4111111111111111"])
def test_a_prompt_on_the_command_line_is_kept_nowhere(prompt, tiny, tmp_path):
    command = [find_llama_cpp("llama-cli"), "-m", tiny, "-t", "1", "-n", "1", "--single-turn", "-p", prompt]
    watched = [*llmtop_run(tmp_path, "--verbose"), *command]
    result = subprocess.run(watched, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE_SECONDS)
    assert b"Started llama-cli" in result.stderr
    assert result.stderr.count(prompt.encode()) <= 1  # llama-cli prints it once itself.
    assert Probed(None, tmp_path).report["models"][0]["flags"]["-p"] == "***"
    assert not any(prompt in file.read_text() for file in tmp_path.glob("*.json"))


def test_a_sampler_without_a_name_is_not_asked_for_one(tiny, tmp_path):
    pytest.importorskip("llama_cpp")
    script = """
import ctypes, sys, llama_cpp
llama_cpp.Llama(sys.argv[1], n_threads=1, n_threads_batch=1, verbose=False).eval([1, 260, 261])
methods = (ctypes.c_void_p * 32)()
library = ctypes.CDLL(llama_cpp.llama_cpp._lib._name)
library.llama_sampler_init.restype = ctypes.c_void_p
chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
chain = ctypes.cast(chain, ctypes.c_void_p)
library.llama_sampler_chain_add(chain, ctypes.c_void_p(library.llama_sampler_init(methods, None)))
library.llama_sampler_free(chain)
"""
    result = subprocess.run([*llmtop_run(tmp_path), sys.executable, "-c", script, tiny], capture_output=True)
    assert result.returncode == 0, result.stderr
