"""Measures what a monitor takes: python -m scripts.monitor_cost LLAMA_SERVER MODEL [BUSY_MINUTES]

It watches two idle servers, of which one has the probe. Then four clients keep that one busy, and the other is stopped.
"""

import sys
import time
from pathlib import Path

import psutil

from llmtop.engine.bench.tune.server import free_port
from llmtop.engine.probe.build import probe_library
from llmtop.engine.servers.meters import cpu_seconds
from scripts.scenarios.bed import Bed

IDLE_SECONDS = 120
SETTLE_SECONDS = 15
CLIENTS = 4
SAMPLES = 12


def family_of(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def cores_used(pid: int, seconds: float) -> float:
    family = family_of(pid)
    before = sum(map(cpu_seconds, family))
    time.sleep(seconds)
    return (sum(map(cpu_seconds, family)) - before) / seconds


def start_monitor(bed: Bed, store: Path, *urls: str) -> int:
    return bed.start([sys.executable, "-m", "llmtop", "monitor", *urls, "--store", store, "--listen", free_port()]).pid


def main(server: str, model: str, busy_minutes: str = "60") -> None:
    command = [server, "-m", model, "-c", 4096, "-np", CLIENTS, "--metrics"]
    with Bed() as probed:
        probed.serve([*command, "--port", probed.port], "/health", {"LD_PRELOAD": str(probe_library())})
        with Bed() as plain:
            plain.llama_server(command)
            pid = start_monitor(plain, plain.folder / "idle.sqlite", probed.url, plain.url)
            time.sleep(SETTLE_SECONDS)
            print(f"two idle servers: {cores_used(pid, IDLE_SECONDS):.2%} of a core", flush=True)
        store = probed.folder / "busy.sqlite"
        pid = start_monitor(probed, store, probed.url)
        for _ in range(CLIENTS):
            probed.client(lambda turn: {"prompt": f"Story {turn}: " * 20, "n_predict": 64, "ignore_eos": True})
        time.sleep(SETTLE_SECONDS)
        sample_s = float(busy_minutes) * 60 / SAMPLES
        for number in range(1, SAMPLES + 1):
            cores = cores_used(pid, sample_s)
            rss_mb = sum(member.memory_info().rss for member in family_of(pid)) / 1e6
            figures = f"{cores:.2%} of a core, {rss_mb:.0f} MB, a store of {store.stat().st_size / 1e6:.2f} MB"
            print(f"busy for {number * sample_s / 60:.1f} min: {figures}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
