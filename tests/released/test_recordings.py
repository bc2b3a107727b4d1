"""The recordings that releases made open whole. What is expected of them is read from the files themselves."""

import csv
import json
from collections import Counter
from xml.etree import ElementTree

import msgspec
import numpy as np
import pytest

import llmtop
from tests.helpers import run
from tests.released.stored import RELEASED, each_recording, read

OWN_LOOP = RELEASED / "recordings/numpy.json"


def printed(*arguments):
    """Run llmtop. A warning would mean that a part of a recording was left out."""
    result = run(*arguments)
    assert not result.stderr
    return result.stdout


def written_records(recording):
    content = read(recording)
    return content["steps"] if content["version"] == 1 else content["records"]


def assert_holds(loaded, written):
    """Every value in the file has reached the object, however deep it lies."""
    if isinstance(written, dict) and not isinstance(loaded, dict):
        for key, value in written.items():
            if key != "kind" or hasattr(loaded, key):
                assert_holds(getattr(loaded, key), value)
    elif isinstance(written, list) and any(isinstance(item, dict) for item in written):
        for ours, theirs in zip(loaded, written, strict=True):
            assert_holds(ours, theirs)
    elif isinstance(loaded, msgspec.Struct):  # It was written as a list, which may leave out its last fields.
        assert list(msgspec.structs.astuple(loaded))[: len(written)] == written
    elif isinstance(written, list) and any(isinstance(item, list) for item in written):
        for ours, theirs in zip(loaded, written, strict=True):
            assert_holds(ours, theirs)
    else:
        assert json.loads(msgspec.json.encode(loaded, enc_hook=np.ndarray.tolist)) == written


def stage_milliseconds(recording, phase):
    """Sum the stages of llmtop's own loop by their labels, straight from the file."""
    stages = read(recording)["header"]["stages"]
    sums = Counter()
    for step in written_records(recording):
        if step["phase"] == phase:
            for stage, ns in zip(stages, step["stage_ns"], strict=True):
                sums[stage["name"]] += ns / 1e6
    return +sums


@each_recording
def test_every_value_is_loaded(recording):
    loaded = llmtop.load(recording)
    assert not loaded.warnings
    assert_holds(loaded.header, read(recording)["header"])
    kinds = {"step": loaded.steps, "model": loaded.models, "request": loaded.requests, "reading": loaded.readings}
    for kind, records in kinds.items():
        assert_holds(records, [each for each in written_records(recording) if each.get("kind", "step") == kind])


@each_recording
@pytest.mark.parametrize("form", ["text", "markdown", "flamegraph"])
def test_an_export_names_the_largest_stage(recording, form):
    text = printed("profile", recording, "--format", form)
    if form == "flamegraph":
        text = " ".join(ElementTree.fromstring(text).itertext())
    assert llmtop.profile(recording).stages[0].name in text.replace("\\", "")  # Markdown escapes underscores


def test_the_csv_has_the_time_of_every_stage():
    rows = csv.DictReader(printed("profile", OWN_LOOP, "--format", "csv").splitlines())
    today = {(row["phase"], row["name"]): float(row["total_ms"]) for row in rows if row["total_ms"]}
    for phase in ("prefill", "decode"):
        for name, ms in stage_milliseconds(OWN_LOOP, phase).items():
            assert today[phase, name] == pytest.approx(ms)


@pytest.mark.parametrize("recording", sorted(RELEASED.glob("recordings/*.json")), ids=lambda path: path.stem)
def test_the_trace_has_every_step_and_stage(recording):
    events = json.loads(printed("profile", recording, "--format", "trace"))["traceEvents"]
    written_ns = []
    for step in written_records(recording):
        written_ns.append(step["wall_ns"])
        written_ns += [ns for ns in step["stage_ns"] or () if ns]
    traced_ns = [event["dur"] * 1000 for event in events if event["ph"] == "X"]
    assert traced_ns == pytest.approx(written_ns, abs=1)


@pytest.mark.parametrize(
    ("spelling", "focus"),
    [
        ("all", "all"),
        ("attn", "attn"),
        ("attention", "attn"),
        ("mlp", "mlp"),
        ("ffn", "mlp"),
        ("matmul", "matmul"),
        ("gemm", "matmul"),
        ("embedding", "embedding"),
        ("embed", "embedding"),
    ],
)
def test_each_focus_keeps_its_stages(spelling, focus):
    """`--focus` parses its own values, so they are not among the stored choices."""
    expected = {
        stage["name"]
        for stage in read(OWN_LOOP)["header"]["stages"]
        if focus in ("all", stage["group"]) or (focus == "matmul" and stage["matmul"])
    }
    assert {stage.name for stage in llmtop.profile(OWN_LOOP, focus=spelling).stages} == expected
