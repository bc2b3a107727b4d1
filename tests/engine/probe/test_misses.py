"""The ledger and the cause of each miss on a real llama-server, against its timings and the clients' clocks."""

import random
import sys
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from llmtop.engine.analysis.serving import ended_requests
from scripts.random_models import Spec, write_model
from tests.probing import probed_llama_server, probed_ollama

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The probe needs Linux.")
FLAGS = ("-c", 4096, "-t", 1)


def text(seed, letters=150):
    """A made-up model has a token for each of these letters, and merges none of them."""
    return "".join(random.Random(seed).choices("bcdfjklmopqrsuvwxyz", k=letters))


A, B, C, D, E = map(text, range(5))
CASES = {  # the prompts, and the cause of the last one's miss
    "a clock": ([A + "bb" + B + C, A + "cc" + B + C + D], "volatile"),
    "a clock at the very start": (["bb" + A + B, "cc" + A + B], "volatile"),
    "a clock before filler": (["bb" + "xyz" * 90, "cc" + "xyz" * 90], "volatile"),
    "swapped blocks": ([A + B + C + D, A + C + B + D], "reordered"),
    "a trimmed history": ([A + B + C + D, A + C + D + E], "edited"),
    "two agents": ([A + B, C + D, A + B + E], "evicted"),
    "the next turn": ([A + B, A + B + C], None),
    "nothing in common": ([A + B, C + D], None),
    "another question": ([A + B, A + C], None),
    "another document before the same question": ([A + B + E[:40], A + C + E[:40]], None),
    "some phrases in common": ([A + B + C, A + D + C[:25] + E + B[:25]], None),
    "a title for it": ([A + B, E[:30] + B], None),
}


def complete(probed, prompt, tokens=1, **options):
    start = time.monotonic()
    answer = probed.post(prompt, tokens, **options)
    return answer, time.monotonic() - start


@pytest.mark.parametrize("case", CASES)
def test_the_cause_of_a_miss(case, tiny, tmp_path):
    prompts, cause = CASES[case]
    with probed_llama_server(tmp_path, tiny, *FLAGS, "-np", 1, "--cache-ram", 0) as probed:
        answers = [complete(probed, prompt)[0].json() for prompt in prompts]
    *earlier, miss = [request.miss for request in probed.requests]
    assert not any(earlier)
    assert (miss and miss.cause) == cause
    timings = answers[-1]["timings"]
    if cause:
        assert 140 <= miss.reread_tokens <= timings["prompt_n"]
    if cause and cause != "evicted":
        assert miss.position == timings["cache_n"]


def test_a_hybrid_model_without_checkpoints_cannot_go_back(tmp_path):
    model = write_model(tmp_path / "hybrid.gguf", Spec(architecture="qwen35", layers=4))
    with probed_llama_server(tmp_path, model, *FLAGS, "-np", 1, "--ctx-checkpoints", 0) as probed:
        timings = [complete(probed, prompt)[0].json()["timings"] for prompt in (A + B, A + C)]
    assert timings[-1]["cache_n"] == 0
    assert probed.requests[-1].miss.cause == "no_rollback"


def test_an_answer_that_comes_back_changed(tiny, tmp_path):
    only_letters = {"grammar": "root ::= [bcdfjk]+", "temperature": 50, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1}
    with probed_llama_server(tmp_path, tiny, *FLAGS, "-np", 1) as probed:
        answer = complete(probed, A, 120, **only_letters)[0].json()["content"]
        complete(probed, A + answer[30:] + B)
    miss = probed.requests[-1].miss
    assert miss.cause == "rewritten" and miss.reread_tokens == pytest.approx(90, abs=10)


def test_a_change_is_blamed_for_a_rollback_only_if_there_would_be_none_without_it(family, tmp_path):
    ending = E[:50]  # as of a chat template, or of an instruction after each question
    starts = [text(seed, 900) for seed in (10, 11, 12)]
    options = {"grammar": "root ::= [bcdfjklm]+", "temperature": 2, "seed": 1}
    with probed_llama_server(tmp_path, family("qwen35"), *FLAGS, "-np", 1, "--ctx-checkpoints", 0) as probed:
        for question in (A[:20], B[:20]):
            complete(probed, starts[0] + question + ending, 12, **options)
        answer = complete(probed, starts[1] + "bb" + ending, 12, **options)[0].json()["content"]
        complete(probed, starts[1] + "cc" + ending + answer + A[:20])
        for clock, question in (("bb", A[:20]), ("cc", B[:20])):
            complete(probed, starts[2] + clock + C + D + question)
    assert [request.miss.cause for request in probed.requests[1::2]] == ["no_rollback", "volatile", "volatile"]


