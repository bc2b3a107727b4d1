"""From a slow recording to a proven fix, on a real llama-server: bench --like, diff, tune --like and their hints."""

import json
import random
import sys

import pytest

import llmtop
from llmtop.engine.bench.tune.price import Sample
from scripts.random_models import Spec, write_model
from tests import simulated_tuning
from tests.helpers import DATA, refusal, run, run_json
from tests.probing import probed_llama_server
from tests.programs import find_llama_cpp, llama_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The probe needs Linux.")
MODEL = Spec(layers=4, width=256, head_size=64, hidden=768, kind="Q8_0")
# A made-up model's other tokens would not come back as they were written.
FLAGS = ("-c", 2048, "-np", 1, "-t", 1, "--grammar", "root ::= [b]+")


def two_agents(probed):
    """They take turns, and each adds to its own conversation. Gives the server's timings."""
    draws = random.Random(0)
    histories = [[], []]
    timings = []
    for turn in range(10):
        history = histories[turn % 2]
        history.append({"role": "user", "content": "".join(draws.choices("cdfjklmopq", k=30 if history else 700))})
        answer = probed.server.json("/v1/chat/completions", {"messages": history, "max_tokens": 4, "ignore_eos": True})
        history.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        timings.append(answer["timings"])
    return timings


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    """The model, and for each of two servers its recording and its timings."""
    folder = tmp_path_factory.mktemp("agents")
    model = write_model(folder / "model.gguf", MODEL)
    sides = {}
    for side, mib in (("slow", 0), ("mended", 1024)):
        (folder / side).mkdir()
        with probed_llama_server(folder / side, model, *FLAGS, "--cache-ram", mib, options=("--redact",)) as probed:
            sides[side] = folder / side / "recording.json", two_agents(probed)
    return model, sides


def test_from_a_finding_to_a_proven_fix(agents, tmp_path):
    model, sides = agents
    (slow, timings), (mended, _) = sides["slow"], sides["mended"]
    calm = tmp_path / "calm.json"  # Beside other tests, a busy machine may be the first finding.
    recording = llmtop.load(slow)
    recording.readings.clear()
    llmtop.profile(recording, record=calm, redact=True)
    assert f"llmtop tune --like {calm} -- llama-server" in run("profile", calm).stdout.splitlines()[-1]

    with probed_llama_server(tmp_path, model, *FLAGS, "--cache-ram", 0) as probed:
        (row,) = run_json("bench", probed.server.url, "--like", slow)["results"]
    prompt_tokens = sum(each["prompt_n"] + each["cache_n"] for each in timings) / len(timings)
    assert (row["requests"], row["failed"], row["output_tokens"]) == (10, 0, 40)
    assert row["prompt_tokens"] == pytest.approx(prompt_tokens, rel=0.1)
    assert row["cached_tokens"] < 0.1 * prompt_tokens
    assert "evicted" in [finding["cause"] for finding in probed.report["findings"]]

    diff = run_json("diff", slow, mended)
    assert diff["wait"]["is_same_traffic"] and "prompt_cache_miss" in diff["wait"]["findings_that_went"]
    assert diff["wait"]["a"]["reread_s"] > diff["wait"]["a"]["total_s"] / 2 and not diff["wait"]["b"]["reread_s"]
    assert run("diff", slow, mended).stdout.startswith("wait")


def test_a_replay_hits_the_cache_as_the_clients_did_and_a_recorded_load_says_why_it_waited(agents, tmp_path):
    model, sides = agents
    mended, timings = sides["mended"]
    record = tmp_path / "load.json"
    with probed_llama_server(tmp_path, model, *FLAGS, "--cache-ram", 1024) as probed:
        result = run_json("bench", probed.server.url, "--like", mended, "--concurrency", "1,2", "--record", record)
    cached_share = sum(each["cache_n"] for each in timings) / sum(
        each["prompt_n"] + each["cache_n"] for each in timings
    )
    assert [row["requests"] for row in result["results"]] == [10, 20]
    for row in result["results"]:
        assert row["cached_tokens"] / row["prompt_tokens"] == pytest.approx(cached_share, abs=0.05)
    assert result["server"]["verdict"].startswith("Clients waited")
    assert json.loads(record.read_text())["header"]["source"]["url"] == probed.server.url


def test_a_replay_runs_on_a_server_whose_context_is_the_fault(agents):
    model, sides = agents
    with llama_server(model, *FLAGS, "-c", 256) as server:
        (row,) = json.loads(run("bench", server.url, "--like", sides["slow"][0], "--format", "json", code=3).stdout)[
            "results"
        ]
    assert (row["requests"], row["failed"]) == (10, 10)


def test_tune_finds_a_context_that_answers_if_every_request_fails(agents):
    model, sides = agents
    slow, timings = sides["slow"]
    command = (find_llama_cpp("llama-server"), "-m", model, *FLAGS, "-c", 256)
    tuning = json.loads(run("tune", "--like", slow, "--share-cores", "--format", "json", "--", *command).stdout)
    own, mended = tuning["trials"]
    context = int(mended["changes"]["-c"])
    longest = max(each["prompt_n"] + each["cache_n"] + each["predicted_n"] for each in timings)
    assert longest < context < 3 * longest
    assert (own["error"], mended["error"], tuning["gain"]["ratio"]) == ("every request failed", None, None)
    assert f"With -c {context} the server answers." in tuning["notes"][0]

    result = run("tune", "--like", slow, "--share-cores", "--keep=-c", "--", *command, code=3)
    assert "every request failed. Mend that first, most often with a larger -c." in result.stderr


def test_tune_tries_the_findings_flags_first(agents):
    model, sides = agents
    command = (find_llama_cpp("llama-server"), "-m", model, *FLAGS, "--cache-ram", 0)
    kept = [f"--keep={flag}" for flag in ("-t", "-tb", "-ub", "-fa", "-np")]
    options = ("--like", sides["slow"][0], "--budget", 90, "--share-cores", "--format", "json", *kept)
    tuning = json.loads(run("tune", *options, "--", *command).stdout)
    assert tuning["objective"] == "wait"
    assert tuning["trials"][1]["changes"] == {"--cache-ram": "8192"}
    if tuning["verdict"] == "faster":  # Whether the proof ends in time depends on the machine.
        assert [price["name"] for price in tuning["prices"]] == ["cold_ttft_ms", "tpot_ms", "peak_memory_mb"]


def test_a_gain_is_printed_beside_what_got_worse():
    from llmtop.exports.tune import headline

    tuning = simulated_tuning.tune(
        lambda line: 20 if "-t 4" in line else 10,
        price_of=lambda line: Sample(4500 if "-t 4" in line else 3400, 10, 500),
    )
    assert headline(tuning)[1] == "Price: the first token of a cold prompt of 128 tokens goes from 3,400 to 4,500 ms."


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("--like", DATA / "recording-v1.json"), "this recording has none"),
        (("--like", DATA / "recording-v2.json", "--rate", 2), "--like gives the requests"),
        (("--like", DATA / "recording-v2.json", "-n", 2), "--like gives the lengths"),
    ],
)
def test_refusals(words, said):
    assert said in refusal("bench", "http://127.0.0.1:1", *words)
    assert said in refusal("tune", *words, "--", "llama-server")
