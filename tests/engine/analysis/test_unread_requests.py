"""A burst of clients at a server that reads only some of their requests at first, as llama-server can."""

from collections import Counter

import pytest

from llmtop.engine.analysis.diff import compare
from llmtop.engine.analysis.report import build_report
from llmtop.engine.bench.load.shape import shape_of
from llmtop.engine.monitor.growth import GrowthMeter
from llmtop.engine.records.header import Source
from llmtop.engine.records.readings import ClientWaits, Reading, ServerCounters
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.waits import Booked
from llmtop.engine.servers.headers import server_header

SECOND = 10**9
CLIENTS = 8
HEADER = server_header(Source(kind="probe", pid=4321), "llama.cpp", ["server", "steps", "requests"])
# All ask at once, and one slot serves each for a second.
TOTAL_S = sum(range(1, CLIENTS + 1))
QUEUE_S = TOTAL_S - CLIENTS


def request(number, threads):
    """It is read when the request that held its thread has ended."""
    return Request(
        id=number,
        arrived_ns=max(0, number - threads + 1) * SECOND,
        started_ns=number * SECOND,
        first_token_ns=number * SECOND,
        ended_ns=(number + 1) * SECOND,
        prompt_tokens=40,
        generated_tokens=50,
        booked=Booked(decode_ns=SECOND),
    )


def reading(second):
    waiting = CLIENTS - second
    clients = ClientWaits(
        waited_ns=waiting * SECOND, beyond_slots_ns=max(0, waiting - 1) * SECOND, most_waiting=waiting
    )
    server = ServerCounters(running=min(1, waiting), slots=1, clients=clients)
    return Reading(at_ns=(second + 1) * SECOND, since_ns=SECOND, server=server)


def burst(threads):
    requests = [request(number, threads) for number in range(CLIENTS)]
    return Recording(HEADER, [], requests=requests, readings=[reading(second) for second in range(CLIENTS + 1)])


@pytest.mark.parametrize("threads", [1, 3, CLIENTS])
def test_the_queue_and_the_advice_count_every_client(threads):
    report = build_report(burst(threads))
    assert (report.waits.total_s, report.waits.queue_s, report.waits.unseen_s) == (TOTAL_S, QUEUE_S, 0)
    (finding,) = report.findings
    assert (finding.name, finding.seconds, finding.flags["-np"]) == ("queueing", QUEUE_S, str(CLIENTS))


@pytest.mark.parametrize("threads", [1, 3, CLIENTS])
def test_the_monitors_counters_reach_the_same_sums(threads):
    whole = burst(threads)
    meter = GrowthMeter()
    waits = Counter()
    for second, each in enumerate(whole.readings):
        piece = Recording(HEADER, [], requests=whole.requests[second : second + 1], readings=[each])
        for growth in meter.of(piece, [], 0).values():
            waits.update(growth.waits)
    assert +waits == {"queue": QUEUE_S, "decode": CLIENTS}


def test_diff_knows_the_traffic_for_the_same():
    assert compare(burst(3), burst(CLIENTS), threshold=0.05).wait.is_same_traffic


@pytest.mark.parametrize(("threads", "is_said"), [(3, True), (CLIENTS, False)])
def test_a_replay_says_that_fewer_overlap(threads, is_said):
    assert any("fewer may overlap" in note for note in shape_of(burst(threads)).notes) == is_said
