"""The command line: which command runs, and how every failure ends in one line."""

import glob
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import dropwhile
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from llmtop.commands import COMMANDS
from llmtop.engine import __version__
from llmtop.engine.common.errors import EngineError, InputError, LlmtopError
from llmtop.engine.servers.interrupts import treat_hangup_as_termination
from llmtop.options.help import write_commands
from llmtop.options.values import SERVER_URL, file_names
from llmtop.options.verbosity import VERBOSE_FLAGS, add_verbose_option
from llmtop.output.terminal import warn

# A shell reports 128 plus the number of the signal, which is SIGINT or SIGPIPE.
INTERRUPTED = 130
CLOSED_PIPE = 141
FILE_ENDINGS = (".gguf", ".json")
TYPO_SIMILARITY = 0.75  # A word that is this similar to a command is taken for a typo.
PROMPT_FLAGS = ("-p", "--prompt")


@contextmanager
def own_code_for_a_closed_pipe() -> Iterator[None]:
    """Exit as SIGPIPE would if the reader has gone. click would exit with 1, which means a failed gate."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        raise click.exceptions.Exit(CLOSED_PIPE) from None


class Commands(click.Group):
    """A server's URL goes to `attach`, and whatever else names no command to `live`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first = next(dropwhile(lambda word: word in VERBOSE_FLAGS, args), "")
        is_known = first in (*self.commands, "-h", "--help", "--version")
        completes_first_word = ctx.resilient_parsing and not args  # The shell asks which commands there are.
        if not is_known and not completes_first_word:
            close = get_close_matches(first, self.commands, n=1, cutoff=TYPO_SIMILARITY)
            if close and not Path(first).exists() and not ctx.resilient_parsing:
                raise click.UsageError(f"There is no command or file '{first}'. Did you mean '{close[0]}'?")
            args = ["attach" if SERVER_URL.match(first) else "live", *args]
        with own_code_for_a_closed_pipe():  # --help and --version print here
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with own_code_for_a_closed_pipe():
            return super().invoke(ctx)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        return super().shell_complete(ctx, incomplete) or file_names(incomplete=incomplete)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_commands(self, formatter)
        click.Command.format_options(self, ctx, formatter)


@click.group(
    cls=Commands,
    commands=COMMANDS,
    subcommand_metavar="[MODEL | COMMAND] ...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, message="llmtop %(version)s")
def llmtop() -> None:
    """Says why you waited for a language model, and where its time and memory go.

    MODEL is a GGUF file or shard, a Hugging Face folder, owner/repo[:quant], ollama:name[:tag], or demo.

    \b
    Examples:
      llmtop              pick from the servers and models on this machine
      llmtop demo         fetch a small model and watch it decode
      llmtop attach       watch the server that is running
      llmtop run --record slow.json -- llama-server -m model.gguf
      llmtop tune --like slow.json -- llama-server -m model.gguf
    """


add_verbose_option(llmtop)


def report_unexpected(error: Exception) -> int:
    """Keep the traceback in the log file, name that file in one line, and return the exit code."""
    from llmtop.engine.common.logs import describe_failure, keep_details, summary_of, traceback_of

    if isinstance(error, OSError) and error.strerror:
        where = keep_details(traceback_of(error))
        remedy = "Check the path, its permissions and the free space"
        warn(f"{error.filename or 'Writing'}: {error.strerror}. {remedy}. {where}")
        return InputError.exit_code
    warn(describe_failure("The command", summary_of(error), traceback_of(error)))
    return EngineError.exit_code


def expand_file_patterns(words: list[str]) -> list[str]:
    """Expand patterns such as *.gguf, which the shells of Windows leave to the program.

    click would expand `*`, `~` and `%NAME%` in every word, prompts included. Here a prompt stays as it was typed, and
    so does another program's command line after `--`.
    """
    expanded: list[str] = []
    previous = ""
    for index, word in enumerate(words):
        if word == "--":
            return expanded + words[index:]
        matches = []
        if word.lower().endswith(FILE_ENDINGS) and previous not in PROMPT_FLAGS:
            matches = sorted(glob.glob(os.path.expanduser(word), recursive=True))  # noqa: PTH111, PTH207 (keeps the spelling)
        expanded += matches or [word]
        previous = word
    return expanded


def run() -> int:
    """Run the command line, and return the exit code."""
    words = sys.argv[1:]
    if sys.platform == "win32":
        words = expand_file_patterns(words)
    try:
        # click expands no patterns in words that it is given.
        return llmtop.main(words, prog_name="llmtop", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        return error.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "llmtop"
        warn(f"{' '.join(error.format_message().split())} See `{command} --help`.")
        return error.exit_code
    except LlmtopError as error:
        warn(str(error))
        return error.exit_code
    except (KeyboardInterrupt, click.Abort):
        return INTERRUPTED
    except Exception as error:
        return report_unexpected(error)


def main() -> None:
    """Prepare the process, run the command line, and exit."""
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # idle BLAS threads would spin on the cores being measured
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    treat_hangup_as_termination()
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller; a file that we open must not take its number
            setattr(sys, name, Path(os.devnull).open("r+"))  # noqa: SIM115 (open until the exit)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.exit(run())
