"""How near decode comes to what the machine was measured to do."""

import numpy as np

from llmtop.engine.analysis.hotspots import roof_ns
from llmtop.engine.analysis.report_format import Phase, Roofline
from llmtop.engine.analysis.totals import Totals, ratio
from llmtop.engine.records.header import Header
from llmtop.engine.records.stages import HOST

GRADES = {"A": 0.8, "B": 0.65, "C": 0.5, "D": 0.35, "E": 0.2, "F": 0.0}  # the least efficiency for each


def grade_of(efficiency: float) -> str:
    return next(grade for grade, least in GRADES.items() if efficiency >= least)


def roofline(header: Header, decode: Phase, totals: Totals) -> Roofline:
    """Hold decode against the slower of two roofs: reading its bytes, and computing its FLOPs."""
    roof = Roofline(gb_s=decode.gb_s, gflop_s=decode.gflop_s, intensity=decode.intensity, grade_thresholds=GRADES)
    if header.peaks is None:
        roof.note = "This machine's peaks were not measured."
        return roof
    peaks = header.peaks
    ran = np.flatnonzero(totals.calls).tolist()
    roof.peak_gb_s = peaks.gb_s
    roof.peak_gflop_s = peaks.gflop_s
    roof.peak_integer_gop_s = peaks.integer_gop_s
    other_devices = sorted({header.stages[stage].device for stage in ran} - {HOST})
    if other_devices:
        roof.note = f"Stages ran on {', '.join(other_devices)}, to which the processor's roofs do not apply."
        on_host = [stage for stage in ran if header.stages[stage].device == HOST]
        if any(header.stages[stage].matmul for stage in on_host):
            reached = max(roof_ns(totals, on_host, peaks)) / totals.ns[on_host].sum()
            roof.note += f" The processor's part reaches {reached:.0%} of them."
        return roof
    memory_ns, compute_ns = roof_ns(totals, ran, peaks)
    roof.ceiling_tok_s = ratio(totals.tokens, max(memory_ns, compute_ns), 1e9)
    roof.efficiency = ratio(ratio(decode.tok_s, totals.own_share), roof.ceiling_tok_s)
    if roof.efficiency is None:
        return roof
    roof.ridge = ratio(totals.flops.sum(), compute_ns * peaks.gb_s)  # for this model's mix of integers and floats
    roof.bound = "memory" if memory_ns >= compute_ns else "compute"
    roof.grade = grade_of(roof.efficiency)
    if header.machine.cache_bytes and decode.bytes_per_token:
        roof.fits_in_cache = decode.bytes_per_token < header.machine.cache_bytes
    if roof.fits_in_cache:
        roof.note = "The model fits in the processor's cache, so it can beat the bandwidth of memory."
    elif roof.efficiency > 1:
        roof.note = "Above 100%: the model is partly in cache, or the peak is stale. Run with --measure-peaks."
    return roof
