"""A closed terminal ends `llmtop run` in good order, and a killed llmtop leaves no log that grows without bound."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pexpect
import psutil
import pytest

import llmtop
from llmtop.engine.servers.program import is_alive
from tests.attaching import complete
from tests.programs import PATIENCE_SECONDS, Server, find_llama_cpp, free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="These tests read /proc.")
RUN = [sys.executable, "-m", "llmtop", "run"]


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS / 2
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def answers(server):
    try:
        return server.json("/health")
    except OSError:
        return None


@pytest.mark.parametrize("options", [("-o", "report.json"), ()], ids=["report", "dashboard"])
def test_a_closed_terminal_stops_the_server_and_keeps_the_results(options, tiny, tmp_path):
    server = Server(None, free_port(), tmp_path, {})
    command = [find_llama_cpp("llama-server"), "-m", str(tiny), "-t", "1", "--port", str(server.port)]
    terminal = pexpect.spawn(
        RUN[0],
        [*RUN[1:], "--record", "run.json", *options, "--", *command],
        cwd=tmp_path,
        env=os.environ | {"TERM": "xterm-256color"},
        timeout=PATIENCE_SECONDS,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    terminal.expect_exact("llama" if options else "\x1b[?1049h")
    wait_for(lambda: answers(server))
    main = psutil.Process(terminal.pid)
    family = [main, *main.children()]
    try:
        complete(server, 9)
        terminal.ptyproc.fileobj.close()
        main.send_signal(signal.SIGHUP)  # A shell sends one of its own.
        wait_for(lambda: not any(map(is_alive, family)))
    finally:
        for process in filter(is_alive, family):
            process.kill()
    assert llmtop.profile(tmp_path / "run.json").serving.generated_tokens == 9
    if options:
        assert json.loads((tmp_path / "report.json").read_text())["serving"]["generated_tokens"] == 9


@pytest.mark.parametrize("number", ["SIGKILL", "SIGSTOP"])
def test_the_log_is_bounded_without_llmtop(number, tmp_path):
    os.mkfifo(tmp_path / "gate")
    script = "read line < gate; head -c 40000000 /dev/zero && touch written; exec sleep 600"
    with subprocess.Popen([*RUN, "--", "sh", "-c", script], cwd=tmp_path, stderr=subprocess.DEVNULL) as main:
        with (tmp_path / "gate").open("w"):
            (program,) = [child for child in psutil.Process(main.pid).children() if child.name() == "sh"]
            main.send_signal(signal.Signals[number])
        try:
            wait_for((tmp_path / "written").exists)
            log = Path(f"/proc/{program.pid}/fd/1")
            wait_for(lambda: log.stat().st_size < 32 << 20)
            (keeper,) = [each for each in psutil.process_iter() if reads(each, log)]
            assert is_alive(program)
        finally:
            program.kill()
            main.kill()
    wait_for(lambda: not is_alive(keeper))


def reads(process, file):
    try:
        return file.samefile(f"/proc/{process.pid}/fd/0")
    except OSError:
        return False
