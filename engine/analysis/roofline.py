"""How near decode comes to what the machine was measured to do."""

import numpy as np

from llmtop.engine.analysis.hotspots import reads_memory, roofs_ns
from llmtop.engine.analysis.matmul_times import ns_of_a_call
from llmtop.engine.analysis.report_format import Phase, Roofline
from llmtop.engine.analysis.totals import Totals, ratio
from llmtop.engine.records.header import Header
from llmtop.engine.records.stages import HOST

GRADES = {"A": 0.8, "B": 0.65, "C": 0.5, "D": 0.35, "E": 0.2, "F": 0.0}  # the least efficiency for each
WORDS_OF_DISTANCE = {
    "arithmetic": "arithmetic",
    "small_calls": "starting threads on small stages",
    "waits": "waits",
    "outside_the_model": "sampling and the program's own work",
}
OUTSIDE_THE_MODEL = ("sample", "server", "graph_setup")
NAMED_SHARE = 0.05


def grade_of(efficiency: float) -> str:
    return next(grade for grade, least in GRADES.items() if efficiency >= least)


def distance(totals: Totals, ran: list[int], least_ns: np.ndarray, efficiency: float) -> dict[str, float]:
    """Divide what decode takes beyond its limit.

    A stage waited for as long as it took beyond its usual time. Of that usual time, a part goes to being called at all.
    What is then left above its roof is booked to arithmetic, such as unpacking quantized weights.
    """
    ns = dict.fromkeys(WORDS_OF_DISTANCE, 0.0)
    ns["outside_the_model"] = max(0, totals.unattributed_ns)
    call_ns = ns_of_a_call(totals)
    for number, roof_ns in zip(ran, least_ns.tolist(), strict=True):
        stage = totals.stages[number]
        if stage.name in OUTSIDE_THE_MODEL:
            ns["outside_the_model"] += totals.ns[number]
        elif stage.name != "draft":
            # Attention grows with the context, so its longer calls are no waits.
            usual_ns = totals.ns[number] if stage.cost.bytes.per_position else totals.median_ns[number]
            waited_ns = max(0, totals.ns[number] - max(usual_ns, roof_ns))
            excess_ns = max(0, totals.ns[number] - waited_ns - roof_ns)
            calling_ns = min(excess_ns, call_ns * totals.calls[number]) if reads_memory(stage) else excess_ns
            ns["waits"] += waited_ns
            ns["small_calls"] += calling_ns
            ns["arithmetic"] += excess_ns - calling_ns
    whole_ns = sum(ns.values())
    return {part: float(each / whole_ns * (1 - efficiency)) for part, each in ns.items() if efficiency < 1 and whole_ns}


def where_the_rest_goes(roof: Roofline) -> str:
    """Name the large parts of the distance to the limit, the largest first."""
    parts = sorted(roof.distance.items(), key=lambda item: -item[1])
    named = [f"{share:.0%} {WORDS_OF_DISTANCE[part]}" for part, share in parts if share >= NAMED_SHARE]
    return f"The rest of a token: {', '.join(named)}." if named else ""


def roofline(header: Header, decode: Phase, totals: Totals) -> Roofline:
    """Hold decode against the slower of two roofs for each stage: reading its bytes, and computing its FLOPs."""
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
            reached = np.maximum(*roofs_ns(totals, on_host, peaks)).sum() / totals.ns[on_host].sum()
            roof.note += f" The processor's part reaches {reached:.0%} of them."
        return roof
    roofs = roofs_ns(totals, ran, peaks)
    least_ns = np.maximum(*roofs)
    memory_ns, compute_ns = (float(each.sum()) for each in roofs)
    roof.ceiling_tok_s = ratio(totals.tokens, least_ns.sum(), 1e9)
    roof.efficiency = ratio(ratio(decode.tok_s, totals.own_share), roof.ceiling_tok_s)
    if roof.efficiency is None:
        return roof
    roof.ridge = ratio(totals.flops.sum(), compute_ns * peaks.gb_s)  # for this model's mix of integers and floats
    roof.bound = "memory" if memory_ns >= compute_ns else "compute"
    roof.grade = grade_of(roof.efficiency)
    roof.distance = distance(totals, ran, least_ns, roof.efficiency)
    if header.machine.cache_bytes and decode.bytes_per_token:
        roof.fits_in_cache = decode.bytes_per_token < header.machine.cache_bytes
    if roof.fits_in_cache:
        roof.note = "The model fits in the processor's cache, so it can beat the bandwidth of memory."
    elif roof.efficiency > 1.05:
        roof.note = "Above 100%: the model is partly cached, or the peak is stale. Run the model with --measure-peaks."
    return roof
