"""--verbose, and the log file of an unexpected failure. Faults are planted in the real command, before it starts."""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pexpect
import pytest

from llmtop.cli import llmtop
from llmtop.engine.common import logs
from llmtop.engine.common.child import isolated
from llmtop.engine.common.errors import EngineError
from llmtop.engine.common.redaction import redacted
from tests.helpers import COMMAND, DATA, run

RECORDING = DATA / "recording-v1.json"
SECRET = "correct-horse-battery"
FAULTY_COMMAND = """
import os, pkgutil, sys
from llmtop.cli import main

def planted_fault(*arguments, **keywords):
    unquoted = os.environ["HOME"] + " is the value of a variable"
    raise KeyError("bad\\n" + os.environ["LLAMA_API_KEY"] + " a private prompt")

owner, _, name = sys.argv.pop(1).rpartition(".")
setattr(pkgutil.resolve_name(owner), name, planted_fault)
main()
"""
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal or signals")


def faulty(function, *arguments):
    return [sys.executable, "-c", FAULTY_COMMAND, function, *map(str, arguments)]


def environment(cache):
    return os.environ | {"LLMTOP_CACHE": str(cache), "LLAMA_API_KEY": SECRET, "TERM": "xterm-256color"}


def named_log(message):
    return Path(re.search(r"in (\S+\.log)$", message.strip())[1]).read_text()


def all_commands(command):
    yield command
    if isinstance(command, click.Group):
        for below in command.commands.values():
            yield from all_commands(below)


def test_every_command_has_the_option():
    for command in all_commands(llmtop):
        assert ["-v", "--verbose"] in [list(parameter.opts) for parameter in command.params], command.name


@pytest.mark.parametrize("line", ["-v profile FILE", "profile FILE --verbose", "-v FILE"])
def test_verbose_may_stand_anywhere_and_leaves_the_result_alone(line):
    result = run(*(RECORDING if word == "FILE" else word for word in line.split()))
    assert re.search(r"Running `llmtop (profile|live)` with llmtop \d", result.stderr)
    assert "Largest stages" in result.stdout and "Running" not in result.stdout


def test_verbose_tells_what_the_worker_did_but_not_the_prompt(tiny):
    lines = run("profile", tiny, "-n", 1, "-t", 1, "-p", "the a", "-v").stderr
    worker = re.search(r"Started worker (\d+) for work", lines)[1]
    assert f"[{worker}] llmtop.engine.model.sources: The model {tiny} is the file {tiny}" in lines
    assert "on the engine numpy" in lines and "kernels, and found" in lines
    assert f"Worker {worker} ended with code 0" in lines
    assert "the a" not in lines


def test_a_good_run_and_bad_input_leave_no_log(tmp_path):
    assert run("profile", RECORDING, env={"LLMTOP_CACHE": str(tmp_path)}).stderr == ""
    run("info", "missing.gguf", code=2, env={"LLMTOP_CACHE": str(tmp_path)})
    assert not (tmp_path / "logs").exists()


def test_a_failed_command_names_a_log_with_its_traceback_and_no_secret(tiny, tmp_path):
    command = faulty("llmtop.engine.model.tokenizer.load_tokenizer", "tokenize", tiny, "-p", "a private prompt")
    result = subprocess.run(command, capture_output=True, text=True, env=environment(tmp_path))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 3 and line.startswith("llmtop: The command failed with KeyError")
    log = named_log(line)
    assert "in planted_fault" in log and f"is the file {tiny}" in log
    for private in (SECRET, "a private prompt", os.environ["HOME"] + " is the value"):
        assert private not in log + line


def test_without_a_writable_log_the_error_is_still_one_line(tmp_path):
    (tmp_path / "file").touch()
    command = faulty("llmtop.recordings.read", "profile", RECORDING)
    result = subprocess.run(command, capture_output=True, text=True, env=environment(tmp_path / "file"))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 3 and "KeyError" in line and "The log could not be written" in line


