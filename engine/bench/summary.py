"""From cells' samples to results, explained sweeps and a recommendation."""

import shlex
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator

from engine.bench.cells import Cell
from engine.bench.matrix import PEERS
from engine.bench.paired import by_rounds
from engine.bench.results import Point, Result, Sweep

AXES: dict[str, Callable[[Cell], object]] = {
    "model": lambda cell: cell.request.model,
    "--engine": lambda cell: cell.engine,
    "program": lambda cell: cell.program,
    "--library": lambda cell: cell.request.settings.library,
    "--threads": lambda cell: cell.request.settings.threads,
    "--flash-attn": lambda cell: {True: "on", False: "off", None: "auto"}[cell.request.settings.flash_attention],
    "--cache-type": lambda cell: cell.request.settings.cache_type,
    "--batch": lambda cell: cell.request.settings.batch,
    "--gpu-layers": lambda cell: cell.request.settings.gpu_layers,
    "--delay": lambda cell: "{}={:g}".format(*cell.request.settings.delay) if cell.request.settings.delay else "none",
    "--depth": lambda cell: cell.request.load.depth,
    "--prompt-tokens": lambda cell: cell.request.load.prompt_tokens,
}
LOAD_AXES = ("--depth", "--prompt-tokens")  # what is asked for, as opposed to what can be chosen
LEAST_GAIN = 0.03
SCALES = 0.6  # the least parallel efficiency of a stage that still scales


def values(cell: Cell, name: str) -> list[float]:
    return [value for sample in cell.samples if (value := getattr(sample, name)) is not None]


def mean(cell: Cell, name: str) -> float | None:
    return statistics.fmean(some) if (some := values(cell, name)) else None


def deviation(cell: Cell, name: str) -> float | None:
    return statistics.stdev(some) if len(some := values(cell, name)) > 1 else None


def result_of(cell: Cell, baseline: Cell) -> Result:
    settings = cell.settings or cell.request.settings
    load = cell.request.load
    ours = cell.same_weights and cell.model
    ratio = by_rounds(cell, baseline)
    return Result(
        model=cell.program if cell.engine == "ollama" else cell.request.model,
        engine=cell.engine,
        program=cell.program or settings.library,
        threads=settings.threads,
        depth=load.depth,
        prompt_tokens=load.prompt_tokens,
        flash_attn=settings.flash_attention,
        cache_type=settings.cache_type,
        batch=settings.batch or None,
        gpu_layers=settings.gpu_layers,
        delay=str(AXES["--delay"](cell)) if settings.delay else None,
        runs=len(cell.samples),
        **{name: mean(cell, name) for name in ("decode_tok_s", "forward_tok_s", "prefill_tok_s", "ttft_ms", "rtf")},
        decode_deviation=deviation(cell, "decode_tok_s"),
        decode_samples=values(cell, "decode_tok_s"),
        prefill_deviation=deviation(cell, "prefill_tok_s"),
        prefill_samples=values(cell, "prefill_tok_s"),
        peak_rss_mb=max(values(cell, "peak_rss_mb"), default=None),
        ratio=ratio.ratio if ratio else None,
        ratio_interval=ratio.interval if ratio and cell is not baseline else None,
        weight_bytes=ours.weight_bytes if ours else None,
        types=ours.mix if ours else None,
        version=cell.version,
        includes=cell.includes,
        same_weights=cell.same_weights if cell.samples else None,
        error=cell.error,
    )


def varying(cells: list[Cell]) -> list[str]:
    return [axis for axis, value in AXES.items() if len(set(map(value, cells))) > 1]


def grouped(cells: list[Cell], axes: list[str]) -> dict[str, list[Cell]]:
    groups = defaultdict(list)
    for cell in cells:
        chosen = {axis: value for axis in axes if (value := AXES[axis](cell)) not in ("", None)}
        label = " ".join(f"{axis} {value}" if axis.startswith("-") else str(value) for axis, value in chosen.items())
        groups[label].append(cell)
    return groups


