"""Uses llmtop as a person would, on Windows: `python check_windows.py MODEL URL`. check_wine.sh runs this under Wine.

URL is a llama-server with --metrics that nothing else uses.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from llmtop.engine.common.quoting import command_line
from llmtop.engine.meters.process import ProcessMeter
from llmtop.engine.meters.scheduling import SchedulingMeter
from llmtop.requests import make_run_spec
from llmtop.tui.app import Dashboard
from llmtop.tui.sources import Live

LLMTOP = [sys.executable, "-m", "llmtop"]
TOKENS = 16
REQUESTS = 3
SECONDS_TO_WAIT = 180
WATCHED_SECONDS = 15
WORK_BYTES = 100_000_000
WORK = f"import sys; memory = b'x' * {WORK_BYTES}; sum(range(50_000_000)); print(flush=True); sys.stdin.read()"
AWKWARD_WORDS = ["C:\\My Models\\", "it's", "a&b", 'say "hi" & go', "1,2", ""]


def output_of(*arguments: object) -> str:
    """Run a command of llmtop's, which must end well."""
    command = [*LLMTOP, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def report_of(*arguments: object) -> Any:
    return json.loads(output_of(*arguments, "--format", "json"))


def check_quoting() -> str:
    """Words pass through cmd unchanged."""
    echo = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    echoed = subprocess.check_output(command_line([*echo, *AWKWARD_WORDS]), shell=True)
    assert json.loads(echoed) == AWKWARD_WORDS, echoed
    return f"{len(AWKWARD_WORDS)} awkward words came through cmd"


def check_meters() -> str:
    """What Linux tells in /proc about another process comes from psutil."""
    with subprocess.Popen([sys.executable, "-c", WORK], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        process = ProcessMeter(child.pid)
        threads = SchedulingMeter(child.pid)
        assert child.stdin and child.stdout
        child.stdout.readline()
        counters = process.sample()
        scheduling = threads.sample()
    assert (counters.peak_rss or 0) >= WORK_BYTES, counters  # Wine does not tell another process's CPU time.
    assert scheduling.busy_threads == 1 and scheduling.allowed_cores, scheduling
    return f"{counters}, {scheduling}"


def check_profile(model: str) -> str:
    """The engine runs, no time is zero, and the hint at the next command can be pasted."""
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder) / "my run.json"
        text = output_of("profile", model, "-n", TOKENS, "--threads", 1, "--record", recording)
        hint = text.strip().splitlines()[-1].partition(": llmtop ")[2]
        assert f'"{recording}"' in hint, text
        report = report_of("profile", recording)
    assert report["decode"]["latency_ms"]["min"] > 0
    assert all(stage["total_ms"] > 0 for stage in report["stages"])
    return f"{report['decode']['tok_s']:.1f} tok/s in {len(report['stages'])} stages"


async def check_dashboard(model: str) -> str:
    """Each view of a live run is drawn."""
    source = Live.of_own_loop(make_run_spec(model, {"tokens": TOKENS, "threads": 1}, interactive=True))
    app = Dashboard(source)
    screens = set()
    try:
        async with app.run_test(size=(120, 40)) as pilot, asyncio.timeout(SECONDS_TO_WAIT):
            while len(source.history.entries) < TOKENS:
                await pilot.pause(0.2)
            for key in "12345":
                await pilot.press(key)
                await pilot.pause(0.5)
                screens.add("\n".join(strip.text for strip in app.screen._compositor.render_strips()))
    finally:
        source.close()
    assert len(screens) == 5 and any("attn_core" in screen for screen in screens), screens
    return f"{len(screens)} views"


def check_bench(model: str) -> str:
    (row,) = report_of("bench", model, "-n", TOKENS, "--threads", 1, "--runs", 2)["results"]
    assert row["decode_tok_s"] > 0
    return f"{row['decode_tok_s']:.1f} tok/s"


def check_server(url: str) -> str:
    """`attach URL` sees the tokens that `bench URL` asks for."""
    attach = [*LLMTOP, "attach", url, "--duration", str(WATCHED_SECONDS), "--format", "json"]
    with subprocess.Popen(attach, stdout=subprocess.PIPE) as watcher:
        load = ("-n", 2 * TOKENS, "--prompt-tokens", 64, "--requests", REQUESTS)
        (row,) = report_of("bench", url, *load)["results"]
        report = json.loads(watcher.communicate()[0])
    assert (row["failed"], row["output_tokens"]) == (0, 2 * TOKENS * REQUESTS), row
    assert row["latency"]["ttft_ms"]["min"] > 0
    assert report["decode"]["tok_s"] > 0 and "Nothing is wrong" not in report["verdict"], report["verdict"]
    return f"{row['decode_tok_s']:.1f} tok/s by the client, {report['decode']['tok_s']:.1f} by polls"


def main(model: str, url: str) -> None:
    print(sys.platform, sys.version, flush=True)
    print("quoting:", check_quoting(), flush=True)
    print("meters:", check_meters(), flush=True)
    print("profile:", check_profile(model), flush=True)
    print("dashboard:", asyncio.run(check_dashboard(model)), flush=True)
    print("bench:", check_bench(model), flush=True)
    print("bench URL and attach URL:", check_server(url), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
