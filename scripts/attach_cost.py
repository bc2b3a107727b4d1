"""Measures what `llmtop attach` costs a llama-server: python -m scripts.attach_cost LLAMA_SERVER MODEL [ROUNDS]

One server stays loaded, and two llmtop are attached to it: one for a report, and one with the dashboard in a terminal
of 160×48. In each round it serves one request with neither running and one with each, in random order.
"""

import os
import random
import statistics
import sys
import time
from typing import NamedTuple

import psutil

from llmtop.engine.servers.meters import cpu_seconds
from scripts.scenarios.bed import Bed, kill_family
from scripts.served_cost import READ_BYTES, costs_by_round, decode_speed, start_in_terminal

TOKENS = 128
START_SECONDS = 5.0
SETTLE_SECONDS = 1.0  # in which a continued dashboard takes its terminal again
OPTIONS = {"report": ["--no-dashboard"], "dashboard": []}


class Round(NamedTuple):
    """One request, with or without an llmtop that watches."""

    tok_s: float
    llmtop_cores: float


def attach(bed: Bed, options: list[str]) -> list[psutil.Process]:
    """Start llmtop in a terminal whose output is thrown away, and give its processes, stopped."""
    process, screen = start_in_terminal([sys.executable, "-m", "llmtop", "attach", str(bed.pid), *options])
    bed.callback(kill_family, process)
    bed.repeat(lambda _: os.read(screen, READ_BYTES))
    time.sleep(START_SECONDS)
    if process.poll() is not None:
        raise SystemExit(f"llmtop attach ended with status {process.returncode}.")
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for member in family:
        member.suspend()
    return family


def measure(bed: Bed, family: list[psutil.Process]) -> Round:
    """Give the server's own tok/s for one request, and the cores that `family` used meanwhile."""
    for member in family:
        member.resume()
    time.sleep(SETTLE_SECONDS)
    used_before = sum(map(cpu_seconds, family))
    began_at = time.monotonic()
    tok_s = decode_speed(bed.url, TOKENS)
    cores = (sum(map(cpu_seconds, family)) - used_before) / (time.monotonic() - began_at)
    for member in family:
        member.suspend()
    return Round(tok_s=tok_s, llmtop_cores=cores)


def main(server: str, model: str, rounds: str = "20") -> None:
    """Run the rounds, and print the cost of each way of attaching."""
    with Bed() as bed:
        bed.llama_server([server, "-m", model, "-c", 4096, "-np", 1, "--metrics"])
        sides = {name: attach(bed, options) for name, options in OPTIONS.items()}
        sides["bare"] = []
        results: dict[str, list[Round]] = {name: [] for name in sides}
        measure(bed, [])
        for _ in range(int(rounds)):
            for name in random.sample(list(sides), len(sides)):
                results[name].append(measure(bed, sides[name]))
    bare_speeds = [each.tok_s for each in results["bare"]]
    print(f"bare: median {statistics.median(bare_speeds):.1f} tok/s")
    for name in OPTIONS:
        costs = costs_by_round([each.tok_s for each in results[name]], bare_speeds)
        share = statistics.fmean(each.llmtop_cores for each in results[name])
        print(f"{name}: median cost {statistics.median(costs):.1%}, and llmtop used {share:.1%} of a core")
        print("  each round: " + " ".join(f"{cost:.1%}" for cost in costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
