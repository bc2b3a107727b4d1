"""--redact, judged by searching the bytes of what is written for planted words."""

import json
import shutil
from dataclasses import replace as replace_fields

import pytest
from msgspec.structs import replace

import llmtop
from llmtop.engine.records.private import Redactor, redact_flag, redact_recording
from llmtop.engine.records.steps import Candidate, NotFinite
from tests import synthetic
from tests.attaching import complete
from tests.helpers import refusal, run
from tests.probing import probed_llama_server

ENDINGS = (".txt", ".md", ".json", ".csv", ".svg", ".trace.json")
PLANTED = (b"walrus", b"acme", b"merger", b"987654")
FOLDER = "/srv/acme merger"
TEXT_KEYS = {"prompt", "token", "text", "top", "logit", "log_sum_exp", "entropy", "experts"}


def planted_in(path):
    content = path.read_bytes()
    return [word for word in PLANTED if word in content]


def with_secrets(recording):
    """Plants a word in each place that holds text, and a folder in each that holds a path."""
    header = recording.header
    model = replace(header.model, name=f"{FOLDER}/m.gguf", path=f"{FOLDER}/m.gguf")
    engine = replace(header.engine, notes=(f"Cannot read {FOLDER}/other.gguf. It is skipped.",))
    settings = replace(header.settings, library=FOLDER)
    flags = {"-m": model.path, "--slot-save-path": "acme", "--log-file": r"C:\acme\merger\log", "--parallel": "2"}
    text = {"prompt": "walrus?", "token": 987654, "text": "walrus", "top": [Candidate(987654, "walrus", 1.0)]}
    return replace_fields(
        recording,
        header=replace(header, model=model, engine=engine, settings=settings),
        models=[replace(each, description=model, engine=engine, flags=flags) for each in recording.models],
        steps=[replace(step, logit=1.0, experts={0: [987654]}, **text) for step in recording.steps],
    )


@pytest.fixture(params=[synthetic.recording, synthetic.served], ids=["version 1", "version 2"])
def original(request, tmp_path):
    (tmp_path / "acme").mkdir()
    return synthetic.save(tmp_path / "acme" / "old.json", with_secrets(request.param()))


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_export_holds_a_planted_word(original, tmp_path, ending):
    export = tmp_path / f"out{ending}"
    run("profile", original, "--redact", "--slowest", 3, "--full", "-o", export)
    assert export.stat().st_size > 200
    assert planted_in(export) == []


def test_a_copy_has_the_same_figures_and_the_original_stays(original, tmp_path):
    before = original.read_bytes()
    copy = tmp_path / "new.json"
    run("profile", original, "--redact", "--record", copy)
    assert original.read_bytes() == before
    assert planted_in(original) == list(PLANTED)
    assert planted_in(copy) == []
    old, new = llmtop.profile(original), llmtop.profile(copy)
    assert (new.decode, new.prefill, new.serving) == (old.decode, old.prefill, old.serving)
    assert new.model.path == "m.gguf"
    assert "tok/s" in run("replay", copy).stdout


def test_the_original_is_never_the_copy(original, tmp_path):
    alias = tmp_path / "alias.json"
    alias.hardlink_to(original)
    assert "the original" in refusal("profile", original, "--redact", "--record", alias)
    assert "Add --redact" in refusal("profile", original, "--record", tmp_path / "new.json")


def test_a_run_of_a_model_is_redacted_as_it_is_written(tiny, tmp_path):
    (tmp_path / "acme merger").mkdir()
    model = shutil.copy(tiny, tmp_path / "acme merger")
    recording, report = tmp_path / "run.json", tmp_path / "report.json"
    run("profile", model, "-p", "walrus", "-n", 4, "-t", 1, "--redact", "--record", recording, "-o", report)
    for path in (recording, report):
        assert not {b"walrus", b"acme"} & set(planted_in(path))
    steps = json.loads(recording.read_bytes())["steps"]
    assert [step["phase"] for step in steps].count("decode") == 4
    assert not any(TEXT_KEYS & step.keys() for step in steps)
    assert json.loads(report.read_bytes())["text"] == ""


def test_a_real_server_is_redacted(tiny, tmp_path):
    folder = tmp_path / "acme merger"
    folder.mkdir()
    model = shutil.copy(tiny, folder)
    with probed_llama_server(tmp_path, model, "--slot-save-path", folder, options=["--redact"]) as probed:
        complete(probed.server, 4)
    for name in ("recording.json", "report.json"):
        content = (tmp_path / name).read_bytes()
        assert b"tiny.gguf" in content
        assert b"acme" not in content
        assert bytes(tmp_path) not in content


@pytest.mark.parametrize(
    ("name", "value", "kept"),
    [
        ("-m", r"D:\my models\a.gguf", "a.gguf"),
        ("OLLAMA_MODELS", "private", "***"),
        ("--lora", "clients/acme/", "***"),
        ("-hf", "owner/repo:Q4_0", "owner/repo:Q4_0"),
        ("-ts", "3/1", "3/1"),
        ("-ot", r"blk\.1\.=CPU", r"blk\.1\.=CPU"),
    ],
)
def test_flags_keep_all_but_their_folders(name, value, kept):
    assert redact_flag(name, value) == kept


def test_files_of_one_name_stay_apart():
    redactor = Redactor()
    names = [redactor.file_name(path) for path in ("/a/m.gguf", "/b/m.gguf", "/a/m.gguf")]
    assert names == ["m.gguf", "2/m.gguf", "m.gguf"]


def test_a_note_keeps_its_units_and_endpoints():
    note = "The server has no /slots or /metrics, so tok/s is unknown."
    assert Redactor().sentence(note) == note


def test_an_old_recording_still_says_that_its_numbers_were_not_finite():
    recording = synthetic.recording()
    recording.steps = [
        replace(recording.steps[-1], position=5, top=[Candidate(1, "a", None)], logit=None, log_sum_exp=None)
    ]
    assert redact_recording(recording).steps[0].not_finite == NotFinite(position=4)
