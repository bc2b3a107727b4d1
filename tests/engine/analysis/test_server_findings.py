"""Each of a server's findings, on records that are made by hand. A reading stands for one second."""

import pytest
from msgspec.structs import replace

from llmtop.engine.analysis.report import build_report
from llmtop.engine.common.settings import Settings
from llmtop.engine.records.bookkeeper import Bookkeeper, book_afterwards
from llmtop.engine.records.descriptions import EngineInfo, ModelInfo
from llmtop.engine.records.header import ModelLoaded, Source
from llmtop.engine.records.readings import (
    ClientWaits,
    Counted,
    Counters,
    Pace,
    PolledProgress,
    Reading,
    Scheduling,
    ServerCounters,
    SystemLoad,
)
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.stages import SAMPLE, Stage
from llmtop.engine.records.steps import Span
from llmtop.engine.records.waits import Booked
from tests.synthetic import SERVER_HEADER, server_step

SECOND = 10**9
HEADER = replace(SERVER_HEADER, source=Source(kind="server", pid=4321), provides=("server", "memory", "requests"))
MODEL = ModelLoaded(
    id=1,
    description=ModelInfo(name="paper", vocabulary=100_000),
    engine=EngineInfo(name="llama.cpp"),
    settings=Settings(threads=2, context=1000),
)
GPU = EngineInfo(name="llama.cpp", device="GPU")


def reading(others=0.0, faults=0, rss=10**9, scheduling=None, **server):
    usual = {"running": 1, "slots": 1, "progress": PolledProgress(decoded_tokens=50, decode_ns=SECOND)}
    return Reading(
        at_ns=0,
        since_ns=SECOND,
        process=Counters(rss=rss, major_faults=faults, cpu_ns=SECOND if server.get("running", 1) else 0),
        scheduling=Scheduling(**{"busy_threads": 2, "run_ns": SECOND, "allowed_cores": 2} | (scheduling or {})),
        system=SystemLoad(core_load=[1, 1], others_load=others),
        server=ServerCounters(**usual | server),
    )


def report_on(readings=None, requests=(), models=None, **model):
    timed = [replace(each, at_ns=n * SECOND) for n, each in enumerate(readings or [reading()] * 10, 1)]
    models = models or [replace(MODEL, **model)]
    return build_report(Recording(HEADER, [], models=models, requests=list(requests), readings=timed))


def only_finding(name, *arguments, **options):
    """Returns all the words of the one finding."""
    report = report_on(*arguments, **options)
    assert [finding.name for finding in report.findings] == [name]
    (finding,) = report.findings
    assert report.verdict.endswith(finding.summary)
    return f"{finding.summary} {finding.evidence} {finding.advice}"


def prompts(*lengths_and_cached, **fields):
    """Each takes a second until its first token."""
    return [
        Request(
            id=n,
            model=1,
            arrived_ns=n * SECOND,
            first_token_ns=(n + 1) * SECOND,
            prompt_tokens=length,
            cached_tokens=cached,
            **fields,
        )
        for n, (length, cached) in enumerate(lengths_and_cached)
    ]


def drafting(accepted):
    return [reading(counted=Counted(drafts=10, drafted_tokens=40, accepted_tokens=accepted))] * 10


def runners(*contexts):
    return [
        replace(MODEL, id=n, engine=EngineInfo(name="Ollama"), settings=Settings(context=context), load_ns=SECOND)
        for n, context in enumerate(contexts, 1)
    ]


