"""The reports, exports and diffs of a server that was polled, and the secrets that they leave out."""

import json
import sys

import pytest
from msgspec.structs import replace
from pytest import approx

from llmtop.engine.analysis.diff import compare
from llmtop.engine.analysis.report import build_report
from llmtop.engine.common.redaction import redacted, shareable
from llmtop.engine.records.descriptions import ModelInfo
from llmtop.engine.records.header import ModelLoaded, Source
from llmtop.engine.records.readings import Counted, PolledProgress, Reading, ServerCounters
from llmtop.engine.records.recording import Recording
from llmtop.engine.servers.commands import CommandLine, unwrapped
from llmtop.engine.servers.headers import server_header
from llmtop.exports import profile
from llmtop.exports.plain import as_text
from llmtop.exports.server import headline
from tests.helpers import refusal, run
from tests.programs import find_llama_cpp, llama_server
from tests.synthetic import save

SECOND = 10**9


def polled(tok_s=40, seconds=16, cached=None):
    """Returns a recording of a server on another host, which reads 10 prompt tokens each second."""
    source = Source(kind="server", program="llama-server", url="http://gpu-box:8080")
    counted = Counted(prompt_tokens=10, prompt_ns=SECOND // 10, cached_tokens=cached, generated_tokens=tok_s)
    progress = PolledProgress(decoded_tokens=tok_s, decode_ns=SECOND)
    server = ServerCounters(running=1, queued=0, slots=2, counted=counted, progress=progress)
    return Recording(
        server_header(source, "llama.cpp", ["server", "requests"]),
        [],
        models=[ModelLoaded(id=1, description=ModelInfo(name="paper"), flags={"-m": "/home/ada/paper.gguf"})],
        readings=[Reading(at_ns=n * SECOND, since_ns=SECOND, model=1, server=server) for n in range(1, seconds + 1)],
    )


def text_of(made):
    return as_text(profile.document(build_report(made)), to_terminal=False)


def test_a_remote_server_has_no_line_for_what_is_unknown():
    made = polled()
    text = text_of(made)
    assert "It decodes 40.0 tok/s. llmtop cannot see" in " ".join(text.split())
    assert "160 prompt (without cached ones), 640 generated, by the server's counters" in text
    unknown = ("n/a", "batch", "f16", "cache reuse", "Process", made.header.machine.processor)
    assert [words for words in unknown if words in text] == []
    assert "480 of the prompt tokens (75%)" in text_of(polled(cached=30))


def test_a_server_that_worked_unseen_is_not_said_to_have_had_no_request():
    report = build_report(Recording(server_header(Source(kind="server", program="ollama"), "Ollama", ["server"]), []))
    report.verdict = ""
    assert headline(report).lines == ["No request to ollama was seen, so there are no speeds."]
    report.symptoms = replace(build_report(polled()).symptoms, busy_readings=5)
    assert headline(report).lines == ["ollama was at work, but no speed was measured."]


def test_wrappers_are_seen_through_only_up_to_the_first_other_program(tmp_path):
    ollama = tmp_path / "ollama"
    ollama.touch(mode=0o755)
    inner = [str(ollama), "serve"]
    assert unwrapped(["taskset", "-c", "0", "env", "A=1", *inner], {"B": "2"}) == (inner, {"A": "1", "B": "2"})
    script = ["env", sys.executable, *inner]
    assert unwrapped(script, {}) == (script, {})


def test_diff_compares_the_decode_speeds_that_polls_saw():
    slower = compare(polled(40), polled(20), 0.05, 0.2)
    assert (slower.verdict, slower.ratio) == ("slower", approx(2))
    assert not compare(polled(40), polled(40), 0.05, 0.2).regressed


def test_each_export_works_or_refuses_in_one_line(tmp_path):
    path = save(tmp_path / "attach.json", polled())
    page = run("profile", path, "--format", "markdown").stdout
    assert "paper.gguf" in page
    assert "ada" not in page
    assert "gpu-box" not in page
    assert run("profile", path, "--format", "csv").stdout.startswith("name,group,")
    assert json.loads(run("profile", path, "--format", "trace").stdout)["traceEvents"]
    assert "nothing to draw" in refusal("profile", path, "--format", "flamegraph")


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("-m /home/ada/m.gguf --path /home/bob -t 2", "-m ~/m.gguf --path ~ -t 2"),
        ("-m '/Users/Ada King/m.gguf'", "-m '~/m.gguf'"),
        (r"C:\Users\Ada King\m.gguf", r"~\m.gguf"),
        ("A=/var/home/ada B=/root/x C=/srv/root/x", "A=~ B=~/x C=/srv/root/x"),
    ],
)
def test_nobodys_home_folder_is_shared(text, shared):
    assert shareable(text) == shared


def test_each_of_several_keys_is_hidden():
    assert redacted("vllm serve --api-key one two --port 1") == "vllm serve --api-key *** --port 1"
    words = ["vllm", "--alias", "second-key", "--api-key", "first-key", "second-key", "--hf-token=third-key"]
    command = CommandLine.parse(words, {"LLAMA_API_KEY": "fourth-key,fifth-key"})
    assert command.flags == {"--alias": "***", "--api-key": "***", "--hf-token": "***"}
    assert redacted("first-key third-key fifth-key") == "*** *** ***"


def test_no_key_of_a_real_server_is_written_anywhere(tiny, tmp_path):
    with llama_server(tiny, "--api-key", "sesame-one,sesame-two", "--hf-token", "sesame-three") as server:
        for key, status in (("sesame-two", 0), ("sesame-wrong", 2)):
            record = tmp_path / f"{status}.json"
            options = ["--api-key", key, "--duration", "1", "--record", record, "--format", "markdown", "-v"]
            result = run("attach", server.process.pid, *options, code=status)
            assert "sesame" not in result.stdout + result.stderr
            assert (result.stdout + result.stderr).count("For the time of each stage") == (1 if status == 0 else 0)
    recorded = (tmp_path / "0.json").read_text()
    assert "--hf-token" in recorded
    assert "sesame" not in recorded


def test_a_key_that_a_started_program_prints_is_masked(tiny):
    result = run("run", "-v", "--", find_llama_cpp("llama-server"), "-m", tiny, "-t", "1", "--api-key=sesame-4", code=3)
    assert "--api-key=***" in result.stderr
    assert "sesame" not in result.stdout + result.stderr
