"""Findings about work that is split between the processor and other devices."""

from llmtop.engine.adapters.llama_server import GPU_LAYERS
from llmtop.engine.analysis.findings.remedies import for_program, spelled
from llmtop.engine.analysis.report_format import Device, Finding, Hotspot, Phase, Report
from llmtop.engine.analysis.wording import counted
from llmtop.engine.records.stages import HOST

PROCESSOR = "CPU"
# These stages run on the processor however much is offloaded.
ALWAYS_ON_THE_PROCESSOR = ("sample", "server", "graph_setup", "draft")
LEAST_HOST_WEIGHT_SHARE = 0.005  # A few small tensors may stay behind at full offload.
# From these shares of a phase's time, a cause is worth a finding.
TELLING_FALLBACK_SHARE = 0.1
TELLING_COPY_SHARE = 0.2
TELLING_PROCESSOR_SHARE = 0.3
LEAST_PHASE_SHARE = 0.2  # of all measured time, for a phase to be judged
NAMED_STAGES = 3
EXPERT_FLAGS = (
    "--cpu-moe", "--n-cpu-moe", "--override-tensor", "-cmoe", "-ncmoe", "-ot",
    "LLAMA_ARG_CPU_MOE", "LLAMA_ARG_N_CPU_MOE", "LLAMA_ARG_OVERRIDE_TENSOR",
)  # fmt: skip
HOST_CACHE_FLAGS = ("--no-kv-offload", "-nkvo", "LLAMA_ARG_NO_KV_OFFLOAD")


def processor_of(report: Report) -> Device | None:
    return next((device for device in report.devices if device.name == PROCESSOR), None)


def computed_mb(device: Device) -> float:
    """Give a device's weights without the input embedding, which is only looked up."""
    return max(0.0, (device.weights_mb or 0) - (device.embedding_mb or 0))


def host_weight_share(report: Report) -> float | None:
    """Give the share of the weights that stayed on the processor, or None if no other device is known to hold any."""
    host_mb = sum(computed_mb(device) for device in report.devices if device.name == PROCESSOR)
    offloaded_mb = sum(computed_mb(device) for device in report.devices if device.name != PROCESSOR)
    return host_mb / (host_mb + offloaded_mb) if offloaded_mb else None


def is_always_on_the_processor(row: Hotspot) -> bool:
    return row.name in ALWAYS_ON_THE_PROCESSOR or (row.group == "embedding" and row.device == HOST)


def processor_share(phase: Phase) -> float | None:
    """Give the share of a phase's time that the processor spent on work that a device could do."""
    if not phase.device_shares:
        return None
    unavoidable = sum(row.share for row in phase.stages if is_always_on_the_processor(row))
    return max(0.0, phase.device_shares.get(PROCESSOR, 0.0) - unavoidable)


def generating_phase(report: Report) -> Phase:
    """Give decode, or the mixed passes if no pass only decoded."""
    return report.decode if report.decode.passes else report.mixed


def processor_matters(report: Report) -> bool:
    """Tell whether the processor computes enough of a token for its own findings to apply."""
    offloaded = host_weight_share(report)
    if offloaded is None and not report.engine_info.device:
        return not report.engine_info.may_use_gpu
    share = processor_share(generating_phase(report))
    if share is not None:
        return share >= TELLING_PROCESSOR_SHARE
    return max(offloaded or 0, ollama_host_share(report)) >= TELLING_PROCESSOR_SHARE


def phases_worth_judging(report: Report) -> dict[str, Phase]:
    """Leave out a phase that took little of the time, such as the prefill of a few short prompts."""
    phases = report.measured_phases()
    total_ms = report.passes_ms()
    return {name: phase for name, phase in phases.items() if (phase.total_ms or 0) >= LEAST_PHASE_SHARE * total_ms}


def time_of(phase_name: str) -> str:
    return "the time of a prompt" if phase_name == "prefill" else "each token"


