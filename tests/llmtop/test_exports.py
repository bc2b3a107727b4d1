import csv
import json
from collections import Counter
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
from msgspec.structs import replace

from tests.helpers import DATA, run
from tests.synthetic import HEADER, MS, recording, save, served

HOSTILE = "=[red]<b>&|x\x1b[2J\ny"


@pytest.fixture
def export(tmp_path):
    path = save(tmp_path / "run.json", recording(runs=1, tokens=3, model=replace(HEADER.model, name=HOSTILE)))

    def by_extension(name):
        run("profile", path, "-o", tmp_path / name)
        text = (tmp_path / name).read_text()
        assert "\x1b" not in text
        return text

    return by_extension


def test_text_and_markdown_keep_foreign_text_as_text(export):
    assert export("out.txt").startswith("=[red]<b>&|x\\x1b[2J\\ny\n")
    assert export("out.MD").startswith(r"### =\[red\]\<b\>\&\|x")


def test_csv_has_a_row_for_each_stage_and_no_formula(export):
    first = next(csv.DictReader(export("out.csv").splitlines()))
    assert (first["name"], float(first["ms_per_token"]), first["model"][:2]) == ("ffn_up", 5, "'=")


def test_a_flame_is_as_wide_as_its_time(export):
    frames = ElementTree.fromstring(export("out.svg")).findall("{*}g")
    widths = {frame[0].text.split()[0]: float(frame[1].get("width")) for frame in frames}  # decode's come last
    assert widths["decode"] / widths["all"] == pytest.approx(30 / 69.3, rel=1e-3)
    assert widths["ffn_up"] / widths["decode"] == pytest.approx(0.5, rel=1e-3)


def test_trace_events_nest(export):
    events = [event for event in json.loads(export("out.trace.json"))["traceEvents"] if event["ph"] == "X"]
    stages = [event for event in events if event["cat"] != "step"]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(stages))
    assert sum(event["dur"] for event in stages if event["name"] == "output") == pytest.approx(14_000)


def trace_of(path, tmp_path):
    run("profile", path, "-o", tmp_path / "out.trace.json")
    return json.loads((tmp_path / "out.trace.json").read_text())["traceEvents"]


def served_at_once():
    """The draft model runs beside the main one, whose stages overlap on two devices. No time is a round number."""
    made = served()
    main = made.models[0]
    stages = [replace(stage, device=f"CUDA{number % 2}") for number, stage in enumerate(main.stages)]
    made.models[0] = replace(main, stages=stages)
    for step in made.steps:
        if step.model == main.id:
            step.stage_ns = np.full(len(stages), 15 * MS // len(stages) + 7)
        else:
            step.start_ns -= 155 * MS + 333
    return made


def filled_to_the_nanosecond():
    """Each step's stages add up to its length, and the next step begins as it ends."""
    made = recording()
    random = np.random.default_rng(0)
    now = 3600 * 10**9
    for step in made.steps:
        step.stage_ns = random.integers(1, 5000, len(made.header.stages))
        step.start_ns = now
        step.wall_ns = int(step.stage_ns.sum())
        now = step.at_ns
    return made


READINGS = {  # how each viewer turns `ts` and `dur` into its own unit
    "speedscope": float,
    "perfetto": lambda microseconds: int(microseconds * 1000),
    "rounding": lambda microseconds: round(microseconds * 1000),
}


@pytest.mark.parametrize("make", [None, served, served_at_once, filled_to_the_nanosecond])
def test_no_viewer_sees_events_overlap(tmp_path, make):
    path = save(tmp_path / "run.json", make()) if make else DATA / "recording-v1.json"
    events = [event for event in trace_of(path, tmp_path) if event["ph"] == "X"]
    for read in READINGS.values():
        open_ends = {}  # by track
        for event in events:
            start = read(event["ts"])
            end = start + read(event["dur"])
            enclosing = [each for each in open_ends.get(event["tid"], []) if each > start]
            assert len(enclosing) <= {"step": 0, "wait": 1}.get(event["cat"], 1)
            assert all(end <= each for each in enclosing)
            open_ends[event["tid"]] = [*enclosing, end]


def test_devices_that_overlap_keep_their_time(tmp_path):
    made = served_at_once()
    events = trace_of(save(tmp_path / "run.json", made), tmp_path)
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    traced = sum(event.get("dur", 0) for event in events if event["tid"] == tracks[f"{HEADER.model.name}: CUDA1"])
    assert traced * 1000 == pytest.approx(16 * made.steps[0].stage_ns[1::2].sum())


def test_speedscope_can_add_up_the_tokens(export):
    """It names a frame after the event's name and its args."""
    events = [event for event in json.loads(export("out.trace.json"))["traceEvents"] if event.get("cat") == "step"]
    frames = Counter((event["name"], str(event["args"])) for event in events if event["ph"] == "X")
    assert frames["decode", "{}"] == 3
    markers = [event["args"] for event in events if event["ph"] == "i" and event["name"] == "decode"]
    decoded = [step for step in recording(runs=1, tokens=3).steps if step.phase == "decode"]
    assert markers == [{"run": step.run, "position": step.position, "text": step.text} for step in decoded]
