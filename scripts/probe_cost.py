"""Measures what `llmtop run` costs a llama-server: python -m scripts.probe_cost LLAMA_SERVER MODEL [ROUNDS]

Three servers stay loaded: one bare, one under `llmtop run --no-dashboard`, and one under the dashboard in a terminal of
160×48. In each round each serves one request, in random order, while the other two and their llmtop are stopped.
"""

import os
import random
import statistics
import sys
import threading
import time
from contextlib import suppress

import httpx
import psutil

from llmtop.engine.bench.tune.server import free_port
from scripts.served_cost import READ_BYTES, costs_by_round, decode_speed, start_in_terminal

TOKENS = 256
SETTLE_SECONDS = 1.0  # in which a continued dashboard takes its terminal again
LLMTOP_RUN = [sys.executable, "-m", "llmtop", "run"]
PREFIXES = {"bare": [], "report": [*LLMTOP_RUN, "--no-dashboard", "--"], "dashboard": [*LLMTOP_RUN, "--"]}


class Side:
    """One server, in a terminal whose output is thrown away."""

    def __init__(self, prefix: list[str], server: str, model: str) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [*prefix, server, "-m", model, "--port", str(port), "-np", "1", "-c", "2048"]
        self.process, self.screen = start_in_terminal(command)
        threading.Thread(target=self.discard_output, daemon=True).start()
        while not self.is_ready():
            time.sleep(0.2)

    def discard_output(self) -> None:
        while os.read(self.screen, READ_BYTES):
            pass

    def is_ready(self) -> bool:
        with suppress(httpx.HTTPError):
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        return False

    def family(self) -> list[psutil.Process]:
        """Give the process that was started, and all below it."""
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def speed(self) -> float:
        """Give the server's own figure for one request. The side is stopped before and after."""
        for process in self.family():
            process.resume()
        time.sleep(SETTLE_SECONDS)
        tok_s = decode_speed(self.url, TOKENS)
        for process in self.family():
            process.suspend()
        return tok_s

    def close(self) -> None:
        for process in self.family():
            process.kill()


def main(server: str, model: str, rounds: str = "20") -> None:
    """Run the rounds, and print each side's speed and cost."""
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
    for name, samples in speeds.items():
        costs = costs_by_round(samples, speeds["bare"])
        print(f"{name}: median {statistics.median(samples):.1f} tok/s, median cost {statistics.median(costs):.1%}")
        print("  each round: " + " ".join(f"{cost:.1%}" for cost in costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
