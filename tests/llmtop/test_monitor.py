"""A real monitor beside a real llama-server with the probe, held against the server's own timings."""

import json
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import llmtop
from llmtop.engine.probe.build import probe_library
from tests.attaching import Watching, listener
from tests.helpers import COMMAND, refusal, run, run_json
from tests.probing import Probed
from tests.programs import PATIENCE_SECONDS, free_port, llama_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The probe needs Linux.")
SECRET = "jklmopqrsuvwxyz"


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@contextmanager
def monitor(folder, *targets):
    port = free_port()
    words = [COMMAND, "monitor", *targets, "--listen", str(port), "--store", folder / "history.sqlite"]
    with (folder / "log").open("w") as log, subprocess.Popen(words, stderr=log) as process:
        process.port = port
        process.log = (folder / "log").read_text
        try:
            yield process
        finally:
            process.terminate()


def scrape(process):
    """Gives each sample's value by its name and its labels, without the server and the model."""
    text = httpx.get(f"http://127.0.0.1:{process.port}/metrics", trust_env=False).text
    assert SECRET not in text
    values = Counter()
    for sample in (each for family in text_string_to_metric_families(text) for each in family.samples):
        assert sample.labels.keys() >= {"server", "model"}
        values[sample.name, *(value for name, value in sample.labels.items() if name not in ("server", "model"))] += (
            sample.value
        )
    return values


def never_ending(_):
    while True:
        time.sleep(0.1)
        yield b""


def test_metrics_and_history_through_a_restart_a_hanging_neighbour_and_a_kill(tiny, tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setattr("tests.programs.free_port", lambda: port)
    environment = {"LD_PRELOAD": probe_library()}
    store = tmp_path / "history.sqlite"
    timings = []

    def serve(server, requests):
        for turn in range(requests):
            timings.append(Probed(server, None).complete(f"{turn}{SECRET}", 20, ignore_eos=True)["timings"])
        until(lambda: scrape(process)["gen_ai_server_request_duration_seconds_count",] == len(timings))

    with listener(never_ending) as hanging, monitor(tmp_path, f"http://127.0.0.1:{port}", hanging) as process:
        until(lambda: "goes on trying" in process.log())
        with llama_server(tiny, "-c", 512, env=environment) as server:
            until(lambda: "with the probe" in process.log() and scrape(process)["llmtop_up",])
            beside = Watching(server.process.pid)
            serve(server, 5)
            # A request's first token comes from its prompt's pass.
            assert beside.finish().report.decode.tokens == 5 * 19
        until(lambda: not scrape(process)["llmtop_up",])
        with llama_server(tiny, "-c", 1024, env=environment) as server:
            until(lambda: process.log().count("with the probe") == 2 and scrape(process)["llmtop_up",])
            serve(server, 3)
            values = scrape(process)
            assert "Another monitor writes to" in refusal("monitor", server.url, "--store", store)
            other = tmp_path / "other.sqlite"
            assert "Cannot serve metrics" in refusal("monitor", server.url, "--store", other, "--listen", process.port)
            process.send_signal(signal.SIGKILL)

    prompt_tokens = sum(each["prompt_n"] + each["cache_n"] for each in timings)
    assert (values["llmtop_tokens_total", "prompt"], values["llmtop_tokens_total", "generated"]) == (prompt_tokens, 160)
    assert values["gen_ai_server_time_to_first_token_seconds_count",] == 8
    decode_s = sum(each["predicted_ms"] for each in timings) / 1000
    assert values["llmtop_wait_seconds_total", "decode"] == pytest.approx(decode_s, rel=0.25)
    assert values["llmtop_stage_seconds_total", "cpu", "mlp"] > 0

    with closing(sqlite3.connect(store)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    assert store.stat().st_mode & 0o077 == 0
    (report,) = run_json("history", "--store", store, "--since", "1h", "--server", port)["servers"]
    assert (report["serving"]["requests"], report["serving"]["prompt_tokens"]) == (8, prompt_tokens)
    assert report["passes"]["dropped"] == 0
    assert sum(row["passes"] for row in report["models"]) >= 8 * 20
    assert report["waits"]["decode_s"] == pytest.approx(values["llmtop_wait_seconds_total", "decode"])
    assert [(each["what"], each["before"], each["after"]) for each in report["history"]["changes"]] == [
        ("-c", "512", "1024")
    ]
    assert "reloads" not in json.dumps(report["findings"])
    assert [each.serving.requests for each in llmtop.history("1h", store=store)] == [8]
    for name in ("a.txt", "a.md", "a.csv", "a.svg", "a.trace.json", "a.html"):
        run("history", "--store", store, "--redact", "-o", tmp_path / name)
        assert str(tiny.parent) not in (tmp_path / name).read_text()
    assert "has nothing from" in refusal("history", "--store", store, "--since", "3d", "--until", "2d")
    assert "has no server" in refusal("history", "--store", store, "--server", "elsewhere")
