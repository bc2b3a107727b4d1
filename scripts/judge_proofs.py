"""Measures how well `--like`, `diff` and `tune --like` prove a fix, on made-up scenarios.

    python -m scripts.judge_proofs SERVER DENSE.gguf WINDOWED.gguf --seed 5000 --scenarios 10 replay diff tune

Run it on an idle machine. The references are the clients' own clocks.
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import llmtop
from llmtop.engine.analysis.serving import ended_requests
from llmtop.engine.records.requests import Request
from scripts.judge_scenarios import HYBRID, LLMTOP
from scripts.random_models import write_model
from scripts.scenarios.bed import Bed
from scripts.scenarios.clients import Timed, Traffic
from scripts.scenarios.generator import Scenario, draw

FLAG_FAULTS = ("evicted", "no_rollback", "threads", "small_context")  # whose wait a flag shortens, on two cores
REAL_FIX = 0.8  # A change is one if the clients then wait at most this share of the time.


class Refused(Exception):
    """llmtop gave an error in place of a result."""


class Played(NamedTuple):
    """One recorded run."""

    recording: Path
    report: dict[str, Any]
    timed: list[Timed]

    @property
    def wait_s(self) -> float:
        """The seconds that clients waited for each answer."""
        return sum(each.seconds for each in self.timed) / max(1, sum(1 for each in self.timed if each.server_seconds))

    @property
    def largest_finding(self) -> str | None:
        return next((f"{each['name']}:{each['cause'] or ''}" for each in self.report["findings"]), None)


def llmtop_json(*words: object) -> dict[str, Any]:
    result = subprocess.run([*LLMTOP, *map(str, words)], capture_output=True, text=True, check=False)
    if not result.stdout:
        raise Refused(result.stderr.strip())
    answer: dict[str, Any] = json.loads(result.stdout)
    return answer


def mean_tokens(requests: Sequence[Request]) -> tuple[float, float]:
    """Give the mean length of some prompts, and of their cached parts."""
    sent = statistics.fmean(request.sent_tokens for request in requests)
    return sent, statistics.fmean(request.cached_tokens or 0 for request in requests)


class Judge:
    """Plays scenarios, and keeps the score."""

    def __init__(self, server: Path, models: dict[str, Path], folder: Path) -> None:
        self.server = server
        self.models = models
        self.paths = (folder / f"{number}.json" for number in count())
        self.tried: Counter[str] = Counter()
        self.met: Counter[str] = Counter()

    def command(self, scenario: Scenario) -> list[object]:
        return [self.server, "-m", self.models[scenario.model], *scenario.server_flags]

    def play(
        self, scenario: Scenario, load: Callable[[str], object] | None = None, command: list[object] | None = None
    ) -> Played:
        """Record the scenario's own clients, or another load on its server."""
        recording, report = next(self.paths), next(self.paths)
        timed = []
        with Bed() as bed:
            words = [*LLMTOP, "run", "--redact", "--record", recording, "-o", report, "--"]
            watcher = bed.llama_server([*words, *(command or self.command(scenario))])
            if "neighbour" in scenario.faults:
                bed.start([sys.executable, "-c", "while True: pass"])
            if load:
                load(bed.url)
            else:
                timed = Traffic(scenario, bed.url).play()
            time.sleep(0.6)  # for the last poll
            watcher.send_signal(signal.SIGINT)
            watcher.wait()
        return Played(recording, json.loads(report.read_text()), timed)

    def score(self, target: str, detail: object, *, is_met: bool) -> None:
        self.tried[target] += 1
        self.met[target] += is_met
        print(f"    {'met' if is_met else 'MISSED'}: {target}: {detail}", flush=True)

    def replay(self, scenario: Scenario, original: Played) -> None:
        rows = []

        def load(url: str) -> None:
            rows.extend(llmtop_json("bench", url, "--like", original.recording, "--format", "json")["results"])

        again = self.play(scenario, load)
        recorded = ended_requests(llmtop.load(original.recording).requests)
        before = mean_tokens(recorded)
        after = rows[0]["prompt_tokens"], rows[0]["cached_tokens"]
        if any(request.failed for request in recorded):  # The server tells a client no counts for such a request.
            after = mean_tokens(ended_requests(llmtop.load(again.recording).requests)[-len(recorded) :])
        tokens = after[0] / before[0]
        self.score("prompt tokens within 10%", f"{tokens:.3f}", is_met=abs(tokens - 1) <= 0.1)
        shares = before[1] / before[0], after[1] / after[0]
        detail = f"{shares[0]:.3f} {shares[1]:.3f}"
        self.score("cached share within 5 points", detail, is_met=abs(shares[0] - shares[1]) <= 0.05)
        findings = original.largest_finding, again.largest_finding
        self.score("the same largest finding", findings, is_met=findings[0] == findings[1])

    def diff(self, scenario: Scenario, original: Played) -> None:
        def verdict(a: Played, b: Played) -> tuple[str | None, str]:
            found = llmtop_json("diff", a.recording, b.recording, "--format", "json")["phases"].get("wait")
            return found, f"{found}; by the clients' clocks {b.wait_s / a.wait_s:.2f}"

        repeats = [self.play(scenario), self.play(scenario)]
        for a, b in ((original, repeats[0]), repeats):
            found, detail = verdict(a, b)
            self.score("an unchanged pair is no change", detail, is_met=found not in ("faster", "slower"))
        flags = next((each["flags"] for each in original.report["findings"]), None)
        has_flags = flags and scenario.faults[0] in (*FLAG_FAULTS, "crowd", "intruder")
        mended = self.play(replace(scenario, flags=flags or {}) if has_flags else replace(scenario, faults=()))
        found, detail = verdict(original, mended)
        if mended.wait_s <= REAL_FIX * statistics.median(each.wait_s for each in (original, *repeats)):
            self.score("a real fix is confirmed", detail, is_met=found == "faster")
        else:
            print(f"    the remedy was no real fix: {detail}")

    def tune(self, scenario: Scenario) -> None:
        original = self.play(scenario)
        target = "the original traffic gains as stated"
        options = "--like", original.recording, "--format", "json"
        try:
            tuning = llmtop_json("tune", *options, "--", *self.command(scenario))
        except Refused as error:
            self.score(target, error, is_met=False)
            return
        if tuning["verdict"] != "faster":
            self.score(target, f"no change after {tuning['seconds']:.0f} s: {tuning['notes']}", is_met=False)
            return
        gain = original.wait_s / self.play(scenario, command=tuning["best"]["command"]).wait_s
        low, high = tuning["gain"]["interval"]
        detail = f"{tuning['changes']} in {tuning['seconds']:.0f} s; {gain:.2f} against {low:.2f} to {high:.2f}"
        self.score(target, detail, is_met=gain > 1 and low <= gain <= high)