def stage_ms(cell: Cell) -> dict[str, float]:
    traced = [sample.stage_ms for sample in cell.samples if sample.stage_ms]
    return {name: statistics.median(each.get(name, 0) for each in traced) for name in (traced[0] if traced else ())}


def explain_threads(cells: list[Cell], points: list[Point]) -> str:
    few = stage_ms(cells[0])
    many = stage_ms(cells[-1])
    growth = points[-1].value / points[0].value
    large = sorted(
        (name for name in many if few.get(name) and many[name] >= 0.02 * sum(many.values())),
        key=lambda name: -many[name],
    )
    stuck = [f"{name} ({few[name] / many[name]:.2f}×)" for name in large if few[name] / many[name] < SCALES * growth]
    total = f"From {points[0].value} to {points[-1].value} threads the speed-up is {points[-1].speedup:.2f}×."
    if stuck:
        return f"{total} These stop scaling: {', '.join(stuck[:6])}."
    return f"{total} Every large stage scales." if many else total


def explain_depth(cells: list[Cell], points: list[Point]) -> str:
    attention = [stage_ms(cell).get("attn_core", 0) for cell in cells]
    excess = [ms - (mean(cell, "matmul_ms") or 0) for ms, cell in zip(attention, cells, strict=True)]
    if not all(attention):
        return "This program does not tell its stages."
    if (over := next((number for number, ms in enumerate(excess) if ms > 0), None)) is None:
        share = attention[-1] / (attention[-1] - excess[-1])
        return f"At depth {points[-1].value:,} attention takes {share:.0%} of the weights' time."
    if not over:
        return f"Attention outweighs the weights from depth {points[0].value:,}."
    return f"Attention overtakes the weights between depth {points[over - 1].value:,} and {points[over].value:,}."


def sweeps(cells: list[Cell]) -> Iterator[Sweep]:
    cells = [cell for cell in cells if mean(cell, "speed")]
    for axis, explain in (("--threads", explain_threads), ("--depth", explain_depth)):
        for label, group in grouped(cells, [other for other in varying(cells) if other != axis]).items():
            line = dict(sorted({int(str(AXES[axis](cell))): cell for cell in group}.items()))
            speeds = {value: mean(cell, "speed") or 0 for value, cell in line.items()}
            least, base = next(iter(speeds.items()))
            points = [
                Point(
                    value=value,
                    decode_tok_s=mean(line[value], "decode_tok_s") or 0,
                    speedup=speed / base,
                    efficiency=speed / base * least / value if axis == "--threads" else None,
                    rtf=mean(line[value], "rtf"),
                )
                for value, speed in speeds.items()
            ]
            if len(points) > 1:
                yield Sweep(axis[2:], label, points, explain([*line.values()], points))


def recommend(cells: list[Cell]) -> str | None:
    """For the heaviest load: the flags on which the fastest cell differs from those that it clearly beats."""
    cells = [cell for cell in cells if mean(cell, "speed")]
    heaviest = max(
        ([AXES[axis](cell) or 0 for axis in LOAD_AXES] for cell in cells),
        default=None,
        key=lambda load: [int(str(n)) for n in load],
    )
    rivals = [cell for cell in cells if [AXES[axis](cell) or 0 for axis in LOAD_AXES] == heaviest]
    if len(rivals) < 2:
        return None
    best = max(rivals, key=lambda cell: mean(cell, "speed") or 0)
    beaten = [cell for cell in rivals if (ratio := by_rounds(best, cell)) and ratio.verdict(LEAST_GAIN) == "slower"]
    # An axis is settled when every cell that differs from the best in it is clearly slower.
    axes = [
        axis
        for axis in varying(rivals)
        if all(cell in beaten for cell in rivals if AXES[axis](cell) != AXES[axis](best))
    ]
    if not axes:
        return None
    if best.engine in PEERS:
        return f"{best.engine} ({best.program}) decodes fastest."
    chosen = (axis for axis in axes if axis.startswith("-") and AXES[axis](best) not in (None, 0, "none"))
    flags = [word for axis in chosen for word in (axis, str(AXES[axis](best)))]
    return shlex.join(["llmtop", best.request.model, *flags]) if flags or "model" in axes else None
