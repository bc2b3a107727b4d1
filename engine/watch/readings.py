"""Takes the readings of a server: of the process that does its work, and of all its runners together."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from llmtop.engine.adapters.ollama import SERIAL_ARCHITECTURES
from llmtop.engine.analysis.totals import known_sum
from llmtop.engine.meters.devices import DeviceMeter
from llmtop.engine.probe.memory import total_bytes
from llmtop.engine.probe.reader import ProbeReader
from llmtop.engine.records.readings import (
    Counted,
    Counters,
    DeviceCounters,
    Pace,
    PolledProgress,
    Reading,
    ServerCounters,
)
from llmtop.engine.records.steps import Step
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.connections import ClientWatch, clients_of
from llmtop.engine.servers.containers import has_own_network, published_ports
from llmtop.engine.servers.meters import ServerMeters
from llmtop.engine.servers.models import number_flag
from llmtop.engine.servers.ollama import Resident
from llmtop.engine.servers.polling import Numbering
from llmtop.engine.servers.runner import ModelRunner
from llmtop.engine.servers.runners import Runners
from llmtop.engine.servers.slots import MOST_SLOTS
from llmtop.engine.servers.sockets import count_connections


def summed(counters: list[ServerCounters]) -> ServerCounters:
    """Add the counters of several runners. The first is the busiest, whose progress and state stand for all."""
    if not counters:
        return ServerCounters()
    busiest = counters[0]
    if len(counters) == 1:
        return busiest
    counted = [each.counted for each in counters if each.counted]
    fields = {name: known_sum(getattr(each, name) for each in counted) for name in Counted.__struct_fields__}
    return ServerCounters(
        state=busiest.state,
        running=known_sum(each.running for each in counters),
        queued=known_sum(each.queued for each in counters),
        slots=known_sum(each.slots for each in counters if each.running) or busiest.slots,
        counted=Counted(**fields) if counted else None,
        progress=busiest.progress,
    )


def add_ollama_sizes(devices: list[DeviceCounters], resident: Resident) -> None:
    """Add how Ollama divides a model's memory. It sums over all GPUs, so a GPU's own sensor comes first."""
    if not resident.size_vram:
        return
    if not any(device.process_bytes for device in devices):
        devices.append(DeviceCounters(name="GPU", description="as Ollama reports it", process_bytes=resident.size_vram))
    if not any(device.name == "CPU" for device in devices):
        devices.insert(0, DeviceCounters(name="CPU"))
    processor = next(device for device in devices if device.name == "CPU")
    processor.process_bytes = max(0, resident.size - resident.size_vram)


class ReadingTaker:
    """Ollama and llama-server's router do their work in child processes, so the meters follow the busiest."""

    def __init__(self, runners: Runners, probes: ProbeReader | None, numbering: Numbering) -> None:
        self.runners = runners
        self.probes = probes
        self.numbering = numbering
        self.meters = ServerMeters()
        self.devices: DeviceMeter | None = None
        self.taken_ns: int | None = None
        self.has_had_steps = False  # since the latest reading
        self.pace = Pace()  # likewise
        self.clients = ClientWatch()
        self.sees_clients = True
        self.slots: int | None = None  # as of the latest reading

    def note_step(self, step: Step) -> None:
        self.has_had_steps = True
        is_of_requests = all(span.request is not None for span in step.spans)
        if step.phase == "decode" and is_of_requests and not step.is_disturbed:
            self.pace.passes += 1
            self.pace.tokens += step.span_count
            self.pace.decode_ns += step.wall_ns
            self.pace.position = max(self.pace.position, *(span.position for span in step.all_spans))

    def take_pace(self, progress: PolledProgress | None) -> Pace | None:
        """Give the decode passes since the latest reading, by the probe or else by the polls."""
        pace = self.pace
        self.pace = Pace()
        if progress and not pace.passes:
            pace.passes = progress.decode_passes
            pace.tokens = progress.decoded_tokens
            pace.decode_ns = progress.decode_ns
            pace.position = progress.position or 0
        return pace if pace.passes else None

    def look_at_clients(self) -> None:
        """Read the counters of the connections to a server on this machine."""
        server = self.runners.server
        if server.pid and server.url and (port := urlsplit(server.url).port):
            with suppress(OSError):
                clients = clients_of(port, self.clients.exchanges)
                # Where the kernel forwards a container's port, this machine has no socket for those connections.
                inside = count_connections(server.pid, port) if published_ports(server.pid) else None
                self.sees_clients = self.sees_clients and not (inside and inside > 1 and not clients)
                self.clients.look(clients, self.numbering.now_ns(), self.slots)

    def ollama_slots(self) -> int | None:
        """Give the slots of each of Ollama's models. They are read each time, since a restart may change them."""
        pid = self.runners.server.pid
        root = CommandLine.of_process(pid) if pid else None
        if root and (root.folder != Path() or root.value("OLLAMA_NUM_PARALLEL")):
            return number_flag(root, MOST_SLOTS, "OLLAMA_NUM_PARALLEL") or 1
        return None  # Another user's variables cannot be seen, so neither can its slots.

    def follow_the_work(self) -> int | None:
        """Point the meters at the process that works, and give the id of its model."""
        tap = self.probes.busiest if self.probes else None
        if self.probes and tap and tap in self.probes.taps:
            models = tap.probed.lanes.models.values()
            self.meters.follow(tap.ring.pid, [path for model in models if model.file for path in model.file.paths])
            return next((model.id for model in models if model.role == "main"), None)
        runner = self.runners.busiest
        if runner and runner.process:
            self.meters.follow(runner.process.pid, runner.model.files if runner.model else ())
        elif self.runners.server.pid:
            self.meters.follow(self.runners.server.pid)
        return runner.loaded.id if runner and runner.loaded else None

    def server_counters(self) -> ServerCounters:
        """Sum what the runners' polls say, and correct it by what the probe and the processes show."""
        runners = self.runners
        busiest = runners.busiest
        in_order = sorted(runners.by_key.values(), key=lambda runner: runner is not busiest)
        counters = summed([runner.poller.counters() for runner in in_order if runner.poller])
        while runners.closed:  # The last work of a runner that has gone counts too.
            last = runners.closed.pop().counters()
            counters.counted = summed([counters, last]).counted
            counters.progress = counters.progress or last.progress
        if self.probes and not runners.has_blind_probe:
            counters.running = self.probes.running
        if runners.is_gone:
            counters.state = "gone"
        elif counters.state == "gone" and runners.server.pid:  # Its process is there, so it is not dead.
            counters.state = "unanswering"
        if runners.server.api == "ollama":
            self.correct_for_ollama(counters, busiest)
        if counters.queued is None:
            counters.connections = self.count_clients(is_poll_pending=counters.state == "unanswering")
        self.slots = counters.slots
        waits = self.clients.take()
        counters.clients = waits if self.sees_clients else None
        if counters.clients and runners.server.api != "ollama":  # Other servers send a head before the first token.
            counters.clients.streams = counters.clients.first_byte_ns = 0
        return counters

    def correct_for_ollama(self, counters: ServerCounters, busiest: ModelRunner | None) -> None:
        """Put in what Ollama's runners cannot tell: its queue, its slots, and that a model is loading."""
        counters.queued = None  # Requests wait in Ollama, so its runners see no queue.
        if counters.slots is None and (slots := self.ollama_slots()):
            at_work = [runner for runner in self.runners.by_key.values() if runner.is_at_work]
            is_serial = busiest and busiest.loaded and busiest.loaded.description.architecture in SERIAL_ARCHITECTURES
            counters.slots = (1 if is_serial else slots) * max(1, len(at_work))
        if busiest and busiest.is_new and not busiest.loaded and not self.probes:
            counters.state = "loading"

    def count_clients(self, *, is_poll_pending: bool) -> int | None:
        """Count the connections to a server on this machine, without that of llmtop's own pending poll."""
        server = self.runners.server
        if not server.pid or not server.url:
            return None
        if self.clients.looks and not has_own_network(server.pid):  # The kernel's table takes milliseconds to read.
            return len(self.clients.exchanges)
        connections = count_connections(server.pid, urlsplit(server.url).port or 0)
        if connections and is_poll_pending:
            return connections - 1
        return connections

    def add_buffers(self, counters: Counters) -> None:
        """Add the sizes of the KV cache and of the scratch memory, which only the probe knows."""
        if self.probes and (tap := self.probes.busiest):
            held = total_bytes(tap.probed.lanes.holdings())
            counters.state_bytes = held["CPU", "state"] or None
            counters.scratch_bytes = held["CPU", "scratch"] or None

    def sample_devices(self, *, is_busy: bool) -> list[DeviceCounters]:
        """Read this machine's sensors, if the server runs on it, and add what Ollama says."""
        devices = []
        if self.meters.pid is not None:
            if self.devices is None or self.devices.pid != self.meters.pid:
                self.devices = DeviceMeter(self.meters.pid)
            devices = self.devices.sample(is_busy=is_busy)
        ollama = self.runners.announcer.ollama
        runner = self.runners.busiest
        if ollama and runner and runner.loaded and not self.probes:
            for resident in ollama.residents:
                if resident.name == runner.loaded.description.name:
                    add_ollama_sizes(devices, resident)
        return devices

    def take(self) -> Reading:
        """Take one reading of the working process, the server, the machine and its devices."""
        followed = self.meters.pid
        model = self.follow_the_work()
        if self.runners.server.pid:
            self.meters.clock.include(self.runners.server.pid)
            if self.runners.server.api == "metrics":
                self.meters.include_workers()
        server = self.server_counters()
        runner = self.runners.busiest
        is_busy = self.has_had_steps or bool(server.running) or bool(runner and runner.process and runner.is_at_work)
        self.has_had_steps = False
        counters, load = self.meters.sample(is_busy=is_busy)
        if counters:
            self.add_buffers(counters)
        before_ns = self.taken_ns
        self.taken_ns = self.numbering.now_ns()
        is_first_of_process = followed != self.meters.pid  # Its counters have had no time to grow.
        scheduling = self.meters.sample_scheduling()
        return Reading(
            at_ns=self.taken_ns,
            since_ns=0 if before_ns is None else self.taken_ns - before_ns,
            model=model,
            process=counters,
            scheduling=None if is_first_of_process else scheduling,
            system=load,
            server=server,
            devices=self.sample_devices(is_busy=is_busy),
            pace=self.take_pace(server.progress),
            dropped_passes=self.probes.take_dropped_passes() if self.probes else 0,
        )
