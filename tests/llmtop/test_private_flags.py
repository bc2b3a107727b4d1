"""Only public values of a server's flags and variables are written anywhere."""

import json

import pytest

from llmtop.engine.adapters.llama_server import PUBLIC_FLAGS
from llmtop.engine.records.descriptions import ModelInfo
from llmtop.engine.records.header import ModelLoaded, Source
from llmtop.engine.records.recording import Recording
from llmtop.engine.servers.commands import CommandLine, public_words
from llmtop.engine.servers.headers import server_header
from tests.helpers import run
from tests.programs import llama_server
from tests.synthetic import save

SERVERS = '{"github": {"env": {"PAT": "sesame"}}}'


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        (["llama-server", "--mcp-servers-json", SERVERS], {"--mcp-servers-json": "***"}),
        (["llama-server", "--auth", "1234", "--new=sesame"], {"--auth": "***", "--new": "***"}),
        (["llama-server", "--jinja", "sesame", "--metrics"], {"--jinja": "***", "--metrics": ""}),
        (["llama-server", "--new", "-Sesame_4xQ9"], {"--new": "***"}),
        (["llama-server", "--new", "0.5", "--newer", "41111111"], {"--new": "0.5", "--newer": "***"}),
        (["llama-server", "-c", "131072", "-ctk", "q8_0"], {"-c": "131072", "-ctk": "q8_0"}),
        (["llama-server", "--chat-template", "{{ sesame }}"], {"--chat-template": "***"}),
        (["llama-bench", "-p", "16,512"], {"-p": "16,512"}),
        (["llama-cli", "-p", "16"], {"-p": "***"}),
        (["vllm", "serve", "--dtype", "half", "-m", "sesame"], {"--dtype": "half", "-m": "***"}),
    ],
)
def test_a_value_stays_only_if_it_is_public_or_small(words, flags):
    assert CommandLine.parse(words, {}).flags == flags


def test_variables_follow_the_same_rule():
    variables = {"OLLAMA_KEEP_ALIVE": "5m", "OLLAMA_NUM_PARALLEL": "4", "OLLAMA_NEW": "sesame"}
    assert CommandLine.parse(["ollama", "serve"], variables).flags == variables | {"OLLAMA_NEW": "***"}


def test_no_output_holds_a_real_servers_unknown_values(tiny, tmp_path):
    with llama_server(tiny, "--tags", "sesame", env={"LLAMA_ARG_MCP_SERVERS_LIST": SERVERS}) as server:
        page = run(
            "attach", server.process.pid, "--duration", 1, "--record", tmp_path / "r.json", "--format", "markdown"
        )
    assert "--tags" in page.stdout
    assert "sesame" not in page.stdout + page.stderr + (tmp_path / "r.json").read_text()


def test_the_secrets_of_an_older_recording_reach_no_report_and_no_copy(tmp_path):
    flags = {"--mcp-servers-json": SERVERS, "--jinja": "sesame", "-sesame_4xQ9": "", "-ctk": "q8_0"}
    header = server_header(Source(kind="server", program="llama-server"), "llama.cpp", ["server"])
    model = ModelLoaded(id=1, description=ModelInfo(name="paper"), flags=flags)
    old = save(tmp_path / "old.json", Recording(header, [], models=[model]))
    report = run("profile", old, "--redact", "--record", tmp_path / "copy.json", "--format", "json").stdout
    assert json.loads(report)["flags"] == {"--mcp-servers-json": "***", "--jinja": "***", "-ctk": "q8_0"}
    assert "sesame" not in report + (tmp_path / "copy.json").read_text()
    assert "sesame" not in run("profile", old, "--format", "markdown").stdout


def test_a_whole_command_is_written_without_secrets():
    command = "taskset -c 0 env PAT={0} sh -m m.gguf -t 4 --jinja {0} --auth {0} --new={0} --api-key {0} {0} -fa on"
    assert public_words(command.format("sesame").split(), PUBLIC_FLAGS) == command.format("***").split()
