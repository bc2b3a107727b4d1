"""Every shared option, spelled once. llama.cpp's spellings work where they mean the same."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import click

from llmtop.engine.analysis.focus import parse_focus
from llmtop.engine.common.settings import CACHE_TYPES, ENGINES, MAX_BATCH, MAX_CONTEXT, MAX_RUNS, MAX_THREADS, MAX_TOP
from llmtop.engine.servers.keys import KEY_VARIABLE
from llmtop.options import values
from llmtop.options.prompt import PromptOption
from llmtop.options.values import Number, TokenCount, Whole

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Option(NamedTuple):
    """How an option is spelled, what it takes, and what --help says about it."""

    flags: str  # with spaces between them; empty for a positional argument that may be left out
    kind: Any  # a click type, or a function of the text; None for a flag that takes no value
    metavar: str
    help: str
    click_class: type[click.Option] = click.Option


def choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


TOKENS = TokenCount(0, MAX_CONTEXT)
OPTIONS = {
    "engine": Option("--engine", choice(*ENGINES), "NAME", "numpy (default, or LLMTOP_ENGINE) or llama.cpp."),
    "threads": Option("-t --threads", Whole(1, MAX_THREADS), "N", "Default: the physical performance cores."),
    "context": Option(
        "-c --context --ctx-size", TokenCount(1, MAX_CONTEXT), "N", "Such as 8k. Default: 4k, raised to fit."
    ),
    "flash_attention": Option("-fa --flash-attn", values.switch, "on|off", "Tiled or naive attention."),
    "cache_type": Option(
        "--cache-type", choice(*CACHE_TYPES), "TYPE", "Of the KV cache: f16 (default), f32; q8_0, ... in llama.cpp."
    ),
    "batch": Option(
        "-b --batch --batch-size",
        TokenCount(1, MAX_BATCH),
        "N",
        "Prompt tokens in one step. numpy: 128, or 512 with experts.",
    ),
    "gpu_layers": Option(
        "-ngl --gpu-layers --n-gpu-layers",
        values.GpuLayers(-1, 9999),
        "N",
        "llama.cpp's layers on a GPU: a number, all, or auto for as many as fit.",
    ),
    "kernels": Option("--kernels", choice("vector", "reference"), "KIND", "vector (default), or the numpy reference."),
    "library": Option("--library", click.Path(file_okay=False, exists=True), "DIR", "Your own build of libllama."),
    "rpc": Option("--rpc", str, "HOST:PORT,...", "llama.cpp's RPC servers, to use as GPUs."),
    "skip_memory_check": Option("--skip-memory-check", None, "", "Run a model that seems too large for the memory."),
    "trace_every": Option(
        "--trace-every", Whole(0, MAX_CONTEXT), "N", "Time the stages of one token in N; 0 for none."
    ),
    "delay": Option("--delay", values.delay, "STAGE=MS", "Slow one stage on purpose, to test a gate."),
    "prompt": Option("-p --prompt", str, "TEXT", "The prompt.", PromptOption),
    "prompt_file": Option(
        "-f --prompt-file --file", values.prompt_file, "FILE", "The prompt, from a UTF-8 file. CRLF is read as LF."
    ),
    "ids": Option("--ids", values.token_ids, "1,2,3", "The prompt, as token ids."),
    "prompt_tokens": Option(
        "--prompt-tokens --n-prompt", TokenCount(1, MAX_CONTEXT), "N", "A fixed prompt of N tokens."
    ),
    "audio": Option("--audio", str, "FILE", "Speech for a Whisper model: WAV, FLAC, MP3 or Ogg."),
    "language": Option("--language", str, "CODE", "Of the speech, such as en. Default: detected."),
    "raw": Option("--raw", None, "", "Use no chat template (logits, tokenize and verify never do)."),
    "tokens": Option(
        "-n --tokens --n-predict --n-gen", TOKENS, "N", "Decode exactly N tokens a run; for speech, at most N a window."
    ),
    "depth": Option("-d --depth --n-depth", TOKENS, "N", "Tokens in the context before the prompt."),
    "warmup": Option("--warmup", Whole(0, MAX_RUNS), "N", "Short runs that are not measured. Default: 1."),
    "runs": Option("-r --runs --repetitions", Whole(1, MAX_RUNS), "N", "How often to run the prompt."),
    "temperature": Option("--temperature --temp", Number(0), "T", "Default: 0, which is greedy."),
    "top_k": Option("--top-k", Whole(0, MAX_CONTEXT), "N", "Sample among the N likeliest."),
    "top_p": Option("--top-p", Number(0, 1), "P", "Sample among the likeliest that add up to P."),
    "seed": Option("-s --seed", Whole(0, 1 << 32), "N", "Default: 0."),
    "top": Option("--top", Whole(1, MAX_TOP), "N", "Candidates kept for each token. Default: 8."),
    "record": Option("--record", values.recording_path, "FILE", "Write every step to a JSON recording."),
    "redact": Option("--redact", None, "", "Leave prompts, generated text and folders out of recordings and reports."),
    "store": Option("--store", click.Path(path_type=Path), "FILE", "The history. Default: in your data folder."),
    "measure_peaks": Option("--measure-peaks", None, "", "Measure this machine's roofs again."),
    "served_model": Option("--served-model", str, "NAME", "Of a server with several models: the name or id of one."),
    "focus": Option("--focus", parse_focus, "WHAT", "all, attn, mlp, matmul or embedding."),
}
ENGINE = (
    "engine", "threads", "context", "flash_attention", "cache_type", "batch", "gpu_layers", "kernels", "library",
    "rpc", "skip_memory_check",
)  # fmt: skip
PROMPT_TEXT = ("prompt", "prompt_file")
PROMPT = (*PROMPT_TEXT, "ids", "prompt_tokens")
MEASUREMENT = (
    *ENGINE, "trace_every", "delay", *PROMPT, "audio", "language", "raw", "tokens", "depth", "warmup", "runs",
    "temperature", "top_k", "top_p", "seed", "top", "record", "redact", "measure_peaks",
)  # fmt: skip


def select(*names: str) -> dict[str, Option]:
    """Return these rows of `OPTIONS`."""
    return {name: OPTIONS[name] for name in names}


def declaration(name: str, option: Option) -> Decorator:
    """Return click's decorator for one option."""
    if not option.flags:
        return click.argument(name, required=False, type=option.kind)
    spellings = option.flags.split()
    if option.kind is None:
        return click.option(*spellings, name, is_flag=True, default=None, help=option.help)
    complete = values.file_names if option.metavar == "FILE" else None
    return click.option(
        *spellings,
        name,
        cls=option.click_class,
        type=option.kind,
        metavar=option.metavar,
        shell_complete=complete,
        help=option.help,
    )


def declare(table: Mapping[str, Option]) -> Decorator:
    """Add the table's options to a command, each as an argument of its own. One that is not given arrives as None."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for name in reversed(list(table)):  # decorators apply from the bottom up
            command = declaration(name, table[name])(command)
        return command

    return decorate


focus_option = declare(select("focus"))  # gives `focus: str | None`
served_model_option = declare(select("served_model"))  # gives `served_model: str | None`
store_option = declare(select("store"))  # gives `store: Path | None`
api_key_option = click.option("--api-key", metavar="KEY", help=f"The server's key. {KEY_VARIABLE} hides it from ps.")
