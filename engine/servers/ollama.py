"""Asks Ollama which models it holds. Each question writes a line to its log, so it is asked only when needed."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import MAX_CONTEXT, Settings
from llmtop.engine.model.ollama import blob_of, short_name
from llmtop.engine.records.descriptions import EngineInfo, ModelInfo
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.stages import DEVICE_GRAPH, Stage
from llmtop.engine.records.steps import Step
from llmtop.engine.servers.http import Client
from llmtop.engine.servers.models import LONGEST_NAME
from llmtop.engine.servers.polling import InFlight

logger = logging.getLogger(__name__)

Size = Annotated[int, Meta(ge=0, le=1 << 60)]
FIRST_WITH_LLAMA_SERVERS = [0, 30]
UNSEEN_GPU = Stage(DEVICE_GRAPH, "other", kernel="the GPU's part of a pass, and Ollama's own work", device="GPU")


class Version(Struct):
    """The answer of /api/version."""

    version: str
    commit: str | None = None  # llama-swap has the same path, and adds this.


class Resident(Struct, frozen=True):
    """One entry of /api/ps."""

    name: str
    size: Size = 0
    size_vram: Size = 0
    context_length: Annotated[int, Meta(ge=0, le=MAX_CONTEXT)] = 0


class Residents(Struct):
    """The answer of /api/ps."""

    models: list[Resident]


def names_of_blob(blob: Path) -> set[str]:
    """Find the names under which a model file is known, in the store that it lies in."""
    store = blob.parent.parent
    names = set()
    manifests: list[Path] = []
    with suppress(OSError):  # Another user's store may be closed.
        manifests = list((store / "manifests").glob("*/*/*/*"))  # HOST/NAMESPACE/MODEL/TAG
    for manifest in manifests:
        with suppress(InputError, OSError):
            if blob_of(manifest, store).name == blob.name:
                name = short_name(manifest.parts[-4:]).lower()
                names |= {name, f"{name}:latest"}
    return names


def with_unseen_gpu(step: Step) -> Step:
    """Before 0.30 the probe sees only the processor's part of a pass. The GPU's part then lies between two of those."""
    if step.changes is None:
        return step
    stages = [UNSEEN_GPU if stage.name == "server" else stage for stage in step.changes.stages]
    return replace(step, changes=replace(step.changes, stages=stages))


def has_llama_servers(version: str) -> bool:
    """Since 0.30, Ollama runs each model in a llama-server, which can be polled."""
    numbers = [int(part) for part in version.partition("-")[0].split(".")[:2] if part.isdecimal()]
    return numbers >= FIRST_WITH_LLAMA_SERVERS


class OllamaList:
    """The latest answer of /api/ps."""

    def __init__(self, client: Client, version: str) -> None:
        self.client = client
        self.version = version
        self.in_flight: InFlight[Residents | None] = InFlight()
        self.residents: list[Resident] = []
        self.is_gone = False
        self.asked_at = 0.0

    def ask(self) -> Residents | None:
        """Ask for the list, and give None if the server gave none. This runs on the poll's own thread."""
        try:
            if not self.version and (told := self.client.get("/api/version").json(Version)):
                self.version = told.version
            return self.client.get("/api/ps").json(Residents)
        except InputError as error:
            logger.info("%s", error)
            return None

    def refresh(self, at_most_every: float, seconds: float) -> bool:
        """Ask if that is due, wait some seconds, and tell whether a new answer has come."""
        if time.monotonic() >= self.asked_at + at_most_every and self.in_flight.future is None:
            self.asked_at = time.monotonic()
            self.in_flight.begin(self.ask)
        if self.in_flight.future is None:
            return False
        answer = self.in_flight.result(seconds)
        if self.in_flight.future is not None:  # It is still under way.
            return False
        self.is_gone = answer is None
        self.residents = answer.models if answer else []
        return True

    def resident_of(self, blob: str, runners: int) -> Resident | None:
        """Find a runner's entry: by its file's names, or else because there is only one of each."""
        if named := [each for each in self.residents if each.name in (blob, f"{blob}:latest")]:  # as by an MLX runner
            return named[0]
        names = names_of_blob(Path(blob))
        if names:
            return next((each for each in self.residents if each.name.lower() in names), None)
        return self.residents[0] if len(self.residents) == runners == 1 else None

    def complete(self, loaded: ModelLoaded, resident: Resident | None) -> ModelLoaded:
        """Add what Ollama says of a model to what its runner shows."""
        engine = replace(loaded.engine or EngineInfo(name="Ollama"), name="Ollama", version=self.version[:LONGEST_NAME])
        if resident is None:
            return replace(loaded, engine=engine)
        device = (engine.device or "GPU") if resident.size_vram else None
        engine = replace(
            engine, device=device, may_use_gpu=False, device_bytes=resident.size_vram, loaded_bytes=resident.size
        )
        settings = replace(loaded.settings or Settings(engine="Ollama"), context=resident.context_length)
        name = resident.name[:LONGEST_NAME]
        description = replace(loaded.description, name=name, given_name=name)
        return replace(loaded, engine=engine, settings=settings, description=description)

    def announce_unseen(self, resident: Resident, model_id: int, at_ns: int) -> ModelLoaded:
        """Make the record of a model whose runner cannot be seen."""
        return self.complete(ModelLoaded(id=model_id, at_ns=at_ns, description=ModelInfo(name=resident.name)), resident)
