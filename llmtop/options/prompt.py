"""The option -p or --prompt, whose two spellings differ in one case."""

import re
from collections.abc import Mapping
from typing import Any

import click

from llmtop.engine.common.errors import InputError

SHORT = "-p"
LONG = "--prompt"


class PromptOption(click.Option):
    """Refuses `-p 512`, which in llama-bench is a prompt of 512 tokens. `--prompt 512` is taken as text.

    click does not say which spelling was used, so the parser stores each one under a key of its own.
    """

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        for spelling in (SHORT, LONG):
            parser.add_option(obj=self, opts=[spelling], dest=spelling)

    def handle_parse_result(
        self, ctx: click.Context, opts: Mapping[str, Any], args: list[str]
    ) -> tuple[Any, list[str]]:
        spellings = [key for key in opts if key in (SHORT, LONG)]
        if spellings == [SHORT] and not ctx.resilient_parsing:
            refuse_length(opts[SHORT], ctx.command)
        if spellings:
            opts = {**opts, "prompt": opts[spellings[-1]]}
        return super().handle_parse_result(ctx, opts, args)


def refuse_length(text: str, command: click.Command) -> None:
    """Refuse text that looks like a length, if the command has an option for one."""
    takes_length = any(parameter.name == "prompt_tokens" for parameter in command.params)
    if takes_length and re.fullmatch(r"[0-9]+(,[0-9]+)*", text):
        raise InputError(f"-p takes text. Use --prompt-tokens {text} for a length, or --prompt {text} for that text.")
