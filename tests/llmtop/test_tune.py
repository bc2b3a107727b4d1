"""`llmtop tune` on a real llama-server. Nothing here depends on which command is faster."""

import json
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from scripts.random_models import Spec, weights, write_model
from tests.helpers import COMMAND, refusal, run
from tests.programs import PATIENCE_SECONDS, POLL_SECONDS, find_llama_cpp, llama_server

KEY = "a-key-for-the-real-server"
# Other tests run servers meanwhile.
LOAD = ("--share-cores", "-n", "4", "--prompt-tokens", "8", "--keep=-t", "--keep=-fa", "--format", "json")


@pytest.fixture
def server(tmp_path):
    # A random model's byte tokens are no UTF-8, and llama-server answers that with an error. These never win.
    tensors = dict(weights(Spec()))
    tensors["output.weight"][:259] = 0
    model = write_model(tmp_path / "tiny.gguf", Spec(), list(tensors.items()))
    flags = ["-t", "1", "-c", "1024", "--top-k", "1", "--chat-template", "chatml", "--api-key", KEY]
    return [find_llama_cpp("llama-server"), "-m", str(model), *flags]


@contextmanager
def tuning_until_a_trial_runs(server):
    """Yields llmtop's process and the server of its second trial."""
    command = [COMMAND, "tune", *LOAD, "--try=--seed=1,2,3,4", "--", *server]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as llmtop:
        try:
            yield llmtop, second_trial_of(llmtop)
        finally:
            llmtop.kill()


def second_trial_of(llmtop):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while llmtop.poll() is None and time.monotonic() < deadline:
        for child in psutil.Process(llmtop.pid).children():
            with suppress(psutil.NoSuchProcess):
                if "--seed" in child.cmdline():
                    return child
        time.sleep(POLL_SECONDS)
    pytest.fail("No second trial was started.")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_refused_flag_is_a_result_and_the_key_appears_nowhere(server):
    result = run("tune", *LOAD, "--try=-ctk=nonsense", "--", *server)
    tuning = json.loads(result.stdout)
    own, refused = tuning["trials"]
    assert own["value"] > 0
    assert "exit code 1" in refused["error"]
    assert tuning["verdict"] == "no change"
    assert tuning["best"]["command"] == ["***" if word == KEY else word for word in server]
    assert KEY not in result.stdout + result.stderr


def test_no_trial_outlives_kill_9(server):
    with tuning_until_a_trial_runs(server) as (llmtop, trial):
        llmtop.kill()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while is_alive(trial) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    assert not is_alive(trial)


def test_ctrl_c_keeps_the_trials(server):
    with tuning_until_a_trial_runs(server) as (llmtop, trial):
        llmtop.send_signal(signal.SIGINT)
        tuning = json.loads(llmtop.communicate(timeout=PATIENCE_SECONDS)[0])
    assert tuning["interrupted"]
    assert tuning["trials"][0]["value"] > 0
    assert not is_alive(trial)


def test_no_trial_starts_on_the_cores_of_a_running_server(server, tiny):
    with llama_server(tiny):
        assert "would share cores with" in refusal("tune", "--budget", 20, "--", *server)


def test_a_trial_neither_needs_the_key_nor_writes_the_log_that_env_gives(server, tmp_path):
    log = tmp_path / "server.log"
    log.write_text("the real server's log")
    command = ["env", f"LLAMA_API_KEY={KEY}", f"LLAMA_LOG_FILE={log}", f"LLAMA_ARG_LOG_FILE={log}", *server]
    assert json.loads(run("tune", *LOAD, "--", *command).stdout)["baseline"]["value"] > 0
    assert log.read_text() == "the real server's log"


def test_a_program_that_is_missing_is_refused(tmp_path):
    assert "Give the path of a llama-server" in refusal("tune", "--", tmp_path / "none", "-m", "model.gguf")


def test_a_server_behind_wrappers_is_tuned_and_keeps_them(server):
    command = ["nice", "-n", "1", "env", "HF_TOKEN=a-token-for-downloads", *server]
    tuning = json.loads(run("tune", *LOAD, "--", *command).stdout)
    assert tuning["best"]["command"][:6] == ["nice", "-n", "1", "env", "HF_TOKEN=***", server[0]]
    assert tuning["baseline"]["value"] > 0
