"""Programs that generate no text: whisper.cpp, whose weights have no names, and a server of embeddings."""

import sys

import numpy as np
import pytest
from msgspec.structs import replace

from llmtop.engine.analysis.report import build_report
from llmtop.engine.ggml.graph import Graph
from llmtop.engine.probe.process import ProbedProcess
from llmtop.engine.probe.records import Buffer, GraphDescribed, Pass, Split
from llmtop.engine.records.header import ModelLoaded, Source
from llmtop.engine.records.readings import Counted, Reading, ServerCounters
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.steps import Step
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.polling import Numbering
from llmtop.exports.models import models_table
from llmtop.exports.server import headline
from tests.graphs import stored
from tests.probing import probed_llama_server
from tests.synthetic import SERVER_HEADER
from tests.tui.test_dashboard import at_its_end, driving

MS = 10**6


def nameless_graph():
    graph = stored("dense-decode")
    return Graph([replace(tensor, name=f"leaf_{place}") for place, tensor in enumerate(graph.tensors)], graph.nodes)


def nameless_recording():
    """An encoder runs once for 900 ms, and then a decoder three times for 20 ms."""
    process = ProbedProcess(CommandLine("whisper-cli"), Numbering(0))
    graph = nameless_graph()
    process.take(GraphDescribed(1, "", graph, [Buffer(0, 0, 0)] * len(graph.tensors)))
    for scheduler, start_ms, ms in [(1, 100, 900), (2, 1000, 20), (2, 1030, 20), (2, 1060, 20)]:
        start, end = start_ms * MS, (start_ms + ms) * MS
        split = Split(start, end, 0, 1, np.zeros(0, np.int64), False, "CPU")
        process.take(Pass(0, scheduler, 1, start, end, 1500, 1, 1, [split], []))
    assert process.lanes.running == 0
    records = process.lanes.take_output(2000 * MS, has_ended=True)
    steps = [each for each in records if isinstance(each, Step)]
    models = [each for each in records if isinstance(each, ModelLoaded)]
    header = replace(SERVER_HEADER, source=Source(kind="probe", program="whisper-cli"))
    return Recording(header, steps, models=models)


async def test_the_dashboard_says_why_such_graphs_have_no_stages():
    async with driving(at_its_end(nameless_recording()), (130, 32)) as (press, _):
        assert "Its weights have no names" in await press("1")


def test_graphs_without_names_are_timed_as_wholes():
    report = build_report(nameless_recording())
    assert report.verdict.startswith("This program's weights have no names")
    assert headline(report).lines == ["whisper-cli ran 4 passes, which took 0.96 s."]
    assert [row[1:] for row in models_table(report).rows] == [["1", "900", "900"], ["3", "20.0", "60.0"]]
    assert [(phase.total_ms, phase.tok_s, phase.stages) for phase in report.measured_phases().values()] == [
        (900, None, [])
    ]


@pytest.mark.parametrize(
    ("counted", "said"),
    [
        (Counted(prompt_tokens=600, prompt_ns=200 * MS), "llama-server embedded its inputs at 3,000 tok/s."),
        (None, "llama-server embedded inputs, and counted none of their tokens, so its speed is not known."),
    ],
)
def test_a_polled_server_of_embeddings_has_its_speed_or_says_why_not(counted, said):
    header = replace(SERVER_HEADER, source=Source(kind="server", program="llama-server"), provides=("server",))
    model = ModelLoaded(id=1, description=header.model, flags={"--embeddings": ""})
    reading = Reading(at_ns=1000 * MS, since_ns=1000 * MS, server=ServerCounters(running=1, counted=counted))
    lines = headline(build_report(Recording(header, [], models=[model], readings=[reading]))).lines
    assert lines[0].startswith(said)
    assert ("--metrics" in lines[-1]) == (counted is None)


@pytest.mark.skipif(sys.platform != "linux", reason="The probe needs Linux.")
def test_inputs_that_repeat_each_other_miss_no_cache(tiny, tmp_path):
    with probed_llama_server(tmp_path, tiny, "-np", 1, "--embeddings", "--pooling", "mean") as probed:
        for number in range(4):
            probed.server.json(
                "/embedding", {"content": f"{number} The quick brown fox jumps over the lazy dog, twice."}
            )
    assert [request.miss for request in probed.requests] == [None] * 4
    assert all(request.repeats for request in probed.requests[1:])
    assert probed.report["waits"]["reread_s"] == 0
