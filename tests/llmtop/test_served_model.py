"""The reports and diffs of a server that swapped its models. Every figure is worked out by hand."""

import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from pytest import approx

import llmtop
from llmtop.engine.records.descriptions import EngineInfo, ModelInfo
from llmtop.engine.records.header import ModelLoaded, Source
from llmtop.engine.records.readings import Counters, PolledProgress, Reading, ServerCounters
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.stages import Stage
from llmtop.engine.records.steps import Span
from llmtop.engine.servers.headers import server_header
from llmtop.engine.servers.llama_server import LlamaPoller, Props
from llmtop.engine.watch.producer import ServerProducer
from tests.helpers import run
from tests.synthetic import MS, SERVER_HEADER, recording, save, served, server_step

SECOND = 10**9
# A load is a file's name, its requests, and the milliseconds of a decode pass. A prompt of 8 tokens takes two of those.
LOADS = [("paper.gguf", 3, 10), ("stone-2b.gguf", 2, 20), ("paper.gguf", 1, 5), ("stone-7b.gguf", 1, 50)]


def swapped(loads=LOADS):
    """Returns a recording in which each load has a process of 100 MB times its id, and a request has 5 passes."""
    made = Recording(SERVER_HEADER, [])
    now_ms = 0
    for model, (name, requests, pass_ms) in enumerate(loads, 1):
        description = ModelInfo(name="inside", path=f"/models/{name}")
        made.add(ModelLoaded(id=model, description=description, stages=[Stage("ffn_up", "mlp")], pid=model))
        for _ in range(requests):
            number = len(made.requests) + 1
            arrived_ms = now_ms
            made.add(server_step(now_ms, 2 * pass_ms, [Span(number, 0, 8, 1)], [2 * pass_ms], model))
            now_ms += 2 * pass_ms
            request = Request(id=number, model=model, arrived_ns=arrived_ms * MS, first_token_ns=now_ms * MS)
            for position in range(8, 12):
                made.add(server_step(now_ms, pass_ms, [Span(number, position, 1, 1, True)], [pass_ms], model))
                now_ms += pass_ms
            made.add(replace(request, ended_ns=now_ms * MS, generated_tokens=5))
        made.add(Reading(at_ns=now_ms * MS, model=model, process=Counters(rss=model * 10**8)))
    return made


def words_of(report):
    return [line.split() for line in str(report).splitlines()]


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "swapped.json", swapped())


def test_the_report_says_what_each_load_did_and_which_one_it_describes(path):
    report = llmtop.profile(path)
    assert [row.is_described for row in report.models] == [True, False, False, False]
    assert [row.decode_tok_s for row in report.models] == approx([100, 50, 200, 20])
    assert "This describes paper.gguf (id 1)." in str(report)
    assert ["paper.gguf", "◀", "1", "3", "15", "400", "100"] in words_of(report)
    assert "| stone-2b.gguf | 2 | 2 | 10 | 200 | 50.0 |" in run("profile", path, "--format", "markdown").stdout


@pytest.mark.parametrize("wanted", ["2", "stone-2b.gguf", "STONE-2b", "2b"])
def test_all_figures_and_gates_are_those_of_the_chosen_model(path, wanted):
    result = run("profile", path, "--served-model", wanted, "--format", "json", "--assert-throughput", 60, code=1)
    report = json.loads(result.stdout)
    assert report["decode"]["tok_s"] == approx(50)
    assert report["ttft_ms"] == approx(40)
    assert report["memory"]["peak_rss_mb"] == 200
    assert (report["serving"]["requests"], report["passes"]["total"]) == (2, 10)


def test_a_name_keeps_all_its_loads_and_an_id_only_one(path):
    by_name = llmtop.profile(path, served_model="paper")
    assert [row.id for row in by_name.models] == [1, 3]
    assert by_name.serving.requests == 4
    assert llmtop.profile(path, served_model=3).decode.tok_s == approx(200)


def test_a_model_keeps_its_draft():
    made = served()
    made.add(ModelLoaded(id=3, description=ModelInfo(name="other"), pid=7))
    assert [row.id for row in llmtop.profile(made, served_model=1).models] == [1, 2]
    assert llmtop.profile(made, served_model="slip").decode.tok_s == approx(1000)


def test_the_exports_and_the_next_command_follow_the_choice(path):
    for form in ("flamegraph", "trace"):
        picture = run("profile", path, "--served-model", "7b", "--format", form).stdout
        assert "stone-7b.gguf" in picture
        assert "paper.gguf" not in picture
    assert run("profile", path, "--served-model", "7b").stdout.endswith("--served-model 7b --full\n")


