"""vLLM 0.32 and SGLang 1.0.1, played back from real scrapes and held against the clock of their clients.

Each file in tests/data/scrapes is one run of SmolLM2-135M on a processor. It holds the whole of /metrics twice a
second, and for each request the times at which its client sent it and got each chunk, with the usage that it was told.
"""

import json
import lzma
import re
import statistics
import subprocess
import sys
from functools import cache
from pathlib import Path

import psutil
import pytest
from pytest import approx

from llmtop.engine.adapters import llama_server, sglang, vllm
from llmtop.engine.analysis.polled import ESTIMATED_DECODE
from llmtop.engine.analysis.report import build_report
from llmtop.engine.analysis.symptoms import is_busy
from llmtop.engine.records.header import Source
from llmtop.engine.records.readings import Counters, Reading
from llmtop.engine.records.recording import Recording
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.headers import server_header
from llmtop.engine.servers.http import Client
from llmtop.engine.servers.meters import ServerMeters
from llmtop.engine.servers.metrics import CounterGrowth, parse_metrics
from llmtop.engine.servers.metrics_server import MetricsPoller, Poll
from llmtop.engine.servers.polling import Numbering
from tests.attaching import Watching, listener, reply

SCRAPES = Path(__file__).parents[2] / "data" / "scrapes"
WITHOUT_A_QUEUE = [
    *("vllm-one-client", "vllm-three-clients", "vllm-staggered", "vllm-changing-head", "vllm-conversation"),
    *("sglang-one-client", "sglang-three-clients", "sglang-changing-head"),
]


@cache
def stored(name):
    return json.loads(lzma.decompress((SCRAPES / f"{name}.json.xz").read_bytes()))


def adapter_of(name):
    return vllm.ADAPTER if name.startswith("vllm") else sglang.ADAPTER


@cache
def played_back(name):
    """Returns a recording with a reading at every second scrape, of a process that always keeps a core busy."""
    adapter = adapter_of(name)
    never_asked = Client("http://127.0.0.1")
    poller = MetricsPoller(never_asked, adapter, CommandLine.parse([adapter.word], {}), Numbering(0), is_new=False)
    recording = Recording(server_header(Source(kind="server", program=adapter.name), adapter.name, ["server"]), [])
    scrapes = stored(name)["scrapes"]
    before_ns = 0
    for number, (seconds, text) in enumerate(scrapes):
        at_ns = round(seconds * 1e9)
        for record in poller.take(Poll(at_ns, parse_metrics(text.encode(), adapter.metrics))):
            recording.add(record)
        if number % 2 == 0 or number == len(scrapes) - 1:
            since_ns = at_ns - before_ns
            process = Counters(cpu_ns=since_ns)
            recording.add(Reading(at_ns=at_ns, since_ns=since_ns, process=process, server=poller.counters()))
            before_ns = at_ns
    poller.close()
    return recording


def report_of(name):
    return build_report(played_back(name))


def total(name, key):
    return sum(request[key] for request in stored(name)["requests"])


def prompt_stretches(name):
    return [(request["sent"], request["chunks"][0]) for request in stored(name)["requests"]]


def whole_stretches(name):
    return [(request["sent"], request["chunks"][-1]) for request in stored(name)["requests"]]


def summed(stretches):
    return sum(end - start for start, end in stretches)


def covered(stretches):
    """Returns the seconds that lie in at least one of the stretches."""
    seconds = reached = 0
    for start, end in sorted(stretches):
        seconds += max(0, end - max(start, reached))
        reached = max(reached, end)
    return seconds


@pytest.mark.parametrize("name", [*WITHOUT_A_QUEUE, "sglang-queue"])
def test_totals_and_latencies_are_those_that_the_clients_saw(name):
    report = report_of(name)
    served = report.serving
    requests = len(stored(name)["requests"])
    assert served.requests == requests
    assert served.prompt_tokens == total(name, "prompt_tokens")
    assert (served.cached_tokens or 0) == total(name, "cached_tokens")
    assert served.generated_tokens == total(name, "generated_tokens")
    first_token_s = summed(prompt_stretches(name))
    decode_s = summed(whole_stretches(name)) - first_token_s
    assert served.ttft_ms.mean == approx(1000 * first_token_s / requests, rel=0.02)
    assert served.tpot_ms.mean == approx(1000 * decode_s / (served.generated_tokens - requests), rel=0.02)
    assert report.waits.decode_s == approx(decode_s, rel=0.02)
    assert report.waits.total_s == approx(first_token_s + decode_s, rel=0.02)


@pytest.mark.parametrize("name", WITHOUT_A_QUEUE)
def test_prefill_is_the_speed_of_the_server_however_many_prompts_share_a_pass(name):
    computed = total(name, "prompt_tokens") - total(name, "cached_tokens")
    assert report_of(name).prefill.tok_s == approx(computed / covered(prompt_stretches(name)), rel=0.1)


def decode_speed(name):
    """Returns the tokens that all clients got in a second in which none of them waited for a first token."""
    prompts = prompt_stretches(name)
    chunks = [at for request in stored(name)["requests"] for at in request["chunks"]]
    tokens = len([at for at in chunks if not any(start < at <= end for start, end in prompts)])
    seconds = covered(whole_stretches(name)) - covered(prompts)
    return tokens / seconds


@pytest.mark.parametrize("name", WITHOUT_A_QUEUE)
def test_decode_is_the_speed_of_all_clients_while_no_prompt_is_read(name):
    report = report_of(name)
    assert report.decode.tok_s == approx(decode_speed(name), rel=0.1)
    assert ESTIMATED_DECODE not in report.notes


def test_decode_is_called_an_estimate_where_answers_are_too_short_to_time():
    report = report_of("vllm-short-answers")
    assert report.decode.tok_s == approx(decode_speed("vllm-short-answers"), rel=0.2)
    assert ESTIMATED_DECODE in report.notes