def test_the_message_is_counted_and_words_reach_only_the_screen(tiny, tmp_path):
    with probed_llama_server(tmp_path, tiny, *FLAGS, "-np", 1, options=("--show-prompts",)) as probed:
        deadline = time.monotonic() + 120
        time.sleep(1)  # for the reader to ask for text
        for clock in ("bbbb", "cccc"):
            complete(probed, f"{A}</s>{B}</s>{clock}{C}</s>")
        while f"cccc{C[:20]}" not in probed.server.log():
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert probed.requests[-1].miss.message == 2
    assert not any(C[:20] in path.read_text() for path in tmp_path.glob("*.json"))


def test_the_queue_is_what_the_clients_waited_beyond_the_servers_timings(tiny, tmp_path):
    with probed_llama_server(tmp_path, tiny, *FLAGS, "-np", 1) as probed, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: complete(probed, prompt, 2000), (A, B, C, D)))
    total_s = sum(seconds for _, seconds in results)
    timings = [answer.json()["timings"] for answer, _ in results]
    served_s = sum(each["prompt_ms"] + each["predicted_ms"] for each in timings) / 1000
    waits = probed.report["waits"]
    assert waits["total_s"] - waits["queue_s"] == pytest.approx(served_s, rel=0.1)
    assert served_s / 2 < waits["queue_s"] <= total_s - 0.9 * served_s
    assert probed.report["ttft_ms"] > 1000 * waits["queue_s"] / 4
    assert "queueing" in [finding["name"] for finding in probed.report["findings"]]


def test_a_prompt_of_ids_gets_no_arrival_from_an_earlier_tokenizing(tiny, tmp_path):
    with probed_llama_server(tmp_path, tiny, *FLAGS, "-np", 1) as probed:
        ids = probed.server.json("/tokenize", {"content": A, "add_special": True})["tokens"]
        time.sleep(2.5)
        complete(probed, ids, 4)
    assert probed.report["slowest_requests"][0]["waits"]["queue_s"] is None


def test_requests_that_overfill_the_cache_have_failed(tiny, tmp_path):
    with probed_llama_server(tmp_path, tiny, "-c", 2048, "-t", 1) as probed, ThreadPoolExecutor(4) as pool:
        statuses = list(pool.map(lambda prompt: complete(probed, prompt, 1800)[0].status_code, (A, B, C, D)))
    assert probed.report["serving"]["failed"] == statuses.count(500) > 0
    assert probed.report["findings"][0]["name"] == "failed_requests"


def test_a_request_that_fails_before_its_first_token_gets_its_own_prompt(tiny, tmp_path):
    prompts = [text(seed, 200 - 10 * seed) for seed in range(4)]
    with probed_llama_server(tmp_path, tiny, "-c", 256, "-t", 1) as probed:
        lengths = [
            len(probed.server.json("/tokenize", {"content": content, "add_special": True})["tokens"])
            for content in [E[:9], *prompts]  # The first begins as they all do, and is no request's.
        ]
        with pytest.raises(urllib.error.HTTPError):  # The prompts of one call are in one batch.
            probed.server.json("/completion", {"prompt": prompts, "n_predict": 20, "ignore_eos": True})
    requests = ended_requests(probed.recording.requests)
    assert any(request.failed and not request.prompt_tokens for request in requests)
    sent = [request.sent_tokens for request in requests]  # The last may be cancelled before it is in any batch.
    assert len(sent) == len(set(sent) & set(lengths[1:])) >= 3


def test_an_adapter_has_a_stage_of_its_own(tiny, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "adapter.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for name, rows in (("attn_q", 128), ("ffn_gate", 96)):
        writer.add_tensor(f"blk.0.{name}.weight.lora_a", np.full((4, 64), 0.01, np.float32))
        writer.add_tensor(f"blk.0.{name}.weight.lora_b", np.full((rows, 4), 0.01, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with probed_llama_server(tmp_path, tiny, *FLAGS, "--lora", tmp_path / "adapter.gguf") as probed:
        complete(probed, A, 8)
    names = {stage["name"] for stage in probed.report["stages"]}
    assert {"lora", "attn_q", "ffn_gate", "ffn_act"} <= names and "other" not in names


def test_ollama_hides_its_tokenizer_and_still_gets_a_cause(tiny, tmp_path):
    with probed_ollama(tmp_path) as probed:
        probed.server.create("tiny", tiny, num_thread=1, num_ctx=1024)
        for prompt in (A + "bb" + B, A + "bb" + B + C, A + "cc" + B + C + D, A + "cc" + B + C + D + E):
            body = {"model": "tiny", "prompt": prompt, "raw": True, "stream": False, "options": {"num_predict": 3}}
            probed.server.json("/api/generate", body)
    assert [request.miss and request.miss.cause for request in probed.requests] == [None, None, "volatile", None]
