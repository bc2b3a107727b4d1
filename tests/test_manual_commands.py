"""Every command that the manual shows has only real flags, and the quick ones print the tables that it shows."""

import re
import shlex
import shutil
from itertools import pairwise
from typing import NamedTuple

import click
import pytest

from llmtop.cli import llmtop
from llmtop.options.help import COMMANDS_BY_JOB
from tests.helpers import DATA, run
from tests.test_manual import PAGES, PARSER

QUICK = ("profile", "diff", "info", "tokenize", "logits", "verify", "micro", "bench")
NEEDS_MORE = r"[/:]|llama\.cpp|--library|--delay|--assert|--fail-on"  # a network, a program, or a machine's speed
MODELS = ("demo", "model.gguf", "larger.gguf", "q8.gguf", "q4.gguf")
RECORDINGS = ("slow.json", "fixed.json", "before.json", "after.json")


class Shown(NamedTuple):
    words: list[str]
    output: list[str]


def commands_of(page):
    commands = []
    for block in PARSER.parse(page.read_text(encoding="utf-8")):
        for line in block.content.splitlines() if block.info in ("sh", "console") else ():
            if command := re.match(r"(?:\$ |.*&& )?llmtop (.*)", line):
                commands.append(Shown(shlex.split(command[1], comments=True), []))
            elif block.info == "console" and commands and not line.startswith("$"):
                commands[-1].output.append(line)
    return commands


def table_heads(lines):
    return {" ".join(head.split()) for head, rule in pairwise(lines) if rule.startswith("──")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_flag_exists(page):
    for words, _ in commands_of(page):
        command = llmtop if words[0] in llmtop.commands or words[0].startswith("--") else llmtop.commands["live"]
        while isinstance(command, click.Group) and words[0] in command.commands:
            command, words = command.commands[words[0]], words[1:]
        command.make_parser(click.Context(command, **command.context_settings)).parse_args(words)


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_the_quick_commands_run_and_print_the_tables_that_are_shown(page, tiny, tmp_path):
    for name in MODELS:
        shutil.copy(tiny, tmp_path / name)
    for name in RECORDINGS:
        shutil.copy(DATA / "recording-v2.json", tmp_path / name)
    shutil.copy(DATA / "recording-v1.json", tmp_path / "run.json")
    for words, output in commands_of(page):
        if words[0] in QUICK and not re.search(NEEDS_MORE, " ".join(words)):
            if "mine.json" in words:
                run("profile", tiny, "--prompt-tokens", 64, "-n", 16, "--record", tmp_path / "mine.json")
            printed = run(*words, cwd=tmp_path, env={"COLUMNS": "120"}).stdout
            assert table_heads(output) <= table_heads(printed.splitlines()), words


def test_the_help_lists_each_command_once_and_common_options_first():
    assert sorted(name for names in COMMANDS_BY_JOB.values() for name in names) == sorted(llmtop.commands)
    for name, command in llmtop.commands.items():
        text = command.get_help(click.Context(command, info_name=name))
        assert all(option.opts[-1] in text for option in command.params if isinstance(option, click.Option))
    common, _, others = run("tune", "--help").stdout.partition("Common options")[2].partition("More options")
    assert "--like" in common and "--share-cores" in others
