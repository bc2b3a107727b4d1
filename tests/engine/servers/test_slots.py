"""Following requests through /slots.

tests/data/slots holds real answers, with most of `params` left out. Each build served a prompt of 19 tokens, and then
one of 61 of which 18 were cached, in batches of 32. Both generated 4 tokens, as the server's own `timings` said.
"""

import itertools
from pathlib import Path

import msgspec
import pytest

from llmtop.engine.analysis.serving import latest_of_each
from llmtop.engine.servers.slots import NextToken, Sampling, Slot, Slots

POLL_NS = 500_000_000


def answers_of(build):
    lines = (Path(__file__).parents[2] / "data" / "slots" / f"{build}.jsonl").read_text().splitlines()
    return [msgspec.json.decode(line, type=list[Slot]) for line in lines]


def follow(answers):
    slots = Slots(1, itertools.count(), lambda positions: 1000)
    changed = [request for poll, answer in enumerate(answers, 1) for request in slots.add(answer, poll * POLL_NS)]
    return latest_of_each(changed), slots.take_progress()


def busy(slot=0, task=1, decoded=0, **counts):
    return Slot(slot, True, task, NextToken(n_decoded=decoded), **counts)


@pytest.mark.parametrize(
    ("build", "prompts"),
    [("b6191", [(None, None)] * 2), ("b9222", [(None, None)] * 2), ("f5e6915c2", [(19, 0), (61, 18)])],
)
def test_real_answers_give_the_servers_own_counts(build, prompts):
    requests, progress = follow(answers_of(build))
    assert [(each.prompt_tokens, each.cached_tokens) for each in requests] == prompts
    assert [each.generated_tokens for each in requests] == [4, 4]
    assert all(each.ended_ns and not each.heavy_sampling for each in requests)
    assert progress.decoded_tokens * POLL_NS == progress.decode_ns > 0  # Each answer was one token later.


def test_a_prompt_that_is_seen_only_while_it_is_read_has_its_length():
    (request,), progress = follow(answers_of("f5e6915c2")[:2])
    assert (request.prompt_tokens, request.cached_tokens, request.first_token_ns) == (19, 0, None)
    assert progress is None


def test_an_unfinished_batch_does_not_lower_the_prefill_speed():
    _, progress = follow([[busy(n_prompt_tokens_processed=count)] for count in (0, 0, 512, 512, 512)])
    assert (progress.prefilled_tokens, progress.prefill_ns) == (512, 2 * POLL_NS)


def test_a_slot_that_stands_still_beside_a_prompt_is_stalled():
    idle = Slot(1, False)
    prompt = busy(slot=1, task=2)
    polls = [(10, idle), (40, idle), (41, prompt), (41, prompt), (70, prompt)]
    _, progress = follow([[busy(decoded=decoded), other] for decoded, other in polls])
    assert (progress.stalled_ns, progress.decoded_tokens) == (
        pytest.approx(2 * POLL_NS - POLL_NS / 30),
        30,
    )  # less one token


@pytest.mark.parametrize(
    ("sampling", "parts"),
    [
        (Sampling(), ()),
        (Sampling(top_k=0), ("top_k 0",)),
        (Sampling(top_k=0, temperature=0), ()),
        (Sampling(top_k=0, top_p=1), ()),
        (Sampling(top_k=50_000, top_p=1, min_p=0), ("top_k 50000",)),
    ],
)
def test_which_samplers_are_heavy(sampling, parts):
    assert sampling.heavy_parts() == parts
