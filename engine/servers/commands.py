"""Reads a server's flags from its command line, and leaves out its secrets and prompts."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import psutil

from llmtop.engine.adapters import llama_server, of_program
from llmtop.engine.adapters.public_flags import (
    FLAG,
    OF_ANY_PROGRAM,
    is_private,
    is_public,
    public_flags_of,
    public_value,
)
from llmtop.engine.common.redaction import MASK, hide, redacted

KEY_NAME = re.compile(r"(api[-_]key|hf[-_]token|^-hft)$", re.IGNORECASE)
# These programs change how another one runs, and then become it, with the same pid.
WRAPPERS = {"env", "taskset", "numactl", "nice", "ionice", "chrt", "nohup", "stdbuf"}
# Their flags that choose cores and nodes. taskset's mask follows its name.
WRAPPER_FLAGS = frozenset({"taskset", "--cpu-list", "--physcpubind", "--cpunodebind", "--membind", "--interleave"})
VERBS = ("serve", "server", "start")
ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)=(?P<value>.*)", re.DOTALL)
MODEL_FLAGS = ("-m", "--model", "LLAMA_ARG_MODEL")
DRAFT_FLAGS = ("-md", "--model-draft", "--spec-draft-model", "LLAMA_ARG_MODEL_DRAFT", "LLAMA_ARG_SPEC_DRAFT_MODEL")
SPECULATION = re.compile(r"draft|spec[-_]|^-md$|^-hfr?d$", re.IGNORECASE)
LONGEST_VALUE = 1000
SHORTEST_LIKELY_SECRET = 12  # A shorter value of an unknown flag may be a word that reports use too.


def hide_keys(words: Sequence[str], environment: Mapping[str, str]) -> None:
    """Keep a server's keys and other secrets out of all that is written from now on, wherever else they turn up.

    llama-server takes several keys with commas between them, and vLLM takes several words after one flag.
    """
    values = [value for name, value in environment.items() if KEY_NAME.search(name)]
    follows_a_key_flag = False
    for word in words:
        if FLAG.fullmatch(word):
            name, _, value = word.partition("=")
            follows_a_key_flag = KEY_NAME.search(name) is not None
        else:
            value = word
        if follows_a_key_flag:
            values.append(value)
    for value in values:
        for key in value.split(","):
            hide(key)
    for name, value in parse_flags(words).items():
        is_part_of_another = any(value in word and not word.endswith(value) for word in words)  # as a model's folder is
        may_be_secret = is_private(name) or (len(value) >= SHORTEST_LIKELY_SECRET and not is_part_of_another)
        if may_be_secret and not is_public(name, value, OF_ANY_PROGRAM):
            hide(value)


def parse_flags(words: Sequence[str]) -> dict[str, str]:
    """Pair each flag with the word after it, as it was typed. A switch has an empty value."""
    flags: dict[str, str] = {}
    awaiting: str | None = None  # the flag that the next word may be the value of
    for word in words:
        is_flag = FLAG.fullmatch(word) is not None
        if awaiting and (is_private(awaiting) or not is_flag):
            flags[awaiting] = word
            awaiting = None
        elif is_flag:
            name, equals, value = word.partition("=")
            flags[name] = value
            awaiting = None if equals else name
    return flags


def public_words(words: Sequence[str], public: frozenset[str]) -> list[str]:
    """Give a whole command as it may be written down. Besides public values, its programs and files stay."""
    public |= WRAPPER_FLAGS
    shown = list(words[:1])
    for previous, word in pairwise(words):
        name, equals, value = word.partition("=")
        if FLAG.fullmatch(previous) and "=" not in previous and is_private(previous) and previous not in public:
            shown.append(MASK)
        elif FLAG.fullmatch(word) or (ASSIGNMENT.fullmatch(word) and previous not in public):
            shown.append(name + equals + public_value(name, value, public))
        elif word in VERBS or shutil.which(word) or os.path.exists(word):  # noqa: PTH110 (takes names of any length)
            shown.append(redacted(word))
        else:
            shown.append(public_value(previous, word, public))
    return shown


def unwrapped(words: Sequence[str], environment: Mapping[str, str]) -> tuple[Sequence[str], Mapping[str, str]]:
    """Give the words and variables of the known program behind wrappers, as in `taskset -c 0 env A=1 ollama serve`."""
    if not words or Path(words[0]).name not in WRAPPERS:
        return words, environment
    variables = dict(environment)
    for place, word in enumerate(words[1:], 1):
        if assignment := ASSIGNMENT.fullmatch(word):
            variables[assignment["name"]] = assignment["value"]
        elif path := shutil.which(word, path=variables.get("PATH")):
            if of_program(Path(path).name):
                return words[place:], variables
            if Path(path).name not in WRAPPERS:  # The words after it are its own, and may be private.
                break
    return words, environment


def variables_of(path: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Pick the variables that stand for flags. Ollama's bear only on Ollama, and on the runners in its folder."""
    prefixes = (of_program(path.lower()) or llama_server.ADAPTER).variable_prefixes
    return {
        name: public_value(name, value, OF_ANY_PROGRAM)
        for name, value in environment.items()
        if name.startswith(prefixes)
    }


