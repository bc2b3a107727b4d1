"""Counts how often llmtop names the true cause in made-up scenarios, and compares its ledger with the clients' clocks.

    python -m scripts.judge_scenarios SERVER DENSE.gguf WINDOWED.gguf --seed 1000 --faulty 60 --healthy 30

Run it on an idle machine. Of two faults, the true one is that whose removal shortens the wait more.
"""

import argparse
import json
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from scripts.random_models import Spec, write_model
from scripts.scenarios.bed import Bed
from scripts.scenarios.clients import Timed, Traffic
from scripts.scenarios.generator import EXPECTED, PROMPT_FAULTS, Scenario, draw

HYBRID = Spec(architecture="qwen35", layers=12, width=768, hidden=3072, heads=8, head_size=64, kind="Q8_0")
LLMTOP = [sys.executable, "-m", "llmtop"]
TOTAL_TOLERANCE = 0.05
QUEUE_TOLERANCE = 0.1
LEAST_QUEUE_SHARE = 0.1  # Below it, the reference is mostly the time of HTTP.


class Outcome(NamedTuple):
    """What the clients saw, and llmtop's report."""

    timed: list[Timed]
    report: dict[str, Any]

    @property
    def total_s(self) -> float:
        return sum(each.seconds for each in self.timed)

    @property
    def queue_s(self) -> float:
        return sum(each.seconds - each.server_seconds for each in self.timed if each.server_seconds)

    def seconds_of(self, name: str) -> float:
        return sum(finding["seconds"] for finding in self.report["findings"] if finding["name"] == name)


class Judge:
    """Plays scenarios, and keeps the score."""

    def __init__(self, server: Path, models: dict[str, Path], *, is_outside: bool) -> None:
        self.server = server
        self.models = models
        self.is_outside = is_outside
        self.tried: Counter[str] = Counter()
        self.met: Counter[str] = Counter()

    def play(self, scenario: Scenario) -> Outcome:
        with Bed() as bed:
            path = bed.folder / "report.json"
            flags = ["-m", self.models[scenario.model], *scenario.server_flags]
            if self.is_outside:
                bed.llama_server([self.server, *flags])
                watcher = bed.start([*LLMTOP, "attach", bed.pid, "-o", path])
                bed.wait_for_log("Press Ctrl-C")
            else:
                watcher = bed.llama_server([*LLMTOP, "run", "-o", path, "--", self.server, *flags])
            if "neighbour" in scenario.faults:
                bed.start([sys.executable, "-c", "while True: pass"])
            try:
                timed = Traffic(scenario, bed.url).play()
            except httpx.HTTPError as error:
                raise SystemExit(f"{scenario}: {error}\n{(bed.folder / 'log').read_text()[-1000:]}") from None
            time.sleep(0.6)  # for the last poll
            watcher.send_signal(signal.SIGINT)
            watcher.wait()
            return Outcome(timed, json.loads(path.read_text()))

    def score(self, target: str, *, is_met: bool) -> None:
        self.tried[target] += 1
        self.met[target] += is_met
        if not is_met:
            print(f"    missed: {target}")

    def true_fault(self, scenario: Scenario) -> str:
        """Of two faults, give that without which a request waits less."""

        def mean_wait_without(fault: str) -> float:
            outcome = self.play(scenario.without(fault))
            return outcome.total_s / len(outcome.timed)

        return scenario.faults[0] if len(scenario.faults) == 1 else min(scenario.faults, key=mean_wait_without)

    def try_the_remedy(self, scenario: Scenario, fault: str, finding: dict[str, Any]) -> None:
        """Apply the finding's flags, or else mend the client or the machine as it advises."""
        has_flags = finding["flags"] and fault not in (*PROMPT_FAULTS, "neighbour")
        mended = replace(scenario, flags=finding["flags"]) if has_flags else scenario.without(fault)
        after = self.play(mended).seconds_of(finding["name"])
        self.score("the remedy halves its seconds", is_met=after <= finding["seconds"] / 2)

    def judge(self, scenario: Scenario, remedies: int) -> None:
        outcome = self.play(scenario)
        waits = outcome.report["waits"]
        findings = outcome.report["findings"]
        named = [f"{each['name']}:{each['cause'] or ''}:{each['seconds']:.1f}" for each in findings]
        ratios = f"total {waits['total_s']:.2f}/{outcome.total_s:.2f}"
        ratios += f" queue {waits['queue_s'] or 0:.2f}/{outcome.queue_s:.2f}"
        print(scenario.seed, scenario.model, *scenario.faults, "->", *named, "|", ratios, flush=True)
        self.score("total_s within 5%", is_met=abs(waits["total_s"] / outcome.total_s - 1) <= TOTAL_TOLERANCE)
        if outcome.queue_s >= LEAST_QUEUE_SHARE * outcome.total_s:
            error = abs((waits["queue_s"] or 0) / outcome.queue_s - 1)
            self.score("queue_s within 10%", is_met=error <= QUEUE_TOLERANCE)
        if not scenario.faults:
            self.score("no finding on a healthy server", is_met=not findings)
            return
        self.score("no 'Nothing is wrong' with a fault", is_met="Nothing is wrong" not in outcome.report["verdict"])
        if self.is_outside:
            return
        fault = self.true_fault(scenario)
        is_right = bool(findings) and (findings[0]["name"], findings[0]["cause"]) == EXPECTED[fault]
        self.score("the first finding is the true cause", is_met=is_right)
        if is_right and self.tried["the remedy halves its seconds"] < remedies:
            self.try_the_remedy(scenario, fault, findings[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("server", type=Path)
    parser.add_argument("dense", type=Path)
    parser.add_argument("windowed", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the first scenario")
    parser.add_argument("--faulty", type=int, default=60)
    parser.add_argument("--healthy", type=int, default=30)
    parser.add_argument("--remedies", type=int, default=10)
    parser.add_argument("--outside", action="store_true", help="attach, and use no probe")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        hybrid = write_model(Path(folder) / "hybrid.gguf", HYBRID)
        models = {"dense": options.dense, "windowed": options.windowed, "hybrid": hybrid}
        judge = Judge(options.server, models, is_outside=options.outside)
        for number in range(options.faulty + options.healthy):
            judge.judge(draw(options.seed + number, is_healthy=number >= options.faulty), options.remedies)
    for target, tried in judge.tried.items():
        print(f"{judge.met[target]} of {tried}: {target}")


if __name__ == "__main__":
    main()