def test_sglangs_answers_that_are_not_streamed_are_timed_in_full():
    name = "sglang-unstreamed"
    report = report_of(name)
    waited_s = summed(whole_stretches(name))
    assert report.waits.total_s == approx(waited_s, rel=0.02)
    assert report.waits.unseen_s < 0.02 * waited_s
    served = report.serving
    later_tokens = total(name, "generated_tokens") - served.requests
    assert served.requests * served.ttft_ms.mean + later_tokens * served.tpot_ms.mean == approx(
        1000 * waited_s, rel=0.02
    )


def test_sglangs_queue_is_booked_and_named():
    """Six clients came at once for four slots, so two waited until the first answers had ended."""
    requests = stored("sglang-queue")["requests"]
    first_end = min(request["chunks"][-1] for request in requests)
    late = [request for request in requests if request["chunks"][0] > first_end]
    report = report_of("sglang-queue")
    assert report.waits.queue_s == approx(sum(first_end - request["sent"] for request in late), rel=0.15)
    reading = [(first_end if each in late else each["sent"], each["chunks"][0]) for each in requests]
    computed = total("sglang-queue", "prompt_tokens") - total("sglang-queue", "cached_tokens")
    assert report.prefill.tok_s == approx(computed / covered(reading), rel=0.1)
    assert [finding.name for finding in report.findings] == ["queueing"]


def test_sglang_is_busy_while_it_generates_whatever_its_gauge_and_its_load_say():
    name = "sglang-one-client"
    readings = played_back(name).readings
    answers = [(request["chunks"][0] + 0.6, request["chunks"][-1]) for request in stored(name)["requests"]]
    generating = [each for each in readings if any(start < each.at_ns / 1e9 < end for start, end in answers)]
    assert {(reading.server.running, is_busy(reading)) for reading in generating} == {(1, True)}
    gauges = [parse_metrics(text.encode(), sglang.METRICS).running for _, text in stored(name)["scrapes"]]
    assert statistics.median(gauges) == 0
    assert not is_busy(readings[1])  # Its first prompt has not been read yet, and only its load is high.


@pytest.mark.parametrize(
    ("name", "is_noted"),
    [("vllm-changing-head", True), ("sglang-changing-head", True), ("vllm-conversation", False)],
)
def test_long_prompts_that_miss_the_cache_get_a_note_and_no_booked_seconds(name, is_noted):
    report = report_of(name)
    assert ("The prefix cache held 0%" in report.verdict) == is_noted
    assert (report.waits.reread_s, report.findings) == (None, [])


@pytest.mark.parametrize(("name", "other_paths"), [("vllm-one-client", 404), ("sglang-one-client", 401)])
def test_a_server_is_recognised_by_its_metrics(name, other_paths):
    """With --api-key, SGLang leaves only /metrics open."""
    scrapes = stored(name)["scrapes"]
    text = scrapes[0][1]
    with listener(lambda line: reply(text.encode()) if line == "GET /metrics" else reply(b"{}", other_paths)) as url:
        watching = Watching(f"{url}/v1")
        text = scrapes[-1][1]
        watching.finish()
    assert [(each.engine.name, each.description.name) for each in watching.models] == [(adapter_of(name).name, "smol")]
    assert watching.counted.generated_tokens == total(name, "generated_tokens")


@pytest.mark.parametrize(
    ("name", "label", "times"), [("vllm-three-clients", "engine", 2), ("sglang-three-clients", "tp_rank", 1)]
)
def test_engines_are_summed_and_ranks_that_share_a_batch_count_once(name, label, times):
    names = adapter_of(name).metrics
    text = stored(name)["scrapes"][-1][1]
    second = re.sub(f'(?<=[{{,]){label}="0"', f'{label}="1"', text)
    assert second != text
    alone = parse_metrics(text.encode(), names)
    both = parse_metrics((text + second).encode(), names)
    assert both.counters == approx({field: times * value for field, value in alone.counters.items()})
    assert both.decoded == times * alone.decoded


def test_sglangs_priorities_count_once():
    lines = [f'sglang:num_running_reqs{{priority="{each}"}} {count}' for each, count in [("", 3), ("0", 1), ("5", 2)]]
    assert parse_metrics("\n".join(lines).encode(), sglang.METRICS).running == 3


def test_a_servers_memory_and_work_include_its_workers():
    pause = "print(flush=True); input()"
    worker = f"held = b'x' * 200_000_000; {pause}; sum(range(10**7)); {pause}"
    server = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", server], **pipes) as process:
        process.stdout.readline()
        meters = ServerMeters()
        meters.follow(process.pid)
        meters.include_workers()
        process.stdin.write(b"\n")
        process.stdout.readline()
        counters, _ = meters.sample(is_busy=True)
        scheduling = meters.sample_scheduling()
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        sizes = [each.memory_info().rss for each in family]
        process.stdin.write(b"\n")
    assert 200e6 < max(sizes) <= counters.rss <= sum(sizes)
    assert counters.cpu_ns > 0
    assert sys.platform != "linux" or scheduling.run_ns > counters.cpu_ns / 2


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "9" * 400, "x", ""])
def test_a_sample_that_is_no_count_is_left_out(value):
    assert parse_metrics(f"vllm:generation_tokens_total {value}\n".encode(), vllm.METRICS) is None


def test_counters_may_start_again_or_be_missing_from_a_scrape():
    growth = CounterGrowth(llama_server.METRICS, starts_from_zero=False)
    for total in [100, 130, None, 135, 4, 10]:
        growth.add({} if total is None else {"generated_tokens": total})
    assert growth.take().generated_tokens == 35 + 10
