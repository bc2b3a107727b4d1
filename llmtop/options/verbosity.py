"""The --verbose option, which every command has."""

import click

VERBOSE_FLAGS = ("-v", "--verbose")


def start_log(context: click.Context, _parameter: click.Parameter, is_verbose: bool) -> None:
    """Start the log. Without --verbose its lines are only remembered, in case of a failure."""
    if context.resilient_parsing:  # the shell is asking for completions
        return
    import logging

    from llmtop.engine.common import logs

    logs.send_lines_to(logs.LOG)
    if is_verbose:
        logs.LOG.is_verbose = True
    if not isinstance(context.command, click.Group):
        logging.getLogger("llmtop").info("Running `%s` with %s", context.command_path, logs.versions())


def add_verbose_option(command: click.Command) -> None:
    """Give the option to a command and to all that lie below it."""
    text = "Say what is being done, on standard error."
    command.params.append(click.Option(VERBOSE_FLAGS, is_flag=True, expose_value=False, callback=start_log, help=text))
    if isinstance(command, click.Group):
        for below in command.commands.values():
            add_verbose_option(below)
