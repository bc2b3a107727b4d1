"""Runs a llama-server only to print something, and reads its flags from its --help."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from llmtop.engine.common.errors import InputError

HELP_SECONDS = 60.0
# With no device to see, a GPU build prints its help without taking memory from a running server.
NO_DEVICES = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "GGML_DISABLE_VULKAN": "1"}
# A line of the help begins with a flag's spellings. One space then leads to its value, and several to its meaning.
HELP_LINE = re.compile(r"(?P<names>--?\w[\w.-]*(?:,\s+--?\w[\w.-]*)*)(?P<value> \S)?")
# These belong to the real server. Even `llama-server --help` empties the log file that a variable names.
OWN_VARIABLES = (
    "LLAMA_API_KEY", "LLAMA_LOG_FILE", "LLAMA_ARG_API_", "LLAMA_ARG_SSL_", "LLAMA_ARG_LOG_FILE",
    "LLAMA_ARG_SLOT_SAVE_PATH", "LLAMA_ARG_TOOLS", "LLAMA_ARG_AGENT", "LLAMA_ARG_MCP_", "LLAMA_ARG_UI_MCP_",
    "LLAMA_ARG_WEBUI_MCP_",
)  # fmt: skip


class Flag(NamedTuple):
    """All spellings of one flag."""

    names: tuple[str, ...]
    takes_value: bool


def without_own_variables(command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Give a command and its environment without the real server's variables, which `env` may set among the words."""
    words = [word for word in command if not word.startswith(OWN_VARIABLES)]
    return words, {name: value for name, value in os.environ.items() if not name.startswith(OWN_VARIABLES)}


def output_of(command: Sequence[str], seconds: float = HELP_SECONDS) -> str:
    """Run a program that only prints."""
    words, environment = without_own_variables(command)
    if command[-1] == "--help":
        environment |= NO_DEVICES
    try:
        result = subprocess.run(
            words, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds, check=False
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
