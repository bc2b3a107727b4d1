"""Measures the time from starting `llmtop MODEL` in a terminal to its first token on screen.

    python -m scripts.start_time model.gguf --trials 5

Each trial starts the dashboard twice on a pseudo-terminal: with an empty cache, and then with the kernels and peaks
that the first start left. The model's file is read once beforehand, so that the disk is not measured. The script needs
Linux or macOS.
"""

import argparse
import os
import pty
import re
import select
import statistics
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Callable
from pathlib import Path

ROWS = 48
COLUMNS = 160
PATIENCE_SECONDS = 120
READ_BYTES = 1 << 20
ESCAPE_CODE = re.compile(rb"\x1b\[[0-9;?<>=$]*[A-Za-z]")
# The Output pane ends the text with a cursor. Before the first token, only the pane's border stands left of it.
TEXT_AND_CURSOR = re.compile(r"[!-~] ?▌".encode())


class Terminal:
    """A dashboard on a pseudo-terminal, and all that it has drawn."""

    def __init__(self, command: list[str], cache: Path) -> None:
        self.screen, its_end = pty.openpty()
        termios.tcsetwinsize(its_end, (ROWS, COLUMNS))
        self.drawn = b""
        self.started_at = time.monotonic()
        environment = os.environ | {"LLMTOP_CACHE": str(cache), "TERM": "xterm-256color"}
        self.process = subprocess.Popen(
            command, stdin=its_end, stdout=its_end, stderr=its_end, env=environment, start_new_session=True
        )
        os.close(its_end)

    def read(self) -> None:
        """Take what was drawn, or wait a moment for it."""
        if select.select([self.screen], [], [], 0.05)[0]:
            try:
                self.drawn += os.read(self.screen, READ_BYTES)
            except OSError:  # the dashboard has closed its end
                self.process.wait()

    def text(self) -> bytes:
        return ESCAPE_CODE.sub(b"", self.drawn)

    def seconds_until(self, has_happened: Callable[[], object]) -> float:
        """Wait for something, and give the time since the start."""
        while not has_happened():
            seconds = time.monotonic() - self.started_at
            if self.process.poll() is not None or seconds > PATIENCE_SECONDS:
                sys.exit(f"The dashboard ended or hung. Its last words: {self.text()[-300:].decode(errors='replace')}")
            self.read()
        return time.monotonic() - self.started_at

    def close(self) -> None:
        self.process.terminate()
        while self.process.poll() is None:
            self.read()
        os.close(self.screen)


def time_start(command: list[str], cache: Path) -> tuple[float, float]:
    """Give the seconds until the first token is on screen, and until the peaks are known as well."""
    terminal = Terminal(command, cache)
    try:
        first_token = terminal.seconds_until(lambda: TEXT_AND_CURSOR.search(terminal.text()))
        peaks = terminal.seconds_until(lambda: any(cache.glob("peaks/*.json")))
    finally:
        terminal.close()
    return first_token, peaks


def main() -> None:
    """Run the trials, and print the times with an empty cache and with a warm one."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--trials", type=int, default=5)
    arguments = parser.parse_args()
    with arguments.model.open("rb") as file:
        while file.read(READ_BYTES):
            pass

    command = [sys.executable, "-m", "llmtop", str(arguments.model)]
    empty_seconds = []
    warm_seconds = []
    for trial in range(1, arguments.trials + 1):
        with tempfile.TemporaryDirectory() as cache:
            empty, peaks = time_start(command, Path(cache))
            warm, _ = time_start(command, Path(cache))
        empty_seconds.append(empty)
        warm_seconds.append(warm)
        print(f"trial {trial}: empty cache {empty:.2f} s (peaks known after {peaks:.2f} s), warm {warm:.2f} s")
    for name, seconds in (("empty cache", empty_seconds), ("warm", warm_seconds)):
        print(f"{name}: median {statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
