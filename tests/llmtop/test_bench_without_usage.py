"""`llmtop bench URL` on a server whose streams count no tokens, as llama_cpp.server's do not."""

import pytest

from llmtop.engine.bench.load.streaming import Exchange
from llmtop.engine.bench.server_cells import Limits
from tests.helpers import run_json
from tests.streaming import TEMPLATE_TOKENS, mock_server


def bench(**settings):
    """Returns the one row, the warnings, and the words of the last prompt."""
    with mock_server(gap_s=0.002, **settings) as mock:
        result = run_json("bench", mock.url, "-n", 20, "--requests", 2, "--prompt-tokens", 100)
    (row,) = result["results"]
    assert row["failed"] == 0
    return row, " ".join(result["warnings"]), len(mock.bodies[-1]["messages"][0]["content"].split())


def test_an_answer_that_reached_its_limit_has_that_many_tokens():
    row, warnings, words = bench(has_usage=False)
    assert (row["output_tokens"], row["prompt_tokens"], row["prefill_tok_s"]) == (40, None, None)
    assert TEMPLATE_TOKENS + words == 100  # by the counts of answers that were not streamed
    assert "streams no count of tokens" in warnings


@pytest.mark.parametrize("settings", [{"ending": "stop"}, {"tokens_per_chunk": 2}])
def test_chunks_are_never_passed_off_as_tokens(settings):
    row, warnings, _ = bench(has_usage=False, **settings)
    assert (row["output_tokens"], row["output_tok_s"], row["decode_tok_s"]) == (None, None, None)
    assert (row["latency"]["ttft_ms"]["samples"], row["latency"]["tpot_ms"]["samples"]) == (2, 0)
    assert "have no count" in warnings and "ended some answers before" not in warnings


def test_a_server_that_counts_nothing_gets_prompts_of_so_many_words():
    _, warnings, words = bench(fault="count nothing")
    assert words == 100 + len(["123456.", "Continue", "this", "chronicle", "of", "the", "island", "at", "length."])
    assert "that many words" in warnings


def test_an_answer_that_is_broken_off_without_a_reason_fails(tmp_path):
    """llama_cpp.server does so by default when another request comes."""
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "hi"}')
    with mock_server(has_usage=False, ending=None) as mock:
        (row,) = run_json("bench", mock.url, "--prompts", prompts, code=3)["results"]
    assert list(row["failures"]) == ["the answer stopped short, and the server gave no reason"]


def test_without_a_count_the_gaps_between_chunks_bound_the_tpot():
    exchange = Exchange(sent=0, ended=1, chunk_times=[0.1, 0.15, 0.2, 0.25])
    assert (exchange.tpot_ms, exchange.most_tpot_ms) == (None, pytest.approx(50))
    assert Limits(tpot_ms=51).are_met_by(exchange)
    assert not Limits(tpot_ms=49).are_met_by(exchange)
