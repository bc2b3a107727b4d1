import json
import shlex
import shutil

import pytest
from msgspec.structs import replace

from llmtop.commands.reporting import print_report
from llmtop.engine.analysis.diff import compare
from llmtop.engine.analysis.report import build_report
from llmtop.engine.analysis.report_format import Finding
from llmtop.exports import diff, plain, profile
from llmtop.exports.summary import summary
from llmtop.options.groups import Gates
from llmtop.output.destination import Output
from llmtop.output.next_command import suggest
from tests.helpers import run
from tests.synthetic import HEADER, recording, save, served


def finding(name):
    return Finding(name=name, engine="numpy", gain=0.1, summary=f"{name}.", evidence="word " * 20, advice="word " * 12)


def test_the_summary_fits_a_small_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    report = build_report(recording())
    report.text = "many words " * 100
    report.findings = [finding(name) for name in ("one", "two", "busy_machine", "three", "four")]
    text = plain.as_text(summary(report), to_terminal=True)
    assert len(text.splitlines()) <= 24
    assert "decode   100 tok/s" in text and "warning  busy_machine." in text
    assert "Findings (3 of 4; --full gives all)" in text and "four." not in text
    assert "four." in plain.as_text(profile.document(report, full=True), to_terminal=False)


@pytest.mark.parametrize("make", [recording, served])
def test_details_are_left_out_folded_or_shown(make, capsys):
    def written(**options):
        print_report(make(), Output(**options), Gates({"p99": 1000}))
        return capsys.readouterr().out

    assert "largest stages" in written().lower() and "Stages of decode" not in written()
    assert "Stages of decode" in written(full=True)
    before, _, rest = written(format="markdown").partition("<details>")
    folded, _, after = rest.partition("</details>")
    assert "Largest stages" in before and "Stages of decode" in folded and "Assertions" in after
    unfolded = written(format="markdown", full=True)
    assert "Stages of decode" in unfolded and "<details>" not in unfolded


def test_the_next_command_can_be_pasted_and_never_follows_a_gate(tmp_path):
    path = save(tmp_path / "it's $x.json", recording(runs=1, tokens=3))
    last_line = run("profile", path).stdout.splitlines()[-1]
    assert shlex.split(last_line.partition(": ")[2]) == ["llmtop", "profile", str(path), "--full"]
    assert run("profile", path, "--assert-p99", 1000).stdout.endswith("pass\n")


@pytest.mark.parametrize("form", ["json", "csv", "markdown"])
def test_only_text_names_the_next_command(form, capsys):
    suggest(Output(format=form), "look", "info", "demo")
    assert capsys.readouterr() == ("", "")


def test_a_diff_shows_short_names_and_plain_values():
    a = recording(model=replace(HEADER.model, path="/models/a.gguf"))
    delayed = replace(HEADER.settings, delay=("ffn_up", 2.0))
    b = recording(model=replace(HEADER.model, given_name="demo"), settings=delayed)
    rows = diff.differences_table(compare(a, b, 0.05, 0.1)).rows
    assert rows == [["model", "a.gguf", "demo"], ["settings.delay", "not set", "ffn_up=2"]]


def test_a_model_is_called_what_was_typed(tiny, tmp_path, monkeypatch):
    digest = "a" * 64
    manifest = tmp_path / "manifests/registry.ollama.ai/library/tiny/latest"
    manifest.parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    (tmp_path / "blobs").mkdir()
    shutil.copy(tiny, tmp_path / f"blobs/sha256-{digest}")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    text = run("profile", "ollama:tiny", "-n", 2).stdout
    assert text.startswith("ollama:tiny\n")
    assert "llmtop's numpy engine on Ollama's file" in text
    assert text.endswith(": llmtop attach\n")
