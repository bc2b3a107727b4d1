"""The recordings that each release made still open whole, and still give the values that it reported."""

import csv
import json
import re
from xml.etree import ElementTree

import pytest

import llmtop
from scripts.freeze_release import json_keys
from tests.helpers import run
from tests.released.stored import each_entry, each_recording, each_release, missing, read

SENTENCES = ("summary", "evidence", "advice")  # of a finding; they may be reworded, and keep their figures
FIGURE = re.compile(r"\d+(?:[.,]\d+)*")

# The values that a release got wrong, by release and command. The stored files stay as the release wrote them.
CORRECTED = {
    # A rounding error cost this interval one of its seven degrees of freedom.
    ("0.1.0", "diff numpy.json speech.json"): (".stages[14].share_interval",),
}


def changes(old, new, path=""):
    """Yield a line for each released value that is gone or different. New keys, findings and notes are allowed."""
    if path == ".findings":
        old = {finding["name"]: finding for finding in old}
        new = {finding["name"]: finding for finding in new}

    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from changes(value, new[key], f"{path}.{key}")
            else:
                yield f"{path}.{key} is gone"
    elif path == ".notes":
        yield from (f"the note '{note}' is gone" for note in missing(old, new))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, value in enumerate(old):
            yield from changes(value, new[index], f"{path}[{index}]")
    elif path.startswith(".findings.") and path.endswith(SENTENCES):
        yield from (f"{path} lost the figure {lost}" for lost in missing(FIGURE.findall(old), FIGURE.findall(new)))
    elif new != (pytest.approx(old, rel=1e-9) if isinstance(old, float) else old):
        yield f"{path} was {old!r}, and is {new!r}"


def printed(*arguments, **options):
    """Run llmtop. A warning would mean that a part of a recording was left out."""
    result = run(*arguments, **options)
    assert not result.stderr
    return result.stdout


def released_report(recording):
    results = read(recording.parent.parent / "results" / recording.name)
    return next(result for command, result in results.items() if command.startswith("profile"))


@each_entry("results/*.json")
def test_each_value_is_still_reported(release, name, released):
    code = 0 if released.get("passed", True) else 1
    today = json.loads(printed(*name.split(), "--format", "json", cwd=release / "recordings", code=code))
    corrected = CORRECTED.get((release.name, name), ())
    unexpected = [change for change in changes(released, today) if not change.startswith(corrected)]
    assert not unexpected, "\n".join(unexpected)


@each_recording
def test_every_step_is_loaded(recording):
    loaded = llmtop.load(recording)
    assert not loaded.warnings
    for step, written in zip(loaded.steps, read(recording)["steps"], strict=True):
        for key in ("run", "phase", "start_ns", "wall_ns", "position", "tokens"):
            assert getattr(step, key) == written[key]
        assert written["stage_ns"] == (None if step.stage_ns is None else step.stage_ns.tolist())


@each_recording
@pytest.mark.parametrize("form", ["text", "markdown", "flamegraph"])
def test_an_export_names_the_largest_stages(recording, form):
    text = printed("profile", recording, "--format", form)
    if form == "flamegraph":
        text = " ".join(ElementTree.fromstring(text).itertext())
    stages = sorted(released_report(recording)["stages"], key=lambda stage: -stage["share"])
    for stage in stages[:5]:
        assert stage["name"] in text.replace("\\", "")  # Markdown escapes underscores


@each_recording
def test_the_csv_has_the_time_of_every_stage(recording):
    rows = csv.DictReader(printed("profile", recording, "--format", "csv").splitlines())
    today = {(row["phase"], row["name"]): float(row["total_ms"]) for row in rows if row["total_ms"]}
    report = released_report(recording)
    phases = {"prefill": report["prefill"], "decode": report["decode"], **report["other_phases"]}
    for name, phase in phases.items():
        for stage in phase["stages"]:
            assert today[name, stage["name"]] == pytest.approx(stage["total_ms"])


@each_recording
def test_the_trace_has_every_step_and_stage(recording):
    events = json.loads(printed("profile", recording, "--format", "trace"))["traceEvents"]
    written_ns = []
    for step in read(recording)["steps"]:
        written_ns.append(step["wall_ns"])
        written_ns += [ns for ns in step["stage_ns"] or () if ns]
    traced_ns = [event["dur"] * 1000 for event in events if event["ph"] == "X"]
    assert traced_ns == pytest.approx(written_ns, abs=1)


@each_release
def test_the_trace_keeps_its_keys(release):
    trace = json.loads(printed("profile", release / "recordings/numpy.json", "--format", "trace"))
    assert not missing(read(release / "trace.json")["keys"], json_keys(trace))


@each_release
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
def test_each_focus_keeps_its_stages(release, spelling, focus):
    """`--focus` parses its own values, so they are not among the stored choices."""
    recording = release / "recordings/numpy.json"
    expected = {
        stage["name"]
        for stage in released_report(recording)["stages"]
        if focus in ("all", stage["group"]) or (focus == "matmul" and stage["matmul"])
    }
    assert {stage.name for stage in llmtop.profile(recording, focus=spelling).stages} == expected
