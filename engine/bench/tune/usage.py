"""Knows a llama-server's flags from its own --help, and changes them in a command."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

from llmtop.engine.common.errors import InputError
from llmtop.engine.servers.commands import unwrapped
from llmtop.engine.servers.help_text import output_of, parse_help

Command = tuple[str, ...]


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