def make_room(report: Report) -> str:
    """Say how to get more of a model onto its device."""
    smaller = "or a smaller quantization"
    llama = "Start it without -ngl, so that it offloads what fits. "
    llama += f"To fit more, use a smaller -c, -ctk q8_0 -ctv q8_0, {smaller}."
    if report.model.experts and (keep_experts := spelled(report, "--n-cpu-moe")):
        llama += f" Or keep only the experts of N layers on the processor, with {keep_experts} N. llmtop info gives N."
    return for_program(
        report,
        own=f"Pass --gpu-layers all. If that does not fit, use a smaller --context, --cache-type q8_0, {smaller}.",
        llama=llama,
        ollama="Unset num_gpu, and make room with a smaller num_ctx or OLLAMA_NUM_PARALLEL, OLLAMA_FLASH_ATTENTION=1 "
        f"with OLLAMA_KV_CACHE_TYPE=q8_0, {smaller}.",
    )


def ollama_host_share(report: Report) -> float:
    """Give the share of a model's memory that Ollama says is not on its GPU."""
    engine = report.engine_info
    if not engine.device_bytes or not engine.loaded_bytes:
        return 0.0
    return max(0.0, 1 - engine.device_bytes / engine.loaded_bytes)


def partial_offload_by_ollama(report: Report) -> Finding | None:
    """Find a partial offload from the sizes that Ollama reports, where the placement of the weights is not known."""
    share = ollama_host_share(report)
    if share < LEAST_HOST_WEIGHT_SHARE:
        return None
    on_device_gb = (report.engine_info.device_bytes or 0) / 1e9
    loaded_gb = (report.engine_info.loaded_bytes or 0) / 1e9
    return Finding(
        name="partial_offload",
        engine=report.engine,
        gain=max(share, TELLING_PROCESSOR_SHARE),
        summary=f"{share:.0%} of the model's memory is on the processor.",
        evidence=f"Ollama says that {on_device_gb:.1f} of its {loaded_gb:.1f} GB are on the GPU.",
        advice=make_room(report),
    )


def left_behind(report: Report, processor: Device) -> tuple[str, bool]:
    """Name what the processor holds, and tell whether that name is a plural."""
    total = report.model.layers or sum(len(device.layers) for device in report.devices)
    layers = counted(total, "layer")
    if count := len(processor.layers):
        head = " and the head" if processor.has_head else ""
        return f"{count} of {layers}{head}", count > 1 or processor.has_head
    if count := len(processor.expert_layers):
        return f"The experts of {count} of {layers}", True
    if processor.has_head:
        return "The output head", False
    return "Some tensors", True


def partial_offload(report: Report) -> Finding | None:
    """Find layers, experts or the head that stayed on the processor while a device holds the rest."""
    weight_share = host_weight_share(report)
    processor = processor_of(report)
    if weight_share is None or processor is None:
        return partial_offload_by_ollama(report)
    if weight_share < LEAST_HOST_WEIGHT_SHARE and not processor.layers:
        return None

    subject, is_plural = left_behind(report, processor)
    verb, holds, takes = ("are", "They hold", "take") if is_plural else ("is", "It holds", "takes")
    time_share = processor_share(generating_phase(report))
    cost = f"{holds} {weight_share:.0%} of the weights"
    if time_share is not None:
        cost += f" and {takes} {time_share:.0%} of each token"
    holders = [device for device in report.devices if computed_mb(device)]
    sizes = ", ".join(f"{device.name} {computed_mb(device):,.2f} MB" for device in holders)

    place = "on the processor"
    advice = make_room(report)
    fits_by_itself = "--fit" in report.spellings
    flags: dict[str, str | None] = {flag: None for flag in GPU_LAYERS if flag in report.flags and fits_by_itself}
    if processor.expert_layers and not processor.layers:
        flags = {}
        if asked_by := next((flag for flag in EXPERT_FLAGS if flag in report.flags), None):
            place += f", as {asked_by} asks"
        fewer = "That is the best split for a model that does not fit. If the device has memory to spare,"
        advice = for_program(
            report,
            own=f"{fewer} pass --gpu-layers all.",
            llama=f"{fewer} keep fewer experts on the processor: lower N in {spelled(report, '--n-cpu-moe') or '-ot'}.",
            ollama=advice,
        )
    return Finding(
        name="partial_offload",
        engine=report.engine,
        gain=weight_share if time_share is None else time_share,
        summary=f"{subject} {verb} {place}. {cost}.",
        evidence=f"Weights by device, without the input embedding: {sizes}.",
        flags=flags,
        price="It takes more of the device's memory.",
        advice=advice,
    )


