"""Takes prompts, generated text and folders out of records, for --redact. Times, counts and sizes stay."""

import re
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from llmtop.engine.common.redaction import MASK
from llmtop.engine.common.settings import Settings
from llmtop.engine.records.descriptions import EngineInfo, ModelInfo
from llmtop.engine.records.header import Header, ModelLoaded
from llmtop.engine.records.recording import Record, Recording
from llmtop.engine.records.steps import Step, not_finite_places

PRIVATE_FEATURES = ("text", "logits", "experts")
SEPARATOR = re.compile(r"[/\\]")
FOLDERS_IN_A_SENTENCE = re.compile(
    r"""
    (?<![^\s('"=])                          # at the start of a word:
    (?:~|\.{1,2}|[A-Za-z]:)? [/\\]          # the root,
    [^\s/\\]+ [/\\]                         # a first folder, which an endpoint such as /slots lacks,
    (?: (?: (?![.,;:]\s|\s/) . )* [/\\] )?  # and all up to the clause's last separator, since names may hold spaces
    """,
    re.VERBOSE,
)
FOLDER_FLAG = re.compile(r"(path|dir|directory|folder|_models)$", re.IGNORECASE)
# The values of these flags hold slashes and no folder: a repository's name, or a pattern of tensors.
SLASHED_FLAG = re.compile(r"-hf[a-z]*|--hf-repo[a-z-]*|LLAMA_ARG_HF_REPO|-otd?|--override-tensor[a-z-]*")
SLASHED_VALUE = re.compile(r"\d[\d.,/]*|https?://[^/]+/?")  # a split such as 3/1, or a server's address
MODEL_FILE = re.compile(r".*\.gguf|sha256-[0-9a-f]+", re.IGNORECASE)


def last_part(path: str) -> str:
    """Give the name at the end of a path of any system."""
    return SEPARATOR.split(path.rstrip("/\\"))[-1]


def redact_flag(name: str, value: str) -> str:
    """Give a flag's value. Of a path only a model file's name stays, since any other name may be a folder's."""
    if FOLDER_FLAG.search(name):
        return MASK
    if not SEPARATOR.search(value) or SLASHED_FLAG.fullmatch(name) or SLASHED_VALUE.fullmatch(value):
        return value
    return last_part(value) if MODEL_FILE.fullmatch(last_part(value)) else MASK


def redact_settings(settings: Settings) -> Settings:
    return replace(settings, library=MASK) if settings.library else settings


def redact_step(step: Step) -> Step:
    """Take out the text and token ids, and the logits and experts from which the text could be guessed."""
    changes = step.changes
    if changes and changes.settings:
        changes = replace(changes, settings=redact_settings(changes.settings))
    return replace(
        step,
        prompt=None,
        token=None,
        text="",
        logit=None,
        top=[],
        log_sum_exp=None,
        entropy=None,
        experts=None,
        not_finite=next(iter(not_finite_places([step])), None),  # Older recordings show it only by their logits.
        changes=changes,
    )


class Redactor:
    """Makes redacted copies of the header and the records of one stream."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # what stands for each model's path

    def file_name(self, path: str) -> str:
        """Name a model's file. Analysis tells models apart by their paths, so two files never get the same name."""
        if path not in self.names:
            name = last_part(path)
            if name in self.names.values():
                name = f"{len(self.names) + 1}/{name}"
            self.names[path] = name
        return self.names[path]

    def sentence(self, text: str) -> str:
        """Take the folders out of the paths in a note."""
        for path in sorted(filter(None, self.names), key=len, reverse=True):
            text = text.replace(path, self.names[path])
        return FOLDERS_IN_A_SENTENCE.sub("", text)

    def model(self, model: ModelInfo) -> ModelInfo:
        return replace(model, name=last_part(model.name), path=self.file_name(model.path))

    def engine(self, engine: EngineInfo, settings: Settings | None) -> EngineInfo:
        notes = engine.notes
        if settings and settings.library and SEPARATOR.search(settings.library):
            notes = tuple(note.replace(settings.library, MASK) for note in notes)
        return replace(engine, notes=tuple(map(self.sentence, notes)))

    def header(self, header: Header) -> Header:
        return replace(
            header,
            model=self.model(header.model),
            engine=self.engine(header.engine, header.settings),
            settings=redact_settings(header.settings),
            source=replace(header.source, url=None) if "+unix:" in (header.source.url or "") else header.source,
            provides=tuple(feature for feature in header.provides if feature not in PRIVATE_FEATURES),
            is_redacted=True,
        )

    def loaded(self, loaded: ModelLoaded) -> ModelLoaded:
        return replace(
            loaded,
            description=self.model(loaded.description),
            engine=self.engine(loaded.engine, loaded.settings) if loaded.engine else None,
            settings=redact_settings(loaded.settings) if loaded.settings else None,
            flags={name: redact_flag(name, value) for name, value in loaded.flags.items()},
        )

    def record(self, record: Record) -> Record:
        """Requests and readings hold only counts and times, so they stay as they are."""
        if isinstance(record, Step):
            return redact_step(record)
        if isinstance(record, ModelLoaded):
            return self.loaded(record)
        return record


def redact_recording(recording: Recording) -> Recording:
    """Give a redacted copy of a recording in memory."""
    redactor = Redactor()
    return replace_fields(
        recording,
        header=redactor.header(recording.header),
        models=[redactor.loaded(loaded) for loaded in recording.models],
        steps=[redact_step(step) for step in recording.steps],
    )
