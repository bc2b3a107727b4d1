import json
import resource

import pytest

from llmtop.engine.analysis.report import build_report
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.layout import recent_recordings
from llmtop.engine.records.reader import read_recording
from llmtop.engine.records.writer import Recorder
from tests.helpers import DATA, refusal
from tests.synthetic import HEADER, recording, save, served


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "é run.json", recording(runs=2, tokens=5))


def test_it_is_json_between_any_two_writes(tmp_path):
    recorder = Recorder(tmp_path / "run.json", HEADER)
    for count, step in enumerate(recording(runs=1, tokens=3).steps):
        assert len(json.loads(recorder.path.read_text())["steps"]) == count
        recorder.add(step)
    assert json.loads(recorder.path.read_text())["version"] == 1


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).encode(),
        lambda text: json.dumps(json.loads(text), separators=(",", ":")).encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"phase"', '"from_the_future":[1],"phase"').encode(),
    ],
)
def test_saving_it_again_changes_nothing(path, resave):
    expected = build_report(read_recording(path))
    path.write_bytes(resave(path.read_text()))
    assert build_report(read_recording(path)) == expected


def test_a_cut_file_opens_up_to_its_last_whole_step(path):
    whole = path.read_bytes()
    for length in range(whole.index(b"\n") + 1, len(whole) - 3, 97):
        path.write_bytes(whole[:length])
        opened = read_recording(path)
        assert len(opened.steps) == whole[: length + 1].count(b"\n") - 1
        assert "cut short" in opened.warnings[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace('"version":1', '"version":3'), "version 3, newer"),
        (lambda text: '{"report_version": 1}', "it is a report"),
        (lambda text: "[1, 2]", "other JSON"),
        (lambda text: "", "empty"),
        (lambda text: "[" * 100_000, "no llmtop recording"),
        (lambda text: text.replace('"stage_ns":[', '"stage_ns":[1,', 1), "step 1: it needs a time"),
        (lambda text: text.replace('"tokens":8', '"tokens":-8', 1), "damaged in step 1"),
    ],
)
def test_other_files_get_one_line(path, change, cause):
    path.write_text(change(path.read_text()))
    with pytest.raises(InputError, match=cause):
        read_recording(path)


def test_an_earlier_file_is_never_lost(path):
    before = path.read_bytes()
    assert Recorder(path, HEADER).earlier.read_bytes() == before
    path.write_text("my notes")
    with pytest.raises(InputError, match="is no recording"):
        Recorder(path, HEADER)
    assert path.read_text() == "my notes"


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "app", "version": "1.0.0"}',
        '{"version":2,"header":"Release","steps":[]}',
        '{"version": 1, "header": {"title": "Build"}, "steps": []}',
        '{ // settings\n"a": 1}',
        "[section]\nkey = 1",
        "[" * 10_000,
    ],
    ids=lambda text: text[:20],
)
def test_json_that_is_no_recording_stays_where_it_is(tmp_path, monkeypatch, text):
    path = tmp_path / "package.json"
    path.write_text(text)
    with pytest.raises(InputError, match="is no recording"):
        Recorder(path, HEADER)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == text
    monkeypatch.chdir(tmp_path)
    assert recent_recordings() == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("make", [recording, served])
def test_a_recording_that_was_saved_again_is_still_one(tmp_path, monkeypatch, make, encoding):
    path = save(tmp_path / "run.json", make())
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True), encoding)
    before = path.read_bytes()
    monkeypatch.chdir(tmp_path)
    assert [found.name for found in recent_recordings()] == ["run.json"]
    assert "would overwrite" in refusal("profile", DATA / "recording-v1.json", "-o", path)
    assert save(path, make()).with_name("run.1.json").read_bytes() == before


def test_a_recording_that_is_cut_short_is_set_aside(path):
    path.write_bytes(path.read_bytes()[:100])
    assert len(save(path, recording()).with_suffix(".1.json").read_bytes()) == 100


def test_a_short_write_is_rolled_back(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
    try:
        with pytest.raises(InputError, match="steps so far are kept"):
            save(tmp_path / "run.json", recording())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (
        len(json.loads((tmp_path / "run.json").read_text())["steps"])
        == len(read_recording(tmp_path / "run.json").steps)
        > 3
    )


def test_version_1_opens_whole():
    raw, opened = json.loads((DATA / "recording-v1.json").read_text()), read_recording(DATA / "recording-v1.json")
    assert [step.wall_ns for step in opened.steps] == [step["wall_ns"] for step in raw["steps"]]
    decode = [step["wall_ns"] for step in raw["steps"] if step["phase"] == "decode"]
    assert build_report(opened).decode.tok_s == pytest.approx(len(decode) * 1e9 / sum(decode))
