import csv
import json
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from tests.helpers import run
from tests.synthetic import HEADER, recording, save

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
