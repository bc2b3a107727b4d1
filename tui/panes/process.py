"""What the system gives a server's process, and what it makes it wait for."""

from rich.text import Text

from engine.records.readings import Reading
from tui.glyphs import labelled
from tui.moment import Moment
from tui.panes.base import Pane
from tui.panes.rates import labelled_graph, readings_that_fit
from tui.panes.traffic import meter
from tui.text import counted, figure, percent, size

READINGS_AVERAGED = 3


def cores_used(reading: Reading) -> float:
    cpu_ns = reading.process.cpu_ns if reading.process else None
    return cpu_ns / reading.since_ns if cpu_ns and reading.since_ns else 0.0


class Process(Pane):
    """Shows CPU time, waits for a core, throttling, memory and faults."""

    TITLE = "Process"
    NEEDS = ("server", "memory")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        palette = moment.palette
        latest = moment.window.stream.readings[-READINGS_AVERAGED:]
        self.footnote = ""
        if not latest or latest[-1].process is None:
            return self.say("There is no process to read.")
        ns = max(1, sum(reading.since_ns for reading in latest))
        counters = [reading.process for reading in latest if reading.process]
        samples = [reading.scheduling for reading in latest if reading.scheduling]
        system = latest[-1].system
        cores = sum(each.cpu_ns or 0 for each in counters) / ns
        allowed = len(system.core_load) if system else 0
        rows: list[tuple[str, str, float | None, str]] = [
            ("CPU", percent(cores), cores / allowed if allowed else None, palette.accent)
        ]
        if samples:
            wait_ns = sum(sample.wait_ns for sample in samples)
            waited = wait_ns / max(ns, wait_ns + sum(sample.run_ns for sample in samples))
            rows.append(("waiting", percent(waited), waited, palette.warm))
            if samples[-1].quota_cores:
                throttled = min(1.0, sum(sample.throttled_ns for sample in samples) / ns)
                rows.append(("throttled", percent(throttled), throttled, palette.warm))
        rss = counters[-1].rss
        free = system.free_bytes if system else None
        rows.append(("RSS", size(rss), rss / (rss + free) if rss and free else None, palette.accent))
        major = sum(each.major_faults or 0 for each in counters) / ns * 1e9
        rows.append(("faults", f"{major:,.0f} major/s", None, palette.warm))
        if system and system.others_load is not None and allowed:
            rows.append(("others", percent(system.others_load), system.others_load / allowed, palette.dim))
        if samples and samples[-1].swap_bytes:
            rows.append(("swapped", size(samples[-1].swap_bytes), None, palette.warm))
        if samples and samples[-1].allowed_cores:
            quota = samples[-1].quota_cores
            limit = f"quota {quota:g}" if quota else counted(samples[-1].allowed_cores, "core")
            busy = samples[-1].busy_threads
            self.footnote = f"{counted(busy, 'thread')} · {limit}" if busy else limit
        return [meter(name, value, share, width, colour, palette) for name, value, share, colour in rows]


class CpuTime(Pane):
    """Stands in for the speed, where a server tells nothing of its tokens."""

    TITLE = "CPU time"
    NEEDS = ("memory",)
    UNLESS = "rates"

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