@posix_only
def test_a_failed_input_thread_is_a_failure_of_the_command(tmp_path):
    program, *arguments = faulty("textual.drivers.linux_driver.LinuxDriver.run_input_thread", "replay", RECORDING)
    terminal = pexpect.spawn(program, arguments, env=environment(tmp_path), timeout=120, encoding="utf-8")
    (line,) = terminal.read().rpartition("\x1b[?1049l")[2].splitlines()
    assert terminal.wait() == 3 and "the terminal could not be read" in line
    assert "in planted_fault" in named_log(line) and SECRET not in named_log(line)


@posix_only
@pytest.mark.parametrize("function", ["llmtop.tui.app.Dashboard.draw", "llmtop.tui.sources.Replay.poll"])
def test_a_failed_dashboard_restores_the_terminal_and_names_a_log(tmp_path, function):
    program, *arguments = faulty(function, "replay", RECORDING)
    terminal = pexpect.spawn(program, arguments, env=environment(tmp_path), timeout=120, encoding="utf-8")
    output = terminal.read()
    (line,) = output.rpartition("\x1b[?1049l")[2].splitlines()
    assert terminal.wait() == 3 and "llmtop: The command failed with KeyError" in line
    assert "Traceback" not in output and SECRET not in output
    assert "in planted_fault" in named_log(line)


@posix_only
def test_a_verbose_dashboard_logs_to_the_file(tiny):
    env = os.environ | {"TERM": "xterm-256color"}
    terminal = pexpect.spawn(COMMAND, [str(tiny), "-t", "1", "-v"], env=env, timeout=120, encoding="utf-8")
    terminal.expect("unattributed")
    assert "is the file" not in terminal.before
    terminal.send("q")
    terminal.expect(r"The log is in \S+\.log")
    assert f"is the file {tiny}" in named_log(terminal.after)
    terminal.read()
    assert terminal.wait() == 0


def test_a_failed_worker_names_a_log_with_its_traceback():
    from llmtop.engine.inference.profiling.launch import work

    with pytest.raises(EngineError, match="The engine failed with AttributeError") as failure:
        isolated(work, None)
    assert re.search(r'launch\.py", line \d+, in work', named_log(str(failure.value)))


def crash(_link):
    os.write(2, b"assertion failed\n")
    os.abort()


@posix_only
def test_a_crashed_worker_names_a_log_with_its_stack():
    with pytest.raises(EngineError, match=r"died \(SIGABRT\)\. It said: assertion failed\.") as failure:
        isolated(crash)
    assert "in crash" in named_log(str(failure.value))


def test_logs_are_bounded_in_number_and_size(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMTOP_CACHE", str(tmp_path))
    for number in range(30):
        logs.append_to_file(f"llmtop-{number:02}", ["a line"])
    assert sorted(path.stem for path in (tmp_path / "logs").iterdir()) == [f"llmtop-{n}" for n in range(10, 30)]
    for _ in range(5):
        path = logs.append_to_file("llmtop-29", ["x" * 600_000, "the end"])
    sizes = [each.stat().st_size for each in path.parent.iterdir()]
    assert len(sizes) == 20 and max(sizes) <= 1 << 20
    assert path.read_text().endswith("the end\n")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://me:p@ss@localhost:8080/v1", "http://***@localhost:8080/v1"),
        ("GET https://example.org/m.gguf?Signature=abc&x=1 failed", "GET https://example.org/m.gguf?*** failed"),
        ("{'Authorization': 'Bearer abc'}", "{'Authorization': 'Bearer ***'}"),
        ("llama-server --api-key abc -t 4", "llama-server --api-key *** -t 4"),
        ("['llama-server', '-hft', 'abc']", "['llama-server', '-hft', '***']"),
        ("HF_TOKEN=abc api_key='abc'", "HF_TOKEN=*** api_key='***'"),
        ("hf_" + "a" * 34, "hf_***"),
        ("prompt_tokens=16 in hf_hub_download", "prompt_tokens=16 in hf_hub_download"),
    ],
)
def test_secrets_are_known_by_their_form(text, expected):
    assert redacted(text) == expected


def test_a_name_cannot_steer_the_terminal_or_forge_a_line(capsys):
    log = logs.Log()
    log.is_verbose = True
    log.handle(logging.makeLogRecord({"name": "engine", "msg": "é\x1b[2J\nforged"}))
    assert capsys.readouterr().err.endswith("engine: é\\x1b[2J\\nforged\n")
