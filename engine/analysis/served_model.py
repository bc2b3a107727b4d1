"""Narrows a recording of several models to the one that --served-model names."""

from dataclasses import replace

from llmtop.engine.common.errors import InputError
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.recording import Recording

LISTED_NAMES = 8  # in an error
OPTIONAL_ENDINGS = (".gguf", ":latest")  # A router and Ollama take a name without them.


def loads_of(recording: Recording) -> list[ModelLoaded]:
    """List each load of a model. That of llmtop's own loop is in the header, and has the id 0."""
    if recording.header.source.kind == "own":
        return [ModelLoaded(id=0, description=recording.header.model), *recording.models]
    return recording.models


def listing(loads: list[ModelLoaded]) -> str:
    """Name some models, each with the id of its first load."""
    ids: dict[str, int] = {}
    for loaded in loads:
        ids.setdefault(loaded.description.short_name, loaded.id)
    names = [f"{name} (id {number})" for name, number in ids.items()]
    if len(names) > LISTED_NAMES:
        names = [*names[:LISTED_NAMES], f"and {len(names) - LISTED_NAMES} more"]
    return ", ".join(names)


def find_loads(loads: list[ModelLoaded], wanted: str) -> list[ModelLoaded]:
    """Find the load with an id, or else all loads of the model with a name, or with a part of one."""
    if not loads:
        raise InputError("The recording holds no model, so --served-model has none to choose. Leave it out.")
    if by_id := [loaded for loaded in loads if str(loaded.id) == wanted]:
        return by_id
    name = wanted.casefold()
    spellings = [name, *(name + ending for ending in OPTIONAL_ENDINGS)]
    if by_name := [loaded for loaded in loads if loaded.description.short_name.casefold() in spellings]:
        return by_name
    by_part = [loaded for loaded in loads if name in loaded.description.short_name.casefold()]
    if not by_part or not name or name.isdigit():  # A wrong id must not find the digits in a name.
        raise InputError(f"The recording has no model {wanted!r}. Choose from: {listing(loads)}.")
    if len({loaded.description.short_name for loaded in by_part}) > 1:
        raise InputError(f"{wanted!r} fits several models. Choose from: {listing(by_part)}.")
    return by_part


def narrow_to_model(recording: Recording, wanted: str) -> Recording:
    """Keep the records of one model, and those of its draft and its projector."""
    loads = loads_of(recording)
    chosen = find_loads(loads, wanted)
    if len(chosen) == len(loads):
        return recording

    ids = {loaded.id for loaded in chosen}
    pids = {loaded.pid for loaded in chosen}
    in_same_process = [loaded for loaded in loads if loaded.pid in pids]
    if any(loaded.role == "main" for loaded in chosen):
        ids |= {loaded.id for loaded in in_same_process if loaded.role != "main"}

    # A reading is of a whole process, and names only one of its models. Those of an Ollama elsewhere name none.
    read_ids = ids | {loaded.id for loaded in in_same_process if loaded.pid is not None}
    readings = recording.readings
    if any(reading.model is not None for reading in readings):
        readings = [reading for reading in readings if reading.model in read_ids]
    return replace(
        recording,
        models=[loaded for loaded in loads if loaded.id in ids],
        steps=[step for step in recording.steps if step.model in ids],
        requests=[request for request in recording.requests if request.model in ids],
        readings=readings,
        earlier=recording.earlier.of_models(ids),
    )
