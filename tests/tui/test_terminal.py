"""The installed command in a real terminal."""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress

import pexpect
import psutil
import pyte
import pytest

import llmtop
from llmtop.tui.raising import RaisingApp
from tests.helpers import COMMAND, DATA

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
ENTERS_THE_SCREEN = b"\x1b[?1049h"
LEAVES_THE_SCREEN = b"\x1b[?1049l"


def restore_hangup():
    """Under nohup the command would inherit an ignored SIGHUP, and so outlive its terminal."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def start(*arguments, term="xterm-256color"):
    return pexpect.spawn(
        COMMAND,
        [*map(str, arguments)],
        dimensions=(24, 80),
        env=os.environ | {"TERM": term},
        timeout=120,
        preexec_fn=restore_hangup,
    )


def wait_for(terminal, text):
    screen = pyte.Screen(80, 24)
    stream, deadline = pyte.ByteStream(screen), time.monotonic() + 120
    while text not in "\n".join(screen.display):
        assert time.monotonic() < deadline, "\n".join(screen.display)
        stream.feed(terminal.read_nonblocking(1 << 16, 120))


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        for _ in range(600):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.05)
        return False
    return True


@pytest.mark.parametrize("ending", ["q", "ctrl-c", "closed terminal", "kill -9"])
def test_every_ending_leaves_a_recording_and_no_worker(tiny, tmp_path, ending):
    terminal = start(tiny, "-t", 1, "--record", tmp_path / "run.json")
    wait_for(terminal, "unattributed")
    terminal.send("m")
    wait_for(terminal, "Stages › mlp")
    processes = [psutil.Process(terminal.pid), *psutil.Process(terminal.pid).children()]
    if ending in ("q", "ctrl-c"):
        terminal.send("q" if ending == "q" else "\x03")
        summary = terminal.read().partition(LEAVES_THE_SCREEN)[2]
        assert b"Recorded to" in summary
        assert summary.rstrip().endswith(b"Next, read its report: llmtop profile " + bytes(tmp_path / "run.json"))
        assert terminal.wait() == (0 if ending == "q" else 130)
    elif ending == "kill -9":
        terminal.kill(signal.SIGKILL)
    else:
        terminal.ptyproc.fileobj.close()
    assert len(processes) == 2 and all(map(is_gone, processes))
    assert llmtop.profile(tmp_path / "run.json").decode.tokens > 0


both_apps = pytest.mark.parametrize(
    ("arguments", "shown"),
    [(["replay", DATA / "recording-v1.json"], "Overview"), ([], "and recordings")],
    ids=["dashboard", "picker"],
)


@both_apps
def test_bytes_that_are_not_utf8_are_passed_over(arguments, shown):
    terminal = start(*arguments)
    wait_for(terminal, shown)
    latin_1_keys = b"\xe9\xff"
    x10_mouse_report = b"\x1b[MC\x800"
    terminal.send(latin_1_keys + x10_mouse_report + b"q")
    output = terminal.read()
    assert terminal.wait() == 0 and LEAVES_THE_SCREEN in output and b"Error" not in output


@both_apps
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_a_signal_restores_the_terminal(arguments, shown, name):
    terminal = start(*arguments)
    wait_for(terminal, shown)
    terminal.kill(signal.Signals[name])
    assert LEAVES_THE_SCREEN in terminal.read()
    assert terminal.wait() == 130


@both_apps
@pytest.mark.parametrize("stop", ["SIGSTOP", "ctrl+z"])
def test_an_app_that_is_stopped_goes_on_and_restores_the_terminal(arguments, shown, stop):
    terminal = start(*arguments)
    process = psutil.Process(terminal.pid)
    wait_for(terminal, shown)
    for _ in range(3):
        terminal.kill(signal.SIGSTOP if stop == "SIGSTOP" else signal.SIGTSTP)
        while process.status() != psutil.STATUS_STOPPED:
            with suppress(pexpect.TIMEOUT):
                terminal.read_nonblocking(1 << 16, 0.05)
        terminal.kill(signal.SIGCONT)
        terminal.expect_exact(ENTERS_THE_SCREEN)
        terminal.expect_exact(shown)
    terminal.send("q")
    output = terminal.read()
    assert terminal.getecho()
    assert terminal.wait() == 0 and b"Error" not in output


def test_the_signals_of_job_control_are_handed_back(monkeypatch):
    def run_as_textual_does(_app):
        for number in (signal.SIGTSTP, signal.SIGCONT):
            signal.signal(number, lambda *_: None)

    for name in ("tolerate_any_input", "read_keys_promptly", "gc.set_threshold"):
        monkeypatch.setattr(f"llmtop.tui.raising.{name}", lambda *_: None)
    monkeypatch.setattr(RaisingApp, "run", run_as_textual_does)
    before = [signal.getsignal(signal.SIGTSTP), signal.getsignal(signal.SIGCONT)]
    RaisingApp().run_or_raise()
    assert [signal.getsignal(signal.SIGTSTP), signal.getsignal(signal.SIGCONT)] == before


def test_a_dumb_terminal_gets_the_table(tiny):
    output = start(tiny, "-n", 2, term="dumb").read()
    assert b"Largest stages" in output and b"\x1b" not in output


def test_a_model_that_is_overwritten_in_use_is_reported_and_one_that_is_cut_ends_the_run(tiny, tmp_path):
    model = shutil.copy(tiny, tmp_path / "m.gguf")
    terminal = start(model, "-t", 1, "--record", tmp_path / "run.json")
    wait_for(terminal, "unattributed")
    with model.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))
    wait_for(terminal, "again.")
    os.truncate(model, 0)
    wait_for(terminal, "The worker died (SIGBUS)")
    terminal.send("q")
    assert b"changed while in use" in terminal.read().partition(LEAVES_THE_SCREEN)[2]
    assert terminal.wait() == 3 and llmtop.profile(tmp_path / "run.json").decode.tokens > 0


@pytest.mark.parametrize(("arguments", "shown"), [(["model.gguf"], "unattributed"), ([], "model.gguf")])
def test_the_screen_is_drawn_when_errors_go_to_a_file(tiny, tmp_path, arguments, shown):
    shutil.copy(tiny, tmp_path / "model.gguf")
    line = ["-c", 'exec "$@" 2> log', "sh", COMMAND, *arguments]
    terminal = pexpect.spawn("sh", line, cwd=tmp_path, env=os.environ | {"TERM": "xterm-256color"}, timeout=120)
    wait_for(terminal, shown)
    terminal.send("q")
    terminal.read()
    assert (terminal.wait(), (tmp_path / "log").read_text()) == (0, "")
