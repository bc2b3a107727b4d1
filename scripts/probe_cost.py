"""Measures what `llmtop run` costs a llama-server: python -m scripts.probe_cost LLAMA_SERVER MODEL [STARTS] [SIDE]

SIDE is `library` for the probe with no reader, `report`, or `dashboard` for one of 160×48. A bare server and a probed
one take short turns on the same pinned cores, and each is stopped with its llmtop during the other's turn. Two starts
of one command can differ in speed for as long as they run, so both are started many times. The interval is over those.
"""

import math
import random
import statistics
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress

import httpx
import psutil

from llmtop.engine.bench.tune.server import free_port
from llmtop.engine.machine.facts import default_threads
from llmtop.engine.probe.build import probe_library
from scripts.served_cost import READ_BYTES, decode_speed, start_in_terminal

TOKENS = 24  # of a turn, which then lasts about as long as llmtop sleeps between two readings
TURNS = 20  # of each side, for each start
SETTLE_SECONDS = 1.0
LLMTOP_RUN = [sys.executable, "-m", "llmtop", "run"]
PREFIXES = {
    "bare": [],
    "library": ["env", f"LD_PRELOAD={probe_library()}"],
    "report": [*LLMTOP_RUN, "--no-dashboard", "--"],
    "dashboard": [*LLMTOP_RUN, "--"],
}


class Side:
    """One server, in a terminal whose output is thrown away."""

    def __init__(self, prefix: list[str], server: str, model: str) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [*prefix, server, "-m", model, "--port", str(port), "-np", "1", "-c", "2048"]
        command += ["--cpu-range", f"0-{default_threads() - 1}", "--cpu-strict", "1"]
        self.process, self.screen = start_in_terminal(command)
        threading.Thread(target=self.discard_output, daemon=True).start()
        while not self.is_ready():
            time.sleep(0.2)
        root = psutil.Process(self.process.pid)
        self.family = [root, *root.children(recursive=True)]
        decode_speed(self.url, TOKENS)
        time.sleep(SETTLE_SECONDS if prefix else 0)  # llmtop names the stages of the first graphs.

    def discard_output(self) -> None:
        with suppress(OSError), open(self.screen, "rb", buffering=0) as screen:  # noqa: PTH123 (a descriptor)
            while screen.read(READ_BYTES):
                pass

    def is_ready(self) -> bool:
        with suppress(httpx.HTTPError):
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        return False

    def speed(self) -> float:
        """Give the server's own figure for one request. The side is stopped before and after."""
        for process in self.family:
            process.resume()
        tok_s = decode_speed(self.url, TOKENS)
        for process in self.family:
            process.suspend()
        return tok_s

    def close(self) -> None:
        for process in self.family:
            process.kill()
        self.process.wait()


def cost_of_a_start(server: str, model: str, side: str) -> float:
    """Give the share of its speed that the probed server loses in the median turn."""
    with ExitStack() as stack:
        sides = {
            name: stack.enter_context(closing(Side(PREFIXES[name], server, model)))
            for name in random.sample(["bare", side], 2)
        }
        ratios = []
        for _ in range(1 + TURNS):
            speeds = {name: sides[name].speed() for name in random.sample(list(sides), 2)}
            ratios.append(speeds[side] / speeds["bare"])
    return 1 - statistics.median(ratios[1:])


def main(server: str, model: str, starts: str = "50", side: str = "report") -> None:
    costs = [cost_of_a_start(server, model, side) for _ in range(int(starts))]
    margin = 2 * statistics.stdev(costs) / math.sqrt(len(costs))
    print(f"{side}: {statistics.fmean(costs):.2%} ± {margin:.2%} (95%)")
    print("each start: " + " ".join(f"{cost:.1%}" for cost in sorted(costs)))


if __name__ == "__main__":
    main(*sys.argv[1:])
