"""Makes the table of docs/performance.md: `python -m scripts.benchmark FOLDER [--gemma FILE]`.

Both engines run as cells of `llmtop bench`, interleaved, on 2 threads. The numpy engine has its timers on. llama.cpp
runs with no callback, with flash attention on and off, and the faster counts. The models (5 GB) are kept in FOLDER.
"""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from engine.bench.benchmark import Method, run_benchmark
from engine.bench.cells import Cell
from engine.inference.profiling.peaks import peaks_for
from engine.model.file import ModelFile
from engine.model.footprint import footprint
from engine.model.sources import DEMO, resolve
from engine.progress import silent
from llmtop.requests import make_run_spec
from scripts.random_models import Spec, quantize, write_model

THREADS = 2
LLAMA_1B = Spec("llama", 16, 2048, 32, 8, 64, 8192, 128256, tied=True, kind="F16")
# Layers as wide as those of Qwen3-30B-A3B and Qwen3.5-2B, but fewer, and with a smaller vocabulary.
EXPERTS = Spec("qwen3moe", 4, 2048, 32, 4, 128, 768, 32000, experts=128, used=8, kind="F16")
QWEN35 = Spec("qwen35", 12, 2048, 8, 2, 256, 6144, 32000, state_size=128, value_heads=16, kind="F16")
MODELS: dict[str, tuple[Spec | None, tuple[str, ...]]] = {
    "SmolLM2": (None, ("Q8_0", "Q4_0", "Q4_K_M")),
    "1B-shape": (LLAMA_1B, ("Q4_K_M", "Q8_0")),
    "experts": (EXPERTS, ("Q4_K_M",)),
    "qwen35": (QWEN35, ("Q4_K_M",)),
}
NOT_IN_THE_SET = ("experts", "qwen35")


def make_models(folder: Path) -> Iterator[Path]:
    scratch = folder / "unquantized.gguf"
    for name, (spec, mixes) in MODELS.items():
        paths = {mix: folder / f"{name}-{mix}.gguf" for mix in mixes}
        if not all(path.exists() for path in paths.values()):
            source = write_model(scratch, spec) if spec else resolve(DEMO.replace("Q8_0", "F16"), silent)
            for mix, path in paths.items():
                quantize(source, path, mix)
            scratch.unlink(missing_ok=True)
        yield from paths.values()


def compared(model: Path, runs: int, figure: str, **load: int) -> tuple[float, float]:
    """The numpy engine's figure, and the better of llama.cpp's."""
    peers = [{"engine": "llama.cpp", "trace_every": 0, "flash_attention": flash} for flash in (True, False)]
    sides: list[dict[str, Any]] = [{"engine": "numpy"}, *peers]
    cells = [Cell(make_run_spec(model, side | load | {"threads": THREADS}), side["engine"]) for side in sides]
    results = run_benchmark(cells, Method(runs, 3600, None, 0, None, None), silent).results
    ours, *theirs = (getattr(result, figure) for result in results)
    return ours, max(theirs)


@click.command()
@click.argument("folder", type=Path)
@click.option("--gemma", type=Path, help="Gemma 3 270M as Q4_K_M.")
@click.option("--runs", default=7)
def main(folder: Path, gemma: Path | None, runs: int) -> None:
    folder.mkdir(exist_ok=True)
    models = [*make_models(folder), *filter(None, [gemma])]
    ratios = []
    print("| model | decode | ratio | of bandwidth | prefill 512 | ratio |\n|---" + "|--:" * 5 + "|")
    for model in models:
        before = peaks_for(THREADS, silent, again=True).gb_s  # a shared machine's bandwidth changes by the minute
        decode = compared(model, runs, "decode_tok_s", prompt_tokens=16, tokens=64)
        peak = max(before, peaks_for(THREADS, silent, again=True).gb_s)
        prefill = compared(model, runs, "prefill_tok_s", prompt_tokens=512, tokens=1)
        shares = " / ".join(
            f"{speed * footprint(ModelFile(model)).bytes_per_token / peak / 1e9:.0%}" for speed in decode
        )
        cells = [f"{a:,.1f} / {b:,.1f} | {a / b:.2f}×" for a, b in (decode, prefill)]
        print(f"| {model.stem} | {cells[0]} | {shares} of {peak:.0f} GB/s | {cells[1]} |", flush=True)
        if not model.name.startswith(NOT_IN_THE_SET):
            ratios.append([a / b for a, b in (decode, prefill)])
    print(
        "\nGeometric means: decode {:.2f}×, prefill {:.2f}×".format(
            *map(statistics.geometric_mean, zip(*ratios, strict=True))
        )
    )
    for model in (models[0], models[3]):
        a, b = compared(model, runs, "decode_tok_s", prompt_tokens=1, tokens=32, depth=4096)
        print(f"{model.stem} at depth 4096: {a:.1f} / {b:.1f}, {a / b:.2f}×", flush=True)


if __name__ == "__main__":
    main()