def test_a_long_table_leaves_out_second_loads_and_no_model():
    report = llmtop.profile(swapped([("paper.gguf", 2, 10)] * 20 + [("stone.gguf", 1, 10)]))
    names = [words[0] for words in words_of(report) if len(words) > 1 and words[0].endswith(".gguf")]
    assert names == ["paper.gguf"] * 11 + ["stone.gguf"]
    assert "JSON has all 21 loads" in str(report)


def test_a_polled_servers_loads_have_the_speeds_of_their_own_polls():
    source = Source(kind="server", program="llama-server", url="http://gpu-box:8080")
    made = Recording(server_header(source, "llama.cpp", ["server"]), [])
    for model, name, tok_s in [(1, "paper", 40), (2, "stone", 10), (3, "paper", 20)]:
        made.add(ModelLoaded(id=model, description=ModelInfo(name=name, path=name)))
        server = ServerCounters(running=1, progress=PolledProgress(decoded_tokens=tok_s, decode_ns=SECOND))
        made.add(Reading(at_ns=model * SECOND, since_ns=SECOND, model=model, server=server))
    report = llmtop.profile(made)
    rows = [(row.decode_tok_s, row.requests, row.is_described) for row in report.models]
    assert rows == [(40, None, True), (10, None, False), (20, None, True)]
    assert report.decode.tok_s == 30
    assert llmtop.profile(made, served_model="stone").decode.tok_s == 10


def test_diff_takes_one_name_or_one_for_each_side(path):
    result = json.loads(run("diff", path, path, "--served-model", "1,2b", "--format", "json").stdout)
    assert result["models"] == ["paper.gguf", "stone-2b.gguf"]
    assert result["ratio"] == approx(2)
    assert llmtop.diff(path, path, served_model=(1, "7b")).ratio == approx(5)
    assert llmtop.diff(path, path, served_model="7b").models == ("stone-7b.gguf", "stone-7b.gguf")
    assert "A has several models or loads, and paper.gguf was compared." in llmtop.diff(path, path).notes[0]


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ("stone", "fits several models. Choose from: stone-2b.gguf (id 2), stone-7b.gguf (id 4)."),
        ("7", "has no model '7'. Choose from: paper.gguf (id 1), stone-2b.gguf (id 2), stone-7b.gguf (id 4)."),
        ("", "has no model ''"),
    ],
)
def test_a_wrong_name_is_answered_with_the_right_ones(path, wanted, words):
    assert words in run("profile", path, "--served-model", wanted, code=2).stderr


def test_the_choice_is_refused_where_it_cannot_apply(path):
    assert "give a recording" in run("profile", "absent.gguf", "--served-model", "paper", code=2).stderr
    assert "one for each" in run("diff", path, path, "--served-model", "1,2,3", code=2).stderr
    with pytest.raises(llmtop.InputError, match="has no model 'stone'"):
        llmtop.profile(recording(), served_model="stone")


def announced(build_info, ggml):
    """Returns a recording whose model the producer completed. Without `build_info`, /props had not answered."""
    poller = object.__new__(LlamaPoller)
    poller.props = Props(build_info) if build_info else None
    runners = SimpleNamespace(by_key={0: SimpleNamespace(poller=poller)}, complete=lambda loaded: loaded)
    runners.announcer = SimpleNamespace(ollama=None)
    made = served()
    loaded = replace(made.models[0], engine=EngineInfo(name="llama.cpp", version=ggml))
    made.models[0] = ServerProducer.complete(SimpleNamespace(runners=runners), loaded)
    return made


@pytest.mark.parametrize(
    ("build_info", "ggml", "differs"),
    [
        (None, "ggml 1.0.0", False),
        ("b1-12b4de4", "", False),
        ("b1-12b4de4", "ggml 1.0.0", False),
        (None, "ggml 0.12.0", True),
        ("b2-5c6d7e8", "ggml 1.0.0", True),
    ],
)
def test_diff_compares_only_the_versions_that_both_sides_know(build_info, ggml, differs):
    result = llmtop.diff(announced("b1-12b4de4", "ggml 1.0.0"), announced(build_info, ggml))
    assert [row.name for row in result.differences] == (["engine.version"] if differs else [])


def test_a_batch_size_that_polls_cannot_see_is_no_difference():
    outside = served()
    source = replace(SERVER_HEADER.source, kind="server")
    outside.header = replace(SERVER_HEADER, source=source, settings=replace(SERVER_HEADER.settings, batch=0))
    assert llmtop.diff(served(), outside).differences == []


def test_a_runners_port_is_no_difference():
    sides = [served(), served()]
    for made, port in zip(sides, ("50001", "50002"), strict=True):
        made.models[0] = replace(made.models[0], flags={"--port": port})
    assert llmtop.diff(*sides).differences == []