def cpu_fallback(report: Report) -> Finding | None:
    """Find operations that run on the processor although all layers are offloaded."""
    weight_share = host_weight_share(report)
    processor = processor_of(report)
    if weight_share is None or weight_share >= LEAST_HOST_WEIGHT_SHARE or processor is None or processor.layers:
        return None
    phases = phases_worth_judging(report)
    shares = {name: processor_share(phase) or 0.0 for name, phase in phases.items()}
    worst = max(shares, key=lambda name: shares[name], default=None)
    if worst is None or shares[worst] < TELLING_FALLBACK_SHARE:
        return None
    on_host = [row for row in phases[worst].stages if row.device == HOST]
    fallen = [row for row in on_host if not is_always_on_the_processor(row)][:NAMED_STAGES]
    if not fallen:
        return None
    operations = "; ".join(f"{row.name} ({row.kernel})" if row.kernel else row.name for row in fallen)
    another = "another backend or a newer build"
    advice = for_program(
        report,
        own=f"Try --cache-type f16, the other setting of --flash-attn, another quantization, {another}.",
        llama=f"Give -ctk and -ctv the same type, or try the other setting of -fa, another quantization, {another}.",
        ollama="Unset OLLAMA_KV_CACHE_TYPE, or try the other setting of OLLAMA_FLASH_ATTENTION or a newer Ollama.",
    )
    if asked_by := next((flag for flag in HOST_CACHE_FLAGS if flag in report.flags), None):
        advice = f"{asked_by} keeps the KV cache and attention on the processor. Leave it out if the cache fits."
    return Finding(
        name="cpu_fallback",
        engine=report.engine,
        gain=shares[worst],
        summary=f"All layers are offloaded, but the processor still takes {shares[worst]:.0%} of {time_of(worst)}.",
        evidence=f"These stages ran on it: {operations}.",
        advice=advice,
    )


def copies_of(phase: Phase) -> list[Hotspot]:
    return [row for row in phase.stages if row.kernel == "copy"]


def fewer_copies(report: Report, phase_name: str, largest: Hotspot) -> str:
    """Say how to shorten the copies of one phase."""
    if "RPC" in largest.name:
        return "Use a faster link to that machine, or fewer machines in --rpc."
    if phase_name == "prefill" and (host_weight_share(report) or 0) >= LEAST_HOST_WEIGHT_SHARE:
        larger = for_program(report, own="a larger --batch", llama="a larger -ub and -b", ollama="a larger num_batch")
        return f"The processor's weights are copied to the device for each batch. Use {larger}, or offload more."
    return for_program(
        report,
        own="Split the model less: pass --gpu-layers all if it fits.",
        llama="Split the model less: leave -ngl out, and use -sm none if it fits on one device.",
        ollama="Split the model less: unset OLLAMA_SCHED_SPREAD, and make it fit on one GPU.",
    )


def slow_copies(report: Report) -> Finding | None:
    """Find a phase that spends much of its time on copies between devices."""
    phases = phases_worth_judging(report)
    shares = {name: sum(row.share for row in copies_of(phase)) for name, phase in phases.items()}
    worst = max(shares, key=lambda name: shares[name], default=None)
    if worst is None or shares[worst] < TELLING_COPY_SHARE:
        return None
    copies = copies_of(phases[worst])[:NAMED_STAGES]
    times = ", ".join(f"{row.name} {row.ms_per_token or 0:,.2f} ms" for row in copies)
    return Finding(
        name="slow_copies",
        engine=report.engine,
        gain=shares[worst],
        summary=f"Copies between devices take {shares[worst]:.0%} of {time_of(worst)}.",
        evidence=f"For each token: {times}.",
        advice=fewer_copies(report, worst, copies[0]),
    )


RULES = (partial_offload, cpu_fallback, slow_copies)
