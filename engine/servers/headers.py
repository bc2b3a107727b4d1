"""Makes the header of a stream whose models come later."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from llmtop.engine import __version__
from llmtop.engine.common.settings import Settings
from llmtop.engine.machine.facts import this_machine
from llmtop.engine.records.descriptions import EngineInfo, ModelInfo
from llmtop.engine.records.header import Feature, Header, Source


def server_header(
    source: Source, engine: str, provides: Sequence[Feature], notes: Sequence[str] = (), age_ns: int = 0
) -> Header:
    """Until a model is loaded, the program's name stands in for the model's. The stream began `age_ns` ago."""
    return Header(
        model=ModelInfo(name=source.program or "server"),
        engine=EngineInfo(name=engine, notes=tuple(notes)),
        settings=Settings(engine=engine),
        machine=this_machine(),
        stages=[],
        llmtop=__version__,
        created=(datetime.now().astimezone() - timedelta(microseconds=age_ns / 1000)).isoformat(
            timespec="milliseconds"
        ),
        source=source,
        provides=tuple(provides),
    )
