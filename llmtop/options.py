"""Every shared option, spelled once. llama.cpp's spellings work where they mean the same."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click

from engine.analysis.focus import parse_focus
from engine.errors import InputError
from engine.settings import CACHE_TYPES, ENGINES, MAX_BATCH, MAX_CONTEXT, MAX_RUNS, MAX_THREADS, MAX_TOP
from llmtop import values
from llmtop.values import Number, Whole

F = TypeVar("F", bound=Callable[..., Any])


class Option(NamedTuple):
    flags: str
    kind: Any  # None for a flag
    metavar: str
    help: str


def choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


TOKENS = Whole(0, MAX_CONTEXT)
OPTIONS = {
    "engine": Option("--engine", choice(*ENGINES), "NAME", "numpy (default, or LLMTOP_ENGINE) or llama.cpp."),
    "threads": Option("-t --threads", Whole(1, MAX_THREADS), "N", "Default: the physical cores."),
    "context": Option("-c --context --ctx-size", Whole(1, MAX_CONTEXT), "N", "Default: 4096, raised to fit."),
    "flash_attention": Option("-fa --flash-attn", values.switch, "on|off", "Tiled or naive attention."),
    "cache_type": Option(
        "--cache-type", choice(*CACHE_TYPES), "TYPE", "Of the KV cache: f16 (default), f32; q8_0, ... in llama.cpp."
    ),
    "batch": Option("-b --batch --batch-size", Whole(1, MAX_BATCH), "N", "Prompt tokens in one step."),
    "gpu_layers": Option(
        "-ngl --gpu-layers --n-gpu-layers", Whole(-1, 9999), "N", "llama.cpp's layers on a GPU; -1 for all."
    ),
    "kernels": Option("--kernels", choice("vector", "reference"), "KIND", "vector (default), or the numpy reference."),
    "library": Option("--library", click.Path(file_okay=False, exists=True), "DIR", "Your own build of libllama."),
    "trace_every": Option(
        "--trace-every", Whole(0, MAX_CONTEXT), "N", "Time the stages of one token in N; 0 for none."
    ),
    "delay": Option("--delay", values.delay, "STAGE=MS", "Slow one stage on purpose, to test a gate."),
    "prompt": Option("-p --prompt", str, "TEXT", "The prompt."),
    "prompt_file": Option("-f --prompt-file --file", values.prompt_file, "FILE", "The prompt, from a UTF-8 file."),
    "ids": Option("--ids", values.token_ids, "1,2,3", "The prompt, as token ids."),
    "prompt_tokens": Option("--prompt-tokens --n-prompt", Whole(1, MAX_CONTEXT), "N", "A fixed prompt of N tokens."),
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
    "record": Option("--record", str, "FILE", "Write every step to a JSON recording."),
    "measure_peaks": Option("--measure-peaks", None, "", "Measure this machine's roofs again."),
    "focus": Option("--focus", parse_focus, "WHAT", "all, attn, mlp, matmul or embedding."),
}
ENGINE = ("engine", "threads", "context", "flash_attention", "cache_type", "batch", "gpu_layers", "kernels", "library")
PROMPT = ("prompt", "prompt_file", "ids", "prompt_tokens")
MEASUREMENT = (
    *ENGINE, "trace_every", "delay", *PROMPT, "audio", "language", "raw", "tokens", "depth", "warmup", "runs",
    "temperature", "top_k", "top_p", "seed", "top", "record", "measure_peaks",
)  # fmt: skip


def options(*names: str, lists: Collection[str] = ()) -> Callable[[F], F]:
    """An option that is not given arrives as None."""

    def decorate(command: F) -> F:
        for name in reversed(names):
            flags, kind, metavar, text = OPTIONS[name]
            if name in lists:
                kind = values.ListOf(kind, unique=name != "library")
                metavar = f"{metavar},..."
            details: dict[str, Any] = {"type": kind, "metavar": metavar} if kind else {"is_flag": True}
            details["shell_complete"] = values.file_names if metavar == "FILE" else None
            command = click.option(*flags.split(), name, help=text, default=None, **details)(command)
        return command

    return decorate


def model_argument(command: F) -> F:
    text = "Another way to give MODEL."
    command = click.option("-m", "--model", "named_model", type=values.PATH, metavar="MODEL", help=text)(command)
    return click.argument("model", required=False, type=values.PATH)(command)


def take_model(given: dict[str, Any]) -> str:
    models = [model for model in (given.pop("model"), given.pop("named_model")) if model]
    if len(models) != 1:
        raise click.UsageError("Give one model: a GGUF file, or `demo`.", click.get_current_context())
    return str(models[0])


def settled(given: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, with a prompt file as the prompt."""
    given = {name: value for name, value in given.items() if value is not None}
    context = click.get_current_context()
    prompt = given.get("prompt", "")
    takes_length = any(parameter.name == "prompt_tokens" for parameter in context.command.params)
    spelled_out = any(word.partition("=")[0] == "--prompt" for word in context.meta["arguments"])
    if takes_length and not spelled_out and re.fullmatch(r"[0-9]+(,[0-9]+)*", prompt):
        raise InputError(
            f"-p takes text. Use --prompt-tokens {prompt} for a length, or --prompt {prompt} for that text."
        )
    if "prompt_file" in given:
        if "prompt" in given:
            raise InputError("--prompt and --prompt-file each set the prompt. Give only one.")
        given["prompt"] = given.pop("prompt_file")
    return given


def output_options(*formats: str) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        text = "Write to a file; its extension sets the format."
        command = click.option("-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help=text)(command)
        return click.option("--format", "form", type=choice(*formats), help="Default: text.")(command)

    return decorate
