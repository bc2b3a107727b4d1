"""The helpers that start real servers must work, and must never turn a missing program into a quiet pass."""

import psutil
import pytest

from tests.programs import find_llama_cpp, llama_server, ollama_server


def test_llama_server_gets_its_flags_prefix_and_environment(tiny):
    prefix = "env", "LLAMA_ARG_N_PARALLEL=3"
    with llama_server(tiny, "--alias", "named", prefix=prefix, env={"LLAMA_ARG_ENDPOINT_METRICS": 1}) as server:
        properties = server.json("/props")
        assert (properties["model_alias"], properties["total_slots"]) == ("named", 3)
        assert "llamacpp:prompt_tokens_total" in server.request("/metrics")
    assert not psutil.pid_exists(server.process.pid)


def test_a_server_that_cannot_start_shows_its_log(tiny):
    with pytest.raises(pytest.fail.Exception, match="--no-such-flag"), llama_server(tiny, "--no-such-flag"):
        pass


def test_ollama_runs_an_imported_file_and_leaves_no_runner(tiny):
    with ollama_server() as server:
        name = server.create("tiny", tiny, num_ctx=256, num_thread=1)
        assert server.json("/api/generate", {"model": name, "stream": False})["done_reason"] == "load"
        (loaded,) = server.json("/api/ps")["models"]
        assert loaded["context_length"] == 256
        runners = psutil.Process(server.process.pid).children()
    _, alive = psutil.wait_procs(runners, timeout=30)
    assert runners and not alive


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_a_missing_program_skips_a_test_except_in_ci(monkeypatch, required, outcome):
    monkeypatch.delenv("LLMTOP_TEST_LLAMA_CPP", raising=False)
    monkeypatch.setenv("LLMTOP_TEST_REQUIRE_PROGRAMS", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="not on PATH") as raised:
        find_llama_cpp("llama-absent")
    assert raised.type is outcome
