"""A llama-bench binary as a peer."""

import subprocess

import msgspec

from engine.bench.cells import Cell, Sample
from engine.errors import EngineError
from engine.model.sources import resolve
from engine.progress import Progress


class Row(msgspec.Struct):
    n_prompt: int
    n_gen: int
    avg_ts: float
    build_commit: str = ""


class LlamaBench:
    def __init__(self, cell: Cell, progress: Progress, timeout: float) -> None:
        self.cell, self.timeout = cell, timeout
        settings = cell.request.settings
        flags = {
            **{"-m": resolve(cell.request.model, progress).absolute(), "-t": settings.threads, "-r": 1, "-o": "json"},
            **{"-ctk": settings.cache_type, "-ctv": settings.cache_type, "-ngl": settings.gpu_layers},
            **{"-b": settings.batch or None, "-ub": settings.batch or None},
            "-fa": None if settings.flash_attention is None else int(settings.flash_attention),
        }
        self.command = [cell.program, *(str(word) for pair in flags.items() if pair[1] is not None for word in pair)]
        cell.includes = "the forward pass on random tokens at the same positions, with no sampling"

    def measure(self, prompt: int, tokens: int, depth: int) -> float:
        """One of `prompt` and `tokens` is 0."""
        command = [*self.command, "-p", str(prompt), "-n", str(tokens), "-d", str(depth)]
        try:
            result = subprocess.run(command, capture_output=True, timeout=self.timeout, stdin=subprocess.DEVNULL)
            if result.returncode:
                said = result.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
                raise EngineError(f"{self.cell.program} exited with {result.returncode}: {said}")
            rows = msgspec.json.decode(result.stdout, type=list[Row])
        except subprocess.TimeoutExpired:
            raise EngineError(f"{self.cell.program} took more than {self.timeout:g} s. Raise --timeout.") from None
        except OSError as error:
            raise EngineError(f"Cannot run {self.cell.program}: {error.strerror}. Check the path.") from None
        except ValueError:
            rows = []
        for row in rows:
            if (bool(row.n_prompt), bool(row.n_gen)) == (bool(prompt), bool(tokens)) and row.avg_ts > 0:
                self.cell.version = f"llama-bench {row.build_commit}"
                return row.avg_ts
        raise EngineError(f"{self.cell.program} did not print llama-bench's JSON. Check the path.")

    def run(self) -> Sample:
        """Left alone, llama-bench would decode from the depth, where attention is cheaper than after the prompt."""
        load = self.cell.request.load
        prompt = load.prompt_tokens or 1
        prefill = self.measure(prompt, 0, load.depth)
        decode = self.measure(0, load.tokens or 1, load.depth + prompt)
        return Sample(decode, prefill, forward_tok_s=decode)

    def close(self) -> None:
        """Each run is a process of its own."""
