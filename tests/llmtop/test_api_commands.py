"""`verify`, `run`, `attach` and `tune` from Python."""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import llmtop
from llmtop.engine.session import Session
from tests.attaching import complete
from tests.helpers import run
from tests.llmtop.test_tune import server  # noqa: F401 (a fixture)
from tests.programs import find_llama_cpp, llama_server

SLEEPER = [sys.executable, "-c", "import time; time.sleep(600)"]


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    """Gives the signals handlers of the test's own, and checks that they and the list of processes stay."""

    def handler(*_):
        raise KeyboardInterrupt

    earlier = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    children = set(psutil.Process().children())
    yield
    assert [signal.signal(number, before) for number, before in earlier.items()] == [handler, handler]
    assert set(psutil.Process().children()) <= children


def in_a_thread(function, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **options).result()


def test_every_listed_name_exists():
    assert all(getattr(llmtop, name) for name in llmtop.__all__)


def test_verify_gives_what_the_command_does(tiny, tmp_path):
    result = in_a_thread(llmtop.verify, tiny, ids=[5, 6, 7], threads=1)
    assert result.passed
    assert "same top token" in str(result)
    result.save(tmp_path / "verify.json")
    arguments = ("verify", tiny, "--ids", "5,6,7", "-t", 1)
    assert json.loads((tmp_path / "verify.json").read_text()) == json.loads(run(*arguments, "--format", "json").stdout)
    assert run(*arguments).stdout.splitlines()[-1].startswith("Next, see where its time goes: llmtop profile")


def test_run_ends_with_the_program(tiny, tmp_path):
    command = [find_llama_cpp("llama-bench"), "-m", tiny, "-t", 1, "-p", 0, "-n", 8, "-r", 1]
    report = in_a_thread(llmtop.run, command, record=tmp_path / "run.json", redact=True)
    by_command = json.loads(run("run", "--format", "json", "--", *command).stdout)
    assert isinstance(report, llmtop.Report)
    assert report.passes.total == by_command["passes"]["total"] == 8
    assert report.model.path == "tiny.gguf"
    assert llmtop.profile(tmp_path / "run.json").passes == report.passes


def test_run_stops_the_program_after_the_duration():
    with pytest.warns(UserWarning, match="ran no model"):
        assert llmtop.run(SLEEPER, duration=0.5).passes.total == 0


def test_an_interrupted_run_stops_the_program(monkeypatch):
    def interrupt(_source):
        raise KeyboardInterrupt

    monkeypatch.setattr(Session, "is_time_up", property(interrupt))
    with pytest.raises(KeyboardInterrupt):
        llmtop.run(SLEEPER)


def test_a_program_that_fails_raises(capsys):
    with pytest.raises(llmtop.EngineError, match="exit code 1"):
        llmtop.run([sys.executable, "-c", "raise SystemExit('no such model')"])
    assert "no such model" in capsys.readouterr().err


def test_attach_sees_requests_and_leaves_the_server_running(tiny, tmp_path):
    with llama_server(tiny, "--metrics") as llama, ThreadPoolExecutor(1) as pool:
        record = tmp_path / "attach.json"
        watch = pool.submit(llmtop.attach, llama.process.pid, duration=3, record=record, redact=True)
        while not watch.done():
            complete(llama, 8)
            time.sleep(0.1)
        assert watch.result().serving.generated_tokens >= 8
        assert llama.process.poll() is None
    assert b"tiny.gguf" in record.read_bytes()
    assert bytes(tiny.parent) not in record.read_bytes()


def test_tune_measures_the_given_command(server):  # noqa: F811 (a fixture)
    result = in_a_thread(
        llmtop.tune, server, share_cores=True, tokens=4, prompt_tokens=8, keep=["-t", "-fa"], tries={"-ctk": ["bad"]}
    )
    assert [trial.error is None for trial in result.trials] == [True, False]
    assert result.baseline.value > 0
    assert result.output_tokens == 4
    assert "tok/s" in str(result)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: llmtop.run("llama-server -m a.gguf"), "list of words"),
        (lambda: llmtop.run(SLEEPER, duration=float("nan")), "duration"),
        (lambda: llmtop.run(SLEEPER, assertions={"speed": 1}), "no gate"),
        (lambda: llmtop.attach(os.getpid(), duration=None), "when to end"),
        (lambda: llmtop.verify("a.gguf", record="a.json"), "no option record"),
        (lambda: llmtop.verify("a.gguf", max_kl=-1), "max_kl"),
        (lambda: llmtop.tune(SLEEPER, objective="fast"), "no objective"),
        (lambda: llmtop.tune(SLEEPER, keep="-t"), "are lists"),
        (lambda: llmtop.tune(SLEEPER, concurrency=1.5), "whole number"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(llmtop.InputError, match=cause):
        call()
