"""Times the dashboard's answers to keys: python -m scripts.key_latency [--size 80x24] [--presses 300] -- demo

The words after `--` are any llmtop command that opens the dashboard, such as `attach 8080`. It runs on a
pseudo-terminal, and keys are pressed at random intervals, so that some of them meet a redraw.

A press is timed to the last byte of the first frame that shows its effect, such as the new tab or the moved cursor. A
periodic redraw has no such effect, and so does not end the wait. That frame holds the bars and the pane that the key
acts on; the view's other panes follow in the next, which is not timed. Frames are parsed after the clock has stopped.

For a long watch, start the command as a `Terminal`, call its `read` while you wait, and call `measure` at any time.
"""

import argparse
import math
import os
import random
import re
import select
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pexpect  # type: ignore[import-untyped]
import pyte

ASKS_FOR_FRAME_MARKS = b"\x1b[?2026$p"
OFFERS_FRAME_MARKS = b"\x1b[?2026;2$y"
END_OF_FRAME = b"\x1b[?2026l"
KEY_BYTES = {"up": "\x1b[A", "down": "\x1b[B", "enter": "\r", "escape": "\x1b", "space": " "}
PAUSE_SECONDS = (0.25, 0.6)  # between presses
PATIENCE_SECONDS = 3.0
START_SECONDS = 120.0
TABS_ROW = 1


class Terminal:
    """An llmtop command on a pseudo-terminal, and the screen that it has drawn."""

    def __init__(self, arguments: Sequence[str], columns: int = 160, rows: int = 48) -> None:
        environment = os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
        command = ["-m", "llmtop", *arguments]
        self.process = pexpect.spawn(sys.executable, command, dimensions=(rows, columns), env=environment)
        self.process.delaybeforesend = None
        self.screen = pyte.Screen(columns, rows)
        self.stream = pyte.ByteStream(self.screen)
        self.unfinished_frame = b""

    def frames(self, seconds: float) -> list[tuple[float, bytes]]:
        """Collect the frames of some seconds, each with the time at which its last byte came."""
        frames = []
        deadline = time.perf_counter() + seconds
        while (left := deadline - time.perf_counter()) > 0:
            if not select.select([self.process], [], [], left)[0]:
                break
            output = self.process.read_nonblocking(1 << 16)
            now = time.perf_counter()
            if ASKS_FOR_FRAME_MARKS in output:
                self.process.send(OFFERS_FRAME_MARKS)
            *finished, self.unfinished_frame = (self.unfinished_frame + output).split(END_OF_FRAME)
            frames += [(now, frame) for frame in finished]
        return frames

    def read(self, seconds: float) -> None:
        """Keep the screen up to date for some seconds."""
        for _, frame in self.frames(seconds):
            self.stream.feed(frame)

    def row(self, number: int) -> str:
        cells = self.screen.buffer[number]
        return "".join(cells[column].data for column in range(self.screen.columns))

    def text(self) -> str:
        return "\n".join(map(self.row, range(self.screen.lines)))

    def close(self) -> None:
        self.process.close(force=True)


class Press(NamedTuple):
    """A key, and the part of the screen that it changes and a periodic redraw does not."""

    name: str
    key: str
    effect: Callable[[Terminal], object]


def current_tab(terminal: Terminal) -> str:
    cells = terminal.screen.buffer[TABS_ROW]
    return "".join(cells[column].data for column in range(terminal.screen.columns) if cells[column].reverse).strip()


def matches(pattern: str) -> Callable[[Terminal], list[str]]:
    return lambda terminal: re.findall(pattern, terminal.text())


FOCUS = matches(r"focus: \w+")
IS_PAUSED = matches(r"‖ paused|◀")
HELP = matches("escape closes")
STAGE_PATH = matches(r"─ Stages(?: › \S+)*")
STAGE = matches(r"\n│ ▸ ?\S+")  # by name, since a redraw sorts the rows anew and the cursor follows its own
CELL = matches(r"▸ \S+, layer \d+")


