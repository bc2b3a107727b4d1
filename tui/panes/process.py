"""What the system gives a server's process, and what it makes it wait for."""

from typing import NamedTuple

from rich.text import Text

from llmtop.engine.analysis.wording import counted
from llmtop.engine.records.readings import Reading
from llmtop.tui.glyphs import labelled
from llmtop.tui.moment import Moment
from llmtop.tui.palette import Palette
from llmtop.tui.panes.base import Pane
from llmtop.tui.panes.rates import labelled_graph, readings_that_fit
from llmtop.tui.panes.traffic import meter
from llmtop.tui.text import figure, percent, size

READINGS_AVERAGED = 3


def cores_used(reading: Reading) -> float:
    cpu_ns = reading.process.cpu_ns if reading.process else None
    return cpu_ns / reading.since_ns if cpu_ns and reading.since_ns else 0.0


class Figure(NamedTuple):
    """One line of the Process pane. It has a gauge if it is a share of something."""

    name: str
    value: str
    colour: str
    share: float | None = None


def process_figures(readings: list[Reading], palette: Palette) -> list[Figure]:
    """Average some readings, the last of which has the process's counters. What they do not tell has no figure."""
    ns = max(1, sum(reading.since_ns for reading in readings))
    counters = [reading.process for reading in readings if reading.process]
    scheduling = [reading.scheduling for reading in readings if reading.scheduling]
    system = readings[-1].system
    all_cores = len(system.core_load) if system else 0

    cores = sum(each.cpu_ns or 0 for each in counters) / ns
    figures = [Figure("CPU", percent(cores), palette.accent, cores / all_cores if all_cores else None)]
    if scheduling:
        wait_ns = sum(each.wait_ns for each in scheduling)
        run_ns = sum(each.run_ns for each in scheduling)
        waited = wait_ns / max(ns, wait_ns + run_ns)
        figures.append(Figure("waiting", percent(waited), palette.warm, waited))
    if scheduling and scheduling[-1].quota_cores:
        throttled = min(1.0, sum(each.throttled_ns for each in scheduling) / ns)
        figures.append(Figure("throttled", percent(throttled), palette.warm, throttled))

    rss = counters[-1].rss
    free = system.free_bytes if system else None
    figures.append(Figure("RSS", size(rss), palette.accent, rss / (rss + free) if rss and free else None))
    faults_a_second = sum(each.major_faults or 0 for each in counters) / ns * 1e9
    figures.append(Figure("faults", f"{faults_a_second:,.0f} major/s", palette.warm))
    if system and system.others_load is not None and all_cores:
        figures.append(Figure("others", percent(system.others_load), palette.dim, system.others_load / all_cores))
    if scheduling and scheduling[-1].swap_bytes:
        figures.append(Figure("swapped", size(scheduling[-1].swap_bytes), palette.warm))
    return figures


def threads_and_cores(readings: list[Reading]) -> str:
    """Say how many threads were busy at the last count, and how many cores they may use."""
    scheduling = [reading.scheduling for reading in readings if reading.scheduling]
    if not scheduling:
        return ""
    latest = scheduling[-1]
    if not latest.allowed_cores:
        return ""
    limit = f"quota {latest.quota_cores:g}" if latest.quota_cores else counted(latest.allowed_cores, "core")
    return f"{counted(latest.busy_threads, 'thread')} · {limit}" if latest.busy_threads else limit


class Process(Pane):
    """Shows CPU time, waits for a core, throttling, memory and faults."""

    TITLE = "Process"
    NEEDS = ("server", "memory")
    TERMS = ("CPU", "waiting", "throttled", "RSS", "faults", "others", "swapped")
    IS_QUICK = True

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        palette = moment.palette
        latest = moment.window.stream.readings[-READINGS_AVERAGED:]
        self.footnote = ""
        if not latest or latest[-1].process is None:
            return self.say("There is no process to read.")
        self.footnote = threads_and_cores(latest)
        figures = process_figures(latest, palette)
        return [meter(each.name, each.value, each.share, width, each.colour, palette) for each in figures]


class CpuTime(Pane):
    """Stands in for the speed, where a server tells nothing of its tokens."""

    TITLE = "CPU time"
    NEEDS = ("memory",)
    UNLESS = "rates"
    TERMS = ("CPU",)
    IS_QUICK = True

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        palette = moment.palette
        readings = readings_that_fit(moment, width)
        cores = [cores_used(reading) for reading in readings] or [0.0]
        labels = [
            Text.assemble((f"{cores[-1]:.2f}", f"bold {palette.accent}"), " cores"),
            labelled("max", figure(round(max(cores), 2)), palette),
        ]
        self.footnote = f"last {sum(reading.since_ns for reading in readings) / 1e9:.0f} s"
        return labelled_graph(labels, cores, max(1.0, *cores), palette.accent, (width, height), palette)
