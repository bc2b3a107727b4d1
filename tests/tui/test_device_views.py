"""The Devices view, the reports' tables and the trace, on records whose figures are known."""

import json
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from llmtop.engine.analysis.report import build_report
from llmtop.engine.session import Session
from llmtop.engine.stream import messages
from llmtop.exports import devices, trace
from llmtop.tui.sources import Live
from tests.offloaded import offloaded, placements
from tests.synthetic import HEADER, recording, served
from tests.tui.test_dashboard import at_its_end, driving
from tests.tui.test_server_views import words


def split(**options):
    return offloaded(placements(host_layers=4), host_ms=61, **options)


def devices_key(pilot):
    return str([view.title for view in pilot.app.views].index("Devices") + 1)


@pytest.mark.parametrize("size", [(80, 24), (160, 48)], ids=str)
async def test_the_view_shows_layers_time_memory_and_power(size):
    async with driving(at_its_end(split(sensor=True)), size) as (press, pilot):
        await press(until="Stages")
        text = words(await press(devices_key(pilot), until="unattributed"))
    for figure in ("CPU 4 · CUDA0 29 of 33", "CPU 65.0 65.0%", "CUDA0 26.0 26.0%", "CPU→CUDA0 1.00 1.0%"):
        assert figure in text
    for figure in ("1.50 GB of 2.00 GB", "others 320 MB", "120 W", "--trace-every N times the stages"):
        assert figure in text


async def test_a_stage_on_the_processor_and_on_a_device_has_two_rows():
    stages = [replace(stage, device="CUDA0") if stage.layer == 1 else stage for stage in HEADER.stages]
    made = recording(stages=stages)

    rows = {row.name: row for row in build_report(made).stages}
    assert rows["ffn_up"].efficiency == pytest.approx(10 / 12)
    assert rows["ffn_up (device)"].efficiency is None
    assert rows["ffn_up"].ms_per_token == rows["ffn_up (device)"].ms_per_token == pytest.approx(2.5)

    async with driving(at_its_end(made), (160, 48)) as (press, _):
        text = words(await press(until="ffn_up (device)"))
    assert "ffn_up 2.50" in text
    assert "ffn_up (device) 2.50" in text


def test_the_view_is_offered_only_with_something_to_show():
    assert "devices" not in at_its_end(served()).offers
    assert {"devices", "placements", "sensors"} & at_its_end(split()).offers == {"devices", "placements"}


@pytest.mark.parametrize("obeys", [True, False])
async def test_a_key_turns_stepping_on_and_off(obeys):
    made = offloaded(placements())
    worker = Mock(messages=list)
    source = Live(Session(worker))
    for message in (messages.Obeys(frozenset({messages.StepDevices} if obeys else ())), made.header, *made.records()):
        source.session.take(message)
    async with driving(source) as (press, _):
        await press(until=f"{'S' if obeys else '--trace-every N'} times the stages on CUDA0")
        await press("3", until="A device's layers are timed as a whole.")
        await press("S", "S")
    sent = [call.args[0] for call in worker.send.call_args_list]
    assert sent == ([messages.StepDevices(32), messages.StepDevices(0)] if obeys else [])


def test_the_report_lists_each_device():
    work, _, sensors = devices.parts(build_report(split(sensor=True)))
    assert work.rows[1] == ["CUDA0", "26.0%", "1.0%", "880 MB", "200 MB", "100 MB", "2.00 GB", "layers 4–32, head"]
    assert "120" in sensors.rows[0]
    assert not any(part[-1] for part in devices.parts(build_report(served())))


def test_the_trace_has_a_track_for_each_device():
    made = split()
    events = json.loads("".join(trace.export(build_report(made), made)))["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    first = next(event for event in events if event["name"] == "device_graph")
    assert (tracks[first["tid"]], first["ts"]) == ("paper: CUDA0", 74_000)
    assert "paper: cpu" in tracks.values()