def tour(terminal: Terminal) -> Iterator[Press]:
    """Go once through the views that are on offer, and press the usual keys in each."""
    numbers = re.findall(r" ([1-9]) ", terminal.row(TABS_ROW).partition("focus:")[0])
    for number in [*numbers[1:], "1"]:
        if not current_tab(terminal).startswith(number):
            yield Press(f"view {number}", number, current_tab)
        if CELL(terminal):
            yield Press("arrow in Layers", "up", CELL)
            yield Press("arrow in Layers", "down", CELL)
    if STAGE_PATH(terminal) and STAGE(terminal):
        yield Press("arrow in Stages", "down", STAGE)
        yield Press("arrow in Stages", "up", STAGE)
        yield Press("enter", "enter", STAGE_PATH)
        yield Press("escape", "escape", STAGE_PATH)
    if FOCUS(terminal):
        for key in "amxx":
            yield Press("focus", key, FOCUS)
    yield Press("help", "?", HELP)
    yield Press("close help", "escape", HELP)
    yield Press("pause", "space", IS_PAUSED)
    yield Press("pause", "space", IS_PAUSED)


def time_press(terminal: Terminal, press: Press) -> float:
    """Give the milliseconds to a key's answer, or infinity if none came."""
    terminal.read(0.02)
    before = press.effect(terminal)
    pressed_at = time.perf_counter()
    terminal.process.send(KEY_BYTES.get(press.key, press.key))
    answered_at = math.inf
    while answered_at == math.inf and time.perf_counter() < pressed_at + PATIENCE_SECONDS:
        for at, frame in terminal.frames(random.uniform(*PAUSE_SECONDS)):
            terminal.stream.feed(frame)
            if answered_at == math.inf and press.effect(terminal) != before:
                answered_at = at
    return (answered_at - pressed_at) * 1000


def measure(terminal: Terminal, presses: int) -> dict[str, list[float]]:
    """Press at least that many keys, in whole tours. Give the milliseconds by the kind of press."""
    times: dict[str, list[float]] = defaultdict(list)
    while sum(map(len, times.values())) < presses:
        for press in tour(terminal):
            times[press.name].append(time_press(terminal, press))
    return times


def table(times: dict[str, list[float]]) -> str:
    """Give the percentiles by nearest rank. A press that got no answer counts as `inf`."""
    everything = [ms for some in times.values() for ms in some]
    lines = [f"{'ms':<16}{'presses':>8}{'p50':>7}{'p90':>7}{'p99':>7}{'max':>7}"]
    for name, some in [*times.items(), ("all", everything)]:
        ranked = sorted(some)
        figures = [ranked[math.ceil(share * len(ranked)) - 1] for share in (0.5, 0.9, 0.99, 1)]
        lines.append(f"{name:<16}{len(some):>8}" + "".join(f"{ms:>7.0f}" for ms in figures))
    return "\n".join(lines)


def has_started(terminal: Terminal) -> bool:
    """Tell whether the dashboard is up, with no status such as "Compiling…" above its footer."""
    return bool(current_tab(terminal)) and not re.match(r" \w[\w ]*… ", terminal.row(terminal.screen.lines - 2))


def wait_for(terminal: Terminal, is_ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not is_ready():
        if time.monotonic() > deadline:
            sys.exit(f"The dashboard did not get going:\n{terminal.text()}")
        terminal.read(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", default="160x48", help="columns and rows")
    parser.add_argument("--presses", type=int, default=300)
    parser.add_argument("--settle", type=float, default=10, help="seconds between the first screen and the first key")
    parser.add_argument("command", nargs="+", help="the arguments of llmtop")
    options = parser.parse_args()
    columns, rows = map(int, options.size.split("x"))
    terminal = Terminal(options.command, columns, rows)
    try:
        wait_for(terminal, lambda: has_started(terminal))
        terminal.read(options.settle)
        print(table(measure(terminal, options.presses)))
    except pexpect.EOF:
        sys.exit(f"llmtop ended early: {terminal.unfinished_frame[-500:].decode(errors='replace')}")
    finally:
        terminal.close()


if __name__ == "__main__":
    main()
