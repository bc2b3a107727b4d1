"""`llmtop bench URL`, against a mock and against the real servers."""

import csv
import json
import signal
import subprocess
import time

from tests.helpers import COMMAND, run, run_json
from tests.programs import PATIENCE_SECONDS, llama_server, ollama_server
from tests.streaming import mock_server


def test_the_same_url_twice_is_two_servers():
    with mock_server(gap_s=0.001) as mock:
        text = run("bench", mock.url, mock.url, "--concurrency", "1,2", "-n", 4, "--runs", 3).stdout
    assert f"A: {mock.url}" in text
    assert f"B: {mock.url}" in text
    assert "Server B holds" in text
    assert text.endswith(f"llmtop attach {mock.url}\n")


def test_failures_are_counted_and_fail_the_gate():
    with mock_server(gap_s=0.01) as good, mock_server(gap_s=0.01, fails_every=5) as bad:
        result = run_json("bench", good.url, bad.url, "-n", 4, "--warmup", 0, "--fail-on-regression", 1000, code=1)
    a, b = result["results"]
    assert (a["server"], a["requests"], a["failed"]) == ("A", 20, 0)
    assert (b["server"], b["requests"], b["failures"]) == ("B", 20, {"HTTP 429: too busy": 4})


def test_the_last_line_blames_failed_requests_and_not_the_speed():
    with mock_server(gap_s=0.01) as good, mock_server(gap_s=0.01, fails_every=5) as bad:
        text = run("bench", good.url, bad.url, "-n", 4, "--warmup", 0, "--fail-on-regression", 1000, code=1).stdout
    assert text.splitlines()[-1].startswith("Gate failed: B failed requests where A failed none. Smallest")
    assert "slower" not in text


def test_csv_and_the_warning_of_cut_prompts():
    with mock_server(context=200) as mock:
        result = run(
            "bench", mock.url, "--prompt-tokens", "100,400", "-n", 4, "--rate", 200, "--requests", 3, "--format", "csv"
        )
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert [(row["prompt_tokens"], row["output_tokens"]) for row in rows] == [("100", "12"), ("200", "12")]
    assert float(rows[0]["ttft_ms_p95"]) > 0
    assert "cut prompts of 400 tokens short" in result.stderr


def test_neither_the_key_nor_a_prompt_is_shown(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "echo the key"}\n{"prompt": "private words"}\n')
    with mock_server() as mock:
        result = run("bench", mock.url, "--prompts", path, "--api-key", "open-sesame", "--format", "json")
    assert json.loads(result.stdout)["results"][0]["failures"] == {"HTTP 401: bad key ***": 1}
    assert "open-sesame" not in result.stdout + result.stderr
    assert "private words" not in result.stdout + result.stderr


def test_ctrl_c_keeps_what_was_measured(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "one"}\n{"prompt": "two"}\n{"prompt": "hang"}\n')
    with mock_server() as mock:
        command = [COMMAND, "bench", mock.url, "--prompts", path, "--warmup", "0", "--format", "json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while len(mock.bodies) < 3 and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            result = json.loads(process.communicate(timeout=PATIENCE_SECONDS)[0])
    assert (process.returncode, result["interrupted"]) == (130, True)
    assert (result["results"][0]["requests"], result["results"][0]["failed"]) == (2, 0)


def test_llama_server_counts_the_same_tokens_and_caches_only_the_prefix(tiny):
    # A random model writes broken UTF-8, which the server's chat parser refuses.
    flags = ("--ctx-size", 1024, "--parallel", 1, "--chat-template", "chatml", "--grammar", "root ::= [a-z]+")
    with llama_server(tiny, *flags) as server:
        load = ("--prompt-tokens", 200, "--depth", "0,200", "-n", 8, "--requests", 2)
        shallow, deep = run_json("bench", server.url, *load)["results"]
    assert (shallow["engine"], shallow["output_tokens"], deep["output_tokens"]) == ("llama-server", 16, 16)
    assert shallow["cached_tokens"] < 40
    assert deep["cached_tokens"] > 150


def test_ollama_is_loaded_once_for_both_of_its_apis(tiny):
    with ollama_server() as server:
        server.create("tiny", tiny, num_thread=1, num_ctx=512)
        rows = run_json("bench", server.url, f"{server.url}/v1", "-n", 4, "--runs", 1, "--requests", 2)["results"]
        log = server.log()
    assert [(row["engine"], row["requests"], row["failed"]) for row in rows] == [("Ollama", 2, 0)] * 2
    assert '"/api/chat"' in log
    assert '"/v1/chat/completions"' in log
    assert len([line for line in log.splitlines() if "starting runner" in line and "--model" in line]) == 1
