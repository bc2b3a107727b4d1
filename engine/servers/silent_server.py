"""Stands in for the poller of a server that is asked nothing. What is known of it comes from its process."""

from msgspec.structs import replace

from llmtop.engine.adapters.adapter import Adapter
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.readings import ServerCounters
from llmtop.engine.records.recording import Record
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.discovery import mapped_model
from llmtop.engine.servers.models import OutsideModel
from llmtop.engine.servers.polling import Numbering


class SilentPoller:
    """Announces the model that a process has mapped or that its command names, and tells its slots if known."""

    def __init__(
        self, pid: int, adapter: Adapter, command: CommandLine, numbering: Numbering, *, is_probed: bool
    ) -> None:
        self.pid = pid
        self.adapter = adapter
        self.command = command
        self.numbering = numbering
        self.is_probed = is_probed  # Then the probe announces the model.
        self.model: OutsideModel | None = None
        self.loaded: ModelLoaded | None = None

    def poll(self, *, is_at_work: bool, seconds: float) -> list[Record]:
        """Give a record at first, and again when the process works on another model."""
        if self.is_probed or (self.model and not is_at_work):
            return []
        path = mapped_model(self.pid) or self.command.value("--model") or ""
        if self.model and path in ("", self.model.path):
            return []
        self.model = OutsideModel(self.pid, self.command, path, 0)
        loaded = self.model.loaded(next(self.numbering.models), self.numbering.now_ns())
        self.loaded = (
            loaded if path else replace(loaded, description=replace(loaded.description, name=self.adapter.name))
        )
        return [self.loaded]

    def finish(self, seconds: float) -> list[Record]:
        return self.poll(is_at_work=False, seconds=seconds)

    def counters(self) -> ServerCounters:
        batching_flags = self.adapter.serial_unless
        is_serial = batching_flags is not None and self.command.value(*batching_flags) is None
        return ServerCounters(slots=1 if is_serial else None)

    def close(self) -> list[Record]:
        return []
