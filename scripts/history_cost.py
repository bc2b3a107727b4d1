"""Times `llmtop history` on a made-up month of a million requests, and its page: python -m scripts.history_cost"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

from playwright.sync_api import sync_playwright

from llmtop.engine.history.encoding import packed, unpacked
from llmtop.engine.history.periods import MINUTE_S, Period, shift_period, shifted
from llmtop.engine.history.store import Row, Store
from llmtop.engine.records.requests import Request
from scripts.made_up_history import SECOND, MadeUpServer

MINUTES = 30 * 24 * 60
BUSY_SECONDS = 24  # of each minute, with one request in each
LAYERS = 30
TRIALS = 3


def write_month(path: Path) -> None:
    """Play one minute through the monitor's own code, and store it once for each minute of the month."""
    start_s = (int(time.time()) // MINUTE_S - MINUTES) * MINUTE_S
    server = MadeUpServer(start_s, layers=LAYERS)
    updates = [*server.serve(BUSY_SECONDS), *server.serve(MINUTE_S - BUSY_SECONDS - 1, requests=0), server.stop()]
    rows = {row.table: row for update in updates for row in update.rows}
    _, (watch, _), (_, sums, singles) = rows.pop("minutes")
    assert isinstance(sums, bytes) and isinstance(singles, bytes)
    requests = unpacked(singles, list[Request])

    def minute(number: int) -> Row:
        later_s = number * MINUTE_S
        period = unpacked(sums, Period)
        shift_period(period, later_s * SECOND)
        later = [shifted(request, later_s * SECOND) for request in requests]
        return Row("minutes", (watch, number), (start_s + later_s, packed(period), packed(later)))

    with closing(Store(path)) as store:
        store.write([*rows.values(), *map(minute, range(MINUTES))])
        store.sum_up_hours(int(time.time()), most=MINUTES)
    print(f"{MINUTES * len(requests):,} requests in {path.stat().st_size / 1e6:.0f} MB")


def time_history(store: Path, since: str, output: Path) -> None:
    began_at = time.monotonic()
    words = ["history", "--store", str(store), "--since", since, "-o", str(output)]
    process = subprocess.Popen([sys.executable, "-m", "llmtop", *words], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"--since {since} -o {output.name}: {time.monotonic() - began_at:.2f} s, {usage.ru_maxrss / 1000:.0f} MB")


def time_drawing(path: Path) -> None:
    with sync_playwright() as driver, closing(driver.chromium.launch(executable_path=shutil.which("chromium"))) as app:
        for _ in range(TRIALS):
            page = app.new_page()
            began_at = time.monotonic()
            page.goto(path.as_uri())
            page.wait_for_selector("body[data-drawn]", timeout=0)
            print(f"a page of {path.stat().st_size / 1e6:.1f} MB is drawn in {time.monotonic() - began_at:.2f} s")
            page.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        store, text, page = (Path(name) / each for each in ("history.sqlite", "report.txt", "report.html"))
        # A child's peak memory begins at its parent's, so the store is made in a process of its own.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_month, store).result()
        for since in ("1h", "30d") * TRIALS:
            time_history(store, since, text)
        time_history(store, "30d", page)  # It draws the latest 20,000 requests.
        time_drawing(page)


if __name__ == "__main__":
    main()
