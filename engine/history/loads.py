"""The models that a server loaded over several watches: which of them are the same, and what changed when."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from llmtop.engine.analysis.report_format import Change, HistorySpan
from llmtop.engine.analysis.symptoms import UNTELLING_FLAGS
from llmtop.engine.records.header import Header, ModelLoaded
from llmtop.engine.records.private import last_part, redact_flag


class Load(NamedTuple):
    at_s: int
    watch: int
    loaded: ModelLoaded


def telling_flags(loaded: ModelLoaded) -> dict[str, str]:
    return {flag: value for flag, value in loaded.flags.items() if flag not in UNTELLING_FLAGS}


def likeness(loaded: ModelLoaded) -> Hashable:
    """The sums of two loads can be added only if their stages are in the same places."""
    flags = tuple(sorted(telling_flags(loaded).items()))
    stages = tuple(stage.key for stage in loaded.stages)
    return loaded.role, loaded.description.name, loaded.description.path, loaded.engine, loaded.settings, flags, stages


def distinct_models(
    loads: Sequence[Load], headers: Mapping[int, Header]
) -> tuple[list[ModelLoaded], dict[int, dict[int, int]]]:
    """Give the models of a span, and for each watch the new ids of its own.

    The work of like loads counts to the first of them. A later one stays in the list only if a runner loaded it again,
    and not if the server or the monitor was started again.
    """
    models: list[ModelLoaded] = []
    ids: defaultdict[int, dict[int, int]] = defaultdict(dict)
    firsts: dict[Hashable, int] = {}
    seen_pids = set()
    for _, watch, loaded in loads:
        source = headers[watch].source
        kind = likeness(loaded)
        is_a_reload = loaded.pid not in (None, source.pid) and loaded.pid not in seen_pids
        seen_pids.add(loaded.pid)
        if kind not in firsts or is_a_reload:
            is_polled = loaded.is_polled or source.kind != "probe"
            models.append(replace(loaded, id=len(models) + 1, is_restart=not is_a_reload, is_polled=is_polled))
        ids[watch][loaded.id] = firsts.setdefault(kind, len(models))
    return models, ids


def differences(before: ModelLoaded, after: ModelLoaded) -> Iterator[tuple[str, str, str]]:
    """Give the name of each thing that differs between two loads, and both its values."""
    names = before.description.short_name, after.description.short_name
    if names[0] != names[1]:
        yield "model", *names
    # Only the probe adds ggml's version to the program's, and the program may tell its own too late for the probe.
    versions = [each.engine.version.split(", ") if each.engine else [""] for each in (before, after)]
    for is_ggmls in (False, True):
        old, new = (next((each for each in side if each.startswith("ggml ") == is_ggmls), "") for side in versions)
        if old and new and old != new:
            yield "build", old, new
            break
    old_flags, new_flags = telling_flags(before), telling_flags(after)
    for flag in old_flags | new_flags:
        if old_flags.get(flag) != new_flags.get(flag) and (flag not in ("-m", "--model") or names[0] == names[1]):
            old, new = (flags.get(flag, "not given") or "given" for flags in (old_flags, new_flags))
            yield flag, old, new


def changes_among(loads: Sequence[Load], time_of: Callable[[float], str]) -> Iterator[tuple[int, Change]]:
    """Give each change of the main model, its flags or the build, with its time in seconds.

    Models that take turns in a running server are no change, so one that returns is held against its own last load.
    """
    latest: dict[str, Load] = {}  # by the model's name
    for before, after in pairwise(load for load in loads if load.loaded.role == "main"):
        latest[before.loaded.description.short_name] = before
        is_in_a_runner = after.loaded.pid is not None and not after.loaded.is_restart
        earlier = latest.get(after.loaded.description.short_name, before) if is_in_a_runner else before
        for what, old, new in differences(earlier.loaded, after.loaded):
            yield after.at_s, Change(at=time_of(after.at_s), what=what, before=old, after=new)


def without_folders(span: HistorySpan) -> HistorySpan:
    """Take the folders out of a span's changes, and out of the name of a server on a Unix socket."""
    changes = [
        replace(each, before=redact_flag(each.what, each.before), after=redact_flag(each.what, each.after))
        for each in span.changes
    ]
    return replace(span, changes=changes, server=last_part(span.server) if span.server.startswith("/") else span.server)
