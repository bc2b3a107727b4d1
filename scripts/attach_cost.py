"""Measures what `llmtop attach` costs a llama-server: python -m scripts.attach_cost LLAMA_SERVER MODEL [ROUNDS]

One server stays loaded, and two llmtop are attached to it: one for a report, and one with the dashboard in a terminal
of 160×48. In each round it serves one request with neither running and one with each, in random order.
"""

import fcntl
import os
import pty
import random
import statistics
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import httpx
import psutil

from engine.servers.meters import cpu_seconds
from scripts.planting.bed import Bed, Materials, kill_family

TOKENS = 128
START_SECONDS = 5.0
SETTLE_SECONDS = 0.5
OPTIONS = {"report": ["--no-dashboard"], "dashboard": []}


def attach(bed: Bed, options: list[str]) -> list[psutil.Process]:
    """Start llmtop in a terminal whose output is thrown away, and give its processes, stopped."""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 48, 160, 0, 0))
    command = [sys.executable, "-m", "llmtop", "attach", str(bed.pid), *options]
    environment = {**os.environ, "TERM": "xterm-256color"}
    process = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment)
    bed.callback(kill_family, process)
    bed.repeat(lambda _: os.read(screen, 1 << 16))
    time.sleep(START_SECONDS)
    if process.poll() is not None:
        raise SystemExit(f"llmtop attach ended with status {process.returncode}.")
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for member in family:
        member.suspend()
    return family


def measure(bed: Bed, family: list[psutil.Process]) -> tuple[float, float]:
    """Give the server's own tok/s for one request, and the cores that `family` used meanwhile."""
    for member in family:
        member.resume()
    time.sleep(SETTLE_SECONDS)
    body = {"prompt": "Once upon a time", "n_predict": TOKENS, "temperature": 0, "ignore_eos": True}
    used_before = sum(map(cpu_seconds, family))
    began_at = time.monotonic()
    answer = httpx.post(f"{bed.url}/completion", json=body, timeout=600, trust_env=False).json()
    cores = (sum(map(cpu_seconds, family)) - used_before) / (time.monotonic() - began_at)
    for member in family:
        member.suspend()
    return answer["timings"]["predicted_per_second"], cores


def main(server: str, model: str, rounds: str = "20") -> None:
    with Bed(Materials(Path(server), Path(model)), {}) as bed:
        bed.llama_server("-np", 1, "--metrics")
        sides = {name: attach(bed, options) for name, options in OPTIONS.items()}
        sides["bare"] = []
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
        measure(bed, [])
        for _ in range(int(rounds)):
            for name in random.sample(list(sides), len(sides)):
                results[name].append(measure(bed, sides[name]))
    print(f"bare: median {statistics.median(speed for speed, _ in results['bare']):.1f} tok/s")
    for name in OPTIONS:
        costs = sorted(1 - speed / bare for (speed, _), (bare, _) in zip(results[name], results["bare"], strict=True))
        share = statistics.fmean(cores for _, cores in results[name])
        print(f"{name}: median cost {statistics.median(costs):.1%}, and llmtop used {share:.1%} of a core")
        print("  each round: " + " ".join(f"{cost:.1%}" for cost in costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
