"""A llama-bench binary as a peer."""

import logging
import shlex
import subprocess
import time

import msgspec

from llmtop.engine.bench.axes import DEPTH, LLAMA_BENCH, PROMPT_TOKENS, Value
from llmtop.engine.bench.cells import Cell, Effective, Sample
from llmtop.engine.common.errors import EngineError
from llmtop.engine.common.progress import Progress
from llmtop.engine.model.sources import resolve

logger = logging.getLogger(__name__)

MAX_QUOTED = 200  # characters of the program's own error message


class Row(msgspec.Struct):
    """One test in llama-bench's JSON."""

    n_prompt: int
    n_gen: int
    avg_ts: float  # tokens a second
    build_commit: str = ""
    n_threads: int | None = None
    n_ubatch: int | None = None  # the tokens in one pass, which llmtop calls the batch
    n_gpu_layers: int | None = None
    flash_attn: bool | int | None = None  # newer builds print a number, with -1 for auto
    type_k: str | None = None
    backends: str | None = None

    def settings(self) -> Effective:
        """Returns the settings with which the test ran."""
        return Effective(
            threads=self.n_threads,
            batch=self.n_ubatch,
            flash_attention=bool(self.flash_attn) if self.flash_attn in (0, 1) else None,
            cache_type=self.type_k,
            gpu_layers=self.n_gpu_layers,
            device=f"backends {self.backends}" if self.backends else None,
        )


class LlamaBench:
    """Measures a cell with a llama-bench binary, which is started once for prefill and once for decode."""

    def __init__(self, cell: Cell, progress: Progress, timeout: float) -> None:
        self.cell = cell
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.model_path = resolve(cell.request.model, progress).absolute()
        cell.includes = "the forward pass on random tokens at the same positions, with no sampling"

    def command(self, *, prompt: int, tokens: int, depth: int) -> list[str]:
        """Returns the command line for one repetition of one test."""
        options: dict[str, Value] = {"-m": str(self.model_path), "-r": 1, "-o": "json", "-n": tokens}
        options |= PROMPT_TOKENS.options(LLAMA_BENCH, prompt)
        options |= DEPTH.options(LLAMA_BENCH, depth)
        options |= self.cell.peer_options()
        for flag, text in self.cell.flags.items():
            if flag in options:
                raise EngineError(f"llmtop sets llama-bench's {flag} itself. Leave that flag out.")
            options[flag] = text
        words = [self.cell.program]
        for flag, value in options.items():
            words += [flag, str(value)]
        return words

    def execute(self, command: list[str]) -> list[Row]:
        """Returns the rows that the command prints, or none if it prints something else."""
        program = self.cell.program
        logger.info("Running %s", shlex.join(command))
        seconds_left = self.deadline - time.monotonic()
        try:
            result = subprocess.run(command, capture_output=True, timeout=seconds_left, stdin=subprocess.DEVNULL)
            logger.info("%s exited with %d", program, result.returncode)
            if result.returncode:
                last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise EngineError(f"{program} exited with {result.returncode}: {last_line[:MAX_QUOTED]}")
            return msgspec.json.decode(result.stdout, type=list[Row])
        except subprocess.TimeoutExpired:
            raise EngineError(f"{program} took more than {self.timeout:g} s. Raise --timeout.") from None
        except OSError as error:
            raise EngineError(f"Cannot run {program}: {error.strerror}. Check the path.") from None
        except ValueError:
            return []

    def measure(self, *, prompt: int = 0, tokens: int = 0, depth: int) -> float:
        """Returns the tokens a second of either a prompt or of decode."""
        rows = []
        for row in self.execute(self.command(prompt=prompt, tokens=tokens, depth=depth)):
            is_same_phase = bool(row.n_prompt) == bool(prompt) and bool(row.n_gen) == bool(tokens)
            if is_same_phase and row.avg_ts > 0:
                rows.append(row)
        if not rows:
            raise EngineError(f"{self.cell.program} did not print llama-bench's JSON. Check the path.")
        # llama-bench runs one more test for a list, or for a second spelling of a flag that it already has.
        if len(rows) > 1 and self.cell.flags:
            raise EngineError(
                f"{', '.join(self.cell.flags)} made llama-bench run {len(rows)} tests in place of one. "
                "Give single values, to flags that llmtop does not set itself."
            )
        self.cell.version = f"llama-bench {rows[0].build_commit}"
        self.cell.effective = rows[0].settings()
        return rows[0].avg_ts

    def run(self) -> Sample:
        """Measures prefill, and then decode from the end of the prompt."""
        self.deadline = time.monotonic() + self.timeout
        load = self.cell.request.load
        prompt = load.prompt_tokens or 1
        prefill = self.measure(prompt=prompt, depth=load.depth)
        # Left alone, llama-bench would decode from the depth, where attention is cheaper than after the prompt.
        decode = self.measure(tokens=load.tokens or 1, depth=load.depth + prompt)
        return Sample(decode_tok_s=decode, prefill_tok_s=prefill, forward_tok_s=decode)

    def close(self) -> None:
        """Does nothing, because each run is a process of its own."""