def scenarios_from(seed: int) -> Iterator[Scenario]:
    return (draw(each, is_healthy=False) for each in count(seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("server", type=Path)
    parser.add_argument("dense", type=Path)
    parser.add_argument("windowed", type=Path)
    parser.add_argument("checks", nargs="+", choices=["replay", "diff", "tune"])
    parser.add_argument("--seed", type=int, default=0, help="of the first scenario")
    parser.add_argument("--scenarios", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        hybrid = write_model(Path(folder) / "hybrid.gguf", HYBRID)
        judge = Judge(
            options.server, {"dense": options.dense, "windowed": options.windowed, "hybrid": hybrid}, Path(folder)
        )
        recorded = [check for check in options.checks if check != "tune"]
        for scenario in islice(scenarios_from(options.seed), options.scenarios if recorded else 0):
            print(scenario.seed, scenario.model, *scenario.faults, flush=True)
            original = judge.play(scenario)
            for check in recorded:
                try:
                    getattr(judge, check)(scenario, original)
                except Refused as error:
                    judge.score(f"{check} gives a result", error, is_met=False)
        mendable = (scenario for scenario in scenarios_from(options.seed) if scenario.faults[0] in FLAG_FAULTS)
        for scenario in islice(mendable, options.scenarios if "tune" in options.checks else 0):
            print(scenario.seed, scenario.model, *scenario.faults, flush=True)
            judge.tune(scenario)
    for target, tried in judge.tried.items():
        print(f"{judge.met[target]} of {tried}: {target}")


if __name__ == "__main__":
    main()
