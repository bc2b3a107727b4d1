"""The check before a search. Each test names its own server, so those of other tests do not count."""

from types import SimpleNamespace

import psutil
import pytest

from llmtop.engine.bench.tune import neighbours
from llmtop.engine.bench.tune.neighbours import Claim, check_room, cpus_under
from llmtop.engine.common.errors import InputError
from llmtop.engine.servers.discovery import Server
from tests.programs import llama_server, ollama_server


def check(command, server, kind="llama-server", **choices):
    choices = {"keeps_threads": False, "may_share_cores": False} | choices
    check_room(tuple(map(str, command)), [Server(kind, server.process.pid, server.url)], **choices)


@pytest.fixture(scope="module")
def running(tiny):
    with llama_server(tiny, "-c", 256) as server:
        yield server


def test_a_running_server_is_named_and_not_contacted(running, tiny):
    log = running.log()
    with pytest.raises(InputError, match=rf"share cores with llama-server \(process {running.process.pid},"):
        check(["llama-server", "-m", tiny], running)
    check(["llama-server", "-m", tiny], running, may_share_cores=True)
    assert "request" not in running.log().removeprefix(log)


def test_a_cache_that_does_not_fit_is_refused_even_if_cores_may_be_shared(running, tiny):
    with pytest.raises(InputError, match=r"GB of memory, and .* GB are free beside llama-server"):
        check(["llama-server", "-m", tiny, "-c", psutil.virtual_memory().total], running, may_share_cores=True)


def test_a_gpu_that_a_server_has_filled_is_refused(running, tiny, monkeypatch):
    monkeypatch.setattr(neighbours, "list_gpus", lambda: [SimpleNamespace(total_bytes=8 << 30, used_bytes=8 << 30)])
    monkeypatch.setattr(neighbours, "mapped_files", lambda _: {"/usr/lib/libcuda.so.1"})
    with pytest.raises(InputError, match="GB of GPU memory"):
        check(["llama-server", "-m", tiny], running, may_share_cores=True)
    check(["llama-server", "-m", tiny, "-ngl", 0], running, may_share_cores=True)


def test_ollama_is_in_the_way_only_while_it_holds_a_model(tiny):
    with ollama_server() as server:
        server.create("tiny", tiny, num_thread=1, num_ctx=128)
        check(["llama-server", "-m", tiny], server, "Ollama")
        server.request("/api/generate", {"model": "tiny"})
        with pytest.raises(InputError, match="share cores with Ollama"):
            check(["llama-server", "-m", tiny], server, "Ollama")


@pytest.mark.parametrize(
    ("wrapper", "threads", "fits"),
    [
        ("taskset -c 8-15", None, True),
        ("nice numactl --physcpubind=8,9", None, True),
        ("taskset -c 7-15", None, False),
        ("taskset -c 0-7", 2, True),
        ("taskset -c 0-7", 3, False),
    ],
)
def test_cores_beside_two_threads_on_four_cores_of_two_processors_each(wrapper, threads, fits, monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 16 if logical else 8)
    monkeypatch.setattr(neighbours, "quota_cores", lambda: 16)
    assert Claim(cpus_under(wrapper.split()), threads).fits_beside(Claim(frozenset(range(8)), 2)) == fits