WAITING = {"wait_ns": SECOND}
WIDE_TOP_K = prompts((5, 0), heavy_sampling=("top_k 0",))
HEALTHY = {
    "one client": {},
    "a chat with cache hits": {"requests": prompts((500, 0), (600, 520), (700, 620), (800, 720))},
    "unrelated long prompts": {"requests": prompts(*[(n, 0) for n in (500, 520, 2000, 300, 330, 900, 200)])},
    "a build that does not tell its cache": {"requests": prompts(*[(500, None)] * 5)},
    "four clients on four slots": {"readings": [reading(running=4, slots=4, connections=4)] * 10},
    "a connection that is kept alive": {"readings": [reading(connections=2)] * 10},
    "a pool of idle connections": {"readings": [reading(running=0, connections=5)] * 3 + [reading(connections=5)] * 7},
    "a good draft": {"readings": drafting(accepted=30)},
    "a first load": {"readings": [reading(faults=900, rss=n * 10**8) for n in range(1, 11)]},
    "a neighbour on spare cores": {"readings": [reading(others=1.0)] * 10},
    "a wide top_k on a slow model": {
        "readings": [reading(progress=PolledProgress(decoded_tokens=3, decode_ns=SECOND))] * 10,
        "requests": WIDE_TOP_K,
    },
    "idle threads beside a GPU": {
        "readings": [reading(scheduling=WAITING | {"busy_threads": 1})] * 10,
        "engine": GPU,
        "settings": Settings(threads=32),
    },
    "a keep-alive that ran out once": {"models": runners(2048, 2048)},
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_server_has_no_finding(case):
    report = report_on(**HEALTHY[case])
    assert report.findings == []
    assert "Nothing is wrong" not in report.verdict  # From outside, and with no limit to compare with, none can tell.


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({}, "8 threads share 2 physical cores."),
        ({"allowed_cores": 1}, "8 threads share the 1 of 2 cores that the server's affinity mask allows."),
        ({"quota_cores": 1.5, "throttled_ns": SECOND // 4}, "held it back for 2.5 s. Raise the quota, or"),
    ],
)
def test_too_many_threads(limits, words):
    readings = [reading(scheduling=WAITING | limits)] * 10
    said = only_finding("too_many_threads", readings, settings=Settings(threads=8))
    assert words in said
    assert "50% of the time" in said


def test_busy_machine():
    said = only_finding("busy_machine", [reading(others=1.0, scheduling=WAITING)] * 10)
    assert "1.0 of 2 cores" in said
    assert "-t 1 -tb 1" in said


def test_two_findings_do_not_advise_different_threads():
    report = report_on([reading(others=1.0, scheduling=WAITING)] * 10, settings=Settings(threads=8))
    advice = {finding.name: finding.advice for finding in report.findings}
    assert advice == {"too_many_threads": "Start it with -t 2 -tb 2.", "busy_machine": "Stop them, or move them away."}


def test_paging():
    assert "9,000 major page faults in 10 s" in only_finding("paging", [reading(faults=900)] * 10)


def test_numa_is_read_at_rest():
    at_rest = reading(running=0, scheduling={"remote_page_share": 0.8})
    assert "80% of its pages" in only_finding("numa", [reading()] * 5 + [at_rest])


def test_slow_build():
    assert "has AVX2" in only_finding("slow_build", engine=EngineInfo(name="llama.cpp", missing_instructions=("AVX2",)))
    assert not report_on(engine=replace(GPU, missing_instructions=("AVX2",))).findings


CROWD = ClientWaits(waited_ns=4 * SECOND, beyond_slots_ns=3 * SECOND, most_waiting=4)


@pytest.mark.parametrize("queue", [{"queued": 3}, {"clients": CROWD}])
@pytest.mark.parametrize(
    ("started_with", "flags"), [({}, {"-np": "4", "-kvu": ""}), ({"-np": "1"}, {"-np": "4", "-kvu": ""})]
)
def test_queueing(queue, started_with, flags):
    (finding,) = report_on([reading(**queue)] * 10, flags=started_with).findings
    assert (finding.name, finding.seconds, finding.flags) == ("queueing", 30, flags)


def test_queueing_in_ollama():
    assert "OLLAMA_NUM_PARALLEL=4" in only_finding("queueing", [reading(clients=CROWD)] * 10, models=runners(2048))


def test_from_outside_a_miss_has_a_position_and_a_cost_but_no_cause():
    requests = prompts((500, 0), (600, 100), (700, 100), (800, 100), booked=Booked(prompt_ns=SECOND))
    bookkeeper = Bookkeeper()
    for request in requests:
        bookkeeper.take(request)
    (finding,) = report_on(requests=requests).findings
    assert (finding.name, finding.cause) == ("prompt_cache_miss", None)
    assert finding.seconds == pytest.approx(500 / 600 + 600 / 700)
    assert "token 100" in finding.evidence and "llmtop run" in finding.advice


def test_one_thread_is_never_told_to_use_one_thread():
    readings = [reading(scheduling=WAITING | {"allowed_cores": 1})] * 10
    assert not report_on(readings, settings=Settings(threads=1)).findings


def test_too_many_threads_show_in_one_short_request():
    only_finding("too_many_threads", [reading(scheduling=WAITING)], settings=Settings(threads=7))


def test_two_presets_of_one_file_are_no_reload():
    presets = [replace(MODEL, id=n, pid=n, flags={"--alias": f"preset{n}", "-c": str(n)}) for n in (1, 2)]
    assert not report_on(models=presets).findings


def test_memory_that_grows_with_each_conversation():
    readings = [reading(rss=(400 + 50 * n) * 10**6) for n in range(12)]
    (finding,) = report_on(readings, prompts(*[(50, 0)] * 12)).findings
    assert (finding.name, finding.flags) == ("memory_growth", {"--cache-ram": "128"})
    assert "500 MB" in finding.evidence


def test_ten_slow_seconds_are_an_incident_with_their_own_cause():
    usual = replace(reading(), pace=Pace(passes=100, tokens=100, decode_ns=SECOND))
    slow = replace(
        reading(others=1.0, scheduling={"wait_ns": SECOND // 4}), pace=Pace(passes=20, tokens=20, decode_ns=SECOND)
    )
    report = report_on([usual] * 30 + [slow] * 10 + [usual] * 30)
    (incident,) = report.incidents
    assert (incident.slowdown, incident.seconds, incident.finding) == (5, 8, "busy_machine")
    assert [(finding.name, finding.seconds) for finding in report.findings] == [("busy_machine", 8)]


def test_more_requests_in_a_pass_are_no_incident():
    alone = replace(reading(), pace=Pace(passes=100, tokens=100, decode_ns=SECOND))
    together = replace(reading(), pace=Pace(passes=30, tokens=240, decode_ns=SECOND))
    assert report_on([alone] * 30 + [together] * 10).incidents == []


def test_prefill_stalls():
    stalled = reading(progress=PolledProgress(stalled_ns=SECOND))
    assert "still for 4.0 s" in only_finding("prefill_stalls", [stalled] * 4 + [reading()] * 6, prompts(*[(9, 0)] * 9))


def test_slow_sampling_from_outside_claims_no_cost():
    said = only_finding("slow_sampling", requests=WIDE_TOP_K)
    assert "may make" in said
    assert "100% of the requests ask for top_k 0" in said


@pytest.mark.parametrize("flag", ["--draft-max", "--spec-draft-n-max"])
def test_draft_loss(flag):
    said = only_finding("draft_loss", drafting(accepted=1), spellings=(flag,), flags={"-md": "d.gguf"})
    assert "10 of 400 drafted tokens" in said
    assert said.endswith(f"(-md), or with a smaller {flag}.")


def test_reloads():
    said = only_finding("reloads", models=runners(2048, 4096, 2048))
    assert "2 times in 10 s, which took 2.0 s" in said
    assert "num_ctx 2048 and 4096" in said
    assert "OLLAMA_CONTEXT_LENGTH" in said


def probed_findings(passes):
    """Each pass is its spans, and its milliseconds of sampling, drafting and computing. They follow each other."""
    steps = []
    clock_ms = 0
    for spans, stage_ms in passes:
        steps.append(server_step(clock_ms, sum(stage_ms), spans, stage_ms))
        clock_ms += sum(stage_ms)
    model = replace(MODEL, stages=[SAMPLE, Stage("draft", "other", None), Stage("output", "head", None)])
    readings = [replace(reading(), at_ns=n * SECOND) for n in range(1, 1 + clock_ms // 1000)]
    request = Request(id=1, model=1, arrived_ns=0, first_token_ns=0, ended_ns=clock_ms * 10**6)
    made = Recording(SERVER_HEADER, steps, models=[model], requests=[request], readings=readings)
    book_afterwards(made)
    report = build_report(made)
    return {finding.name: finding.evidence for finding in report.findings}


def tokens(first, count, sample_ms=1):
    return [
        ([Span(1, position, 1, 1, True)], [sample_ms, 0, 20 - sample_ms]) for position in range(first, first + count)
    ]


def test_the_probe_measures_a_sampler():
    assert probed_findings(tokens(0, 100)) == {}
    assert probed_findings(tokens(0, 100, 8)) == {"slow_sampling": "Choosing a token takes 8.0 ms, 40% of its time."}


@pytest.mark.parametrize(("prompt_ms", "is_stall"), [(2000, True), (100, False)])
def test_the_probe_measures_a_stall(prompt_ms, is_stall):
    prompt = ([Span(1, 50, 1, 1, True), Span(2, 0, 500, 1, False)], [0, 0, prompt_ms])
    stall = "Generating requests stood still for 2.0 s, in pauses of over 0.5 s and up to 2.0 s."
    assert probed_findings([*tokens(0, 50), prompt, *tokens(51, 50)]) == ({"prefill_stalls": stall} if is_stall else {})


@pytest.mark.parametrize(("draft_ms", "is_loss"), [(75, True), (5, False)])
def test_the_probe_weighs_a_draft_while_its_request_goes_on(draft_ms, is_loss):
    found = probed_findings([([Span(1, 2 * n, 5, 5, True, 3)], [0, draft_ms, 25]) for n in range(40)])
    loss = (
        "40 of 160 drafted tokens were accepted, 1.00 for each draft. "
        "Drafting takes 75% of the time, so tokens would take at least 50% less without."
    )
    assert found == ({"draft_loss": loss} if is_loss else {})
