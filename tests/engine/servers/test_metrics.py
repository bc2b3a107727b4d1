"""vLLM and SGLang, as mocks with the metrics' names and labels from their source."""

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from llmtop.engine.adapters import llama_server, vllm
from llmtop.engine.servers.metrics import CounterGrowth, parse_metrics
from tests.attaching import Watching, listener, reply


class Metrics:
    """Both servers publish through prometheus_client, so this does too."""

    def __init__(self, prefix, other_paths=404):
        self.prefix = prefix
        self.other_paths = other_paths
        self.registry = CollectorRegistry()
        self.families = {}

    def of(self, kind, name, **labels):
        labels["model_name"] = "Qwen/Qwen3-8B"
        if name not in self.families:
            self.families[name] = kind(self.prefix + name, "A metric.", list(labels), registry=self.registry)
        return self.families[name].labels(**labels)

    def answer(self, line):
        return reply(generate_latest(self.registry)) if line == "GET /metrics" else reply(b"{}", self.other_paths)


def decoded_tokens(watching):
    return sum(each.server.progress.decoded_tokens for each in watching.readings if each.server.progress)


def test_vllm_is_summed_over_its_engines():
    vllm = Metrics("vllm:")
    for engine, cache_use in enumerate([0.25, 0.5]):
        vllm.of(Gauge, "num_requests_running", engine=engine).set(2)
        vllm.of(Gauge, "num_requests_waiting", engine=engine).set(3)
        vllm.of(Gauge, "kv_cache_usage_perc", engine=engine).set(cache_use)
        vllm.of(Counter, "generation_tokens", engine=engine).inc(5_000_000)
    with listener(vllm.answer) as url:
        watching = Watching(f"{url}/v1")
        for engine in range(2):
            vllm.of(Counter, "generation_tokens", engine=engine).inc(41)
            vllm.of(Counter, "prompt_tokens", engine=engine).inc(100)
            vllm.of(Counter, "prefix_cache_hits", engine=engine).inc(64)
            vllm.of(Histogram, "time_to_first_token_seconds", engine=engine).observe(0.25)
        watching.finish()
    counted = watching.counted
    assert (counted.prompt_tokens, counted.cached_tokens, counted.generated_tokens) == (72, 128, 82)
    assert (counted.requests, counted.first_token_ns) == (2, 500_000_000)
    server = watching.readings[-1].server
    assert (server.running, server.queued, server.cache_use) == (4, 6, 0.5)
    assert decoded_tokens(watching) == 82
    assert [(model.engine.name, model.description.name) for model in watching.models] == [("vLLM", "Qwen/Qwen3-8B")]


def test_sglang_has_a_live_speed_and_its_ranks_and_priorities_count_once():
    sglang = Metrics("sglang:", other_paths=401)  # With --api-key, /metrics stays open.
    ranks = [{"dp_rank": replica, "tp_rank": rank} for replica in range(2) for rank in range(2)]
    for rank in ranks:
        for priority, running in [("", 3), ("0", 1), ("5", 2)]:
            sglang.of(Gauge, "num_running_reqs", priority=priority, **rank).set(running)
        sglang.of(Counter, "realtime_tokens_total", mode="decode", **rank).inc(900)
    with listener(sglang.answer) as url:
        watching = Watching(url)
        for rank in ranks:
            sglang.of(Counter, "realtime_tokens_total", mode="decode", **rank).inc(30)
            sglang.of(Counter, "realtime_tokens_total", mode="prefill_compute", **rank).inc(500)
        sglang.of(Counter, "generation_tokens_total").inc(7)
        watching.finish()
    assert watching.models[0].engine.name == "SGLang"
    assert watching.readings[-1].server.running == 6
    assert decoded_tokens(watching) == 60
    assert watching.counted.generated_tokens == 7


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "9" * 400, "x", ""])
def test_a_sample_that_is_no_count_is_left_out(value):
    assert parse_metrics(f"vllm:generation_tokens_total {value}\n".encode(), vllm.METRICS) is None


def test_counters_may_start_again_or_be_missing_from_a_scrape():
    growth = CounterGrowth(llama_server.METRICS, starts_from_zero=False)
    for total in [100, 130, None, 135, 4, 10]:
        growth.add({} if total is None else {"generated_tokens": total})
    assert growth.take().generated_tokens == 35 + 10
