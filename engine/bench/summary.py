"""Sums up the samples of a cell as one row of the results."""

from llmtop.engine.bench.axes import DELAY, OLLAMA
from llmtop.engine.bench.benchmark_format import Result
from llmtop.engine.bench.cells import Cell, Effective, by_rounds, deviation, known, mean
from llmtop.engine.bench.resident import effective_settings


def result_of(cell: Cell, baseline: Cell) -> Result:
    """Returns the settings and figures of a cell, with its speed as a ratio to the baseline's."""
    settings = cell.request.settings
    effective = cell.effective or (Effective() if cell.is_peer else effective_settings(settings))
    load = cell.request.load
    samples = cell.samples
    decode = known(sample.decode_tok_s for sample in samples)
    prefill = known(sample.prefill_tok_s for sample in samples)
    model = cell.model if cell.same_weights else None  # our file says nothing about other weights
    speed_ratio = by_rounds(cell, baseline)  # the baseline's time ÷ this cell's
    return Result(
        model=cell.program if cell.engine == OLLAMA else cell.request.model,
        engine=cell.engine,
        program=cell.program or settings.library,
        threads=effective.threads or settings.threads or None,
        context=effective.context,
        device=effective.device,
        depth=load.depth,
        depth_s=cell.depth_s,
        prompt_tokens=load.prompt_tokens,
        flash_attn=effective.flash_attention,
        cache_type=effective.cache_type,
        batch=effective.batch,
        gpu_layers=effective.gpu_layers,
        delay=cell.shown(DELAY) if settings.delay else None,
        flags=cell.flags,
        runs=len(samples),
        decode_tok_s=mean(decode),
        decode_deviation=deviation(decode),
        decode_samples=decode,
        forward_tok_s=mean(sample.forward_tok_s for sample in samples),
        prefill_tok_s=mean(prefill),
        prefill_deviation=deviation(prefill),
        prefill_samples=prefill,
        ttft_ms=mean(sample.ttft_ms for sample in samples),
        peak_rss_mb=max(known(sample.peak_rss_mb for sample in samples), default=None),
        rtf=mean(sample.rtf for sample in samples),
        ratio=speed_ratio.ratio if speed_ratio else None,
        ratio_interval=speed_ratio.interval if speed_ratio and cell is not baseline else None,
        weight_bytes=model.weight_bytes if model else None,
        types=model.mix if model else None,
        version=cell.version,
        includes=cell.includes,
        same_weights=cell.same_weights if samples else None,
        error=cell.error,
    )