@dataclass(frozen=True)
class CommandLine:
    """How a process was started. Of a program that llmtop does not know, no flag is kept, since any may be private."""

    program: str
    flags: dict[str, str] = field(default_factory=dict)  # with the variables that stand for flags
    folder: Path = Path()  # that relative paths start from
    pid: int | None = None  # of the process, once it runs

    @classmethod
    def parse(cls, words: Sequence[str], environment: Mapping[str, str], folder: Path = Path()) -> Self:
        """Read a command's words and variables. Bytes that are not UTF-8 are replaced, so JSON can hold the rest."""
        program = Path(words[0]).name.encode(errors="replace").decode() if words else "the program"
        hide_keys(words, environment)
        if not of_program(program):
            return cls(program, folder=folder)
        public = public_flags_of(program)
        flags = variables_of(words[0], environment)
        flags |= {name: public_value(name, value, public) for name, value in parse_flags(words[1:]).items()}
        kept = {name: value[:LONGEST_VALUE].encode(errors="replace").decode() for name, value in flags.items()}
        return cls(program, kept, folder)

    @classmethod
    def of_process(cls, pid: int, known_as: str | None = None) -> Self | None:
        """Read a running process's. Another user's process shows its words, but not its variables or its folder."""
        try:
            process = psutil.Process(pid)
            words = process.cmdline()
        except psutil.Error:
            return None
        if known_as and words and not of_program(Path(words[0]).name):  # renamed, or run by Python
            words[0] = known_as
        environment: Mapping[str, str] = {}
        folder = Path()
        with suppress(psutil.Error):
            environment = process.environ()
            folder = Path(process.cwd())
        return replace(cls.parse(words, environment, folder), pid=pid) if words else None

    def value(self, *names: str) -> str | None:
        """Give the value of the first of these flags and variables that is set."""
        return next((self.flags[name] for name in names if name in self.flags), None)

    @property
    def engine(self) -> str:
        """What computes in this process."""
        adapter = of_program(self.program)
        return adapter.engine if adapter else "ggml"

    @property
    def is_llama_bench(self) -> bool:
        """Whether it is llama-bench, which feeds the model tokens of its own and never samples."""
        return "llama-bench" in self.program

    @property
    def drafts(self) -> bool:
        """Whether it was asked for speculative decoding."""
        return any(SPECULATION.search(name) for name in self.flags)

    def file_at(self, name: str | Path) -> Path:
        """Give the path by which llmtop reaches a file that the process names. In a container that is another one."""
        path = self.folder / name
        if self.pid is None or not path.is_absolute():
            return path
        root = Path(f"/proc/{self.pid}/root")
        if not os.access(root, os.X_OK):  # Only Linux has it, and only while the process lives and is the user's own.
            return path
        through_root = root / path.relative_to("/")
        with suppress(OSError):
            if through_root.samefile(path):
                return path
        return through_root

    def model_path(self, role: str) -> Path | None:
        """Give the file of the main model or of the draft, if the command line names one that exists."""
        name = self.value(*(DRAFT_FLAGS if role == "draft" else MODEL_FLAGS))
        with suppress(OSError):
            if name and self.file_at(name).is_file():
                return (self.folder / name).resolve()
        return None

    def is_draft_file(self, path: Path) -> bool:
        """Tell whether a file is the draft's and not also the main model's."""
        return path == self.model_path("draft") and path != self.model_path("main")
