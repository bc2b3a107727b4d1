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
        settings, load = cell.request.settings, cell.request.load
        flags = {
            **{"-m": resolve(cell.request.model, progress).absolute(), "-t": settings.threads, "-r": 1, "-o": "json"},
            **{"-p": load.prompt_tokens or 0, "-n": load.tokens, "-d": load.depth or None},
            **{"-ctk": settings.cache_type, "-ctv": settings.cache_type, "-ngl": settings.gpu_layers},
            **{"-b": settings.batch or None, "-ub": settings.batch or None},
            "-fa": None if settings.flash_attention is None else int(settings.flash_attention),
        }
        self.command = [cell.program, *(str(word) for pair in flags.items() if pair[1] is not None for word in pair)]
        cell.includes = (
            "the forward pass on random tokens, no sampling; its decode starts at the depth, not after the prompt"
        )

    def run(self) -> Sample:
        try:
            result = subprocess.run(
                self.command, capture_output=True, timeout=self.timeout, stdin=subprocess.DEVNULL, check=False
            )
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
        if not rows or not all(row.avg_ts > 0 for row in rows):
            raise EngineError(f"{self.cell.program} did not print llama-bench's JSON. Check the path.")
        self.cell.version = f"llama-bench {rows[0].build_commit}"
        decode = next((row.avg_ts for row in rows if row.n_gen and not row.n_prompt), None)
        return Sample(decode, next((row.avg_ts for row in rows if row.n_prompt and not row.n_gen), None), None, decode)

    def close(self) -> None:
        """Each run is a process of its own."""
