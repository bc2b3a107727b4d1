"""Makes the table of docs/performance.md: `python -m scripts.benchmark FOLDER [--gemma FILE]`.

Both engines run as cells of `llmtop bench`, interleaved, on 2 threads. The numpy engine has its timers on. llama.cpp
runs with no callback, with flash attention on and off, and the faster counts. The models (5 GB) are kept in FOLDER.
"""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from llmtop.engine.bench.benchmark import Method, run_benchmark
from llmtop.engine.bench.cells import Cell
from llmtop.engine.bench.experiment import Experiment
from llmtop.engine.common.progress import silent
from llmtop.engine.meters.peaks import peaks_for
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.footprint import footprint
from llmtop.engine.model.sources import DEMO, resolve
from llmtop.requests import make_run_spec
from scripts.random_models import Spec, quantize, write_model

THREADS = 2
LLAMA_1B = Spec("llama", 16, 2048, 32, 8, 64, 8192, 128256, tied=True, kind="F16")
# Layers as wide as those of Qwen3-30B-A3B and Qwen3.5-2B, but fewer, and with a smaller vocabulary.
EXPERTS = Spec("qwen3moe", 4, 2048, 32, 4, 128, 768, 32000, experts=128, used=8, kind="F16")
QWEN35 = Spec("qwen35", 12, 2048, 8, 2, 256, 6144, 32000, state_size=128, value_heads=16, kind="F16")
# Each model's spec, which is None for the real demo model, and the mixes that it is quantized to.
MODELS: dict[str, tuple[Spec | None, tuple[str, ...]]] = {
    "SmolLM2": (None, ("Q8_0", "Q4_0", "Q4_K_M")),
    "1B-shape": (LLAMA_1B, ("Q4_K_M", "Q8_0")),
    "experts": (EXPERTS, ("Q4_K_M",)),
    "qwen35": (QWEN35, ("Q4_K_M",)),
}
NOT_IN_THE_MEANS = ("experts", "qwen35")
AT_DEPTH = ("SmolLM2-Q8_0", "1B-shape-Q4_K_M")
DEPTH = 4096
TIMEOUT_SECONDS = 3600


class Speeds(NamedTuple):
    """One figure of both engines, in tok/s."""

    numpy: float
    llama_cpp: float

    @property
    def ratio(self) -> float:
        return self.numpy / self.llama_cpp

    def columns(self) -> str:
        """Give the two columns of the table that show these speeds."""
        return f"{self.numpy:,.1f} / {self.llama_cpp:,.1f} | {self.ratio:.2f}×"


def make_models(folder: Path) -> Iterator[Path]:
    """Yield the path of each model in each of its mixes. Those that the folder lacks are made first."""
    scratch = folder / "unquantized.gguf"
    for name, (spec, mixes) in MODELS.items():
        paths = {mix: folder / f"{name}-{mix}.gguf" for mix in mixes}
        if not all(path.exists() for path in paths.values()):
            source = write_model(scratch, spec) if spec else resolve(DEMO.replace("Q8_0", "F16"), silent)
            for mix, path in paths.items():
                quantize(source, path, mix)
            scratch.unlink(missing_ok=True)
        yield from paths.values()


def compared(model: Path, runs: int, figure: str, **load: int) -> Speeds:
    """Measure one field of `Result` on the numpy engine, and on llama.cpp in its better setting."""
    peers = [{"engine": "llama.cpp", "trace_every": 0, "flash_attention": flash} for flash in (True, False)]
    sides: list[dict[str, Any]] = [{"engine": "numpy"}, *peers]
    cells = [Cell(make_run_spec(model, side | load | {"threads": THREADS}), side["engine"]) for side in sides]
    method = Method(Experiment(runs), timeout=TIMEOUT_SECONDS, threshold=None, seconds=0, quality=None, reference=None)
    results = run_benchmark(cells, method, silent).results
    ours, *theirs = (getattr(result, figure) for result in results)
    return Speeds(numpy=ours, llama_cpp=max(theirs))


def print_row(model: Path, runs: int) -> tuple[Speeds, Speeds]:
    """Measure one model, print its row, and give its speeds of decode and of prefill."""
    # A shared machine's bandwidth changes by the minute, so it is measured before and after.
    before_gb_s = peaks_for(THREADS, silent, again=True).gb_s
    decode = compared(model, runs, "decode_tok_s", prompt_tokens=16, tokens=64)
    peak_gb_s = max(before_gb_s, peaks_for(THREADS, silent, again=True).gb_s)
    prefill = compared(model, runs, "prefill_tok_s", prompt_tokens=512, tokens=1)
    gb_per_token = footprint(ModelFile(model)).bytes_per_token / 1e9
    shares = " / ".join(f"{speed * gb_per_token / peak_gb_s:.0%}" for speed in decode)
    print(f"| {model.stem} | {decode.columns()} | {shares} of {peak_gb_s:.0f} GB/s | {prefill.columns()} |", flush=True)
    return decode, prefill


@click.command()
@click.argument("folder", type=Path)
@click.option("--gemma", type=Path, help="Gemma 3 270M as Q4_K_M.")
@click.option("--runs", default=7)
def main(folder: Path, gemma: Path | None, runs: int) -> None:
    """Print the table of both engines' speeds, its geometric means, and the speeds deep in the context."""
    folder.mkdir(exist_ok=True)
    models = list(make_models(folder))
    if gemma:
        models.append(gemma)
    decode_ratios = []
    prefill_ratios = []
    print("| model | decode | ratio | of bandwidth | prefill 512 | ratio |\n|---" + "|--:" * 5 + "|")
    for model in models:
        decode, prefill = print_row(model, runs)
        if not model.name.startswith(NOT_IN_THE_MEANS):
            decode_ratios.append(decode.ratio)
            prefill_ratios.append(prefill.ratio)
    decode_mean = statistics.geometric_mean(decode_ratios)
    prefill_mean = statistics.geometric_mean(prefill_ratios)
    print(f"\nGeometric means: decode {decode_mean:.2f}×, prefill {prefill_mean:.2f}×")
    for name in AT_DEPTH:
        deep = compared(folder / f"{name}.gguf", runs, "decode_tok_s", prompt_tokens=1, tokens=32, depth=DEPTH)
        print(f"{name} at depth {DEPTH}: {deep.numpy:.1f} / {deep.llama_cpp:.1f}, {deep.ratio:.2f}×", flush=True)


if __name__ == "__main__":
    main()
