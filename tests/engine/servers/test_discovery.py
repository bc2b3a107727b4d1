"""Finds real servers. Only this test's own processes are listed, so no other server is touched."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from llmtop.engine.common.errors import InputError
from llmtop.engine.servers.contact import choose_server
from llmtop.engine.servers.discovery import Server, command_of, kind_of
from tests import programs
from tests.programs import find_llama_cpp, llama_server

NOBODY = 65534


@pytest.fixture(autouse=True)
def only_our_processes(monkeypatch):
    monkeypatch.setattr(psutil, "process_iter", lambda: psutil.Process().children(recursive=True))


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("/opt/llama-server -m a.gguf", "llama-server"),
        ("ollama serve", "Ollama"),
        ("/venv/bin/python3.12 /venv/bin/vllm serve Qwen/Qwen3-8B", "vLLM"),
        ("python -m vllm.entrypoints.openai.api_server", "vLLM"),
        ("python3 -u -m sglang.launch_server --model-path x", "SGLang"),
        ("ollama run qwen3", None),
        ("sudo llama-server -m a.gguf", None),
        ("less llama-server.log", None),
    ],
)
def test_a_server_is_told_by_its_command(command, kind):
    assert kind_of(command.split()) == kind


def test_none_one_and_several(tiny):
    with pytest.raises(InputError, match="No llama-server"):
        choose_server(None)
    with llama_server(tiny) as first:
        expected = Server("llama-server", first.process.pid, first.url)
        for target in (None, str(first.process.pid), f"{first.url}/v1/chat/completions"):
            assert choose_server(target) == expected
        assert choose_server(f"localhost:{first.port}").pid == first.process.pid
        with llama_server(tiny) as second, pytest.raises(InputError, match="Several") as error:
            choose_server(None)
        assert first.url in str(error.value)
        assert second.url in str(error.value)


def test_a_wrapper_stands_for_its_server(tiny):
    with llama_server(tiny, prefix=("sh", "-c", '"$@"; exit', "sh")) as server:
        (child,) = psutil.Process(server.process.pid).children()
        expected = Server("llama-server", child.pid, server.url)
        assert choose_server(None) == choose_server(str(server.process.pid)) == expected


@pytest.mark.skipif(not psutil.LINUX, reason="Libraries are read from /proc.")
def test_a_renamed_server_is_found_with_its_flags(tiny, tmp_path, monkeypatch):
    renamed = tmp_path / "assistant"
    renamed.symlink_to(find_llama_cpp("llama-server"))
    monkeypatch.setattr(programs, "find_llama_cpp", lambda _: renamed)
    with llama_server(tiny) as server:
        found = choose_server(None)
        assert found == Server("llama-server", server.process.pid, server.url)
        assert command_of(found).flags["--threads"] == "1"


def test_ipv6(tiny, monkeypatch):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("This machine has no IPv6.")
    monkeypatch.setattr(programs.Server, "url", property(lambda self: f"http://[::1]:{self.port}"))
    with llama_server(tiny, "--host", "::1") as server:
        assert choose_server(None).url == server.url
        assert choose_server(server.url).pid == server.process.pid


def test_a_path_prefix_is_part_of_the_address(tiny, monkeypatch):
    monkeypatch.setattr(programs.Server, "url", property(lambda self: f"http://127.0.0.1:{self.port}/llm"))
    with llama_server(tiny, "--api-prefix", "/llm") as server:
        assert choose_server(None).url == server.url


@pytest.mark.skipif(not psutil.LINUX or os.geteuid() != 0, reason="Only root can become another user.")
def test_another_users_server_is_watched_and_what_is_hidden_is_said(tiny):
    # The modules are imported before the user changes, since the other user may not be able to read them.
    script = f"""
import os, sys
from tests.attaching import Watching
Watching(sys.argv[1])
os.setgid({NOBODY})
os.setuid({NOBODY})
watching = Watching(sys.argv[1])
print(watching.subject.contact.server.url, watching.models[0].flags["--threads"], watching.notes)
assert watching.readings[0].process.rss
"""
    with llama_server(tiny) as server:
        command = [sys.executable, "-c", script, str(server.process.pid)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"{server.url} 1 It belongs to the user root")
