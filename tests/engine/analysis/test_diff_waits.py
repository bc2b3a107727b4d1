"""diff's verdict on the clients' wait, for made-up requests whose true change is known."""

import random

import pytest
from msgspec.structs import replace

from llmtop.engine.analysis.diff import compare
from llmtop.engine.analysis.diff.diff_format import PhaseChange, StageChange
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.header import Source
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.waits import Booked
from llmtop.engine.servers.headers import server_header
from llmtop.exports.diff import phase_answer

MS = 10**6


def served(tok_s, tokens=(50, 70), clients=1, seed=0, count=24):
    draws = random.Random(seed)
    requests = []
    for number in range(count):
        generated = draws.randint(*tokens)
        arrived = number // clients * 100_000 * MS
        decode_ns = int(generated / tok_s * 1000 * MS * draws.uniform(0.95, 1.05))
        times = {"arrived_ns": arrived, "started_ns": arrived, "first_token_ns": arrived + 50 * MS}
        booked = Booked(prompt_ns=50 * MS, decode_ns=decode_ns)
        counts = {"prompt_tokens": 40, "generated_tokens": generated}
        requests.append(Request(id=number, ended_ns=arrived + 50 * MS + decode_ns, booked=booked, **times, **counts))
    return Recording(server_header(Source(kind="server"), "llama.cpp", ["server", "requests"]), [], requests=requests)


@pytest.mark.parametrize(
    ("b", "verdict", "is_same_traffic"),
    [
        (served(90, seed=1), "faster", True),
        (served(25, seed=1), "slower", True),
        (served(49, seed=1), "inconclusive", True),
        (served(49, tokens=(10, 30)), "inconclusive", False),  # Shorter answers are no gain.
        (served(98, tokens=(200, 300)), "faster", False),  # Longer ones hide none.
        (served(25, clients=4), "inconclusive", False),  # More clients may be the whole cause.
    ],
)
def test_the_wait_is_compared_for_the_same_work(b, verdict, is_same_traffic):
    diff = compare(served(49), b, threshold=0.05)
    assert (diff.phases["wait"], diff.wait.is_same_traffic) == (verdict, is_same_traffic)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(("tok_s", "verdict"), [(2, "faster"), (49, "inconclusive")])
def test_a_server_that_answered_only_a_few_requests_can_be_compared(count, tok_s, verdict):
    diff = compare(served(tok_s, tokens=(20, 30), count=count), served(49, seed=1), threshold=0.05)
    assert (diff.phases["wait"], diff.wait.is_same_traffic) == (verdict, False)


def test_a_side_whose_requests_all_failed_is_refused_for_that_reason():
    failing = served(49, count=4)
    failing.requests = [
        replace(request, failed=True, first_token_ns=None, generated_tokens=0) for request in failing.requests
    ]
    failing.header = replace(failing.header, provides=(*failing.header.provides, "steps"))
    with pytest.raises(InputError, match=r"first recording has no .*, because 4 requests failed\. `llmtop profile`"):
        compare(failing, served(49), threshold=0.05)


def test_a_reason_points_the_same_way_as_its_verdict():
    def stage(name, a_ms, b_ms, verdict):
        unknown = dict.fromkeys(("ratio", "interval", "share_interval"))
        return StageChange(
            name=name, phase="prefill", a_ms=a_ms, b_ms=b_ms, a_share=0, b_share=0, verdict=verdict, **unknown
        )

    phase = PhaseChange(
        name="prefill", ratio=6.12, interval=None, most_ratio=None, smallest_detectable_change=1, verdict="slower"
    )
    answer = phase_answer(phase, [stage("fell", 13, 0.7, "slower"), stage("rose", 1, 2, "slower")])
    assert "rose" in answer and "fell" not in answer
