"""Two of llama.cpp's RPC servers on loopback, one of them behind a slow link."""

import shutil
import socket
import statistics
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from scripts.random_models import Spec, write_model
from tests.probing import probed_llama_server
from tests.programs import LOOPBACK, POLL_SECONDS, find_llama_cpp, free_port

DELAY_MS = 50
TOKENS = 16


@contextmanager
def rpc_server():
    program = shutil.which("ggml-rpc-server", path=Path(find_llama_cpp("llama-server")).parent)
    if program is None:
        pytest.skip("This llama.cpp was built without RPC.")
    port = free_port()
    command = [program, "--host", LOOPBACK, "--port", str(port), "--threads", "1"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not any(connection.status == "LISTEN" for connection in process.net_connections()):
                assert process.poll() is None
                time.sleep(POLL_SECONDS)
            yield port
        finally:
            process.kill()


class SlowLink:
    """A TCP proxy that holds back each answer once `is_slow` is set, and notes for how long."""

    def __init__(self, listener, target_port):
        self.listener = listener
        self.target_port = target_port
        self.is_slow = False
        self.awaits_answer = False
        self.delays_ms = []
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                server = socket.create_connection((LOOPBACK, self.target_port))
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self.forward, args=ends, daemon=True).start()

    def forward(self, source, target, carries_answers):
        with source, suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                if carries_answers and self.awaits_answer and self.is_slow:
                    start = time.monotonic()
                    time.sleep(DELAY_MS / 1e3)
                    self.delays_ms.append(1e3 * (time.monotonic() - start))
                self.awaits_answer = not carries_answers
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


def median_ms(header, steps, device):
    numbers = [number for number, stage in enumerate(header.stages) if stage.device == device]
    return statistics.median(sum(step.stage_ns[n] for n in numbers if n < len(step.stage_ns)) for step in steps) / 1e6


@pytest.mark.parametrize("slow", [0, 1])
def test_a_slow_link_counts_to_its_own_device(tmp_path, slow):
    model = write_model(tmp_path / "model.gguf", Spec(layers=4))
    with ExitStack() as stack:
        ports = [stack.enter_context(rpc_server()) for _ in range(2)]
        listener = stack.enter_context(socket.create_server((LOOPBACK, 0)))
        link = SlowLink(listener, ports[slow])
        ports[slow] = listener.getsockname()[1]
        addresses = [f"{LOOPBACK}:{port}" for port in ports]
        flags = ("--rpc", ",".join(addresses), "-ngl", 99, "-ts", "1,1", "-c", 256, "-fa", "off", "--no-warmup")
        with probed_llama_server(tmp_path, model, *flags) as probed:
            for link.is_slow in (False, True):
                probed.complete([1, 260, 261], TOKENS, ignore_eos=True)
    header, steps = list(probed.recording.stretches())[-1]
    before, after = ([step for step in steps if step.phase == "decode" and step.run == r.id] for r in probed.requests)

    assert [placement.description for placement in header.placements[1:]] == addresses
    growth = [median_ms(header, after, device) - median_ms(header, before, device) for device in ("RPC0", "RPC1")]
    # Each pass waits for one answer from each device.
    assert growth[slow] == pytest.approx(statistics.median(link.delays_ms), abs=DELAY_MS / 4)
    assert growth[1 - slow] == pytest.approx(0, abs=DELAY_MS / 4)
    assert any(stage.kernel == "copy" and stage.device == "RPC1" for stage in header.stages)
