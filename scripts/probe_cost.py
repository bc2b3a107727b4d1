"""Measures what `llmtop run` costs a llama-server: python -m scripts.probe_cost LLAMA_SERVER MODEL [ROUNDS]

Three servers stay loaded: one bare, one under `llmtop run --no-dashboard`, and one under the dashboard in a terminal of
160×48. In each round each serves one request, in random order, while the other two and their llmtop are stopped.
"""

import fcntl
import os
import pty
import random
import socket
import statistics
import struct
import subprocess
import sys
import termios
import threading
import time
from contextlib import suppress

import httpx
import psutil

TOKENS = 256
SETTLE_SECONDS = 0.3
LLMTOP_RUN = [sys.executable, "-m", "llmtop", "run"]
PREFIXES = {"bare": [], "report": [*LLMTOP_RUN, "--no-dashboard", "--"], "dashboard": [*LLMTOP_RUN, "--"]}


class Side:
    """One server, in a terminal whose output is thrown away."""

    def __init__(self, prefix: list[str], server: str, model: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.screen, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 48, 160, 0, 0))
        command = [*prefix, server, "-m", model, "--port", str(port), "-np", "1", "-c", "2048"]
        environment = {**os.environ, "TERM": "xterm-256color"}
        self.process = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment)
        threading.Thread(target=self.discard_output, daemon=True).start()
        while not self.is_ready():
            time.sleep(0.2)

    def discard_output(self) -> None:
        while os.read(self.screen, 1 << 16):
            pass

    def is_ready(self) -> bool:
        with suppress(httpx.HTTPError):
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        return False

    def family(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def speed(self) -> float:
        """Give the server's own figure for one request. The side is stopped before and after."""
        for process in self.family():
            process.resume()
        time.sleep(SETTLE_SECONDS)
        body = {"prompt": "Once upon a time", "n_predict": TOKENS, "temperature": 0, "ignore_eos": True}
        answer = httpx.post(f"{self.url}/completion", json=body, timeout=600, trust_env=False).json()
        for process in self.family():
            process.suspend()
        return float(answer["timings"]["predicted_per_second"])

    def close(self) -> None:
        for process in self.family():
            process.kill()


def main(server: str, model: str, rounds: str = "20") -> None:
    sides = {name: Side(prefix, server, model) for name, prefix in PREFIXES.items()}
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    try:
        for side in sides.values():
            side.speed()
        for _ in range(int(rounds)):
            for name in random.sample(list(sides), len(sides)):
                speeds[name].append(sides[name].speed())
    finally:
        for side in sides.values():
            side.close()
    for name, some in speeds.items():
        costs = sorted(1 - speed / bare for speed, bare in zip(some, speeds["bare"], strict=True))
        print(f"{name}: median {statistics.median(some):.1f} tok/s, median cost {statistics.median(costs):.1%}")
        print("  each round: " + " ".join(f"{cost:.1%}" for cost in costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
