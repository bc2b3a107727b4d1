"""Knows a llama-server's flags from its own --help, and changes them in a command."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from llmtop.engine.common.errors import InputError
from llmtop.engine.servers.commands import unwrapped

HELP_SECONDS = 60.0
# A line of the help begins with a flag's spellings. One space then leads to its value, and several to its meaning.
HELP_LINE = re.compile(r"(?P<names>--?\w[\w.-]*(?:,\s+--?\w[\w.-]*)*)(?P<value> \S)?")
# These belong to the real server. Even `llama-server --help` empties the log file that a variable names.
OWN_VARIABLES = (
    "LLAMA_API_KEY", "LLAMA_LOG_FILE", "LLAMA_ARG_API_", "LLAMA_ARG_SSL_", "LLAMA_ARG_LOG_FILE",
    "LLAMA_ARG_SLOT_SAVE_PATH", "LLAMA_ARG_TOOLS", "LLAMA_ARG_AGENT", "LLAMA_ARG_MCP_", "LLAMA_ARG_UI_MCP_",
    "LLAMA_ARG_WEBUI_MCP_",
)  # fmt: skip
Command = tuple[str, ...]


class Flag(NamedTuple):
    """All spellings of one flag."""

    names: tuple[str, ...]
    takes_value: bool


def without_own_variables(command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Give a command and its environment without the real server's variables, which `env` may set among the words."""
    words = [word for word in command if not word.startswith(OWN_VARIABLES)]
    return words, {name: value for name, value in os.environ.items() if not name.startswith(OWN_VARIABLES)}


def output_of(command: Sequence[str]) -> str:
    """Run a program that only prints."""
    words, environment = without_own_variables(command)
    try:
        result = subprocess.run(
            words, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=HELP_SECONDS, check=False
        )
    except OSError as error:
        raise InputError(f"Cannot run {command[0]}: {error.strerror}. Give the path of a llama-server.") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"{command[0]} does not answer {command[-1]}. Give the path of a llama-server.") from None
    return (result.stdout + result.stderr).decode(errors="replace")


def parse_help(text: str) -> dict[str, Flag]:
    """Give each flag under each of its spellings. One that is listed only as removed is left out."""
    flags: dict[str, Flag] = {}
    for line in text.splitlines():
        if (match := HELP_LINE.match(line)) and "has been removed" not in line:
            flag = Flag(tuple(re.split(r",\s+", match["names"])), takes_value=match["value"] is not None)
            flags |= dict.fromkeys(flag.names, flag)
    return flags


def spelled(word: str) -> str:
    """Give a word as llama-server reads it, for which --ctx_size is --ctx-size."""
    return word.replace("_", "-") if word.startswith("--") else word


def program_words(command: Command) -> Command:
    """Give the words before the server's first flag. A wrapper such as taskset is among them, with its own flags."""
    launched, _ = unwrapped(command, os.environ)
    wrapper = command[: len(command) - len(launched)]
    return (*wrapper, *takewhile(lambda word: not word.startswith("-"), launched))


class Usage:
    """The flags of one binary."""

    def __init__(self, program: Sequence[str]) -> None:
        """`program` is the words before the server's first flag."""
        self.program = tuple(program)
        self.flags = parse_help(output_of([*program, "--help"]))
        if "--port" not in self.flags or "--threads" not in self.flags:
            remedy = "Give its command as you start it: llmtop tune -- llama-server -m model.gguf"
            raise InputError(f"{program[0]} is no llama-server, by its --help. {remedy}")

    def has_gpu(self) -> bool:
        """Tell whether the binary finds a device other than the processor."""
        if "--list-devices" not in self.flags:
            return False
        devices = re.findall(r"^\s+(\w+): ", output_of([*self.program, "--list-devices"]), re.MULTILINE)
        return any(name not in ("CPU", "BLAS") for name in devices)

    def first_known(self, *names: str) -> str | None:
        """Give the first of some spellings that this binary has."""
        return next((name for name in names if name in self.flags), None)

    def value_in(self, command: Command, name: str) -> str | None:
        """Give the value that a command gives a flag last, in any spelling. A switch gives "on"."""
        flag = self.flags.get(name)
        if flag is None:
            return None
        own_places = range(len(self.program), len(command))  # taskset's -c is not the server's.
        places = [place for place in own_places if spelled(command[place]) in flag.names]
        if not places:
            return None
        if not flag.takes_value:
            return "on"
        value_place = places[-1] + 1
        return command[value_place] if value_place < len(command) else ""

    def without(self, command: Command, *names: str) -> Command:
        """Leave some flags out, with their values."""
        unwanted = {spelling for name in names if name in self.flags for spelling in self.flags[name].names}
        kept = list(command[: len(self.program)])
        rest = list(command[len(self.program) :])
        while rest:
            flag = self.flags.get(spelled(rest[0]))
            length = 2 if flag and flag.takes_value else 1
            if spelled(rest[0]) not in unwanted:
                kept += rest[:length]
            del rest[:length]
        return tuple(kept)

    def changed(self, command: Command, changes: Mapping[str, str]) -> Command:
        """Set some flags at a command's end. A switch is set by "on", and left out by "off"."""
        words = list(self.without(command, *changes))
        for name, value in changes.items():
            if self.flags[name].takes_value:
                words += [name, value]
            elif value == "on":
                words.append(name)
        return tuple(words)
